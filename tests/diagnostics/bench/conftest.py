import pytest
import torch

from benchmarks.runner import TINY
from mev_wan.diagnostics.bench.rig import Rig


@pytest.fixture
def rig():
    return Rig(torch.device("cpu"), TINY)
