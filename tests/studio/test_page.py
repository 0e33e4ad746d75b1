"""The studio in headless Chromium, through real drags and keys."""

import json
import re
import threading

import pytest
from playwright.sync_api import expect

from mev_wan import generate
from mev_wan.generation.record import read_record
from mev_wan.studio.session import Job
from mev_wan.timeline import read_timeline
from mev_wan.timeline.files import parse_timeline
from mev_wan.toy import world
from tests.fixtures import write_nano_lora
from tests.studio.test_server import RED, png, story

HTML = '<img src=x onerror="window.ran=1">'
expect.set_options(timeout=60_000)


@pytest.fixture
def visit(browser, start):  # with `start`, so that the pages close before their server does
    """Each test also shows that the page asked for nothing elsewhere, broke no rule of its policy, and did not fail."""
    contexts, requests, faults = [], [], []

    def visit(studio, **options):
        if not contexts:
            options = {"viewport": {"width": 1280, "height": 800}, "reduced_motion": "reduce"} | options
            contexts.append(browser.new_context(**options))
        page = contexts[0].new_page()
        page.on("request", lambda request: requests.append(request.url.removeprefix("blob:").startswith(studio.url)))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: faults.append(message.text) if message.type == "error" else None)
        page.goto(studio.url)
        expect(page.locator("#status")).not_to_be_empty()
        return page

    yield visit
    contexts[0].close()
    assert all(requests) and not faults


@pytest.fixture
def page(visit, studio):
    return visit(studio)


@pytest.fixture
def gate(studio, monkeypatch):
    """Holds each video after its first step, until it is set."""
    gate, note = threading.Event(), Job.note
    monkeypatch.setattr(Job, "note", lambda job, progress: (note(job, progress), progress.done and gate.wait(60)))
    yield gate
    gate.set()


def spans(page):
    return [tuple(map(float, re.findall(r"[\d.]+", text)[:2])) for text in page.locator(".bar small").all_inner_texts()]


def x_of(page, seconds):
    """Measured from the ruler, as a user would."""
    zero, one = (page.locator("#ruler span").get_by_text(text, exact=True).bounding_box()["x"] for text in "01")
    return zero + seconds * (one - zero)


def centre(target):
    box = target.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def drag(page, target, seconds):
    (x, y), distance = centre(page.locator(target)), x_of(page, seconds) - x_of(page, 0)
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x + distance, y, steps=3)
    page.mouse.up()


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def make(page, takes):
    press(page, "Control+Enter")
    expect(page.locator(".take")).to_have_count(takes)


def upload(page, button, name, data):
    with page.expect_file_chooser() as chooser:
        page.click(button)
    chooser.value.set_files({"name": name, "mimeType": "", "buffer": data})


def export(page, folder):
    with page.expect_download() as download:
        page.click("#export")
    download.value.save_as(folder / "exported.json")
    return folder / "exported.json"


def test_events_are_dragged_stretched_and_undone_and_an_edit_survives_a_reload(page):
    assert spans(page) == [(0, 1), (1, 2), (2, 3)]
    drag(page, ".bar >> nth=1", -0.5)
    assert spans(page) == [(0, 1), (0.5, 1.5), (2, 3)]
    assert centre(page.locator(".bar >> nth=1"))[1] > centre(page.locator(".bar >> nth=0"))[1] + 40  # both are seen
    drag(page, "[data-part=start] >> nth=2", -0.25)
    page.check("#ripple")
    drag(page, "[data-part=end] >> nth=0", 0.25)
    assert spans(page) == [(0, 1.25), (0.5, 1.5), (2, 3.25)]
    page.click("#end", click_count=3)
    page.keyboard.type("0.75")
    assert spans(page) == [(0, 0.75), (0.5, 1.5), (1.5, 2.75)]
    press(page, *["Control+z"] * 4)
    assert spans(page) == [(0, 1), (0.5, 1.5), (2, 3)]
    page.click("#redo")
    page.reload()
    expect(page.locator(".bar")).to_have_count(3)
    assert spans(page) == [(0, 1), (0.5, 1.5), (1.75, 3)]


