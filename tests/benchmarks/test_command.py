import json
import socket
from pathlib import Path

import pytest

from benchmarks import runner
from benchmarks.__main__ import main
from benchmarks.cases import CASES
from benchmarks.results import BenchResults
from benchmarks.suites import EVENTS, FRAMES, select
from mev_wan.files.stored import read_stored

APPROXIMATE = ("binding", "window", "long_step", "growth", "fast")  # their contenders compute different things


def results_in(folder):
    (path,) = folder.glob("*/results.json")
    return read_stored(path, BenchResults)


def test_the_smoke_suite_runs_every_case(tmp_path, capsys, monkeypatch):
    # Importing torch in new processes, and rendering every chart, would take most of the time.
    monkeypatch.setattr("benchmarks.cases.startup.TORCH", "import os")
    monkeypatch.setattr("benchmarks.cases.startup.LAYERS", "import mev_wan")
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, path, dpi: path.touch())
    assert main(["--smoke", "--out", str(tmp_path)]) == 0
    results, (folder,) = results_in(tmp_path), tmp_path.iterdir()

    assert results.finished and not results.cut
    assert {each.trial.case for each in results.measurements} == set(CASES)
    expected = ("left out", "xformers ", "SDPA's ", '`quantise="fp8"` needs')
    for measurement in results.measurements:
        assert sum(bool(timing.seconds) for timing in measurement.timings) >= 2, measurement
        for timing in measurement.timings:
            assert timing.seconds or timing.reason.startswith(expected), timing
            assert timing.error is None or timing.error < (0.03 if results.machine.gpu else 1e-5), timing
    checked = {each.trial.case for each in results.measurements if any(t.error is not None for t in each.timings)}
    assert set(CASES) - checked == {"layer", "lora_step", "generate", "startup", *APPROXIMATE}

    assert (folder / "report.md").read_text() in capsys.readouterr().out
    assert {path.stem.removesuffix("-backward") for path in folder.glob("*.png")} == set(CASES)
    text = (folder / "results.json").read_text()
    assert f'"{socket.gethostname()}' not in text and str(Path.cwd()) not in text and str(tmp_path) not in text


def test_a_stopped_run_keeps_what_it_measured(tmp_path, monkeypatch):
    def run_trial(contest, trial, *arguments, real=runner.run_trial):
        if trial.backward:
            raise KeyboardInterrupt
        return real(contest, trial, *arguments)

    monkeypatch.setattr(runner, "run_trial", run_trial)
    assert main(["--smoke", "--only", "layer", "--out", str(tmp_path)]) == 130
    results = results_in(tmp_path)
    assert len(results.measurements) == 1 and not results.finished

    (report,) = tmp_path.glob("*/report.md")
    text = report.read_text()
    report.unlink()
    assert main(["--report", str(report.with_name("results.json"))]) == 0
    assert report.read_text() == text and "stopped before its end" in text
    assert report.with_name("layer.png").read_bytes().startswith(b"\x89PNG")


def test_what_the_budget_cuts_is_recorded(tmp_path, capsys):
    assert main(["--smoke", "--only", "op", "--minutes", "1e-9", "--out", str(tmp_path)]) == 0
    results = results_in(tmp_path)
    assert results.cut == select("smoke", ["op"]) and not results.measurements
    assert "- op: 32×32×17, 5 events, with backward" in capsys.readouterr().out
    assert len({runner.claim_folder(tmp_path, results) for _ in range(2)} | set(tmp_path.iterdir())) == 3


def test_a_newer_format_is_refused(tmp_path, capsys):
    path = tmp_path / "results.json"
    path.write_text(json.dumps({"format_version": 2}))
    assert main(["--report", str(path)]) == 1
    assert "cannot read format 2" in capsys.readouterr().err


@pytest.mark.parametrize("words", ["--only nothing", "--layers 0", "--minutes -1", "--minutes nan", "--quick --smoke"])
def test_bad_arguments_are_refused(words):
    with pytest.raises(SystemExit, match="2"):
        main(words.split())


def test_list_shows_the_chosen_trials(capsys):
    assert main(["--quick", "--list", "--only", "forward", "--layers", "3"]) == 0
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith("forward: 128×128×17, 3 layers")


@pytest.mark.parametrize("suite", ["gpu", "quick"])
def test_a_suite_has_every_case(suite):
    assert {trial.case for trial in select(suite)} == set(CASES)


def test_the_gpu_suite_plans_every_case_and_every_size_of_the_op_within_twelve_minutes():
    spent = 0
    planned = [trial for trial in select("gpu") if (spent := spent + trial.estimate) < 12 * 60]
    assert {trial.case for trial in planned} == set(CASES)
    sizes = {(trial.frames, trial.events, trial.backward) for trial in planned if trial.case == "op"}
    assert len(sizes) == len(FRAMES) * len(EVENTS) * 2
