"""The toy world: one ball on a dark background that wraps around at the edges."""

import zlib
from itertools import pairwise, product

import numpy as np

from mev_wan.timeline import Event, Timeline, frame_event_indices, pixel_frame_times

PROMPT = "a ball on a dark background"
FPS = 16
SIZE = 32
NUM_FRAMES = 49
MAX_EVENTS = 4
MIN_EVENT_FRAMES = 8
RADIUS = 5.5
SPEED = 2.0  # pixels a frame; at half this a small model barely learns direction

# Values stay within ±0.6 of Wan's [−1, 1], clear of the decoder's clamp.
BACKGROUND = 51
COLOURS = {"red": (204, 51, 51), "green": (51, 204, 51), "blue": (51, 51, 204), "yellow": (204, 204, 51)}
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
CAPTIONS = {f"the {colour} ball moves {way}": (colour, way) for colour, way in product(COLOURS, DIRECTIONS)}


def is_held_out(captions: list[str]) -> bool:
    """One in eight sequences of several captions is kept from all training, whatever its timing."""
    return len(captions) > 1 and zlib.crc32("|".join(captions).encode()) % 8 == 0


def random_timeline(rng: np.random.Generator, held_out: bool = False, max_events: int = MAX_EVENTS) -> Timeline:
    """Back-to-back events of half a second or more: 1–4 for training, or 2–4 in a sequence that training never sees."""
    count = int(rng.integers(2 if held_out else 1, max_events + 1))
    while True:
        captions = rng.choice(list(CAPTIONS), count).tolist()
        if all(a != b for a, b in pairwise(captions)) and is_held_out(captions) == held_out:
            break
    spare_frames = NUM_FRAMES - count * MIN_EVENT_FRAMES
    cuts = np.sort(rng.integers(0, spare_frames + 1, count - 1)) + MIN_EVENT_FRAMES * np.arange(1, count)
    edges = [0.0, *(cuts / FPS).tolist(), NUM_FRAMES / FPS]
    return Timeline(PROMPT, [Event(caption, *span) for caption, span in zip(captions, pairwise(edges), strict=True)])


def held_out_timelines(count: int, seed: int = 0) -> list[Timeline]:
    rng = np.random.default_rng(seed)
    return [random_timeline(rng, held_out=True) for _ in range(count)]


def render(timeline: Timeline, rng: np.random.Generator) -> np.ndarray:
    """The take of a back-to-back timeline as uint8 [T,H,W,3], with the ball starting anywhere."""
    times = pixel_frame_times(round(timeline.duration * FPS), FPS)
    centres = np.tile(rng.uniform(0, SIZE, 2), (len(times), 1))
    for event in timeline.events:
        frames_played = np.clip(times - event.start, 0, event.duration) * FPS
        centres += np.outer(frames_played * SPEED, DIRECTIONS[CAPTIONS[event.caption][1]])

    gaps = (np.arange(SIZE) - centres[..., None] + SIZE / 2) % SIZE - SIZE / 2  # [T,2,SIZE], the short way round
    distance = np.hypot(gaps[:, 0, None, :], gaps[:, 1, :, None])
    cover = np.clip((RADIUS - distance) / 2 + 0.5, 0, 1)
    palette = np.array([COLOURS[CAPTIONS[event.caption][0]] for event in timeline.events])
    colours = palette[frame_event_indices(timeline, times)]
    return (BACKGROUND + cover[..., None] * (colours[:, None, None] - BACKGROUND)).round().astype(np.uint8)
