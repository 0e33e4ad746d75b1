"""Each way of binding events, trained on nano for equally many steps, and judged on timelines that none has seen.

    python -m benchmarks.studies.ablations --out runs/ablations

Running it again goes on where it stopped.
"""

import json
import os
from argparse import ArgumentParser
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from multiprocessing import get_context
from pathlib import Path
from statistics import mean

from mev_wan.files.atomic import write_text
from mev_wan.models.folder import ModelFolder
from mev_wan.toy import world
from mev_wan.toy.experiment import evaluate, make_cache, train_on

RECIPES = {
    "flat LoRA": "ablation-flat",
    "Ultra-Wan": "ablation-ultra-wan",
    "hard mask": "ablation-hard-mask",
    "plain RoPE": "ablation-plain-rope",
    "ReRoPE (the paper's)": "ablation-rerope",
    "ReRoPE and window (our default)": "nano",
}


def run_one(recipe: str, seed: int, steps: int, timelines: int, out: Path) -> dict[str, float]:
    folder = out / f"{recipe}-{seed}"
    overrides = [f"seed={seed}", f"trainer.max_steps={steps}", "data.num_workers=0"]
    adapter = train_on(out / "cache", folder, overrides + ([] if recipe == "nano" else ["base=nano"]), recipe)
    if not (result := folder / f"score-{timelines}.json").exists():
        method = evaluate(
            recipe, ModelFolder.find("nano"), adapter, world.held_out_timelines(timelines), folder / "videos"
        )
        write_text(result, json.dumps({"format_version": 1} | asdict(method.score)))
    return json.loads(result.read_bytes())


def table(scores: dict[str, list[dict[str, float]]]) -> str:
    lines = ["| binding | right frames: mean (range) | TGA: mean (range) |", "|---|---|---|"]
    for name, runs in scores.items():
        columns = ([run[key] for run in runs] for key in ("right_frames", "tga"))
        lines.append(f"| {name} | " + " | ".join(f"{mean(x):.3f} ({min(x):.3f}–{max(x):.3f})" for x in columns) + " |")
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("runs/ablations"))
    for name, default in {"seeds": 3, "steps": 400, "takes": 768, "timelines": 128, "jobs": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    arguments = parser.parse_args()

    make_cache(ModelFolder.find("nano"), arguments.out, arguments.takes, baselines=True)
    os.environ["OMP_NUM_THREADS"] = "1"  # at this size, a process for each core beats threads
    with ProcessPoolExecutor(arguments.jobs, get_context("spawn")) as pool:
        futures = {
            name: [
                pool.submit(run_one, recipe, seed, arguments.steps, arguments.timelines, arguments.out)
                for seed in range(arguments.seeds)
            ]
            for name, recipe in RECIPES.items()
        }
        text = table({name: [future.result() for future in runs] for name, runs in futures.items()})
    write_text(arguments.out / "table.md", text)
    print(text)


if __name__ == "__main__":
    main()
