"""Compiles the fusions' real launches for GPUs that need not be present, and prints a line of JSON for each.

Run `python -m tests.kernels.block.offline_compile` without TRITON_INTERPRET.
"""

import argparse
import itertools
import json
from unittest.mock import patch

import torch

from mev_kernels.block import op
from tests.kernels.offline_compile import resources, source


def passes(dtype, width, switches, batch=1, tokens=32760):
    """(function, arguments, the positions that train, the outputs that the loss uses)."""
    dtypes = [getattr(torch, name) for name in dtype.split("+")]  # x's, and the update's if it differs
    x, update = (torch.empty(batch, tokens, width, dtype=dtypes[n], device="meta") for n in (0, -1))
    row = torch.empty(batch, 1, width, device="meta")
    head_dim = next((size for size in (128, 32, 6) if width % size == 0), None)
    table = head_dim and torch.empty(1, tokens, 1, head_dim, device="meta")
    calls = [
        (op.residual_norm, (x, update, row, row, row)),
        (op.rms_norm_rope, (x, x[0, 0], table, table)),
        (op.residual_norm, (x, update, None, row, row)),
        (op.residual_norm, (x, None, None, row, row)),
        (op.residual_norm, (x, update, row, None, None)),
        (op.residual_norm, (x, update, None, None, None)),
        (op.rms_norm_rope, (x, x[0, 0], None, None)),
    ]
    for function, arguments in calls[:2] if switches == "fullest" else calls:
        present = [n for n, x in enumerate(arguments[: 5 if function is op.residual_norm else 2]) if x is not None]
        if switches == "all":
            choices = [chosen for n in range(len(present)) for chosen in itertools.combinations(present, n + 1)]
        else:
            activations = [n for n in present if arguments[n] is x or arguments[n] is update]
            choices = [present] if switches == "fullest" else [present, activations]
        for trained in choices:
            for used in [slice(None), slice(1), slice(-1, None)] if switches == "all" else [slice(None)]:
                yield function, arguments, trained, used


def launches(target, *variant, **shape):
    """The distinct kernels that those passes launch, by what Triton would key them on."""
    recorded = []
    with (
        patch.object(op, "architecture_of", lambda device: target),
        patch.object(op.Launch, "run", lambda call: recorded.append(call)),
    ):
        for function, arguments, trained, used in passes(*variant, **shape):
            leaves = [x if x is None else x.detach().requires_grad_(n in trained) for n, x in enumerate(arguments)]
            outs = function(*leaves, 1e-6)
            outs = (outs if isinstance(outs, tuple) else (outs,))[used]
            torch.autograd.backward(outs, [torch.empty_like(out) for out in outs])
    return {source(call, target)[0].hash(): call for call in recorded}


def compile_variants(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", nargs="+", default=["gfx90a", "gfx942", "sm_80", "sm_90"])
    parser.add_argument(
        "--dtype", nargs="+", default=["bfloat16", "float16", "float32", "float32+bfloat16", "bfloat16+float32"]
    )
    parser.add_argument("--width", nargs="+", type=int, default=[1536, 3072, 5120, 2047, 128, 77])
    parser.add_argument(
        "--switches",
        nargs="+",
        choices=["fullest", "usual", "all"],
        default=["usual"],
        help="fullest: each kernel with every switch on; usual: LoRA and full training; all: any set of gradients",
    )
    args = vars(parser.parse_args(argv))
    for variant in itertools.product(*args.values()):
        target, dtype, width, switches = variant
        for call in launches(target, dtype, width, switches).values():
            off = [name for name, x in zip(call.kernel.arg_names, call.arguments, strict=False) if x is None]
            row = {**dict(zip(args, variant, strict=True)), "kernel": call.kernel.__name__, "off": off}
            yield row | resources(call, target)


if __name__ == "__main__":
    for row in compile_variants():
        print(json.dumps(row), flush=True)
