"""Score saved MEV-Eval answers again, with no judge."""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mev_wan.cli.messages import SHOWN, show_list
from mev_wan.errors import InputError
from mev_wan.evaluation.protocol.scoring import METRICS
from mev_wan.evaluation.results.read import check_judged_videos, read_results
from mev_wan.evaluation.results.schema import RAW
from mev_wan.evaluation.results.write import SUMMARY, write_summary


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("results", type=Path, metavar="RESULTS", help="a *.mev_eval.json file, or a folder of them")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="for the official CSV and summary")


def run(arguments: Namespace) -> int:
    results = read_results(arguments.results)
    check_judged_videos(results)
    raw = (arguments.out / RAW).resolve()
    if raw.is_dir() and not {raw, *raw.parents} & {arguments.results.resolve()}:
        raise InputError(f"--out {arguments.out}: its tables are those of the results in {raw}; choose another folder")
    return show_summary(write_summary(results, arguments.out), arguments.out)


def show_summary(summary: Mapping[str, Any], out: Path) -> int:
    """Returns the exit status."""
    groups = {f"seed {seed}": means for seed, means in summary["by_seed"].items()}
    print(f"{'':<12}{'videos':>8}", *(f"{name.upper():>7}" for name in METRICS))
    for title, means in ((groups if 1 < len(groups) <= SHOWN else {}) | {"overall": summary["overall"]}).items():
        cells = ("-" if means[name] is None else f"{means[name]:.4f}" for name in METRICS)
        print(f"{title:<12}{means['num_videos']:>8,}", *(f"{cell:>7}" for cell in cells))
    print(f"Wrote {out / SUMMARY}")
    if len(summary["judges"]) > 1:
        show_list("Judges whose answers are mixed", [" ".join(judge.values()) for judge in summary["judges"]])
    show_list("Cautions", summary["cautions"])
    missing = [f"{video['video_path']}: {video['error']}" for video in summary["missing"]["videos"]]
    show_list("Videos missing from the scores, as the judge gave no answer", missing, out / SUMMARY)
    return 1 if missing else 0
