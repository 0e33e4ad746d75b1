"""Whole videos of several shapes: buckets, clipping, prompts, splits and exclusions."""

import hashlib
import json
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file

from mev_wan import InputError
from mev_wan.data import Footage, Subset, write_video
from mev_wan.models.folder import ModelFolder
from mev_wan.models.sampling import Sampling
from mev_wan.timeline import Event, EventGroup
from mev_wan.training.cache.manifest import MANIFEST, TENSOR, read_manifest, tensor_path
from mev_wan.training.cache.plan import Buckets, Plan
from mev_wan.training.cache.prepare import prepare

SETTINGS = Sampling(height=16, width=16, num_frames=5)


class Dataset:
    def __init__(self, root, model):
        self.root, self.model, self.cache, self.videos = root, ModelFolder.find(model), root / "cache", []

    def add(self, name, edges=(0, 0.5, 1), size=(16, 16), prompt=None, **labels):
        """Two seconds of video. The first caption is the same in every take."""
        frames = np.random.default_rng(len(self.videos)).integers(0, 256, (32, *size, 3), dtype=np.uint8)
        write_video(self.root / f"{name}.mp4", frames, 16)
        events = [
            {"start_time": edges[n], "end_time": edges[n + 1], "caption": f"{name} {n}" if n else "shared", **labels}
            for n in range(len(edges) - 1)
        ]
        self.videos.append({"uuid": name, "global_prompt": prompt, "events": events})

    def prepare(self, settings=SETTINGS, buckets=None, **options):
        (self.root / "a.json").write_text(json.dumps({"videos": self.videos}))
        plan = Plan(self.root / "a.json", settings, buckets or Buckets.of(settings), **options)
        return prepare(plan, Footage(self.root), self.model, self.cache, "cpu")

    def load(self, key):
        return load_file(tensor_path(self.cache, key))[TENSOR]

    def stored(self):
        return {path.stem for path in self.cache.rglob("*.safetensors")}


@pytest.fixture
def data(tmp_path, stock_folder):
    return Dataset(tmp_path, stock_folder)


def keys(manifest, *takes):
    return {manifest.empty_prompt}.union(*(sample.keys for sample in manifest.samples if sample.take in takes))


def reasons(manifest):
    return {skip.place.removeprefix("take "): skip.reason for skip in manifest.skipped}


