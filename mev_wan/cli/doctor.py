"""Check this device's kernels against the float64 reference, or a model's results against stock diffusers'."""

from argparse import ArgumentParser, Namespace
from importlib.metadata import version

from mev_wan.cli.options import add_device_option
from mev_wan.cli.tables import print_table
from mev_wan.errors import InputError
from mev_wan.models.folder import ModelFolder
from mev_wan.progress import track
from mev_wan.runtime import device_name, pick_device, working_dtype


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--model", metavar="nano|REPO|DIR", help="check this Wan pipeline, and not the kernels")
    parser.add_argument(
        "--dtype", choices=("float32", "bfloat16"), help="of the model (default: bfloat16 on a GPU, else float32)"
    )
    add_device_option(parser)


def run(arguments: Namespace) -> int:
    if arguments.model is not None:
        return _check_model(ModelFolder.find(arguments.model), arguments)
    if arguments.dtype is not None:
        raise InputError("--dtype goes with --model; the kernels are checked in every dtype")
    return _check_kernels(arguments)


def _check_model(model: ModelFolder, arguments: Namespace) -> int:
    device = pick_device(arguments.device)
    model.fetch()

    import torch

    from mev_wan.diagnostics.parity import compare_with_stock

    dtype = getattr(torch, arguments.dtype) if arguments.dtype else working_dtype(device)
    versions = f"torch {torch.__version__}, diffusers {version('diffusers')}, transformers {version('transformers')}"
    print(f"{model.name} in {str(dtype).removeprefix('torch.')} on {device_name(device)}, {versions}", flush=True)
    try:
        checks = list(track(compare_with_stock(model, device, dtype), "Comparing", unit=" checks", leave=False))
    except torch.OutOfMemoryError:
        raise InputError(f"one part of {model.name} does not fit on {device}; try --device cpu") from None
    rows = [(c.name, "ok" if c.ok else "wrong", *map(_figure, (c.difference, c.noise, c.allowed))) for c in checks]
    print_table(("Ours against diffusers", "Result", "Difference", "Rounding noise", "Allowed"), rows)
    if all(check.ok for check in checks):
        return 0
    print("Please report this table. `mev-wan doctor` checks the kernels, and --dtype float32 rules out rounding.")
    return 1


def _check_kernels(arguments: Namespace) -> int:
    import torch

    from mev_kernels.check import working_sdpa_backends
    from mev_wan.diagnostics.kernels import check_kernels

    device = pick_device(arguments.device)
    print(f"{device_name(device)}, torch {torch.__version__}", flush=True)
    checks, rows = check_kernels(device), []
    for op, check in checks:
        backend = "triton (interpreted)" if device.type == "cpu" and check.backend == "triton" else check.backend
        rows.append((op, backend, str(check.dtype).removeprefix("torch."), check.status, _figure(check.error)))
    print_table(("Op", "Back end", "dtype", "Result", "Worst error"), rows)
    for reason in dict.fromkeys(f"{check.backend}: {check.reason}" for _, check in checks if check.reason):
        print(reason)

    working = working_sdpa_backends(device)
    print(f"Self-attention (torch SDPA, bfloat16) works with: {', '.join(working) or 'nothing'}")
    if set(working) <= {"math"}:
        print("The math path stores every score, 26 GB a layer at 480×832×81: install a torch with fused attention.")
    return int(not working or any(check.status == "wrong" for _, check in checks))


def _figure(error: float | None) -> str:
    return "" if error is None else f"{error:.1e}"
