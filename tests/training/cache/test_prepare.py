import json
import shutil

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKLWan, WanPipeline
from safetensors.torch import load_file

from mev_wan import InputError
from mev_wan.data import read_annotations
from mev_wan.models.vae import encode_frames
from mev_wan.toy import world
from mev_wan.training.cache.manifest import TENSOR, read_manifest, tensor_path
from tests.fixtures import relative_error, write_stock_folder


def load(cache, key):
    return load_file(tensor_path(cache, key))[TENSOR]


def files(cache):
    return {path: path.stat().st_mtime_ns for path in cache.rglob("*.safetensors")}


@pytest.fixture
def release(toy_release, tmp_path):
    return shutil.copytree(toy_release, tmp_path / "release")


def edit_videos(release, change):
    path = release / "annotations" / "mev.json"
    content = json.loads(path.read_text())
    change([video for video in content["videos"] if len(video["events"]) > 1])
    path.write_text(json.dumps(content))


def test_the_cached_latent_is_stock_diffusers_normalised_mode(toy_release, stock_folder, make_cache, tmp_path):
    from mev_wan.data import read_video

    manifest = make_cache(toy_release, stock_folder, tmp_path, world.NUM_FRAMES, min_events=4, max_events=4)
    sample = manifest.samples[0]
    shard = toy_release / "videos" / "mev-000000.tar"
    frames = np.concatenate([read_video(f"{shard}::{sample.take}_event{number}.mp4") for number in range(1, 5)])

    stock = WanPipeline.from_pretrained(stock_folder)
    pixels = stock.video_processor.preprocess_video(frames.astype(np.float32) / 255)
    mean, std = (torch.tensor(stock.vae.config[key]).view(16, 1, 1, 1) for key in ("latents_mean", "latents_std"))
    expected = (stock.vae.encode(pixels).latent_dist.mode()[0] - mean) / std
    assert expected.shape == (16, 13, 4, 4)
    assert relative_error(load(tmp_path, sample.latents), expected) < 1e-5
    alone = [(stock.vae.encode(pixels[:, :, [n]]).latent_dist.mode()[0] - mean) / std for n in range(48, 0, -5)]
    assert relative_error(load(tmp_path, sample.pictures), torch.cat(alone, 1)) < 1e-5


def test_the_vae_is_never_given_a_count_that_it_would_cut(stock_folder):
    with pytest.raises(ValueError, match=r"4n\+1 frames, not 8"):
        encode_frames(AutoencoderKLWan.from_pretrained(stock_folder / "vae"), np.zeros((1, 8, 16, 16, 3), np.uint8))


def test_every_group_is_cached_with_its_captions_and_scaled_spans(cache, toy_release, stock_folder):
    manifest, stock = read_manifest(cache), WanPipeline.from_pretrained(stock_folder)
    takes = {take.id: take.timeline.events for take in read_annotations(toy_release / "annotations" / "mev.json")}
    assert len(manifest.samples) == sum(len(events) * (len(events) - 1) // 2 for events in takes.values())
    assert [skip.place for skip in manifest.skipped] == [f"take {id}" for id, events in takes.items() if not events[1:]]

    sample = next(sample for sample in manifest.samples if sample.first_event == 1)
    events = takes[sample.take][1 : 1 + len(sample.captions)]
    seconds = events[-1].end - events[0].start
    spans = np.array([(event.start, event.end) for event in events]) - events[0].start
    assert np.allclose(sample.spans, spans / seconds * 9 / 16)
    assert sample.speedup == pytest.approx(seconds * 16 / 9)
    texts = {sample.prompts["short"]: world.PROMPT, manifest.empty_prompt: "", sample.captions[1]: events[1].caption}
    for key, text in texts.items():
        (padded,), _ = stock.encode_prompt(text, do_classifier_free_guidance=False, max_sequence_length=512)
        torch.testing.assert_close(load(cache, key), padded[padded.any(1)].detach())


def test_only_what_changed_is_made_again(release, stock_folder, make_cache, tmp_path):
    out = tmp_path / "cache"
    first = make_cache(release, stock_folder, out).samples[0]
    before = files(out)
    edit_videos(release, lambda videos: videos[0]["events"][0].update(caption="something new"))
    second = make_cache(release, stock_folder, out).samples[0]
    assert files(out).items() - before.items() == {(p := tensor_path(out, second.captions[0]), p.stat().st_mtime_ns)}

    assert make_cache(release, stock_folder, out, height=16).samples[0].latents != first.latents
    other = make_cache(release, write_stock_folder(tmp_path / "other", seed=1), out).samples[0]
    assert other.latents != first.latents
    assert other.prompts != first.prompts


def test_missing_footage_costs_its_take_alone_and_is_listed(release, cache, stock_folder, make_cache, tmp_path):
    edit_videos(release, lambda videos: videos[0]["events"][1].update(filename="gone.mp4"))
    manifest, whole = make_cache(release, stock_folder, tmp_path / "cache"), read_manifest(cache)
    lost = whole.samples[0].take
    assert manifest.samples == [sample for sample in whole.samples if sample.take != lost]
    assert manifest.skipped[-1].place == f"take {lost}"
    assert "gone.mp4" in manifest.skipped[-1].reason


def test_a_group_across_a_stretch_with_no_footage_is_listed(release, stock_folder, make_cache, tmp_path):
    edit_videos(
        release, lambda videos: next(v for v in videos if len(v["events"]) == 4)["events"][1].update(caption="")
    )
    manifest = make_cache(release, stock_folder, tmp_path / "cache")
    gaps = [skip for skip in manifest.skipped if "no footage" in skip.reason]
    assert len(gaps) == 2  # events 1 and 3, and events 1, 3 and 4
    assert all(
        a[1] == pytest.approx(b[0]) for s in manifest.samples for a, b in zip(s.spans, s.spans[1:], strict=False)
    )


def test_groups_over_the_speed_cap_are_listed(toy_release, cache, stock_folder, make_cache, tmp_path):
    manifest, whole = make_cache(toy_release, stock_folder, tmp_path, max_speedup=4), read_manifest(cache)
    assert manifest.samples == [sample for sample in whole.samples if sample.speedup <= 4]
    assert len(manifest.skipped) - len(whole.skipped) == len(whole.samples) - len(manifest.samples) > 0
    with pytest.raises(InputError, match="no group of events"):
        make_cache(toy_release, stock_folder, tmp_path, max_speedup=0.1)
