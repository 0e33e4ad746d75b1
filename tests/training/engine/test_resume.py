import errno
import json
import os
import random
import shutil
import signal
from functools import wraps

import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from safetensors.torch import load_file

from mev_wan.data import Footage, read_annotations
from mev_wan.errors import StoppedError
from mev_wan.models.adapters.settings import find_adapter
from mev_wan.training.engine import checkpoints, signals
from mev_wan.training.engine.signals import STOP_SIGNALS
from mev_wan.training.module import EventFlowMatching
from mev_wan.training.recipe import read_recipe
from mev_wan.training.train import train
from tests import bindings
from tests.fixtures import edit_json
from tests.training.engine.killed_runs import train_until_killed
from tests.training.processes import exit_status, started
from tests.training.runs import weights


@pytest.fixture
def words(cache, tmp_path):
    def words(out, steps=6):
        settings = "data.batch_size=2", "trainer.accumulate_grad_batches=2", "ema_decay=0.9", "save_every=2"
        where = f"cache={cache}", f"out={tmp_path / out}", "trainer.accelerator=cpu"
        return ["nano", *where, *settings, f"trainer.max_steps={steps}"]

    return words


def assert_same_adapter(first, second):
    first, second = (load_file(run / "adapter" / "adapter.safetensors") for run in (first, second))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def signal_in_step(monkeypatch, step, number):
    training_step = EventFlowMatching.training_step

    def signalled(module, *batch):
        if module.global_step + 1 == step:
            os.kill(os.getpid(), number)
        return training_step(module, *batch)

    monkeypatch.setattr(EventFlowMatching, "training_step", signalled)


def test_a_run_killed_ten_times_ends_with_the_same_weights_bit_for_bit(cli, words, tmp_path):
    rng = random.Random(0)
    for attempt in range(10):
        with started(train_until_killed, words("killed", 40), attempt, rng.random()) as run:
            assert exit_status(run) == -signal.SIGKILL
    assert cli("train", *words("killed", 40))[0] == 0
    assert cli("train", *words("unbroken", 40))[0] == 0
    assert_same_adapter(tmp_path / "killed", tmp_path / "unbroken")
    assert not list((tmp_path / "killed").rglob(".partial-*"))


def test_sigterm_saves_after_the_step_under_way_and_the_same_command_goes_on(cli, words, tmp_path, monkeypatch):
    assert cli("train", *words("unbroken"))[0] == 0
    signal_in_step(monkeypatch, 3, signal.SIGTERM)
    status, printed = cli("train", *words("stopped"))
    assert status == 75
    assert "stopped and saved at step 3 of 6" in printed.err
    assert not (tmp_path / "stopped" / "adapter").exists()

    status, printed = cli("train", *words("stopped"), "optimizer.learning_rate=0.5")
    assert status == 1
    assert "whose optimizer.learning_rate is 0.001 and not 0.5" in printed.err

    assert cli("train", *words("stopped"), "data.num_workers=1", "gradient_checkpointing=true")[0] == 0
    assert_same_adapter(tmp_path / "stopped", tmp_path / "unbroken")
    steps = (tmp_path / "stopped" / "logs" / "version_1" / "metrics.csv").read_text().splitlines()
    assert len(steps) == 1 + 3
    assert cli("train", *words("stopped"))[0] == 0  # finished, so nothing to do
    assert cli("train", *words("stopped"), "seed=1", "allow_changes=true")[0] == 1


@pytest.mark.parametrize("during", ["training_step", "save_tensors", "log_metrics"])
def test_ctrl_c_saves_and_exits_130_with_a_line(cli, words, tmp_path, monkeypatch, during):
    owner = {"training_step": EventFlowMatching, "save_tensors": checkpoints, "log_metrics": TensorBoardLogger}[during]
    real, handlers = getattr(owner, during), [signal.getsignal(number) for number in STOP_SIGNALS]

    @wraps(real)
    def interrupted(*arguments, **options):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)  # as torchrun forwards it
        return real(*arguments, **options)

    monkeypatch.setattr(owner, during, interrupted)
    status, printed = cli("train", *words("run"))
    step = {"training_step": 1, "log_metrics": 1, "save_tensors": 2}[during]
    assert (status, checkpoints.last_position(tmp_path / "run").step) == (130, step)
    assert f"stopped and saved at step {step} of 6" in printed.err
    assert [signal.getsignal(number) for number in STOP_SIGNALS] == handlers


