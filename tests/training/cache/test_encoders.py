"""Small cards. A CPU stands in for the card, and runs out of memory where the test says."""

import weakref
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from mev_wan import InputError, MEVWanPipeline
from mev_wan.models.folder import ModelFolder
from mev_wan.training.cache import encoders

FRAMES = np.zeros((1, 5, 16, 16, 3), np.uint8)


@pytest.fixture
def on_card(stock_folder, monkeypatch):
    def make():
        with monkeypatch.context() as patch:
            patch.setattr(encoders, "pick_device", lambda _: torch.device("cuda"))
            made = encoders.Encoders(ModelFolder.find(stock_folder), None, 32)
        made._device = torch.device("cpu")
        return made

    return make


def test_the_vae_is_gone_before_the_text_encoder_loads(on_card):
    both = on_card()
    both.encode_clips(FRAMES)
    vae = weakref.ref(both._vae.encoder)
    assert both._text is None
    (embedding,) = both.encode_texts([both.text_key("the ball")])
    assert (vae(), both._text.vae, embedding.dtype) == (None, None, torch.bfloat16)


@pytest.mark.parametrize(("failures", "placement"), [(1, "one layer at a time"), (2, "on the CPU")])
@pytest.mark.parametrize("step", ["from_pretrained", "encode_texts"])
def test_a_text_encoder_that_does_not_fit_gives_the_same_rows(on_card, monkeypatch, caplog, step, failures, placement):
    roomy, small = on_card(), on_card()
    keys = [(roomy.text_key(text), small.text_key(text))[1] for text in ("the ball moves", "")]
    expected, real, left = roomy.encode_texts(keys), getattr(MEVWanPipeline, step), iter(range(failures))

    def sometimes(*arguments, **options):
        if next(left, None) is not None:
            raise torch.OutOfMemoryError
        return real(*arguments, **options)

    monkeypatch.setattr(MEVWanPipeline, step, sometimes)
    torch.testing.assert_close(small.encode_texts(keys), expected, rtol=0, atol=0)
    assert caplog.messages[-1].endswith(placement)
    assert any(hasattr(layer, "_diffusers_hook") for layer in small._text.text_encoder.modules()) == (failures == 1)


def test_when_nothing_fits_the_message_is_plain_and_other_faults_pass(on_card, monkeypatch):
    monkeypatch.setattr(encoders, "encode_frames", Mock(side_effect=[torch.OutOfMemoryError, RuntimeError("a bug")]))
    monkeypatch.setattr(MEVWanPipeline, "from_pretrained", Mock(side_effect=RuntimeError("can't allocate memory")))
    full = on_card()
    with pytest.raises(InputError, match="out of memory on cpu, encoding 5 frames of 16×16"):
        full.encode_clips(FRAMES)
    with pytest.raises(RuntimeError, match="a bug"):
        full.encode_clips(FRAMES)
    with pytest.raises(InputError, match="out of memory for the text encoder"):
        full.encode_texts([full.text_key("")])
