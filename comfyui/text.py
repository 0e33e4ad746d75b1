"""From a timeline's text to its embeddings. Workflows are shared, so that text never opens a file."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from mev_wan.errors import InputError
from mev_wan.nn import EventCondition
from mev_wan.timeline import Timeline
from mev_wan.timeline.files import MAX_BYTES, parse_document, parse_timeline

MAX_TOKENS = 512  # the longest text that Wan was trained on


@dataclass(frozen=True)
class EncodedTimeline:
    timeline: Timeline
    fps: float
    captions: EventCondition = field(compare=False, repr=False)

    @property
    def dtype(self) -> NoReturn:
        """ComfyUI reads this to cast a conditioning's values. A patched model takes the timeline out before that."""
        raise InputError("a timeline's conditioning needs its model: connect the Wan Timeline node's `model` output")


def timeline_from_text(text: str) -> Timeline:
    if len(data := text.encode(errors="replace")) > MAX_BYTES:
        raise InputError(f"the text is longer than the limit of {MAX_BYTES >> 20} MiB")
    try:
        json.loads(data)
        suffix = ".json"  # YAML would refuse its tabs, and misread its escaped emoji
    except (ValueError, RecursionError):
        suffix = ""
    document = parse_document(data, suffix)
    if isinstance(document, list) and len(document) == 1 and "local_prompts" in str(document):
        (document,) = document  # Prompt Relay's files are lists
    timeline = parse_timeline(document, folder=Path(os.devnull))  # where no picture can be looked for
    if others := timeline.to_dict().keys() - {"prompt", "events"}:  # such as keyframes
        raise InputError(f"ComfyUI cannot honour `{min(others)}`: leave them out, and give pictures to its own nodes")
    if numbers := [number for number, event in enumerate(timeline.listed, 1) if event.lora]:
        raise InputError(f"event {numbers[0]}: ComfyUI cannot honour an event's `lora`: leave it out")
    return timeline


def encode_timeline(clip: Any, timeline: Timeline, fps: float) -> tuple[Any, EncodedTimeline]:
    """The prompt's conditioning, and the events. Texts are read as typed, without ComfyUI's `(word:1.2)` weights."""
    if "umt5xxl" not in clip.tokenize(""):  # first, since other tokenizers load the file that "embedding:name" names
        raise InputError("`clip` is not Wan's text encoder: load UMT5 with the type wan")

    def tokenize(what: str, text: str, **padding: int) -> dict[str, Any]:
        tokens = clip.tokenize(" ".join(text.split()), disable_weights=True, **padding)
        if (count := len(tokens["umt5xxl"][0])) > MAX_TOKENS:
            raise InputError(f"{what} has {count:,} tokens, and Wan reads at most {MAX_TOKENS}")
        return tokens

    prompt = tokenize("the prompt", timeline.prompt)
    tokens = {e.caption: tokenize(f"event {n}", e.caption, min_length=1) for n, e in enumerate(timeline.listed, 1)}
    rows = {caption: clip.encode_from_tokens(own)[0].float().cpu() for caption, own in tokens.items()}
    captions, spans = zip(*((rows[event.caption], event.weighted_span) for event in timeline.listed), strict=True)
    encoded = EncodedTimeline(timeline, fps, EventCondition.from_captions([captions], [spans]))
    return clip.encode_from_tokens_scheduled(prompt), encoded
