"""What a vision-language model is asked about a video, and about each of its events."""

from typing import Any

from pydantic import BaseModel, Field

CAMERA_EXAMPLES = (
    "static, pan-left, pan-right, tilt-up, tilt-down, zoom-in, zoom-out, truck-left, truck-right, dolly-in, dolly-out, "
    "tracking, handheld"
)

# Constraints for decoding, which stop a small model from rambling. A service's answer may exceed them.
PHRASE = {"maxLength": 120}
_SENTENCE = r'[A-Z][^."\\\n]{8,240}\.'
SENTENCE = {"pattern": f"^{_SENTENCE}$"}
PARAGRAPH = {"pattern": f"^{_SENTENCE}( {_SENTENCE}){{0,4}}$", "maxLength": 1300}
PAGE = {"pattern": f"^{_SENTENCE}( {_SENTENCE}){{0,11}}$", "maxLength": 3000}
HYPHENATED = {"pattern": r"^[a-z]{3,12}(-[a-z]{2,16}){0,2}$"}


def _text(description: str, shape: dict[str, Any]) -> Any:
    return Field(min_length=1, description=description, json_schema_extra=shape)


class VideoLabels(BaseModel, str_strip_whitespace=True):
    """MEV's `global_prompt`."""

    short_caption: str = _text("what happens, in one sentence of about 20 words", SENTENCE)
    background: str = _text("the place, and what is in it", SENTENCE)
    subject_profile: str = _text("how the main people, animals or things look", SENTENCE)
    theme: str = _text("what the video is about, in a few words", PHRASE)
    style: str = _text("such as documentary or 3D animation", PHRASE)
    shot_type: str = _text("such as close-up, medium shot or wide shot", PHRASE)
    camera_movement: str = _text("how the camera moves over the whole video", PHRASE)
    lighting: str = _text("the source and quality of the light", PHRASE)
    atmosphere: str = _text("the mood", PHRASE)
    middle_caption: str = _text("subject, place and action in about 80 words", PARAGRAPH)
    long_caption: str = _text("all of the above in about 200 words", PAGE)


class EventLabels(BaseModel, str_strip_whitespace=True):
    caption: str = _text("one sentence in the present tense: who does what to which object", SENTENCE)
    focus_object: str = _text("the person, animal or thing that the action centres on", PHRASE)
    camera_motion_label: str = _text(f"the camera's own main move, such as {CAMERA_EXAMPLES}", HYPHENATED)
    camera_motion_desc: str = _text("one sentence on how the camera moves", SENTENCE)
    has_appearance: bool = Field(description="someone or something comes into view")
    has_disappearance: bool = Field(description="someone or something leaves the view")
    has_camera_motion: bool = Field(description="the camera moves or zooms")
    has_focus_shift: bool = Field(description="attention or focus passes to another subject")
    is_multi_person: bool = Field(description="two or more people take part")
    has_environmental_change: bool = Field(description="the surroundings change")
    has_occlusion: bool = Field(description="something hides the subject")
    has_lighting_change: bool = Field(description="the light changes")
    has_animal: bool
    is_cooking: bool


def _prompt(schema: type[BaseModel], request: str) -> str:
    """Not every service shows the model its schema. The request comes last, or a small model describes the last key."""
    keys = []
    for name, field in schema.model_fields.items():
        meaning = f"true if {field.description}" if field.annotation is bool else field.description
        keys.append(f'"{name}": {meaning if field.description else "true or false"}')
    return "\n".join(["Answer in JSON with these keys:", *keys, "", request])


VIDEO_PROMPT = _prompt(VideoLabels, "Say only what can be seen. Describe this video in detail.")
EVENT_PROMPT = _prompt(
    EventLabels,
    "When the camera pans left, the background slides right. Say only what can be seen in these frames. "
    "What is the main subject of this clip, and what does it do?",
)
