"""Writing one method's results in the official layout: `raw/`, `failures.json` and the two tables."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mev_wan.errors import InputError
from mev_wan.evaluation.protocol.documents import printable
from mev_wan.evaluation.protocol.prompts import Prompt
from mev_wan.evaluation.protocol.records import SUFFIX, Identity
from mev_wan.evaluation.protocol.scoring import Judgement
from mev_wan.evaluation.results.read import UNFINISHED, VideoResult, from_saved, read_result
from mev_wan.evaluation.results.schema import (
    FAILURES,
    RAW,
    Provenance,
    Region,
    SavedEvent,
    SavedFailure,
    SavedResult,
)
from mev_wan.evaluation.results.summary import SUMMARY, TABLE, write_summary
from mev_wan.files.atomic import atomic_path, clear_partial, write_text

ADVICE = "choose another --out, or pass --overwrite to replace the results there"


class ResultFolder:
    """Hold its lock while using it."""

    def __init__(self, out: Path) -> None:
        self._out, self._raw = out, out / RAW
        self._entries: dict[Path, SavedFailure] = {}

    def check_replaceable(self, identities: Iterable[Identity], judge: str) -> None:
        """Refuse to lose results that this run would not make again."""
        ours = set(map(self._file, identities))
        for file in self._saved():
            try:
                earlier = read_result(file).provenance
            except InputError as error:
                raise InputError(f"{error}; {ADVICE}") from None
            if earlier is None or earlier.judge != judge:
                cause = f"was judged by {earlier.judge if earlier else 'another program'}"
            elif file not in ours:
                cause = "is for a video that is not in this run"
            else:
                continue
            raise InputError(f"{file} {cause}; {ADVICE}")

    def list_as_missing(self, jobs: Iterable[tuple[Path, Prompt, int]], provenance: Provenance) -> None:
        """List a run's videos as failures until `save` ends. Readers count those that have no result as missing."""
        for job in jobs:
            self.add(*job, provenance, UNFINISHED)
        write_text(self._out / FAILURES, _dumps([entry.model_dump() for entry in self._entries.values()]))
        self._entries.clear()

    def add(
        self, video: Path, prompt: Prompt, seed: int, provenance: Provenance, answer: dict[str, Any] | str, **more: Any
    ) -> None:
        """`answer` is the judge's, or why there is none."""
        record, file = prompt.record, self._file(prompt.record.identity(seed))
        if file in self._entries:
            raise InputError(f"{self._entries[file].video_path} and {video} are for the same record and seed")
        shared = record.model_dump(include={"uuid", "event_count", "event_range", "global_caption"}) | more
        shared |= record.model_dump(include={"prompt_variant_id", "prompt_variant_name"}) | {
            "seed": seed,
            "record_id": record.id,
            "video_path": printable(video),
            "video_from_here": printable(_relative(video, self._out if isinstance(answer, str) else self._raw)),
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
            "provenance": provenance,
        }
        if isinstance(answer, str):
            self._entries[file] = SavedFailure(**shared, error=printable(answer))
        else:
            judged = Judgement.from_answer(answer, record.event_count)
            metrics = judged.scores._asdict() | judged.counts._asdict()
            self._entries[file] = SavedResult(**shared, metrics=metrics, gemini_response=answer)

    def save(self) -> list[VideoResult]:
        """Replaces the folder's results. All that is outdated goes first, so a kill leaves no mix of two runs."""
        answered = {file: entry for file, entry in self._entries.items() if isinstance(entry, SavedResult)}
        contents = {file: _dumps(result.model_dump(exclude={"error"})).encode() for file, result in answered.items()}
        clear_partial(self._raw)
        outdated = [file for file in self._saved() if file.read_bytes() != contents.get(file)]
        for file in (self._out / SUMMARY, self._out / TABLE, *outdated):
            file.unlink(missing_ok=True)
        for file, data in contents.items():
            if not file.exists():
                with atomic_path(file) as draft:  # no wait for the disk: the saved answer can make this again
                    draft.write_bytes(data)
        if failed := [entry.model_dump() for file, entry in self._entries.items() if file not in answered]:
            write_text(self._out / FAILURES, _dumps(failed))
        else:
            (self._out / FAILURES).unlink(missing_ok=True)
        results = [
            from_saved(entry, self._raw if file in answered else self._out) for file, entry in self._entries.items()
        ]
        write_summary(results, self._out)
        return results

    def _file(self, identity: Identity) -> Path:
        return self._raw / f"{identity.stem}{SUFFIX}"

    def _saved(self) -> list[Path]:
        return sorted(file for file in self._raw.glob(f"*{SUFFIX}") if not file.name.startswith("."))


def _relative(video: Path, folder: Path) -> str:
    try:
        return os.path.relpath(video.parent.resolve() / video.name, folder.resolve())
    except ValueError:  # on another of Windows' drives
        return str(video.absolute())


def _dumps(content: object) -> str:
    return json.dumps(content, ensure_ascii=False, indent=2) + "\n"
