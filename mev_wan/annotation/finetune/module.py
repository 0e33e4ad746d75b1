"""The Lightning module: the language model learns the answers, under a frozen vision tower and projector."""

import shutil
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from mev_wan.annotation.finetune.batches import AnswerBatch
from mev_wan.annotation.finetune.recipe import SegmenterRecipe
from mev_wan.errors import InputError
from mev_wan.files.atomic import atomic_path
from mev_wan.files.stored import write_stored
from mev_wan.training.engine.module import PartlyFrozenModule
from mev_wan.training.engine.sharding import gathered, shard
from mev_wan.vlm.local.model import BUDGET_FILE, TEXT_FILES, FrameBudget


class SegmenterTuning(PartlyFrozenModule):
    def __init__(self, network: Any, recipe: SegmenterRecipe) -> None:
        super().__init__(recipe.optimizer)
        self.network, self.recipe = network, recipe
        language_model = network.get_decoder()
        if language_model in (network, network.base_model):
            raise InputError(f"{recipe.model}: its language model cannot be told from its vision tower")
        network.requires_grad_(False).train()
        language_model.requires_grad_(True)
        network.get_output_embeddings().requires_grad_(True)
        if recipe.gradient_checkpointing:
            language_model.activation_checkpointing_enable()

    def trained(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.network.named_parameters() if weight.requires_grad}

    def configure_model(self) -> None:
        shard(self.network, self.network.get_decoder().layers, self.device_mesh)

    def loss(self, batch: AnswerBatch) -> Tensor:
        """The mean over the answer's tokens. No other position's logits are computed."""
        logits = self.network(**batch.inputs, logits_to_keep=len(batch.answer), use_cache=False).logits
        return cross_entropy(logits[0].float(), batch.answer)

    def validation_step(self, batch: AnswerBatch, batch_idx: int = 0) -> None:
        self.log("validation_loss", self.loss(batch), batch_size=1, sync_dist=True)

    def save_model(self, folder: Path, base: Path) -> None:
        """A transformers folder. The base's tokenizer and processor files are copied, as `Chat` loads only some."""
        untied = dict(self.network.named_parameters()) | dict(self.network.named_buffers())
        weights = {name: tensor for name, tensor in self.network.state_dict().items() if name in untied}
        weights = gathered(weights, self.trainer.is_global_zero)
        if not self.trainer.is_global_zero:
            return
        with atomic_path(folder, durable=True) as draft:
            draft.mkdir()
            for path in (path for pattern in TEXT_FILES for path in base.glob(pattern)):
                if not path.name.endswith(".index.json"):
                    shutil.copyfile(path, draft / path.name)
            self.network.save_pretrained(draft, state_dict=weights)
            data = self.recipe.data
            write_stored(draft / BUDGET_FILE, FrameBudget(max_frames=data.max_frames, max_side=data.max_side))
            for file in draft.glob("*.safetensors"):  # safetensors makes them private, whatever the umask
                shutil.copymode(draft / BUDGET_FILE, file)
