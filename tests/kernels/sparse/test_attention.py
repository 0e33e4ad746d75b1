import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.nn.functional import linear

from mev_kernels import BackendUnavailableError, block_sparse_attention, sla_attention, vsa_attention
from mev_kernels.backends import FUSED_DTYPES
from mev_kernels.check import TOLERANCE, compare
from mev_kernels.sparse import portable
from mev_kernels.sparse.reference import block_count
from tests.kernels.sparse import naive

TILES, RUNS = ((5, 6, 3), (4, 4, 4), (4, 4, 4)), ((200, 1, 1), (128, 1, 1), (64, 1, 1))


def random_kept(batch, heads, grid, queries, keys, top):
    """Distinct numbers, of which some are padding on either side."""
    return torch.rand(batch, heads, block_count(grid, queries), block_count(grid, keys) + 2).argsort()[..., :top] - 1


def worst_error(inputs, kept, shapes, backend):
    grid, queries, keys = shapes
    ours = partial(block_sparse_attention, kept=kept, query_block=queries, key_block=keys, grid=grid, backend=backend)
    expected = partial(naive.attention, kept=kept, grid=grid, queries=queries, keys=keys)
    return max(compare(ours, expected, **dict(zip("qkv", inputs, strict=True))).values())


def difference(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("dtype", FUSED_DTYPES)
@pytest.mark.parametrize("shapes", [TILES, RUNS])
def test_published_blocks_match_a_dense_mask_forwards_and_backwards(shapes, dtype, backend, device):
    inputs = torch.randn(3, 2, math.prod(shapes[0]), 2, 16, device=device).to(dtype)
    assert worst_error(inputs, random_kept(2, 2, *shapes, top=2), shapes, backend) < TOLERANCE[dtype]


def sides(*limits):
    return st.tuples(*(st.integers(1, limit) for limit in limits))


LAYOUTS = {
    "fused": lambda x: x.movedim(0, 2).contiguous().unbind(2),
    "heads first": lambda x: x.transpose(2, 3).contiguous().transpose(2, 3),
    "sliced": lambda x: torch.nn.functional.pad(x, (0, 0, 1, 1, 1, 2), value=torch.nan)[:, :, 1:-2, 1:-1],
    "unaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "broadcast": lambda x: x[:, :1].expand(x.shape),
}


@pytest.mark.parametrize("name", ["sdpa", "triton", "reference"])
@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(
    grid=sides(4, 5, 5), queries=sides(6, 5, 5), keys=st.sampled_from([(2, 2, 4), (16, 1, 1)]) | sides(3, 4, 5),
    sizes=sides(2, 2, 3), head_dim=st.sampled_from([3, 16, 24]), layout=st.sampled_from(list(LAYOUTS)),
    index=st.sampled_from([torch.int32, torch.int64]),
)  # fmt: skip
def test_any_shape_and_strides_match_a_dense_mask(name, device, grid, queries, keys, sizes, head_dim, layout, index):
    if name == "triton":
        pytest.importorskip("triton")
        queries = [max(side, 2) for side in queries]  # few programs, for the interpreter
    torch.manual_seed(0)
    batch, heads, top = sizes
    inputs = LAYOUTS[layout](torch.randn(3, batch, math.prod(grid), heads, head_dim, device=device))
    kept = random_kept(batch, heads, grid, queries, keys, top).to(index)
    assert worst_error(inputs, kept, (grid, queries, keys), name) < TOLERANCE[torch.float32]


def test_keeping_every_run_is_dense_attention_and_a_repeated_block_counts_twice(backend, device):
    q, k, v = torch.randn(3, 1, 40, 1, 16, device=device)
    kept = torch.tensor([2, 0, 1, 2**40, 0]).expand(1, 1, 2, -1)
    keys, values = (torch.cat([x, x[:, :16]], 1).transpose(1, 2) for x in (k, v))
    dense = torch.nn.functional.scaled_dot_product_attention(q.transpose(1, 2), keys, values).transpose(1, 2)
    for name in (backend, "reference"):
        assert difference(block_sparse_attention(q, k, v, kept, 32, 16, backend=name), dense) < 1e-5


def test_chunks_of_the_portable_path_may_cross_heads_and_samples(monkeypatch):
    monkeypatch.setattr(portable, "_CPU_GATHER", 3 * 2 * 64 * 8)
    inputs = torch.randn(3, 2, 90, 2, 8, dtype=torch.float64)
    assert worst_error(inputs, random_kept(2, 2, *TILES, top=2), TILES, "sdpa") < 1e-12


def clustered(count, grid, block, dtype, device):
    """Inputs whose blocks have distinct means, so that rounding does not change which are kept."""
    x = torch.randn(count, 2, math.prod(grid), 2, 16)
    for tokens in naive.blocks(grid, block):
        x[:, :, tokens] += torch.randn(count, 2, 1, 2, 16)
    return x.to(device, dtype)


@pytest.mark.parametrize(("dtype", "sparsity", "top"), [(torch.float16, 0.7, 2), (torch.bfloat16, 1.0, 1)])
def test_vsa_rounds_its_count_up_and_pools_real_tokens(dtype, sparsity, top, backend, device):
    inputs = dict(zip(("q", "k", "v", "gate"), clustered(4, *TILES[:2], dtype, device), strict=True))
    ours = partial(vsa_attention, grid=TILES[0], sparsity=sparsity, backend=backend)
    expected = partial(naive.vsa, grid=TILES[0], top=top)
    assert difference(ours(**inputs), expected(*(x.double() for x in inputs.values()))) < TOLERANCE[dtype]
    assert max(compare(ours, expected, **inputs).values()) < TOLERANCE[dtype]


@pytest.mark.parametrize(("dtype", "keep", "top"), [(torch.float16, 0.7, 2), (torch.bfloat16, 0.1, 1)])
def test_sla_rounds_its_count_down_but_keeps_one(dtype, keep, top, backend, device):
    inputs = dict(zip("qkv", clustered(3, RUNS[0], RUNS[2], dtype, device), strict=True))
    inputs |= {"weight": torch.randn(16, 16).to(device, dtype), "bias": torch.randn(16).to(device, dtype) / 4}

    def ours(q, k, v, weight, bias):
        return sla_attention(q, k, v, partial(linear, weight=weight, bias=bias), keep, backend)

    expected = partial(naive.sla, top=top)
    assert difference(ours(**inputs), expected(*(x.double() for x in inputs.values()))) < TOLERANCE[dtype]
    assert max(compare(ours, expected, **inputs).values()) < TOLERANCE[dtype]


def test_slas_epsilon_counts_where_queries_and_keys_share_no_channel():
    q, k, v = torch.randn(3, 1, 70, 1, 4, dtype=torch.float64)
    q[..., 0], k[..., 1], layer = 17, 17, torch.nn.Linear(4, 4, dtype=torch.float64)
    assert difference(sla_attention(q, k, v, layer), naive.sla(q, k, v, layer.weight, layer.bias, 1)) < 1e-12


def test_slas_sums_do_not_overflow_float16(device):
    q, k, v = torch.randn(3, 1, 700, 1, 8, device=device).half()
    k[..., 0], v = 12, v + 200
    assert difference(sla_attention(q, k, v, lambda x: x).float(), torch.full(v.shape, 400.0, device=device)) < 0.01


def all_three(q, k, v, kept, layer, grid, backend="auto"):
    return (
        block_sparse_attention(q, k, v, kept, 512, 64, backend=backend)
        + vsa_attention(q, k, v, q, grid, 0.5, backend)
        + sla_attention(q, k, v, layer, 0.5, backend)
    )


def small_call(device, grid=(5, 3, 6)):
    inputs = torch.randn(3, 1, math.prod(grid), 1, 16, device=device)
    return *inputs, torch.tensor([[[[1]]]], device=device), torch.nn.Linear(16, 16, device=device), grid


def test_all_three_compile_whole(backend, device):
    training = backend == "sdpa"
    torch.compiler.reset()
    compiled = torch.compile(all_three, fullgraph=True, backend="aot_eager" if training else "eager")
    for grid in [(5, 3, 6), (6, 3, 6)][: 1 if training else 2]:  # the second has symbolic sizes
        q, *rest = small_call(device, grid)
        with torch.set_grad_enabled(training):
            results = [function(q.requires_grad_(training), *rest, backend) for function in (compiled, all_three)]
        torch.testing.assert_close(*results)
    if training:
        torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), q) for x in results))


