"""Judged results with chosen verdicts, written in the official layout."""

import json
from itertools import combinations

import numpy as np

from mev_wan.data import write_video


def write_clip(path, frames=32, shade=0):
    ramp = np.linspace(shade, 255, frames).astype(np.uint8)
    write_video(path, np.broadcast_to(ramp[:, None, None, None], (frames, 16, 32, 3)), 16)
    return path


def save_result(folder, uuid, verdicts, video=None, *, seed=0, evidence="", captions=True, on_time=None, **event):
    """By default an event is on time if it happens, a pair is in order if both do, and a boundary then gets 5, or 1."""
    events = list(enumerate(verdicts, 1))
    answer = {
        "event_execution": [{"event_id": n, "executed": ok, "evidence": evidence} for n, ok in events],
        "temporal_grounding": [{"event_id": n, "grounded": ok} for n, ok in enumerate(on_time or verdicts, 1)],
        "event_order": {
            "pairwise_order": [
                {"before_event_id": i, "after_event_id": j, "correct": a and b}
                for (i, a), (j, b) in combinations(events, 2)
            ]
        },
        "boundary_transition": [
            {"boundary_id": f"{n}-{n + 1}", "score": 5 if ok and verdicts[n] else 1} for n, ok in events[:-1]
        ],
    }
    entry = _entry(uuid, len(events), video, seed) | {"gemini_response": answer}
    if captions:
        entry["events"] = [{"caption": f"event {n} of {uuid}"} | event for n, _ in events]
    (folder / "raw").mkdir(parents=True, exist_ok=True)
    (folder / "raw" / f"{uuid}-{seed}.mev_eval.json").write_text(json.dumps(entry))


def save_failure(folder, uuid, count, video=None, error="blocked"):
    folder.mkdir(parents=True, exist_ok=True)
    entry = _entry(uuid, count, video, 0) | {"error": error}
    (folder / f"failures-{uuid}.json").write_text(json.dumps([entry]))


def _entry(uuid, count, video, seed):
    names = {"uuid": uuid, "event_range": f"e1-e{count}", "prompt_variant_id": 5, "seed": seed}
    return names | {"event_count": count, "video_path": str(video or f"{uuid}-{seed}.mp4")}
