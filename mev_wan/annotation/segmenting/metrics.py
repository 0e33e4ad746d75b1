"""Segmentation metrics. Each `update(predicted, reference)` takes one video's events as (start, end) in seconds.

Counts are pooled over videos and ranks. Finding nothing where there is nothing scores 1; with no video, all is NaN.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from mev_wan.annotation.marks import Span
from mev_wan.annotation.segmenting.boundaries import boundaries, match, match_times, temporal_iou
from mev_wan.errors import InputError

Spans = Sequence[Span] | Tensor


class _Summed(Metric):
    """Sums the number of videos, and the three counts that a subclass takes of each."""

    is_differentiable = False
    higher_is_better = True
    full_state_update = False
    totals: Tensor

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.add_state("totals", torch.zeros(4, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, predicted: Spans, reference: Spans) -> None:
        self.totals += self.totals.new_tensor([1, *self._count(_checked(predicted), _checked(reference))])

    def compute(self) -> dict[str, Tensor]:
        videos, *totals = self.totals.tolist()
        scores = self._scores(max(videos, 1), *totals)
        return {name: self.totals.new_tensor(score if videos else torch.nan) for name, score in scores.items()}

    @abstractmethod
    def _count(self, predicted: list[Span], reference: list[Span]) -> Sequence[float]: ...

    @abstractmethod
    def _scores(self, videos: float, *totals: float) -> dict[str, float]: ...


class BoundaryScores(_Summed):
    """Precision, recall and F1 of the inner boundaries, matched one to one within `tolerance` seconds."""

    def __init__(self, tolerance: float = 0.5, **options: Any) -> None:
        if not tolerance >= 0:
            raise InputError(f"the tolerance must be 0 seconds or more, not {tolerance}")
        super().__init__(**options)
        self.tolerance = tolerance

    def _count(self, predicted: list[Span], reference: list[Span]) -> Sequence[float]:
        found, wanted = boundaries(predicted), boundaries(reference)
        return len(match_times(found, wanted, self.tolerance)), len(found), len(wanted)

    def _scores(self, videos: float, *totals: float) -> dict[str, float]:
        return {f"boundary_{name}@{self.tolerance:g}s": score for name, score in _detection(*totals).items()}


class SegmentF1(_Summed):
    """F1 of whole events, matched one to one where their tIoU reaches `threshold`."""

    def __init__(self, threshold: float = 0.7, **options: Any) -> None:
        if not 0 < threshold <= 1:
            raise InputError(f"the tIoU threshold must be above 0 and at most 1, not {threshold}")
        super().__init__(**options)
        self.threshold = threshold

    def _count(self, predicted: list[Span], reference: list[Span]) -> Sequence[float]:
        return len(match(1 - temporal_iou(predicted, reference), 1 - self.threshold)), len(predicted), len(reference)

    def _scores(self, videos: float, *totals: float) -> dict[str, float]:
        return {f"segment_f1@{self.threshold:g}": _detection(*totals)["f1"]}


class MatchedTIoU(_Summed):
    """Σ length·tIoU / Σ length over the reference's events, under the one-to-one matching that makes it largest."""

    def _count(self, predicted: list[Span], reference: list[Span]) -> Sequence[float]:
        lengths = np.array([end - start for start, end in reference])
        weighted = temporal_iou(predicted, reference) * lengths
        return weighted[linear_sum_assignment(weighted, maximize=True)].sum(), lengths.sum(), len(predicted)

    def _scores(self, videos: float, *totals: float) -> dict[str, float]:
        overlap, length, predicted = totals
        return {"matched_tiou": overlap / length if length else float(not predicted)}


class CountError(_Summed):
    """The mean over videos of |predicted − reference| events, alone and divided by the reference's (at least 1)."""

    higher_is_better = False

    def _count(self, predicted: list[Span], reference: list[Span]) -> Sequence[float]:
        error = abs(len(predicted) - len(reference))
        return error, error / max(len(reference), 1), 0

    def _scores(self, videos: float, *totals: float) -> dict[str, float]:
        return {"count_error": totals[0] / videos, "relative_count_error": totals[1] / videos}


def segmentation_metrics(**options: Any) -> MetricCollection:
    """The paper's set. `options` are torchmetrics' own."""
    boundary = [BoundaryScores(tolerance, **options) for tolerance in (0.5, 1.0)]
    metrics = [*boundary, SegmentF1(0.7, **options), MatchedTIoU(**options), CountError(**options)]
    # With compute groups, metrics whose counts happen to agree on the first video would share one state from then on.
    return MetricCollection({str(n): metric for n, metric in enumerate(metrics, 1)}, compute_groups=False)


def _detection(matched: float, found: float, wanted: float) -> dict[str, float]:
    fractions = {"precision": (matched, found), "recall": (matched, wanted), "f1": (2 * matched, found + wanted)}
    return {name: part / whole if whole else float(not found + wanted) for name, (part, whole) in fractions.items()}


def _checked(spans: Spans) -> list[Span]:
    # Converted through its decimal digits, so that float32's 0.6 and 1.1 are still 0.5 apart.
    given = spans.detach().cpu().numpy().astype(str) if isinstance(spans, Tensor) else spans
    try:
        pairs = [(float(start), float(end)) for start, end in given]
    except (TypeError, ValueError):
        raise InputError("a video's events must be pairs of a start and an end") from None
    if not all(-np.inf < start < end < np.inf for start, end in pairs):
        raise InputError("every event must end after it starts, at finite times")
    return pairs
