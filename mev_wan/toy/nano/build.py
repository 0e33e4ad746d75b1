"""All of nano, saved as a diffusers Wan pipeline with its sampling defaults and its adapter."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch
from diffusers import UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel

from mev_wan.files.atomic import atomic_path
from mev_wan.files.stored import read_stored, write_stored
from mev_wan.models.adapters.settings import CONFIG, AdapterConfig
from mev_wan.models.folder import ModelFolder
from mev_wan.models.sampling import FILENAME, Sampling, SamplingFile
from mev_wan.toy import world
from mev_wan.toy.experiment import make_cache, train_on
from mev_wan.toy.nano.text import make_tokenizer, train_text_encoder
from mev_wan.toy.nano.transformer import FLOW_SHIFT, train_transformer
from mev_wan.toy.nano.turbo import distil
from mev_wan.toy.nano.vae import train_vae

SAMPLING = Sampling(
    height=world.SIZE,
    width=world.SIZE,
    num_frames=world.NUM_FRAMES,
    fps=world.FPS,
    num_inference_steps=24,
    guidance_scale=4.5,
)
# These override the demo's recipe. More of the training goes to high noise, where the ball's path is decided.
ADAPTER_SETTINGS = "flow.shift=8", "optimizer.learning_rate=2.5e-3", "optimizer.gate_rate_factor=10"


class Budget(NamedTuple):
    vae_steps: int = 3000
    text_steps: int = 1500
    transformer_steps: int = 12000
    adapter_takes: int = 6144
    adapter_steps: int = 10000
    turbo_steps: int = 1200


def build_nano(out: Path, budget: Budget) -> None:
    tokenizer = make_tokenizer()
    vae = train_vae(budget.vae_steps, seeded(0)).half().float()  # as it will be stored
    text_encoder = train_text_encoder(tokenizer, budget.text_steps, seeded(0))
    encoders = WanPipeline(tokenizer, text_encoder, vae, scheduler=None)
    transformer = train_transformer(encoders, budget.transformer_steps, seeded(1))
    with atomic_path(out) as draft:
        save_base(draft, encoders, transformer)
        add_shipped_adapter(draft, budget)
        distil(draft, budget.turbo_steps, seeded(2))


def save_base(folder: Path, encoders: WanPipeline, transformer: WanTransformer3DModel) -> None:
    """The two large parts are stored in float16, which halves the package. They load as float32."""
    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=FLOW_SHIFT)
    pipe = WanPipeline(encoders.tokenizer, encoders.text_encoder, encoders.vae.half(), scheduler, transformer.half())
    pipe.save_pretrained(folder)
    write_stored(folder / FILENAME, SamplingFile(sampling=SAMPLING))


def add_shipped_adapter(folder: Path, budget: Budget) -> None:
    with TemporaryDirectory() as scratch:
        cache = make_cache(ModelFolder.find(folder), Path(scratch), budget.adapter_takes)
        overrides = f"trainer.max_steps={budget.adapter_steps}", *ADAPTER_SETTINGS
        adapter = train_on(cache, Path(scratch, "run"), overrides)
        config = read_stored(adapter / CONFIG, AdapterConfig)
        write_stored(adapter / CONFIG, config.model_copy(update={"base": "nano", "trained_on": None}))
        shutil.move(adapter, folder / "adapter")


def seeded(seed: int) -> np.random.Generator:
    torch.manual_seed(0)
    return np.random.default_rng(seed)
