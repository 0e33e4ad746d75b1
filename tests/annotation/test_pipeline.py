"""The sequence in docs/pipeline.md, from real footage to a trained adapter, with tiny models."""

from pathlib import Path

import pytest

from mev_wan.training.cache.manifest import read_manifest
from tests.annotation.scoring.folders import write_joint_folder
from tests.annotation.scripted import Scripted
from tests.docs.pages import DOCS, run_page
from tests.fixtures import SHARED


def label(question):
    fields = question.schema.model_fields
    return {name: field.annotation is not bool and f"the ball at {question.start:g}" for name, field in fields.items()}


@pytest.mark.skipif(not SHARED.is_dir(), reason="../shared/data is absent")
def test_the_documented_sequence(tmp_path, monkeypatch, stock_folder):
    pytest.importorskip("scenedetect")
    tiny = write_joint_folder(tmp_path / "tiny", "Siglip")
    quicker = {
        "segment": ["--encoder", tiny, "--penalty", 0.1],
        "score": ["--encoder", tiny, "--retrieval", tiny, "--fps", 1],
        "audit": ["--encoder", tiny],
        "prepare": ["--model", stock_folder, "--height=16", "--width=16", "--lengths=5", "--max-speedup=20"],
        "train": ["--trainer.max_steps=1", "--trainer.devices=1", "--trainer.precision=32-true"],
    }
    Scripted(monkeypatch, label)
    monkeypatch.chdir(tmp_path)
    Path("footage").symlink_to(SHARED / "footage")
    run_page(DOCS / "pipeline.md", lambda words: quicker.get(words[words[0] == "dataset"], []))
    samples = read_manifest(Path("cache/mine")).samples
    assert {(sample.take, sample.split, len(sample.prompts)) for sample in samples} == {
        ("bigbuckbunny.mp4", "train", 3)
    }
    assert Path("runs/mine/adapter/adapter.safetensors").is_file()
