"""One call's videos, checked and settled. The commands and the pipeline both start here, with no weights."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mev_wan.data.video.stills import read_picture
from mev_wan.errors import InputError
from mev_wan.models.given import Given, Splice
from mev_wan.models.sampling import Sampling
from mev_wan.models.settings import ModelInfo, Settings, settle
from mev_wan.options import pick
from mev_wan.timeline import Timeline


class Request(NamedTuple):
    prompts: tuple[Any, ...]  # timelines or plain prompts; none if the caller has encoded them
    settings: Settings
    given: Given
    splice: Splice | None  # with a video to start from

    @property
    def timelines(self) -> list[Timeline]:
        return [prompt for prompt in self.prompts if isinstance(prompt, Timeline)]

    @property
    def denoised(self) -> Sampling:
        """The settings, with the length that is denoised at once."""
        sampling = self.settings.sampling
        return sampling if self.splice is None else sampling.replace(num_frames=len(self.splice.excerpt))


def plan_request(
    model: ModelInfo, prompts: Sequence[Timeline | str], asked: Mapping[str, Any], defaults: Sampling | None = None
) -> Request:
    """`asked` and `defaults` are as for `settle`, and `asked` may hold the fields of `Given` too."""
    timelines, given = [prompt for prompt in prompts if isinstance(prompt, Timeline)], Given(**pick(Given, asked))
    if 0 < len(timelines) < len(prompts):
        raise InputError("a batch holds timelines or plain prompts, not both")
    if isinstance(given.redo, int) and len(timelines) > 1:
        raise InputError("with several timelines, give `redo` in seconds")
    settings, splice = settle(model, timelines, asked, defaults), None
    given.check(model)
    for picture in given.pictures:
        read_picture(picture, settings.sampling.size)
    if given.video is not None:
        first = next(iter(timelines), None)
        splice = Splice.plan(given, first, settings.sampling, model.grid.frame_stride, model.trained_frames)
    request = Request(tuple(prompts), settings, given, splice)
    model.grid.check(request.denoised)
    return request
