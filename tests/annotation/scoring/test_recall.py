import numpy as np
import pytest

from mev_wan.annotation.scoring.recall import recall_at


def test_both_directions_by_hand():
    scores = np.array([[0.9, 0.1, 0.2], [0.8, 0.5, 0.1], [0.7, 0.6, 0.3]])  # a text a row: its video ranks 1, 2 and 3
    assert recall_at(scores, np.eye(3), (1, 2, 5)) == pytest.approx({1: 1 / 3, 2: 2 / 3, 5: 1})
    assert recall_at(np.eye(3), scores, (1, 2, 5)) == pytest.approx({1: 2 / 3, 2: 1, 5: 1})  # its text ranks 1, 2 and 1


def test_one_caption_for_all_scores_as_chance():
    videos, texts = np.random.default_rng(0).normal(size=(20, 8)), np.ones((20, 8))
    chance = pytest.approx({1: 0.05, 5: 0.25, 10: 0.5})
    assert (recall_at(videos, texts), recall_at(texts, videos)) == (chance, chance)


def test_more_queries_than_a_block_against_a_plain_sort():
    rng = np.random.default_rng(0)
    videos = rng.normal(size=(600, 8))
    texts = videos + rng.normal(size=videos.shape)
    ranks = np.array([list(np.argsort(-videos @ text)).index(index) for index, text in enumerate(texts)])
    assert recall_at(texts, videos) == pytest.approx({k: (ranks < k).mean() for k in (1, 5, 10)})
