"""The caption stage: ask a model for the labels that no person has given, and write them with their review sheet."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mev_wan.annotation.captioning import flow
from mev_wan.annotation.captioning.carry import with_reviews
from mev_wan.annotation.captioning.labels import Label, all_labels, answered, cell_text, with_labels
from mev_wan.annotation.captioning.requests import Request, requests_for
from mev_wan.annotation.captioning.sheet import sheet_rows, write_sheet
from mev_wan.annotation.clips import event_clips, fitted_size
from mev_wan.annotation.inputs import list_failures, printable
from mev_wan.annotation.marks import by_model, spans_of
from mev_wan.annotation.release_labels import with_tables_inside
from mev_wan.annotation.shares import share
from mev_wan.annotation.stage import Stage
from mev_wan.data import Footage, Skipped, Take, write_annotations
from mev_wan.data.labels import CAMERA
from mev_wan.errors import InputError
from mev_wan.extras import require
from mev_wan.vlm import Answer, VisionLanguageModel, ask_all, count_unanswered


class Captioned(NamedTuple):
    takes: list[Take]
    answers: int
    checks: Counter[str]  # of the model's camera labels against the flow
    sheet_written: bool  # not if a person has been working in the one that is there


class Captioner:
    """People's labels are taken over from the last `out`, so that a rerun cannot undo a review."""

    def __init__(self, takes: Sequence[Take], footage: Footage, model: VisionLanguageModel, out: Path) -> None:
        self._footage, self._model, self._out = footage, model, out
        self._stage = Stage(out, "caption", {"model": model.name, "settings": model.settings()})
        self._stage.check(out)
        self._store = self._stage.folder / "answers"
        self._given = [with_tables_inside(take) for take in takes]
        self._takes = with_reviews(self._given, out)

    def count_calls(self) -> int:
        requests, faults = self._requests(self._takes)
        list_failures(faults, len(self._takes) - len(faults))
        return count_unanswered(self._model, [request.question for request in requests], self._store)

    def run(self, sheet: Path, **limits: Any) -> Captioned | None:
        """`limits` are those of `ask_all`. None on a rank that finished before the others."""
        require("cv2", "annotate")
        if not (results := self._stage.gather(self._takes, self._work(share(self._takes), limits), self._key)):
            return None
        answers = sum(found["answers"] for found in results.done.values())
        failures = [Skipped(*failure) for found in results.done.values() for failure in found["failures"]]
        list_failures([*results.failed, *failures], answers if failures else len(results.done))

        labels = {
            id: [Label(span and tuple(span), *rest) for span, *rest in found["labels"]]  # JSON has no tuples
            for id, found in results.done.items()
        }
        labelled = (with_labels(take, labels.get(take.id, [])) for take in self._given)
        takes = list(with_reviews(labelled, self._out).values())  # afresh: a review may have come in meanwhile
        with self._stage.writing(self._out) as draft:
            write_annotations(draft, takes)
        rows = sheet_rows(takes, {id: found["moves"] for id, found in results.done.items()})
        if free := self._stage.is_free(sheet):
            with self._stage.writing(sheet) as draft:
                write_sheet(draft, rows)
        checks = Counter(str(row.check) for row in rows if row.check and row.label.field == CAMERA)
        return Captioned(takes, answers, checks, free)

    def _work(self, takes: dict[str, Take], limits: dict[str, Any]) -> dict[str, Any]:
        """The flow comes first, so that nothing is paid for a video that cannot be decoded."""
        flows = Stage(self._out, "flow").run_alone(takes, self._measure, self._flow_key)
        requests, faults = self._requests(flows.done)
        outcomes = ask_all(self._model, [request.question for request in requests], self._store, **limits)
        found = {id: {"moves": moves, "labels": [], "answers": 0, "failures": []} for id, moves in flows.done.items()}
        for request, outcome in zip(requests, outcomes, strict=True):
            if isinstance(outcome, Answer):
                values = {name: cell_text(name, value) if name == CAMERA else value for name, value in outcome.value}
                found[request.take]["labels"] += answered(request.labels, values, by_model(self._model.name))
                found[request.take]["answers"] += 1
            else:
                found[request.take]["failures"].append((request.place, printable(outcome)))
        return found | {id: InputError(reason) for id, reason in (*flows.failed, *faults)}

    def _requests(self, ids: Iterable[str]) -> tuple[list[Request], list[Skipped]]:
        requests, faults = [], []
        for id in ids:
            try:
                requests += list(requests_for(self._takes[id], self._footage, self._stage))
            except InputError as error:
                faults.append(Skipped(id, str(error)))
        return requests, faults

    def _measure(self, take: Take) -> list[flow.Moves | None]:
        size = fitted_size(self._footage, take, flow.LONG_SIDE)
        return [flow.camera_moves(clip.frames(flow.FPS, size)) for clip in event_clips(self._footage, take)]

    def _flow_key(self, take: Take) -> object:
        return self._stage.digests(self._footage.media(take)), spans_of(take)

    def _key(self, take: Take) -> object:
        return self._flow_key(take), [label.place for label in all_labels(take) if label.is_open]
