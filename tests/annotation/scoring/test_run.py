import json

import numpy as np
import pytest

from mev_wan.annotation.scoring.retrieval import JointEncoder
from mev_wan.data import read_annotations, write_video
from mev_wan.data.annotations.labels import labels_of


def event(start, end, **fields):
    return {"start_time": start, "end_time": end, "caption": "e", **fields}


@pytest.fixture
def score(tmp_path, cli, joint_folders):
    """`a` holds one grey for a second, then flickers by 51 levels."""
    for id, greys in {"a": [100] * 8 + [100, 151] * 4, "b": [200] * 16}.items():
        write_video(
            tmp_path / f"{id}.mp4", np.ones((16, 32, 128, 3), np.uint8) * np.uint8(greys)[:, None, None, None], 8
        )
    prompt = {"short_caption": "dark", "long_caption": "dark. " * 20}
    videos = [
        {"uuid": "a", "global_prompt": prompt, "events": [event(0, 1), event(1, 2), event(5, 6)]},
        {"uuid": "b", "global_prompt": {"short_caption": "light"}, "events": [event(0, 2, vbench_scores={"x": 0.5})]},
        {"uuid": "lost", "events": [event(0, 1)]},
    ]
    (tmp_path / "in.json").write_text(json.dumps({"videos": videos}))
    where = "--videos", tmp_path, "--out", tmp_path / "out.json", "--encoder", joint_folders["CLIP"]
    return lambda *options: cli("dataset", "score", tmp_path / "in.json", *where, *options)


def test_each_event_gets_its_own_scores(score, tmp_path):
    status, printed = score("--retrieval", "none")
    assert status == 0 and "no video named lost" in printed.err and "a, the event at 5 s" in printed.err
    a, b, lost = read_annotations(tmp_path / "out.json")
    still, flickering, beyond = (labels_of(record).scores for record in a.records)
    steady = {"subject_consistency": 1, "background_consistency": 1, "temporal_flickering": 1, "motion": 0}
    assert still == pytest.approx(steady, abs=0.002)
    assert flickering["temporal_flickering"] == pytest.approx(0.8, abs=0.01)
    assert a.records[0].fields["labelled_by"]["vbench_scores"].startswith("model-labelled: VBench-style")
    assert (beyond, labels_of(b.records[0]).scores, labels_of(lost.records[0]).scores) == ({}, {"x": 0.5}, {})
    assert not (tmp_path / "out.retrieval.json").exists()


def test_recall_for_each_caption_length(score, tmp_path, joint_folders, monkeypatch):
    """Both texts are nearer to video a, but each video is nearer to its own text."""
    monkeypatch.setattr(JointEncoder, "video", lambda _, frames: np.eye(2)[int(frames.mean() > 175)])
    monkeypatch.setattr(JointEncoder, "text", lambda _, text: np.array([0.8, 0.6] if text == "light" else [1, 0]))
    assert score("--retrieval", joint_folders["Siglip"])[0] == 0
    report = json.loads((tmp_path / "out.retrieval.json").read_text())["captions"]
    perfect = {"1": 1, "5": 1, "10": 1}
    assert report == {
        "short": {"videos": 2, "in_pieces": 0, "text_to_video": perfect | {"1": 0.5}, "video_to_text": perfect},
        "long": {"videos": 1, "in_pieces": 1, "text_to_video": perfect, "video_to_text": perfect},
    }
    monkeypatch.setattr(JointEncoder, "video", None)  # a rerun encodes nothing
    assert " 50.0 100.0 100.0" in score("--retrieval", joint_folders["Siglip"])[1].out


def test_a_folder_that_is_no_model_is_named(score, tmp_path):
    status, printed = score("--retrieval", tmp_path)
    assert status == 1 and f"{tmp_path}: cannot be loaded" in printed.err and not (tmp_path / "out.json").exists()
