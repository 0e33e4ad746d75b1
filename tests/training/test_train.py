import logging
import os
import shutil
import warnings
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file

from mev_kernels.check import BackendCheck
from mev_wan import Event, InputError, MEVWanPipeline, Timeline
from mev_wan.data import read_video
from mev_wan.errors import DivergenceError, StoppedError
from mev_wan.models.adapters.settings import find_adapter
from mev_wan.models.adapters.weights import adapter_parameters
from mev_wan.training import monitors
from mev_wan.training.cache.manifest import TENSOR, read_manifest, tensor_path
from mev_wan.training.engine.trainer import make_trainer
from mev_wan.training.recipe import RECIPES, read_recipe
from mev_wan.training.train import train
from tests.fixtures import edit_json, locked_by_another_process, relative_error, write_stock_folder
from tests.training.runs import logged, weights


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


def test_keyframes_are_learned_from_a_cache_with_pictures_and_an_older_one_says_so(run, calls, cache, tmp_path, caplog):
    assert find_adapter(run(steps=6))[1].design.keyframes and "no keyframes" not in caplog.text
    shown = [call for call in calls if "keyframes" in call]
    assert 0 < len(shown) < len(calls)
    assert all(call["frame_times"].shape[1] == 3 + call["keyframes"][0].shape[2] for call in shown)

    older = shutil.copytree(cache, tmp_path / "older")
    samples = [sample.model_dump(exclude={"pictures"}) for sample in read_manifest(older).samples]
    edit_json(older / "mev-cache.json", format_version=1, samples=samples)
    for steps in (2, 3):  # it resumes too
        assert not find_adapter(run(f"cache={older}", out="without", steps=steps))[1].design.keyframes
        assert caplog.text.count("no keyframes") <= steps - 1 and "no keyframes" in caplog.text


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
    history = [weights(path) for path in sorted((plain.parent / "checkpoints").iterdir())]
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
    assert len(logged(watched.parent, "fixed_noise_training_loss")) == 2
    assert logged(watched.parent, "step") == [1, 2, 2, 3, 4, 4]


@pytest.mark.parametrize("where", ["decode_latents", "MEVWanPipeline.__call__"])
def test_running_out_of_memory_for_a_sample_video_does_not_end_the_run(run, monkeypatch, caplog, where):
    monkeypatch.setattr(f"mev_wan.training.monitors.{where}", Mock(side_effect=torch.OutOfMemoryError))
    assert run("samples.every=1", "samples.steps=1", steps=2).is_dir()
    assert "training goes on" in caplog.text


def test_the_validation_split_is_never_trained_on_and_its_noise_is_fixed(run, calls, split_cache):
    manifest = read_manifest(split_cache)
    adapter = run(f"cache={split_cache}", "validation.every=1", "data.batch_size=64", "optimizer.learning_rate=1e-30")
    assert [len(call["text"]) for call in calls] == [len(manifest.samples) - 1, 1] * 3
    assert len({*logged(adapter.parent, "validation_loss")}) == 1 < len({*logged(adapter.parent, "loss")})


