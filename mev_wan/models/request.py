"""One call's videos, checked and settled. The commands and the pipeline both start here, with no weights."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mev_wan.data.video.stills import read_picture
from mev_wan.errors import InputError, located
from mev_wan.models.adapters.settings import StyleLora
from mev_wan.models.given import Given
from mev_wan.models.pieces import Kept, Piece, plan_pieces
from mev_wan.models.sampling import Sampling, is_image_model
from mev_wan.models.settings import ModelInfo, Settings, settle
from mev_wan.options import pick
from mev_wan.timeline import Timeline


class Request(NamedTuple):
    prompts: tuple[Any, ...]  # timelines or plain prompts; none if the caller has encoded them
    settings: Settings
    given: Given
    pictures: dict[int, Any]  # by frame
    references: tuple[Any, ...]
    loras: dict[str, StyleLora]  # the events', by the text that names each
    kept: list[Kept]  # the frames that are copied from `given.video`
    pieces: list[Piece]  # in which all other frames are made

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
    frames, stride = settings.sampling.num_frames, model.grid.frame_stride
    pictures, references = given.pictures(first, frames), given.references(first)
    given.check(model, list(pictures), frames, bool(references))
    if references and (settings.method.self_attention == "windowed" or model.trained_window):
        raise InputError("every frame must see the references, so they cannot go with a window on self-attention")
    settings = settings._replace(dense_frames=None) if references else settings
    sparse = model.sparse_attention if settings.method.self_attention != "dense" else None
    if sparse and any(pictures) and not is_image_model(model.transformer):
        raise InputError(
            f"{model.name} was trained with {sparse.upper()}, which has no place for a picture after the first frame: "
            'leave it out, or pass `self_attention="dense"`'
        )
    for picture in (*pictures.values(), *references):
        read_picture(picture, settings.sampling.size)
    kept = given.kept_frames(first, settings.sampling, stride)
    split = settings.in_pieces and (bool(timelines) or given.video is not None) and not asked.get("in_one_piece")
    pieces = plan_pieces(kept, frames, stride, model.trained_frames, split, pictures)
    request = Request(tuple(prompts), settings, given, pictures, references, event_loras(timelines), kept, pieces)
    model.grid.check(request.denoised)
    if sparse and settings.window_for(model.grid.latent_frames(request.denoised.num_frames)):
        remark = f"this is longer than {model.name} was trained on, so a window takes the place of {sparse.upper()}"
        return request._replace(settings=settings._replace(remarks=(*settings.remarks, remark)))
    return request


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
