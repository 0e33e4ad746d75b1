"""From text to an mp4, on a pipeline of random weights."""

import copy
import math
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch.nn.functional import interpolate
from transformers import AutoModelForTextEncoding, PreTrainedTokenizerFast, UMT5Config, UMT5EncoderModel

from mev_wan.data.video.write import write_video
from mev_wan.diagnostics.bench import inputs
from mev_wan.diagnostics.bench.contest import Contender, Contest, Outputs, Workload
from mev_wan.diagnostics.bench.results import FULL_DEPTH, OURS, STOCK, Trial
from mev_wan.diagnostics.bench.rig import Rig
from mev_wan.diagnostics.bench.steps import model_contenders, our_model, stock_model
from mev_wan.files.stored import save_tensors
from mev_wan.models.few_steps import SCHEDULES
from mev_wan.models.sampling import Sampling
from mev_wan.models.wan.float8 import check_float8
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

    footage, scratch = panning_footage(trial), TemporaryDirectory()

    def workload(pipeline: Any, transformer: Any, make_frames: Callable[[Any], Iterable[np.ndarray]]) -> Workload:
        pipe = pipeline(tokenizer, encoder, vae, stock_scheduler(), transformer)
        pipe.set_progress_bar_config(disable=True)
        ends: dict[str, float] = {}
        stages: dict[str, float] = {}

        def now() -> float:
            rig.synchronize()
            return time.perf_counter()

        def frames(real: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
            for piece in make_frames(pipe):
                ends["decoding"] = time.perf_counter()  # waiting would hold up the piece that is decoded meanwhile
                yield from islice(real, len(piece))

        def run() -> Outputs:
            ends.clear()
            start = now()
            write_video(Path(scratch.name, "video.mp4"), frames(iter(footage)), inputs.FPS)
            ends["file"] = now()
            stages.update(zip(ends, np.diff([start, *ends.values()]).tolist(), strict=True))
            return []

        transformer.register_forward_pre_hook(lambda *_: None if ends else ends.update(text=now()))
        transformer.register_forward_hook(lambda *_: ends.update(denoising=now()))
        return Workload(run, (encoder, vae, transformer), stages=stages)

    def ours(model: Any, **options: Any) -> Workload:
        return workload(MEVWanPipeline, model, lambda pipe: pipe.stream(timeline, sampler=SAMPLER, **size, **options))

    def approximate() -> Workload:
        check_float8(rig.device, rig.dtype)
        return sparse(quantise="fp8", decoder=tiny_decoder(Path(scratch.name)))

    def sparse(**options: Any) -> Workload:
        model = our_model(trial, rig)
        model.register_to_config(sparse_attention="vsa")
        for block in model.blocks:
            block.to_gate_compress = copy.deepcopy(block.attn1.to_v)
        return ours(model, **options)

    def stock(model: Any, steps: int = PASSES, guidance: float = 1.0) -> Workload:
        def frames(pipe: WanPipeline) -> list[np.ndarray]:
            output = pipe(timeline.prompt, num_inference_steps=steps, guidance_scale=guidance, output_type="pt", **size)
            return [(output.frames[0] * 255).round().byte().permute(0, 2, 3, 1).cpu().numpy()]

        return workload(WanPipeline, model, frames)

    contenders = [
        *model_contenders(trial, rig, ours, stock),
        Contender(f"{OURS}, VSA", sparse),
        Contender(f"{OURS}, VSA, float8, tiny decoder", approximate),
        Contender(STOCK_USUAL, lambda: stock(stock_model(trial, rig), USUAL_STEPS, Sampling().guidance_scale)),
    ]
    note = (
        f"Text encoding with {text_layers} of {TEXT_DEPTH} layers, denoising, decoding and writing the mp4, but not "
        f"loading. Unless a row says otherwise it takes {PASSES} unguided passes, which in real use need distilled "
        "weights. Stock has no events. Random weights decode to noise, which is slow to encode, so every contender "
        "writes a synthetic camera pan in its place. Writing that overlaps decoding counts as decoding."
    )
    return Contest(contenders, note=note)


def panning_footage(trial: Trial) -> np.ndarray:
    """uint8 frames that cost x264 about what real ones do: a grainy pan over a texture with detail at every scale."""
    size = trial.height, trial.width + 3 * trial.frames
    octaves = (torch.randn(1, 3, size[0] // n + 1, size[1] // n + 1) * n**0.7 for n in (2, 4, 8, 16, 32, 64))
    scene = 128 + 1.5 * torch.stack([interpolate(x, size, mode="bicubic")[0] for x in octaves]).sum(0)
    views = (scene[:, :, 3 * n : 3 * n + trial.width].movedim(0, -1) for n in range(trial.frames))
    return np.stack([(view + 1.5 * torch.randn(*view.shape[:2], 1)).clamp(0, 255).byte() for view in views])


def tiny_decoder(folder: Path) -> Path:
    """A file with taew2_1's layers and random weights."""
    convs, unbiased = {"1": (256, 16, 3, 3), "22": (3, 64, 3, 3)}, {}
    for first, width, growth, following in ((3, 256, 1, 128), (9, 128, 2, 64), (15, 64, 2, 64)):
        for block, n in product(range(first, first + 3), (0, 2, 4)):
            convs[f"{block}.conv.{n}"] = width, width if n else 2 * width, 3, 3
        unbiased[f"{first + 4}.conv"] = growth * width, width, 1, 1
        unbiased[f"{first + 5}"] = following, width, 3, 3
    weights = {f"decoder.{name}.weight": torch.randn(shape) / 64 for name, shape in (convs | unbiased).items()}
    weights |= {f"decoder.{name}.bias": torch.zeros(shape[0]) for name, shape in convs.items()}
    save_tensors(path := folder / "taew2_1.safetensors", weights)
    return path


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
