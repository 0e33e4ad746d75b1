import pytest

from mev_wan.data import Footage
from mev_wan.models.folder import ModelFolder
from mev_wan.training.cache.plan import plan_groups
from mev_wan.training.cache.prepare import prepare


def make_cache(release, model, out, num_frames=9, height=32, **grouping):
    model = ModelFolder.find(model)
    settings = model.sampling.replace(height=height, width=32, num_frames=num_frames)
    plan = plan_groups(release / "annotations" / "mev.json", settings, **grouping)
    return prepare(plan, Footage(release), model, out, "cpu")


@pytest.fixture(scope="session", name="make_cache")
def make_cache_fixture():
    return make_cache


@pytest.fixture(scope="session")
def cache(toy_release, stock_folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("cache")
    make_cache(toy_release, stock_folder, out)
    return out
