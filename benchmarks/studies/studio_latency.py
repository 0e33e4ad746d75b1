"""From a click on Generate to a playing video, against the warm call: python -m benchmarks.studies.studio_latency

It runs the real command on nano, and needs Chromium. The two are timed in turns, with the page closed during the call.
"""

import re
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from playwright.sync_api import expect, sync_playwright

from mev_wan import MEVWanPipeline, generate
from mev_wan.progress import track
from mev_wan.timeline import read_timeline

ROUNDS = 15
QUIET = "--disable-gpu --no-first-run --disable-background-networking --disable-component-update"
CASES = (("empty folder", 0, False), ("200 videos", 200, False), ("200 videos, one caption changed", 200, True))
TIMER = """() => new Promise((resolve) => {
  let clicked;
  const old = document.querySelector("video");
  addEventListener("click", (event) => (clicked = event.timeStamp), true);
  addEventListener("playing", ({ target }) => target !== old && resolve((performance.now() - clicked) / 1000), true);
  document.querySelector("#generate").click();
})"""


def time_click(browser: Any, url: str, edit: bool) -> tuple[float, float]:
    """The seconds until the page is ready, and from the click. Any earlier take is playing, as a user would have it."""
    page, start = browser.new_page(viewport={"width": 1280, "height": 800}), time.perf_counter()
    page.goto(url)
    page.wait_for_selector(".bar")
    opening = time.perf_counter() - start
    if edit:
        page.click(".bar >> nth=1")
        page.click("#words >> text=green")
    expect(page.locator("#status")).not_to_be_empty()
    page.wait_for_timeout(2000)
    seconds = page.evaluate(TIMER)
    page.close()
    return opening, seconds


def measure(browser: Any, url: str, folder: Path) -> None:
    pipe = MEVWanPipeline.from_pretrained("nano")
    pipe.load_event_adapter("nano")
    time_click(browser, url, edit=False)
    source = shutil.copytree(folder, folder.with_name("first")) / "take-0001.mp4"
    timeline = read_timeline(source.with_suffix(".json"))
    first, second, third = timeline.events
    edited = replace(timeline, events=(first, replace(second, caption="the green ball moves up"), third))
    generate(timeline, folder / "warm.mp4", model=pipe)
    for name, count, edit in CASES:
        rounds = []
        for _ in track(range(ROUNDS), name):
            for file in folder.iterdir():
                file.unlink()
            for number in range(count):
                for suffix in (".mp4", ".json", ".vtt"):
                    shutil.copy(source.with_suffix(suffix), folder / f"take-{number:04d}{suffix}")
            opening, click = time_click(browser, url, edit)
            time.sleep(0.5)  # for the browser to let go of the page
            start, keywords = time.perf_counter(), {"from_video": source} if edit else {}
            generate(edited if edit else timeline, folder / "call.mp4", model=pipe, seed=2, progress=None, **keywords)
            call = time.perf_counter() - start
            rounds.append((call, click, click - call, opening))
        call, click, more, opening = map(median, zip(*rounds, strict=True))
        spread = sorted(each[2] for each in rounds)
        print(
            f"{name}: library {call:.2f} s, click {click:.2f} s, difference {more:.2f} s "
            f"(quartiles {spread[ROUNDS // 4]:.2f} and {spread[-1 - ROUNDS // 4]:.2f}); opens in {opening:.2f} s"
        )


def main() -> None:
    with TemporaryDirectory() as scratch, sync_playwright() as playwright:
        folder = Path(scratch, "studio")
        words = ["-m", "mev_wan", "studio", "--model", "nano", "--port", "0", "--no-open", "--out", str(folder)]
        with subprocess.Popen([sys.executable, *words], stdout=subprocess.PIPE, text=True) as studio:
            try:
                (url,) = re.findall(r"http://\S+", studio.stdout.readline() if studio.stdout else "")
                browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET.split())
                measure(browser, url, folder)
            finally:
                studio.terminate()


if __name__ == "__main__":
    main()
