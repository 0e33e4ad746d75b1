"""Which processes, device and precision a run gets, with stand-ins for launchers and cards."""

import os
import subprocess
from pathlib import Path

import pytest
import torch
from lightning.pytorch.accelerators import MPSAccelerator
from lightning.pytorch.utilities import rank_zero_only

from mev_wan import InputError
from mev_wan.runtime import Ranks
from mev_wan.training.engine.signals import requeue_slurm_job
from mev_wan.training.engine.trainer import make_trainer
from mev_wan.training.recipe import read_recipe

JOB = {"JOB_ID": 71, "JOB_NAME": "mev", "NTASKS": 4, "TASKS_PER_NODE": 4, "PROCID": 0, "LOCALID": 0, "NODEID": 0}
STEP = {"STEP_NUM_TASKS": 4, "TASK_PID": 1}


@pytest.fixture
def slurm(monkeypatch):
    monkeypatch.setattr(rank_zero_only, "rank", 0)  # a Trainer sets it for the whole process

    def enter(**variables):
        monkeypatch.setattr(os, "environ", os.environ | {f"SLURM_{k}": str(v) for k, v in (JOB | variables).items()})

    return enter


def trainer_of(*overrides):
    recipe = read_recipe("nano", overrides)
    return make_trainer(recipe, recipe.parallel.fsdp)


@pytest.mark.parametrize("shell", [{"JOB_NAME": "bash"}, {"JOB_NAME": "interactive"}, {"PTY_PORT": 4000}])
def test_an_interactive_shell_is_one_process_and_what_srun_starts_from_it_is_a_rank(slurm, shell):
    slurm(**STEP, **shell)
    assert Ranks.from_environment() == Ranks()
    assert trainer_of("trainer.accelerator=cpu").world_size == 1
    two = trainer_of("trainer.accelerator=cpu", "trainer.devices=2")
    assert (two.world_size, two.strategy.cluster_environment.creates_processes_externally) == (2, False)

    slurm(**STEP | shell | {"TASK_PID": os.getpid(), "PROCID": 3, "LOCALID": 3, "NTASKS_PER_NODE": 4})
    assert Ranks.from_environment() == Ranks(3, 4, 3)
    assert trainer_of("trainer.accelerator=cpu", "trainer.devices=4").global_rank == 3

    slurm(**STEP, **shell)
    os.environ.update(RANK="1", WORLD_SIZE="2", LOCAL_RANK="1")
    assert Ranks.from_environment() == Ranks(1, 2, 1)


@pytest.mark.parametrize(
    ("variables", "devices", "message"),
    [
        ({}, 1, "--ntasks=4, which Lightning does not support: ask for --ntasks-per-node"),
        (STEP, 4, "--ntasks=4, which Lightning does not support"),
        ({"NTASKS_PER_NODE": 4}, 4, "has 4 tasks, and only one is running: start the command with srun"),
        (STEP | {"NTASKS_PER_NODE": 2, "NNODES": 2}, 4, "--ntasks-per-node=2` does not match"),
    ],
)
def test_a_job_that_lightning_would_crash_or_hang_in_gets_a_message(slurm, variables, devices, message):
    slurm(**variables)
    with pytest.raises(InputError, match=message):
        trainer_of("trainer.accelerator=cpu", f"trainer.devices={devices}")


def test_an_arrays_task_requeues_itself_alone_and_a_failure_is_said(slurm, tmp_path, caplog):
    slurm(JOB_ID=1234, ARRAY_JOB_ID=1234, ARRAY_TASK_ID=3)
    os.environ["PATH"] = str(tmp_path)
    requeue_slurm_job()
    assert "Job 1234_3 was not requeued" in caplog.text
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/asked\n')
    (tmp_path / "scontrol").chmod(0o755)
    requeue_slurm_job()
    assert (tmp_path / "asked").read_text() == "requeue 1234_3\n"


def test_the_batch_script_gives_miopen_a_folder_on_each_node(tmp_path):
    (tmp_path / "srun").write_text('#!/bin/sh\necho "$MIOPEN_USER_DB_PATH $MIOPEN_CUSTOM_CACHE_DIR $1"\n')
    (tmp_path / "srun").chmod(0o755)
    environment = {"PATH": str(tmp_path), "USER": "me", "SLURM_JOB_ID": "7"}
    script = Path(__file__).parents[3] / "examples" / "train.sbatch"
    lines = subprocess.check_output(["/bin/bash", script], env=environment, text=True).splitlines()
    assert lines == [f"/tmp/miopen-me-7 /tmp/miopen-me-7 {word}" for word in ("mkdir", "--kill-on-bad-exit=1")]


@pytest.mark.parametrize("overrides", [[], ["trainer.accelerator=auto"]])
def test_a_mac_trains_on_its_cpu(monkeypatch, overrides):
    monkeypatch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: True))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert trainer_of(*overrides).strategy.root_device.type == "cpu"


@pytest.mark.parametrize(
    ("capability", "overrides", "precision"),
    [
        ((8, 0), ["trainer.precision=bf16-mixed"], "bf16-mixed"),
        ((7, 5), ["trainer.precision=bf16-mixed"], "16-mixed"),
        ((7, 5), ["trainer.precision=bf16-true"], "16-mixed"),
        ((7, 0), ["trainer.precision=bf16-mixed", "parallel.fsdp=true"], "32-true"),
        ((7, 5), ["trainer.precision=bf16-mixed", "trainer.accelerator=cpu"], "bf16-mixed"),
    ],
)
def test_a_card_without_bfloat16_trains_in_what_it_has(monkeypatch, capability, overrides, precision):
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert trainer_of(*overrides).precision == precision
