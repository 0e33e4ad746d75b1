import json
import shutil
from itertools import pairwise

import json5
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mev_wan import Event, Timeline
from mev_wan.annotation.marks import makers, spans_of
from mev_wan.annotation.segmenting import embedded
from mev_wan.annotation.segmenting.boundaries import boundaries, overlapping_chunks, stitch
from mev_wan.data import UNCAPTIONED, read_annotations, write_video
from mev_wan.data.video.media import Media
from mev_wan.toy import world
from mev_wan.vlm import Failure
from tests.annotation.scripted import Scripted

EVENTS = {"wakes": (0, 3), "yawns": (3, 9.1), "sits": (9.1, 16), "sleeps": (16, 20)}


def truthful(question):
    """Times count from the window's start, and run past both of its ends."""
    events = [
        {"start": start - question.start, "end": end - question.start, "explanation": text}
        for text, (start, end) in EVENTS.items()
    ]
    return {"status": "multiple", "events": events}


@pytest.fixture
def footage(tmp_path):
    write_video(tmp_path / "in" / "day" / "long.mp4", np.zeros((20, 16, 16, 3), np.uint8), 1)
    (tmp_path / "in" / "broken.mp4").write_text("no video")
    return tmp_path / "in"


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.integers(2, 60), st.floats(4, 30), st.sets(st.integers(1, 59)), st.randoms())
def test_windows_neither_lose_nor_repeat_a_boundary(seconds, length, marks, random):
    truth, spans = sorted(mark for mark in marks if mark < seconds), overlapping_chunks(seconds, length)
    assert (spans[0][0], spans[-1][1]) == (0, seconds)
    assert all(end - start <= length + 2e-3 for start, end in spans)
    found = [[time + random.uniform(-0.2, 0.2) for time in truth if start < time < end] for start, end in spans]
    assert stitch(spans, found) == pytest.approx(truth, abs=0.21)


def test_a_model_sees_windows_at_8_fps_over_two_ranks(footage, tmp_path, cli, monkeypatch):
    model, out = Scripted(monkeypatch, truthful), tmp_path / "events.json"
    words = "dataset", "segment", footage, "--out", out, "--model=any", "--window=8", "--target=explanation"
    assert cli(*words, "--dry-run")[1].out == "3 calls to make\n"
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in (0, 1):
        assert not out.exists()
        monkeypatch.setenv("RANK", str(rank))
        status, output = cli(*words)
    assert sorted((asked.start, asked.end, asked.fps) for asked in model.asked) == [(0, 8, 8), (6, 14, 8), (12, 20, 8)]
    (take,) = read_annotations(out)
    assert (status, take.id, spans_of(take)) == (0, "day/long.mp4", list(EVENTS.values()))
    assert [record.fields["explanation"] for record in take.records] == list(EVENTS)
    assert "broken.mp4: " in output.err
    assert (cli(*words)[0], len(model.asked)) == (0, 3)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ({"status": "single", "events": []}, [(0, 20)]),
        ({"status": "single", "events": [(0, 1), (1, 2)]}, [(0, 20)]),
        (
            {"status": "multiple", "events": [(9, 99), (-5, 4.8), (5.2, 9), (7, 7), (19.9, 20)]},
            [(0, 5), (5, 9), (9, 20)],
        ),
        ({"status": "multiple", "events": [(30, 40)]}, "times none"),
        (Failure("blocked"), "no answer for 0 s to 20 s (blocked)"),
    ],
)
def test_loose_answers_are_tidied_or_listed(footage, tmp_path, cli, monkeypatch, reply, expected):
    if isinstance(reply, dict):
        reply = reply | {"events": [{"start": start, "end": end} for start, end in reply["events"]]}
    Scripted(monkeypatch, lambda _: reply)
    (footage / "broken.mp4").unlink()
    status, output = cli("dataset", "segment", footage, "--out", out := tmp_path / "events.json", "--model=any")
    if isinstance(expected, str):
        assert (status, expected in output.err, out.exists()) == (1, True, False)
    else:
        assert spans_of(read_annotations(out)[0]) == expected


