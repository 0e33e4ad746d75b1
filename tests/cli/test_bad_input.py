"""Input past the limits, names that point outside, and runs that are cut off."""

import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.stored.test_v1 import V1

EVENT = '{"caption": "a", "duration": 1}'
LAUGHS = "".join(f"- &n{level + 1} [{f'*n{level},' * 9}]\n" for level in range(12))
PAST_THE_LIMITS = {
    "million.json": (lambda: f'{{"events": [{",".join([EVENT] * 10**6)}]}}', "larger than the limit"),
    "line.jsonl": (lambda: f'{{"events": [{",".join([EVENT] * 10**5)}]}}', "line 1: it is longer than the limit"),
    "many.json": (lambda: f'{{"events": [{",".join([EVENT] * 30_000)}]}}', "at most 1,000 events"),
    "billion.yaml": (lambda: "events: [{caption: a, duration: 1e9}]", "between 0 and 1,000,000 seconds"),
    "days.yaml": (lambda: "events: [{caption: a, duration: 1e6}]", "positions for at most 4,093"),
    "deep.json": (lambda: "[" * 500_000, "nested too deeply"),
    "deep.yaml": (lambda: "- " * 500_000, "levels of nesting"),
    "laughs.yaml": (lambda: "- &n0 a\n" + LAUGHS, "repeated by aliases"),
    "echo.yaml": (lambda: f"events:\n- &e {{caption: '{'a ' * 30_000}', duration: 1}}\n" + "- *e\n" * 990, "aliases"),
}
CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
from mev_wan.cli import main
for name in sys.argv[1:]:
    for command in ("generate", "preview"):
        assert main([command, name, "--model", "nano", "--out", "out"]) == 1