def test_a_later_second_ctrl_c_stops_at_once(cli, words, monkeypatch):
    monkeypatch.setattr(signals, "_SAME_CTRL_C", -1)
    handler = signal.getsignal(signal.SIGINT)
    signal_in_step(monkeypatch, 3, signal.SIGINT)  # once for each of the step's two batches
    status, printed = cli("train", *words("run"))
    assert status == 130
    assert "stopped without saving; the same command goes on from step 2" in printed.err
    assert signal.getsignal(signal.SIGINT) is handler  # Lightning leaves it ignored


@pytest.mark.parametrize("stop_at", [1, 5])
def test_float16_resumes_with_its_loss_scale_even_before_any_update(words, tmp_path, monkeypatch, stop_at):
    def run(out):
        # Lightning offers float16 on the CPU only as a plugin. This scale overflows at first, so steps are skipped.
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**32, 4.0, 2.0**-12, 3))
        monkeypatch.setattr(_AcceleratorConnector, "_check_and_init_precision", lambda _: plugin)
        train(read_recipe("nano", words(out, steps=8)[1:]))
        return plugin.state_dict()

    unbroken = run("unbroken")
    signal_in_step(monkeypatch, stop_at, signal.SIGTERM)
    with pytest.raises(StoppedError):
        run("stopped")
    state = load_file(tmp_path / "stopped" / "checkpoints" / f"step-{stop_at:06d}" / "training.safetensors")
    assert ("step/blocks.0.event_attn.gate" not in state) == (stop_at == 1)
    assert run("stopped") == unbroken
    assert_same_adapter(tmp_path / "stopped", tmp_path / "unbroken")


def test_a_changed_setting_resumes_on_request(cli, words, monkeypatch):
    signal_in_step(monkeypatch, 1, signal.SIGTERM)
    assert cli("train", *words("run"))[0] == 75
    assert cli("train", *words("run"), "adapter.lora_rank=4", "allow_changes=true")[0] == 1
    assert cli("train", *words("run", steps=2), "allow_changes=true")[0] == 0


def test_an_adapter_knows_every_video_that_it_saw_across_resumes(
    cli, words, cache, make_cache, toy_release, stock_folder, tmp_path, monkeypatch
):
    fewer = shutil.copytree(cache, tmp_path / "fewer")
    make_cache(toy_release, stock_folder, fewer, min_events=4)
    signal_in_step(monkeypatch, 2, signal.SIGTERM)
    assert cli("train", *words("run"))[0] == 75
    assert cli("train", *words("run", steps=3), f"cache={fewer}", "allow_changes=true")[0] == 0
    assert cli("train", *words("new", steps=1), f"cache={fewer}")[0] == 0
    for folder, least in (("run/checkpoints/step-000002", 2), ("run/adapter", 2), ("new/adapter", 4)):
        _, config = find_adapter(tmp_path / folder)
        for take in read_annotations(toy_release / "annotations" / "mev.json"):
            names = take.id, Footage(toy_release).fingerprint(take)
            assert {config.was_trained_on(name) for name in names} == {len(take.timeline.events) >= least}
            assert take.id not in config.model_dump_json()


def test_a_full_disk_damages_nothing(cli, words, tmp_path, monkeypatch):
    assert cli("train", *words("unbroken"))[0] == 0
    save = checkpoints.save_tensors

    def fill_disk(path, tensors):
        if path.parent.name == "step-000004":
            path.write_bytes(b"half a file")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        save(path, tensors)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "save_tensors", fill_disk)
        status, printed = cli("train", *words("full"), "keep_checkpoints=1")
    assert status == 1
    assert "No space left on device" in printed.err
    assert [path.name for path in (tmp_path / "full" / "checkpoints").iterdir()] == ["step-000002"]
    assert cli("train", *words("full"))[0] == 0
    assert_same_adapter(tmp_path / "full", tmp_path / "unbroken")


