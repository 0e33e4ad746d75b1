"""The report in headless Chromium, after its folder has moved and its inputs have gone."""

import shutil
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from mev_wan.data import write_video
from mev_wan.evaluation import report
from mev_wan.evaluation.methods import Method, read_methods
from mev_wan.evaluation.report import Clip, Strip, write_report
from mev_wan.timeline import Event, Timeline
from mev_wan.toy import demo, experiment, world
from mev_wan.toy.judge import judge
from mev_wan.toy.pixel_judge import judge_toy_videos
from mev_wan.toy.seams import Remake
from tests.evaluation.saved_results import save_failure, save_result, write_clip
from tests.toy.test_seams import NEW, TIMELINE, drawn

HTML = '</template></script><img src=x onerror="window.ran=1"><script>window.ran=1</script>"\'><u>{{ 7 * 7 }}'
PROMPTS = 24
B = "<u>b</u>"
OPENING, FIRST = "#opening article", "#shown article:first-child"
SHARES = f"[...document.querySelectorAll('{OPENING} video')].map(video => video.currentTime / video.duration)"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Method b misses an event in every third prompt, and is only late in p07. Its videos are 3 s, and a's 2 s."""
    root = tmp_path_factory.mktemp("report")
    inputs = root / "inputs"
    clips = write_clip(inputs / "a.mp4"), write_clip(root / "out" / "in place #1 100%.mp4", frames=48)
    for name, clip in zip("ab", clips, strict=True):
        for n in range(PROMPTS):
            late = [False, False] if (name, n) == ("b", 7) else None
            evidence = "blurred" if (name, n) in (("a", 1), ("b", 4)) else ""
            verdicts = [True, name == "a" or n % 3 != 2]
            save_result(inputs / name, f"p{n:02d}", verdicts, clip, on_time=late, evidence=evidence)
        save_result(inputs / name, "worst", [name == "a", False], clip, caption=HTML, evidence=HTML)
    save_failure(inputs / "a", "unanswered", 2, error=HTML)
    timeline = Timeline("a take", [Event("opens", 0, 1), Event(HTML, 1, 4)])
    strip = Strip("A retake", [Clip("Before", clips[0], timeline), Clip(HTML, clips[0], timeline, marked=(1, 2))], HTML)
    write_report(root / "out", read_methods({"a": inputs / "a", B: inputs / "b"}), HTML, extras=[strip])
    shutil.rmtree(inputs)
    return (root / "out").rename(root / "sent on")


@pytest.fixture(scope="module")
def long_cases(tmp_path_factory):
    """Twelve events to a case. The leader is perfect but for p0, where the others fail, and p5, where it alone does.

    It is well ahead of `weak`, and ahead of `close` by too little to tell, except in being on time.
    """
    root = tmp_path_factory.mktemp("long")
    clip, methods = (
        write_clip(root / "a.mp4"),
        {"weak": root / "weak", "close": root / "close", "R&D #1": root / "lead"},
    )
    for n in range(8):
        right = {"weak": {0: 0, 5: 12}.get(n, 7), "close": 3 if n == 0 else 12, "R&D #1": {0: 11, 5: 9}.get(n, 12)}
        for name, folder in methods.items():
            verdicts = [event < right[name] for event in range(12)]
            save_result(folder, f"p{n}", verdicts, clip, on_time=[False] * 12 if name == "close" else None)
    write_report(root, read_methods(methods))
    return (root / "index.html").as_uri()


@pytest.fixture(scope="module")
def tab(browser):
    return browser.new_page()


@pytest.fixture
def visit(tab):
    """Each test also shows that nothing was asked for outside the report's folder, and that nothing failed."""
    requests, faults, roots = [], [], ["blob:"]
    tab.on("request", lambda request: requests.append(request.url))
    tab.on("pageerror", lambda error: faults.append(error))
    tab.on("console", lambda message: faults.append(message.text) if message.type == "error" else None)

    def visit(url, width=1280, playing=False):
        tab.emulate_media(reduced_motion="no-preference" if playing else "reduce")  # paused pages cost less
        roots.append(url.partition("index.html")[0])
        tab.set_viewport_size({"width": width, "height": 700})
        tab.goto(url)
        return tab

    yield visit
    tab.goto("about:blank")
    assert requests and all(url.startswith(tuple(roots)) for url in requests)
    assert not faults


