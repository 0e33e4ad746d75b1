"""Layers that share a condition bind it once, and never use a binding that no longer holds."""

import gc
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from mev_wan.nn import ReRoPE, TemporalCrossAttention, sharing
from mev_wan.nn.baselines import HardMask, PlainRoPE
from tests.fixtures import random_events


@pytest.fixture
def binds(monkeypatch):
    calls, bind = [], ReRoPE.bind
    monkeypatch.setattr(ReRoPE, "bind", lambda *arguments: calls.append(1) or bind(*arguments))
    return calls


def setup(*reropes):
    events, times = random_events(dim=8)
    layers = [TemporalCrossAttention(8, 2, rerope=rerope, gate_init=0.5) for rerope in reropes or (None, None)]
    return layers, torch.randn(2, 12, 8), events._make(x.clone() for x in events), times.clone()


def bound_afresh(layer, x, events, times):
    return layer(x, layer.rerope.bind(events, times))


def test_each_kind_of_binding_is_made_once_and_freed_with_its_condition(binds):
    layers, *inputs = setup(None, None, ReRoPE(4), HardMask(), PlainRoPE(), PlainRoPE(2), None, HardMask())
    results = [layer(*inputs) for layer in layers]
    assert len(binds) == 5
    assert all(torch.equal(out, bound_afresh(layer, *inputs)) for layer, out in zip(layers, results, strict=True))
    del results
    gc.collect()
    held = len(sharing._kept)
    del inputs
    assert len(sharing._kept) == held - 1


CHANGES = {
    "spans": lambda layer, events, times: events.spans.mul_(0.7),
    "spans through NumPy": lambda layer, events, times: events.spans.numpy().__imul__(0.7),
    "times through .data": lambda layer, events, times: times.data.add_(0.2),
    "a shorter caption": lambda layer, events, times: events.token_mask[:, 0, 3:].fill_(False),
    "a hole in a caption": lambda layer, events, times: events.token_mask[:, 0, 1].fill_(False),
    "tokens": lambda layer, events, times: events.tokens.add_(1),
    "a setting": lambda layer, events, times: setattr(layer.rerope, "event_length", 3.0),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_place_is_seen(change, mode):
    with mode():
        (layer, _), x, events, times = setup()
        before = layer(x, events, times)
        CHANGES[change](layer, events, times)
        for _ in range(2):  # binding anew, then reusing that
            assert torch.equal(after := layer(x, events, times), bound_afresh(layer, x, events, times))
        assert not torch.allclose(before, after)


def test_a_subclass_of_the_users_binds_every_time(binds):
    class Jittered(ReRoPE):
        def forward(self, spans, frame_times, valid):
            return super().forward(spans, frame_times + 0.1 * torch.rand(()), valid)

    (layer,), *inputs = setup(Jittered())
    assert not torch.equal(layer(*inputs), layer(*inputs)) and len(binds) == 2


def keep_some(context, op, *_, **__):
    """Binding calls masked_fill, so skipping it in just one of the two passes would replay the wrong results."""
    kept = op in (torch.ops.aten.addmm.default, torch.ops.aten.masked_fill.Scalar)
    return CheckpointPolicy.MUST_SAVE if kept else CheckpointPolicy.PREFER_RECOMPUTE


RUNNERS = {
    "plain": lambda f: f,
    "checkpointed": lambda f: partial(checkpoint, f, use_reentrant=False),
    "reentrant": lambda f: partial(checkpoint, f, use_reentrant=True),
    "compiled": lambda f: torch.compile(f, backend="eager", fullgraph=True),
    "selective": lambda f: partial(
        checkpoint, f, use_reentrant=False, context_fn=partial(create_selective_checkpoint_contexts, keep_some)
    ),
}


@pytest.mark.parametrize("runner", RUNNERS)
def test_gradients_are_right_in_every_step(runner):
    layers, x, events, times = setup()
    leaves = x.requires_grad_(), events.tokens.requires_grad_(), layers[0].key.weight
    with torch.inference_mode():
        layers[0](x, events, times)

    def model(x, call=lambda layer, *inputs: layer(*inputs)):
        for layer in layers:
            x = x + call(layer, x, events, times)
        return x

    run = RUNNERS[runner](model)
    for scale in (0.9, 1, 0.8):
        events.spans.mul_(scale)
        for leaf in leaves:
            leaf.grad = None
        run(x).square().sum().backward()
        expected = torch.autograd.grad(model(x, bound_afresh).square().sum(), leaves)
        torch.testing.assert_close(tuple(leaf.grad for leaf in leaves), expected)
