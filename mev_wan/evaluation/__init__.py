"""MEV-Eval: prompt records, judging, scores and reports. Names load on first use: only the metrics need torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mev_wan.evaluation.results import VideoResult, read_results
    from mev_wan.evaluation.scoring import Judgement, Scores

__all__ = ["Judgement", "Scores", "VideoResult", "read_results"]

_HOMES = {
    "Judgement": "scoring",
    "Scores": "scoring",
    "VideoResult": "results",
    "read_results": "results",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
