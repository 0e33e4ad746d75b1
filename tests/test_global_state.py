"""Importing or calling the library leaves the process as it was."""

import ast
import gc
import logging
import os
import re
import signal
import warnings
from pathlib import Path

import torch

import mev_wan
from mev_wan.data import read_annotations, update_splits

ROOT = Path(__file__).parents[1]
CHANGE = re.compile(
    r"gc\.(set_threshold|disable|freeze)|logging\.(basicConfig|disable|captureWarnings)|os\.(putenv|chdir)"
    r"|os\.environ\.(setdefault|update|pop)|warnings\.(filterwarnings|simplefilter)|matplotlib\.use"
    r"|torch\.set_(default|num|float32)\w+|.*\.(setLevel|addFilter|addHandler|set_verbosity\w*|disable_progress_bars?)"
)
SETTING = re.compile(r"os\.environ\[.*|torch\.(backends|_dynamo|_inductor)\..*|.*rcParams\[.*")


def changes(node, in_catch_warnings=False):
    if isinstance(node, ast.With):
        in_catch_warnings |= any("catch_warnings" in ast.unparse(item) for item in node.items)
    if isinstance(node, ast.Call) and CHANGE.fullmatch(name := ast.unparse(node.func)):
        yield from [] if in_catch_warnings and name.startswith("warnings.") else [name]
    if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del) and SETTING.fullmatch(name := ast.unparse(node)):
        yield name
    for child in ast.iter_child_nodes(node):
        yield from changes(child, in_catch_warnings)


def test_no_source_sets_the_collector_a_logger_a_warning_filter_or_the_environment():
    """This covers imports and rare paths, where other libraries' own changes would hide ours."""
    files = [*(ROOT / "mev_wan").rglob("*.py"), *(ROOT / "kernels" / "mev_kernels").rglob("*.py")]
    found = {file.relative_to(ROOT).as_posix(): list(changes(ast.parse(file.read_bytes()))) for file in files}
    del found["mev_wan/cli/process.py"], found["mev_wan/cli/messages.py"]  # the command owns its process
    del found["mev_wan/training/engine/run.py"]  # it undoes its changes, which the last test checks
    assert {name: calls for name, calls in found.items() if calls} == {}


def test_such_changes_are_found():
    source = "with warnings.catch_warnings():\n warnings.simplefilter('ignore')\n os.environ['A'] = ''\nlog.setLevel(0)"
    assert list(changes(ast.parse(source))) == ["os.environ['A']", "log.setLevel"]


def state():
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    return {
        "collector": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "warnings": list(warnings.filters),
        "environment": dict(os.environ),
        "folder": Path.cwd(),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "torch": (torch.get_default_dtype(), torch.get_num_threads(), torch.is_grad_enabled()),
        "loggers": {
            logger.name: (logger.level, list(logger.filters), list(logger.handlers))
            for logger in loggers
            if isinstance(logger, logging.Logger) and (logger.level or logger.filters or logger.handlers)
        },
    }


def test_reading_preparing_training_and_generating_change_nothing(cli, toy_release, tmp_path, caplog):
    def work(out):
        takes = read_annotations(toy_release)
        update_splits(out / "splits.json", takes)
        assert cli("prepare", toy_release, "--model=nano", "--out", out / "cache", "--min-events=3")[0] == 0
        quick = "trainer.max_steps=1", "data.batch_size=1", "data.num_workers=0"
        assert cli("train", "nano", f"cache={out / 'cache'}", f"out={out / 'run'}", *quick)[0] == 0
        mev_wan.generate(takes[0].timeline, out / "a.mp4", model="nano", steps=1)

    with warnings.catch_warnings():
        work(tmp_path / "first")  # other libraries make their own changes as they load
    for package in ("pytorch", "fabric"):
        caplog.set_level(logging.INFO, f"lightning.{package}")
    gc.unfreeze()  # conftest freezes, and the count of frozen objects falls whenever one is freed
    before = state()
    work(tmp_path / "second")
    assert state() == before
