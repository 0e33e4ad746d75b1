"""The Lightning module: flow matching on a video transformer's adapter, or on a model of one's own."""

import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Literal, Self

import torch
import torch.distributed as dist
from lightning import Callback
from lightning.pytorch.plugins import TorchCheckpointIO
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torch.optim import Optimizer
from torchmetrics import MeanMetric

from mev_wan.errors import InputError, checked
from mev_wan.files.content import first_change
from mev_wan.models.adapters.bindings import check_bindings
from mev_wan.models.adapters.settings import AdapterConfig, AdapterDesign, find_adapter, video_mark
from mev_wan.models.adapters.weights import (
    EXPERT_PREFIXES,
    PROBE,
    adapter_of,
    adapter_parameters,
    add_adapter,
    base_probe,
    config_of,
    load_adapter,
    save_adapter,
)
from mev_wan.models.folder import ModelFolder
from mev_wan.models.hosts import predict_flow, save_event_adapter
from mev_wan.models.hosts.descriptions import host_of
from mev_wan.models.window import TimeWindow
from mev_wan.nn import LowRankEventAttention, TemporalCrossAttention
from mev_wan.training.base import check_cache, check_dense, load_experts, move_frozen, working_dtype_of
from mev_wan.training.batch import EventBatch
from mev_wan.training.data import EventDataModule
from mev_wan.training.engine.callbacks import MovingAverage, refuse_weight_averaging
from mev_wan.training.engine.module import PartlyFrozenModule
from mev_wan.training.engine.recipes import OptimizerSettings
from mev_wan.training.engine.sharding import gathered, shard
from mev_wan.training.flow import FlowSample, flow_loss, sample_flow, sample_given_frames, with_clean_frames
from mev_wan.training.recipe import GATE_RATE_FACTOR, FlowSettings

CHECKPOINT_KEY = "mev_wan"

logger = logging.getLogger(__name__)