def test_corrections_come_back_and_are_never_overwritten(footage, tmp_path, cli, monkeypatch):
    Scripted(monkeypatch, truthful)
    (tmp_path / "kept.csv").write_text("video,start,end,prompt\nlong,0,20,A nap\n../../gone,0,1,\n")
    out, project = tmp_path / "events.json", tmp_path / "review" / "day" / "long-proj.llc"
    words = (
        "dataset",
        "segment",
        tmp_path / "kept.csv",
        "--videos",
        footage,
        "--model=any",
        "--projects",
        tmp_path / "review",
    )
    assert "has no video named ../../gone" in cli(*words, "--out", tmp_path / "other.json")[1].err
    assert "0 hold corrections" in cli(*words, "--out", out)[1].out
    saved = json.loads(project.read_text())
    assert (project.parent / saved["mediaFileName"]).samefile(footage / "day" / "long.mp4")

    saved["cutSegments"][1:] = [{"start": 3, "end": 20.04, "name": "It dozes."}]
    project.write_text(corrected := json.dumps(saved))
    assert "1 hold corrections" in cli(*words, "--out", out)[1].out
    (take,) = read_annotations(out)
    assert take.timeline == Timeline("A nap", [Event(UNCAPTIONED, 0, 3), Event("It dozes.", 3, 20)])
    marks = [makers(record.fields) for record in take.records]
    assert marks == [{"times": "model-labelled: scripted"}, {"times": "person", "caption": "person"}]
    assert project.read_text() == corrected


@pytest.mark.parametrize("kept", [[(0, 4), (4, 20)], [(0, 3), (9.1, 16)]])  # moved, or only deleted
def test_corrections_outlive_their_project(footage, tmp_path, cli, monkeypatch, kept):
    Scripted(monkeypatch, truthful)
    out, project = tmp_path / "events.json", tmp_path / "review" / "day" / "long-proj.llc"
    words, projects = ("dataset", "segment", footage, "--model=any", "--out", out), f"--projects={tmp_path / 'review'}"

    def rerun(spans, *options):
        project.write_text(
            json.dumps(
                {"cutSegments": [{"start": start, "end": end} for start, end in spans], "mediaFileName": "long.mp4"}
            )
        )
        status, output = cli(*words, *options)
        assert (status, spans_of(read_annotations(out)[0])) == (0, kept)
        return output

    cli(*words, projects)
    assert "1 hold corrections" in rerun(kept, projects).out
    assert "1 videos keep the corrections" in rerun(kept).out
    assert "long-proj.llc: the project (long.mp4), event 2" in rerun([(0, 2), (9, 2)], projects).err
    (footage / "day" / "long.mp4").rename(footage / "other.mp4")
    assert "has corrections for day/long.mp4" in cli(*words)[1].err
    assert "not its work" in cli("dataset", "merge", out, project, "--out", out)[1].err


class Editor:
    """Runs `segment` with a model that cuts where it is told to, and saves projects as LosslessCut does."""

    def __init__(self, footage, cli, monkeypatch):
        self.footage, self.cli, self.monkeypatch = footage, cli, monkeypatch
        self.out, self.folder = footage.parent / "events.json", footage.parent / "review"
        self.project = self.folder / "day" / "long-proj.llc"

    def segment(self, *cuts, projects=True):
        events = [{"start": a, "end": b, "explanation": f"from {a}"} for a, b in pairwise([0, *cuts, 20])]
        Scripted(self.monkeypatch, lambda _: {"status": "multiple", "events": events}).name = f"cuts at {cuts[0]}"
        words = "--model=any", "--target=explanation", "--out", self.out, *[f"--projects={self.folder}"] * projects
        assert self.cli("dataset", "segment", self.footage, *words)[0] == 0
        (take,) = read_annotations(self.out)
        marks = [makers(record.fields)["times"].removeprefix("model-labelled: ") for record in take.records]
        return dict(zip(spans_of(take), marks, strict=True))

    def save(self, change=lambda segments: None, project=None):
        saved = json5.loads((project := project or self.project).read_text())
        saved["cutSegments"] = [segment | {"selected": True} for segment in saved["cutSegments"]]
        change(saved["cutSegments"])
        project.write_text(json5.dumps(saved | {"version": 2}, indent=2).replace(".0,", ","))


@pytest.fixture
def editor(footage, cli, monkeypatch):
    editor = Editor(footage, cli, monkeypatch)
    editor.segment(3, 9)
    return editor


def move_the_last_cut(segments):
    segments[-2]["end"] = segments[-1]["start"] = 12


