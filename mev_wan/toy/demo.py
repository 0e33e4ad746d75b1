"""The demo: the whole job on the toy world, from clips to a page."""

import json
from dataclasses import asdict
from pathlib import Path
from statistics import fmean

import rich
from rich.table import Table

from mev_wan.evaluation.methods import Method
from mev_wan.evaluation.report import write_report
from mev_wan.files.atomic import write_text
from mev_wan.models.folder import ModelFolder
from mev_wan.timeline import Timeline
from mev_wan.toy import experiment, world
from mev_wan.toy.experiment import evaluate, make_cache, train_on
from mev_wan.toy.filmstrip import draw_filmstrip
from mev_wan.toy.protocol import judge_toy_videos


def run_demo(out: Path, takes: int = 768, steps: int | None = None, test_timelines: int = 128) -> None:
    nano = ModelFolder.find("nano")
    adapter = train_on(
        make_cache(nano, out, takes), out / "run", [] if steps is None else [f"--trainer.max_steps={steps}"]
    )
    timelines = world.held_out_timelines(test_timelines)
    methods = {
        name: evaluate(title, nano, weights, timelines, out / "videos" / name, flat=weights is None)
        for name, title, weights in (
            ("flat", "Flat prompt", None),
            ("trained", "Timeline, adapter trained here", adapter),
            ("shipped", "Timeline, shipped adapter", nano.adapter),
        )
    }

    scores = {name: asdict(method.score) for name, method in methods.items()}
    write_text(out / "scores.json", json.dumps({"format_version": 1, "timelines": len(timelines), **scores}, indent=1))
    draw_filmstrip(out / "filmstrip.png", timelines, [methods["flat"], methods["trained"]])
    _write_page(out, timelines, methods)

    table = Table(f"On {len(timelines)} unseen timelines", "Right frames", "TGA")
    for method in methods.values():
        table.add_row(method.title, f"{method.score.right_frames:.1%}", f"{method.score.tga:.3f}")
    rich.print(table)
    print(f"Open {(out / 'index.html').resolve().as_uri()}")


def _write_page(out: Path, timelines: list[Timeline], methods: dict[str, experiment.Method]) -> None:
    judged = []
    for name, method in methods.items():
        results = judge_toy_videos(method.videos, timelines, out / "results" / name)
        shares = {r.video: {"right_frames": fmean(v.right)} for r, v in zip(results, method.verdicts, strict=True)}
        judged.append(Method(method.title, results, shares))
    flat, trained, shipped = (f"{method.score.right_frames:.1%}" for method in methods.values())
    lead = (
        "A flat prompt lists the events in order. A timeline also says when. A judge reads the ball's colour and "
        f"direction from the pixels of videos for {len(timelines)} timelines that no training saw: {flat} of frames "
        f"show the right event with a flat prompt, {trained} with the adapter trained here, and {shipped} with the "
        "shipped one."
    )
    write_report(out, judged, "Does each event happen on time?", lead)
