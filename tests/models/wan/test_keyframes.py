"""Keyframes, a LoRA on one event, and long videos in pieces."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from diffusers import WanPipeline
from safetensors.torch import load_file, save_file

from mev_wan import Event, InputError, Keyframe, MEVWanPipeline, MEVWanTransformer3DModel, Timeline, run_timeline
from mev_wan.models.offload import place_pipeline
from mev_wan.models.window import TimeWindow
from tests.fixtures import TEXT_DIM, random_events, relative_error, stock_transformer
from tests.models.wan.test_conditioning import CLIP, SMALL, TIMELINE, sample, with_adapter


@pytest.fixture
def pipe(stock_folder):
    return with_adapter(MEVWanPipeline.from_pretrained(stock_folder))


@torch.no_grad()
def test_a_keyframe_at_the_next_position_is_one_more_frame_of_stock_wan():
    stock = stock_transformer()
    latents, text = torch.randn(2, 16, 4, 4, 6), torch.randn(2, 7, TEXT_DIM)
    timestep = torch.tensor([700.0, 700, 700, 0]).repeat_interleave(6).expand(2, -1)
    model = MEVWanTransformer3DModel.from_wan(stock, None)
    found, moved = (
        model(latents[:, :, :3], timestep[:, 0], text, keyframes=(latents[:, :, 3:], [n])).sample for n in (3, 1.6)
    )
    assert relative_error(found, stock(latents, timestep, text).sample[:, :, :3]) < 1e-5 < relative_error(found, moved)


def test_keyframes_change_no_other_frames_binding():
    model, (events, times), seen = MEVWanTransformer3DModel.from_wan(stock_transformer()), random_events(), []
    events = events._replace(spans=torch.tensor([[0, 0.5], [0.5, 0.55], [0.55, 1.3]]).expand(2, -1, -1))
    model.blocks[0].register_forward_pre_hook(lambda _, given: seen.append(given[1].events))
    call = torch.randn(2, 16, 6, 2, 2), torch.ones(2), torch.randn(2, 7, TEXT_DIM)
    model(*call, events=events, frame_times=times)
    with_extra = torch.cat([times, torch.full((2, 1), 0.52)], 1)
    model(*call, events=events, frame_times=with_extra, keyframes=(torch.randn(1, 16, 1, 2, 2), [2.3]))
    assert torch.equal(seen[1].bias[:, :6], seen[0].bias) and seen[1].bias[0, 6].argmax() == 1


@torch.no_grad()
def test_under_the_window_a_keyframe_reaches_the_frames_around_it_and_no_others():
    model = MEVWanTransformer3DModel.from_wan(stock_transformer(num_layers=1), None)
    call, window = (torch.randn(1, 16, 20, 2, 4), torch.ones(1), torch.randn(1, 7, TEXT_DIM)), TimeWindow(7)
    plain = model(*call, self_attention=window).sample
    first, second = (
        model(*call, self_attention=window, keyframes=(torch.randn(1, 16, 1, 2, 4), [12.4])).sample for _ in "ab"
    )
    reached, changed = (
        ((first - other).abs().amax((0, 1, 3, 4)) > 1e-5).nonzero().flatten().tolist() for other in (second, plain)
    )
    assert reached == changed and {11, 12, 13} <= {*reached} <= {*range(8, 18)}


def test_the_last_image_is_a_keyframe_and_each_timeline_of_a_batch_has_its_own(pipe):
    ends = [
        replace(TIMELINE, keyframes=[Keyframe(0, CLIP[0]), Keyframe(TIMELINE.duration, last)]) for last in CLIP[1:3]
    ]
    both = sample(pipe, ends, generator=[torch.Generator().manual_seed(1) for _ in ends])
    assert (both[1] == sample(pipe, TIMELINE, image=CLIP[0], last_image=CLIP[2])[0]).all()
    assert (both[0] != both[1]).any()


def test_a_piece_and_a_retake_see_their_own_keyframes(pipe):
    seen, long = [], replace(TIMELINE.scaled_to(145 / 16), keyframes=[Keyframe(n / 16, CLIP[0]) for n in (20.5, 120.5)])
    pipe.transformer.register_forward_pre_hook(lambda _, a, k: seen.append(k["keyframes"][1]), with_kwargs=True)
    video = sample(pipe, long, num_inference_steps=1, guidance_scale=1)[0]
    sample(pipe, long, num_inference_steps=1, guidance_scale=1, video=video, redo=(7, 8))
    assert seen == [[(20 + 1.5) / 4], [(120 - 64 + 1.5) / 4], [(120 - 80 + 1.5) / 4]]


def test_a_long_video_is_its_first_piece_extended_and_streams_before_the_rest_is_made(pipe):
    long, passes = TIMELINE.scaled_to(141 / 16), []
    generator = torch.Generator().manual_seed(1)
    with pipe.transformer.register_forward_pre_hook(lambda *_: passes.append(1)):
        stream = pipe.stream(long, generator=generator, **SMALL)
        first = next(stream)
        assert len(passes) == 6
        after_first = generator.get_state()
        video = np.concatenate([first, *stream])
    extended = pipe.stream(long, video=video[:81], generator=torch.Generator().set_state(after_first), **SMALL)
    assert len(passes) == 12 and (np.concatenate(list(extended)) == video).all()
    assert pipe(long, output_type="latent", **SMALL).frames.shape[2] == 36
    assert pipe(long, self_attention="windowed", **SMALL).method["window"] == 21


def test_an_interrupt_stops_the_later_pieces_too_and_not_the_next_call(pipe):
    steps = []

    def stop_once(pipeline, step, _timestep, tensors):
        steps.append(step)
        pipeline._interrupt = len(steps) == 1
        return tensors

    sample(pipe, TIMELINE.scaled_to(101 / 16), output_type="latent", callback_on_step_end=stop_once)
    sample(pipe, TIMELINE, output_type="latent", callback_on_step_end=stop_once)
    assert steps == [0, 0, 1, 2]


def write_style(path, *layers):
    sizes = {"lora_A": (2, 32), "lora_B": (32, 2)}
    tensors = {f"{layer}.{part}.weight": torch.randn(size) / 4 for layer in layers for part, size in sizes.items()}
    save_file(tensors | {f"{layers[0]}.diff_b": torch.randn(32) / 4}, path)
    return str(path)


def styled(lora, *numbers, timeline=TIMELINE):
    return Timeline("a hill", [replace(e, lora=lora) if n in numbers else e for n, e in enumerate(timeline.events, 1)])


@pytest.mark.parametrize("offload", ["none", "sequential"])
def test_a_lora_on_every_event_is_one_on_the_whole_video_but_for_the_text(
    pipe, stock_folder, tmp_path, caplog, offload
):
    layers = "blocks.0.attn1.to_v", "blocks.1.attn2.to_q", "blocks.1.attn1.to_out.0"
    torch.manual_seed(1)
    on_tokens = write_style(tmp_path / "tokens.safetensors", *layers)
    pipe.load_lora_weights(on_tokens, "style")
    pipe.set_adapters("style", 0.5)
    expected = sample(pipe, TIMELINE)
    pipe.unload_lora_weights()
    text = {
        f"blocks.0.attn2.to_k.lora_{part}.weight": torch.ones(size) for part, size in (("A", (2, 32)), ("B", (32, 2)))
    }
    save_file(load_file(on_tokens) | text, tmp_path / "both.safetensors")
    place_pipeline(pipe, offload, torch.device("cpu"))
    found = sample(pipe, styled(f"{tmp_path / 'both.safetensors'}:0.5", 1, 2, 3))
    assert relative_error(found, expected) < 1e-5 < relative_error(sample(pipe, TIMELINE), expected)
    assert "2 tensors, such as blocks.0.attn2.to_k.lora_A.weight, are skipped" in caplog.text


def test_each_latent_frame_gets_its_share_of_the_update_in_overlaps_and_gaps(pipe, tmp_path):
    lora, outputs = write_style(tmp_path / "s.safetensors", "blocks.0.attn1.to_v"), []
    timeline = Timeline("", [Event("a", 0, 6 / 16), Event("b", 3 / 16, 7 / 16), Event("c", 13 / 16, 17 / 16)])
    attention = pipe.transformer.blocks[0].attn1

    def record(_, given, keywords):
        layer = keywords["context"].linears["attn1.to_v"]
        outputs.append(((layer(given[0]) - layer.layer(given[0])), given[0]))

    attention.register_forward_pre_hook(record, with_kwargs=True)
    sample(pipe, styled(lora, 2, 3, timeline=timeline), num_inference_steps=1)
    down, up, bias = (
        load_file(lora)[f"blocks.0.attn1.to_v.{key}"] for key in ("lora_A.weight", "lora_B.weight", "diff_b")
    )
    shares = torch.tensor([0, 0.5, 0.5, 0, 1]).repeat_interleave(2)[:, None]
    assert len(outputs) == 2  # both of guidance's passes
    for update, x in outputs:
        torch.testing.assert_close(update, shares * (x @ down.T @ up.T + bias), atol=1e-5, rtol=1e-4)


def test_diffusers_pipelines_refuse_by_name_what_they_cannot_honour(stock_folder):
    stock = WanPipeline.from_pretrained(stock_folder)
    for timeline, name in (replace(TIMELINE, keyframes=[Keyframe(1, CLIP[0])]), "keyframes"), (styled("a", 1), "lora"):
        with pytest.raises(InputError, match=name):
            run_timeline(stock, timeline)
