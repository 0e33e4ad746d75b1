import shutil

import pytest

from mev_wan import MEVWanTransformer3DModel
from mev_wan.data import Footage
from mev_wan.files.stored import write_stored
from mev_wan.models.folder import ModelFolder
from mev_wan.training.cache.manifest import MANIFEST, read_manifest
from mev_wan.training.cache.plan import Buckets, Plan
from mev_wan.training.cache.prepare import prepare
from mev_wan.training.recipe import read_recipe
from mev_wan.training.train import train
from tests.fixtures import edit_json, stock_transformer


def make_cache(release, model, out, num_frames=9, height=32, **grouping):
    model = ModelFolder.find(model)
    settings = model.info.sampling.replace(height=height, width=32, num_frames=num_frames)
    plan = Plan(release / "annotations" / "mev.json", settings, Buckets.of(settings), **grouping)
    return prepare(plan, Footage(release), model, out, "cpu")


@pytest.fixture(scope="session", name="make_cache")
def make_cache_fixture():
    return make_cache


@pytest.fixture(scope="session")
def cache(toy_release, stock_folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("cache")
    make_cache(toy_release, stock_folder, out)
    return out


@pytest.fixture(scope="session")
def split_cache(cache, tmp_path_factory):
    """Its first sample is held out for validation."""
    split = shutil.copytree(cache, tmp_path_factory.mktemp("split") / "cache")
    manifest = read_manifest(split)
    manifest.samples[0].split = "validation"
    write_stored(split / MANIFEST, manifest)
    return split


@pytest.fixture(scope="session")
def two_experts(stock_folder, tmp_path_factory):
    """As Wan2.2's A14B is laid out."""
    folder = shutil.copytree(stock_folder, tmp_path_factory.mktemp("experts") / "model")
    stock_transformer(seed=1).save_pretrained(folder / "transformer_2")
    edit_json(folder / "model_index.json", transformer_2=["diffusers", "WanTransformer3DModel"], boundary_ratio=0.875)
    return folder


@pytest.fixture
def run(cache, tmp_path):
    def run(*overrides, recipe="nano", out="run", steps=3):
        words = f"cache={cache}", f"out={tmp_path / out}", f"trainer.max_steps={steps}", "data.num_workers=0"
        return train(read_recipe(recipe, [*words, "data.batch_size=2", "trainer.accelerator=cpu", *overrides]))

    return run


@pytest.fixture
def calls(monkeypatch):
    """What the transformer was called with, in order."""
    seen, forward = [], MEVWanTransformer3DModel.forward

    def spy(model, hidden_states, timestep, encoder_hidden_states, **timing):
        given = {"latents": hidden_states, "timestep": timestep, "text": encoder_hidden_states}
        seen.append({"model": model, "events": None, **given, **timing})
        return forward(model, *given.values(), **timing)

    monkeypatch.setattr(MEVWanTransformer3DModel, "forward", spy)
    return seen
