"""The official tables, `per_video_metrics.csv` and `summary_metrics.json`, with failed calls counted apart."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from mev_wan.evaluation.protocol.scoring import METRICS, Counts
from mev_wan.evaluation.results.read import VideoResult
from mev_wan.files.atomic import write_text
from mev_wan.files.spreadsheet import write_table

TABLE = "per_video_metrics.csv"
SUMMARY = "summary_metrics.json"
VIDEO_COLUMNS = ("uuid", "seed", "event_count", "event_range", "prompt_variant_id", "prompt_variant_name", "video_path")


def summarise(results: Sequence[VideoResult]) -> dict[str, Any]:
    """Videos weigh equally. One whose call failed is under `missing`, and in no mean."""
    by_seed, by_variant = defaultdict(list), defaultdict(list)
    for result in results:
        by_seed[result.seed].append(result)
        by_variant[result.variant_id].append(result)
    failed = [{"video_path": result.video_path, "error": result.failure} for result in results if result.failure]
    known = [result.provenance for result in results if result.judgement and result.provenance]
    judges = {(one.judge, one.model_version or "", one.rubric) for one in known}
    return {
        "overall": _means(results),
        "by_seed": {str(seed): _means(by_seed[seed]) for seed in sorted(by_seed)},
        "by_variant_id": {str(variant): _means(by_variant[variant]) for variant in sorted(by_variant)},
        "format_version": 1,
        "missing": {"num_videos": len(failed), "videos": failed},
        "judges": [dict(zip(("judge", "model_version", "rubric"), judge, strict=True)) for judge in sorted(judges)],
        "cautions": cautions(results),
    }


def cautions(results: Sequence[VideoResult]) -> list[str]:
    """Reasons not to take one method's scores at face value."""
    judged = [(result, result.judgement) for result in results if result.judgement]
    found = []
    if seen := sum(result.seen_in_training for result, _ in judged):
        found.append(f"{seen:,} of the {len(judged):,} videos have prompts from videos that the adapter was trained on")
    verdicts = [(one.executed, one.grounded, one.pairs.values()) for _, one in judged]
    varied = (len({verdict.ok for video in kind for verdict in video}) > 1 for kind in zip(*verdicts, strict=True))
    if len(judged) > 1 and not any(varied):
        found.append("The judge never varied: each yes-or-no question got one answer for every event of every video")
    if sparse := [result.video_path for result, _ in judged if _frames_of_shortest_event(result) < 2]:
        found.append(
            f"In {len(sparse):,} of the videos, such as {Path(sparse[0]).name}, the shortest event got under two of "
            "the frames that the judge saw. A higher `max_frames` may help"
        )
    return found


def write_summary(results: Sequence[VideoResult], out: Path) -> dict[str, Any]:
    """Write both tables, and return the summary."""
    rows = (
        (*_video_cells(result), *judged.scores, *judged.counts) for result in results if (judged := result.judgement)
    )
    write_table(out / TABLE, (*VIDEO_COLUMNS, *METRICS, *Counts._fields), rows, bom=False)
    summary = summarise(results)
    write_text(out / SUMMARY, json.dumps(summary, indent=2) + "\n")
    return summary


def _frames_of_shortest_event(result: VideoResult) -> float:
    frames = result.provenance and result.provenance.sampling.get("frames")
    return round(frames * min(event.share for event in result.events), 1) if isinstance(frames, int) else math.inf


def _video_cells(result: VideoResult) -> tuple[object, ...]:
    prompt = len(result.events), result.event_range, result.variant_id, result.variant_name
    return result.uuid, result.seed, *prompt, result.video_path


def _means(results: Sequence[VideoResult]) -> dict[str, float | None]:
    scores = [scores for result in results if (scores := result.scores)]
    means = {name: round(fmean(getattr(one, name) for one in scores), 6) if scores else None for name in METRICS}
    return {"num_videos": len(scores), **means}
