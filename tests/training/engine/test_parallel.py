"""Two real processes on the CPU against one. Adam's first moment is a sum of gradients, so it shows their scale too."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.run import main as torchrun

import tests.bindings  # noqa: F401 (it registers one)
from mev_wan.cli import main
from tests.fixtures import relative_error
from tests.training.processes import exit_status, free_port, started
from tests.training.runs import logged

COMMON = [
    "data.batch_size=2",
    "trainer.accelerator=cpu",
    "trainer.max_steps=3",
    "trainer.gradient_clip_val=null",
    "gradient_checkpointing=true",
    "save_every=2",
    "ema_decay=0.9",
    "validation.every=3",
    "validation.count=3",
]
TWO_BATCHES = "trainer.accumulate_grad_batches=2"
BF16 = ["trainer.precision=bf16-mixed", "trainer.gradient_clip_val=0.01", "samples.every=3", "samples.steps=1"]
WINDOW = ["cache={long}", "adapter.window=5", "samples.every=3", "samples.steps=1"]
BINDING = ["adapter.event_preset=learned(width=0.4)"]
CASES = {  # two processes' settings, and those of one process that should match them
    "ddp": ([], [TWO_BATCHES]),
    "ddp with accumulation": ([TWO_BATCHES], ["trainer.accumulate_grad_batches=4"]),
    "fsdp": (["parallel.fsdp=true"], [TWO_BATCHES]),
    "context": (["parallel.context=2"], []),
    "a binding under fsdp and context": (["parallel.fsdp=true", "parallel.context=2", *BINDING], BINDING),
    "a binding with no branch": ([*BINDING, "adapter.branch_rank=0"], [*BINDING, "adapter.branch_rank=0", TWO_BATCHES]),
    "fsdp in bfloat16": (["parallel.fsdp=true", *BF16], [TWO_BATCHES, *BF16]),
    "two experts": (["model={experts}"], ["model={experts}", TWO_BATCHES]),
    "a window under fsdp and context": (["parallel.fsdp=true", "parallel.context=2", *WINDOW], WINDOW),
}


def flat(path, prefix=""):
    return torch.cat([x.flatten() for name, x in sorted(load_file(path).items()) if name.startswith(prefix)])


def last(run, column):
    return logged(run, column)[-1]


@pytest.fixture(scope="module")
def words(baseline_cache, two_experts, make_cache, toy_release, stock_folder, tmp_path_factory):
    long = tmp_path_factory.mktemp("long")  # seven latent frames, so that the second rank starts in mid-frame
    make_cache(toy_release, stock_folder, long, num_frames=25, height=16, min_events=4)
    return lambda settings: [
        "nano",
        f"cache={baseline_cache}",
        *COMMON,
        *(s.format(long=long, experts=two_experts) for s in settings),
    ]


@pytest.fixture(scope="module")
def two_process_runs(words, tmp_path_factory):
    root = tmp_path_factory.mktemp("two")
    commands = [
        json.dumps([*words(two), f"out={root / name}", "trainer.devices=2"]) for name, (two, _) in CASES.items()
    ]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    script = ["--start-method=fork", "--run-path", str(Path(__file__).with_name("two_ranks.py"))]
    with started(torchrun, [*launch, *script, *commands]) as launcher:
        assert exit_status(launcher) == 0
    return root


@pytest.mark.parametrize("name", CASES)
def test_two_processes_match_one(two_process_runs, words, tmp_path, name):
    assert main(["train", *words(CASES[name][1]), f"out={tmp_path}"]) == 0
    two, tolerance = two_process_runs / name, 0.03 if "bfloat16" in name else 1e-4
    state = "checkpoints/step-000002/training.safetensors"
    assert relative_error(flat(two / state, "exp_avg/"), flat(tmp_path / state, "exp_avg/")) < tolerance
    if "binding" in name:
        assert relative_error(*(flat(run / state, "exp_avg/rerope.") for run in (two, tmp_path))) < tolerance
    adapter = "adapter/adapter.safetensors"
    assert relative_error(flat(two / adapter), flat(tmp_path / adapter)) < tolerance
    # Each rank gives half of its own validation samples to each expert.
    for column in ("loss",) if "experts" in name else ("loss", "fixed_noise_training_loss"):
        assert last(two, column) == pytest.approx(last(tmp_path, column), rel=tolerance)


def test_under_slurm_one_ranks_signal_saves_and_requeues_a_sharded_run_that_then_goes_on(baseline_cache, tmp_path):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text(f'#!/bin/sh\necho "$@" >> "{tmp_path}/requeued"\n')
    scontrol.chmod(0o755)
    words = ["train", "nano", f"cache={baseline_cache}", *COMMON, "trainer.max_steps=14", "validation.every=null"]

    @contextmanager
    def launch():
        job = {"JOB_ID": "71", "JOB_NAME": "mev", "NTASKS": "2", "NTASKS_PER_NODE": "2", "NODEID": "0"}
        environment = {f"SLURM_{key}": value for key, value in job.items()}
        environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        environment["PATH"] = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
        sharded = [*words, f"out={tmp_path / 'two'}", "trainer.devices=2", "parallel.fsdp=true"]
        first, second = (started(main, sharded, **environment, SLURM_PROCID=n, SLURM_LOCALID=n) for n in "01")
        with first as rank_0, second as rank_1:
            yield rank_0, rank_1

    with launch() as ranks:
        deadline = time.monotonic() + 200
        while not list(tmp_path.glob("two/checkpoints/step-*")):
            assert time.monotonic() < deadline and ranks[0].is_alive()
            time.sleep(0.01)
        os.kill(ranks[1].pid, signal.SIGUSR1)
        assert list(map(exit_status, ranks)) == [75, 75]
    assert (tmp_path / "requeued").read_text() == "requeue 71\n"
    with launch() as ranks:
        assert list(map(exit_status, ranks)) == [0, 0]
    assert main([*words, f"out={tmp_path / 'one'}", TWO_BATCHES]) == 0
    two, one = (flat(tmp_path / run / "adapter" / "adapter.safetensors") for run in ("two", "one"))
    assert relative_error(two, one) < 1e-4


def test_lightning_can_start_the_processes_itself(two_process_runs, baseline_cache, tmp_path):
    words = "train", "nano", f"cache={baseline_cache}", f"out={tmp_path}", "trainer.devices=2", *COMMON
    environment = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    printed = subprocess.check_output(
        [sys.executable, "-m", "mev_wan", *words], timeout=200, env=environment, text=True
    )
    assert printed.count(str(tmp_path / "adapter")) == 1
    adapter = "adapter/adapter.safetensors"
    assert relative_error(flat(tmp_path / adapter), flat(two_process_runs / "ddp" / adapter)) < 1e-6
