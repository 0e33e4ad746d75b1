import json
import shutil
from pathlib import Path

import pytest

from tests.evaluation.protocol_files import annotated, write_json

FLAGS = [
    "--annotations",
    "annotations.json",
    "--split",
    "splits.json",
    "--draws",
    "1",
    "--prompts",
    "2",
    "--judge",
    "pixel",
    "--out",
    "run",
]
FILE = """\
annotations: annotations.json
split: splits.json
draws: 1
prompts: 2
judge: pixel
out: run
model: nano
steps: 2
methods:
  flat: {flat: true, num-inference-steps: 1}
  timeline:
"""


@pytest.fixture(autouse=True)
def _inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_json(tmp_path / "annotations.json", {"videos": [annotated(uuid) for uuid in "abcd"]})
    write_json(tmp_path / "splits.json", {"format_version": 1, "videos": dict.fromkeys("bcd", "test")})
    Path("e.yaml").write_text(FILE)


def stamps(pattern):
    return {file: file.stat().st_mtime_ns for file in Path("run").glob(pattern)}


def made_with(name):
    records = [json.loads(file.read_text()) for file in Path("run/videos", name).glob("*.json")]
    return [(record["flat"], record["settings"]["num_inference_steps"]) for record in records]


def test_one_command_does_what_the_steps_do_and_resumes(cli):
    assert "flat: of 2 videos, 2 to make and 2 to judge" in cli("experiment", "e.yaml", "--dry-run")[1].out
    assert not Path("run").exists()
    status, printed = cli("experiment", "e.yaml")
    assert status == 0 and "No clear winner" in printed.out and Path("run/index.html").is_file()
    assert (made_with("flat"), made_with("timeline")) == ([(True, 1)] * 2, [(False, 2)] * 2)

    annotations = "--annotations", "annotations.json"
    cli("records", "draw", "annotations.json", *FLAGS[2:8], "--out", "records.json")
    assert Path("records.json").read_text() == Path("run/records.json").read_text()
    _, printed = cli(
        "records", "generate", "records.json", *annotations, "--model=nano", "--steps=2", "--out=run/videos/timeline"
    )
    assert "2 of 2 videos are already made" in printed.err
    cli("evaluate", "run/videos/flat", "--records", "records.json", *annotations, "--judge", "pixel", "--out", "alone")
    assert Path("alone/per_video_metrics.csv").read_text() == Path("run/results/flat/per_video_metrics.csv").read_text()

    lost = next(Path("run/videos/flat").glob("*.mp4"))
    lost.unlink()
    kept = stamps("videos/*/*.mp4") | stamps("results/*/answers/*")
    assert (
        "2 videos, 1 to make and 1 to judge\ntimeline: of 2 videos, 0 to"
        in cli("experiment", "e.yaml", "--dry-run")[1].out
    )
    shutil.copytree("run/videos/timeline", "theirs", ignore=shutil.ignore_patterns("*.json"))
    methods = ["--method", "flat", "flat=true", "steps=1", "--method", "timeline", "--method", "other", "videos=theirs"]
    assert cli("experiment", *FLAGS, "--model", "nano", "--steps", 2, *methods)[0] == 0
    assert lost.exists() and kept.items() < (stamps("videos/*/*.mp4") | stamps("results/*/answers/*")).items()
    scores = json.loads(Path("run/statistics.json").read_text())["methods"]
    assert list(scores) == ["flat", "timeline", "other"] and scores["other"] == scores["timeline"]

    for change in ("--prompts=1", "--steps=3"):
        assert "--overwrite" in cli("experiment", "e.yaml", change)[1].err
    assert cli("experiment", "e.yaml", "--prompts=1", "--overwrite")[0] == 0
    assert json.loads(Path("run/statistics.json").read_text())["methods"]["flat"]["judged"] == 1


def test_a_flag_wins_over_the_file_even_at_its_default(cli):
    assert "flat: of 10 videos" in cli("experiment", "e.yaml", "--draws", 5, "--dry-run")[1].out
    cli("records", "draw", "annotations.json", "--split=splits.json", "--draws=1", "--prompts=3", "--out=r.json")
    assert "flat: of 3 videos" in cli("experiment", "e.yaml", "--records", "r.json", "--dry-run")[1].out


def test_several_processes_share_the_videos_and_leave_the_judging(cli, monkeypatch):
    for name, value in {"RANK": "1", "LOCAL_RANK": "0", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    status, printed = cli("experiment", "e.yaml", "--method", "timeline")
    assert status == 0 and "run it again as one process" in printed.out
    assert len(stamps("videos/*/*.mp4")) == 1 and not Path("run/results").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("judge: pixel\n", "", "give --judge"),
        ("split:", "records: r.json\nsplit:", "either --split"),
        ("prompts: 2", "prompts: two", "e.yaml: prompts: invalid int value"),
        ("prompts: 2", "prompts: [2, 3]", "e.yaml: prompts: has too many values"),
        ("prompts: 2", "prompts:", "e.yaml: prompts: expected a value"),
        ("prompts: 2", "promts: 2", "e.yaml: there is no option 'promts'"),
        ("prompts: 2", "overwrite: true", "e.yaml: overwrite: cannot be set here"),
        ("timeline:", "timeline: {sampelr: euler}", "e.yaml: method timeline: there is no option 'sampelr'"),
        ("timeline:", "timeline: {seed: 3}", "method timeline: seed: cannot be set here"),
        ("timeline:", "timeline: {adapter: nowhere}", "method timeline: "),
        ("timeline:", "timeline: {videos: nowhere}", "method timeline: nowhere: not a folder"),
        ("timeline:", "timeline: {videos: ., steps: 2}", "goes with no other option"),
        ("timeline:", "flat:", "e.yaml: flat is given twice"),
        ("timeline:", "FLAT:", "method FLAT: the name is given twice"),
        ("timeline:", "../up:", "a name is up to 50"),
        (FILE[FILE.index("methods") :], "methods: [flat]", "write each on its own line"),
    ],
)
def test_a_fault_in_any_method_is_one_message_before_any_work(cli, old, new, message):
    Path("e.yaml").write_text(FILE.replace(old, new))
    status, printed = cli("experiment", "e.yaml")
    assert status == 1 and message in printed.err and printed.err.count("\n") == 1
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["flat"], "write 'flat' as OPTION=VALUE"),
        (["steps=1", "steps=2"], "steps is given twice"),
        (["num-frames=5", "num_frames=9"], "num_frames is given twice"),
        (["lora=first.safetensors", "lora=second.safetensors"], "first.safetensors"),
    ],
)
def test_a_methods_flags_are_checked_too(cli, words, message):
    status, printed = cli("experiment", "e.yaml", "--method", "a", *words)
    assert status == 1 and "method a: " in printed.err and message in printed.err
