"""The window on self-attention, decoding in pieces, and the fast preset."""

import numpy as np
import pytest
import torch
from diffusers import FirstBlockCacheConfig, WanPipeline
from diffusers.models.transformers.transformer_wan import WanAttnProcessor

from mev_kernels.window import run_length
from mev_wan import Event, MEVWanPipeline, MEVWanTransformer3DModel, Timeline
from mev_wan.errors import InputError
from mev_wan.generation.run import sample_frames
from mev_wan.models.samplers import start_scheduler
from mev_wan.models.window import TimeWindow
from mev_wan.nn import EventCondition
from mev_wan.toy import world
from mev_wan.toy.judge import judge, score
from tests.fixtures import TEXT_DIM, relative_error, stock_transformer

TIMELINE = Timeline("a hill", [Event("it crawls out", 0, 1), Event("it stretches", 1, 3)])


@pytest.fixture(scope="module")
def pipe(stock_folder):
    pipe = MEVWanPipeline.from_pretrained(stock_folder)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def sample(pipe, prompt=TIMELINE, frames=81, steps=2, **options):
    generator = torch.Generator().manual_seed(1)
    return pipe(prompt, None, 16, 16, frames, steps, generator=generator, output_type="latent", **options)


def test_in_one_block_a_frame_comes_out_as_stock_makes_it_from_its_window_alone():
    stock = stock_transformer(num_layers=1)
    model = MEVWanTransformer3DModel.from_wan(stock, None)
    video, time, text = torch.randn(2, 16, 40, 4, 6), torch.tensor([300.0, 800.0]), torch.randn(2, 9, TEXT_DIM)
    window = TimeWindow(13, torch.stack([torch.arange(40) // 22 * 22, (torch.arange(40) >= 3) * 3]))
    with torch.no_grad():
        ours = model(video, time, text, attention_kwargs={"window": window}).sample
        clips = window.plan(model, video).plan.frames
        for sample, frame in ((0, 0), (0, 20), (0, 39), (1, 25)):
            clip = clips[sample, frame // run_length(13)]
            short = stock(video[sample, None, :, clip], time[sample, None], text[sample, None]).sample
            assert relative_error(ours[sample, :, frame], short[0, :, clip == frame][:, 0]) < 1e-5
    assert clips[0, -1, :2].tolist() == [0, 22] and clips[1, -1, :2].tolist() == [0, 3]


def test_anchors_follow_the_latest_starter_and_skip_gaps_and_padding():
    spans = torch.tensor([[[0.0, 4.0], [2.0, 3.0], [5.0, 7.0], [6.0, 7.0]]])
    events = EventCondition(torch.ones(1, 4, 1, 1), torch.tensor([[[True], [True], [True], [False]]]), spans)
    starts = TimeWindow.anchored(5, events, torch.arange(7)[None] + 0.5).event_starts
    assert starts.tolist() == [[0, 0, 2, 0, 0, 5, 5]]


def test_windowed_gradients_are_the_same_under_checkpointing_and_compile():
    model = MEVWanTransformer3DModel.from_wan(stock_transformer(num_layers=1), None)
    call = torch.randn(1, 16, 12, 2, 4), torch.tensor([500.0]), torch.randn(1, 9, TEXT_DIM)

    def gradient():
        loss = model(*call, attention_kwargs={"window": TimeWindow(7)}).sample.square().sum()
        return torch.autograd.grad(loss, model.blocks[0].attn1.to_k.weight)[0]

    plain = gradient()
    model.enable_gradient_checkpointing()
    assert relative_error(gradient(), plain) < 1e-5
    model.compile_repeated_blocks(fullgraph=True, backend="aot_eager")
    assert relative_error(gradient(), plain) < 1e-5


def test_a_timeline_is_exact_within_the_trained_length_and_windowed_past_it(pipe):
    short, long = sample(pipe), sample(pipe, frames=85)
    assert short.method.items() >= {"self_attention": "dense", "window": None, "binding": "training-free"}.items()
    assert (long.method["self_attention"], long.method["window"]) == ("windowed", 21)
    assert torch.equal(sample(pipe, self_attention="windowed").frames, short.frames)
    dense = sample(pipe, frames=85, self_attention="dense")
    assert dense.method["window"] is None and not torch.equal(dense.frames, long.frames)


def test_a_plain_prompt_is_stock_s_at_any_length(pipe, stock_folder):
    stock = sample(WanPipeline.from_pretrained(stock_folder), "a hill", 101).frames
    assert relative_error(sample(pipe, "a hill", 101).frames, stock) < 1e-5


def test_both_passes_of_guidance_get_one_window(pipe):
    seen = []
    with pipe.transformer.blocks[0].register_forward_pre_hook(
        lambda _, args: seen.append(args[1].self_attention.plan.frames)
    ):
        sample(pipe, frames=241, steps=1)
    assert torch.equal(*seen) and seen[0][0, -1, :2].tolist() == [0, 21]


def test_fast_computes_the_first_fifth_then_one_step_in_three_and_the_last(pipe):
    calls, exact = [], sample(pipe).frames
    with pipe.transformer.blocks[1].ffn.register_forward_hook(lambda *_: calls.append(float(pipe.current_timestep))):
        fast = sample(pipe, steps=15, preset="fast", shift=3)
    scheduler, _ = start_scheduler(pipe.scheduler, pipe.sampling.replace(num_inference_steps=15, shift=3), "cpu")
    computed = [scheduler.timesteps.tolist().index(time) for time in calls[::2]]
    assert computed == [0, 1, 2, 5, 8, 11, 14] and fast.method["window"] == 11
    assert torch.equal(sample(pipe).frames, exact)


def test_fast_leaves_a_user_s_own_cache_in_place(stock_folder):
    pipe = MEVWanPipeline.from_pretrained(stock_folder)
    pipe.transformer.enable_cache(config := FirstBlockCacheConfig())
    sample(pipe, preset="fast")
    assert pipe.transformer._cache_config is config


def test_unknown_choices_and_processors_that_cannot_window_are_refused(pipe, stock_folder):
    with pytest.raises(InputError, match="`preset` must be 'exact' or 'fast'"):
        sample(pipe, preset="quick")
    other = MEVWanPipeline.from_pretrained(stock_folder)
    other.transformer.set_attn_processor(WanAttnProcessor())
    with pytest.raises(InputError, match='self_attention="dense"'):
        sample(other, frames=85)


def test_streamed_frames_are_the_pipeline_s(pipe):
    size = {"height": 16, "width": 16, "num_frames": 101, "num_inference_steps": 1}
    pieces = list(pipe.stream(TIMELINE, **size, generator=torch.Generator().manual_seed(3)))
    whole = pipe(TIMELINE, None, 16, 16, 101, 1, generator=torch.Generator().manual_seed(3)).frames[0]
    assert len(pieces) == 9 and np.abs(np.concatenate(pieces) - whole * 255).max() < 0.51


def test_nano_keeps_time_over_four_times_its_trained_length():
    pipe = MEVWanPipeline.from_pretrained("nano")
    pipe.load_event_adapter("nano")
    captions = np.random.default_rng(0).permutation(list(world.CAPTIONS)).tolist()[:12]
    timeline = Timeline(world.PROMPT, [Event(caption, n, n + 1) for n, caption in enumerate(captions)])
    requests = [(timeline, {"num_frames": 197, "seed": seed}) for seed in range(2)]
    assert score([judge(frames, timeline) for _, frames in sample_frames(pipe, requests)]).right_frames > 0.85