def test_the_gates_are_in_the_csv_and_tensorboard_logs(run):
    adapter = run()
    assert logged(adapter.parent, "gate/01")[-1] == pytest.approx(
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
    monkeypatch.setattr(monitors, "CHECKED_DEVICES", ("cpu",))
    monkeypatch.setattr(monitors, "check_fusions", lambda *_: [])
    wrong = BackendCheck("triton", torch.float32, "wrong", 0.5, "dq is off.")
    monkeypatch.setattr(monitors, "check_backends", lambda *_: [wrong])
    with pytest.raises(InputError, match=r"triton is wrong on cpu: dq is off.*MEV_KERNELS_BACKEND=sdpa"):
        run()
    assert not calls
    monkeypatch.setenv("MEV_KERNELS_BACKEND", "sdpa")
    monkeypatch.setattr(monitors, "check_window", lambda *_: [wrong])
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
    adapter = run("flow.shift=9", "adapter.given_frames=false", "data.batch_size=64", steps=20)
    assert find_adapter(adapter)[1].flow_shift == 9
    assert torch.cat([call["timestep"] for call in calls]).median() == pytest.approx(900, abs=35)  # twice would be 988


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_times_and_timesteps_stay_float32(run, calls, cache, precision):
    run(f"trainer.precision={precision}", steps=1)
    (call,) = calls
    assert call["timestep"].dtype == torch.float32
    assert not torch.equal(call["timestep"], call["timestep"].bfloat16().float())
    assert (call["frame_times"][:, :3] * 16).tolist() == [[0.5, 3, 7]] * 2  # any keyframes' come after these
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
    with pytest.raises(InputError, match=r"two experts.*no boundary_ratio"):
        run(f"model={tmp_path / 'other'}")
    edit_json(tmp_path / "other" / "transformer" / "config.json", in_channels=36)
    with pytest.raises(InputError, match="image-to-video"):
        run(f"model={tmp_path / 'other'}")
    for words, message in {
        ("optimizer.name=Adamm",): "optimizer Adamm: .*no attribute",
        ("optimizer.name=os.getcwd",): "not a torch optimizer",
        ("optimizer.options.beta=0.5",): "optimizer AdamW: .*beta",
        ("optimizer.options.lr=0.5",): "set optimizer.learning_rate",
        ("adapter.lora_targets=to_q,to_x",): "no linear layer's name ends in to_x",
        ("quantise=int8", "adapter.event_preset=paper"): "cannot be quantised",
        ("quantise=int8", "parallel.fsdp=true"): "cannot shard a quantised base",
        ("init=nano",): "made for nano",
    }.items():
        with pytest.raises(InputError, match=message):
            run(*words)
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
    from mev_wan.models import window as attention

    make_cache(toy_release, stock_folder, tmp_path / "cache", num_frames=33, height=16)
    windows, real = [], attention.window_attention
    monkeypatch.setattr(attention, "window_attention", lambda *args: windows.append(args[3]) or real(*args))
    overrides = f"cache={tmp_path / 'cache'}", f"out={tmp_path / 'run'}", "adapter.window=5", "trainer.max_steps=2"
    adapter = train(read_recipe("nano", [*overrides, "data.batch_size=2", "data.num_workers=0"]))
    assert {plan.frames.shape[::2] for plan in windows} == {(2, 5)}
    assert all(9 <= plan.frames.shape[1] <= 12 for plan in windows)  # with up to three keyframes

    pipe = MEVWanPipeline.from_pretrained(stock_folder)
    pipe.load_event_adapter(adapter)
    assert pipe("a hill", num_inference_steps=1, output_type="latent").method["window"] == 5


def test_a_recipe_chooses_the_optimizer_the_targets_the_timesteps_and_the_sampling_shift(run, calls):
    optimizer = "optimizer.name=SGD", "optimizer.options.momentum=0.5", "optimizer.warmup_steps=0"
    flow = "flow.distribution=logit_normal", "flow.logit_std=0.01", "flow.shift=1", "flow.sampling_shift=7"
    adapter = run(*optimizer, *flow, "adapter.lora_targets=attn1.to_v", "optimizer.weight_decay=0", steps=1)
    name, state = "blocks.0.attn1.to_v.lora_B.weight", adapter.parent / "checkpoints/step-000001/training.safetensors"
    torch.testing.assert_close(
        weights(adapter)[name], -1e-3 * load_file(state)[f"momentum_buffer/{name}"], atol=0, rtol=1e-5
    )
    assert {key for key in weights(adapter) if "lora_B" in key and "event" not in key} == {name, name.replace("0", "1")}
    assert (calls[0]["timestep"][calls[0]["timestep"] > 0] - 500).abs().max() < 10
    config = find_adapter(adapter)[1]
    assert (config.flow_shift, config.sampling.shift) == (1, 7)


def test_a_run_starts_from_an_adapter_in_that_adapters_design(run, caplog):
    first = run("adapter.event_preset=paper", "adapter.lora_rank=2", "trainer.precision=bf16-mixed", out="first")
    words = f"init={first}", "adapter.given_frames=true", "trainer.precision=bf16-mixed"
    second = run(*words, "optimizer.learning_rate=1e-30", steps=1)
    torch.testing.assert_close(weights(second), weights(first), rtol=0, atol=1e-20)
    assert find_adapter(second)[1].design == find_adapter(first)[1].design.model_copy(update={"given_frames": True})
    assert "adapter.lora_rank is 2, as in" in caplog.text


def test_a_run_goes_on_once_the_adapter_that_it_started_from_has_changed_or_gone(run):
    first = run("adapter.lora_rank=2", out="first", steps=1)
    words = f"init={first}", "optimizer.final_rate_factor=1"
    unbroken = run(*words, out="unbroken", steps=3)
    run(*words, steps=1)
    run("adapter.lora_rank=2", out="first", steps=2)
    run(*words, f"init={first}/../adapter/", steps=2)
    shutil.rmtree(first)
    torch.testing.assert_close(weights(run(*words, steps=3)), weights(unbroken), rtol=0, atol=0)
    for init, out in ((first, "new"), (first.with_name("other"), "run")):
        with pytest.raises(InputError, match="not an adapter folder"):
            run(f"init={init}", out=out)


def test_the_paper_and_the_ablations_keep_the_papers_design_and_hardware_recipes_the_default():
    for name in (path.stem for path in RECIPES.glob("*.yaml")):
        design = read_recipe(name).adapter
        is_papers = name == "paper" or name.startswith("ablation")
        expected = (None, False, False) if is_papers else (0 if name == "lora-only" else 8, True, True)
        assert (design.branch_rank, design.captions_in_text, design.given_frames) == expected, name


def test_training_over_an_int8_base_follows_training_over_the_whole_one(run, calls, stock_folder):
    pytest.importorskip("torchao")
    words = "optimizer.name=SGD", "gradient_checkpointing=true", "save_every=2"
    quantised, whole = run("quantise=int8", *words, out="int8"), run(*words)
    assert calls[0]["model"].blocks[0].ffn.net[2].weight.qdata.dtype == torch.int8
    ours, theirs = (
        torch.cat([w.flatten() for n, w in weights(a).items() if "lora_B" in n]) for a in (quantised, whole)
    )
    assert 0 < relative_error(ours, theirs) < 0.05
    MEVWanPipeline.from_pretrained(stock_folder).load_event_adapter(quantised)


def test_each_of_two_experts_learns_its_own_noise_into_one_adapter(run, calls, two_experts, monkeypatch):
    moves = []
    monkeypatch.setattr("mev_wan.training.module.move_frozen", lambda *move: moves.append(move))
    words = f"model={two_experts}", "flow.expert_steps=2", "data.batch_size=8", "adapter.given_frames=false"
    adapter = run(*words, "validation.every=4", "validation.count=2", steps=4)
    high, low = calls[0]["model"], calls[2]["model"]
    assert [call["model"] for call in calls] == [high, high, low, low, high, low]
    assert all(((call["timestep"] >= 875) == (call["model"] is high)).all() for call in calls)
    assert moves[:4] == [(low, "cpu"), (high, torch.device("cpu")), (high, "cpu"), (low, torch.device("cpu"))]

    pipe = MEVWanPipeline.from_pretrained(two_experts)
    pipe.load_event_adapter(adapter)
    for loaded, trained in ((pipe.transformer, high), (pipe.transformer_2, low)):
        torch.testing.assert_close(adapter_parameters(loaded), adapter_parameters(trained), rtol=0, atol=0)
        assert loaded.blocks[0].attn1.to_v.event_up.any()
    with pytest.raises(InputError, match="only one of its two experts"):
        run(*words, "samples.every=1")


def test_a_recipe_file_lists_callbacks_and_loggers_and_stops_early_on_the_validation_loss(run, split_cache, tmp_path):
    (recipe := tmp_path / "mine.yaml").write_text(f"""
        base: nano
        optimizer: {{learning_rate: 1.0e-30}}
        trainer:
          accumulate_grad_batches: 2
          logger:
            - {{class_path: CSVLogger, init_args: {{save_dir: {tmp_path}, name: logs}}}}
          callbacks:
            - {{class_path: EarlyStopping, init_args: {{monitor: validation_loss, patience: 2}}}}
            - class_path: lightning.pytorch.callbacks.LearningRateMonitor
    """)
    with pytest.raises(InputError, match=r"set validation\.every"):
        run(f"cache={split_cache}", recipe=recipe)
    with pytest.raises(InputError, match="this run logs fixed_noise_training_loss"):
        run("validation.every=2", recipe=recipe)
    for _ in range(2):  # the second finds it finished
        adapter = run(f"cache={split_cache}", "validation.every=2", recipe=recipe, steps=50)
    assert adapter.is_dir() and [path.name for path in adapter.parent.glob("checkpoints/*")] == ["step-000006"]
    assert len(logged(tmp_path, "validation_loss")) == 3 and logged(tmp_path, "lr-AdamW/pg1")


def test_a_run_leaves_loggers_warnings_and_random_state_as_they_were(run):
    def state():
        levels = [logging.getLogger(f"lightning.{name}").level for name in ("pytorch", "fabric")]
        return levels, list(warnings.filters), torch.get_rng_state().tolist()

    before = state()
    run(steps=1)
    assert state() == before