@pytest.fixture
def page(visit, folder, request):
    return visit((folder / "index.html").as_uri(), playing=getattr(request, "param", False))


playing = pytest.mark.parametrize("page", [True], indirect=True, ids=["playing"])


def wait_for(page, condition):
    page.wait_for_function(f"() => {condition}", timeout=60_000)


def wait_for_position(page, share):
    wait_for(page, f"{SHARES}.every(share => Math.abs(share - {share}) < 0.011)")


def paused(page):
    """The opening case's first timeline, once its videos have loaded and are paused."""
    wait_for(page, f"{SHARES}.every(share => share > 0)")
    page.click(f"{OPENING} .toggle")
    return page.locator(f"{OPENING} .track").first


def shown(page):
    return [key.partition("_")[0] for key in page.locator("#shown .asked small").all_text_contents()]


def in_view(page, selector):
    """Its top is on the screen, and nothing covers it."""
    script = """element => {
        const box = element.getBoundingClientRect();
        return element.contains(document.elementFromPoint(box.left + 15, box.top + 5));
    }"""
    return page.locator(selector).first.evaluate(script)


@playing
def test_it_opens_on_a_verdict_and_a_telling_case_that_plays_and_loops(page):
    assert page.text_content("#verdict") == f"a wins: it beats {B} (pairs in the right order +0.32)."
    assert in_view(page, "#verdict") and page.locator(f"{OPENING} .track").last.bounding_box()["y"] < 650
    assert [page.locator(f"{OPENING} figure").nth(n).locator(".bad").count() for n in (0, 1)] == [0, 1]
    left = f"parseFloat(document.querySelector('{OPENING} .playhead').style.left)"
    wait_for(page, f"{SHARES}.every(share => share > 0.5) && {left} > 50")
    assert page.evaluate(f"[...document.querySelectorAll('{OPENING} video')].map(v => v.videoWidth)") == [32, 32]
    wait_for(page, f"{SHARES}.every(share => share < 0.5) && {left} < 50")


def test_the_best_values_and_significant_differences_are_marked_in_words(page):
    rows = page.locator("#scores tr")
    assert [rows.nth(n).locator("mark").all_inner_texts() for n in (1, 2)] == [["best"] * 4, []]
    assert page.locator("#differences .sign").all_inner_texts() == ["significantly lower"] * 4


def test_a_lead_that_is_not_significant_is_not_marked(visit, long_cases):
    cells = visit(long_cases).locator("#scores td")
    eea = [float(value) for value in cells.locator("strong").all_inner_texts()[::4]]
    assert eea[2] > eea[1] > eea[0]
    assert [n for n, cell in enumerate(cells.all()) if cell.locator("mark").count()] == [10]  # the leader's TGA


def test_the_opening_case_says_how_it_ranks_and_links_to_that_methods_worst(visit, long_cases):
    page = visit(f"{long_cases}?order=best&score=btc&method=close&search=p3")
    assert page.get_attribute(f"{OPENING} a", "href").startswith("#p0_")
    note = page.inner_text("#picked")
    assert "picked to show R&D #1 at an advantage" in note and "in 6 of the 8 cases" in note and "best" not in note
    with page.expect_navigation():
        page.click("#picked a")
    assert shown(page)[:2] == ["p5", "p0"] and len(shown(page)) == 8 and in_view(page, FIRST)


@pytest.mark.parametrize(("width", "pinned"), [(1280, True), (400, False)])
def test_a_click_on_a_late_event_leaves_the_videos_in_view(visit, long_cases, width, pinned):
    page, caption = visit(long_cases, width), f"{FIRST} .caption >> nth=9"
    page.click(caption)
    wait_for(page, f"Math.abs(document.querySelector('{FIRST} video').currentTime - 1.5) < 0.05")
    assert in_view(page, f"{FIRST} video") and in_view(page, caption) == pinned


