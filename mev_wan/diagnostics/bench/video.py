"""From text to an mp4, on a pipeline of random weights."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoModelForTextEncoding, PreTrainedTokenizerFast, UMT5Config, UMT5EncoderModel

from mev_wan.data.video.write import write_video
from mev_wan.diagnostics.bench import inputs
from mev_wan.diagnostics.bench.contest import STOCK, Contender, Contest, Outputs, Workload
from mev_wan.diagnostics.bench.results import FULL_DEPTH, Trial
from mev_wan.diagnostics.bench.rig import Rig
from mev_wan.diagnostics.bench.steps import model_contenders, stock_model
from mev_wan.models.few_steps import SCHEDULES
from mev_wan.models.sampling import Sampling
from mev_wan.models.wan.pipeline import MEVWanPipeline

SAMPLER = "fastwan"
PASSES, USUAL_STEPS = len(SCHEDULES[SAMPLER].timesteps), Sampling().num_inference_steps
STOCK_USUAL = f"{STOCK}, {USUAL_STEPS} guided steps"
TEXT_DEPTH = 24  # UMT5-XXL's layers


def contest(trial: Trial, rig: Rig) -> Contest:
    timeline, tokenizer = inputs.timeline(trial), word_tokenizer()
    size: dict[str, Any] = {"height": trial.height, "width": trial.width, "num_frames": trial.frames}
    text_layers = min(math.ceil(TEXT_DEPTH * trial.layers / FULL_DEPTH), TEXT_DEPTH)
    with rig.device:
        encoder = text_encoder(rig, len(tokenizer), text_layers)
        vae = AutoencoderKLWan(base_dim=rig.widths.vae).eval()  # float32, as Wan asks

    def workload(pipeline: Any, transformer: Any, make_frames: Callable[[Any], Any]) -> Workload:
        pipe = pipeline(tokenizer, encoder, vae, stock_scheduler(), transformer)
        pipe.set_progress_bar_config(disable=True)

        def run() -> Outputs:
            with TemporaryDirectory() as folder:
                write_video(Path(folder) / "video.mp4", make_frames(pipe), inputs.FPS)
            return []

        return Workload(run, (encoder, vae, transformer))

    def our_frames(pipe: MEVWanPipeline) -> Iterator[np.ndarray]:
        return pipe.stream(timeline, sampler=SAMPLER, **size)

    def stock(model: Any, steps: int = PASSES, guidance: float = 1.0) -> Workload:
        def frames(pipe: WanPipeline) -> np.ndarray:
            output = pipe(timeline.prompt, num_inference_steps=steps, guidance_scale=guidance, output_type="pt", **size)
            return (output.frames[0] * 255).round().byte().permute(0, 2, 3, 1).cpu().numpy()

        return workload(WanPipeline, model, frames)

    contenders = [
        *model_contenders(trial, rig, lambda model: workload(MEVWanPipeline, model, our_frames), stock),
        Contender(STOCK_USUAL, lambda: stock(stock_model(trial, rig), USUAL_STEPS, Sampling().guidance_scale)),
    ]
    note = (
        f"Text encoding with {text_layers} of {TEXT_DEPTH} layers, denoising, decoding and writing the mp4, but not "
        f"loading. Unless a row says otherwise it takes {PASSES} unguided passes, which in real use need distilled "
        "weights. Stock has no events."
    )
    return Contest(contenders, note=note)


def stock_scheduler() -> UniPCMultistepScheduler:
    return UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)


def word_tokenizer() -> PreTrainedTokenizerFast:
    vocabulary = {word: index for index, word in enumerate(["<pad>", "</s>", "<unk>", *inputs.WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", vocabulary["</s>"])])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>", unk_token="<unk>")


def text_encoder(rig: Rig, vocabulary: int, layers: int = 1) -> UMT5EncoderModel:
    widths = rig.widths
    sizes = {"d_model": widths.text, "d_ff": widths.text_ffn, "num_heads": widths.text_heads, "d_kv": 64}
    config = UMT5Config(vocab_size=vocabulary, num_layers=layers, **sizes)
    return AutoModelForTextEncoding.from_config(config, dtype=rig.dtype).eval()
