"""A model's VAE and text encoder, as the cache uses them. They load one at a time, once there is work for them."""

import gc
import logging
import math
from collections.abc import Collection, Sequence

import numpy as np
import torch
from diffusers import AutoencoderKLWan
from diffusers.hooks import apply_group_offloading
from torch import Tensor
from transformers import AutoTokenizer

from mev_wan.errors import InputError
from mev_wan.models.folder import ENCODERS, ModelFolder
from mev_wan.models.vae import encode_frames
from mev_wan.models.wan.pipeline import MEVWanPipeline
from mev_wan.runtime import is_out_of_memory, pick_device
from mev_wan.training.cache.manifest import content_key, picture_frames

ON_DEVICE, BY_LAYER, ON_CPU = "on the device", "one layer at a time", "on the CPU"

logger = logging.getLogger(__name__)


class Encoders:
    def __init__(self, model: ModelFolder, device: str | None, max_tokens: int) -> None:
        self._model, self._device, self._max_tokens = model, pick_device(device), max_tokens
        on_card = self._device.type == "cuda"
        self._text_dtype = torch.bfloat16 if on_card else torch.float32  # on any card: UMT5 overflows in float16
        self._text_placements = [ON_DEVICE, BY_LAYER, ON_CPU] if on_card else [ON_DEVICE]  # those still to try
        self._vae_config = model.config("vae")
        self._vae: AutoencoderKLWan | None = None
        self._text: MEVWanPipeline | None = None
        self.fingerprint = model.fingerprint(*ENCODERS)
        self.texts: dict[str, str] = {}  # every text given to `text_key`, by its key

    def text_key(self, text: str) -> str:
        key = content_key("text", self.fingerprint, self._max_tokens, str(self._text_dtype), text)
        self.texts[key] = text
        return key

    def encode_clips(self, frames: np.ndarray) -> Tensor:
        """The VAE's tiling stays off: it would give different latents for the same cache keys."""
        try:
            if self._vae is None:
                self._unload()
                self._vae = self._load_vae()
            return encode_frames(self._vae, frames)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
        _, count, height, width, _ = frames.shape
        raise InputError(
            f"out of memory on {self._device}, encoding {count} frames of {height}×{width}. Choose a smaller size, "
            "fewer frames or another `device`; a new run keeps what is finished"
        )

    def encode_texts(self, keys: Sequence[str]) -> Sequence[Tensor]:
        """When memory runs out, the encoder moves to its next placement, in the same dtype."""
        while self._text_placements:
            try:
                if self._text is None:
                    self._unload()
                    self._text = self._load_text_encoder(self._text_placements[0])
                return self._text.encode_texts([self.texts[key] for key in keys], self._max_tokens)
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
            self._text = None
            del self._text_placements[0]
            if self._text_placements:
                logger.warning(
                    "The text encoder does not fit %s: running it %s", self._device, self._text_placements[0]
                )
        raise InputError("out of memory for the text encoder. Free some RAM; a new run keeps what is finished")

    def clip_bytes(self, shape: tuple[int, int, int]) -> int:
        (frames, height, width), config = shape, self._vae_config
        time, space = config.get("scale_factor_temporal", 4), config.get("scale_factor_spatial", 8)
        latent_frames = math.ceil(frames / time) + len(picture_frames(frames))
        return torch.float32.itemsize * config["z_dim"] * latent_frames * (height // space) * (width // space)

    def text_bytes(self, keys: Collection[str]) -> list[int]:
        if not keys:
            return []
        tokenizer = AutoTokenizer.from_pretrained(self._model.path / "tokenizer")
        row = self._model.config("text_encoder")["d_model"] * self._text_dtype.itemsize
        return [row * min(len(tokenizer.encode(self.texts[key], verbose=False)), self._max_tokens) for key in keys]

    def _load_vae(self) -> AutoencoderKLWan:
        vae = AutoencoderKLWan.from_pretrained(self._model.path / "vae", dtype=torch.float32, use_safetensors=True)
        return vae.to(self._device)

    def _load_text_encoder(self, placement: str) -> MEVWanPipeline:
        others = dict.fromkeys(("vae", "transformer", "transformer_2"))
        pipe = MEVWanPipeline.from_pretrained(self._model.name, dtype=self._text_dtype, **others)
        if placement == BY_LAYER:
            apply_group_offloading(pipe.text_encoder, self._device, offload_type="leaf_level")
        return pipe.to(self._device) if placement == ON_DEVICE else pipe

    def _unload(self) -> None:
        self._vae = self._text = None
        if self._device.type == "cuda":
            gc.collect()  # modules and tracebacks hold cycles
            torch.cuda.empty_cache()