def test_it_all_works_by_keyboard_and_faults_appear_beside_their_cause(page, studio):
    page.focus("#add-event")
    press(page, "Enter")
    page.keyboard.type("the purple ball moves up")
    expect(page.locator("#callout")).to_contain_text("this model does not know 'purple'")
    bar, callout = page.locator(".bar[aria-invalid]").bounding_box(), page.locator("#callout").bounding_box()
    assert bar["x"] == pytest.approx(x_of(page, 3), abs=2) and 0 < bar["y"] - callout["y"] - callout["height"] < 20
    assert callout["x"] < bar["x"] < callout["x"] + callout["width"]
    press(page, "Control+a")
    page.keyboard.type(RED)
    press(page, "Escape", "ArrowRight", "ArrowRight", "Shift+ArrowLeft", "Alt+ArrowLeft", "Shift+Tab", "Delete")
    assert spans(page) == [(0, 1), (1, 2), (3.1, 4.1)]
    expect(page.locator("#callout")).to_be_hidden()
    for field, text, message in (("#seeds", "x", "must be numbers"), ("#prompt", "a cube", "'cube'")):
        page.fill(field, text)
        expect(page.locator(f"{field}[aria-invalid]")).to_be_visible()
        expect(page.locator("#callout")).to_contain_text(message)
        press(page, "Control+z")
    make(page, 1)
    events = read_timeline(studio.root / "take-0001.json").events
    assert {event.caption for event in events} <= world.CAPTIONS.keys()
    assert (events[-1].caption, events[-1].start, events[-1].end) == (RED, 3.1, 4.1)


def test_an_edit_is_marked_and_made_in_several_seeds_that_play_in_step(page, studio):
    make(page, 1)
    page.click(".bar >> nth=1")
    page.click("#words >> text=green")
    expect(page.locator("#status")).to_contain_text("anew, and keeps the rest of Take 1")
    marked = page.locator("#made div").bounding_box()
    page.select_option("#count", "2")
    make(page, 3)
    (_, start, _), (stop, _, _) = read_record(studio.root / "take-0002-seed3.json").given["kept"]
    for edge, frame in ((marked["x"], start), (marked["x"] + marked["width"], stop)):
        assert x_of(page, (frame - 4) / 49 * 3) <= edge <= x_of(page, (frame + 4) / 49 * 3)  # to a latent frame

    page.mouse.click(x_of(page, 1.5), centre(page.locator("#film"))[1])
    expect(page.locator("#subtitles .now")).to_have_text("the green ball moves up")
    page.click(".toggle")
    expect(page.locator("#subtitles .now")).to_have_text("the blue ball moves left")
    page.click(".toggle")
    first, second = page.evaluate("[...document.querySelectorAll('video')].map(video => video.currentTime)")
    assert first == pytest.approx(second, abs=0.01)
    page.click("text=Choose seed 3")
    page.check("#again")
    page.select_option("#count", "1")
    make(page, 4)
    given = read_record(studio.root / "take-0003.json").given
    assert (given["video"], given["redo"]) == (str(studio.root / "take-0002-seed3.mp4"), 2)
    page.reload()
    expect(page.locator(".take[aria-current]")).to_contain_text("Take 3from Take 2 (seed 3)")
    page.click(".take >> nth=3")
    expect(page.locator(".bar textarea >> nth=1")).to_have_value("the yellow ball moves up")


def test_a_video_shows_progress_through_a_reload_and_can_be_cancelled(page, studio, gate):
    page.click("#generate")
    expect(page.locator("#generate")).to_have_text("Cancel · 50%")
    page.reload()
    expect(page.locator("#generate")).to_have_text("Cancel · 50%")
    with page.expect_response(lambda response: response.request.method == "DELETE"):
        page.click("#generate")
    gate.set()
    expect(page.locator("#status")).to_have_text("Cancelled.")
    assert not list(studio.root.iterdir())


def test_two_tabs_each_get_their_own_video(visit, studio, gate):
    first, second = visit(studio), visit(studio)
    for page, colour in ((first, "green"), (second, "blue")):
        page.click(f"#words >> text={colour}")
        page.click("#generate")
    expect(second.locator("#status")).to_contain_text("Waiting")
    gate.set()
    for page, colour, name in ((first, "green", "take-0001"), (second, "blue", "take-0002")):
        expect(page.locator(".take[aria-current]")).to_have_attribute("title", f"{name}.mp4")
        page.reload()
        expect(page.locator("#subtitles span >> nth=0")).to_have_text(f"the {colour} ball moves right")
        assert colour in read_timeline(studio.root / f"{name}.json").events[0].caption