def test_no_step_reads_a_value_so_none_waits_for_the_device():
    with FakeTensorMode():
        q, k, v, *rest = small_call("cpu")
        kept = torch.empty(1, 1, 4, 2, dtype=torch.long)
        results = portable.attend(q, k, v, kept, *TILES), *portable.attend_backward(q, q, k, v, kept, *TILES)
        assert {x.shape for x in (all_three(q, k, v, *rest), *results)} == {q.shape}


def test_autocast_casts_the_inputs_and_leaves_a_float32_backward_pass_alone(device):
    q, k, v, kept, *rest = small_call(device)
    with torch.autocast(device, torch.bfloat16):
        mixed = all_three(q, k, v.bfloat16(), kept, *rest)
    assert mixed.dtype == torch.bfloat16 and difference(mixed, all_three(q, k, v, kept, *rest)) < 0.02
    loss = block_sparse_attention(q.requires_grad_(), k, v, kept, 512, 64).square().sum()
    (expected,) = torch.autograd.grad(loss, q, retain_graph=True)
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(torch.autograd.grad(loss, q)[0], expected)


def test_a_second_derivative_is_refused():
    q, k, v, kept, *_ = small_call("cpu")
    out = block_sparse_attention(q.requires_grad_(), k, v, kept, 512, 64)
    with pytest.raises(RuntimeError, match="second derivatives"):
        torch.autograd.grad(out.sum(), q, create_graph=True)[0].sum().backward()


