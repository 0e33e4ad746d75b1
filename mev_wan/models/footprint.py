"""The least memory that a video takes, from a model's configs and its weights' headers. It counts only tensors that
must exist together, so the real peak is higher."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mev_wan.models.folder import ModelFolder
from mev_wan.models.latents import PIECE
from mev_wan.models.sampling import Sampling, VideoGrid
from mev_wan.stored import open_tensors

TILE = 256  # diffusers' tiles, in pixels
FLOAT32 = 4
_DTYPE_NAMES = {2: "BF16", 4: "F32"}
_NOT_LOADED = ("decoder.", "lm_head.", "encoder.embed_tokens.")  # of a T5 file: its other half, and a tied copy


class Weights(NamedTuple):
    total: int
    converted: int  # the rest can stay mapped from its file, and so needs no RAM of its own
    largest: int  # tensor


@dataclass(frozen=True)
class Footprint:
    transformer: dict[str, Any]  # configs
    vae: dict[str, Any]
    weights: dict[str, Weights]  # by component
    item_size: int  # of the transformer's dtype

    @classmethod
    def of(cls, model: ModelFolder, item_size: int) -> "Footprint":
        root = model.fetch()
        sizes = {"text_encoder": item_size, "transformer": item_size, "transformer_2": item_size, "vae": FLOAT32}
        weights = {part: _weights(root / part, size) for part, size in sizes.items()}
        return cls(model.config("transformer"), model.config("vae"), weights, item_size)

    @property
    def grid(self) -> VideoGrid:
        return VideoGrid.from_configs(self.vae, self.transformer)

    def denoising(self, settings: Sampling, on_gpu: bool, compiled: bool = False) -> int:
        """A block's feed-forward layer is the peak, with dense and with windowed self-attention."""
        grid, config = self.grid, self.transformer
        patches = (settings.height // grid.height_step) * (settings.width // grid.width_step)
        dim, hidden = config["num_attention_heads"] * config["attention_head_dim"], config["ffn_dim"]
        # The patches, the block's input, its running sum and that sum's norm; the hidden layer, and its GELU,
        # which a GPU may apply as it writes the product.
        channels = 3 * dim + hidden if compiled else 4 * dim + (1 if on_gpu else 2) * hidden
        return grid.latent_frames(settings.num_frames) * patches * channels * self.item_size

    def decoding(self, settings: Sampling, tiled: bool, on_gpu: bool) -> int:
        """The decoder takes one latent frame at a time, and each convolution keeps its last two frames of input."""
        config, grid, whole = self.vae, self.grid, settings.height * settings.width
        at_work = min(settings.height, TILE) * min(settings.width, TILE) if tiled else whole
        base = config.get("decoder_base_dim") or config.get("base_dim", 96)
        widths = [base * factor for factor in reversed(config.get("dim_mult", [1, 2, 4, 4]))]
        cell = config.get("scale_factor_spatial", 8) ** 2
        stages = [channels * 4**level / cell for level, channels in enumerate(widths)]  # values for each pixel
        convolutions = 2 * (config.get("num_res_blocks", 2) + 1) - 1  # a stage's first may be narrower
        kept = min(2, grid.latent_frames(settings.num_frames)) * convolutions * sum(stages)
        kept *= at_work if on_gpu else whole  # the other tiles' caches wait in RAM
        # In the last stage: a shortcut, a convolution's input, its padded copy and its output.
        convolving = (4 * min(grid.frame_stride, settings.num_frames) + 2) * stages[-1] * at_work
        piece = 3 * whole * min(grid.frame_stride * (PIECE - 1) + 1, settings.num_frames)
        return int(FLOAT32 * (kept + max(convolving, 2 * piece)))

    def on_gpu(self, denoising: int, decoding: int, offload: str | None) -> int:
        """The peak of a whole run, given its two phases' own needs."""
        totals = {part: weights.total for part, weights in self.weights.items()}
        if offload is None:
            return sum(totals.values()) + max(denoising, decoding)
        if offload == "model":
            return max(totals["text_encoder"], totals["transformer"] + denoising, totals["vae"] + decoding)
        resident = totals["vae"] if offload == "group" else 0
        return resident + max(self.weights["text_encoder"].largest, denoising, decoding)

    @property
    def in_ram(self) -> int:
        """The weights pass through RAM on their way to any device."""
        return sum(weights.converted for weights in self.weights.values())


def _weights(folder: Path, item_size: int) -> Weights:
    """By name, so that a variant of the same weights in another file does not count twice."""
    sizes: dict[str, int] = {}
    mapped: set[str] = set()
    for path in folder.glob("*.safetensors"):
        with open_tensors(path, "numpy") as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                if folder.name != "text_encoder" or not name.startswith(_NOT_LOADED):
                    header = file.get_slice(name)
                    sizes[name] = math.prod(header.get_shape()) * item_size
                    mapped |= {name} if header.get_dtype() == _DTYPE_NAMES[item_size] else set()
    converted = sum(size for name, size in sizes.items() if name not in mapped)
    return Weights(sum(sizes.values()), converted, max(sizes.values(), default=0))
