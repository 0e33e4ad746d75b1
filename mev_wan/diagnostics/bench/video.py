"""From text to an mp4, on a pipeline of random weights."""

import io
from collections.abc import Callable
from contextlib import redirect_stderr
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast, UMT5Config, UMT5EncoderModel

from mev_wan.data.video.write import write_video
from mev_wan.diagnostics.bench import inputs
from mev_wan.diagnostics.bench.contest import Contest, Outputs, Workload
from mev_wan.diagnostics.bench.results import Trial
from mev_wan.diagnostics.bench.rig import Rig
from mev_wan.diagnostics.bench.steps import model_contenders
from mev_wan.generation.run import sample_frames
from mev_wan.models.sampling import Request, Sampling
from mev_wan.models.wan.pipeline import MEVWanPipeline

STEPS = 2
TEXT_LAYERS = 1


def contest(trial: Trial, rig: Rig) -> Contest:
    timeline = inputs.timeline(trial)
    settings = Sampling(height=trial.height, width=trial.width, num_frames=trial.frames, num_inference_steps=STEPS)
    tokenizer = word_tokenizer()
    with rig.device:
        encoder = text_encoder(rig, len(tokenizer))
        vae = AutoencoderKLWan(base_dim=rig.widths.vae).eval()  # float32, as Wan asks

    def workload(pipeline: Any, transformer: Any, make_frames: Callable[[Any], np.ndarray]) -> Workload:
        pipe = pipeline(tokenizer, encoder, vae, stock_scheduler(), transformer)

        def run() -> Outputs:
            with TemporaryDirectory() as folder, redirect_stderr(io.StringIO()):  # the pipelines' progress bars
                frames = make_frames(pipe)
                write_video(Path(folder) / "video.mp4", frames, settings.fps)
            return [torch.from_numpy(frames)]

        return Workload(run, (encoder, vae, transformer))

    def our_frames(pipe: MEVWanPipeline) -> np.ndarray:
        return dict(sample_frames(pipe, [Request(timeline, settings, seed=0)]))[0]

    def stock_frames(pipe: WanPipeline) -> np.ndarray:
        video = pipe(timeline.prompt, output_type="pt", **settings.stock_options).frames[0]
        return (video * 255).round().byte().permute(0, 2, 3, 1).cpu().numpy()

    contenders = model_contenders(
        trial,
        rig,
        ours=lambda model: workload(MEVWanPipeline, model, our_frames),
        stock=lambda model: workload(WanPipeline, model, stock_frames),
    )
    note = (
        f"Text encoding, denoising, VAE decoding and writing the mp4, but not loading. Scaled down: {STEPS} steps "
        f"of {Sampling().num_inference_steps}, and {TEXT_LAYERS} of the text encoder's 24 layers, so decoding weighs "
        "far more than in real use. Stock has no events."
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


def text_encoder(rig: Rig, vocabulary: int) -> UMT5EncoderModel:
    widths = rig.widths
    sizes = {"d_model": widths.text, "d_ff": widths.text_ffn, "num_heads": widths.text_heads, "d_kv": 64}
    return UMT5EncoderModel(UMT5Config(vocab_size=vocabulary, num_layers=TEXT_LAYERS, **sizes)).to(rig.dtype).eval()
