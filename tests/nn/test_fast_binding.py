"""A layer's binding, from the kernel or shared on a CPU, is `ReRoPE.bind`'s for the values that it is given."""

import gc
import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from mev_wan.nn import EventCondition, ReRoPE, TemporalCrossAttention, fast_binding
from mev_wan.nn.baselines import HardMask, PlainRoPE
from tests.fixtures import random_events

pytestmark = pytest.mark.filterwarnings("ignore:invalid value")  # the interpreter's, on ∞ − ∞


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
    held = len(fast_binding._kept)
    del inputs
    assert len(fast_binding._kept) == held - 1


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


def test_the_kernel_sees_each_change_in_place(binds, monkeypatch):
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("NumPy cannot write to a GPU")
    (layer, _), _, events, times = setup()
    monkeypatch.setenv("MEV_KERNELS_BACKEND", "triton")
    events, times = EventCondition(*(part[:1, :2] for part in events)), times[:1]
    for change in CHANGES.values():
        change(layer, events, times)
        bound = fast_binding.bind_for_layer(layer.rerope, events, times)
        assert not binds
        torch.testing.assert_close(bound, layer.rerope.bind(events, times))
        binds.clear()


def test_keys_kept_from_one_bound_event_fit_the_kernels_binding(monkeypatch):
    pytest.importorskip("triton")
    (layer, _), x, events, times = setup()
    events, device = EventCondition(*(part[:1, :1] for part in events)), "cuda" if torch.cuda.is_available() else "cpu"
    layer, x, events, times = layer.to(device), x[:1, :6].to(device), events.to(device), times[:1].to(device)
    expected, keys = layer(x, events, times), layer.project(layer.rerope.bind(events, times).tokens)
    monkeypatch.setenv("MEV_KERNELS_BACKEND", "triton")
    torch.testing.assert_close(layer(x, events, times, keys=keys), expected)


seconds = st.integers(-8, 48).map(lambda eighths: eighths / 8)  # edges and frames often coincide


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(
    spans=st.lists(st.tuples(seconds, st.sampled_from([0.01, 0.125, 0.7, 1, 3])), min_size=2, max_size=4),
    times=st.lists(seconds | st.just(math.nan), min_size=1, max_size=5),
    options=st.tuples(st.booleans(), st.booleans(), st.sampled_from([torch.float32, torch.float64])),
)
def test_the_kernel_equals_the_equations(spans, times, options):
    pytest.importorskip("triton")
    (window, weighted, dtype), device = options, "cuda" if torch.cuda.is_available() else "cpu"
    mask = torch.rand(2, len(spans), 2, generator=torch.Generator().manual_seed(len(times))) < 0.6
    spans = torch.tensor([(start, start + length, 2.0)[: 2 + weighted] for start, length in spans])
    spans = torch.stack([spans, spans.flip(0)]).masked_fill(~mask.any(-1, keepdim=True), math.nan)
    events = EventCondition(torch.randn(*mask.shape, 3).masked_fill(~mask[..., None], math.nan), mask, spans)
    inputs = ReRoPE(5.0, window), events.to(device), torch.tensor(times, dtype=dtype, device=device).expand(2, -1)
    actual, expected = (
        bound._replace(bias=bound.bias.exp()) for bound in (fast_binding._bind_in_kernel(*inputs), ReRoPE.bind(*inputs))
    )
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.usefixtures("first_use_checks")
def test_a_wrong_kernel_gives_way_and_tokens_keep_their_gradient(monkeypatch, caplog):
    events, times = random_events()
    events = events.to(device := "cuda" if torch.cuda.is_available() else "cpu")
    inputs = ReRoPE(), events._replace(tokens=events.tokens.requires_grad_()), times.to(device)
    (grad,) = torch.autograd.grad(fast_binding.bind_for_layer(*inputs).tokens.sum(), events.tokens)
    assert torch.equal(grad[..., 0].bool(), events.token_mask) and not caplog.messages

    monkeypatch.setattr(fast_binding, "PLATEAU", 0.3)
    inputs = *inputs[:2], inputs[2].double()  # another variant, so it is checked anew
    torch.testing.assert_close(fast_binding.bind_for_layer(*inputs), ReRoPE.bind(*inputs))
    assert len(caplog.messages) == 1 and "the binding" in caplog.text


@pytest.mark.usefixtures("first_use_checks")
def test_a_subclass_or_a_hook_runs_its_own_code_where_the_kernel_could_run(binds):
    hooked = ReRoPE()
    hooked.register_forward_hook(lambda module, inputs, result: (result[0] * 0, result[1]))
    for binding in (hooked, HardMask()):
        assert not fast_binding.bind_for_layer(binding, *random_events()).offset.any()
