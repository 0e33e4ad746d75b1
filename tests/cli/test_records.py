import json

import pytest
import yaml

from mev_wan.data import read_annotations, read_video
from tests.evaluation.protocol_files import CAPTIONS, annotated, record, video_name, write_json


@pytest.fixture
def annotations(tmp_path):
    return write_json(tmp_path / "annotations.json", {"videos": [annotated(uuid) for uuid in "abcdef"]})


@pytest.fixture
def draw(cli, tmp_path, annotations):
    videos = {"a": "train", "b": "test", "c": "validation", "d": "test", "e": "test"}  # and f is excluded
    split = write_json(tmp_path / "splits.json", {"format_version": 1, "videos": videos})
    return lambda *words: cli("records", "draw", annotations, "--split", split, "--out", tmp_path / "r.json", *words)


def test_draws_come_from_the_test_split_and_replace_nothing_unasked(draw, tmp_path):
    assert "a draw of 128 needs" in draw()[1].err
    assert draw("--prompts", 3)[0] == draw("--prompts", 3)[0] == 0
    records = json.loads((tmp_path / "r.json").read_text())
    assert sorted((seed, r["uuid"]) for r in records for seed in r["seeds"]) == [
        (s, u) for s in range(5) for u in "bde"
    ]
    assert len(read_annotations(tmp_path / "r.json")) == len(records)
    assert "--overwrite" in draw("--prompts", 2)[1].err
    assert draw("--prompts", 2, "--overwrite")[0] == 0


def test_a_video_whose_name_is_too_long_for_a_record_is_named(cli, tmp_path):
    annotations = write_json(tmp_path / "a.json", {"videos": [annotated(name := "兔" * 70)]})
    split = write_json(tmp_path / "splits.json", {"format_version": 1, "videos": {name: "test"}})
    status, printed = cli("records", "draw", annotations, "--split", split, "--prompts", 1, "--out", tmp_path / "r")
    assert status == 1 and f"video {name}: its uuid and variant make a file name of over" in printed.err


def test_longlives_prompts_can_go_to_a_link_to_an_empty_folder(cli, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "empty")
    records = write_json(tmp_path / "r.json", [record("a")])
    assert cli("records", "export", records, "--equal-shares", "--out", tmp_path / "link")[0] == 0
    assert (tmp_path / "empty" / "run0000.jsonl").exists()


def test_the_whole_protocol_on_nano_with_two_ranks_and_a_rerun(draw, cli, tmp_path, annotations, monkeypatch):
    draw("--prompts", 1, "--draws", 2, "--seed", 100, "--events", 3, 3)
    records, videos = tmp_path / "r.json", tmp_path / "videos"
    words = "records", "generate", records, "--annotations", annotations, "--model", "nano", "--out", videos
    with monkeypatch.context() as environment:
        for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2"}.items():
            environment.setenv(name, value)
        assert cli(*words)[0] == 0
    (first,) = videos.glob("*.mp4")
    made = first.stat().st_mtime_ns
    assert cli(*words)[0] == 0 and first.stat().st_mtime_ns == made

    stems = {
        (r["uuid"], seed): f"{r['uuid']}_e1-e3_v05_structured_global_middle_plus_events_seed0{seed}"
        for r in json.loads(records.read_text())
        for seed in r["seeds"]
    }
    assert {video.stem for video in videos.glob("*.mp4")} == set(stems.values()) and len(read_video(first)) == 49
    for (uuid, seed), stem in stems.items():
        sidecar = json.loads((videos / f"{stem}.json").read_text())
        assert [sidecar[key] for key in ("uuid", "event_range", "prompt_variant_id", "seed")] == [
            uuid,
            "e1-e3",
            5,
            seed,
        ]
        assert [event["end"] * 16 / 49 for event in sidecar["timeline"]["events"]] == pytest.approx([1 / 6, 2 / 3, 1])

    options = "--records", records, "--annotations", annotations, "--judge", "pixel", "--out", tmp_path / "out"
    assert cli("evaluate", videos, *options)[0] == 0
    summary = json.loads((tmp_path / "out" / "summary_metrics.json").read_text())
    assert list(summary["by_seed"]) == ["100", "101"] and summary["overall"]["tga"] > 0.6


def test_longlive_gets_a_run_for_each_timing_and_its_videos_come_back(cli, tmp_path, annotations):
    records = write_json(tmp_path / "r.json", [record("a"), record("b", CAPTIONS[:2]), record("c")])
    (config := tmp_path / "base.yaml").write_text("seed: 1\nuse_ema: false\nmodel_kwargs: {sink_size: 3}\n")
    export, videos = tmp_path / "longlive", tmp_path / "videos"
    words = "records", "export", records, "--annotations", annotations, "--out", export, "--config", config
    assert "12n − 3" in cli(*words, "--num-frames", 49)[1].err
    assert "fits 2 events in 21 frames, not 3" in cli(*words, "--num-frames", 21)[1].err and not export.exists()
    assert cli(*words, "--seeds", 9)[0] == 0
    assert "it exists" in cli(*words)[1].err

    # Blocks start at pixel frames 9, 21, 33, 45, 57 and 69. The boundaries are at 13.5 and 54, and at 20.25.
    three, two = (yaml.safe_load(file.read_text()) for file in sorted(export.glob("*.yaml")))
    assert (three["switch_frame_indices"], two["switch_frame_indices"]) == ("3, 15", "6")
    assert [three[key] for key in ("seed", "num_output_frames", "use_ema")] == [9, 21, False]
    lines = [json.loads(line) for line in (export / "run0000.jsonl").read_text().splitlines()]
    assert [line["prompts"] for line in lines] == [[f"a ball on a dark background. {text}" for text in CAPTIONS]] * 2

    (export / "run0000").mkdir()
    assert three["output_folder"] == str(export / "run0000")
    for index, content in enumerate("ac"):
        (export / "run0000" / f"rank{index}-{index}-0_lora.mp4").write_text(content)
    status, printed = cli("records", "collect", export, "--out", videos)
    assert status == 1 and "run0001.jsonl, line 1" in printed.err
    assert {file.name: file.read_text() for file in videos.glob("*.mp4")} == {video_name(u, 9): u for u in "ac"}
    options = "--records", records, "--judge", "pixel", "--out", tmp_path / "out", "--dry-run"
    assert cli("evaluate", videos, *options, "--annotations", annotations)[0] == 0
    assert "generated for another prompt" in cli("evaluate", videos, *options, "--equal-shares")[1].err

    (videos / video_name("a", 9)).write_text("mine")
    assert "it exists" in cli("records", "collect", export, "--out", videos)[1].err
