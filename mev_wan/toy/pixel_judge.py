"""The pixel judge as a vision-language model: MEV-Eval's four questions, answered from the ball's track."""

import json
from collections.abc import Sequence
from itertools import combinations, groupby, pairwise, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mev_wan.data import Take, read_video
from mev_wan.errors import InputError
from mev_wan.evaluation.judging.judge import Job, judge_videos
from mev_wan.evaluation.protocol.prompts import place_events
from mev_wan.evaluation.protocol.records import record_of
from mev_wan.evaluation.results.read import VideoResult
from mev_wan.timeline import Event, Timeline
from mev_wan.toy import world
from mev_wan.toy.judge import Track, judge, track_ball
from mev_wan.vlm import Answer, Failure, Question, VisionLanguageModel
from mev_wan.vlm.model import parse_answer

VERSION = "pixel-1"  # change it with any rule here or in `judge`: scores of different versions are never paired
WORDING = 2  # change it with the evidence's words: saved answers are then made again, and their scores still pair
MIN_RUN = 3  # frames; a shorter run is noise, such as a turn causes
EDGE = 2  # frames at each end of a run that belong to the transition
JUMP = 2.5 * world.SPEED  # pixels from one frame to the next


class Run(NamedTuple):
    """Frames that show one caption, from `first` up to `end`."""

    caption: str
    first: int
    end: int

    def __str__(self) -> str:
        return f"{self.first / world.FPS:.2f}–{self.end / world.FPS:.2f} s"


Found = dict[int, Run | None]  # the run that shows each event, by its number from 1


class PixelJudge(VisionLanguageModel):
    """Takes the events from `Question.context`, and ignores the prompt."""

    name = "pixel"
    concurrent = False

    def settings(self) -> dict[str, Any]:
        return {"version": VERSION, "wording": WORDING}

    def ask(self, question: Question) -> Answer | Failure:
        if "events" not in question.context:
            raise InputError("the pixel judge answers only MEV-Eval's questions")
        timeline = Timeline(world.PROMPT, [Event(*event) for event in question.context["events"]])
        if foreign := [event.caption for event in timeline.events if event.caption not in world.CAPTIONS]:
            example = next(iter(world.CAPTIONS))
            raise InputError(f"the pixel judge knows only captions like {example!r}, not {foreign[0]!r}")
        try:
            frames = read_video(str(question.video), world.FPS)
        except InputError as error:
            return Failure("unreadable", str(error))
        if len(frames) < 2:
            return Failure("unreadable", f"{question.video}: one frame shows no movement")
        sampling = {"fps": world.FPS, "frames": len(frames)}
        return parse_answer(question, json.dumps(answer(frames, timeline)), VERSION, sampling)


def judge_toy_videos(
    videos: Sequence[Path], timelines: Sequence[Timeline], out: Path, model: VisionLanguageModel | None = None
) -> list[VideoResult]:
    """MEV-Eval from timelines in place of records, by default with the pixel judge. Replaces the results in `out`."""
    takes = [Take(f"toy-{index:05d}", timeline) for index, timeline in enumerate(timelines)]  # alike for every method
    prompts = place_events(map(record_of, takes), takes)
    jobs = [Job(video, prompt, seed=0) for video, prompt in zip(videos, prompts, strict=True)]
    return judge_videos(jobs, model or PixelJudge(), out, overwrite=True)


def answer(frames: np.ndarray, timeline: Timeline) -> dict[str, Any]:
    """In the official layout."""
    track, timeline = track_ball(frames), timeline.scaled_to(len(frames))
    runs = _runs(track.captions)
    found = dict(enumerate(_assign(timeline.events, runs), 1))
    grounded = judge(frames, timeline).grounded
    return {
        "event_execution": [
            {"event_id": number, "executed": run is not None, "evidence": _sighting(run, event, found, track)}
            for (number, run), event in zip(found.items(), timeline.events, strict=True)
        ],
        "event_order": {"pairwise_order": [_order(i, j, found) for i, j in combinations(found, 2)]},
        "temporal_grounding": [
            {"event_id": number, "grounded": ok, "evidence": _coverage(event, track)}
            for number, event, ok in zip(found, timeline.events, grounded, strict=True)
        ],
        "boundary_transition": [{"boundary_id": f"{i}-{j}"} | _rate(i, j, found, track) for i, j in pairwise(found)],
        "overall_notes": "; ".join(f"{run.caption} at {run}" for run in runs) or "No one ball moves.",
    }


