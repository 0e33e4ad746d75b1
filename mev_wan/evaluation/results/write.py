"""Writing one method's results in the official layout: `raw/`, `failures.json` and the two tables of scores."""

import json
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from mev_wan.errors import InputError, printable
from mev_wan.evaluation.protocol.documents import document_text, relative_name
from mev_wan.evaluation.protocol.prompts import Prompt
from mev_wan.evaluation.protocol.records import SUFFIX, Identity
from mev_wan.evaluation.protocol.scoring import METRICS, Counts, Judgement
from mev_wan.evaluation.results.read import VideoResult, from_saved, read_result
from mev_wan.evaluation.results.schema import FAILURES, RAW, Region, SavedEvent, SavedFailure, SavedResult
from mev_wan.files.atomic import atomic_path, clear_partial, write_text
from mev_wan.files.spreadsheet import write_table

ADVICE = "choose another `out`, or pass `overwrite=True` to replace the results there"
TABLE, SUMMARY = "per_video_metrics.csv", "summary_metrics.json"
VIDEO_COLUMNS = ("uuid", "seed", "event_count", "event_range", "prompt_variant_id", "prompt_variant_name", "video_path")
_RECORD_KEYS = {"uuid", "event_count", "event_range", "global_caption", "prompt_variant_id", "prompt_variant_name"}


def check_replaceable(out: Path, identities: Collection[Identity], judge: str) -> None:
    """Refuse to delete results in `out` that a run of this judge on these videos would not make again."""
    ours = {_file(out, identity) for identity in identities}
    for file in _saved(out):
        try:
            earlier = read_result(file).provenance
        except InputError as error:
            raise InputError(f"{error}; {ADVICE}") from None
        if earlier is None or earlier.judge != judge:
            raise InputError(f"{file} was judged by {earlier.judge if earlier else 'another program'}; {ADVICE}")
        if file not in ours:
            raise InputError(f"{file} is for a video that is not in this run; {ADVICE}")


def saved_entry(
    out: Path, video: Path, prompt: Prompt, seed: int, answer: dict[str, Any] | str, **more: Any
) -> SavedFailure:
    """`answer` is the judge's, or the reason that there is none. `more` are further fields of the entry."""
    record, regions = prompt.record, []
    for number, target in enumerate(prompt.targets, 1):
        start, end, share = (round(value, 4) for value in (target.start, target.end, target.share))
        regions.append(Region(event_id=number, start_ratio=start, end_ratio=end, duration_weight=share))
    fields: dict[str, Any] = record.model_dump(include=_RECORD_KEYS) | {
        "seed": seed,
        "record_id": record.id,
        "video_path": printable(video),
        "video_from_here": relative_name(video, out if isinstance(answer, str) else out / RAW),
        "normalized_duration_assignment": regions,
        "events": [SavedEvent.model_validate(target, from_attributes=True) for target in prompt.targets],
        **more,
    }
    if isinstance(answer, str):
        return SavedFailure(**fields, error=printable(answer))
    judged = Judgement.from_answer(answer, record.event_count)
    return SavedResult(**fields, metrics=judged.scores._asdict() | judged.counts._asdict(), gemini_response=answer)


def write_failures(out: Path, failures: Collection[SavedFailure]) -> None:
    if failures:
        write_text(out / FAILURES, document_text([entry.model_dump() for entry in failures]))
    else:
        (out / FAILURES).unlink(missing_ok=True)


def write_results(out: Path, entries: Mapping[Identity, SavedFailure]) -> list[VideoResult]:
    """Replace the results in `out`. Outdated files are deleted first, so a kill leaves no mix of two runs."""
    contents = {
        _file(out, identity): document_text(entry.model_dump(exclude={"error"})).encode()
        for identity, entry in entries.items()
        if isinstance(entry, SavedResult)
    }
    clear_partial(out / RAW)
    outdated = [file for file in _saved(out) if file.read_bytes() != contents.get(file)]
    for file in (out / SUMMARY, out / TABLE, *outdated):
        file.unlink(missing_ok=True)
    for file, data in contents.items():
        if not file.exists():
            with atomic_path(file) as draft:  # no fsync: the file can be made again from the saved answer
                draft.write_bytes(data)
    write_failures(out, [entry for entry in entries.values() if not isinstance(entry, SavedResult)])
    results = [from_saved(entry, out / RAW if isinstance(entry, SavedResult) else out) for entry in entries.values()]
    write_summary(results, out)
    return results


def _file(out: Path, identity: Identity) -> Path:
    return out / RAW / f"{identity.stem}{SUFFIX}"


def _saved(out: Path) -> list[Path]:
    return sorted((out / RAW).glob(f"[!.]*{SUFFIX}"))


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
    rows = []
    for result in results:
        if judged := result.judgement:
            prompt = len(result.events), result.event_range, result.variant_id, result.variant_name
            rows.append((result.uuid, result.seed, *prompt, result.video_path, *judged.scores, *judged.counts))
    write_table(out / TABLE, (*VIDEO_COLUMNS, *METRICS, *Counts._fields), rows, bom=False)
    summary = summarise(results)
    write_text(out / SUMMARY, json.dumps(summary, indent=2) + "\n")
    return summary


def _frames_of_shortest_event(result: VideoResult) -> float:
    frames = result.provenance and result.provenance.sampling.get("frames")
    return round(frames * min(event.share for event in result.events), 1) if isinstance(frames, int) else math.inf


def _means(results: Sequence[VideoResult]) -> dict[str, float | None]:
    scores = [scores for result in results if (scores := result.scores)]
    means = {name: round(fmean(getattr(one, name) for one in scores), 6) if scores else None for name in METRICS}
    return {"num_videos": len(scores), **means}
