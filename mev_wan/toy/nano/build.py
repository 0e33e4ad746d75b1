"""All of nano, saved as a stock Wan pipeline with its sampling defaults and its adapter."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from transformers import PreTrainedTokenizerFast, UMT5EncoderModel

from mev_wan.files.atomic import atomic_path
from mev_wan.files.stored import read_stored, write_stored
from mev_wan.models.adapters.settings import CONFIG, AdapterConfig
from mev_wan.models.folder import NANO, ModelFolder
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
# Over the demo's recipe. More of the training goes to high noise, where the ball's path is decided.
ADAPTER_SETTINGS = "flow.shift=8", "optimizer.learning_rate=2.5e-3", "optimizer.gate_rate_factor=10"


class Budget(NamedTuple):
    vae_steps: int = 3000
    text_steps: int = 1500
    transformer_steps: int = 12000
    adapter_takes: int = 6144
    adapter_steps: int = 7000
    turbo_steps: int = 1200


def build_nano(out: Path, budget: Budget) -> None:
    tokenizer = make_tokenizer()
    vae = train_vae(budget.vae_steps, _seeded(0)).half().float()  # as it will be stored
    text_encoder = train_text_encoder(tokenizer, budget.text_steps, _seeded(0))
    transformer = train_transformer(vae, tokenizer, text_encoder, budget.transformer_steps, _seeded(1))
    with atomic_path(out) as draft:
        save_base(draft, tokenizer, text_encoder, vae, transformer)
        add_shipped_adapter(draft, budget)
        distil(draft, budget.turbo_steps, _seeded(2))


def build_one_event_base(out: Path, steps: int) -> None:
    """nano with a transformer that has never seen one event follow another, which is the paper's premise."""
    nano = WanPipeline.from_pretrained(NANO, dtype=torch.float32)
    transformer = train_transformer(nano.vae, nano.tokenizer, nano.text_encoder, steps, _seeded(1), max_events=1)
    with atomic_path(out) as draft:
        save_base(draft, nano.tokenizer, nano.text_encoder, nano.vae, transformer)


def save_base(
    folder: Path,
    tokenizer: PreTrainedTokenizerFast,
    text_encoder: UMT5EncoderModel,
    vae: AutoencoderKLWan,
    transformer: WanTransformer3DModel,
) -> None:
    """The two large parts are stored in float16, which halves the package. They load as float32."""
    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=FLOW_SHIFT)
    WanPipeline(tokenizer, text_encoder, vae.half(), scheduler, transformer.half()).save_pretrained(folder)
    write_stored(folder / FILENAME, SamplingFile(sampling=SAMPLING))


def add_shipped_adapter(folder: Path, budget: Budget) -> None:
    with TemporaryDirectory() as scratch:
        cache = make_cache(ModelFolder.find(folder), Path(scratch), budget.adapter_takes)
        adapter = train_on(
            cache, Path(scratch, "run"), [f"trainer.max_steps={budget.adapter_steps}", *ADAPTER_SETTINGS]
        )
        config = read_stored(adapter / CONFIG, AdapterConfig)
        write_stored(adapter / CONFIG, config.model_copy(update={"base": "nano", "trained_on": None}))
        shutil.move(adapter, folder / "adapter")


def _seeded(seed: int) -> np.random.Generator:
    torch.manual_seed(0)
    return np.random.default_rng(seed)