@pytest.mark.parametrize("width", [1280, 400])
def test_the_focus_never_hides_under_the_bar_or_the_videos(visit, long_cases, width):
    page = visit(long_cases, width)
    page.locator("#shown article:nth-child(2) .caption").nth(1).focus()
    for _ in range(26):  # up through both cases
        page.keyboard.press("Shift+Tab")
        assert in_view(page, "#shown :focus")


def test_a_search_takes_words_in_any_order_and_phrases_in_quotes(page):
    for words, found in (
        ("p04  Blurred", ["p04"]),
        ("blurred, p01", ["p01"]),
        ('"2 of  p17" happens', ["p17"]),
        ("“event 1 of p03”", ["p03"]),
        ('"p17 of 2"', []),
    ):
        page.fill("#search", words)
        assert shown(page) == found
        assert page.inner_text("#empty") == ("" if found else f"No case matches {words}.")
    assert page.text_content("#position") == "0 of 26" and in_view(page, "#empty")
    page.fill("#search", "")
    page.select_option("#order", "missing")
    page.select_option("#method", B)
    assert page.inner_text("#empty") == "No answer is missing."


def test_the_demos_page_explains_the_edges_and_measures_its_seams_beside_the_originals(visit, tmp_path):
    write_video(video := tmp_path / "a.mp4", drawn(), world.FPS)
    methods = {name: experiment.Method(name, [video], [judge(drawn(), TIMELINE)]) for name in "abcd"}
    remakes = [Remake(TIMELINE, drawn(), drawn(20), NEW), Remake(TIMELINE, drawn(35), drawn(15, 35), NEW)]
    retake = demo._retake(TIMELINE, remakes[0], tmp_path, demo._describe_seams(remakes))
    demo._write_page(tmp_path, [TIMELINE], methods, retake)
    page = visit((tmp_path / "index.html").as_uri())
    assert "leaves by one edge comes back by the opposite one" in page.inner_text("#opening")
    assert "4 frames of 75% of the seams, and of 25% of the same places" in page.inner_text(".extra .note")
    assert [text.split()[-2] for text in page.locator(".extra figcaption").all_inner_texts()] == ["2.0", "7.0"]


def test_the_player_works_on_a_page_of_its_own(visit, tmp_path):
    write_clip(tmp_path / "a.mp4")
    base, styles, script = (
        (Path(report.__file__).with_name("templates") / name).read_text(encoding="utf-8")
        for name in ("base.css", "player.css", "player.js")
    )
    track = '<div class="track"><i class="playhead"></i></div>'
    figure = f'<figure><figcaption></figcaption><video src="a.mp4"></video>{track}</figure>'
    html = f'<meta charset="utf-8"><style>{base}{styles}</style><main><button class="toggle"></button>{figure}</main>'
    script += "new Player(document.querySelector('main'));"
    (tmp_path / "index.html").write_text(f"{html}<script>{script}</script>", encoding="utf-8")
    page = visit((tmp_path / "index.html").as_uri())
    page.click(".track")
    wait_for(page, "Math.abs(document.querySelector('video').currentTime - 1) < 0.05")


def test_at_400_px_nothing_scrolls_sideways_and_each_verdict_names_its_method(visit, folder):
    page = visit((folder / "index.html").as_uri(), width=400)
    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
    wide = "[...document.querySelectorAll('html, .card')].filter(one => one.scrollWidth > one.clientWidth).length"
    assert page.evaluate(wide) == 0
    assert page.locator(f"{FIRST} .event").first.locator(".method:visible").all_inner_texts() == ["a", B]
    assert page.locator("#scores .column:visible b").all_inner_texts() == ["EEA", "EOA", "TGA", "BTC"] * 2


@playing
def test_a_click_seeks_each_video_to_the_same_share_of_its_length(page):
    track = paused(page)
    track.click(position={"x": track.bounding_box()["width"] * 0.75, "y": 8})
    wait_for_position(page, 0.75)
    wait_for(page, f"document.querySelector('{OPENING} .now')?.dataset.start === '0.5'")
    head, box = page.locator(f"{OPENING} .playhead").first.bounding_box(), track.bounding_box()
    assert (head["x"] - box["x"]) / box["width"] == pytest.approx(0.75, abs=0.02)
    page.locator(f"{OPENING} .caption").first.click()
    wait_for_position(page, 0)


