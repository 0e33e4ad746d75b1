"""Wan-VACE as a model, against diffusers' own pipeline on a narrow random copy."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import WanPipeline, WanVACEPipeline, WanVACETransformer3DModel
from PIL import Image
from safetensors.torch import save_file

from mev_wan import (
    Event,
    InputError,
    Keyframe,
    MEVWanPipeline,
    MEVWanTransformer3DModel,
    Timeline,
    add_event_branch,
    generate,
    load_event_adapter,
    run_timeline,
)
from mev_wan.data import read_video
from mev_wan.generation.record import read_record
from mev_wan.models.adapters.styles import original_name
from mev_wan.models.offload import place_pipeline
from mev_wan.models.wan.self_attention import Dense
from mev_wan.training import EventFlowMatching
from tests.fixtures import TEXT_DIM, relative_error
from tests.models.wan.test_keyframes import write_style
from tests.models.wan.test_sparse_checkpoints import on_two_ranks

SMALL = {"height": 16, "width": 32, "num_inference_steps": 2, "guidance_scale": 3.0, "negative_prompt": "bad"}
EVENTS = [Event("one", 0, 0.5), Event("two", 0.5, 17 / 16)]
CLIP = np.random.default_rng(0).integers(0, 256, (33, 16, 32, 3), np.uint8)
SUBJECTS = [Image.fromarray(CLIP[:3].reshape(48, 32, 3)), Image.fromarray(CLIP[5, :8, :24])]


@pytest.fixture(scope="module")
def folder(stock_folder, tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "ffn_dim": 48, "num_layers": 3, "freq_dim": 16}
    model = WanVACETransformer3DModel(**sizes, text_dim=TEXT_DIM, vace_layers=[0, 2])
    parts = WanPipeline.from_pretrained(stock_folder).components
    with torch.no_grad():  # a random encoder's latents barely depend on the picture
        parts["vae"].quant_conv.weight *= 10
    folder = tmp_path_factory.mktemp("vace")
    WanVACEPipeline(**parts | {"transformer": model}).save_pretrained(folder)
    return folder


@pytest.fixture
def pipe(folder):
    return MEVWanPipeline.from_pretrained(folder)


@pytest.fixture
def stock(folder):
    return WanVACEPipeline.from_pretrained(folder)


def sample(call, *prompt, **options):
    options = SMALL | {"generator": torch.Generator().manual_seed(1), "output_type": "latent"} | options
    return call(*prompt, **options).frames


def control(known, frames=17):
    """As VACE's guide asks: mid-grey frames and a white mask wherever a frame is wanted."""
    video, mask = np.full((frames, 16, 32, 3), 0.5, np.float32), np.ones((frames, 16, 32, 3), np.float32)
    for frame, picture in known.items():
        video[frame], mask[frame] = picture / 255, 0
    return {"video": video[None], "mask": mask[None], "num_frames": frames}


MODES = {
    "text": ({}, {}),
    "first": ({"image": CLIP[0]}, {0: CLIP[0]}),
    "first and last": ({"image": CLIP[0], "last_image": CLIP[1]}, {0: CLIP[0], 16: CLIP[1]}),
    "extension": ({"video": CLIP[:9]}, dict(enumerate(CLIP[:9]))),
    "retake": ({"video": CLIP[:17], "redo": (5 / 16, 13 / 16)}, {n: CLIP[n] for n in (*range(5), *range(13, 17))}),
}


@pytest.mark.parametrize("references", [[], SUBJECTS], ids=len)
@pytest.mark.parametrize("mode", MODES)
def test_each_mode_is_diffusers_pipeline_given_the_same_frames_and_mask(pipe, stock, mode, references):
    ours, known = MODES[mode]
    expected = sample(stock, "a hill", **control(known), reference_images=references or None)[:, :, len(references) :]
    assert relative_error(sample(pipe, "a hill", num_frames=17, reference=references, **ours), expected) < 1e-4
    if known or references:
        assert relative_error(sample(pipe, "a hill", num_frames=17), expected) > 2e-3


