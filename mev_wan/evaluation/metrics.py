"""EEA, EOA, TGA and BTC as torchmetrics: the mean over the videos of every rank."""

from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torchmetrics import Metric, MetricCollection

from mev_wan.evaluation.protocol.scoring import METRICS, Judgement
from mev_wan.evaluation.results.read import VideoResult


class _VideoMean(Metric):
    """NaN until a video has been judged."""

    score: ClassVar[str]
    is_differentiable = False
    higher_is_better = True
    full_state_update = False
    plot_lower_bound, plot_upper_bound = 0.0, 1.0

    sums: torch.Tensor
    videos: torch.Tensor

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # All four sums: a MetricCollection shares the state of metrics that agree on the first batch, even by chance.
        self.add_state("sums", torch.zeros(len(METRICS), dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("videos", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, batch: Iterable[Judgement | VideoResult]) -> None:
        """A failed call is not a bad video, and is left out."""
        scores = [item.scores for item in batch if item.scores is not None]
        self.sums += self.sums.new_tensor(scores).reshape(-1, len(METRICS)).sum(0)
        self.videos += len(scores)

    def compute(self) -> torch.Tensor:
        return self.sums[METRICS.index(self.score)] / self.videos


class EEA(_VideoMean):
    """Event execution accuracy: the share of events that visibly happen."""

    score = "eea"


class EOA(_VideoMean):
    """Event order accuracy: the share of pairs of events that happen in the given order."""

    score = "eoa"


class TGA(_VideoMean):
    """Temporal grounding accuracy: the share of events whose own stretch of the video mainly shows them."""

    score = "tga"


class BTC(_VideoMean):
    """Boundary transition coherence: the mean rating of the transitions, from 1 to 5, over 5."""

    score = "btc"


def mev_metrics(prefix: str | None = None) -> MetricCollection:
    """All four, by their names in lower case."""
    return MetricCollection({metric.score: metric() for metric in (EEA, EOA, TGA, BTC)}, prefix=prefix)
