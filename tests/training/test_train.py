import csv
import os
import shutil
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file

from mev_kernels.check import BackendCheck
from mev_wan import Event, InputError, MEVWanPipeline, MEVWanTransformer3DModel, Timeline
from mev_wan.data import read_video
from mev_wan.errors import DivergenceError, StoppedError
from mev_wan.files.stored import write_stored
from mev_wan.models.adapters.settings import find_adapter
from mev_wan.training import preflight
from mev_wan.training.cache.manifest import MANIFEST, TENSOR, read_manifest, tensor_path
from mev_wan.training.engine.trainer import make_trainer
from mev_wan.training.recipe import RECIPES, read_recipe
from mev_wan.training.train import train
from tests.fixtures import locked_by_another_process, write_stock_folder


@pytest.fixture
def run(cache, tmp_path):
    def run(*overrides, recipe="nano", out="run", steps=3):
        words = f"cache={cache}", f"out={tmp_path / out}", f"trainer.max_steps={steps}", "data.num_workers=0"
        return train(read_recipe(recipe, [*words, "data.batch_size=2", "trainer.accelerator=cpu", *overrides]))

    return run


@pytest.fixture
def calls(monkeypatch):
    """What the transformer was called with, in order."""
    seen, forward = [], MEVWanTransformer3DModel.forward

    def spy(model, latents, timestep, text, **timing):
        seen.append({"timestep": timestep, "text": text, **timing})
        return forward(model, latents, timestep, text, **timing)

    monkeypatch.setattr(MEVWanTransformer3DModel, "forward", spy)
    return seen


def log(adapter):
    return list(csv.DictReader((adapter.parent / "logs" / "version_0" / "metrics.csv").read_text().splitlines()))


def weights(adapter):
    return load_file(adapter / "adapter.safetensors")


@pytest.mark.parametrize("recipe", sorted(path.stem for path in RECIPES.glob("*.yaml")))
def test_each_shipped_recipe_trains_a_float32_adapter_that_samples(run, recipe, stock_folder, baseline_cache):
    one_process = "trainer.devices=1", "trainer.num_nodes=1", "parallel.context=1", "parallel.fsdp=false"
    quick = "validation.count=1", "samples.steps=1", "data.batch_size=1", f"cache={baseline_cache}"
    with torch.compiler.set_stance("force_eager"):
        adapter = run(*one_process, *quick, recipe=recipe, steps=1)
    stored = weights(adapter)
    assert {weight.dtype for weight in stored.values()} == {torch.float32}
    assert all(weight.any() for name, weight in stored.items() if "lora_B" in name)
    pipe = MEVWanPipeline.from_pretrained(stock_folder)
    pipe.load_event_adapter(adapter)
    assert (pipe.sampling.height, pipe.scheduler.config.flow_shift) == (16, 3.0)
    timeline = Timeline("a hill", [Event("one", 0, 0.2), Event("two", 0.2, 0.5)])
    assert pipe(timeline, num_inference_steps=1, output_type="latent").frames.isfinite().all()


def test_the_baselines_train_on_their_own_text(run, calls, cache, baseline_cache):
    samples = read_manifest(baseline_cache).samples
    whole_cache = f"cache={baseline_cache}", "base=nano", "flow.drop_conditions=0", "data.batch_size=64"
    run(*whole_cache, recipe="ablation-flat", steps=1, out="flat")
    run(*whole_cache, recipe="ablation-ultra-wan", steps=1, out="cut")
    flat, cut = calls
    assert flat["events"] is None
    lengths = [len(load_file(tensor_path(baseline_cache, sample.flat_prompt))[TENSOR]) for sample in samples]
    assert sorted(flat["text"].any(-1).sum(1).tolist()) == sorted(lengths)
    counts = cut["events"].token_mask.any(-1).sum(1)
    torch.testing.assert_close(cut["events"].spans[:, 0, 1], 9 / 16 / counts)
    with pytest.raises(InputError, match="prepare --baselines"):
        run(recipe="ablation-flat")


