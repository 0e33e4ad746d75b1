"""Two ComfyUI nodes. ComfyUI names this package after its path in `custom_nodes`, so its own imports are relative."""

from pathlib import Path
from typing import Any

from mev_wan.errors import InputError, located
from mev_wan.models.adapters.settings import CONFIG
from mev_wan.timeline import nearest_frame_count

from .adapter import EXPERTS, load_adapter
from .passes import ADAPTER, TIMELINE, patched, wan_of
from .text import encode_timeline, timeline_from_text

FOLDER = "event_adapters"


class TimelineNode:
    DESCRIPTION = "Makes each event of a timeline happen on time. Connect all three outputs."
    CATEGORY, FUNCTION = "mev-wan", "apply"
    RETURN_TYPES, RETURN_NAMES = ("MODEL", "CONDITIONING", "INT"), ("model", "positive", "length")

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        text = {"multiline": True, "tooltip": "YAML, JSON, subtitles, or captions between bars: a | b"}
        fps = {"default": 0.0, "min": 0.0, "max": 120.0, "tooltip": "0 is the model's: 16, or 24 for Wan2.2's 5B"}
        inputs = {"model": ("MODEL",), "clip": ("CLIP",), "timeline": ("STRING", text), "fps": ("FLOAT", fps)}
        return {"required": inputs}

    def apply(self, model: Any, clip: Any, timeline: str, fps: float = 0.0) -> tuple[Any, Any, int]:
        from comfy.conds import CONDConstant

        usual_fps = 24 if wan_of(model).out_dim == 48 else 16
        with located("timeline"):
            conditioning, encoded = encode_timeline(clip, timeline_from_text(timeline), fps or usual_fps)
        marked = [[text, extras | {"model_conds": {TIMELINE: CONDConstant(encoded)}}] for text, extras in conditioning]
        return patched(model, TIMELINE, encoded), marked, nearest_frame_count(encoded.timeline.duration, encoded.fps)


class EventAdapterNode:
    DESCRIPTION = f"Loads the LoRA and the event branch of an adapter's folder in models/{FOLDER}."
    CATEGORY, FUNCTION, RETURN_TYPES = "mev-wan", "load", ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        expert = {"tooltip": "Which of Wan2.2's two experts the model is; auto compares its weights"}
        other = {"default": False, "tooltip": "Try the adapter on a fine-tune of its base"}
        inputs = {"model": ("MODEL",), "adapter": (sorted(_adapters()),), "expert": (["auto", *EXPERTS], expert)}
        return {"required": inputs | {"allow_other_base": ("BOOLEAN", other)}}

    def load(self, model: Any, adapter: str, expert: str = "auto", allow_other_base: bool = False) -> tuple[Any]:
        if (folder := _adapters().get(adapter)) is None:
            raise InputError(f"{adapter}: no folder of that name in models/{FOLDER} holds an {CONFIG}")
        if ADAPTER in model.model_options["transformer_options"]:
            raise InputError("this model has an event adapter already, and takes only one")
        return (load_adapter(model, folder, expert, allow_other_base),)


def _adapters() -> dict[str, Path]:
    import folder_paths

    folder_paths.add_model_folder_path(FOLDER, str(Path(folder_paths.models_dir, FOLDER)))
    names = [name for name in folder_paths.get_filename_list(FOLDER) if Path(name).name == CONFIG]
    paths = {Path(name).parent.as_posix(): folder_paths.get_full_path(FOLDER, name) for name in names}
    return {name: Path(path).parent for name, path in paths.items() if path}


NODE_CLASS_MAPPINGS = {"MEVWanTimeline": TimelineNode, "MEVWanEventAdapter": EventAdapterNode}
NODE_DISPLAY_NAME_MAPPINGS = {"MEVWanTimeline": "Wan Timeline", "MEVWanEventAdapter": "Load Wan Event Adapter"}
