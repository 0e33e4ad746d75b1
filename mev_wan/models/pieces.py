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
        parts = (
            p for a, b, shift in runs for p in (Kept(a, min(b, span.start), shift), Kept(max(a, span.stop), b, shift))
        )
        runs = [part for part in parts if part.start < part.stop]
    return runs


def gaps(kept: Sequence[Kept], total: int) -> list[range]:
    """The frames that are not kept."""
    edges = zip([0, *(run.stop for run in kept)], [*(run.start for run in kept), total], strict=True)
    return [range(start, stop) for start, stop in edges if start < stop]


def in_latent_frames(kept: Sequence[Kept], total: int, stride: int) -> list[Kept]:
    """Widen each gap to entire latent frames. A run too short for a gap to lead into is made again too."""
    wider = [
        range(max(0, (g.start - 1) // stride * stride + 1), math.ceil((g.stop - 1) / stride) * stride + 1)
        for g in gaps(kept, total)
    ]
    runs = without(kept, (range(gap.start, gap.stop if gap.stop < total else 2 * total) for gap in wider))
    return [run for run in runs if run.start == 0 or run.stop - run.start >= stride]


def plan_pieces(
    kept: Sequence[Kept], total: int, stride: int, trained: int, split: bool, pictures: Collection[int] = ()
) -> list[Piece]:
    """For a model that was trained on `trained` latent frames. With `split`, no piece is longer than that.

    `pictures` are the frames that have a keyframe.
    """
    fits, least, pieces = (total - 1) // stride < trained, max(1, trained // 4), []

    def piece(start: int, stop: int, following: int) -> Piece:
        """`following` frames after `stop` are there to lead into."""
        free, sides = math.ceil((stop - start) / stride), max(1, (start > 0) + (following > 0))
        context = trained if fits else min(trained // 2, max(least, (trained - free) // sides))
        opening = start - 1 - stride * max(0, min(context - 1, (start - 1) // stride)) if start else 0
        latents = math.ceil((stop - 1 - opening) / stride) + min(context, following // stride)
        return Piece(range(start, stop), range(opening, opening + 1 + stride * latents))

    for gap in gaps(kept, total):
        start, following = gap.start, next((min(b, total) - a for a, b, _ in kept if a == gap.stop), 0)
        while (
            split
            and not fits
            and math.ceil((gap.stop - start) / stride) > trained - least * ((start > 0) + (following > 0))
        ):
            room = (
                stride * (trained - max(least, round(trained * CONTEXT_SHARE))) if start else 1 + stride * (trained - 1)
            )
            stop = min(start + room, gap.stop - stride * least if following else total)
            # A piece cannot see the next one's keyframes, so it leaves that one some time to reach them.
            if soon := [frame for frame in pictures if stop <= frame < stop + room // 3]:
                stop = max(
                    start + room % stride + stride, stop - stride * math.ceil((stop + room // 3 - min(soon)) / stride)
                )
            pieces.append(piece(start, stop, 0))
            start = stop
        pieces.append(piece(start, gap.stop, following))
    return pieces
