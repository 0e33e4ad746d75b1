"""The op's place in torch: registration, compilation, checkpointing and what it keeps."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from mev_kernels.check import attend, ragged_problem


def trainable(device, dtype=torch.float32, **shape):
    problem = ragged_problem(device, dtype, **{"batch": 1, "tokens_per_frame": 5, "max_length": 4} | shape)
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
        problem = problem._replace(offset=problem.offset.nan_to_num())  # opcheck takes NaN for a mutation
    ops = torch.ops.mev_kernels
    torch.library.opcheck(ops.event_attention.default, (backend, *problem))
    problem = problem._make([*(x.detach() for x in problem[:3]), *problem[3:]])
    out, lse = ops.event_attention(backend, *problem)
    torch.library.opcheck(ops.event_attention_backward.default, (backend, out.cos(), out, lse, *problem))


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
