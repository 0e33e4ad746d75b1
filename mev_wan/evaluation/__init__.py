"""MEV-Eval: prompt records, judging, scores and reports. Names load on first use: only the metrics need torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mev_wan.evaluation.draws import draw_records
    from mev_wan.evaluation.judging import Job, judge_videos
    from mev_wan.evaluation.matching import match_videos
    from mev_wan.evaluation.metrics import BTC, EEA, EOA, TGA, mev_metrics
    from mev_wan.evaluation.prompts import place_events
    from mev_wan.evaluation.records import read_records, write_records
    from mev_wan.evaluation.results import VideoResult, read_results
    from mev_wan.evaluation.scoring import Judgement, Scores
    from mev_wan.evaluation.summary import summarise, write_summary

__all__ = [
    "BTC",
    "EEA",
    "EOA",
    "TGA",
    "Job",
    "Judgement",
    "Scores",
    "VideoResult",
    "draw_records",
    "judge_videos",
    "match_videos",
    "mev_metrics",
    "place_events",
    "read_records",
    "read_results",
    "summarise",
    "write_records",
    "write_summary",
]

_HOMES = {
    "BTC": "metrics",
    "EEA": "metrics",
    "EOA": "metrics",
    "Job": "judging",
    "Judgement": "scoring",
    "Scores": "scoring",
    "TGA": "metrics",
    "VideoResult": "results",
    "draw_records": "draws",
    "judge_videos": "judging",
    "match_videos": "matching",
    "mev_metrics": "metrics",
    "place_events": "prompts",
    "read_records": "records",
    "read_results": "results",
    "summarise": "summary",
    "write_records": "records",
    "write_summary": "summary",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