def test_every_group_goes_to_its_nearest_bucket_however_short_or_rare(data):
    data.add("wide", (0, 0.05, 0.1, 0.6, 2), size=(20, 36))
    data.add("tall", (0, 0.3, 0.6), size=(64, 16))
    manifest = data.prepare(buckets=Buckets.of(SETTINGS, [(16, 16), (16, 32), (32, 16)], [5, 9, 17]))
    assert not manifest.skipped
    wide = [(frames, 16, 32) for frames in (5, 9, 17, 9, 17, 17)]
    assert [sample.shape for sample in manifest.samples] == [*wide, (9, 32, 16)]
    for sample in manifest.samples:
        frames, height, width = sample.shape
        assert data.load(sample.latents).shape == (16, frames // 4 + 1, height // 8, width // 8)
        assert sample.spans[-1][1] == pytest.approx(frames / 16)
    assert manifest.samples[-1].speedup == pytest.approx(0.6 * 16 / 9)
    assert manifest.settings == SETTINGS.replace(num_frames=17, width=32)


def test_of_equal_aspect_ratios_the_nearest_area_wins():
    buckets = Buckets.of(SETTINGS, [(240, 416), (480, 832), (832, 480)])
    assert [buckets.size_for(*size) for size in ((180, 320), (720, 1280))] == [(240, 416), (480, 832)]


def test_a_longer_bucket_saves_a_group_from_the_speed_cap(data):
    data.add("a", (0, 0.2, 0.4))
    (sample,) = data.prepare(buckets=Buckets.of(SETTINGS, lengths=[5, 17]), max_speedup=1.1).samples
    assert sample.shape[0] == 17


@pytest.mark.parametrize("longest_only", [False, True])
def test_events_past_the_videos_real_end_are_clipped_or_listed(data, longest_only):
    data.add("late", (0, 1, 7, 9))
    data.add("later", (1, 3, 4))
    manifest = data.prepare(longest_only=longest_only)
    (sample,) = manifest.samples
    assert np.allclose(sample.spans, np.array([[0, 1], [1, 2]]) * 5 / 32)
    assert str(manifest.clipped[0]).startswith("take late, the event from 1 to 7 s: it is clipped")
    assert "ended by then, at 2.00 s" in reasons(manifest)["late, the event from 7 to 9 s"]
    assert "fewer than 2 events" in reasons(manifest)["later"]


def test_each_prompt_length_is_cached_unless_fewer_are_asked_for(data):
    data.add("a", prompt={"short_caption": "s", "middle_caption": "mmm", "long_caption": "lllll"})
    data.add("b", prompt={"long_caption": "lllll"})
    data.add("c")

    def tokens(manifest):
        return [{name: len(data.load(key)) for name, key in sample.prompts.items()} for sample in manifest.samples]

    assert tokens(data.prepare(prompts=["middle"])) == [{"middle": 5}, {"long": 7}, {"short": 1}]
    assert tokens(data.prepare())[0] == {"short": 3, "middle": 5, "long": 7}


def test_new_footage_or_a_new_text_length_is_never_served_old_tensors(data):
    data.add("a")
    (first,) = data.prepare().samples
    write_video(data.root / "a.mp4", np.zeros((32, 16, 16, 3), np.uint8), 16)
    (second,) = data.prepare(SETTINGS.replace(max_sequence_length=3)).samples
    assert not data.load(second.latents).equal(data.load(first.latents))
    assert (len(data.load(first.captions[0])), len(data.load(second.captions[0]))) == (8, 3)


def test_groups_outside_the_subset_are_listed(data):
    data.add("dog", has_animal=True)
    data.add("rock", has_animal=False)
    manifest = data.prepare(subset=Subset(attributes=["has_animal"]))
    assert [sample.take for sample in manifest.samples] == ["dog"]
    assert reasons(manifest) == {"rock, events 1 to 2 (0 to 1 s)": "no event has the attribute has_animal"}


def test_test_videos_and_their_copies_are_listed_and_not_cached(data):
    for name in ("a", "b", "c", "copy"):
        data.add(name)
    data.add("lone", (0, 1))
    shutil.copy(data.root / "c.mp4", data.root / "copy.mp4")
    split = data.root / "split.json"
    split.write_text(json.dumps({"videos": {"a": "train", "b": "validation", "c": "test"}}))
    manifest = data.prepare(split=split)
    assert {sample.take: sample.split for sample in manifest.samples} == {"a": "train", "b": "validation"}
    assert reasons(manifest)["c"] == reasons(manifest)["copy"] == "it is in the test split"
    assert data.stored() == keys(manifest, "a", "b")
    assert "lone" in json.loads(split.read_text())["videos"]
    assert data.prepare() == manifest


@pytest.mark.parametrize("by_hash", [False, True])
@pytest.mark.parametrize("still_there", [False, True])
def test_an_excluded_video_loses_its_tensors_from_every_run(data, by_hash, still_there):
    for name in ("kept", "gone", "copy"):
        data.add(name)
    shutil.copy(data.root / "gone.mp4", data.root / "copy.mp4")
    earlier = data.prepare(SETTINGS.replace(height=32), baselines=True)
    excluded = {hashlib.sha256((data.root / "gone.mp4").read_bytes()).hexdigest() if by_hash else "gone"}
    if not still_there:
        (data.root / "gone.mp4").unlink()
        del data.videos[1]
    for _ in range(2):
        manifest = data.prepare(excluded=excluded)
        assert [sample.take for sample in manifest.samples] == ["kept"]
        assert "exclusion list" in reasons(manifest)["copy"]
        assert data.stored() == keys(earlier, "kept") | keys(manifest, "kept")


def test_an_exclusion_holds_even_if_the_run_then_fails(data):
    data.add("a")
    data.add("b")
    manifest = data.prepare()
    (data.root / "b.mp4").unlink()
    with pytest.raises(InputError, match="nothing is left"):
        data.prepare(excluded={"a"})
    assert [sample.take for sample in read_manifest(data.cache).samples] == ["b"]
    assert data.stored() == keys(manifest, "b")
    with pytest.raises(InputError, match="nothing is left"):
        data.prepare(excluded={"a", "b"})
    assert not (data.cache / MANIFEST).exists()
    assert data.stored() == keys(manifest)


@pytest.mark.parametrize(("longest", "fps"), [(81, 16), (49, 16), (121, 24)])
def test_a_clip_of_a_second_or_more_plays_within_a_sixth_of_its_speed(longest, fps):
    buckets = Buckets.of(Sampling(num_frames=longest, fps=fps)).with_shorter_lengths(4)
    assert all(length % 4 == 1 for length in buckets.lengths) and len(buckets.lengths) <= 13
    for seconds in np.linspace(1, longest / fps, 200):
        group = EventGroup("", 0, (Event("a", 0, seconds),))
        assert group.speedup(buckets.length_for(group, None), fps) == pytest.approx(1, abs=0.16)
