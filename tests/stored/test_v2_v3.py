"""The formats that gained keyframes and bindings: record, cache and `sampling.json` version 2, adapter and run 3."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from mev_wan import MEVWanPipeline, read_timeline
from mev_wan.data import read_video
from mev_wan.files.stored import read_stored
from mev_wan.generation.record import VideoRecord
from mev_wan.models.adapters.settings import AdapterConfig
from mev_wan.models.adapters.weights import adapter_parameters
from mev_wan.models.sampling import SamplingFile
from mev_wan.training.cache.manifest import Manifest
from mev_wan.training.engine.run import RunRecord
from tests.bindings import WEIGHTS
from tests.fixtures import relative_error
from tests.stored.test_v1 import document, holds
from tests.training.runs import logged, weights

STORED = Path(__file__).parent
DESIGN = "adapter.event_preset=learned(width=0.5)", "adapter.branch_rank=2", "adapter.lora_targets=to_q,to_v"


@pytest.fixture
def videos(tmp_path):
    """A copy of the videos, whose records name the files where they now lie."""
    folder = shutil.copytree(STORED / "v2" / "videos", tmp_path / "videos")
    for record in folder.glob("*.json"):
        text = record.read_text(encoding="utf-8").replace('"/stored/v2/videos', json.dumps(str(folder))[:-1])
        record.write_text(text.replace('"/stored', json.dumps(str(STORED))[:-1]), encoding="utf-8")
    return folder


@pytest.fixture
def _beside_the_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("v1/model", "v2/cache"):
        shutil.copytree(STORED / folder, Path(folder).name)


@pytest.mark.parametrize(
    ("schema", "file"),
    [
        (VideoRecord, "v2/videos/edited.json"),
        (Manifest, "v2/cache/mev-cache.json"),
        (SamplingFile, "v2/sampling.json"),
        (AdapterConfig, "v3/adapter/adapter.json"),
        (RunRecord, "v3/run/run.json"),
    ],
)
def test_its_schema_loses_no_value(schema, file):
    saved = document(STORED / file)
    del saved["format_version"]  # a later release may raise it while reading
    assert holds(read_stored(STORED / file, schema).model_dump(mode="json"), saved)


def test_an_adapter_brings_back_its_binding_and_samples_what_it_did(videos):
    pipe = MEVWanPipeline.from_pretrained(STORED / "v1" / "model")
    pipe.load_event_adapter(STORED / "v3" / "adapter")
    saved, loaded = weights(STORED / "v3" / "adapter"), adapter_parameters(pipe.transformer)
    assert WEIGHTS < loaded.keys() == saved.keys() - {"base_probe"}
    assert all(torch.equal(weight, saved[name]) for name, weight in loaded.items())
    timeline = read_timeline(videos / "first.json")  # with a keyframe, and a LoRA on one event
    latents = pipe(timeline, generator=torch.Generator().manual_seed(0), output_type="latent").frames
    assert relative_error(latents, load_file(STORED / "v3" / "sampled.safetensors")["latents"]) < 1e-4


def test_the_record_of_an_edit_makes_its_video_again_with_the_same_hashes(cli, videos):
    assert cli("generate", videos / "edited.json", "--device", "cpu", "--out", videos / "again.mp4")[0] == 0
    again, saved = document(videos / "again.json"), document(videos / "edited.json")
    assert holds(again, {key: saved[key] for key in ("timeline", "given", "made_from", "outline", "method")})
    ours, theirs, source = (read_video(videos / f"{name}.mp4") for name in ("again", "edited", "first"))
    assert relative_error(ours, theirs) < relative_error(source, theirs) / 2


def test_a_records_outline_says_which_frames_an_edit_keeps(cli, videos):
    edit = videos / "edit.json"
    edit.write_text(json.dumps(document(videos / "edited.json")["timeline"]))
    assert cli("generate", edit, "--from", videos / "first.mp4", "--device", "cpu", "--out", videos / "new.mp4")[0] == 0
    assert document(videos / "new.json")["given"]["kept"] == [[0, 9, 0]]


def test_a_models_settings_say_that_it_takes_keyframes(cli, videos):
    model = shutil.copytree(STORED / "v1" / "model", videos / "model")
    timeline = videos / "timeline.json"
    timeline.write_text(json.dumps(document(videos / "first.json")["timeline"]))
    words = "generate", timeline, "--model", model, "--device", "cpu", "--out", videos / "new.mp4"
    assert cli(*words)[0] == 1
    shutil.copy(STORED / "v2" / "sampling.json", model)
    assert cli(*words)[0] == 0


@pytest.mark.usefixtures("_beside_the_cache")
def test_a_cache_is_reused_with_its_pictures(cli):
    def tensors():
        return {path.stem: path.stat().st_mtime_ns for path in Path("cache/tensors").glob("*/*")}

    before, samples = tensors(), document("cache/mev-cache.json")["samples"]
    assert cli("prepare", STORED / "v1" / "release", "--model", "model", "--out", "cache", "--device", "cpu")[0] == 0
    assert tensors() == before and {sample["pictures"] for sample in samples} < before.keys()
    assert holds(document("cache/mev-cache.json")["samples"], samples)


@pytest.mark.usefixtures("_beside_the_cache")
def test_a_run_resumes_to_the_adapter_that_it_was_making(cli):
    shutil.copytree(STORED / "v3" / "run", "run")
    assert cli("train", STORED / "v1" / "recipe.yaml", *DESIGN)[0] == 0
    ours, theirs, halfway = (
        torch.cat([tensor.flatten() for _, tensor in sorted(weights(folder).items())])
        for folder in (Path("run/adapter"), STORED / "v3" / "adapter", STORED / "v3/run/checkpoints/step-000002")
    )
    assert relative_error(ours - halfway, theirs - halfway) < 0.01
    assert holds(document("run/adapter/adapter.json")["design"], document(STORED / "v3/adapter/adapter.json")["design"])
    assert logged(Path("run"), "step") == [3, 4]
