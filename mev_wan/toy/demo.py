"""The demo: the whole job on the toy world, from clips to a page."""

import json
from pathlib import Path
from statistics import fmean

import rich
from rich.table import Table

from mev_wan.data import write_video
from mev_wan.evaluation.methods import Method
from mev_wan.evaluation.report import Clip, Strip, write_report
from mev_wan.files.atomic import write_text
from mev_wan.generation.load import load_pipeline
from mev_wan.models.folder import ModelFolder
from mev_wan.timeline import Timeline
from mev_wan.toy import experiment, world
from mev_wan.toy.experiment import evaluate, make_cache, train_on
from mev_wan.toy.filmstrip import Row, draw_filmstrip
from mev_wan.toy.pixel_judge import JUMP, judge_toy_videos
from mev_wan.toy.seams import REACH, Remake, largest_moves, remake_videos, score_seams

RETAKES = 32


def run_demo(out: Path, takes: int = 768, steps: int | None = None, test_timelines: int = 128) -> None:
    nano = ModelFolder.find("nano")
    overrides = [] if steps is None else [f"trainer.max_steps={steps}"]
    adapter = train_on(make_cache(nano, out, takes), out / "run", overrides)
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
    remakes = remake_videos(pipe, timelines[:RETAKES], "event")
    gain = _describe_seams(remakes)

    scores = {name: method.score._asdict() for name, method in methods.items()}
    write_text(out / "scores.json", json.dumps({"format_version": 1, "timelines": len(timelines), **scores}, indent=1))
    shown = next((n for n, timeline in enumerate(timelines[:RETAKES]) if len(timeline.events) == 3), 0)
    draw_filmstrip(out / "filmstrip.png", [Row(m.title, timelines[shown], m.videos[shown]) for m in methods.values()])
    _write_page(out, timelines, methods, _retake(timelines[shown], remakes[shown], out / "videos", gain))

    table = Table(f"On {len(timelines)} unseen timelines", "Right frames", "TGA")
    for method in methods.values():
        table.add_row(method.title, f"{method.score.right_frames:.1%}", f"{method.score.tga:.3f}")
    rich.print(table)
    print(gain)
    print(f"Open {(out / 'index.html').resolve().as_uri()}")


def _describe_seams(remakes: list[Remake]) -> str:
    seams = score_seams(remakes)
    return (
        f"Training also teaches retakes. The adapter trained here remade one event in {len(remakes)} of its videos: "
        f"{seams.right_new_frames:.0%} of the new frames are right. The ball jumps by over {JUMP:g} pixels within "
        f"{REACH} frames of {seams.jumps:.0%} of the seams, and of {seams.original_jumps:.0%} of the same places in "
        "the originals."
    )


def _retake(timeline: Timeline, remake: Remake, out: Path, note: str) -> Strip:
    new, clips = (remake.new.start / world.FPS, remake.new.stop / world.FPS), []
    for name, events, frames in (("original", timeline, remake.original), ("retake", remake.timeline, remake.frames)):
        write_video(out / f"{name}.mp4", frames, world.FPS)
        label = f"The {name}: its largest move near a seam is {max(largest_moves(frames, remake.new)):.1f} pixels"
        clips.append(Clip(label, out / f"{name}.mp4", events, marked=new))
    note += f" It should move {world.SPEED:g} pixels a frame. The seams are the ends of the orange outline."
    return Strip("A retake: one event is made again, and the rest stays", clips, note=note)


def _write_page(out: Path, timelines: list[Timeline], methods: dict[str, experiment.Method], retake: Strip) -> None:
    judged = []
    for name, method in methods.items():
        results = judge_toy_videos(method.videos, timelines, out / "results" / name)
        shares = {r.video: {"right_frames": fmean(v.right)} for r, v in zip(results, method.verdicts, strict=True)}
        judged.append(Method(method.title, results, shares))
    flat, untrained, trained, shipped = (f"{method.score.right_frames:.1%}" for method in methods.values())
    lead = (
        "The picture wraps round: a ball that leaves by one edge comes back by the opposite one, and shows at both. "
        "A flat prompt lists the events in order. A timeline also says when. A judge reads the ball's colour and "
        f"direction from the pixels of videos for {len(timelines)} timelines that no training saw: {flat} of frames "
        f"show the right event with a flat prompt, {untrained} with the timeline and no training, {trained} with the "
        f"adapter trained here, and {shipped} with the shipped one."
    )
    write_report(out, judged, "Does each event happen on time?", lead, extras=[retake])
