"""The module and the data module in a Trainer of one's own."""

import runpy
import sys
from copy import deepcopy
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning import Trainer
from lightning.pytorch.callbacks import EarlyStopping, EMAWeightAveraging, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader

from mev_wan import InputError, MEVWanPipeline, MEVWanTransformer3DModel, add_event_branch, load_event_adapter
from mev_wan.models.adapters.settings import find_adapter
from mev_wan.nn import TemporalCrossAttention
from mev_wan.training import EventBatch, EventDataModule, EventFlowMatching
from mev_wan.training.base import move_frozen
from tests.bindings import Learned
from tests.fixtures import TEXT_DIM, random_events, stock_transformer
from tests.models.hosts.tiny import stock_model
from tests.training.runs import logged, weights

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")


@pytest.fixture
def trainer(tmp_path):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "log_every_n_steps": 1}
    return partial(Trainer, accelerator="cpu", logger=CSVLogger(tmp_path, "logs"), default_root_dir=tmp_path, **quiet)


def test_three_lines_train_what_the_command_does(cache, stock_folder, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = EventFlowMatching.from_pretrained(stock_folder)
    Trainer(max_steps=10, accelerator="cpu").fit(module, datamodule=EventDataModule(cache, batch_size=4))
    module.save_adapter("mine")
    assert module.trainer.current_epoch > 0 and module.trainer.callback_metrics["loss"] > 0
    optimizer = "optimizer.learning_rate=1e-4", "optimizer.warmup_steps=1", "optimizer.final_rate_factor=0.1"
    commands = run(*optimizer, "data.batch_size=4", "trainer.gradient_clip_val=null", steps=10)
    torch.testing.assert_close(weights(tmp_path / "mine"), weights(commands), rtol=0, atol=0)
    assert find_adapter("mine")[1] == find_adapter(commands)[1]
    MEVWanPipeline.from_pretrained(stock_folder).load_event_adapter("mine")


def test_ones_own_optimizer_loss_logger_and_callbacks_are_used_as_they_come(
    trainer, split_cache, stock_folder, tmp_path
):
    module = EventFlowMatching.from_pretrained(
        stock_folder, optimizer=partial(torch.optim.SGD, lr=0.25), loss_fn=lambda ours, _: 7 + 0 * ours.sum()
    )
    fitting = trainer(max_epochs=9, callbacks=[EarlyStopping("validation_loss", patience=1)])
    fitting.fit(module, datamodule=EventDataModule(split_cache, batch_size=64))
    assert [(type(o), o.param_groups[0]["lr"]) for o in fitting.optimizers] == [(torch.optim.SGD, 0.25)]
    assert logged(tmp_path, "loss") == logged(tmp_path, "validation_loss") == [7, 7]


def test_an_optimizer_that_is_already_made_is_used_and_a_name_is_refused():
    model = add_event_branch(stock_model("ltx"))
    made = torch.optim.SGD(model.parameters())
    assert EventFlowMatching(model, optimizer=made).configure_optimizers() is made
    with pytest.raises(InputError, match="not 'SGD'"):
        EventFlowMatching(model, optimizer="SGD")


def test_the_rate_does_not_swing_on_a_stream_of_unknown_length(trainer, cache, stock_folder):
    fitting, batch = trainer(max_epochs=1), next(iter(EventDataModule(cache).train_dataloader()))
    fitting.fit(EventFlowMatching.from_pretrained(stock_folder), (batch for _ in range(2)))
    rates = list(map(fitting.lr_scheduler_configs[0].scheduler.lr_lambdas[0], range(200)))
    assert rates == sorted(rates) and rates[-1] == 1


def test_a_whole_branch_trains_over_a_bfloat16_base_in_a_trainer_with_no_precision(trainer, cache, stock_folder):
    def fit(**precision):
        module = EventFlowMatching.from_pretrained(stock_folder, dtype=torch.bfloat16, design={"event_preset": "paper"})
        trainer(max_steps=1, **precision).fit(module, datamodule=EventDataModule(cache))
        return module.trained()

    torch.testing.assert_close(fit(), fit(precision="bf16-mixed"), rtol=0, atol=0)


def test_lightnings_own_checkpoints_hold_the_adapter_alone_and_resume_exactly(trainer, cache, stock_folder, tmp_path):
    def fit(path=None, **design):
        module = EventFlowMatching.from_pretrained(stock_folder, design=design)
        saving = ModelCheckpoint(tmp_path / str(bool(path)), "{step}", every_n_train_steps=1, save_top_k=-1)
        data = EventDataModule(cache, 8, num_workers=int(bool(path)))
        trainer(max_steps=7, callbacks=[saving]).fit(module, datamodule=data, ckpt_path=path)
        return module.trained()

    unbroken, early = fit(), tmp_path / "False" / "step=1.ckpt"
    assert len(torch.load(early, weights_only=True)["state_dict"]) == len(unbroken)
    torch.testing.assert_close(fit(early), unbroken, rtol=0, atol=0)
    with pytest.raises(InputError, match="another design"):
        fit(early, branch_rank=0)


def test_given_frames_go_in_clean_at_timestep_0_and_stay_out_of_the_loss(cache, stock_folder, calls):
    module, outputs = EventFlowMatching.from_pretrained(stock_folder), []
    module.transformer.register_forward_hook(lambda *both: outputs.append(both[2][0]))
    batch = next(iter(EventDataModule(cache, 64).train_dataloader()))
    loss = module.loss(batch)
    given, sigma = calls[0]["timestep"] == 0, calls[0]["timestep"].amax(1).view(-1, 1, 1, 1, 1) / 1000
    assert given.shape == batch.frame_times.shape and given.any()
    assert torch.equal((calls[0]["latents"] == batch.latents).all(dim=(1, 3, 4)), given)
    errors = (outputs[0] - (calls[0]["latents"] - batch.latents) / sigma).square().mean((1, 3, 4))
    torch.testing.assert_close(loss, errors[~given].mean())
    module.eval().loss(batch)
    EventFlowMatching.from_pretrained(stock_folder, design={"given_frames": False}).loss(batch)
    assert calls[1]["timestep"].ndim == calls[2]["timestep"].ndim == 1


def test_true_half_precision_leaves_the_times_alone(trainer, cache, stock_folder, calls):
    module = EventFlowMatching.from_pretrained(stock_folder)
    trainer(max_steps=1, precision="bf16-true").fit(module, EventDataModule(cache).train_dataloader())
    assert {calls[0]["frame_times"].dtype, calls[0]["events"].spans.dtype, calls[0]["timestep"].dtype} == {
        torch.float32
    }


def test_another_models_cache_and_unknown_options_are_refused(trainer, cache):
    with pytest.raises(InputError, match="VAE or text encoder of nano"):
        trainer(max_steps=1).fit(EventFlowMatching.from_pretrained("nano", "nano"), datamodule=EventDataModule(cache))
    with pytest.raises(InputError, match="shfit"):
        EventFlowMatching.from_pretrained("nano", shfit=3)


def test_a_resting_expert_keeps_only_its_adapter_on_the_card(two_experts):
    module = EventFlowMatching.from_pretrained(two_experts)
    assert {*module.parameters()} == {*module.trained().values()}  # all that Lightning moves
    move_frozen(resting := module.experts[1], "meta")
    assert all(tensor.is_meta != tensor.requires_grad for tensor in (*resting.parameters(), *resting.buffers()))


def test_the_ltx_example_learns_to_read_its_events_and_saves_an_adapter(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train_ltx.py", str(tmp_path / "adapter")])
    names = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_ltx.py"))
    module, batch = names["module"].eval(), next(iter(names["validation"])) | {"seed": 0}
    loss = module.loss(batch)
    swapped = batch["events"]._replace(tokens=batch["events"].tokens.flip(1))
    assert names["after"][0]["validation_loss"] < 0.5 * names["before"][0]["validation_loss"]
    assert module.loss(batch | {"events": swapped}) > 1.5 * loss
    again = EventFlowMatching(load_event_adapter(add_event_branch(names["base"]), tmp_path / "adapter"))
    assert again.eval().loss(batch) == loss


@pytest.mark.parametrize("kind", ["wan", "ltx2", "sana", "cosmos", "hunyuan", "mochi"])
def test_other_hosts_train_from_a_plain_batch(trainer, kind):
    model = add_event_branch(stock_model(kind), lora_rank=2)
    events, times = random_events()
    batch = {"latents": torch.randn(2, 4, 6, 4, 4), "text": events.tokens[:, 0], "events": events, "frame_times": times}
    batch |= {"pooled_projections": torch.randn(2, 8)} if kind == "hunyuan" else {}
    module = EventFlowMatching(model, drop_conditions=0)
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    trainer(max_steps=2, precision="bf16-mixed").fit(module, DataLoader([batch] * 2, batch_size=None))
    changed = {name for name, weight in model.named_parameters() if not torch.equal(weight, before[name])}
    assert all(".event_" in name for name in changed) and any(name.endswith(".gate") for name in changed)


def test_a_branch_from_from_wan_is_trained_alone_and_saved(tmp_path):
    module = EventFlowMatching(MEVWanTransformer3DModel.from_wan(stock_transformer()))
    events, times = random_events()
    module.loss(EventBatch(torch.randn(2, 16, 6, 2, 4), torch.randn(2, 7, 24), events, times)).backward()
    assert {".event_attn" in name for name, w in module.transformer.named_parameters() if w.grad is not None} == {True}
    module.save_adapter(tmp_path / "adapter")
    assert load_event_adapter(stock_transformer(), tmp_path / "adapter").event_adapter.design.branch_rank == 8


class Denoiser(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = torch.nn.Linear(4, 16).requires_grad_(False), torch.nn.BatchNorm1d(24)
        self.attend, self.head = TemporalCrossAttention(16, 2, TEXT_DIM, rerope=Learned()), torch.nn.Linear(16, 4)
        self.gate = torch.nn.Parameter(torch.ones(1))  # not one of ours


def predict(model, noisy, timestep, text, text_mask, events, frame_times):
    assert timestep.ndim == 1 and text is None
    x = model.norm(model.embed(noisy.flatten(2).mT))
    return model.gate * model.head(x + model.attend(x, events, frame_times)).mT.reshape(noisy.shape)


@pytest.mark.parametrize("lightnings", [False, True])
def test_any_module_trains_and_resumes_exactly_with_either_moving_average(trainer, tmp_path, caplog, lightnings):
    batches = [EventBatch(torch.randn(2, 4, 6, 2, 2), None, *random_events(), seed=n) for n in range(2)]

    def fit(path=None):
        torch.manual_seed(0)
        options = {"optimizer": partial(torch.optim.Adam, lr=0.01), "ema_decay": None if lightnings else 0.5}
        module = EventFlowMatching(Denoiser(), predict=predict, **options)
        callbacks = [ModelCheckpoint(tmp_path / str(bool(path)), "{step}", save_top_k=-1)]
        callbacks += [EMAWeightAveraging(decay=0.5)] * lightnings
        trainer(max_epochs=2, callbacks=callbacks).fit(module, DataLoader(batches, batch_size=None), ckpt_path=path)
        with module.averaged():
            return deepcopy(module.transformer.state_dict())

    torch.manual_seed(0)
    before, unbroken = Denoiser().state_dict(), fit()
    assert {name.split(".")[-2] for name in before if torch.equal(before[name], unbroken[name])} == {"embed", "rerope"}
    assert before["attend.rerope.turns"] != unbroken["attend.rerope.turns"] and "keyframes" not in caplog.text
    torch.testing.assert_close(fit(tmp_path / "False" / "step=2.ckpt"), unbroken, rtol=0, atol=0)
    last = tmp_path / "False" / "step=4.ckpt"
    with (again := EventFlowMatching.load_from_checkpoint(last, transformer=Denoiser(), predict=predict)).averaged():
        torch.testing.assert_close(again.transformer.state_dict(), unbroken, rtol=0, atol=0)
    assert again.rate_factors() == {again.transformer.attend.gate: 20}


def test_the_average_is_what_is_saved_inside_averaged_and_in_a_validation(trainer, split_cache, stock_folder, tmp_path):
    module = EventFlowMatching.from_pretrained(stock_folder, ema_decay=0.9)
    saving = LambdaCallback(on_validation_epoch_end=lambda *_: module.save_adapter(tmp_path / "validating"))
    data, once = EventDataModule(split_cache), {"max_epochs": 1, "limit_train_batches": 3, "num_sanity_val_steps": 0}
    (fitting := trainer(callbacks=[saving], **once)).fit(module, datamodule=data)
    live = deepcopy(module.trained())
    module.save_adapter(tmp_path / "after")
    with module.averaged():
        trainer().validate(module, datamodule=data, verbose=False)
        module.save_adapter(tmp_path / "inside")
        fitting.save_checkpoint(tmp_path / "inside.ckpt")
    loaded = EventFlowMatching.load_from_checkpoint(tmp_path / "inside.ckpt")
    torch.testing.assert_close(loaded.trained(), live, rtol=0, atol=0)
    loaded.save_adapter(tmp_path / "loaded")
    average = weights(tmp_path / "after")
    assert any(not torch.equal(weight, average[name]) for name, weight in live.items())
    for folder in ("validating", "inside", "loaded"):
        torch.testing.assert_close(weights(tmp_path / folder), average, rtol=0, atol=0)

    with pytest.raises(ZeroDivisionError):
        trainer(callbacks=[LambdaCallback(on_validation_epoch_end=lambda *_: 1 / 0)]).validate(module, datamodule=data)
    torch.testing.assert_close(module.trained(), live, rtol=0, atol=0)


def test_a_module_of_ones_own_is_told_what_it_lacks(tmp_path):
    batch = EventBatch(torch.randn(2, 4, 6, 2, 2), None, *random_events())
    for call, message in (
        (lambda: EventFlowMatching(Denoiser()), "give `predict`"),
        (lambda: EventFlowMatching(Denoiser(), predict=predict).save_adapter(tmp_path), "save its state_dict"),
        (
            lambda: EventFlowMatching(Denoiser(), predict=lambda _, x, *__: x[:, :1]).loss(batch),
            r"is \[2, 1, 6, 2, 2\]",
        ),
    ):
        with pytest.raises(InputError, match=message):
            call()


@pytest.mark.parametrize("training", [True, False])
def test_a_loss_gets_one_layout_with_sigma_and_the_conditioning_frames(cache, stock_folder, calls, training):
    batch, seen = next(iter(EventDataModule(cache, 64).train_dataloader())), {}

    def loss(loss_fn):
        return EventFlowMatching.from_pretrained(stock_folder, loss_fn=loss_fn).train(training).loss(batch)

    def own(prediction, target, sigma, conditioning):
        seen.update(error=prediction - target, sigma=sigma, conditioning=conditioning)
        return seen["error"].square().mean() / (~conditioning).float().mean()

    torch.testing.assert_close(loss(own), loss(mse_loss))
    timestep = calls[0]["timestep"].view(len(batch.latents), 1, -1, 1, 1).expand(-1, -1, 3, -1, -1)
    assert seen["error"].shape == batch.latents.shape and seen["conditioning"].any() == training
    assert torch.equal(seen["conditioning"], timestep == 0)
    assert torch.equal(seen["conditioning"], (seen["error"] == 0).all((1, 3, 4), keepdim=True))
    torch.testing.assert_close(seen["sigma"], timestep.amax(2, keepdim=True) / 1000)
    for two_arguments in (torch.dist, lambda a, b, sigma=1.0: sigma * (a - b).norm()):
        torch.testing.assert_close(loss(two_arguments), seen["error"].norm())
    torch.testing.assert_close(loss(torch.nn.L1Loss(reduction="sum")), seen["error"].abs().sum())


def test_a_checkpoint_loads_with_its_design_average_and_videos_and_into_no_other(
    trainer, cache, stock_folder, tmp_path
):
    design = {"lora_rank": 4, "lora_alpha": 32, "event_preset": "learned(width=0.4)"}

    def fit(path=None, **changes):
        module = EventFlowMatching.from_pretrained(stock_folder, design=design | changes, ema_decay=0.5, shift=2)
        saving = ModelCheckpoint(tmp_path / str(bool(path)), "{step}", every_n_train_steps=1, save_top_k=-1)
        trainer(max_steps=3, callbacks=[saving]).fit(module, datamodule=EventDataModule(cache, 2), ckpt_path=path)
        return module

    first, last = (tmp_path / "False" / f"step={n}.ckpt" for n in (1, 3))
    (module := fit()).save_adapter(tmp_path / "unbroken")
    assert weights(tmp_path / "unbroken")["rerope.turns"] not in (8, module.transformer.rerope.turns)
    for name, other in (("resumed", fit(first)), ("loaded", EventFlowMatching.load_from_checkpoint(last))):
        other.save_adapter(tmp_path / name)
        torch.testing.assert_close(weights(tmp_path / name), weights(tmp_path / "unbroken"), rtol=0, atol=0)
        assert find_adapter(tmp_path / name)[1].model_dump() == find_adapter(tmp_path / "unbroken")[1].model_dump()
    for key, value in (("lora_alpha", 64), ("event_preset", "learned(width=0.5)")):
        with pytest.raises(InputError, match=f"another design: its {key} is"):
            fit(first, **{key: value})
        with pytest.raises(InputError, match=f"another design: its {key} is"):
            EventFlowMatching.load_from_checkpoint(last, design=design | {key: value})

    torch.save({k: v for k, v in torch.load(last).items() if k != "mev_wan"}, older := tmp_path / "older.ckpt")
    EventFlowMatching.load_from_checkpoint(older, model=stock_folder, design=design)
    with pytest.raises(InputError, match=r"lora_alpha is 32, and not 4"):
        EventFlowMatching.load_from_checkpoint(
            older, model=stock_folder, design={"lora_rank": 4, "event_preset": "learned"}
        )


def test_lightnings_average_and_a_binding_set_by_hand_are_refused_before_a_step(
    trainer, cache, stock_folder, run, calls
):
    module, data = EventFlowMatching.from_pretrained(stock_folder), EventDataModule(cache)
    with pytest.raises(InputError, match="ema_decay"):
        trainer(max_steps=1, callbacks=[EMAWeightAveraging()]).fit(module, datamodule=data)
    with pytest.raises(InputError, match="ema_decay"):
        run('trainer.callbacks=[{"class_path": "EMAWeightAveraging"}]')
    module.transformer.rerope = Learned()
    with pytest.raises(InputError, match="Learned cannot be stored"):
        trainer(max_steps=1).fit(module, datamodule=data)
    with pytest.raises(InputError, match="unknown binding 'mine'"):
        run("adapter.event_preset=mine")
    with pytest.raises(InputError, match="learned needs a new adapter"):
        EventFlowMatching.from_pretrained("nano", "nano", design={"event_preset": "learned"})
    assert not calls
