"""Each way of binding events, trained for equally many steps on a base that has seen one event a clip.

    python -m benchmarks.studies.ablations --out runs/ablations

Running it again goes on where it stopped. Scores are on timelines that no training has seen.
"""

import json
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path
from statistics import mean

import torch
from diffusers import WanPipeline
from matplotlib.figure import Figure

from mev_wan.files.atomic import atomic_path, write_text
from mev_wan.models.folder import NANO, ModelFolder
from mev_wan.toy import world
from mev_wan.toy.experiment import evaluate, make_cache, train_on
from mev_wan.toy.nano.build import save_base, seeded
from mev_wan.toy.nano.transformer import train_transformer

WHOLE_BRANCH = "adapter.branch_rank=null", "adapter.captions_in_text=false", "adapter.given_frames=false"
DESIGNS = {  # a recipe, which goes over `nano`, and further settings
    "default": ("nano",),
    "default without given frames": ("nano", "adapter.given_frames=false"),
    "whole branch with the bias": ("nano", *WHOLE_BRANCH),
    "LoRA with no branch": ("lora-only", "base=nano"),
    "the paper's": ("paper", "base=nano"),
    "hard mask": ("ablation-hard-mask", "base=nano"),
    "Ultra-Wan": ("ablation-ultra-wan", "base=nano"),
    "flat LoRA": ("ablation-flat", "base=nano"),
}
Curve = dict[int, float]  # the share of right frames, by step


def build_one_event_base(out: Path, steps: int) -> None:
    """nano with a transformer that has never seen one event follow another, which is the paper's premise."""
    nano = WanPipeline.from_pretrained(NANO, dtype=torch.float32)
    transformer = train_transformer(nano, steps, seeded(1), max_events=1)
    with atomic_path(out) as draft:
        save_base(draft, nano, transformer)


def right_frames(model: ModelFolder, adapter: Path | None, timelines: int, folder: Path) -> float:
    if not (result := folder / f"score-{timelines}.json").exists():
        method = evaluate(folder.name, model, adapter, world.held_out_timelines(timelines), folder / "videos")
        write_text(result, json.dumps({"format_version": 1} | method.score._asdict()))
    return json.loads(result.read_bytes())["right_frames"]


def curve(
    model: ModelFolder, cache: Path, folder: Path, design: Sequence[str], steps: Sequence[int], timelines: int
) -> Curve:
    """One run's scores at `steps`, which are multiples of the first."""
    recipe, *settings = design
    saving = f"trainer.max_steps={steps[-1]}", f"save_every={steps[0]}", "keep_checkpoints=1000", "data.num_workers=0"
    train_on(cache, folder, [*settings, *saving], recipe)
    checkpoints = {step: folder / "checkpoints" / f"step-{step:06d}" for step in steps}
    return {step: right_frames(model, path, timelines, folder / f"at-{step}") for step, path in checkpoints.items()}


def table(curves: dict[str, list[Curve]], untrained: float) -> str:
    steps = list(next(iter(curves.values()))[0])
    lines = [f"| design | {' | '.join(f'step {step}' for step in steps)} |", "|---" * (len(steps) + 1) + "|"]
    lines.append(f"| no training |{f' {100 * untrained:.1f} |' * len(steps)}")
    for name, runs in curves.items():
        columns = ([100 * run[step] for run in runs] for step in steps)
        cells = (f"{mean(x):.1f}" + f" ({min(x):.1f}–{max(x):.1f})" * (len(x) > 1) for x in columns)
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def draw(curves: dict[str, list[Curve]], untrained: float, path: Path) -> None:
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, runs in curves.items():
        steps, values = list(runs[0]), [[100 * run[step] for run in runs] for step in runs[0]]
        (line,) = axes.plot(steps, list(map(mean, values)), "o-", label=name, linewidth=3 if name == "default" else 1.2)
        axes.fill_between(steps, list(map(min, values)), list(map(max, values)), color=line.get_color(), alpha=0.15)
    axes.axhline(100 * untrained, color="black", linestyle="--", label="no training")
    axes.set(xlabel="training steps", ylabel="frames that show the right event, %", xticks=steps)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("runs/ablations"))
    parser.add_argument("--steps", type=int, nargs="+", default=[100, 200, 400], help="at which to score")
    for name, default in {"seeds": 3, "takes": 768, "timelines": 64, "base-steps": 4000}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    arguments = parser.parse_args()

    out, timelines = arguments.out, arguments.timelines
    if not (out / "base").exists():
        build_one_event_base(out / "base", arguments.base_steps)
    model = ModelFolder.find(out / "base")
    cache = out / "cache" if (out / "cache").exists() else make_cache(model, out, arguments.takes, baselines=True)
    untrained = right_frames(model, None, timelines, out / "untrained")
    curves: dict[str, list[Curve]] = {name: [] for name in DESIGNS}
    for seed in range(arguments.seeds):
        for number, (name, design) in enumerate(DESIGNS.items()):
            folder = out / f"design-{number}-seed-{seed}"
            curves[name].append(curve(model, cache, folder, [*design, f"seed={seed}"], arguments.steps, timelines))
    draw(curves, untrained, out / "curves.png")
    write_text(out / "table.md", text := table(curves, untrained))
    print(text)


if __name__ == "__main__":
    main()
