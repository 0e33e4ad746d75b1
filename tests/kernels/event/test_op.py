"""The op's place in torch: registration, compilation, checkpointing and what it keeps."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from mev_kernels import BackendUnavailableError
from mev_kernels.check import TOLERANCE, attend, ragged_problem, relative_errors


def trainable(device, dtype=torch.float32, **shape):
    problem = ragged_problem(device, dtype, **{"batch": 1, "heads": 1, "tokens_per_frame": 5, "max_length": 4} | shape)
    q, k, v = (x.nan_to_num().requires_grad_() for x in problem[:3])
    return problem._replace(q=q, k=k, v=v)


def block(problem, backend):
    return attend(problem._replace(q=problem.q * 2), backend).sin()


def gradients(out, problem):
    return torch.autograd.grad(out.sum(), problem[:3])


@pytest.mark.parametrize(("dtype", "rotation"), [(torch.float32, True), (torch.bfloat16, False)], ids=str)
def test_opcheck(device, backend, dtype, rotation):
    problem = trainable(device, dtype, rotation=rotation, trim=(2, 1))
    if rotation:
        problem = problem._replace(offset=problem.offset.nan_to_num().requires_grad_())  # NaN would count as a change
    ops = torch.ops.mev_kernels
    torch.library.opcheck(ops.event_attention.default, (backend, True, *problem))
    problem = problem._make(x.detach() if torch.is_tensor(x) else x for x in problem)
    out, lse = ops.event_attention(backend, True, *problem)
    torch.library.opcheck(ops.event_attention_backward.default, (backend, rotation, out.cos(), out, lse, *problem))


def test_one_graph_serves_every_timeline(device, backend):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(
        lambda *x: block(first._make([*x, 5, 0]), backend), backend=counter, fullgraph=True, dynamic=True
    )
    first = trainable(device)
    for seed, (events, max_length) in enumerate([(3, 6), (7, 9), (4, 4)]):
        problem = trainable(device, events=events, max_length=max_length, seed=seed)
        problem = problem._replace(offset=problem.offset.clone(), bias=problem.bias.clone())
        actual, expected = compiled(*problem[:6]), block(problem, backend)
        torch.testing.assert_close((actual, gradients(actual, problem)), (expected, gradients(expected, problem)))
    assert counter.frame_count == 1


def test_compiles_under_autocast_with_the_default_backend(device):
    problem = trainable(device)
    with torch.autocast(device, torch.bfloat16):
        compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
        torch.testing.assert_close(compiled(problem, "auto"), block(problem, "auto"))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_gradient(device, backend, reentrant):
    problem = trainable(device)
    out = checkpoint(
        lambda *x: block(problem._make([*x, *problem[3:]]), backend), *problem[:3], use_reentrant=reentrant
    )
    out.sum().backward()
    torch.testing.assert_close([x.grad for x in problem[:3]], gradients(block(problem, backend), problem))


def test_a_checkpoint_policy_sees_the_op_as_one_step(device, backend):
    problem, seen = trainable(device), []

    def keep_everything(context, op, *_, **__):
        seen.append(str(op))
        return CheckpointPolicy.MUST_SAVE

    contexts = partial(create_selective_checkpoint_contexts, keep_everything)
    out = checkpoint(block, problem, backend, use_reentrant=False, context_fn=contexts)
    assert seen == ["aten.mul.Tensor", "mev_kernels.event_attention.default", "aten.sin.default"]
    torch.testing.assert_close(gradients(out, problem), gradients(block(problem, backend), problem))


def test_saves_nothing_the_size_of_the_scores(device, backend):
    problem = trainable(device, frames=1, tokens_per_frame=100, events=1, max_length=90, heads=1, head_dim=16)

    def largest_saved(name):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            attend(problem, name)
        return max(sizes)

    assert largest_saved(backend) == problem.q.numel()
    assert largest_saved("reference") >= 100 * 90


def test_second_derivatives_are_refused(device):
    problem = trainable(device)
    (dq,) = torch.autograd.grad(attend(problem, "sdpa").sum(), problem.q, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivatives"):
        dq.sum().backward()


@pytest.mark.parametrize("name", ["offset", "bias"])
def test_offset_or_bias_alone_can_learn_eagerly_or_compiled(device, backend, name):
    problem = ragged_problem(device, torch.float32, batch=1, heads=1, tokens_per_frame=5, max_length=4)
    leaf = getattr(problem, name).requires_grad_()
    (expected,) = torch.autograd.grad(block(problem, "reference").sum(), leaf)
    for run in (block, torch.compile(block, backend="aot_eager", fullgraph=True)):
        torch.testing.assert_close(torch.autograd.grad(run(problem, backend).sum(), leaf)[0], expected)
    assert expected.any() and not expected[problem.bias.isinf()].any()


@pytest.mark.parametrize(
    ("kernel", "argument", "name"),
    [
        ("resident", "key_bias_ptr", "attention on"),
        ("streaming", "q_ptr", "attention on"),
        ("backward", "out_ptr", "gradients on"),  # read only where there are several blocks of keys
        ("unpack", "offset_ptr", "gradients on"),
    ],
)
@pytest.mark.usefixtures("first_use_checks")
def test_a_wrong_kernel_gives_way_to_the_portable_path(device, monkeypatch, caplog, kernel, argument, name):
    from mev_kernels.event.launch import built_in_tiles
    from mev_kernels.triton_base import Launch, architecture_of

    def run(launch, real=Launch.run):
        if launch.kernel.__name__ == f"{kernel}_kernel":
            pairs = zip(launch.kernel.arg_names, launch.arguments, strict=False)
            launch = launch._replace(arguments=[x * 2 if each == argument else x for each, x in pairs])
        real(launch)

    problem = ragged_problem(device, torch.float16, batch=1, heads=1, head_dim=64)
    if kernel == "resident" and kernel not in built_in_tiles(architecture_of(problem.q.device), torch.float16, 64):
        pytest.skip("this card has no tensor descriptors")
    monkeypatch.setattr(Launch, "run", run)
    for _ in range(2):
        assert max(relative_errors(problem, "auto").values()) <= TOLERANCE[torch.float16]
    (line,) = caplog.messages
    assert name in line and "off by" in line
    with pytest.raises(BackendUnavailableError, match="off by"):
        relative_errors(problem, "triton")
