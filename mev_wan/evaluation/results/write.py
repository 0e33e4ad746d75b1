"""Writing one method's results in the official layout: `raw/`, `failures.json` and the two tables."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from mev_wan.errors import InputError, printable
from mev_wan.evaluation.protocol.documents import document_text, relative_name
from mev_wan.evaluation.protocol.prompts import Prompt
from mev_wan.evaluation.protocol.records import SUFFIX, Identity
from mev_wan.evaluation.protocol.scoring import Judgement
from mev_wan.evaluation.results.read import VideoResult, from_saved, read_result
from mev_wan.evaluation.results.schema import FAILURES, RAW, Region, SavedEvent, SavedFailure, SavedResult
from mev_wan.evaluation.results.summary import SUMMARY, TABLE, write_summary
from mev_wan.files.atomic import atomic_path, clear_partial, write_text

ADVICE = "choose another `out`, or pass `overwrite=True` to replace the results there"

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
    record = prompt.record
    fields = record.model_dump(include=_RECORD_KEYS) | more
    fields |= {
        "seed": seed,
        "record_id": record.id,
        "video_path": printable(video),
        "video_from_here": relative_name(video, out if isinstance(answer, str) else out / RAW),
        "normalized_duration_assignment": [
            Region(
                event_id=number,
                start_ratio=round(target.start, 4),
                end_ratio=round(target.end, 4),
                duration_weight=round(target.share, 4),
            )
            for number, target in enumerate(prompt.targets, 1)
        ],
        "events": [SavedEvent.model_validate(target, from_attributes=True) for target in prompt.targets],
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
