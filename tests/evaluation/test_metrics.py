import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

from mev_wan.evaluation import BTC, EEA, Judgement, mev_metrics, read_results
from tests.evaluation.protocol_files import answer, write_official_result

ANSWERS = [
    answer([True, True]),  # all four agree here, which tempts a MetricCollection to share their state
    answer([True, False], [False, False], [False], [1]),
    answer([True] * 4, [True, False, False, False], [True] * 3 + [False] * 3, [3, 3, 3]),
]
JUDGEMENTS = [Judgement.from_answer(one, len(one["event_execution"])) for one in ANSWERS]
MEANS = {"eea": 2.5 / 3, "eoa": 1.5 / 3, "tga": 1.25 / 3, "btc": 1.8 / 3}


def test_videos_weigh_equally_whatever_their_batches_and_events():
    metrics = mev_metrics()
    for batch in (JUDGEMENTS[:1], [], JUDGEMENTS[1:]):
        metrics.update(batch)
    assert {name: float(value) for name, value in metrics.compute().items()} == pytest.approx(MEANS)


def test_a_call_gives_the_batchs_score_and_keeps_the_total():
    metric = EEA()
    assert [float(metric([judgement])) for judgement in JUDGEMENTS] == [1, 0.5, 1]
    assert float(metric.compute()) == pytest.approx(MEANS["eea"])


def test_a_failed_call_is_in_no_mean(tmp_path):
    (result,) = read_results(write_official_result(tmp_path, ANSWERS[0]))
    metric = BTC()
    assert metric([replace(result, judgement=None, failure="blocked")]).isnan()
    metric.update([result])
    assert metric.compute() == 1


@pytest.mark.skipif(sys.platform != "linux", reason="forks after importing torch")
def test_two_ranks_with_uneven_and_empty_shares_agree_with_one(tmp_path):
    command = [sys.executable, Path(__file__).with_name("metric_ranks.py"), json.dumps(ANSWERS), tmp_path / "meet"]
    lines = subprocess.run(command, check=True, capture_output=True, timeout=120).stdout.splitlines()
    assert [json.loads(line) for line in lines] == [pytest.approx(MEANS)] * 6


def test_in_a_lightning_validation_loop():
    from lightning import LightningModule, Trainer

    class Validated(LightningModule):
        def __init__(self):
            super().__init__()
            self.scores = mev_metrics("val/")

        def validation_step(self, indices):
            self.scores.update([JUDGEMENTS[index] for index in indices])
            self.log_dict(self.scores)

    trainer, module = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False), Validated()
    (logged,) = trainer.validate(module, DataLoader(range(3), batch_size=2), verbose=False)
    assert logged == pytest.approx({f"val/{name}": mean for name, mean in MEANS.items()})
    (logged,) = trainer.validate(module, DataLoader([1]), verbose=False)
    assert logged == pytest.approx({"val/eea": 0.5, "val/eoa": 0, "val/tga": 0, "val/btc": 0.2})
    assert not module.state_dict()
