"""MEV-Eval: prompt records, judging, scores and reports. Names load on first use: only the metrics need torch."""

from typing import TYPE_CHECKING

from mev_wan.lazy import lazy_names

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

__getattr__, __all__ = lazy_names(
    __name__,
    {
        "draws": ["draw_records"],
        "judging": ["Job", "judge_videos"],
        "matching": ["match_videos"],
        "metrics": ["BTC", "EEA", "EOA", "TGA", "mev_metrics"],
        "prompts": ["place_events"],
        "records": ["read_records", "write_records"],
        "results": ["VideoResult", "read_results"],
        "scoring": ["Judgement", "Scores"],
        "summary": ["summarise", "write_summary"],
    },
)
