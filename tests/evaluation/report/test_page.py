"""The report in headless Chromium, opened as a file after its folder has moved and its inputs have gone."""

import os
import shutil

import pytest

from mev_wan.cli import main
from tests.evaluation.saved_results import save_failure, save_result, write_clip

HTML = '</template></script><img src=x onerror="window.ran=1"><script>window.ran=1</script>"\'><u>{{ 7 * 7 }}'
QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
PROMPTS = 24
CARD = "#shown article:first-child"
TIMES = f"[...document.querySelectorAll('{CARD} video')].map(video => video.currentTime)"


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        (pytest.fail if "CI" in os.environ else pytest.skip)("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    root = tmp_path_factory.mktemp("report")
    inputs = root / "inputs"
    clips = write_clip(inputs / "a.mp4"), write_clip(root / "out" / "in place #1 100%.mp4", frames=48)
    for name, clip in zip("ab", clips, strict=True):
        for n in range(PROMPTS):
            save_result(inputs / name, f"p{n:02d}", [True, name == "a" or n != 5], clip)
        save_result(inputs / name, "worst", [name == "a", False], clip, caption=HTML, evidence=HTML)
    save_failure(inputs / "a", "unanswered", 2, error=HTML)
    methods = f"a={inputs / 'a'}", f"<u>b</u>={inputs / 'b'}"
    assert main(["compare", *methods, "--title", HTML, "--out", str(root / "out")]) == 1
    shutil.rmtree(inputs)
    folder = (root / "out").rename(root / "sent on")

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=[*QUIET.split(), "--disable-sync"])
        yield browser.new_page(viewport={"width": 1200, "height": 600}), folder
        browser.close()


@pytest.fixture
def page(opened):
    """Each test also shows that nothing was asked for outside the folder, and that nothing failed."""
    page, folder = opened
    requests, faults = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text) if message.type == "error" else None)
    page.goto((folder / "index.html").as_uri())
    yield page
    assert requests and all(url.startswith(folder.as_uri() + "/") for url in requests)
    assert not faults


def wait_for(page, condition):
    page.wait_for_function(f"() => {condition}", timeout=60_000)


def test_videos_play_and_loop_together_and_the_playhead_follows(page):
    page.locator(CARD).scroll_into_view_if_needed()
    left = f"parseFloat(document.querySelector('{CARD} .playhead').style.left)"
    wait_for(page, f"{TIMES}.every(time => time > 1) && {left} > 50")
    assert page.evaluate(f"[...document.querySelectorAll('{CARD} video')].map(v => v.videoWidth)") == [32, 32]
    wait_for(page, f"{TIMES}.every(time => time < 1) && {left} < 50")


def test_a_click_seeks_each_video_to_the_same_share_of_its_length(page):
    page.click(f"{CARD} .toggle")
    track = page.locator(f"{CARD} .track").first
    track.click(position={"x": track.bounding_box()["width"] * 0.75, "y": 8})
    wait_for(page, f"Math.abs({TIMES}[0] - 1.5) < 0.02 && Math.abs({TIMES}[1] - 2.25) < 0.03")
    wait_for(page, f"document.querySelector('{CARD} .now')?.dataset.start === '0.5'")
    head, box = page.locator(f"{CARD} .playhead").first.bounding_box(), track.bounding_box()
    assert (head["x"] - box["x"]) / box["width"] == pytest.approx(0.75, abs=0.02)
    page.locator(f"{CARD} .caption").first.click()
    wait_for(page, f"{TIMES}.every(time => time < 0.02)")


def test_html_in_a_caption_evidence_a_name_or_an_error_stays_text(page):
    assert page.locator(f"{CARD} .caption").first.text_content() == f"1 {HTML}"
    assert page.locator(f"{CARD} .event p").first.text_content() == f"✓ Happens {HTML}"
    assert page.locator(f"{CARD} .track span").first.get_attribute("title") == page.title() == HTML
    assert "<u>b</u>" in page.text_content("#scores")
    page.select_option("#order", "missing")
    assert page.locator("#shown .missing").all_text_contents() == [f"No answer: {HTML}"]
    assert page.evaluate("[window.ran, document.querySelectorAll('img, u, script').length]") == [None, 1]


def test_only_a_page_of_cases_exists_and_only_those_in_view_load(page):
    def shown():
        return [key.partition("_")[0] for key in page.locator("#shown .asked small").all_text_contents()]

    assert shown()[:3] == ["worst", "p05", "p00"]
    page.locator(CARD).scroll_into_view_if_needed()
    wait_for(page, f"{TIMES}.every(time => time > 0)")
    states = page.evaluate("[...document.querySelectorAll('video')].map(video => video.readyState)")
    assert len(states) == 20 and not any(states[8:])
    page.click("#next")
    page.click("#next")
    assert page.text_content("#position") == "21–26 of 26" and shown()[-1] == "unanswered"
    page.select_option("#order", "spread")
    assert shown()[:2] == ["p05", "worst"]
    page.fill("#search", "2 OF P17")
    assert shown() == ["p17"]