assert "torch" not in sys.modules
"""
SMALL = "--model", V1 / "model"
COMMANDS = {
    "generate": ("generate", V1 / "videos/ball.json", *SMALL, "--adapter", "none", "--steps", 1, "--num-frames", 5),
    "prepare": ("prepare", V1 / "release/annotations/mev.json", "--videos", V1 / "release", *SMALL),
    "export": ("export", V1 / "adapter"),
}


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def files(folder="."):
    return {path.absolute() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")
def test_timelines_past_the_limits_are_refused_under_a_memory_cap():
    for name, (text, _) in PAST_THE_LIMITS.items():
        Path(name).write_text(text())
    one_thread = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # each reserves address space
    done = subprocess.run([sys.executable, "-c", CAPPED, *PAST_THE_LIMITS], capture_output=True, env=one_thread)
    assert done.returncode == 0, done.stderr
    expected = [(name, cause) for name, (_, cause) in PAST_THE_LIMITS.items() for _ in ("generate", "preview")]
    for line, (name, cause) in zip(done.stderr.decode().splitlines(), expected, strict=True):
        assert line.startswith(f"mev-wan: {name}: ")
        assert cause in line
    assert not Path("out").exists()


def test_members_and_ids_that_point_outside_write_only_in_the_cache(cli, tmp_path):
    clip, names = (V1 / "videos/ball.mp4").read_bytes(), ["../../up.mp4", str(tmp_path / "absolute.mp4")]
    (footage := Path("a/b/footage")).mkdir(parents=True)
    with tarfile.open(footage / "shard.tar", "w") as shard:
        link = tarfile.TarInfo("link")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
        shard.addfile(link)
        for name in (*names, "link/through.mp4"):
            member = tarfile.TarInfo(name)
            member.size = len(clip)
            shard.addfile(member, io.BytesIO(clip))
    events = [{"caption": "the ball", "start_time": n, "end_time": n + 1} for n in range(2)]
    ids = [*names, "link/through.mp4"]
    Path("takes.json").write_text(json.dumps({"videos": [{"uuid": id, "events": events} for id in ids]}))
    before = files()
    assert cli("prepare", "takes.json", "--videos", footage, *SMALL, "--out", "a/b/cache")[0] == 0
    assert {sample["take"] for sample in json.loads(Path("a/b/cache/mev-cache.json").read_bytes())["samples"]} == {*ids}
    assert files() - files("a/b/cache") == before


@pytest.mark.parametrize("words", COMMANDS.values(), ids=COMMANDS)
def test_a_file_takes_its_name_only_when_it_is_whole(cli, monkeypatch, words):
    """So a kill at any moment leaves nothing half-written in sight. Ctrl-C also clears the scratch."""
    renamed, rename, stop_at = [], Path.replace, None

    def watched(draft, target):
        if len(renamed) == stop_at:
            raise KeyboardInterrupt
        whole = {path.relative_to(draft.absolute()): path.read_bytes() for path in files(draft) or [draft.absolute()]}
        renamed.append({Path(target).absolute() / name: data for name, data in whole.items()})
        return rename(draft, target)

    def all_came_whole(out):
        whole = {path: data for one in renamed for path, data in one.items()}
        return all(whole.get(path) == path.read_bytes() for path in files(out)) and not [*Path().rglob(".partial-*")]

    monkeypatch.setattr(Path, "replace", watched)
    assert cli(*words, "--out", "whole")[0] == 0
    assert files("whole")
    assert all_came_whole("whole")
    for stop_at in (len(renamed) - 1, len(renamed) // 2):
        renamed.clear()
        assert cli(*words, "--out", f"cut{stop_at}")[0] == 130
        assert all_came_whole(f"cut{stop_at}")


@pytest.mark.parametrize("out", [".", "file"])
def test_an_export_needs_a_new_folder(cli, out):
    Path("file").write_text("mine")
    status, printed = cli(*COMMANDS["export"], "--out", out)
    assert (status, printed.err) == (1, f"mev-wan: --out {out}: it must name a new folder\n")


@pytest.mark.parametrize("out", ["file", "file/a/v.mp4"])
def test_a_file_is_not_taken_for_the_videos_folder(cli, out):
    Path("file").write_text("mine")
    status, printed = cli(*COMMANDS["generate"], "--out", out)
    assert (status, printed.err) == (1, f"mev-wan: --out {out}: file is a file, and not a folder\n")


ASS = "[Script Info]\n\n[Events]\nFormat: Layer, Start, End, Style, Text\nDialogue: 0,0:00:00.00,0:00:01.00,Default,a|b"
VIDEOS = "--videos=.", "--out=out"
TAKES_A_TIMELINE = [("generate", "?", "--model=nano", "--out=out"), ("preview", "?", "--out=out")]
TAKES_ANNOTATIONS = [
    ("inspect", "?"),
    ("prepare", "?", "--model=nano", "--out=out"),
    ("dataset", "split", "?", "--out=out"),
    ("dataset", "score", "?", *VIDEOS),
    ("dataset", "caption", "?", *VIDEOS, "--model=openai:m", "--dry-run"),
    ("dataset", "segment", "?", *VIDEOS),
    ("dataset", "audit", "?", *VIDEOS, "--split=s.json"),
    ("dataset", "review", "?", "sheet.csv", "--dry-run"),
    ("dataset", "compare", "?", "?"),
    ("dataset", "merge", "?", "other.csv", "--out=out"),
    ("records", "draw", "?", f"--split={V1 / 'splits.json'}", "--out=out"),
    ("records", "export", V1 / "evaluation/records.json", "--annotations", "?", "--out=out"),
]


@pytest.mark.parametrize("name", ["a.ass", "chapters.txt", "frames", "frames/0001.png"])
def test_a_file_of_another_kind_is_told_what_is_taken(cli, name):
    Path("a.ass").write_text(ASS, encoding="utf-8-sig")
    Path("chapters.txt").write_text("0:00 Intro\n0:12 Part 1: the dog, wet\n1:30 The end\n")
    Path("frames").mkdir()
    Path("frames/0001.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    for command in TAKES_A_TIMELINE + TAKES_ANNOTATIONS:
        status, printed = cli(*(name if word == "?" else word for word in command))
        taken = "YAML or JSON with a list of events, SubRip" if command in TAKES_A_TIMELINE else "csv"
        assert status == 1 and f"{name}: " in printed.err and taken.lower() in printed.err.lower(), command
