from unittest.mock import Mock

import numpy as np
import pytest
import torch
from diffusers import WanImageToVideoPipeline, WanPipeline
from PIL import Image
from transformers import CLIPImageProcessorPil, CLIPVisionConfig, CLIPVisionModel

from mev_wan import Event, InputError, MEVWanPipeline, Timeline, generate
from mev_wan.data import read_video, write_video
from mev_wan.generation.options import setup_from
from mev_wan.generation.record import read_record
from mev_wan.models.adapters.settings import AdapterDesign
from mev_wan.models.adapters.weights import add_adapter
from mev_wan.models.vae import encode_frames
from tests.fixtures import disturb_adapter, relative_error, stock_transformer
from tests.models.wan.test_few_steps import write_lora

SMALL = {"height": 16, "width": 32, "num_inference_steps": 3}
TIMELINE = Timeline("a hill", [Event("one", 0, 0.3), Event("two", 0.3, 0.55), Event("three", 0.55, 17 / 16)])
CLIP = np.random.default_rng(0).integers(256, size=(17, 16, 32, 3), dtype=np.uint8)
FIRST, LAST = map(Image.fromarray, CLIP[:2])
CLIP_TOKENS = {"image_dim": 8, "added_kv_proj_dim": 32, "in_channels": 36}
IMAGE_MODELS = {
    "5B": ({}, {"expand_timesteps": True}, {}),
    "2.1": (CLIP_TOKENS, {}, {}),
    "2.1 first and last": (CLIP_TOKENS | {"pos_embed_seq_len": 10}, {}, {"last_image": LAST}),
    "2.2": ({"in_channels": 36}, {"boundary_ratio": 0.8}, {}),
    "2.2 first and last": ({"in_channels": 36}, {"boundary_ratio": 0.8}, {"last_image": LAST}),
}


def sample(pipe, prompt, **options):
    return pipe(prompt=prompt, **{"generator": torch.Generator().manual_seed(1)} | SMALL | options).frames


def with_adapter(pipe):
    for model in filter(None, (pipe.transformer, pipe.transformer_2)):
        add_adapter(model, AdapterDesign(lora_rank=2))
        disturb_adapter(model)
    return pipe


@pytest.fixture
def pipe(stock_folder):
    return with_adapter(MEVWanPipeline.from_pretrained(stock_folder))


@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_wans_image_models_are_stock_without_events(name, stock_folder, tmp_path):
    sizes, settings, more = IMAGE_MODELS[name]
    parts = WanPipeline.from_pretrained(stock_folder).components | {"transformer": stock_transformer(**sizes)}
    if "boundary_ratio" in settings:
        parts["transformer_2"] = stock_transformer(1, **sizes)
    if "image_dim" in sizes:
        widths = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
        parts["image_encoder"] = CLIPVisionModel(CLIPVisionConfig(**widths, image_size=8, patch_size=4))
        parts["image_processor"] = CLIPImageProcessorPil(size=8, crop_size=8)
    WanImageToVideoPipeline(**parts, **settings).save_pretrained(folder := tmp_path / "model")
    stock, call = WanImageToVideoPipeline.from_pretrained(folder), {"image": FIRST, "num_frames": 9} | more
    expected, pipe = sample(stock, "a hill", **call), MEVWanPipeline.from_pretrained(folder)
    for ours in (pipe, MEVWanPipeline.from_pipe(stock)):
        assert relative_error(sample(ours, "a hill", **call), expected) < 1e-5
    plain = sample(pipe, TIMELINE, **call)
    assert relative_error(plain, expected) > 1e-4
    if name == "2.1":
        with pytest.raises(InputError, match="takes no last image"):
            sample(pipe, TIMELINE, **call, last_image=LAST)
    with pytest.raises(InputError, match="takes no video" if name == "5B" else "give it an image"):
        sample(pipe, TIMELINE, video=CLIP[:5])

    with_adapter(pipe).save_event_adapter(tmp_path / "adapter")
    files = {key: tmp_path / f"{key}.png" for key in ("image", *more)}
    for key, path in files.items():
        call[key].save(path)
    options = {"model": folder, "adapter": tmp_path / "adapter", "num_frames": 9, "seed": 1, "device": "cpu"}
    if name == "2.2":
        options |= {"lora_2": write_lora(tmp_path / "low.safetensors"), "guidance_2": 2.0}
        pipe.load_lora_weights(options["lora_2"], load_into_transformer_2=True)
        call["guidance_scale_2"] = 2.0
    generate(TIMELINE, tmp_path / "a.mp4", **options, **files, **SMALL)
    frames = np.concatenate(list(pipe.stream(TIMELINE, generator=torch.Generator().manual_seed(1), **call, **SMALL)))
    assert relative_error(frames[None] / 255, plain) > 1e-3
    write_video(tmp_path / "b.mp4", frames, pipe.sampling.fps if name != "5B" else 24)
    assert relative_error(read_video(tmp_path / "a.mp4"), read_video(tmp_path / "b.mp4")) < 0.01


