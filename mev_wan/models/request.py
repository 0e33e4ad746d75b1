"""One call's videos, checked and settled. The commands and the pipeline both start here, with no weights."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mev_wan.data.video.stills import check_picture
from mev_wan.errors import InputError, located
from mev_wan.models.adapters.settings import StyleLora
from mev_wan.models.given import Given
from mev_wan.models.pieces import Kept, Piece, plan_pieces
from mev_wan.models.sampling import MAX_WINDOW, MIN_WINDOW, Sampling, is_image_model, is_vace
from mev_wan.models.settings import Method, ModelInfo, Settings, settle
from mev_wan.options import pick
from mev_wan.timeline.events import Timeline, listed_references


class Request(NamedTuple):
    prompts: tuple[Any, ...]  # timelines or plain prompts; none if the caller has encoded them
    settings: Settings
    given: Given
    pictures: dict[int, Any]  # by frame
    references: tuple[Any, ...]
    loras: dict[str, StyleLora]  # the events', by the text that names each
    kept: list[Kept]  # the frames that are copied from `given.video`
    pieces: list[Piece]  # in which all other frames are made
    window: int | None = None  # the latent frames that self-attention reads, if it is limited to a window

    @property
    def timelines(self) -> list[Timeline]:
        return [prompt for prompt in self.prompts if isinstance(prompt, Timeline)]

    @property
    def denoised(self) -> Sampling:
        """The settings, with the greatest length that is denoised at once."""
        return self.settings.sampling.replace(num_frames=max((len(piece.excerpt) for piece in self.pieces), default=1))

    @property
    def steps(self) -> int:
        return self.settings.sampling.num_inference_steps * len(self.pieces)


def plan_request(
    model: ModelInfo, prompts: Sequence[Timeline | str], asked: Mapping[str, Any], defaults: Sampling | None = None
) -> Request:
    """`asked` and `defaults` are as for `settle`, and `asked` may hold the fields of `Given` and `in_one_piece` too.

    The first timeline's pictures, and the events that `redo` numbers in it, serve the whole batch.
    """
    timelines, given = [prompt for prompt in prompts if isinstance(prompt, Timeline)], Given(**pick(Given, asked))
    if 0 < len(timelines) < len(prompts):
        raise InputError("a batch holds timelines or plain prompts, not both")
    settings, first = settle(model, timelines, asked, defaults), next(iter(timelines), None)
    sampling, method, stride = settings.sampling, settings.method, model.grid.frame_stride
    pictures = given.pictures(first, sampling.num_frames)
    references = listed_references([*(first.references if first else ()), *(given.reference or ())])
    given.check(model, settings, list(pictures), bool(references))
    if references and (method.self_attention == "windowed" or model.learned.window):
        raise InputError("every frame must see the references, so they cannot go with a window on self-attention")
    for picture in (*pictures.values(), *references):
        check_picture(picture)
    kept = given.kept_frames(first, sampling, stride)
    split = (bool(timelines) or given.video is not None) and not asked.get("in_one_piece") and _continues(model, method)
    pieces = plan_pieces(kept, sampling.num_frames, stride, model.trained_frames, split, pictures)
    request = Request(tuple(prompts), settings, given, pictures, references, event_loras(timelines), kept, pieces)
    model.grid.check(request.denoised)
    if (window := _window(model, request)) and (sparse := model.sparse_attention):
        remark = f"this is longer than {model.name} was trained on, so a window takes the place of {sparse.upper()}"
        settings = settings._replace(remarks=(*settings.remarks, remark))
    return request._replace(settings=settings, window=window)


def _continues(model: ModelInfo, method: Method) -> bool:
    """Whether a long video is made in pieces of the trained length, each going on from the last."""
    if method.self_attention != "auto" or method.flat or model.learned.window or model.trained_frames < MIN_WINDOW:
        return False
    return is_vace(model.transformer) or (model.learned.given_frames and not is_image_model(model.transformer))


def _window(model: ModelInfo, request: Request) -> int | None:
    """The window on self-attention, in latent frames. None leaves self-attention to read the whole of each piece."""
    method, frames = request.settings.method, model.grid.latent_frames(request.denoised.num_frames)
    if method.self_attention == "dense" or request.references:
        return None
    window = min(model.trained_frames, MAX_WINDOW)
    window = max(MIN_WINDOW, (window + 1) // 2 if method.preset == "fast" else window)
    too_long = frames > max(model.trained_frames, window)
    if model.sparse_attention:  # within the trained length, it costs less than any window
        return window if too_long else None
    if method.self_attention == "windowed" or method.preset == "fast":
        return window if frames > window else None
    return window if too_long and (request.timelines or model.learned.window) else None  # a prompt is as in diffusers


def event_loras(timelines: Sequence[Timeline]) -> dict[str, StyleLora]:
    loras = {}
    for timeline in timelines:
        for number, event in enumerate(timeline.listed, 1):
            if event.lora is not None and event.lora not in loras:
                with located(f"event {number}"):
                    lora = loras[event.lora] = StyleLora.parse(event.lora).found()
                    if lora.distilled and lora.distilled.published:
                        raise InputError(
                            f"{lora.path} is distilled, and all frames take the same steps: give it as `lora`"
                        )
    return loras
