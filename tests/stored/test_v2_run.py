import json
import shutil
from pathlib import Path

import torch

from tests.fixtures import relative_error
from tests.training.runs import weights

STORED = Path(__file__).parent
STOPPING = {"class_path": "EarlyStopping", "init_args": {"monitor": "loss", "min_delta": 9, "patience": 9}}
WORDS = "ema_decay=0.5", "validation.every=1", f"trainer.callbacks={json.dumps([STOPPING])}"


def test_a_run_resumes_with_its_average_and_its_callbacks_state(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "v1", tmp_path / "v1", ignore=shutil.ignore_patterns("run")))
    shutil.copytree(STORED / "v2" / "run", "run", ignore=shutil.ignore_patterns("step-000004"))
    assert cli("train", "recipe.yaml", *WORDS)[0] == 0
    last = Path("run/checkpoints/step-000004")
    ours, theirs, halfway = (
        torch.cat([tensor.flatten() for _, tensor in sorted(weights(folder).items())])
        for folder in (last, STORED / "v2" / last, last.with_name("step-000002"))
    )
    assert relative_error(ours - halfway, theirs - halfway) < 0.01
    (state,) = json.loads((last / "training.json").read_bytes())["callbacks"].values()
    assert state["wait_count"] == 3
