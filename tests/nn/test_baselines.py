import math

import torch

from mev_wan.nn.baselines import HardMask, PlainRoPE, PromptRelay

ARGUMENTS = torch.tensor([[[0.0, 1.0], [1.0, 4.0], [0.0, 0.0]]]), torch.tensor([[0.5, 0.9, 1.1, 4.5]])
VALID = torch.tensor([[True, True, False]])


def test_a_hard_mask_shows_a_frame_its_own_event_alone():
    offset, bias = HardMask()(*ARGUMENTS, VALID)
    assert not offset.any()
    assert bias[0].exp().tolist() == [[1, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 0]]


def test_plain_rope_counts_latent_frames_from_each_events_middle():
    offset, bias = PlainRoPE()(*ARGUMENTS, VALID)
    torch.testing.assert_close(offset[0, :, :2], torch.tensor([[0, -8], [1.6, -6.4], [2.4, -5.6], [16, 8]]))
    assert bias[0].tolist() == [[0, 0, -math.inf]] * 4


def test_prompt_relay_is_free_within_two_frames_of_the_edges_and_a_tenth_at_them():
    """The authors' σ of 0.932 is 2/√(2 ln 10). The event has twelve latent frames, so four on each side are free."""
    times = 2.5 + torch.tensor([[0, -4, 4, 5, -6, 6, 8]]) / 4
    offset, bias = PromptRelay()(ARGUMENTS[0], times, VALID)
    expected = torch.tensor([1, 1, 1, 0.1**0.25, 0.1, 0.1, 1e-4])
    torch.testing.assert_close(bias[0, :, 1].exp(), expected, rtol=2e-3, atol=0)
    assert not offset.any() and bias[0, :, 2].isneginf().all()
