"""Results as Markdown."""

from collections.abc import Iterable, Sequence

from benchmarks.registry import CASES, size_label, trial_label
from benchmarks.results import Measurement, Results, Timing
from benchmarks.targets import TARGETS, Verdict, judge

COLUMNS = ("size", "contender", "median", "range", "rounds", "relative time", "peak memory", "error")


def markdown(results: Results) -> str:
    machine = results.machine
    sections = [
        f"# Benchmarks on {machine.hardware}",
        f"The {results.suite} suite in {results.dtype}, {results.started:%Y-%m-%d}. {machine.software}.",
        "Times are medians of interleaved rounds after warm-up, on random weights. Relative time is against the first "
        "row of the same size. Peak memory is a contender's own weights, inputs and state, plus the most that one call "
        "allocates. The error is ‖result − reference‖ / ‖reference‖, the worst over outputs and gradients.",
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
    cases = {each.trial.case for each in results.measurements} | {trial.case for trial in results.cut}
    verdicts = [_verdict_row(judge(target, results)) for target in TARGETS if target.size.case in cases]
    scope = "Unless a row says otherwise, it is for a GPU, at 480×832×81 in bfloat16 with 5 events."
    sections += ["## Targets", scope, _table(("what", "target", "measured", "verdict"), verdicts)]
    return "\n\n".join(sections) + "\n"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "µs")
    return f"{seconds * scale:#.3g}".rstrip(".") + f" {unit}"


def _case_sections(measurements: Sequence[Measurement]) -> list[str]:
    rows = []
    absent: dict[str, list[str]] = {}
    for measurement in measurements:
        size = size_label(measurement.trial)
        timed = [timing for timing in measurement.timings if timing.seconds]
        rows += [["" if index else size, *_timing_row(timing, timed[0])] for index, timing in enumerate(timed)]
        reasons = [("Every contender", measurement.reason), *((t.label, t.reason) for t in measurement.timings)]
        for who, reason in reasons:
            if reason:
                absent.setdefault(f"{who}: {reason}", []).append(size)

    sections = list(dict.fromkeys(measurement.note for measurement in measurements if measurement.note))
    if rows:
        sections.append(_table(COLUMNS, rows))
    if absent:
        lines = (why if len(at) == len(measurements) else f"{why} ({'; '.join(at)})" for why, at in absent.items())
        sections += ["Not measured:", _bullets(lines)]
    return sections


def _timing_row(timing: Timing, first: Timing) -> list[str]:
    peak = timing.peak_bytes
    return [
        timing.label,
        duration(timing.median),
        f"{duration(min(timing.seconds))} – {duration(max(timing.seconds))}",
        str(len(timing.seconds)),
        f"{timing.median / first.median:.2f}×",
        "" if peak is None else f"{peak / 1e9:.2f} GB" if peak >= 999.5e6 else f"{peak / 1e6:.3g} MB",
        "" if timing.error is None else f"{timing.error:.1e}{' **wrong**' * timing.wrong}",
    ]


def _verdict_row(verdict: Verdict) -> list[str]:
    target = verdict.target
    measured = ""
    if verdict.figure is not None:
        digits = 4 if abs(verdict.figure - target.bound) < 0.005 else 2  # a near miss must not read as the bound
        measured = f"{verdict.figure:.{digits}f}{target.unit}"
    return [target.what, f"{target.comparison} {target.bound:g}{target.unit}", measured, verdict.status]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)
