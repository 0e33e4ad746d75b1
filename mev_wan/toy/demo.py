"""The demo: the whole job on the toy world, from clips to a page."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean

import rich
import torch
from rich.table import Table

from mev_wan.data import write_video
from mev_wan.evaluation.methods import Method
from mev_wan.evaluation.report import Clip, Strip, write_report
from mev_wan.files.atomic import write_text
from mev_wan.generation.load import load_pipeline
from mev_wan.models.folder import ModelFolder
from mev_wan.models.wan.pipeline import MEVWanPipeline
from mev_wan.timeline import Timeline
from mev_wan.toy import experiment, world
from mev_wan.toy.experiment import evaluate, make_cache, train_on
from mev_wan.toy.filmstrip import Row, draw_filmstrip
from mev_wan.toy.protocol import judge_toy_videos
from mev_wan.toy.seams import score_seams

RETAKES = 32


def run_demo(out: Path, takes: int = 768, steps: int | None = None, test_timelines: int = 128) -> None:
    nano = ModelFolder.find("nano")
    adapter = train_on(
        make_cache(nano, out, takes), out / "run", [] if steps is None else [f"--trainer.max_steps={steps}"]
    )
    timelines = world.held_out_timelines(test_timelines)
    methods = {
        name: evaluate(title, nano, weights, timelines, out / "videos" / name, flat=name == "flat")
        for name, title, weights in (
            ("flat", "Flat prompt", None),
            ("untrained", "Timeline, no training", None),
            ("trained", "Timeline, adapter trained here", adapter),
            ("shipped", "Timeline, shipped adapter", nano.adapter),
        )
    }
    pipe = load_pipeline(nano)
    pipe.load_event_adapter(adapter)
    seams = score_seams(pipe, retaken := timelines[:RETAKES], "redo")
    gain = (
        f"Training also teaches it to take given frames, which the base cannot. In {len(retaken)} retakes with the "
        f"adapter trained here, {seams.right_new_frames:.1%} of the new frames are right, and the ball jumps at "
        f"{seams.jumps:.1%} of the seams."
    )

    scores = {name: asdict(method.score) for name, method in methods.items()}
    write_text(out / "scores.json", json.dumps({"format_version": 1, "timelines": len(timelines), **scores}, indent=1))
    shown = next((n for n, timeline in enumerate(timelines) if len(timeline.events) == 3), 0)
    draw_filmstrip(out / "filmstrip.png", [Row(m.title, timelines[shown], m.videos[shown]) for m in methods.values()])
    retake = _retake(pipe, timelines[shown], methods["trained"].videos[shown], out / "videos" / "retake.mp4", gain)
    _write_page(out, timelines, methods, retake)

    table = Table(f"On {len(timelines)} unseen timelines", "Right frames", "TGA")
    for method in methods.values():
        table.add_row(method.title, f"{method.score.right_frames:.1%}", f"{method.score.tga:.3f}")
    rich.print(table)
    print(gain)
    print(f"Open {(out / 'index.html').resolve().as_uri()}")


def _retake(pipe: MEVWanPipeline, timeline: Timeline, take: Path, out: Path, note: str) -> Strip:
    """The second event again, in another colour. It keeps its direction, to end where the next one starts."""
    first, second, *rest = timeline.events
    colours = [world.CAPTIONS[event.caption][0] for event in timeline.events]
    caption = second.caption.replace(colours[1], min(world.COLOURS, key=colours.count))
    changed = Timeline(timeline.prompt, [first, replace(second, caption=caption), *rest])
    write_video(out, pipe.stream(changed, video=take, redo=2, generator=torch.Generator().manual_seed(0)), world.FPS)
    clips = [Clip("The take", take, timeline), Clip("The retake", out, changed, marked=(second.start, second.end))]
    return Strip("A retake: one event is made again, and the rest stays", clips, note=note)


def _write_page(out: Path, timelines: list[Timeline], methods: dict[str, experiment.Method], retake: Strip) -> None:
    judged = []
    for name, method in methods.items():
        results = judge_toy_videos(method.videos, timelines, out / "results" / name)
        shares = {r.video: {"right_frames": fmean(v.right)} for r, v in zip(results, method.verdicts, strict=True)}
        judged.append(Method(method.title, results, shares))
    flat, untrained, trained, shipped = (f"{method.score.right_frames:.1%}" for method in methods.values())
    lead = (
        "A flat prompt lists the events in order. A timeline also says when. A judge reads the ball's colour and "
        f"direction from the pixels of videos for {len(timelines)} timelines that no training saw: {flat} of frames "
        f"show the right event with a flat prompt, {untrained} with the timeline and no training, {trained} with the "
        f"adapter trained here, and {shipped} with the shipped one."
    )
    write_report(out, judged, "Does each event happen on time?", lead, extras=[retake])