@pytest.mark.parametrize(
    ("given", "clean"),
    [({"image": FIRST}, [0]), ({"video": CLIP[:9]}, [0, 1, 2]), ({"video": CLIP, "redo": 2}, [0, 1, 3, 4])],
)
def test_given_frames_are_clean_at_timestep_zero_in_every_pass(pipe, given, clean):
    seen, expected = [], encode_frames(pipe.vae, CLIP[None])[:, :, clean]
    pipe.transformer.register_forward_hook(lambda _, args, kwargs, out: seen.append(kwargs), with_kwargs=True)
    latents = sample(pipe, TIMELINE, output_type="latent", **given)
    assert len(seen) == 6
    for inputs in seen:
        assert [index for index, t in enumerate(inputs["timestep"][0]) if t == 0] == clean
        assert relative_error(inputs["hidden_states"][:, :, clean], expected) < 1e-5
    assert relative_error(latents[:, :, clean], expected) < 1e-5
    sample(pipe, TIMELINE)
    assert seen[-1]["timestep"].shape == (1,)


def test_frames_outside_a_retake_stay_exactly(pipe):
    takes = (sample(pipe, [TIMELINE] * 2, video=CLIP, redo=(0.3, 0.55)) * 255).round()
    for take in takes:
        assert np.flatnonzero((take != CLIP).any((1, 2, 3))).tolist() == [5, 6, 7, 8]


def test_a_long_take_is_extended_from_its_last_frames_alone(pipe):
    seen, long = [], np.concatenate([CLIP] * 300)  # past the model's last position
    timeline = Timeline("a hill", [Event("one", 0, len(long) / 16), Event("two", len(long) / 16, (len(long) + 9) / 16)])
    pipe.transformer.register_forward_hook(lambda _, args, kwargs, out: seen.append(kwargs), with_kwargs=True)
    take = np.concatenate(list(pipe.stream(timeline, video=long, **SMALL)))
    assert len(take) == len(long) + 9
    assert np.array_equal(take[: len(long)], long)
    times, timestep = seen[0]["encoder_hidden_states"].frame_times[0], seen[0]["timestep"][0]
    assert len(times) == 13
    assert ((times > len(long) / 16) == (timestep > 0)).all()


def test_a_model_that_has_not_learned_them_is_refused(pipe, stock_folder, tmp_path):
    pipe.save_pretrained(tmp_path)
    assert sample(MEVWanPipeline.from_pretrained(tmp_path), TIMELINE, image=FIRST).shape[1] == 17
    pipe.unload_event_adapter()
    for given in ({"image": FIRST}, {"video": CLIP[:5]}):
        with pytest.raises(InputError, match=r"takes no .* (no|this) adapter.* default design"):
            sample(pipe, TIMELINE, **given)


def test_a_record_keeps_the_picture_and_the_lora_that_are_not_named():
    recorded = setup_from({"model": "m", "lora": ["high"], "lora_2": ["low"]})
    assert [lora.path for lora in setup_from({"lora_2": ["new"]}, recorded).loras] == ["high", "new"]


def test_pictures_go_to_where_an_offloaded_vae_will_run(pipe, monkeypatch):
    monkeypatch.setattr("mev_wan.models.vae.wan.get_module_execution_device", lambda _: torch.device("meta"))
    monkeypatch.setattr("mev_wan.models.vae.wan.Coder.__call__", encode := Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        sample(pipe, TIMELINE, image=FIRST)
    assert encode.call_args.args[0][0].is_meta


def test_a_record_is_redone_with_one_caption_changed(pipe, stock_folder, cli, tmp_path, monkeypatch):
    pipe.save_event_adapter(tmp_path / "adapter")
    take = generate(TIMELINE, tmp_path / "a.mp4", model=stock_folder, adapter=tmp_path / "adapter", **SMALL)
    before, retake = take.read_bytes(), (tmp_path / "a.json", "--redo", 2, "--caption", "other")
    assert cli("generate", *retake, "--out", tmp_path / "b.mp4")[0] == 0
    record = read_record(tmp_path / "b.json")
    assert [event["caption"] for event in record.timeline["events"]] == ["one", "other", "three"]
    assert record.given == {"video": str(take), "redo": 2, "kept": ((0, 1, 0), (13, 17, 0))}
    assert generate(tmp_path / "b.json", tmp_path / "c.mp4").read_bytes() == (tmp_path / "b.mp4").read_bytes()
    assert cli("generate", tmp_path / "a.json", "--redo", "0.3-0.5", "--out", tmp_path / "d.mp4")[0] == 0
    assert "already made" in cli("generate", tmp_path / "d.json", "--out", tmp_path / "d.mp4", "--resume")[1].err
    assert (
        generate(tmp_path / "b.json", tmp_path / "f.mp4", video=take).read_bytes() == (tmp_path / "b.mp4").read_bytes()
    )
    generate(tmp_path / "d.json", tmp_path / "g.mp4", redo=1)  # a retake of a retake

    monkeypatch.setattr("mev_wan.generation.run.load_setup", None)  # each of these fails before any weights load
    for words, message in (
        ((*retake, "--out", take, "--overwrite"), "the new video is made from it"),
        ((tmp_path / "a.json", "--image", take), "a.mp4: not a readable picture"),
        ((tmp_path / "a.json", "--video", take, "--num-frames", 9), "longer than the timeline"),
        ((tmp_path / "a.json", "--redo", "3-4"), "not a span inside the video"),
        ((tmp_path / "a.json", "--redo", "two"), "an event's number"),
        ((tmp_path / "a.json", "--caption", "other"), "--caption needs --redo"),
    ):
        status, printed = cli("generate", "--out", tmp_path / "e.mp4", *words)
        assert status == 1 and message in printed.err
    assert take.read_bytes() == before
    write_video(take, CLIP, 16)
    assert "its video has changed" in cli("generate", tmp_path / "b.json", "--out", tmp_path / "e.mp4")[1].err