def _runs(captions: Sequence[str | None]) -> list[Run]:
    """A run continues across noise and unreadable frames."""
    runs: list[Run] = []
    for caption, group in groupby(range(len(captions)), captions.__getitem__):
        frames = list(group)
        if caption and len(frames) >= MIN_RUN:
            first = runs.pop().first if runs and runs[-1].caption == caption else frames[0]
            runs.append(Run(caption, first, frames[-1] + 1))
    return runs


def _assign(events: Sequence[Event], runs: Sequence[Run]) -> list[Run | None]:
    """The run that shows each event, whose times are in frames. Only neighbours with one caption share a run."""
    from scipy.optimize import linear_sum_assignment  # slow to import, and other judges do not need it

    episodes = [list(group) for _, group in groupby(events, lambda event: event.caption)]
    closeness = np.zeros((len(episodes), len(runs)))
    for (row, episode), (column, run) in product(enumerate(episodes), enumerate(runs)):
        if run.caption == episode[0].caption:
            overlap = min(run.end, episode[-1].end) - max(run.first, episode[0].start)  # negative for a gap
            closeness[row, column] = events[-1].end + overlap
    rows, columns = linear_sum_assignment(closeness, maximize=True)
    chosen = {row: runs[column] for row, column in zip(rows, columns, strict=True) if closeness[row, column]}
    return [chosen.get(row) for row, episode in enumerate(episodes) for _ in episode]


def _sighting(run: Run | None, event: Event, found: Found, track: Track) -> str:
    if run:
        return f"Seen at {run}."
    if twins := [(number, other) for number, other in found.items() if other and other.caption == event.caption]:
        return f"Seen at {twins[0][1]}, but that counts for event {twins[0][0]}, which has the same caption."
    if count := track.captions.count(event.caption):
        return f"Glimpsed in {count} frame{'s' * (count > 1)}, but never in {MIN_RUN} in a row."
    return "Never seen."


def _order(i: int, j: int, found: Found) -> dict[str, Any]:
    before, after, pair = found[i], found[j], {"before_event_id": i, "after_event_id": j}
    if before is None or after is None:
        return pair | {"correct": False, "evidence": f"Event {j if before else i} does not happen."}
    return pair | {"correct": before.first <= after.first, "evidence": f"Seen at {before} and at {after}."}


def _coverage(event: Event, track: Track) -> str:
    shown = [caption for frame, caption in enumerate(track.captions) if event.start <= frame + 0.5 < event.end]
    return f"{shown.count(event.caption)} of its {len(shown)} frames show it."


def _rate(i: int, j: int, found: Found, track: Track) -> dict[str, Any]:
    before, after = found[i], found[j]
    if before is None or after is None or after.first < before.first:
        return {"score": 1, "evidence": f"The video never goes from event {i} to event {j}."}
    frames = slice(before.first, before.end) if before == after else slice(before.end - EDGE, after.first + EDGE)
    visible = track.visible[frames]
    steps = np.linalg.norm(np.diff(track.centres[frames], axis=0), axis=1)[visible[1:] & visible[:-1]]
    between = max(0, after.first - before.end)
    if steps.max(initial=0) > JUMP:
        return {"score": 2, "evidence": f"The ball jumps {steps.max():.0f} pixels."}
    if (lost := np.count_nonzero(~visible)) > 1:
        return {"score": 2, "evidence": f"For {lost} frames there is no one ball."}
    if between >= MIN_RUN:
        score = 3 if between >= world.MIN_EVENT_FRAMES else 4
        return {"score": score, "evidence": f"{between} frames between them show neither event."}
    return {"score": 5, "evidence": "The ball carries straight on."}
