"""Compare judged methods: scores with intervals, and a page with their videos side by side."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from mev_wan.cli.evaluation_options import add_method_options, methods_from
from mev_wan.cli.messages import show_list
from mev_wan.evaluation.methods import Method
from mev_wan.evaluation.protocol.scoring import label
from mev_wan.evaluation.report import PAGE, write_report
from mev_wan.evaluation.report.verdict import verdict
from mev_wan.evaluation.statistics.comparison import Comparison
from mev_wan.evaluation.statistics.intervals import Bootstrap


def add_arguments(parser: ArgumentParser) -> None:
    add_method_options(parser)
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="an earlier report there is replaced")
    parser.add_argument("--title", default="MEV-Eval", help="of the page")
    parser.add_argument("--seed", type=int, default=0, help="of the bootstrap (default: 0)")


def run(arguments: Namespace) -> int:
    bootstrap, methods = Bootstrap(arguments.seed), methods_from(arguments)
    return report(methods, arguments.out, arguments.title, bootstrap)


def report(methods: Sequence[Method], out: Path, title: str, bootstrap: Bootstrap | None = None) -> int:
    """Write the report, print its figures and what they leave out, and return the exit status."""
    comparison, sources = write_report(out, methods, title, bootstrap=bootstrap)
    _show(comparison)
    page = out / PAGE
    missing = [f"{m.name}: {r.video_path}: {r.failure}" for m in methods for r in m.results if r.failure]
    show_list("Videos missing from the scores, as the judge gave no answer", missing, page)
    show_list("Videos that the page cannot play", [source.fault for source in sources.values() if source.fault], page)
    if len({judge for summary in comparison.methods.values() for judge in summary.judges}) > 1:
        judges = [f"{name}: {'; '.join(summary.judges)}" for name, summary in comparison.methods.items()]
        show_list("Methods that were not all judged alike; those with different judges are not paired", judges)
    show_list("Cautions", [f"{name}: {text}" for name, own in comparison.methods.items() for text in own.cautions])
    print(verdict(comparison), f"Open {page.resolve().as_uri()}", sep="\n")
    return 1 if missing else 0


def _show(comparison: Comparison) -> None:
    blocks = [(f"{name}: {own.judged:,} videos", own.scores, "") for name, own in comparison.methods.items()]
    for one in comparison.differences:
        left_out = [f"; left out {len(keys):,} that only {name} has" for name, keys in one.left_out.items() if keys]
        title = f"{one.method} minus {one.baseline}: {one.scores['eea'].prompts:,} prompts{''.join(left_out)}"
        blocks.append((title, one.scores, "+"))
    width = max(len(label(column)) for column in comparison.columns)
    for title, scores, sign in blocks:
        print(title, *(f"  {label(name):<{width}}  {value.text(sign)}" for name, value in scores.items()), sep="\n")
