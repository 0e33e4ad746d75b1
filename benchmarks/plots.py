"""One chart for each case: a group of bars for each size, and a bar for each contender at its best setting."""

import textwrap
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.contest import OURS
from benchmarks.registry import CASES, size_label
from benchmarks.report import duration
from benchmarks.results import Results, Timing
from mev_wan.files.atomic import atomic_path

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#999999")  # safe for colour blindness
BAR_INCHES = 0.22


def write_plots(results: Results, folder: Path) -> None:
    charts: dict[tuple[str, bool], dict[str, list[Timing]]] = {}
    for measurement in sorted(results.measurements, key=lambda each: (each.trial.frames, each.trial.events)):
        trial, names = measurement.trial, dict.fromkeys(timing.name for timing in measurement.timings)
        if best := [timing for name in names if (timing := measurement.fastest(name))]:
            charts.setdefault((trial.case, trial.backward), {})[size_label(trial.but(backward=False))] = best
    for (case, backward), groups in charts.items():
        figure = _chart(f"{CASES[case].title}{', forward + backward' * backward}", groups, results)
        with atomic_path(folder / f"{case}{'-backward' * backward}.png") as draft:
            figure.savefig(draft, dpi=130)


def _chart(title: str, groups: dict[str, list[Timing]], results: Results) -> Figure:
    names = list(dict.fromkeys(timing.name for timings in groups.values() for timing in timings))
    names.sort(key=lambda name: name != OURS)  # one colour for ours in every chart
    rows = sum(len(timings) + 1 for timings in groups.values())
    figure = Figure((9, 1.9 + BAR_INCHES * rows), layout="constrained")
    axes = figure.subplots()
    row, centres, bars = 0, [], {}
    for timings in groups.values():
        unit = timings[0].median  # sizes differ a hundredfold, so each group has a scale of its own
        centres.append(row + (len(timings) - 1) / 2)
        for timing in timings:
            low, median, high = (x / unit for x in (min(timing.seconds), timing.median, max(timing.seconds)))
            colour = COLOURS[names.index(timing.name) % len(COLOURS)]
            bars[timing.name] = axes.barh(row, median, 0.85, color=colour, xerr=[[median - low], [high - median]])
            axes.text(high, row, f"  {duration(timing.median)}", va="center", fontsize=8)
            row += 1
        row += 1

    axes.set_yticks(centres, [size.replace(", ", "\n", 1) for size in groups], fontsize=9)
    axes.set_ylim(row - 1.2, -0.8)
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("time relative to each group's first bar (median and range; shorter is better)", fontsize=9)
    axes.legend(bars.values(), bars, loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False, fontsize=9)
    figure.suptitle(f"{title}\n{results.machine.hardware}, {results.dtype}, {results.suite} suite", fontsize=11)
    figure.supxlabel(textwrap.fill(results.machine.software, 150), fontsize=7, color="#555555")
    return figure