@pytest.mark.parametrize("adapter", [False, True])
def test_with_events_it_is_run_timeline_on_that_pipeline(pipe, stock, tmp_path, adapter):
    if adapter:
        add_event_branch(pipe)
        for weight in pipe.transformer.parameters():
            weight.data += 0.05 * torch.randn_like(weight) * weight.requires_grad
        pipe.save_event_adapter(tmp_path / "adapter")
        load_event_adapter(stock.transformer, tmp_path / "adapter")
    ours = sample(pipe, Timeline("a hill", EVENTS, [Keyframe(6.5 / 16, CLIP[3])], SUBJECTS), shift=3)
    theirs = control({6: CLIP[3]}) | {"reference_images": SUBJECTS, "shift": 3}
    assert relative_error(ours, sample(run_timeline, stock, Timeline("a hill", EVENTS), **theirs)[:, :, 2:]) < 1e-4
    with pytest.raises(InputError, match="cannot honour references"):
        run_timeline(stock, Timeline("a hill", EVENTS, references=SUBJECTS))


def test_each_piece_of_a_long_video_goes_on_from_the_last_and_sees_the_references(pipe, stock, monkeypatch):
    pipe.sampling = pipe.sampling.replace(num_frames=17)
    monkeypatch.setattr(type(pipe.info), "trained_frames", 5)
    seen = []
    pipe.transformer.vace_patch_embedding.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    timeline = Timeline("a hill", EVENTS, references=SUBJECTS[:1]).scaled_to(29 / 16)
    frames = np.concatenate(list(pipe.stream(timeline, **SMALL | {"num_inference_steps": 1, "guidance_scale": 1})))
    assert len(frames) == 29 and len(seen) == 2
    stock.transformer.vace_patch_embedding.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    sample(stock, "a hill", **control(dict(enumerate(frames[12:17]))), reference_images=SUBJECTS[:1])
    assert relative_error(seen[1], seen[2]) < 1e-4


def test_loras_offload_and_the_step_cache_reach_the_control_blocks(pipe, folder, tmp_path):
    layers = (
        "vace_blocks.0.before_proj",
        "vace_blocks.1.after_proj",
        "vace_blocks.1.self_attn.v",
        "blocks.1.self_attn.o",
    )
    parts = {"lora_A": (2, 32), "lora_B": (32, 2)}
    tensors = {
        f"diffusion_model.{name}.{part}.weight": torch.randn(parts[part]) / 3 for name in layers for part in parts
    }
    save_file(tensors, path := tmp_path / "style.safetensors")
    plain, timeline = sample(pipe, Timeline("", EVENTS)), Timeline("", [replace(e, lora=str(path)) for e in EVENTS])
    on_events = sample(pipe, timeline)
    pipe.load_lora_weights(path)
    assert relative_error(on_events, sample(pipe, Timeline("", EVENTS))) < 1e-4 < relative_error(on_events, plain)
    for mode in ("group", "sequential"):
        place_pipeline(offloaded := MEVWanPipeline.from_pretrained(folder), mode, torch.device("cpu"))
        assert relative_error(sample(offloaded, timeline), on_events) < 1e-4

    calls, model = [], pipe.transformer
    for block in (model.blocks[2], model.vace_blocks[1]):
        block.ffn.register_forward_hook(lambda ffn, *_: calls.append(ffn))
    sample(pipe, "a hill", num_frames=9, num_inference_steps=10, preset="fast", reference=SUBJECTS)
    assert calls.count(model.blocks[2].ffn) == calls.count(model.vace_blocks[1].ffn) < 20


def test_two_ranks_make_one_ranks_pieces_with_references_keyframes_event_loras_and_few_steps(folder, tmp_path):
    pipes, lora = [MEVWanPipeline.from_pretrained(folder) for _ in range(2)], tmp_path / "style.safetensors"
    events = [EVENTS[0], replace(EVENTS[1], lora=write_style(lora, "vace_blocks.1.proj_out", "blocks.1.attn1.to_v"))]
    timeline = Timeline("a hill", events, [Keyframe(0.9, CLIP[0])], SUBJECTS[:1]).scaled_to(93 / 16)

    def run(rank):
        return sample(pipes[rank], timeline, width=16, sampler="fastwan", guidance_scale=1, preset="fast")

    expected = run(0)
    assert expected.shape[2] == 24
    for result in on_two_ranks([pipe.transformer for pipe in pipes], run):
        assert relative_error(result, expected) < 1e-4