class RemoteHandler(SimpleHTTPRequestHandler):
    """Chromium can seek under any server in a file that has arrived all at once, so send it in two parts."""

    def copyfile(self, source, output):
        data = source.read()
        output.write(data[:-100])
        time.sleep(0.5)
        output.write(data[-100:])


def test_seeking_works_under_pythons_http_server(visit, folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(RemoteHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            page = visit(f"http://127.0.0.1:{server.server_port}/index.html", playing=True)
            paused(page)
            page.locator(f"{OPENING} .caption").last.click()
            wait_for(page, f"[...document.querySelectorAll('{OPENING} video')].every(video => !video.seeking)")
            assert page.evaluate(SHARES) == pytest.approx([0.5, 0.5], abs=0.01)
        finally:
            server.shutdown()


@playing
def test_a_drag_past_a_timelines_end_stays_at_the_end(page):
    wait_for(page, f"{SHARES}.every(share => share > 0)")
    ours, neighbour = (track.bounding_box() for track in page.locator(f"{OPENING} .track").all())
    page.mouse.move(ours["x"] + 20, ours["y"] + 8)
    page.mouse.down()
    page.mouse.move(neighbour["x"] + neighbour["width"] / 4, ours["y"] + 8, steps=3)
    page.wait_for_timeout(200)  # long enough to have looped, were it still playing
    assert page.evaluate(SHARES) == pytest.approx([1, 1], abs=0.01)
    page.mouse.up()
    wait_for(page, f"{SHARES}.every(share => share < 0.9)")


@playing
def test_a_video_that_drifts_is_brought_back_and_a_pause_aligns_them(page):
    wait_for(page, f"{SHARES}.every(share => share > 0)")
    assert "at 0.67× speed" in page.locator(f"{OPENING} figcaption").first.inner_text()
    drift = f"document.querySelector('{OPENING} video').currentTime = (({SHARES}[1] + 0.5) % 1) * 2"
    page.evaluate(drift)
    wait_for(page, f"{SHARES}[1] > 0.3 && Math.abs({SHARES}[0] - {SHARES}[1]) < 0.03")
    first, second = page.evaluate(f"{drift}, document.querySelector('{OPENING} .toggle').click(), {SHARES}")
    assert first == pytest.approx(second, abs=0.001)


@playing
def test_the_keyboard_seeks_and_plays(page):
    track = paused(page)
    for _ in range(4):  # past the link and the two captions
        page.keyboard.press("Tab")
    assert track.evaluate("track => track === document.activeElement")
    for keys, share in (["End"], 1), (["ArrowLeft"] * 5, 0.9), (["Home", "ArrowRight", "ArrowRight"], 0.04):
        for key in keys:
            page.keyboard.press(key)
        wait_for_position(page, share)
    page.keyboard.press("Space")
    wait_for(page, f"{SHARES}.every(share => share > 0.1)")


def test_back_and_reload_keep_the_controls_the_list_and_the_place(page):
    def state():
        return page.input_value("#order"), page.text_content("#position"), shown(page)

    page.select_option("#order", "best")
    page.click("#next")
    page.evaluate("scrollBy(0, 900)")
    before, place = state(), page.evaluate("scrollY")
    assert before[:2] == ("best", "11–20 of 26")
    for leave in (page.reload, lambda: page.goto("about:blank"), lambda: page.fill("#search", "p17")):
        leave()
        if leave != page.reload:
            page.go_back()
        wait_for(page, f"Math.abs(scrollY - {place}) < 2")
        assert state() == before and page.input_value("#search") == ""
    page.go_back()
    page.go_back()
    assert state()[:2] == ("", "1–10 of 26") and shown(page)[0] == "worst"


def test_a_case_has_a_link_that_works_from_any_list(page, visit):
    page.fill("#search", "p22")
    link = page.locator(f"{FIRST} .asked a").evaluate("link => link.href")
    page.click(f"{OPENING} a")  # to a case that the search has hidden
    assert in_view(page, ".linked") and page.locator(".linked").get_attribute("id").startswith("p02_")
    page.goto("about:blank")
    visit(link.replace("?search=p22", ""))
    assert in_view(page, ".linked") and page.locator(".linked").get_attribute("id").startswith("p22_")
    assert page.text_content("#position") == "21–26 of 26"


def test_sorting_from_the_sticky_bar_shows_the_top_of_the_list(page):
    page.locator("#shown article").nth(6).scroll_into_view_if_needed()
    assert in_view(page, "#order") and not in_view(page, FIRST)
    page.select_option("#order", "best")
    assert in_view(page, FIRST) and shown(page)[0] == "p00"


def test_the_order_and_the_search_can_keep_to_one_score_and_one_method(page):
    page.select_option("#method", B)
    means = page.locator("#shown figure[data-method='1'] .figures span:first-child").all_inner_texts()
    assert means == ["Mean 0.05", *["Mean 0.30"] * 8, "Mean 0.75"] and shown(page)[-1] == "p07"
    page.select_option("#score", "tga")
    assert shown(page)[:3] == ["worst", "p07", "p02"]
    page.fill("#search", "blurred")
    for method, found in (B, ["p04"]), ("a", ["p01"]), ("", ["p01", "p04"]):
        page.select_option("#method", method)
        assert shown(page) == found


def test_html_in_a_caption_evidence_a_name_or_an_error_stays_text(page):
    assert page.locator(f"{FIRST} .caption").first.text_content() == f"1 {HTML}"
    assert page.locator(f"{FIRST} .event p").first.text_content() == f"✓ Happens {HTML}"
    assert page.locator(f"{FIRST} .track span").first.get_attribute("title") == page.title() == HTML
    assert B in page.text_content("#scores")
    page.select_option("#order", "missing")
    assert page.locator("#shown .missing").all_text_contents() == [f"No answer: {HTML}"]
    assert page.evaluate("[window.ran, document.querySelectorAll('img, u, script').length]") == [None, 1]


@playing
def test_only_a_page_of_cases_exists_and_only_those_in_view_load(page):
    assert shown(page)[:3] == ["worst", "p02", "p05"]
    page.locator(FIRST).scroll_into_view_if_needed()
    wait_for(page, f"document.querySelector('{FIRST} video').currentTime > 0")
    states = page.evaluate("[...document.querySelectorAll('#shown video')].map(video => video.readyState)")
    assert len(states) == 20 and not any(states[8:])
    page.click("#next")
    page.click("#next")
    assert page.text_content("#position") == "21–26 of 26" and shown(page)[-1] == "unanswered"
    page.select_option("#order", "spread")
    assert shown(page)[:2] == ["p02", "p05"]
    page.fill("#search", "2 OF P17")
    assert shown(page) == ["p17"]


@playing
def test_an_extra_strip_plays_over_its_timelines(page):
    page.locator(".extra article").scroll_into_view_if_needed()
    wait_for(page, "[...document.querySelectorAll('.extra video')].filter(video => video.currentTime).length == 2")
    assert page.locator(".extra :is(h2, figcaption)").all_inner_texts() == ["A retake", "Before", HTML]
    assert page.locator(".extra .caption").all_inner_texts() == ["1 opens", f"2 {HTML}"] * 2
    assert page.get_attribute(".extra .marked", "style") == "left: 25.00%; width: 25.00%"


def test_the_pixel_judges_words_fit_the_rows_that_they_stand_in(visit, tmp_path):
    captions = "the red ball moves left", "the blue ball moves up", "the green ball moves right"
    asked = Timeline(world.PROMPT, [Event(caption, n, n + 1) for n, caption in enumerate(captions)])
    frames = world.render(asked, np.random.default_rng(0))
    frames[32::3] = world.BACKGROUND  # the last event never lasts three frames
    write_video(tmp_path / "a.mp4", frames, world.FPS)
    write_report(tmp_path, [Method("a", judge_toy_videos([tmp_path / "a.mp4"], [asked], tmp_path / "results"))])
    _, second, third = visit((tmp_path / "index.html").as_uri()).locator("#shown .event").all_inner_texts()
    assert "never goes from event 2 to event 3" in second
    assert "Does not happen Glimpsed in" in third and "Never seen" not in third
