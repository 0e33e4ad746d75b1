"""Frames as unit vectors, from any image encoder in transformers."""

import inspect
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mev_wan.errors import InputError, first_line
from mev_wan.files.content import hash_model_files
from mev_wan.runtime import pick_device

DEFAULT_ENCODER = "facebook/dinov2-small"
MIN_SIZE, MAX_SIZE = 32, 1024


class Features(NamedTuple):
    """Both are float32 [T,D], of unit length."""

    whole: NDArray[np.float32]  # the model's own summary of the frame, which follows its main object
    border: NDArray[np.float32]  # the mean of the outermost ring of patches


class FrameEncoder:
    """Loads on first use. Each frame is squeezed whole into a square of `size` pixels (default: the model's own)."""

    def __init__(
        self, model: str = DEFAULT_ENCODER, device: str | None = None, size: int | None = None, batch_size: int = 16
    ) -> None:
        if size is not None and not MIN_SIZE <= size <= MAX_SIZE:
            raise InputError(f"the encoder's input size must be from {MIN_SIZE} to {MAX_SIZE:,} pixels, not {size}")
        self.model, self.device, self.size, self.batch_size = str(model), device, size, batch_size

    def __call__(self, frames: NDArray[np.uint8]) -> NDArray[np.float32]:
        """uint8 [T,H,W,3] to float32 [T,D], of unit length."""
        return self.features(frames).whole

    def features(self, frames: NDArray[np.uint8]) -> Features:
        frames = np.asarray(frames)
        if frames.dtype != np.uint8 or frames.ndim != 4 or frames.shape[3] != 3 or frames.size == 0:
            raise InputError(f"frames must be uint8 [T,H,W,3], not {frames.dtype} {list(frames.shape)}")
        starts = range(0, len(frames), self.batch_size)
        batches = [self._encode(frames[start : start + self.batch_size]) for start in starts]
        return Features(*(np.concatenate(parts) for parts in zip(*batches, strict=True)))

    @cached_property
    def version(self) -> str:
        """Identifies the encoder in saved results: a repository's name, or a folder's name and a hash of its files."""
        folder = Path(self.model).absolute()
        files = [file for pattern in ("*config.json", "*.safetensors") for file in folder.glob(pattern)]
        return f"{folder.name}@{hash_model_files(folder, files)[:12]}" if files else self.model

    def load(self) -> None:
        """Load now, so that a wrong name is not reported as a fault of the first video."""
        _ = self._loaded

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        import torch
        from transformers import AutoImageProcessor, AutoModel

        device = pick_device(self.device)
        try:
            processor = AutoImageProcessor.from_pretrained(self.model, backend="pil", trust_remote_code=False)
            network = AutoModel.from_pretrained(
                self.model, use_safetensors=True, trust_remote_code=False, dtype=torch.float32
            )
        except (OSError, ValueError, ImportError) as error:
            raise InputError(f"{self.model}: cannot be loaded as an image encoder: {first_line(error)}") from None
        return processor, network.to(device).eval()

    def _encode(self, frames: NDArray[np.uint8]) -> Features:
        import torch

        processor, network = self._loaded
        tower = getattr(network, "vision_model", network)
        native = processor.crop_size if getattr(processor, "do_center_crop", False) else processor.size
        side = self.size or int(native.get("height") or native.get("shortest_edge"))
        squares = [Image.fromarray(frame).resize((side, side), Image.Resampling.BICUBIC) for frame in frames]
        pixels = processor(squares, do_resize=False, do_center_crop=False, return_tensors="pt").pixel_values
        can_stretch = "interpolate_pos_encoding" in inspect.signature(tower.forward).parameters
        with torch.inference_mode():
            output = tower(pixels.to(network.device), **({"interpolate_pos_encoding": True} if can_stretch else {}))
            tokens = output.last_hidden_state
            if tokens.ndim == 4:  # a convolutional network's [B,C,H,W]
                grid, whole = tokens.permute(0, 2, 3, 1), tokens.mean((2, 3))
            else:
                rows = int(tokens.shape[1] ** 0.5)  # class and register tokens come before the patches
                grid = tokens[:, -(rows**2) :].unflatten(1, (rows, rows))
                whole = tokens[:, 0] if tokens.shape[1] > rows**2 else tokens.mean(1)
            if tower is not network:  # CLIP and SigLIP; a plain ViT's pooler is often untrained
                whole = getattr(network, "visual_projection", torch.nn.Identity())(output.pooler_output)
            ring = torch.ones(grid.shape[1:3], dtype=torch.bool, device=grid.device)
            ring[1:-1, 1:-1] = False
            vectors = whole, grid[:, ring].mean(1)
            return Features(*(torch.nn.functional.normalize(vector, dim=-1).cpu().numpy() for vector in vectors))
