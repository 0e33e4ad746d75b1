"""A damaged file is read, or gets an InputError that names it. Nothing else may be raised."""

import os
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mev_wan import InputError
from mev_wan.data import read_annotations, read_exclusions, update_splits
from mev_wan.data.video.media import index_shard
from mev_wan.files.stored import read_stored
from mev_wan.generation.plan import Planner
from mev_wan.generation.record import read_record
from mev_wan.models.adapters.settings import AdapterConfig
from mev_wan.timeline import read_timelines
from mev_wan.training.cache.manifest import Manifest
from tests.stored.test_v1 import V1

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 25))
PIECES = (
    *b"""" ' , ; : { } [ ] [] {} - | # &a *a ! <<: ? null true 0 -1 1e999 1e-320 NaN 1:30 "" "\\ud800" ../x""".split(),
    *(b"", b" ", b"\n", b"\r", b"\t", b"\0", b"\xff", b"\xef\xbb\xbf", "²".encode(), b"9" * 400),
)
NANO = Planner.of({"model": "nano"})


def plan(path):
    timelines, sidecar = read_timelines(path), read_record(path)
    for _, place, timeline in timelines:
        try:
            job = NANO.job(timeline, path, place, *(sidecar.asked(NANO), sidecar.defaults(NANO)) if sidecar else [{}])
        except InputError:  # these may name a setting, and not the file
            continue
        timeline.scaled_to(job.request.settings.sampling.num_frames / job.request.settings.sampling.fps)


def annotations(path):
    read_annotations(path, lambda _: None)


SAMPLES = {
    "own.yaml": (plan, b"prompt: &a a ball\nevents:\n- {caption: *a, start: 0, end: 1}\n- {caption: up, duration: 2s}"),
    "relay.json": (plan, b'{"global_prompt": "a", "local_prompts": ["up", "left"], "segment_lengths": [9, 12]}'),
    "spans.json": (
        plan,
        b'{"local_prompts": "up | left", "segment_intervals": [[0, 1], [1, 2]], "time_unit": "seconds"}',
    ),
    "longlive.jsonl": (
        plan,
        b'{"prompts": ["up", "left"], "switch_frame_indices": [9], "num_output_frames": 21}\n' * 2,
    ),
    "record.json": (plan, "videos/ball.json"),
    "edited.json": (plan, "../v2/videos/edited.json"),
    "mev.json": (annotations, "annotations/takes.json"),
    "mev.csv": (annotations, "annotations/takes.csv"),
    "mev.parquet": (annotations, "annotations/takes.parquet"),
    "activitynet.json": (
        annotations,
        b'{"v": {"duration": 9, "timestamps": [[0, 4], [3, 9]], "sentences": ["a", "b"]}}',
    ),
    "charades.txt": (annotations, b"AO8RW 0.0 6.9##a person sits.\nAO8RW 7 9##a person stands.\n"),
    "sheet.csv": (annotations, b"video;start;end;caption\na.mp4;0:01,5;0:04;one\n;0:04;0:09;two\n"),
    "cuts.llc": (annotations, b"{version: 1, mediaFileName: 'a.mp4', cutSegments: [{start: 0, end: 2, name: 'one'}]}"),
    "splits.json": (lambda path: update_splits(path, [], excluded={"toy-00002"}), "splits.json"),
    "adapter.json": (lambda path: read_stored(path, AdapterConfig), "adapter/adapter.json"),
    "adapter-3.json": (lambda path: read_stored(path, AdapterConfig), "../v3/adapter/adapter.json"),
    "mev-cache.json": (lambda path: read_stored(path, Manifest), "../v2/cache/mev-cache.json"),
    "gone.txt": (read_exclusions, b"# withdrawn\ntoy-1  # asked\nsha256:" + b"ab" * 32),
    "shard.tar": (index_shard, "release/videos/mev-000000.tar"),
}


@pytest.mark.parametrize("name", SAMPLES)
@settings(max_examples=EXAMPLES, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 2**16), st.integers(0, 2), st.sampled_from(PIECES)), max_size=3))
def test_damage(tmp_path_factory, name, edits):
    read, sample = SAMPLES[name]
    sample = (V1 / sample).read_bytes() if isinstance(sample, str) else sample
    tokens = re.findall(rb'"[^"\n]{0,60}"|[\w.]+|\s+|\0+|.', sample, re.DOTALL)
    for place, count, piece in edits:
        place %= len(tokens)
        tokens[place : place + count] = [piece]
    path = tmp_path_factory.getbasetemp() / f"fuzzed-{name}"
    path.write_bytes(b"".join(tokens))
    try:
        read(path)
    except InputError as error:
        if not edits or path.name not in str(error):
            raise
