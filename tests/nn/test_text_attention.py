import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mev_wan.nn import ReRoPE, TimedText
from tests.fixtures import random_events


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(1, 150), st.integers(0, 40), st.booleans(), st.booleans(), st.booleans())
def test_it_is_one_softmax_over_the_prompt_and_the_biased_captions(length, padding, masked, timed, trim):
    events, times = random_events(dim=6, dtype=torch.float64)
    bound = ReRoPE().bind(events, times)
    prompt = torch.cat([torch.randn(2, length, 6), torch.zeros(2, padding, 6)], 1).double()
    mask = torch.rand(prompt.shape[:2]) > 0.5 * masked
    mask[:, 0] = True
    to_k, to_v = (torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Unflatten(-1, (2, 4))).double() for _ in "kv")
    q = torch.randn(2, 6 * 3, 2, 4, dtype=torch.float64)

    text = TimedText.of(prompt, bound if timed else None, mask if masked else None, trim)
    found = text.attend(q, text.keys(to_k(text.tokens), to_v(text.tokens)))

    tokens = torch.cat([prompt, events.tokens.flatten(1, 2)], 1)
    on_captions = (bound.bias[..., None] + (events.token_mask & timed).double().log()[:, None]).flatten(2)
    bias = torch.cat([mask.double().log()[:, None].expand(-1, 6, -1), on_captions], 2).repeat_interleave(3, 1)
    weights = (torch.einsum("bnhd,bkhd->bhnk", q, to_k(tokens)) / 2 + bias[:, None]).softmax(-1)
    torch.testing.assert_close(found, torch.einsum("bhnk,bkhd->bnhd", weights, to_v(tokens)))
