import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mev_wan.annotation.scoring.joint import JointEncoder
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
