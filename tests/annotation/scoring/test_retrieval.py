import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mev_wan.annotation.scoring.retrieval import JointEncoder, recall_at
from tests.annotation.captioning.scenes import texture


@pytest.fixture(scope="module")
def siglip(joint_folders):
    return JointEncoder(joint_folders["Siglip"], "cpu")


@pytest.mark.parametrize("family", ["Siglip", "CLIP"])
def test_vectors_are_the_stock_models_own(joint_folders, family):
    from transformers import AutoImageProcessor, AutoModel, AutoTokenizer

    folder, frames = joint_folders[family], np.stack([texture(seed, 32, 32) for seed in range(3)])
    text = AutoTokenizer.from_pretrained(folder)(["a cat"], padding="max_length", max_length=32, return_tensors="pt")
    pixels = AutoImageProcessor.from_pretrained(folder, backend="pil")(list(frames), return_tensors="pt")
    with torch.no_grad():
        stock = AutoModel.from_pretrained(folder)(**text, **pixels)
    encoder, mean = JointEncoder(folder, "cpu"), stock.image_embeds.mean(0)
    assert encoder.text("A Cat") == pytest.approx(stock.text_embeds[0].numpy(), abs=1e-5)
    assert encoder.video(frames) == pytest.approx((mean / mean.norm()).numpy(), abs=1e-5)


def test_a_long_caption_is_read_to_its_end(siglip):
    opening, ending = "a cat sits. it looks at the door.", "then it gets up and walks off."
    assert siglip.pieces(f"{opening} {ending}") == [opening, ending]
    expected = 27 * siglip.text(opening) + 25 * siglip.text(ending)  # their letters and stops, and the end token
    assert siglip.text(f"{opening} {ending}") == pytest.approx(expected / np.linalg.norm(expected), abs=1e-5)


@settings(derandomize=True, deadline=None, database=None, max_examples=30)
@given(st.lists(st.text("ab.", min_size=1, max_size=50), min_size=1, max_size=12))
def test_pieces_fit_and_lose_nothing(siglip, words):
    pieces = [piece.replace(" ", "") for piece in siglip.pieces(" ".join(words))]
    assert "".join(pieces) == "".join(words) and all(0 < len(piece) < 32 for piece in pieces)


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