class EventFlowMatching(PartlyFrozenModule):
    """Trains the adapter of any flow-matching host that has one, or of Wan2.2's two experts. It logs "loss".

    `optimizer` is a torch optimizer, or a function from the trained weights to one; it gets no schedule. `loss_fn` is
    as in `flow_loss`. With `predict`, which has `predict_flow`'s arguments, the model may be any module: if it has no
    adapter, all weights that require a gradient train. Other keywords are a recipe's `flow` keys, such as `shift`.
    """

    def __init__(
        self,
        transformer: nn.Module,
        transformer_2: nn.Module | None = None,
        *,
        boundary_ratio: float = 0,  # the σ below which `transformer_2` works
        optimizer: Callable[[list[nn.Parameter]], Any] | Optimizer | OptimizerSettings | None = None,
        loss_fn: Callable[..., Tensor] = mse_loss,
        predict: Callable[..., Tensor] | None = None,
        ema_decay: float | None = None,  # validate and save a moving average of the trained weights
        context_parallel: int = 1,
        **flow: Any,
    ) -> None:
        super().__init__(optimizer if isinstance(optimizer, OptimizerSettings) else None)
        self.own_optimizer = None if isinstance(optimizer, OptimizerSettings) else optimizer
        if not (callable(optimizer) or isinstance(optimizer, Optimizer | OptimizerSettings | None)):
            raise InputError(f"optimizer must be one, or make one, as partial(SGD, lr=0.1) does; not {optimizer!r}")
        self.flow, self.loss_fn, self.context_parallel = checked(FlowSettings, flow), loss_fn, context_parallel
        check_dense("this transformer", getattr(getattr(transformer, "config", None), "sparse_attention", None))
        if ema_decay is not None and not 0 < ema_decay < 1:
            raise InputError(f"`ema_decay` must be between 0 and 1, not {ema_decay}")
        self.average = MovingAverage(ema_decay, self.trained) if ema_decay else None
        self.predict: Callable[..., Tensor] = predict or predict_flow
        self.has_adapter = (adapter := adapter_of(transformer)) is not None
        if not self.has_adapter and (predict is None or transformer_2 is not None):
            raise InputError("this model has no event branch: call add_event_branch, or give `predict` for your own")
        self.design = adapter.design if adapter else AdapterDesign(given_frames=False)
        self.strict_loading = not self.has_adapter
        only_ours = self.design.given_frames or self.design.window or context_parallel > 1
        if only_ours and host_of(transformer).add_adapter is None:
            raise InputError("given_frames, window and context_parallel need an MEVWanTransformer3DModel")
        if transformer_2 is not None and not 0 < boundary_ratio < 1:
            raise InputError("two experts need their pipeline's boundary_ratio")
        self.experts: list[Any] = [transformer] if transformer_2 is None else [transformer, transformer_2]
        self.sigmas = [(boundary_ratio, 1.0), (0.0, boundary_ratio)]
        self._probes: dict[str, Tensor] = {}
        for prefix, expert in zip(EXPERT_PREFIXES, self.experts if self.has_adapter else (), strict=False):
            self._probes[prefix + PROBE] = base_probe(expert)  # before the base is sharded or cast
            expert.train().requires_grad_(False)
            for weight in adapter_parameters(expert).values():
                weight.requires_grad_().data = weight.data.float()  # small updates vanish in bfloat16
        if transformer_2 is None:
            self.transformer = transformer
        else:  # Lightning moves every submodule to the card, and only the expert at work belongs there
            self.adapters = nn.ParameterList(self.trained().values())
        self._on_card: tuple[int, torch.device] | None = None
        self._validated_expert = 0
        # The mean in `self.log` is wrong where the ranks' counts differ. A NaN must show, and not be dropped.
        self.validation_mean = MeanMetric(nan_strategy=torch.nan)
        self.base: ModelFolder | None = None
        self.adapter_config: AdapterConfig | None = None
        self._loading: dict[str, Any] = {}  # `from_pretrained`'s arguments, for checkpoints

    @classmethod
    def from_pretrained(
        cls,
        model: str | Path | ModelFolder,
        adapter: str | Path | None = None,
        *,
        design: AdapterDesign | Mapping[str, Any] | None = None,
        dtype: torch.dtype = torch.float32,
        quantise: Literal["int8"] | None = None,
        gradient_checkpointing: bool = True,
        keep_attention: bool = True,
        seed: int = 0,
        **options: Any,
    ) -> Self:
        """A Wan model ("nano", a folder or a Hub repo) with a new adapter of this `design`, or with `adapter`.

        `dtype` and `quantise` are the frozen base's. Other keywords go to the constructor.
        """
        base = model if isinstance(model, ModelFolder) else ModelFolder.find(model)
        folder, start = (None, None) if adapter is None else find_adapter(adapter)
        design = starting_design(checked(AdapterDesign, design or {}), start)
        if quantise and design.branch_rank is None and design.event_preset != "flat":
            raise InputError(
                "a full-rank event branch is a copy of the base's weights, so the base cannot be quantised"
            )
        if folder and start:
            start.check_shape(folder, base.name, base.config("transformer"))

        def add(expert: Any, _: AdapterDesign) -> None:
            add_adapter(expert, design)
            for weight in adapter_parameters(expert).values():
                weight.data = weight.data.float()  # before an adapter's weights are copied in

        with torch.random.fork_rng(devices=[]):
            experts = load_experts(base, dtype, quantise, gradient_checkpointing, keep_attention)
            torch.default_generator.manual_seed(seed)
            if folder and start:
                load_adapter(experts, folder, start, base.name, add=add)
            else:
                for expert in experts:
                    add(expert, design)
        options["shift"] = options.get("shift") or base.info.scheduler_shift
        ratio = base.config("")["boundary_ratio"] if len(experts) == 2 else 0
        module = cls(*experts, boundary_ratio=ratio, **options)
        module.base, module._loading = base, {"model": base.name, "dtype": dtype, "quantise": quantise}
        sampling = start.sampling if start else None
        module.adapter_config = config_of(experts[0], base.name, flow_shift=options["shift"], sampling=sampling)
        return module

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, map_location: Any = "cpu", **options: Any) -> Self:  # type: ignore[override]
        """Keywords go to `from_pretrained`, over the saved ones. A module made otherwise needs its `transformer`.

        Functions are not saved, so give `loss_fn`, `predict` and `optimizer` again.
        """
        options.pop("weights_only", None)
        checkpoint = TorchCheckpointIO().load_checkpoint(checkpoint_path, map_location, weights_only=True)
        saved = checkpoint.get(CHECKPOINT_KEY, {})
        options = saved.get("options", {}) | options
        if "transformer" in options:
            module = cls(**options)
        elif "model" in (options := saved.get("loading", {}) | options):
            module = cls.from_pretrained(**{"design": saved.get("design")} | options)
        else:
            raise InputError(f"{checkpoint_path}: it does not name its base, so give `model` or `transformer`")
        module.on_load_checkpoint(checkpoint)
        module.load_state_dict(checkpoint["state_dict"], strict=module.strict_loading)
        if module.average:
            module.average.load_state_dict(checkpoint.get("callbacks", {}).get(module.average.state_key, {}))
        return module

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        options = self.flow.model_dump() | {"ema_decay": self.average and self.average.decay}
        saved = checkpoint[CHECKPOINT_KEY] = {"options": options, "loading": self._loading}
        if self.has_adapter:
            check_bindings(*self.experts)
            super().on_save_checkpoint(checkpoint)
            saved["design"] = self.design.model_dump(mode="json")
            saved["adapter"] = self.adapter_config and self.adapter_config.model_dump(mode="json")

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved, design = checkpoint.get(CHECKPOINT_KEY, {}), self.design
        if not self.has_adapter:
            return
        super().on_load_checkpoint(checkpoint)
        # A checkpoint with no design is from a release in which alpha was 32 unless it was set.
        was = saved.get("design") or ({} if "lora_alpha" in design.model_fields_set else {"lora_alpha": 32})
        now = design.model_dump(mode="json", exclude={"keyframes"} if design.lora_rank else {"keyframes", "lora_alpha"})
        if key := first_change({key: was.get(key, value) for key, value in now.items()}, now):
            raise InputError(f"this checkpoint is of another design: its {key} is {was[key]}, and not {now[key]}")
        if not was.get("keyframes", True):
            self._without_keyframes()
        if (config := self.adapter_config) and saved.get("adapter"):
            earlier = checked(AdapterConfig, saved["adapter"])
            config.trained_on = sorted({*(config.trained_on or ()), *(earlier.trained_on or ())}) or None
            config.sampling = config.sampling or earlier.sampling

    def use_cache(self, data: EventDataModule) -> None:
        """Check that the cache is this model's, and record its videos and their size in the adapter."""
        if (self.design.event_preset == "flat") != (data.batches.prompt == "flat"):
            raise InputError('the "flat" event preset and the data module\'s prompt="flat" go together')
        if self.base is not None and self.adapter_config is not None:
            check_cache(self.base, data.cache, data.manifest)
            config = self.adapter_config
            config.trained_on = sorted({*map(video_mark, data.video_names), *(config.trained_on or ())})
            config.sampling = data.manifest.settings

    def save_adapter(self, folder: str | Path) -> None:
        """Write a new folder that `load_event_adapter` takes. Call it on every rank; the first writes."""
        if not self.has_adapter:
            raise InputError("this model has no adapter: save its state_dict, or one of Lightning's checkpoints")
        check_bindings(*self.experts)
        if self.adapter_config is None and (len(self.experts) > 1 or self.device_mesh is not None):
            raise InputError("to save two experts or a sharded model, make the module with from_pretrained")
        first = not dist.is_initialized() or dist.get_rank() == 0
        with self.averaged():
            weights = gathered(self.trained(), first)
            if first and self.adapter_config is not None:
                save_adapter(Path(folder).expanduser(), *self.adapter_files(weights))
            elif first:
                save_event_adapter(self.transformer, folder)

    def averaged(self) -> AbstractContextManager[None]:
        """Within this, the model has the moving average of its weights, if there is one."""
        return self.average.applied() if self.average else nullcontext()

    def adapter_files(self, weights: dict[str, Tensor]) -> tuple[AdapterConfig, dict[str, Tensor]]:
        """The settings and the tensors of an adapter with these trained weights."""
        assert self.adapter_config is not None and self.base is not None
        config = self.adapter_config.model_copy()
        if self.flow.sampling_shift:
            config.sampling = (config.sampling or self.base.info.sampling).replace(shift=self.flow.sampling_shift)
        return config, weights | self._probes

    def loss(self, batch: Any) -> Tensor:
        """In validation, no prompt is dropped and there are no conditioning frames."""
        batch = EventBatch.of(batch)
        latents, flow, given, expert = batch.latents, self.flow, None, self._expert_at_work()
        generator = None if batch.seed is None else torch.Generator(latents.device).manual_seed(batch.seed)
        logit = flow.logit_mean, flow.logit_std
        sample = sample_flow(latents, flow.shift or 1, generator, flow.distribution, logit, self.sigmas[expert])
        draws = torch.rand(len(latents), generator=generator, device=latents.device, dtype=torch.float32)
        kept = draws >= (flow.drop_conditions if self.training else 0)
        if self.design.keyframes and self.training and batch.keyframes is None and latents.shape[2] > 1:
            logger.warning(
                "The adapter will take no keyframes: its data has no pictures. `mev-wan prepare` adds them to a cache"
            )
            self._without_keyframes()
        if self.design.given_frames and self.training:
            given = sample_given_frames(latents, generator)
            sample = with_clean_frames(sample, latents, given)
        # A base in half precision under float32 trained weights needs autocast, whatever the Trainer's precision.
        device, dtype = latents.device.type, working_dtype_of(self.experts[expert])
        mixed = dtype.itemsize == 2 and not torch.is_autocast_enabled(device)
        with torch.autocast(device, dtype) if mixed else nullcontext():
            prediction = self._predict(self.experts[expert], sample, batch, kept, dtype).float()
        return flow_loss(self.loss_fn, prediction, sample, given)

    def _without_keyframes(self) -> None:
        for adapter in filter(None, (self.adapter_config, *map(adapter_of, self.experts))):
            adapter.design = self.design = self.design.model_copy(update={"keyframes": False})

    def _predict(self, model: Any, sample: FlowSample, batch: EventBatch, kept: Tensor, dtype: torch.dtype) -> Tensor:
        """A sample that is not `kept` is exactly guidance's unconditional pass: the empty prompt, and no events."""
        text, mask, times = batch.text, batch.text_mask, batch.frame_times
        if text is not None and batch.empty_text is not None:
            text = torch.where(kept[:, None, None], text, batch.empty_text)
        if mask is not None and batch.empty_text_mask is not None:
            mask = torch.where(kept[:, None], mask, batch.empty_text_mask)
        every = None if self.design.event_preset == "flat" else batch.events
        events = None if every is None else every.keep(kept)
        more = dict(batch.more)
        if self.design.window:  # a dropped sample keeps its window's anchors, as both of guidance's passes do
            more["self_attention"] = TimeWindow.anchored(self.design.window, every, times)
        if self.design.keyframes and self.training and batch.keyframes is not None and batch.keyframes.positions:
            latents, positions, seconds = batch.keyframes
            more["keyframes"], times = (latents.to(dtype), positions), torch.cat([times, seconds], 1)
        text = None if text is None else text.to(dtype)
        return self.predict(model, sample.noisy.to(dtype), sample.timestep, text, mask, events, times, **more)

    def _expert_at_work(self) -> int:
        """Two experts take turns, and the other waits in main memory. Each gets half of the validation samples."""
        if len(self.experts) == 1:
            return 0
        expert = self.global_step // self.flow.expert_steps % 2 if self.training else self._validated_expert
        if self._on_card != (expert, self.device):
            move_frozen(self.experts[1 - expert], "cpu")
            move_frozen(self.experts[expert], self.device)
            self._on_card = expert, self.device
        return expert

    def validation_step(self, batch: Any, batch_idx: int = 0) -> None:
        self._validated_expert = int(2 * batch_idx >= sum(self.trainer.num_val_batches or [1]))
        data = getattr(self.trainer, "datamodule", None)
        name = getattr(data, "validation_metric", "validation_loss")
        batch = EventBatch.of(batch)
        self.validation_mean.update(self.loss(batch), len(batch.latents) * batch.counts)
        self.log(name, self.validation_mean, prog_bar=True)

    def trained(self) -> dict[str, nn.Parameter]:
        if not self.has_adapter:
            return {name: weight for name, weight in self.transformer.named_parameters() if weight.requires_grad}
        pairs = zip(EXPERT_PREFIXES, self.experts, strict=False)
        return {prefix + name: w for prefix, expert in pairs for name, w in adapter_parameters(expert).items()}

    def gates(self) -> list[nn.Parameter]:
        layers = (layer for expert in self.experts for layer in expert.modules())
        return [layer.gate for layer in layers if isinstance(layer, LowRankEventAttention | TemporalCrossAttention)]

    def rate_factors(self) -> dict[Tensor, float]:
        return dict.fromkeys(self.gates(), getattr(self.optimizer_settings, "gate_rate_factor", GATE_RATE_FACTOR))

    def configure_callbacks(self) -> list[Callback]:
        if self.has_adapter:
            refuse_weight_averaging(self.trainer)
        return [self.average] if self.average else []

    def configure_optimizers(self) -> Any:
        if callable(self.own_optimizer):
            return self.own_optimizer(list(self.trained().values()))
        return self.own_optimizer or super().configure_optimizers()

    def setup(self, stage: str) -> None:
        if stage == "fit" and isinstance(data := getattr(self.trainer, "datamodule", None), EventDataModule):
            self.use_cache(data)

    def on_train_start(self) -> None:
        check_bindings(*self.experts)

    def configure_model(self) -> None:
        if self.device_mesh is not None and len(self.experts) > 1:
            raise InputError("two experts cannot be sharded: train them with DDP")
        if self.context_parallel > 1:  # neighbouring ranks share each sample's tokens
            group = dist.new_subgroups(self.context_parallel)[0]
            for expert in self.experts:
                expert.enable_context_parallel(group)
        model = self.experts[0]
        shard(model, host_of(model).all_blocks(model) if self.has_adapter else (), self.device_mesh)


def starting_design(asked: AdapterDesign, start: AdapterConfig | None) -> AdapterDesign:
    """An adapter to start from keeps its design. Only the choices that add no weights can change."""
    if start is None:
        return asked
    if new := set(asked.other_bindings) - {start.design.event_preset, start.design.text_binding}:
        raise InputError(f"an adapter to start from keeps its own binding, so {min(new)} needs a new adapter")
    chosen = asked.model_dump(include={"given_frames", "keyframes", "window"}, exclude_unset=True, exclude_none=True)
    return AdapterDesign.model_validate(start.design.model_dump() | chosen)
