import math
import subprocess
import sys

import pytest
import torch
from torch.nn.functional import pad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from mev_wan.nn import EventCondition, LowRankEventAttention, ReRoPE, TemporalCrossAttention
from tests.fixtures import TEXT_DIM, random_events, relative_error

P = 7
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def layer():
    return TemporalCrossAttention(32, 2, TEXT_DIM, gate_init=0.7).double()


@pytest.fixture
def inputs():
    return torch.randn(2, 6 * P, 32, dtype=torch.float64), *random_events(dtype=torch.float64)


def test_it_equals_dense_attention_with_rotated_queries(layer, inputs):
    x, events, times = inputs
    offset, bias = (t.repeat_interleave(P, 1) for t in ReRoPE()(events.spans, times, events.token_mask.any(-1)))
    q = torch.view_as_complex(layer.query_norm(layer.query(layer.norm(x))).view(2, -1, 1, 2, 8, 2))
    q = q * torch.exp(1j * offset[..., None, None] * 10000 ** -(torch.arange(8).double() / 8))
    k = layer.key_norm(layer.key(events.tokens.flatten(1, 2))).view(2, 3, 5, 2, 16)
    scores = torch.einsum("bnehd,beshd->bhnes", torch.view_as_real(q).flatten(-2), k) / 4 + bias[:, None, ..., None]
    weights = scores.masked_fill(~events.token_mask[:, None, None], -math.inf).flatten(-2).softmax(-1)
    attended = torch.einsum("bhnk,bkhd->bnhd", weights, layer.value(events.tokens).view(2, 15, 2, 16))
    torch.testing.assert_close(layer(x, events, times), layer.gate.tanh() * layer.out(attended.flatten(2)))


@pytest.mark.parametrize(("first", "last"), [(0, 10), (10, 31), (31, 42), (15, 17), (9, 9)])
def test_a_slice_that_starts_in_mid_frame_equals_that_slice_of_the_whole(layer, inputs, first, last):
    x, events, times = inputs
    events = events._replace(spans=events.spans * torch.tensor([1, 0.8]))  # gaps, so that the fade is sliced too
    part = layer(x[:, first:last], events, times, tokens_per_frame=P, token_offset=first)
    torch.testing.assert_close(part, layer(x, events, times)[:, first:last])


def test_the_order_of_events_changes_nothing(layer, inputs):
    x, events, times = inputs
    shuffled = EventCondition(*(part[:, [2, 0, 1]] for part in events))
    torch.testing.assert_close(layer(x, shuffled, times), layer(x, events, times))


def test_padding_changes_nothing_wherever_it_is_and_whatever_it_holds(layer, inputs):
    x, events, times = inputs
    padded = EventCondition(
        pad(events.tokens, (0, 0, 2, 1, 1, 2), value=math.nan),
        pad(events.token_mask, (2, 1, 1, 2)),
        pad(events.spans, (0, 0, 1, 2), value=math.nan),
    )
    out = layer(x, padded, times)
    torch.testing.assert_close(out, layer(x, events, times))
    out.sum().backward()
    assert all(weight.grad.isfinite().all() for weight in layer.parameters())


def test_other_samples_change_nothing(layer, inputs):
    x, events, times = inputs
    events = events._replace(spans=events.spans * torch.tensor([1.0, 0.3])[:, None, None])
    alone = layer(x[:1], EventCondition(*(part[:1] for part in events)), times[:1])
    torch.testing.assert_close(layer(x, events, times)[:1], alone)


def test_the_residual_fades_in_a_gap_and_then_is_zero(layer):
    events = EventCondition.from_captions([[torch.randn(1, TEXT_DIM).double()]], [[(0, 1)]])
    times = torch.linspace(0, 2, 201)[None]
    size = layer(torch.randn(1, 1, 32).double().expand(1, 201, 32), events, times).norm(dim=-1)[0]
    torch.testing.assert_close(size[:100], size[:1].expand(100))
    assert size.diff().abs().max() < 0.2 * size[0]
    assert not size[151:].any()


def test_a_sample_whose_events_are_dropped_gets_zero(layer, inputs):
    x, events, times = inputs
    out = layer(x, events.keep(torch.tensor([False, True])), times)
    assert not out[0].any()
    torch.testing.assert_close(out[1], layer(x, events, times)[1])


def test_checkpointing_gives_the_same_gradients(layer, inputs):
    plain = torch.autograd.grad(layer(*inputs).square().sum(), layer.parameters())
    again = torch.autograd.grad(checkpoint(layer, *inputs, use_reentrant=False).square().sum(), layer.parameters())
    torch.testing.assert_close(again, plain)


