import gc
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it when a kernel is defined
os.environ["MEV_KERNELS_TILES"] = ""  # test the built-in tiles, whatever was tuned on this machine
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # for the commands that tests start
    torch.set_num_threads(1)

pytest_plugins = ["tests.fixtures"]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module", autouse=True)
def _short_garbage_collections():
    """The tests build many models, and each full collection would walk all of torch and diffusers again."""
    gc.freeze()
    yield
    gc.unfreeze()
