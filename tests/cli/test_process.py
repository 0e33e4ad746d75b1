"""What a command shows in its terminal, from its first import to its exit."""

import os
import re
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest

from mev_wan.cli import process
from mev_wan.data import read_video
from mev_wan.generation.options import Setup
from tests.fixtures import edit_json, relative_error

BALL = Path(__file__).parents[2] / "examples" / "ball.yaml"
SCRIPT = f"""
import atexit, ctypes, logging, sys, warnings
from mev_wan.cli import main

for words in (
    ["generate", {str(BALL)!r}, *"--model nano --steps 1 --out clips/ball.mp4".split()],
    "prepare events.csv --videos clips --model nano --out cache".split(),
    "train nano --cache cache --out run --trainer.max_steps 1".split(),
):
    sys.argv[1:] = words
    assert main() == 0
    assert words[0] != "generate" or not sys.modules.keys() & {{"scipy", "peft", "torchao"}}

import huggingface_hub
assert not huggingface_hub.utils.are_progress_bars_disabled()
print("END", file=sys.stderr)
warnings.warn("a deprecation", FutureWarning)
warnings.warn("a warning")
for name in "torchao", "diffusers.quantizers.torchao.torchao_quantizer":
    logging.getLogger(name).warning("a log")
atexit.register(print, "a handler", file=sys.stderr)
if report := getattr(ctypes.CDLL(None), "malloc_stats", None):
    ctypes.pythonapi.Py_AtExit(report)  # prints from where Triton's bindings list their leaks
sys.exit(3)
"""
CHATTER = r"torchao|pytree|nanobind|deprecat|warning|Loading (pipeline|weights|checkpoint)|lightning|available"


def test_good_commands_show_no_other_librarys_chatter_and_real_warnings_still_show(cli, tmp_path):
    """The script also shows that `generate` imports none of the packages that it hides."""
    rows = "video,start,end,caption", "ball.mp4,0,1,the red ball moves left", "ball.mp4,1,3,the blue ball moves up"
    (tmp_path / "events.csv").write_text("\n".join(rows))
    environment = {key: value for key, value in os.environ.items() if key not in ("TQDM_DISABLE", "PYTHONWARNINGS")}
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 3, result.stderr
    commands, afterwards = result.stderr.split("END\n")
    assert "Training" in commands and not re.findall(f".*(?:{CHATTER}).*", commands, re.IGNORECASE)
    assert [line.rpartition(": ")[2] for line in afterwards.splitlines()] == [
        "a warning",
        "a log",
        "a log",
        "a handler",
    ]
    assert "run/adapter" in result.stdout
    assert cli("generate", BALL, "--model=nano", "--steps=1", "--out", tmp_path / "b.mp4")[0] == 0
    assert relative_error(read_video(tmp_path / "clips/ball.mp4"), read_video(tmp_path / "b.mp4")) < 0.01


@pytest.mark.parametrize(("words", "last"), [([], "vbench"), (["dataset"], "dataset.audit")])
def test_help_lists_the_commands_and_imports_none_of_them(words, last):
    script = "import atexit, sys; from mev_wan.cli import main; atexit.register(lambda: print(*sys.modules)); main()"
    result = subprocess.run([sys.executable, "-c", script, *words, "--help"], capture_output=True, text=True)
    *listing, modules = result.stdout.splitlines()
    assert import_module(f"mev_wan.cli.{last}").__doc__ in " ".join(" ".join(listing).split())
    assert not {f"mev_wan.cli.{last}", "pydantic", "torch"} & {*modules.split()}


@pytest.mark.parametrize(
    ("part", "changes", "package"),
    [
        ("scheduler/scheduler_config.json", {"use_beta_sigmas": True}, "scipy"),
        ("transformer/config.json", {"quantization_config": {"quant_method": "torchao"}}, "torchao"),
        ("vae/config.json", {}, "peft"),
    ],
)
def test_a_package_that_the_model_needs_is_not_hidden(stock_folder, tmp_path, monkeypatch, part, changes, package):
    edit_json(shutil.copytree(stock_folder, tmp_path / "model") / part, **changes)
    monkeypatch.setattr(process, "sys", SimpleNamespace(modules={}))
    setup = Setup(model=tmp_path / "model", loras=[{"path": "a"}] * (package == "peft"))
    with process.hiding_unused_packages([setup]):
        assert process.sys.modules.keys() == {"scipy", "torchao", "peft"} - {package}
    assert not process.sys.modules