def test_the_fused_kernel_gives_the_layers_result(layer, inputs):
    pytest.importorskip("triton")
    x, events, times = inputs
    expected = layer(x, events, times)
    layer.to(DEVICE, torch.float32).backend = "triton"
    out = layer(x.to(DEVICE, torch.float32), events.to(DEVICE, torch.float32), times.to(DEVICE))
    assert relative_error(out.cpu(), expected) < 1e-5


def test_bad_shapes_are_named(layer, inputs):
    x, events, times = inputs
    with pytest.raises(ValueError, match="do not divide into 6 frames"):
        layer(x[:, 1:], events, times)
    with pytest.raises(ValueError, match=r"token_mask \[B,E,S\]"):
        layer(x, events._replace(token_mask=events.token_mask[..., 0]), times)
    with pytest.raises(ValueError, match=r"\[B,F\]"):
        layer(x, events, times[0])


def test_the_layer_compiles_whole_with_its_binding():
    layer, (events, times) = TemporalCrossAttention(16, 2, TEXT_DIM, gate_init=1.0), random_events()
    x = torch.randn(2, 12, 16)
    with torch.no_grad():
        compiled = torch.compile(layer, backend="eager", fullgraph=True)
        torch.testing.assert_close(compiled(x, events, times), layer(x, events, times))


def test_a_reversed_span_and_tokens_of_another_width_are_named():
    with pytest.raises(ValueError, match="event 0 of sample 0 must end after it starts"):
        EventCondition.from_captions([[torch.ones(2, 8)]], [[(2, 1)]])
    events = EventCondition.from_captions([[torch.ones(2, 8)]], [[(0, 1)]])
    with pytest.raises(ValueError, match="8 wide, but context_dim is 16"):
        TemporalCrossAttention(16, 2)(torch.ones(1, 2, 16), events, torch.tensor([[0.2, 0.7]]))


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append(op)
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize("count", [1, 3])
def test_on_the_triton_path_the_layers_issue_few_ops_and_never_wait(monkeypatch, mode, count):
    launch = pytest.importorskip("mev_kernels.triton_base").Launch
    monkeypatch.setenv("MEV_KERNELS_BACKEND", "triton")
    (events, times), like = random_events(), {"device": DEVICE, "dtype": torch.bfloat16}
    events, times = EventCondition(*(part[:, :count] for part in events)).to(**like), times.to(DEVICE)
    whole, low_rank = TemporalCrossAttention(64, 1, TEXT_DIM).to(**like), LowRankEventAttention(64, **like)
    x, bound = torch.randn(2, 12, 64, **like), whole.rerope.bind(events, times)
    q, keys = x[:, :, None], whole.project(bound.tokens)
    for call in (lambda: whole(x, events, times), lambda: low_rank(q, q, keys, bound)):
        with mode(), monkeypatch.context() as patch:
            if DEVICE == "cuda":
                call()  # a kernel's first use is checked, which waits
            patch.setattr(launch, "run", lambda _: None)
            for name in ("item", "tolist", "numpy", "cpu", "equal", "nonzero", "__bool__", "__int__", "__float__"):
                patch.setattr(torch.Tensor, name, None)  # inside our ops too, where the mode sees nothing
            with Ops() as ops:
                call()
        waiting = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        assert len(ops.seen) <= 30 and not [op for op in ops.seen if waiting & set(op.tags)]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
def test_a_cuda_graph_of_the_layer_follows_its_inputs():
    layer, (events, times) = TemporalCrossAttention(128, 2, TEXT_DIM, gate_init=1.0).cuda().bfloat16(), random_events()
    inputs = torch.randn(2, 6 * P, 128).cuda().bfloat16(), events.to("cuda", torch.bfloat16), times.cuda()
    with torch.no_grad():
        before = layer(*inputs)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = layer(*inputs)
        inputs[1].spans.mul_(0.7)
        graph.replay()
        torch.testing.assert_close(out, layer(*inputs))
    assert not torch.allclose(out, before)


def test_a_new_process_with_no_host_library_runs_an_exported_layer_on_another_timeline(layer, inputs, tmp_path):
    x, events, times = inputs
    times = times.contiguous()
    torch.export.save(torch.export.export(layer, (x, events, times)), tmp_path / "layer.pt2")
    events = events._replace(spans=events.spans * 0.7, token_mask=events.token_mask.flip(0))
    torch.save([x, *events, times, layer(x, events, times).detach()], tmp_path / "case.pt")
    script = """
import sys, torch
from mev_wan.nn import EventCondition
assert not {"diffusers", "lightning", "transformers", "triton"} & set(sys.modules)
x, *events, times, expected = torch.load("case.pt")
torch.testing.assert_close(torch.export.load("layer.pt2").module()(x, EventCondition(*events), times), expected)
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0 and "weights_only" not in run.stderr, run.stderr
