import pytest
import torch

from mev_wan.diagnostics.bench.rig import TINY, Rig


@pytest.fixture
def rig():
    return Rig(torch.device("cpu"), TINY)
