"""Opening a vision-language model by its spec, such as `gemini:NAME`."""

from mev_wan.errors import InputError
from mev_wan.timeline.frames import check_positive
from mev_wan.vlm.local.model import LocalModel
from mev_wan.vlm.model import VisionLanguageModel
from mev_wan.vlm.services.gemini import GeminiModel
from mev_wan.vlm.services.openai import OpenAIModel


def open_model(
    spec: str,
    *,
    base_url: str | None = None,
    device: str | None = None,
    timeout: float = 600.0,
    max_frames: int | None = None,
) -> VisionLanguageModel:
    """`spec` is `gemini:NAME`, `openai:NAME` or `local:REPO_OR_DIR`.

    `base_url` and `timeout` (seconds) are for services, and `device` is for local models. A stretch with more than
    `max_frames` frames at the question's rate is shown at a lower rate.
    """
    kind, _, name = (part.strip() for part in spec.partition(":"))
    kind = kind.lower()
    if kind not in ("gemini", "openai", "local") or not name:
        raise InputError(f"a model is gemini:NAME, openai:NAME or local:REPO_OR_DIR, not {spec!r}")
    check_positive(timeout=timeout, max_frames=1 if max_frames is None else max_frames)
    if kind == "local":
        if base_url:
            raise InputError(f"{spec} runs in this process and takes no base URL. For a server, use openai:NAME")
        return LocalModel(name, device, max_frames)
    return (GeminiModel if kind == "gemini" else OpenAIModel)(name, base_url, timeout, max_frames)