@pytest.mark.parametrize("kind", ["vsa", "sla"])
@torch.no_grad()
def test_control_blocks_stay_dense_beside_sparse_ones(stock, kind):
    model, hints = MEVWanTransformer3DModel.from_config(stock.transformer.config, sparse_attention=kind), []
    model.vace_blocks[1].register_forward_hook(lambda _, __, output: hints.append(output[1]))
    call = torch.randn(1, 16, 5, 16, 16), torch.ones(1), torch.randn(1, 3, TEXT_DIM)
    control = torch.randn(1, 96, 5, 16, 16)
    sparse, dense = (model(*call, control_hidden_states=control, self_attention=way).sample for way in (None, Dense()))
    assert torch.equal(*hints) and not torch.equal(sparse, dense)


def test_it_loads_from_a_pipeline_a_single_file_and_its_own_folder(pipe, stock, folder, tmp_path):
    save_file({original_name(k): v for k, v in stock.transformer.state_dict().items()}, tmp_path / "vace.safetensors")
    pipe.save_pretrained(tmp_path / "saved")
    expected = sample(pipe, "a hill", num_frames=9, image=CLIP[0])
    for other in (
        MEVWanPipeline.from_pipe(stock),
        MEVWanPipeline.from_pretrained(folder, transformer=tmp_path / "vace.safetensors"),
        MEVWanPipeline.from_pretrained(tmp_path / "saved"),
    ):
        assert relative_error(sample(other, "a hill", num_frames=9, image=CLIP[0]), expected) < 1e-5


def test_the_command_keeps_references_in_its_record_and_an_edit_inherits_them(cli, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, picture in zip(("a.png", "b.png"), SUBJECTS, strict=True):
        picture.save(name)
    story = "references: [a.png]\nevents: [{caption: one, duration: 1}, {caption: %s, duration: 1}]"
    Path("first.yaml").write_text(story % "two")
    Path("second.yaml").write_text(story % "other")
    words = "--model", folder, "--height", 16, "--width", 32, "--steps", 1, "--reference", "b.png"
    assert cli("generate", "first.yaml", *words, "--out", "1.mp4")[0] == 0
    first = read_record(Path("1.json"))
    assert (first.settings.shift, first.settings.guidance_scale, first.method["binding"]) == (16, 5, "training-free")
    assert generate("1.json", "again.mp4").read_bytes() == Path("1.mp4").read_bytes()

    assert "making 0.81–2.06 s" in cli("generate", "second.yaml", "--from", "1.mp4", "--out", "2.mp4")[1].err
    assert read_record(Path("2.json")).given["reference"] == [str(tmp_path / "b.png")]
    assert len(read_video("2.mp4")) == 33
    shutil.copy("a.png", "b.png")
    assert "its reference 1 has changed" in cli("generate", "1.json", "--out", "3.mp4")[1].err
    assert "all of it anew" in cli("generate", "first.yaml", "--from", "1.mp4", "--out", "3.mp4")[1].err


def test_refusals_name_a_model_that_can_and_training_is_refused(cli, folder, stock_folder, toy_release, tmp_path):
    SUBJECTS[0].save(picture := tmp_path / "a.png")
    asked = [({"reference": picture}, []), ({"image": picture}, []), ({}, [Keyframe(0.5, picture)])]
    for options, keyframes in asked:
        with pytest.raises(InputError, match=r"takes no .* Wan-AI/Wan2\.1-VACE-1\.3B-Diffusers does"):
            generate(Timeline("", EVENTS, keyframes), tmp_path / "v.mp4", model=stock_folder, **options)
    with pytest.raises(InputError, match="cannot go with a window"):
        generate(Timeline("", EVENTS), tmp_path / "v.mp4", model=folder, reference=picture, self_attention="windowed")
    status, printed = cli("prepare", toy_release, "--model", folder, "--out", tmp_path / "cache")
    assert status == 1 and "VACE models cannot be trained" in printed.err and not (tmp_path / "cache").exists()
    with pytest.raises(InputError, match="VACE models cannot be trained"):
        EventFlowMatching.from_pretrained(folder)


def test_doctor_compares_it_with_diffusers(cli, folder):
    status, printed = cli("doctor", "--model", folder, "--device", "cpu")
    assert status == 0 and "one step of the transformer" in printed.out
