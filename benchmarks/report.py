"""A run's results as Markdown, and as one bar chart for each case."""

import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.cases import CASES, size_label, trial_label
from benchmarks.results import BenchResults
from mev_wan.diagnostics.bench.results import COLUMNS, LEGEND, OURS, Measurement, Timing, duration, speed, table_rows
from mev_wan.files.atomic import atomic_path

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#999999")  # safe for colour blindness
BAR_INCHES = 0.22


def markdown(results: BenchResults) -> str:
    machine = results.machine
    sections = [
        f"# Benchmarks on {machine.hardware}",
        f"The {results.suite} suite in {results.dtype}, {results.started:%Y-%m-%d}. {machine.software}.",
        LEGEND,
    ]
    if results.suite == "smoke":
        sections.append("**The smoke suite only shows that the cases run. Its times mean nothing.**")
    if not results.finished:
        sections.append("**This run was stopped before its end.**")
    for name, case in CASES.items():
        if measurements := [each for each in results.measurements if each.trial.case == name]:
            sections += [f"## {case.title}", *_case_sections(measurements)]
    if results.cut:
        heading = f"## Cut to fit {results.minutes:g} minutes"
        sections += [heading, _bullets(map(trial_label, results.cut)), "`--minutes 0` runs them all."]
    return "\n\n".join(sections) + "\n"


def _case_sections(measurements: Sequence[Measurement]) -> list[str]:
    rows = []
    absent: dict[str, list[str]] = {}
    for measurement in measurements:
        size = size_label(measurement.trial)
        rows += [["" if index else size, *row] for index, row in enumerate(table_rows(measurement.timings))]
        reasons = [("Every contender", measurement.reason), *((t.label, t.reason) for t in measurement.timings)]
        for who, reason in reasons:
            if reason:
                absent.setdefault(f"{who}: {reason}", []).append(size)

    sections = list(dict.fromkeys(measurement.note for measurement in measurements if measurement.note))
    if rows:
        sections.append(_table(("size", *COLUMNS), rows))
    if absent:
        lines = (why if len(at) == len(measurements) else f"{why} ({'; '.join(at)})" for why, at in absent.items())
        sections += ["Not measured:", _bullets(lines)]
    return sections


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def write_plots(results: BenchResults, folder: Path) -> None:
    charts: dict[tuple[str, bool], dict[str, list[Timing]]] = {}
    for measurement in sorted(results.measurements, key=lambda each: (each.trial.frames, each.trial.events)):
        trial, names = measurement.trial, dict.fromkeys(timing.name for timing in measurement.timings)
        if best := [timing for name in names if (timing := _fastest(measurement, name))]:
            charts.setdefault((trial.case, trial.backward), {})[size_label(trial.but(backward=False))] = best
    for (case, backward), groups in charts.items():
        figure = _chart(f"{CASES[case].title}{', forward + backward' * backward}", groups, results)
        with atomic_path(folder / f"{case}{'-backward' * backward}.png") as draft:
            figure.savefig(draft, dpi=130)


def _fastest(measurement: Measurement, name: str) -> Timing | None:
    """Among the contenders with this name that ran and were right."""
    entries = [timing for timing in measurement.timings if timing.name == name and timing.seconds and not timing.wrong]
    return min(entries, key=lambda timing: timing.median, default=None)


def _chart(title: str, groups: dict[str, list[Timing]], results: BenchResults) -> Figure:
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
            label = ", ".join(filter(None, [duration(timing.median), speed(timing, timings)]))
            axes.text(high, row, f"  {label}", va="center", fontsize=8)
            row += 1
        row += 1

    axes.set_yticks(centres, [size.replace(", ", "\n", 1) for size in groups], fontsize=9)
    axes.set_ylim(row - 1.2, -0.8)
    axes.set_xticks([])
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.set_xlabel("wall time, on a scale for each group (median and range; shorter is better)", fontsize=9)
    axes.legend(bars.values(), bars, loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False, fontsize=9)
    figure.suptitle(f"{title}\n{results.machine.hardware}, {results.dtype}, {results.suite} suite", fontsize=11)
    figure.supxlabel(textwrap.fill(results.machine.software, 150), fontsize=7, color="#555555")
    return figure