def test_memory_for_gradients_is_the_inputs_alone():
    q, k, v = (x.requires_grad_() for x in torch.randn(3, 1, 512, 1, 8))
    kept, saved = torch.arange(32).expand(1, 1, 32, -1), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()), lambda x: x):
        block_sparse_attention(q, k, v, kept, 16, 16)
    assert sum(saved) == 3 * q.numel() + kept.numel()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q, kept: block_sparse_attention(q, q, q, kept, 4, 4), r"`kept` must be .*\[1, 2, 3, "),
        (lambda q, kept: block_sparse_attention(q, q, q, kept.float(), 6, 4), "not torch.float32"),
        (lambda q, kept: block_sparse_attention(q, q, q, kept[..., :0], 6, 4), "K ≥ 1"),
        (lambda q, kept: block_sparse_attention(q, q, q, kept, 6, 0), "positive sides"),
        (lambda q, kept: block_sparse_attention(q, q, q, kept, 6, 6, (2, 2, 3)), "with it"),
        (lambda q, kept: block_sparse_attention(q, q[:, 1:], q, kept, 6, 6), "all alike"),
        (lambda q, kept: block_sparse_attention(q, q, q, kept, 6, 6, backend="flash"), "must be one of"),
        (lambda q, kept: vsa_attention(q, q, q, q.flatten(2), (2, 2, 3), 0.8), "all alike"),
        (lambda q, kept: vsa_attention(q, q, q, q, (2, 2, 2), 0.8), "must hold 12 tokens"),
        (lambda q, kept: vsa_attention(q, q, q, q, (2, 2, 3), 80), "from 0 to 1"),
        (lambda q, kept: sla_attention(q, q, q, abs, math.nan), "from 0 to 1"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.randn(1, 12, 2, 4), torch.zeros(1, 2, 2, 1, dtype=torch.long))


def test_triton_refuses_what_it_cannot_address():
    q, kept = torch.randn(1, 2, 1, 256), torch.zeros(1, 1, 1, 1, dtype=torch.long)
    with pytest.raises(BackendUnavailableError, match="up to 128"):
        block_sparse_attention(q, q, q, kept, 2, 2, backend="triton")
    with pytest.raises(BackendUnavailableError, match="2³¹"):
        block_sparse_attention(*[q[..., :16]] * 3, kept, 2**23, 2, backend="triton")


@pytest.fixture
def launched(first_use_checks, monkeypatch):
    from mev_kernels.triton_base import Launch

    calls, run = [], Launch.run
    monkeypatch.setattr(Launch, "run", lambda self: calls.append(self) or run(self))
    return calls


@torch.no_grad()
def test_each_method_reads_a_fused_projection_in_place_with_one_launch_for_each_pass(launched, device):
    q, k, v = torch.randn(1, 90, 3, 1, 16, device=device).half().unbind(2)
    vsa, sla = partial(vsa_attention, q, k, v, q, TILES[0], 0.5), partial(sla_attention, q, k, v, abs)
    for call, pools in (vsa, 3), (sla, 2):
        call()  # the first use
        launched.clear()
        call()
        assert [each.kernel.__name__ for each in launched] == ["pool_kernel"] * pools + ["attention_kernel"]
        sources = [getattr(x, "base", x) for x in launched[-1].arguments[:9:3]]
        assert [x.data_ptr() for x in sources] == [x.data_ptr() for x in (q, k, v)]


@pytest.mark.parametrize("broken", ["attend", "pool"])
def test_a_wrong_kernel_gives_way_with_one_line(broken, launched, monkeypatch, caplog, device):
    from mev_kernels.sparse import launch

    real = getattr(launch, broken)
    monkeypatch.setattr(launch, broken, lambda *arguments: 1.1 * real(*arguments))
    inputs = torch.randn(4, 1, 6, 1, 16, device=device)
    assert torch.equal(vsa_attention(*inputs, (1, 2, 3), 0.5), vsa_attention(*inputs, (1, 2, 3), 0.5, "sdpa"))
    assert len(caplog.records) == 1 and "portable path for block-sparse attention" in caplog.text
