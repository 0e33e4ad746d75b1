"""Answers, results and toy videos in MEV-Eval's layouts, written without the code under test."""

import json
from itertools import combinations

import numpy as np

from mev_wan.data import write_video
from mev_wan.timeline import Event, Timeline
from mev_wan.toy import world

CAPTIONS = ["the red ball moves left", "the blue ball moves up", "the green ball moves right"]
EDGES = [0.0, 0.5, 2.0, 3.0]
TIMELINE = Timeline(world.PROMPT, map(Event, CAPTIONS, EDGES, EDGES[1:]))


def answer(executed, grounded=None, pairs=None, ratings=None):
    count = len(executed)
    every_pair = list(combinations(range(1, count + 1), 2))
    return {
        "event_execution": [{"event_id": n, "executed": ok, "evidence": f"x{n}"} for n, ok in enumerate(executed, 1)],
        "event_order": {
            "pairwise_order": [
                {"before_event_id": i, "after_event_id": j, "correct": ok}
                for (i, j), ok in zip(every_pair, pairs or [True] * len(every_pair), strict=True)
            ]
        },
        "temporal_grounding": [{"event_id": n, "grounded": ok} for n, ok in enumerate(grounded or executed, 1)],
        "boundary_transition": [
            {"boundary_id": f"{n}-{n + 1}", "score": score} for n, score in enumerate(ratings or [5] * (count - 1), 1)
        ],
    }


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content), encoding="utf-8")
    return path


def write_official_result(folder, response, uuid="ab", seed=0, variant=5, **changes):
    count = len(response["event_execution"])
    stem = f"{uuid}_e1-e{count}_v{variant:02d}_plain_seed{seed:04d}"
    result = {"uuid": uuid, "seed": seed, "event_count": count, "event_range": f"e1-e{count}"}
    result |= {"prompt_variant_id": variant, "prompt_variant_name": "plain", "video_path": f"videos/{stem}.mp4"}
    result |= {"metrics": dict.fromkeys(("eea", "eoa", "tga", "btc"), 0.123), "gemini_response": response}
    return write_json(folder / f"{stem}.mev_eval.json", result | changes)


def record(uuid, captions=CAPTIONS, **changes):
    fields = {"uuid": uuid, "event_count": len(captions), "event_range": f"e1-e{len(captions)}"}
    fields |= {"prompt_variant_id": 5, "prompt_variant_name": "plain", "global_caption": world.PROMPT}
    return fields | {"event_captions": captions} | changes


def annotated(uuid, first_id=1):
    events = [
        {"event_id": n, "start_time": e.start, "end_time": e.end, "caption": e.caption, "has_animal": n == first_id}
        for n, e in enumerate(TIMELINE.events, first_id)
    ]
    return {"uuid": uuid, "global_prompt": {"short_caption": world.PROMPT}, "events": events}


def video_name(uuid, seed=0):
    return f"{uuid}_e1-e3_v05_plain_seed{seed:04d}.mp4"


def write_inputs(root, uuids):
    """A clean video, a record and annotations for each uuid. Returns the options that name the last two."""
    for index, uuid in enumerate(uuids):
        write_video(root / "videos" / video_name(uuid), world.render(TIMELINE, np.random.default_rng(index)), world.FPS)
    records = write_json(root / "records.json", [record(uuid) for uuid in uuids])
    annotations = write_json(root / "annotations.json", {"videos": [annotated(uuid) for uuid in uuids]})
    return "--records", records, "--annotations", annotations