@pytest.mark.parametrize("history", ["none", "a run without projects", "a lost output", "an older release's projects"])
@pytest.mark.parametrize("moved", [False, True])
def test_marks_follow_a_projects_values_under_other_settings(editor, history, moved):
    editor.save(move_the_last_cut) if moved else editor.save()
    if history == "a run without projects":
        editor.segment(7, projects=False)
    elif history == "a lost output":
        editor.out.unlink()
    elif history != "none":
        shutil.rmtree(editor.folder / ".proposals.work" / "proposed")
    corrected = {(0, 3): "cuts at 3", (3, 12): "person", (12, 20): "person"}
    for _ in range(2):
        assert editor.segment(12) == (corrected if moved else {(0, 12): "cuts at 12", (12, 20): "cuts at 12"})
    assert len(json5.loads(editor.project.read_text())["cutSegments"]) == 2 + moved


@pytest.mark.parametrize(
    "note", [lambda segments: segments.append({"start": 5}), lambda segments: segments[0]["tags"].update(odd="light")]
)
def test_a_project_with_a_marker_or_a_tag_is_kept(editor, note):
    editor.save(note)
    saved = editor.project.read_text()
    assert list(editor.segment(12).values()) == ["cuts at 3"] * 3 and editor.project.read_text() == saved


def test_a_correction_that_is_undone_loses_its_mark(editor):
    proposed = editor.project.read_text()
    editor.save(move_the_last_cut)
    assert "person" in editor.segment(3, 9).values()
    editor.project.write_text(proposed + "\n")
    assert set(editor.segment(3, 9).values()) == {"cuts at 3"}


@pytest.mark.parametrize("within", ["", "day", "day/long-proj.llc"])
def test_a_project_that_nobody_opened_is_no_vote(editor, cli, tmp_path, within):
    copies = [shutil.copytree(editor.folder, tmp_path / name, symlinks=True) for name in "abcd"]
    words = "dataset", "merge", *(copy / within for copy in copies), "--out", tmp_path / "agreed.json"
    editor.save(move_the_last_cut, copies[0] / "day" / "long-proj.llc")
    assert "no video has two votes" in cli(*words)[1].err
    editor.save(move_the_last_cut, copies[1] / "day" / "long-proj.llc")
    assert cli(*words)[1].err.count("so it is no vote") == 2
    assert spans_of(read_annotations(tmp_path / "agreed.json")[0]) == [(0, 3), (3, 12), (12, 20)]


def test_each_rank_takes_a_gpu_of_its_own(footage, tmp_path, cli, monkeypatch):
    model, devices = Scripted(monkeypatch, truthful), []
    monkeypatch.setattr("mev_wan.cli.vlm_options.open_model", lambda *_, device, **__: devices.append(device) or model)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    for name, value in (("RANK", "1"), ("LOCAL_RANK", "1"), ("WORLD_SIZE", "2")):
        monkeypatch.setenv(name, value)
    for stage in ("segment", "curate"):
        cli("dataset", stage, footage, "--model=any", "--dry-run", "--out", tmp_path / f"{stage}.json")
    assert devices == ["cuda:1", "cuda:1"]


def test_the_embedded_segmenter_sees_a_change_of_colour_or_direction_alone(tmp_path, cli, monkeypatch):
    pytest.importorskip("ruptures")
    captions = ["the red ball moves left", "the red ball moves up", "the blue ball moves up"]
    events = [Event(caption, *span) for caption, span in zip(captions, pairwise([0, 0.75, 2.25, 3.5]), strict=True)]
    frames = world.render(Timeline("", events), np.random.default_rng(0))
    write_video(tmp_path / "in" / "ball.mp4", frames, world.FPS)
    write_video(tmp_path / "in" / "blink.mp4", frames[:1], world.FPS)
    assert cli("dataset", "segment", tmp_path / "in", "--out", tmp_path / "events.json")[0] == 0
    ball, blink = read_annotations(tmp_path / "events.json")
    assert boundaries(spans_of(ball)) == pytest.approx([0.75, 2.25], abs=0.25)
    assert spans_of(blink) == [(0, 0.062)]


def test_change_points_of_a_long_video_are_found_in_windows(monkeypatch):
    pytest.importorskip("ruptures")
    shots = np.repeat(np.eye(4, dtype=np.float32), [100, 745, 900, 655], axis=0)  # 300 s
    monkeypatch.setattr(embedded.EmbeddedSegmenter, "_describe", lambda *_: (shots, np.zeros((2399, 4), np.float32)))
    found = embedded.EmbeddedSegmenter().boundaries(Media("any"))
    assert found == pytest.approx([100 / 8, 845 / 8, 1745 / 8], abs=0.07)