def test_a_finished_run_goes_on_with_more_steps_and_keeps_its_earlier_adapter(cli, words, tmp_path):
    constant = "optimizer.final_rate_factor=1"  # so that a run's length does not change its schedule
    assert cli("train", *words("unbroken", 5), constant)[0] == cli("train", *words("run", 3), constant)[0] == 0
    earlier = weights(tmp_path / "run" / "adapter")
    assert cli("train", *words("run", 2), constant)[0] == cli("train", *words("run", 5))[0] == 1
    assert cli("train", *words("run", 5), constant)[0] == 0
    assert_same_adapter(tmp_path / "run", tmp_path / "unbroken")
    torch.testing.assert_close(weights(tmp_path / "run" / "adapter-step-000003"), earlier, rtol=0, atol=0)
    assert [path.name for path in checkpoints.checkpoints_in(tmp_path / "run")] == ["step-000004", "step-000005"]
    assert {path.suffix for path in (tmp_path / "run").glob("checkpoints/*/*")} == {".json", ".safetensors"}

    shutil.rmtree(tmp_path / "run" / "adapter")  # as if killed between the last checkpoint and the result
    assert cli("train", *words("run", 5), constant)[0] == 0
    assert_same_adapter(tmp_path / "run", tmp_path / "unbroken")
    shutil.rmtree(tmp_path / "run" / "checkpoints")
    status, printed = cli("train", *words("run", 6), constant)
    assert status == 1 and "with --init" in printed.err


@pytest.mark.parametrize("stop_at", [1, 4])
def test_another_optimizer_two_experts_and_early_stopping_resume_exactly(
    cli, words, two_experts, tmp_path, monkeypatch, stop_at
):
    stopping = {"monitor": "fixed_noise_training_loss", "min_delta": 9, "patience": 2}
    more = [f"trainer.callbacks={json.dumps([{'class_path': 'EarlyStopping', 'init_args': stopping}])}"]
    more += [f"model={two_experts}", "optimizer.name=NAdam", "validation.every=2", "validation.count=1"]
    assert cli("train", *words("unbroken", 20), *more)[0] == 0
    signal_in_step(monkeypatch, stop_at, signal.SIGTERM)
    assert [cli("train", *words("run", 20), *more)[0] for _ in range(2)] == [75, 0]
    assert checkpoints.last_position(tmp_path / "run").step == 6
    assert_same_adapter(tmp_path / "run", tmp_path / "unbroken")


def test_a_learnable_binding_resumes_exactly_with_its_average_and_keeps_its_arguments(
    cli, words, tmp_path, monkeypatch
):
    def train(out, width=0.4):
        own = f"adapter.event_preset=learned(width={width})", "samples.every=4", "samples.steps=1"
        return cli("--plugin", bindings.__file__, "train", *words(out, 4), *own)

    assert train("unbroken")[0] == 0
    signal_in_step(monkeypatch, 3, signal.SIGTERM)
    assert train("stopped")[0] == 75
    assert "adapter.event_preset is learned(width=0.4) and not learned(width=0.5)" in train("stopped", 0.5)[1].err
    assert train("stopped")[0] == 0
    assert_same_adapter(tmp_path / "stopped", tmp_path / "unbroken")
    assert weights(tmp_path / "stopped" / "adapter")["rerope.turns"] != 8


def test_alpha_follows_the_rank_except_in_a_run_that_began_when_it_was_32(cli, words, tmp_path):
    assert cli("train", *words("new", 1), "adapter.lora_rank=4")[0] == 0
    assert (
        cli("train", *words("old", 1), "adapter.lora_rank=4", "adapter.lora_alpha=32", "adapter.keyframes=false")[0]
        == 0
    )
    edit_json(tmp_path / "old" / "run.json", format_version=2)
    for out, alpha in (("new", 4), ("old", 32)):
        assert cli("train", *words(out, 2), "adapter.lora_rank=4")[0] == 0
        assert find_adapter(tmp_path / out / "adapter")[1].design.lora_alpha == alpha
