"""Check this device's kernels against the float64 reference, or a model's results against stock diffusers'."""

from argparse import ArgumentParser, Namespace

from mev_wan.cli.options import add_device_option
from mev_wan.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--model", metavar="nano|REPO|DIR", help="check this Wan pipeline, and not the kernels")
    parser.add_argument(
        "--dtype", choices=("float32", "bfloat16"), help="of the model (default: bfloat16 on a GPU, else float32)"
    )
    add_device_option(parser)


def run(arguments: Namespace) -> int:
    if arguments.model is not None:
        return _check_model(arguments)
    if arguments.dtype is not None:
        raise InputError("--dtype goes with --model; the kernels are checked in every dtype")
    return _check_kernels(arguments)


def _check_model(arguments: Namespace) -> int:
    from mev_wan.models.folder import ModelFolder

    model = ModelFolder.find(arguments.model)

    import torch

    from mev_wan.runtime import device_name, pick_device, working_dtype

    device = pick_device(arguments.device)
    dtype = getattr(torch, arguments.dtype) if arguments.dtype else working_dtype(device)
    model.fetch()

    import diffusers
    import rich
    import transformers
    from rich.table import Table

    from mev_wan.diagnostics.parity import compare_with_stock
    from mev_wan.progress import track

    versions = ", ".join(f"{library.__name__} {library.__version__}" for library in (torch, diffusers, transformers))
    print(f"{model.name} in {str(dtype).removeprefix('torch.')} on {device_name(device)}, {versions}", flush=True)
    try:
        checks = list(track(compare_with_stock(model, device, dtype), "Comparing", unit=" checks", leave=False))
    except torch.OutOfMemoryError:
        raise InputError(f"one part of {model.name} does not fit on {device}; try --device cpu") from None
    table = Table("Ours against stock", "Result", "Difference", "Rounding noise", "Allowed")
    for check in checks:
        figures = ("" if x is None else f"{x:.1e}" for x in (check.difference, check.noise, check.allowed))
        table.add_row(check.name, "ok" if check.ok else "wrong", *figures)
    rich.print(table)
    if all(check.ok for check in checks):
        return 0
    print("Please report this table. `mev-wan doctor` checks the kernels, and --dtype float32 rules out rounding.")
    return 1


def _check_kernels(arguments: Namespace) -> int:
    import rich
    import torch
    from rich.table import Table

    from mev_kernels.check import working_sdpa_backends
    from mev_wan.diagnostics.kernels import check_kernels
    from mev_wan.runtime import device_name, pick_device

    device = pick_device(arguments.device)
    print(f"{device_name(device)}, torch {torch.__version__}", flush=True)
    checks = check_kernels(device)
    table = Table("Op", "Back end", "dtype", "Result", "Worst error")
    for check in checks:
        name = "triton (interpreted)" if device.type == "cpu" and check.backend == "triton" else check.backend
        table.add_row(check.op, name, check.dtype, check.status, "" if check.error is None else f"{check.error:.1e}")
    rich.print(table)
    for backend, reason in dict.fromkeys((check.backend, check.reason) for check in checks if check.reason):
        print(f"{backend}: {reason}")

    working = working_sdpa_backends(device)
    print(f"Self-attention (torch SDPA, bfloat16) works with: {', '.join(working) or 'nothing'}")
    if set(working) <= {"math"}:
        print("The math path stores every score, 26 GB a layer at 480×832×81: install a torch with fused attention.")
    return int(not working or any(check.status == "wrong" for check in checks))
