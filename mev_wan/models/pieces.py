"""Which frames of a video are copied from another, and the pieces in which the rest are made.

Only a piece's excerpt is encoded and denoised: its new frames, and some on each side for them to meet. So the cost of a
piece does not grow with the video. All numbers here are pixel frames of the new video.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

CONTEXT_SHARE = 4 / 13  # of a piece, for the frames that it goes on from


class Kept(NamedTuple):
    """Frames that are copied. Frame n is the source's n − `shift`."""

    start: int
    stop: int
    shift: int = 0


class Piece(NamedTuple):
    new: range
    excerpt: range  # 4n+1 frames, which may end up to three past the video

    @property
    def leading(self) -> int:
        return self.new.start - self.excerpt.start


def without(kept: Iterable[Kept], spans: Iterable[range]) -> list[Kept]:
    runs = list(kept)
    for span in spans:
        before = [Kept(start, min(stop, span.start), shift) for start, stop, shift in runs]
        after = [Kept(max(start, span.stop), stop, shift) for start, stop, shift in runs]
        runs = [run for run in (*before, *after) if run.start < run.stop]
    return runs


def gaps(kept: Sequence[Kept], total: int) -> list[range]:
    """The frames that are not kept."""
    edges = zip([0, *(run.stop for run in kept)], [*(run.start for run in kept), total], strict=True)
    return [range(start, stop) for start, stop in edges if start < stop]


def in_latent_frames(kept: Sequence[Kept], total: int, stride: int) -> list[Kept]:
    """Widen each gap to entire latent frames. A kept run of under one latent frame is made again too."""
    wider = [range(max(0, g.start - (g.start - 1) % stride), g.stop + (1 - g.stop) % stride) for g in gaps(kept, total)]
    runs = without(kept, (range(gap.start, gap.stop if gap.stop < total else 2 * total) for gap in wider))
    return [run for run in runs if run.start == 0 or run.stop - run.start >= stride]


def plan_pieces(
    kept: Sequence[Kept], total: int, stride: int, trained: int, split: bool, pictures: Collection[int] = ()
) -> list[Piece]:
    """For a model that was trained on `trained` latent frames. With `split`, no piece is longer than that.

    `pictures` are the frames that have a keyframe.
    """
    fits, pieces = (total - 1) // stride < trained, []
    least = max(1, trained // 4)  # latent frames of context on one side
    usual_context = max(least, round(trained * CONTEXT_SHARE))

    def piece(start: int, stop: int, following: int) -> Piece:
        """`following` frames after `stop` are there to lead into."""
        free, sides = math.ceil((stop - start) / stride), max(1, (start > 0) + (following > 0))
        context = trained if fits else min(trained // 2, max(least, (trained - free) // sides))
        opening = start - 1 - stride * max(0, min(context - 1, (start - 1) // stride)) if start else 0
        latents = math.ceil((stop - 1 - opening) / stride) + min(context, following // stride)
        return Piece(range(start, stop), range(opening, opening + 1 + stride * latents))

    for gap in gaps(kept, total):
        start, following = gap.start, next((min(b, total) - a for a, b, _ in kept if a == gap.stop), 0)
        # The rest of the gap is one piece as soon as it fits, with the least context on each side that has frames.
        while split and not fits and gap.stop - start > stride * (trained - least * ((start > 0) + (following > 0))):
            room = stride * (trained - usual_context) if start else 1 + stride * (trained - 1)
            stop = min(start + room, gap.stop - stride * least if following else total)
            # A piece cannot see the next one's keyframes, so it leaves that one some time to reach them.
            if soon := [frame for frame in pictures if stop <= frame < stop + room // 3]:
                earlier = stride * math.ceil((stop + room // 3 - min(soon)) / stride)
                stop = max(start + room % stride + stride, stop - earlier)
            pieces.append(piece(start, stop, 0))
            start = stop
        pieces.append(piece(start, gap.stop, following))
    return pieces
