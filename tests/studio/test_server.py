"""The studio over HTTP: what it makes, and what it refuses to touch."""

import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

from mev_wan import InputError, generate
from mev_wan.data import write_video
from mev_wan.data.video.picture import Picture
from mev_wan.generation.record import read_record
from mev_wan.studio.server import MAX_UPLOAD, listen
from mev_wan.timeline.files import parse_timeline
from tests.fixtures import edit_json, write_nano_lora
from tests.studio.conftest import Studio, serving

RED, BLUE = "the red ball moves left", "the blue ball moves up"


def story(second=BLUE, lora=None, image=None):
    events = [{"caption": RED, "start": 0, "end": 1.5}, {"caption": second, "start": 1.5, "end": 3}]
    events[1] |= {"lora": lora} if lora else {}
    return {"prompt": "a ball", "events": events} | ({"keyframes": [{"time": 2, "image": image}]} if image else {})


def png(colour="red"):
    Image.new("RGB", (32, 32), colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """A studio with one take, whose folder holds links to the files in `private` beside it."""
    private = tmp_path_factory.mktemp("private")
    (private / "secret.png").write_bytes(png())
    write_nano_lora(private / "secret.safetensors")
    named = write_nano_lora(tmp_path_factory.mktemp("named") / "style.safetensors")
    with serving(tmp_path_factory.mktemp("studio"), [str(named)]) as studio:
        assert studio.make(timeline=story())["error"] is None
        generate(parse_timeline(story()), private / "secret.mp4", **studio.session.keywords)
        for suffix in ("png", "safetensors", "mp4", "json"):
            (studio.root / f"link.{suffix}").symlink_to(private / f"secret.{suffix}")
        (studio.root / "door").symlink_to(private)
        yield studio, private, named


@pytest.fixture
def touched(shared, monkeypatch):
    """The private files that Python opens or asks about, through whatever links."""
    seen, resolving = [], []

    def watch(module, name, follows):
        def spy(path, *others, **keywords):
            if isinstance(path, str | Path) and not resolving:
                resolving.append(path)
                whole = follows and keywords.get("follow_symlinks", True)
                real = os.path.realpath(path if whole else Path(path).parent)
                resolving.clear()
                seen.extend([path] if Path(real).is_relative_to(shared[1]) else [])
            return original(path, *others, **keywords)

        original = getattr(module, name)
        monkeypatch.setattr(module, name, spy)

    for watched in (
        (os, "stat", True),
        (os, "lstat", False),
        (io, "open", True),
        (sys.modules["builtins"], "open", True),
    ):
        watch(*watched)
    assert (shared[0].root / "link.png").exists() and seen.pop()  # the spies do see
    return seen


def test_an_edit_is_the_commands_video_and_the_plan_foretells_its_frames(studio, cli, tmp_path):
    studio.make(timeline=story(), seeds="3")
    draft = {"timeline": story("the green ball moves up"), "seeds": "4", "from_video": "take-0001.mp4"}
    plan, (take,) = studio.call("plan", draft), studio.make(**draft)["takes"]
    assert (take["name"], take["source"], take["seed"]) == ("take-0002.mp4", "take-0001.mp4", "4")
    ((start, stop, _),) = read_record(studio.root / "take-0002.json").given["kept"]
    assert start == 0 and plan["made"] == [pytest.approx([stop / 49 * 3, 3], abs=4 / 16)]

    (edited := tmp_path / "edited.json").write_text(json.dumps(draft["timeline"]))
    words = "--from", studio.root / "take-0001.mp4", "--seed", 4, "--device", "cpu", "--out", tmp_path / "same.mp4"
    assert cli("generate", edited, *words)[0] == 0
    assert (tmp_path / "same.mp4").read_bytes() == (studio.root / "take-0002.mp4").read_bytes()


def test_a_commands_pictures_join_the_timeline_and_a_damaged_record_is_listed(studio):
    (picture := studio.root / "first.png").write_bytes(png())
    generate(parse_timeline(story()), studio.root / "mine.mp4", image=picture, **studio.session.keywords)
    (studio.root / "footage.mp4").touch()
    (studio.root / "TAKE-0007.mp4").touch()
    (studio.root / "TAKE-0007.json").write_text('{"mev_wan_version": "0.1.0"}')
    damaged, mine = sorted(studio.call("studio")["takes"], key=lambda take: take["name"])
    assert "TAKE-0007.json: model" in damaged["error"]
    assert mine["timeline"]["keyframes"] == [{"time": 0, "image": str(picture)}]
    assert studio.call("plan", {"timeline": mine["timeline"], "from_video": "mine.mp4"})["made"] == []
    assert studio.make(timeline=story())["takes"][0]["name"] == "take-0008.mp4"
    edit_json(record := studio.root / "mine.json", given={"reference": [str(picture)]})
    assert studio.call("timeline", record.read_bytes(), name="mine.json")["timeline"]["references"] == [str(picture)]


@pytest.mark.parametrize(
    "name", ["{private}/secret", "{private}/absent", "../{private.name}/secret", "link", "door/secret", "door/absent"]
)
def test_no_path_leads_outside_the_folder(shared, touched, name):
    studio, name = shared[0], name.format(private=shared[1])
    drafts = [{"timeline": story(image=f"{name}.png")}, {"timeline": story(lora=f"{name}.safetensors:0.5")}]
    drafts += [{"timeline": story() | {"references": [f"{name}.png"]}}]
    drafts += [{"timeline": story(), "from_video": f"{name}.{suffix}"} for suffix in ("mp4", "json")]
    faults = [studio.call("plan", draft)["fault"] for draft in drafts]
    faults += [studio.make(**draft)["error"] for draft in drafts]
    faults += [studio.call("media", name=f"{name}.png")["fault"]]
    assert all(re.search("outside the studio's folder|does not follow", fault) for fault in faults)
    assert faults[0].startswith("keyframe 1: ") and faults[1].startswith("event 2: ")
    assert faults[2].startswith("references: ")
    assert not touched


def test_no_record_or_imported_file_leads_outside_the_folder(shared, touched):
    studio, private, _ = shared
    picture, weights = str(private / "secret.png"), str(private / "secret.safetensors")
    segment = {"start": 0, "length": 48, "prompt": RED, "imageFile": picture}
    director = {
        "version": 1,
        "settings": {"frame_rate": 16, "duration_frames": 48},
        "timeline": {"segments": [segment]},
    }
    assert "fault" in studio.call("plan", {"timeline": director})
    for document in (director, story(image=picture, lora=weights), story() | {"references": picture}):
        imported = studio.call("timeline", document, name="secret.png.json")["timeline"]
        assert "outside" in studio.call("plan", {"timeline": imported})["fault"]

    record, (video, copy) = studio.root / "take-0001.json", (studio.root / f"copy.{end}" for end in ("mp4", "json"))
    video.write_bytes(record.with_suffix(".mp4").read_bytes())
    for changes, refused in (
        ({"loras": [{"path": weights}]}, True),
        ({"transformer": weights}, True),
        ({"model": weights}, True),
        ({"decoder": str(private / "taew2_1.SAFETENSORS")}, True),
        ({"timeline": director}, True),
        ({"model": str(private), "adapter": str(private)}, False),
        ({"given": {"image": picture, "last_image": picture, "video": str(private / "secret.mp4")}}, False),
        ({"given": {"reference": [picture]}}, False),
    ):
        copy.write_text(record.read_text())
        edit_json(copy, **changes)
        studio.call("timeline", copy.read_bytes(), name="copy.json")
        assert "copy.mp4" in [take["name"] for take in studio.call("studio")["takes"]]
        assert ("fault" in studio.call("plan", {"timeline": story(), "from_video": "copy.mp4"})) == refused
    copy.unlink()
    copy.symlink_to(private / "secret.json")
    assert "does not follow" in studio.call("plan", {"timeline": story(), "from_video": "copy.mp4"})["fault"]
    assert not touched


def test_a_lora_that_was_named_at_the_start_may_be_used(shared):
    studio, _, named = shared
    assert str(named) in studio.call("studio")["loras"]
    assert studio.call("plan", {"timeline": story(lora=f"{named}:0.5")})["made"] == [[0, 3]]
    assert studio.request("/api/media", name=str(named))[0] == 404


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "studio.example"},
        {"Host": "localhost.example"},
        {"Origin": "http://studio.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_other_hosts_and_origins_are_refused(shared, headers):
    studio, jobs = shared[0], len(shared[0].session.jobs)
    assert studio.request("/api/start", {"timeline": story()}, headers)[0] == 403
    assert studio.request("/api/media", None, headers, name="take-0001.mp4")[0] == 403
    assert len(studio.session.jobs) == jobs


def test_the_page_has_a_policy_and_only_its_own_files_are_served(shared):
    status, headers, _ = shared[0].request("/", None, {"Host": "localhost:9000"})  # as through an SSH tunnel
    assert status == 200 and headers["Content-Security-Policy"].startswith("default-src 'none'; script-src 'self';")
    assert {shared[0].request(path)[0] for path in ("/server.py", "/../server.py", "/%2e%2e/server.py", "/..")} == {404}


def test_uploads_are_checked_and_stay_in_the_folder(studio):
    path = Path(studio.call("picture", png(), name="../../a <b>.PNG"))
    assert path.parent == studio.root and re.fullmatch(r"a-b--\w{12}\.png", path.name)
    assert studio.call("picture", png("blue"), name="../../a <b>.PNG") != str(path) and path.read_bytes() == png()
    assert studio.call("picture", b"<svg/>", name="a.svg")["fault"].startswith("a.svg: not a readable picture")
    assert "limit of 32 MiB" in studio.call("picture", bytes(MAX_UPLOAD + 1), name="a.png")["fault"]
    assert studio.call("timeline", b"events: [", name="a.yaml")["fault"].startswith("a.yaml: line 1")
    assert len(list(studio.root.iterdir())) == 2


@pytest.mark.parametrize(
    ("draft", "message"),
    [
        (b"[", "not valid JSON"),
        (b"[]", "expected a mapping"),
        ({}, "expected a mapping"),
        ({"timeline": story(), "seeds": "1-9"}, "at most 8"),
        ({"timeline": story(), "from_video": 3}, "must be a name"),
        ({"timeline": story(), "from_video": "a\0.mp4"}, "no such file"),
        ({"timeline": story(), "from_video": "a" * 5000 + ".mp4"}, "too long"),
        ({"timeline": story(), "from_video": "take-0001.mp4", "redo": "3"}, "there is no event 3"),
        ({"timeline": story(image="absent.png")}, "absent.png: not a readable picture"),
        ({"timeline": {"events": [{"caption": RED, "duration": 900_000}]}}, "num_frames is"),
    ],
)
def test_a_bad_draft_gets_a_message(shared, draft, message):
    assert message in shared[0].call("plan", draft)["fault"]


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_the_command_listens_on_loopback_alone_and_its_takes_outlive_a_stop(tmp_path, start, stop):
    words = "-m", "mev_wan", "studio", "--model", "nano", "--steps", "2", "--port", "0", "--no-open", "--out", "studio"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, *words], cwd=tmp_path, env=environment, stdout=subprocess.PIPE) as command:
        try:
            studio = Studio(int(re.search(rb":(\d+)/", command.stdout.readline())[1]), tmp_path / "studio")
            assert [each.laddr for each in psutil.Process(command.pid).net_connections()] == [
                ("127.0.0.1", studio.port)
            ]
            studio.make(timeline=story())
            studio.make(timeline=story(RED), from_video="take-0001.mp4")
            key = studio.call("start", {"timeline": {"events": [{"caption": RED, "duration": 600}]}})
            while not studio.call(f"jobs/{key}")["share"]:
                pass
            command.send_signal(stop)
            assert command.wait(60) == (-stop if stop == signal.SIGKILL else 0)
        finally:
            command.kill()
    if stop != signal.SIGKILL:  # the unfinished video leaves nothing behind
        assert {file.stem for file in studio.root.iterdir()} == {"take-0001", "take-0002"}
    studio = start(port=studio.port)
    found = {take["name"]: take["source"] for take in studio.call("studio")["takes"]}
    assert found == {"take-0001.mp4": "", "take-0002.mp4": "take-0001.mp4"}
    assert "restarted" in studio.call(f"jobs/{key}")["fault"]
    assert studio.make(timeline=story())["takes"][0]["name"] == "take-0003.mp4"