def test_the_adapter_is_the_moving_average_of_the_weights(run, tmp_path):
    every_step = "save_every=1", "keep_checkpoints=9"
    plain = run(*every_step, out="plain")
    history = [weights(path) for path in (*sorted((plain.parent / "checkpoints").iterdir()), plain)]
    name = "blocks.1.ffn.net.2.lora_B.weight"
    expected = torch.zeros_like(history[0][name])
    for decay, step in zip([1 / 10, 2 / 11, 0.2], history, strict=True):
        expected = decay * expected + (1 - decay) * step[name]
    torch.testing.assert_close(weights(run("ema_decay=0.2", out="averaged"))[name], expected)


def test_clipping_bounds_the_gradient(run):
    adapter = run("trainer.gradient_clip_val=1e-3", "trainer.precision=bf16-mixed", "save_every=1", steps=2)
    state = load_file(adapter.parent / "checkpoints" / "step-000001" / "training.safetensors")
    gradient = torch.cat([moment.flatten() for name, moment in state.items() if name.startswith("exp_avg/")]) / 0.1
    assert float(gradient.norm()) == pytest.approx(1e-3, rel=0.01)


def test_validation_and_sample_videos_are_logged_and_do_not_disturb_training(run):
    plain = run("ema_decay=0.9", out="plain", steps=4)
    watched = run("ema_decay=0.9", "validation.every=2", "samples.every=3", "samples.steps=2", out="watched", steps=4)
    torch.testing.assert_close(weights(watched), weights(plain), rtol=0, atol=0)
    videos = sorted((watched.parent / "samples").iterdir())
    assert [video.name for video in videos] == ["step-000003-0.mp4", "step-000004-0.mp4"]
    assert read_video(videos[0]).shape == (9, 32, 32, 3)
    assert [bool(row["fixed_noise_training_loss"]) for row in log(watched)] == [False, True, False, True]


@pytest.mark.parametrize("where", ["decode_latents", "MEVWanPipeline.__call__"])
def test_running_out_of_memory_for_a_sample_video_does_not_end_the_run(run, monkeypatch, caplog, where):
    monkeypatch.setattr(f"mev_wan.training.monitors.{where}", Mock(side_effect=torch.OutOfMemoryError))
    assert run("samples.every=1", "samples.steps=1", steps=2).is_dir()
    assert "training goes on" in caplog.text


def test_the_validation_split_is_never_trained_on_and_its_noise_is_fixed(run, calls, cache, tmp_path):
    split = shutil.copytree(cache, tmp_path / "split")
    manifest = read_manifest(split)
    manifest.samples[0].split = "validation"
    write_stored(split / MANIFEST, manifest)
    adapter = run(f"cache={split}", "validation.every=1", "data.batch_size=64", "optimizer.learning_rate=1e-30")
    assert [len(call["text"]) for call in calls] == [len(manifest.samples) - 1, 1] * 3
    assert len({row["validation_loss"] for row in log(adapter)}) == 1 < len({row["loss"] for row in log(adapter)})


def test_the_gates_are_in_the_csv_and_tensorboard_logs(run):
    adapter = run()
    assert float(log(adapter)[-1]["gate/01"]) == pytest.approx(
        weights(adapter)["blocks.1.event_attn.gate"].tanh().item()
    )
    (events,) = adapter.parent.glob("tensorboard/version_0/events.*")
    assert b"gate/01" in events.read_bytes()


def test_any_lightning_logger_can_be_named(run, tmp_path):
    run(
        "trainer.logger.class_path=lightning.pytorch.loggers.CSVLogger", f"trainer.logger.init_args.save_dir={tmp_path}"
    )
    assert (tmp_path / "lightning_logs" / "version_0" / "metrics.csv").is_file()


def test_a_wrong_kernel_stops_a_run_before_its_first_step(run, calls, monkeypatch):
    monkeypatch.setattr(preflight, "CHECKED_DEVICES", ("cpu",))
    monkeypatch.setattr(preflight, "check_fusions", lambda *_: [])
    wrong = BackendCheck("triton", torch.float32, "wrong", 0.5, "dq is off.")
    monkeypatch.setattr(preflight, "check_backends", lambda *_: [wrong])
    with pytest.raises(InputError, match=r"triton is wrong on cpu: dq is off.*MEV_KERNELS_BACKEND=sdpa"):
        run()
    assert not calls
    monkeypatch.setenv("MEV_KERNELS_BACKEND", "sdpa")
    monkeypatch.setattr(preflight, "check_window", lambda *_: [wrong])
    with pytest.raises(InputError, match="windowed self-attention is wrong on cpu"):
        run("adapter.window=5")
    assert run(steps=1).is_dir()


