"""Time and peak memory of the audit's search at MEV's size. Run `python -m benchmarks.studies.audit_search`.

The features are correlated as DINOv2's are: a falling spectrum, a part that all videos share, topics, and frames that
drift slowly. Some videos are noisy, trimmed copies of others, and some open with one logo.
"""

import argparse
import resource
import time

import numpy as np
from numpy.typing import NDArray

from mev_wan.annotation.audit.search import find_pairs

WIDTH, TOPICS = 384, 60
FRAMES_A_VIDEO = 133_000 / 8_016


def synthetic_features(frames: int) -> tuple[dict[str, NDArray[np.float16]], set[tuple[str, str]]]:
    """Each video's features, and the pairs that are copies."""
    rng = np.random.default_rng(0)
    spectrum = np.arange(1, WIDTH + 1) ** -0.3

    def directions(count: int) -> NDArray[np.float64]:
        return unit(rng.standard_normal((count, WIDTH)) * spectrum)

    def unit(vectors: NDArray[np.float64]) -> NDArray[np.float64]:
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    count = round(frames / FRAMES_A_VIDEO)
    weights = rng.lognormal(0, 0.6, count)
    lengths = 3 + rng.multinomial(frames - 3 * count, weights / weights.sum())
    common, topics, logo = directions(1), directions(TOPICS), directions(1)
    ids, copies = [f"{number:06d}" for number in range(count)], set()
    features: dict[str, NDArray[np.float16]] = {}
    for number, (id, length) in enumerate(zip(ids, lengths, strict=True)):
        centre = 0.35 * common + 0.6 * topics[rng.integers(TOPICS)] + 0.7 * directions(1)
        vectors = unit(centre + 0.15 * directions(length).cumsum(axis=0))
        if number % 20 == 19:
            original = ids[rng.integers(number)]
            kept = features[original][1 : length + 1]
            vectors[: len(kept)] = unit(kept + 0.5 * directions(len(kept)))
            copies.add((original, id))
        elif number % 8 == 0:
            vectors[0] = unit(logo + 0.2 * directions(1))
        features[id] = vectors.astype(np.float16)
    return features, copies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=133_000)
    features, copies = synthetic_features(parser.parse_args().frames)
    wall, cpu = time.perf_counter(), time.process_time()
    pairs = find_pairs(features)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    found = copies & {(pair.first, pair.second) for pair in pairs}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{sum(map(len, features.values())):,} frames of {len(features):,} videos")
    print(f"{wall:.1f} s, {cpu:.1f} CPU s, {peak:,.0f} MB at the peak")
    print(f"{len(pairs):,} pairs, with {len(found):,} of the {len(copies):,} planted copies")


if __name__ == "__main__":
    main()