def test_a_dropped_picture_a_weight_and_a_lora_reach_the_record_and_the_exported_file(visit, studio, tmp_path):
    lora, page = write_nano_lora(studio.root / f"{HTML}.safetensors"), visit(studio)
    page.select_option("#lora", label=HTML)
    page.fill("#scale", "0.5")
    page.fill("#weight", "2")
    (picture := tmp_path / "middle.png").write_bytes(png())
    drop = {"x": x_of(page, 1.5), "y": centre(page.locator("#pictures"))[1]}
    drop["data"] = {"items": [], "files": [str(picture)], "dragOperationsMask": 1}
    devtools = page.context.new_cdp_session(page)
    for kind in ("dragEnter", "dragOver", "drop"):
        devtools.send("Input.dispatchDragEvent", {"type": kind} | drop)
    expect(page.locator(".pin")).to_have_attribute("title", re.compile("at 1.5 s"))
    page.fill("#time", "0.5")
    drag(page, ".pin", 2)
    press(page, "ArrowRight")
    make(page, 1)
    timeline = read_timeline(studio.root / "take-0001.json")
    assert (timeline.events[0].weight, timeline.events[0].lora, timeline.keyframes[0].time) == (2, f"{lora}:0.5", 2.6)
    assert read_timeline(export(page, tmp_path)) == timeline
    (studio.root / timeline.keyframes[0].image).write_bytes(b"damaged")
    press(page, "Control+Enter")
    expect(page.locator(".pin[aria-invalid]")).to_be_visible()


def test_files_and_records_open_and_their_text_stays_text(visit, studio, tmp_path):
    generate(parse_timeline(story()), studio.root / f"{HTML}.mp4", **studio.session.keywords)
    page = visit(studio)
    expect(page.locator("figcaption")).to_have_text(HTML)
    upload(page, "#import", f"{HTML}.srt", b"1\n00:00:00,500 --> 00:00:02,000\nthe red ball moves up\n")
    expect(page.locator("#status")).to_have_text(f"Opened {HTML}.srt.")
    assert spans(page) == [(0.5, 2)]
    page.fill("#caption", HTML)
    expect(page.locator("#callout")).to_contain_text(HTML)
    upload(page, "#import", "broken.yaml", b"events: [")
    expect(page.locator("#status")).to_contain_text("broken.yaml: line 1")
    upload(page, "#import", "record.json", (studio.root / f"{HTML}.json").read_bytes())
    expect(page.locator(".take[aria-current] b")).to_have_text(HTML)
    assert page.evaluate("window.ran") is None


def test_references_survive_an_import_an_edit_and_an_export_and_can_be_removed(page, studio, tmp_path):
    (picture := studio.root / "hero.png").write_bytes(png())
    upload(page, "#import", "a.json", json.dumps(story() | {"references": ["hero.png"]}).encode())
    expect(page.locator("#subjects[aria-invalid]")).to_be_visible()
    expect(page.locator("#callout")).to_contain_text("nano takes no references")
    expect(page.locator("#add-reference")).to_be_disabled()
    drag(page, "[data-part=start] >> nth=0", 0.5)
    exported = read_timeline(export(page, tmp_path))
    assert (exported.events[0].start, exported.references) == (0.5, (str(picture),))
    page.get_by_label("Remove hero.png").click()
    expect(page.locator("#status")).to_have_text("Makes the whole video.")


def test_on_a_phone_with_no_adapter_events_move_by_touch_and_what_cannot_be_done_says_why(visit, start):
    page = visit(start(adapter="none"), viewport={"width": 360, "height": 740}, has_touch=True, is_mobile=True)
    (x, y), devtools = centre(page.locator(".bar >> nth=2")), page.context.new_cdp_session(page)
    half = x_of(page, 0.5) - x_of(page, 0)
    for kind, points in (("Start", [x]), ("Move", [x + half / 2]), ("Move", [x + half]), ("End", [])):
        touches = [{"x": point, "y": y} for point in points]
        devtools.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": touches})
    expect(page.locator(".bar small >> nth=2")).to_have_text("2.5–3.5 s")
    page.tap(".bar >> nth=2")
    expect(page.locator(".bar textarea >> nth=2")).to_be_focused()
    for control in ("#add-picture", "#keep", "#again", "#lora"):
        expect(page.locator(control)).to_be_disabled()
    expect(page.locator("#pictures")).to_contain_text("nano takes no keyframes")
    page.tap("#generate")
    expect(page.locator(".poster")).to_have_count(1)
    page.tap("#words >> text=green")
    expect(page.locator("#status")).to_contain_text("nano takes no video")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
