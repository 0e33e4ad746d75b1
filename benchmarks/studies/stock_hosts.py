"""Timelines in stock classes: right frames on nano's weights, and what five events add to a pass.

python -m benchmarks.studies.stock_hosts {frames,cost}
"""

import time
from argparse import ArgumentParser
from typing import Any

import diffusers
import numpy as np
import torch

from mev_wan import MEVWanPipeline, Timeline, add_event_branch, run_timeline
from mev_wan.models.folder import NANO
from mev_wan.models.hosts import predict_flow
from mev_wan.nn import EventCondition
from mev_wan.toy import world
from mev_wan.toy.judge import Verdict, judge, score

BATCH = 8
LATENT_FRAMES, CAPTION_TOKENS = 21, 32


def right_frames(count: int) -> None:
    """The video-to-video pipeline starts from pure noise, so its given video sets only the length."""
    fast, wan = MEVWanPipeline.from_pretrained("nano"), diffusers.WanPipeline.from_pretrained(NANO)
    parts = {name: wan.components[name] for name in ("tokenizer", "text_encoder", "vae", "scheduler")}
    skyreels = diffusers.SkyReelsV2Transformer3DModel.from_config(wan.transformer.config)
    skyreels.load_state_dict(wan.transformer.state_dict())
    grey = {"video": torch.full((BATCH, world.NUM_FRAMES, 3, 32, 32), 0.5), "strength": 1}
    pipes: list[tuple[Any, dict[str, Any]]] = [
        (fast, {}),
        (wan, {}),
        (diffusers.WanVideoToVideoPipeline(transformer=wan.transformer, **parts), grey),
        (diffusers.SkyReelsV2Pipeline(transformer=skyreels.eval(), **parts), {}),
    ]
    timelines = world.held_out_timelines(count, 0)
    options: dict[str, Any] = fast.sampling.model_dump(exclude={"fps"}) | {"negative_prompt": ""}
    print("| pipeline | right frames |\n|---|---|")
    for pipe, own in pipes:
        pipe.vae_scale_factor_spatial = 8  # some work it out without the VAE's patch size
        pipe.set_progress_bar_config(disable=True)
        verdicts: list[Verdict] = []
        for first in range(0, count, BATCH):
            batch: list[Timeline] = timelines[first : first + BATCH]
            seeds = [torch.Generator().manual_seed(first + n) for n in range(len(batch))]
            videos = run_timeline(pipe, batch, generator=seeds, output_type="np", **options | own).frames
            verdicts += map(judge, (videos * 255).round().astype(np.uint8), batch)
        print(f"| {type(pipe).__name__} | {score(verdicts).right_frames:.1%} |", flush=True)


@torch.no_grad()
def cost(rounds: int, width: int) -> None:
    """One block on 8,400 tokens, as interleaved ratios of CPU time. Wan 1.3B is 1536 wide, and LTX-Video 2048."""
    wan = {"num_attention_heads": width // 128, "ffn_dim": width * 35 // 6, "num_layers": 1}
    ltx = {"num_attention_heads": width // 64, "cross_attention_dim": width, "num_layers": 1}
    builders = {
        "Wan": (lambda: diffusers.WanTransformer3DModel(**wan), 512),
        "LTX-Video": (lambda: diffusers.LTXVideoTransformer3DModel(**ltx), 128),
    }
    print("| host | design | time, against stock with no events: median | quartiles |\n|---|---|---|---|")
    for name, (build, length) in builders.items():
        stock, adapted = build().eval(), add_event_branch(build().eval())
        side = 20 * (2 if name == "Wan" else 1)
        given = torch.randn(1, stock.config.in_channels, LATENT_FRAMES, side, side), torch.tensor([500.0])
        text = torch.randn(1, length, 4096), torch.arange(length)[None] < 40
        captions, spans = [torch.randn(CAPTION_TOKENS, 4096) for _ in range(5)], [(n, n + 1) for n in range(5)]
        timing = EventCondition.from_captions([captions], [spans]), torch.linspace(0, 5, LATENT_FRAMES)[None]
        cases: list[tuple[Any, Any]] = [(stock, ()), (stock, timing), (adapted, timing)]
        seconds = np.zeros((rounds + 1, len(cases)))
        for turn in range(rounds + 1):  # the first warms up
            for index in np.roll(range(len(cases)), turn):
                model, events = cases[index]
                start = time.process_time()
                predict_flow(model, *given, *text, *events)
                seconds[turn, index] = time.process_time() - start
        for design, ratios in zip(
            ("no training", "low-rank branch"), (seconds[1:, 1:] / seconds[1:, :1]).T, strict=True
        ):
            low, median, high = np.percentile(ratios, [25, 50, 75])
            print(f"| {name} | {design} | {median:.3f} | {low:.3f}–{high:.3f} |", flush=True)


def main() -> None:
    parser = ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("figure", choices=["frames", "cost"])
    parser.add_argument("--batches", type=int, default=6, help=f"of {BATCH} timelines, for frames")
    parser.add_argument("--rounds", type=int, default=10, help="for cost")
    parser.add_argument("--width", type=int, default=256, help="for cost; a multiple of 128")
    arguments = parser.parse_args()
    if arguments.figure == "frames":
        right_frames(arguments.batches * BATCH)
    else:
        cost(arguments.rounds, arguments.width)


if __name__ == "__main__":
    main()