def test_a_seed_repeats_a_run_with_or_without_checkpointing(run):
    first = weights(run(out="a"))
    torch.testing.assert_close(weights(run("gradient_checkpointing=true", out="b")), first, rtol=0, atol=0)
    assert not torch.equal(
        weights(run("seed=1", out="c"))["blocks.0.event_attn.gate"], first["blocks.0.event_attn.gate"]
    )


def test_the_gate_has_its_own_learning_rate(run):
    stored = weights(run("optimizer.warmup_steps=0", "flow.drop_conditions=0", steps=1))
    # Adam's first step is the learning rate itself.
    assert abs(stored["blocks.0.event_attn.gate"].item() - 1e-3) == pytest.approx(20e-3, rel=0.01)
    assert stored["blocks.0.attn1.to_v.lora_B.weight"].abs().max().item() == pytest.approx(1e-3, rel=0.01)


def test_the_shift_is_applied_once_and_stored(run, calls):
    adapter = run("flow.shift=9", "data.batch_size=64", steps=20)
    assert find_adapter(adapter)[1].flow_shift == 9
    assert torch.cat([call["timestep"] for call in calls]).median() == pytest.approx(900, abs=35)  # twice would be 988


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_times_and_timesteps_stay_float32(run, calls, cache, precision):
    run(f"trainer.precision={precision}", steps=1)
    (call,) = calls
    assert call["timestep"].dtype == torch.float32
    assert not torch.equal(call["timestep"], call["timestep"].bfloat16().float())
    assert (call["frame_times"] * 16).tolist() == [[0.5, 3, 7]] * 2
    first_ends = torch.tensor([sample.spans[0][1] for sample in read_manifest(cache).samples])
    assert (first_ends - call["events"].spans[0, 0, 1]).abs().min() < 1e-6


def test_dropped_samples_look_like_the_unconditional_pass(run, calls, cache):
    run("flow.drop_conditions=0.5", "data.batch_size=64", steps=1)
    empty = load_file(tensor_path(cache, read_manifest(cache).empty_prompt))[TENSOR]
    no_prompt = [torch.equal(text[:1], empty) and not text[1:].any() for text in calls[0]["text"]]
    no_events = [not mask.any() for mask in calls[0]["events"].token_mask]
    assert no_prompt == no_events
    assert set(no_events) == {True, False}
    assert calls[0]["text"].shape[1] == 512


@pytest.mark.parametrize(("steps", "poison"), [(4, torch.nan), (9, torch.nan), (9, 1e38)])
def test_divergence_stops_the_run_and_the_last_good_checkpoint_stays(run, monkeypatch, tmp_path, steps, poison):
    step = torch.optim.AdamW.step

    def poisoned(optimizer, *arguments, **options):
        step(optimizer, *arguments, **options)
        for weight in optimizer.param_groups[0]["params"]:
            if optimizer.state[weight]["step"] == 4:
                weight.data.fill_(poison)

    monkeypatch.setattr(torch.optim.AdamW, "step", poisoned)
    with pytest.raises(DivergenceError, match=r"diverged.*the last good checkpoint is .*step-000003"):
        run("save_every=1", "keep_checkpoints=1", steps=steps)
    (kept,) = (tmp_path / "run" / "checkpoints").iterdir()
    assert all(weight.isfinite().all() for weight in weights(kept).values())
    assert not (tmp_path / "run" / "adapter").exists()


def test_samples_over_the_speed_cap_are_left_out_and_listed(run, calls, cache, tmp_path):
    speedups = [sample.speedup for sample in read_manifest(cache).samples]
    run("data.max_speedup=4", "data.batch_size=64", steps=1)
    listed = (tmp_path / "run" / "too-fast.txt").read_text().splitlines()
    assert len(calls[0]["text"]) == sum(speedup <= 4 for speedup in speedups) == len(speedups) - len(listed)


