import re
import runpy

import pytest
import torch

from mev_wan.models.hosts import descriptions
from tests.docs.pages import DOCS, ROOT, run_page


def test_the_model_written_from_scratch_learns_each_events_timing(capsys):
    example = ROOT / "examples" / "own_model.py"
    assert len(example.read_text(encoding="utf-8").splitlines()) < 60
    runpy.run_path(str(example), run_name="__main__")
    with_events, without = map(int, re.findall(r"(\d+)% right frames", capsys.readouterr().out))
    assert with_events >= 90
    assert without <= 35  # chance is 25


@pytest.fixture
def guide(tmp_path, monkeypatch):
    """The names that the guide's code blocks leave, run in order as they stand."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(descriptions, "_HOSTS", dict(descriptions._HOSTS))
    return run_page(DOCS / "hosts.md")


def test_the_guides_code_runs(guide):
    assert guide["part"].shape == (1, 100, 256)
    assert guide["model"].transformer_blocks[0].event_attn.gate.grad.any()
    torch.testing.assert_close(guide["again"].state_dict(), guide["model"].state_dict())
    assert guide["video"].shape == (49, 32, 32, 3)

    change = (guide["timed"] - guide["plain"]).abs().amax((0, 1, 3, 4))  # Latte's, with one event at the start
    assert change[0] > 0 and not change[-1]
