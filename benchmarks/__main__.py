"""Time mev-wan against its baselines, and write the results as JSON, Markdown and plots."""

import argparse
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from benchmarks.cases import CASES, trial_label
from benchmarks.results import BenchResults
from benchmarks.suites import select
from mev_wan.cli.process import set_up_process
from mev_wan.errors import InputError
from mev_wan.files.atomic import write_text
from mev_wan.files.stored import read_stored


def main(argv: Sequence[str] | None = None) -> int:
    began = time.monotonic()
    arguments = _parse(argv)
    try:
        if arguments.report:
            _publish(read_stored(arguments.report, BenchResults), arguments.report.parent)
        elif arguments.list:
            for trial in select(_suite(arguments), arguments.only, arguments.layers):
                print(f"{trial_label(trial):<72} about {trial.estimate:.0f} s")
        elif not _run(arguments, began).finished:
            return 130
    except (InputError, OSError) as error:
        print(f"benchmarks: {error}", file=sys.stderr)
        return 1
    return 0


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    suites = parser.add_mutually_exclusive_group()
    for suite, text in (
        ("gpu", "full size in bfloat16; the default with a GPU"),
        ("quick", "on the CPU in float32; the default without a GPU"),
        ("smoke", "every case on tiny models, only to show that it runs"),
    ):
        suites.add_argument(f"--{suite}", dest="suite", action="store_const", const=suite, help=text)
    parser.add_argument("--only", nargs="+", choices=CASES, metavar="NAME", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--layers", type=int, metavar="N", help="give models at most N layers")
    parser.add_argument("--minutes", type=float, default=12, help="the time budget, or 0 for none (default: 12)")
    parser.add_argument(
        "--out", type=Path, default=Path("runs/benchmarks"), metavar="DIR", help="holds a new folder for each run"
    )
    parser.add_argument("--list", action="store_true", help="list the trials in order, and run none")
    parser.add_argument("--report", type=Path, metavar="FILE", help="redo the tables and plots beside a results file")
    arguments = parser.parse_args(argv)
    if not arguments.minutes >= 0:
        parser.error("--minutes must be 0 or more")
    if arguments.layers is not None and arguments.layers < 1:
        parser.error("--layers must be 1 or more")
    return arguments


def _suite(arguments: argparse.Namespace) -> str:
    import torch

    return arguments.suite or ("gpu" if torch.cuda.is_available() else "quick")


def _run(arguments: argparse.Namespace, began: float) -> BenchResults:
    import torch

    from benchmarks.runner import TINY, claim_folder, run_trials
    from mev_wan.diagnostics.bench.rig import Rig, Widths, describe_machine

    suite, has_gpu = _suite(arguments), torch.cuda.is_available()
    if suite == "gpu" and not has_gpu:
        raise InputError("torch finds no GPU; --quick runs on the CPU")
    rig = Rig(torch.device("cuda" if has_gpu and suite != "quick" else "cpu"), TINY if suite == "smoke" else Widths())
    dtype, machine = str(rig.dtype).removeprefix("torch."), describe_machine(rig)
    with suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "describe", "--always", "--dirty"]
        described = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True, check=True)
        machine.versions["commit"] = described.stdout.strip()
    started = datetime.now(UTC)
    results = BenchResults(started=started, suite=suite, dtype=dtype, machine=machine, minutes=arguments.minutes)
    path = claim_folder(arguments.out, results) / "results.json"
    try:
        run_trials(select(suite, arguments.only, arguments.layers), rig, results, path, began)
    except KeyboardInterrupt:
        print("Stopped. What was measured so far is kept.", file=sys.stderr)
    _publish(results, path.parent)
    return results


def _publish(results: BenchResults, folder: Path) -> None:
    from benchmarks.report import markdown, write_plots

    text = markdown(results)
    write_text(folder / "report.md", text)
    print(text)
    write_plots(results, folder)
    print(f"Saved in {folder}", file=sys.stderr)


if __name__ == "__main__":
    set_up_process()
    sys.exit(main())