def test_mistakes_are_refused_before_training(run, calls, cache, tmp_path):
    with pytest.raises(InputError, match="VAE or text encoder"):
        run(f"model={write_stock_folder(tmp_path / 'other', seed=1)}")
    shutil.copytree(tmp_path / "other" / "transformer", tmp_path / "other" / "transformer_2")
    with pytest.raises(InputError, match="two experts"):
        run(f"model={tmp_path / 'other'}")
    with pytest.raises(InputError, match=r"trainer section.*max_stepz"):
        run("trainer.max_stepz=3")
    with pytest.raises(InputError, match="not a cache"):
        run(f"cache={tmp_path}")
    damaged = shutil.copytree(cache, tmp_path / "damaged")
    tensor_path(damaged, read_manifest(cache).samples[-1].latents).unlink()
    with pytest.raises(InputError, match="missing or cut short; run `mev-wan prepare` again"):
        run(f"cache={damaged}")
    (tmp_path / "run" / "adapter").mkdir(parents=True)
    with pytest.raises(InputError, match="holds an earlier run"):
        run()
    assert not calls


def test_a_folder_in_use_is_refused(run, tmp_path):
    with locked_by_another_process(tmp_path / "run"), pytest.raises(InputError, match="another run is writing"):
        run()


@pytest.mark.parametrize(
    ("devices", "environment", "started"),
    [
        (1, {"RANK": "3", "LOCAL_RANK": "3", "WORLD_SIZE": "8"}, 8),
        (2, {"SLURM_NTASKS": "1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}, 1),
    ],
)
def test_a_launcher_that_disagrees_with_the_recipe_is_refused(monkeypatch, devices, environment, started):
    monkeypatch.setattr(os, "environ", os.environ | environment)
    with pytest.raises(InputError, match=f"is {devices}, and the launcher started {started} processes"):
        make_trainer(read_recipe("nano", [f"trainer.devices={devices}", "trainer.accelerator=cpu"]))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("max_steps=null", "gives max_steps no value"),
        ("devices=[0]", "should be an int"),
        ("strategy=ddp_spawn", "must be auto or ddp"),
        ("overfit_batches=2", "cannot set overfit_batches"),
    ],
)
def test_what_lightning_would_crash_on_is_refused(setting, message):
    with pytest.raises(InputError, match=message):
        make_trainer(read_recipe("nano", [f"trainer.{setting}", "trainer.accelerator=cpu"]))


def test_a_time_limit_in_mid_accumulation_ends_the_step_and_saves(run, calls, tmp_path, monkeypatch):
    monkeypatch.setattr("lightning.pytorch.callbacks.Timer.time_elapsed", lambda *_: 40 * len(calls))
    with pytest.raises(StoppedError, match="stopped and saved at step 1 of 3"):
        run("trainer.max_time=00:00:01:00", "trainer.accumulate_grad_batches=3")
    assert (tmp_path / "run" / "checkpoints" / "step-000001" / "training.json").is_file()


def test_an_adapter_trained_with_a_window_samples_with_it(make_cache, toy_release, stock_folder, tmp_path, monkeypatch):
    from mev_wan.models.wan import layers as wan_layers

    make_cache(toy_release, stock_folder, tmp_path / "cache", num_frames=33, height=16)
    windows, real = [], wan_layers.window_attention
    monkeypatch.setattr(wan_layers, "window_attention", lambda *args: windows.append(args[3]) or real(*args))
    overrides = f"cache={tmp_path / 'cache'}", f"out={tmp_path / 'run'}", "adapter.window=5", "trainer.max_steps=2"
    adapter = train(read_recipe("nano", [*overrides, "data.batch_size=2", "data.num_workers=0"]))
    assert windows and {plan.frames.shape for plan in windows} == {(2, 9, 5)}

    pipe = MEVWanPipeline.from_pretrained(stock_folder)
    pipe.load_event_adapter(adapter)
    assert pipe("a hill", num_inference_steps=1, output_type="latent").method["window"] == 5
