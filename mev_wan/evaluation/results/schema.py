"""What a `*.mev_eval.json` file, or an entry of `failures.json`, holds: the official keys, and ours after them."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from mev_wan.evaluation.protocol.scoring import MAX_EVENTS

RAW = "raw"
FAILURES = "failures.json"

PathText = Annotated[str, Field(pattern=r"^[^\x00]*$")]


class Region(BaseModel):
    event_id: int
    start_ratio: float = Field(ge=0, le=1)
    end_ratio: float = Field(ge=0, le=1)
    duration_weight: float | None = None


class SavedEvent(BaseModel):
    caption: str = ""
    duration: float | None = None
    attributes: dict[str, bool] = {}


class Provenance(BaseModel):
    """Who judged, and how."""

    judge: str  # as it was named, such as gemini:NAME
    model_version: str | None = None  # as the model reported it
    rubric: str
    sampling: dict[str, Any] = {}


class SavedFailure(BaseModel, coerce_numbers_to_str=True):
    """The official evaluator's failures have only `uuid`, `seed`, `video_path` and `error`."""

    uuid: str
    seed: int
    event_count: int = Field(0, ge=0, le=MAX_EVENTS)
    event_range: str | None = None
    prompt_variant_id: int | None = None
    prompt_variant_name: str | None = None
    video_path: PathText
    record_id: str | None = None
    normalized_duration_assignment: list[Region] = []
    error: str | None = None

    format_version: Literal[1] = 1
    video_from_here: PathText | None = None  # relative to this file's folder
    global_caption: str = ""
    events: list[SavedEvent] = []
    provenance: Provenance | None = None
    video_hash: str | None = None
    seen_in_training: bool = False  # the adapter was trained on the video that the prompt describes

    @model_validator(mode="after")
    def _one_for_each_event(self) -> Self:
        for name in ("normalized_duration_assignment", "events"):
            if (count := len(getattr(self, name))) not in (0, self.event_count):
                raise ValueError(f"event_count is {self.event_count}, but {name} lists {count}")
        return self


class SavedResult(SavedFailure):
    event_count: int = Field(ge=1, le=MAX_EVENTS)
    prompt_variant_id: int
    metrics: Any = None  # written for the official tools, and never read
    gemini_response: dict[str, Any]  # the official name, whichever judge answered