def test_the_command_says_what_is_wrong(cli, tmp_path, monkeypatch):
    words = "studio", "--model", "nano", "--no-open", "--out", tmp_path
    with listen(0) as taken:
        assert "choose another --port" in cli(*words, "--port", taken.getsockname()[1])[1].err
    assert "height must be a multiple" in cli(*words, "--port", 0, "--height", 33)[1].err
    assert "absent.safetensors: no such file" in cli(*words, "--event-lora", "absent.safetensors")[1].err
    monkeypatch.setitem(sys.modules, "aiohttp.web", None)
    assert 'pip install ".[studio]"' in cli(*words)[1].err


def test_planning_again_decodes_only_the_files_that_have_changed(shared, monkeypatch):
    studio, opened = shared[0], []
    (picture := studio.root / "pinned.png").write_bytes(png())
    shutil.copy(studio.root / "take-0001.json", studio.root / "planned.json")
    video = shutil.copy(studio.root / "take-0001.mp4", studio.root / "planned.mp4")
    draft = {"timeline": story(RED, image=picture.name), "from_video": video.name}
    first = studio.session.plan(draft)
    monkeypatch.setattr(Image, "open", lambda *given, call=Image.open, **k: opened.append(given) or call(*given, **k))
    monkeypatch.setattr(Picture, "__call__", lambda *given, call=Picture.__call__: opened.append(given) or call(*given))
    assert studio.session.plan(draft) == first
    assert len(opened) == 1  # the video's first frame, for its size

    write_video(video, np.zeros((9, 32, 32, 3), np.uint8), 16)
    with pytest.raises(InputError, match="it has 9 frames"):
        studio.session.plan(draft)
    picture.write_bytes(png()[:50])
    with pytest.raises(InputError, match="not a readable picture"):
        studio.session.plan(draft)
