"""Retrieval recall between matched texts and videos."""

import numpy as np
from numpy.typing import ArrayLike

RANKS = (1, 5, 10)
TIE = 1e-9  # two products of equal vectors may differ by rounding
QUERIES = 512  # at a time, so that memory grows linearly


def recall_at(queries: ArrayLike, gallery: ArrayLike, ranks: tuple[int, ...] = RANKS) -> dict[int, float]:
    """For each k, the share of queries i that have gallery item i among their k nearest, by dot product.

    A tie counts as a random order would on average, so that one caption for every video scores as chance does.
    """
    queries, gallery = np.asarray(queries, np.float64), np.asarray(gallery, np.float64)
    hits = np.zeros(len(ranks))
    for first in range(0, len(queries), QUERIES):
        scores = queries[first : first + QUERIES] @ gallery.T
        lead = scores - scores.diagonal(first)[:, None]
        ahead, tied = (lead > TIE).sum(axis=1), (abs(lead) <= TIE).sum(axis=1)
        hits += np.clip((np.array(ranks)[:, None] - ahead) / tied, 0, 1).sum(axis=1)
    return dict(zip(ranks, (hits / len(queries)).tolist(), strict=True))
