"""MEV-Eval: prompt records, judging, scores and reports. Names load on first use: only the metrics need torch."""

from typing import TYPE_CHECKING

from mev_wan.lazy import lazy_names

if TYPE_CHECKING:
    from mev_wan.evaluation.judging.judge import Job, judge_videos
    from mev_wan.evaluation.metrics import BTC, EEA, EOA, TGA, mev_metrics
    from mev_wan.evaluation.protocol.prompts import place_events
    from mev_wan.evaluation.protocol.records import draw_records, read_records, write_records
    from mev_wan.evaluation.protocol.scoring import Judgement, Scores
    from mev_wan.evaluation.protocol.videos import match_videos
    from mev_wan.evaluation.results.read import VideoResult, read_results
    from mev_wan.evaluation.results.write import summarise, write_summary

__getattr__, __all__ = lazy_names(
    __name__,
    {
        "judging.judge": ["Job", "judge_videos"],
        "protocol.videos": ["match_videos"],
        "metrics": ["BTC", "EEA", "EOA", "TGA", "mev_metrics"],
        "protocol.prompts": ["place_events"],
        "protocol.records": ["draw_records", "read_records", "write_records"],
        "results.read": ["VideoResult", "read_results"],
        "protocol.scoring": ["Judgement", "Scores"],
        "results.write": ["summarise", "write_summary"],
    },
)
