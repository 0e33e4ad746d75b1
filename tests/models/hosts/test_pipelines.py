import logging

import pytest
import torch
from diffusers import FasterCacheConfig

from mev_wan import Event, InputError, Timeline, add_event_branch, run_timeline
from mev_wan.models.hosts import encode_timelines
from tests.fixtures import disturb_adapter, relative_error
from tests.models.hosts.tiny import TEXT_LENGTH, stock_pipeline

FIRST = Timeline("the ball", [Event("it moves", 0, 0.4), Event("the ball moves", 0.4, 1.1)])
SECOND = Timeline("a big hill", [Event("up", 0, 0.5), Event("it moves", 0.3, 0.7), Event("down", 0.9, 1.1)])
SMALL = {"height": 32, "width": 32, "num_inference_steps": 2, "max_sequence_length": TEXT_LENGTH}


def options(*seeds, **changes):
    generators = [torch.Generator().manual_seed(seed) for seed in seeds or [0]]
    return SMALL | {"num_frames": 17, "output_type": "latent", "generator": generators} | changes


@pytest.fixture
def pipe(kind):
    pipe = stock_pipeline(kind)
    disturb_adapter(add_event_branch(pipe.transformer))
    return pipe


def test_with_closed_gates_it_is_the_stock_pipeline(kind, pipe):
    expected = stock_pipeline(kind)("the ball", **options()).frames
    assert relative_error(run_timeline(pipe, FIRST, **options()).frames, expected) > 1e-3
    assert torch.equal(pipe("the ball", **options()).frames, expected)
    for block in pipe.transformer.transformer_blocks:
        block.event_attn.gate.data.zero_()
    assert torch.equal(run_timeline(pipe, FIRST, **options()).frames, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_timeline_sets_the_length_at_the_models_rate(kind, pipe, dtype):
    """1.1 s is 27.5 frames at 25 a second, 8.8 at 8 and 17.6 at 16; all three VAEs decode 8n+1."""
    video = run_timeline(pipe.to(dtype), FIRST, **SMALL, output_type="pt").frames
    assert video.shape == (1, {"ltx": 25, "cogvideox": 9, "cogvideox-1.5": 17}[kind], 3, 32, 32)
    assert video.isfinite().all()


def test_frame_times_are_the_centres_of_what_each_latent_frame_holds(kind, pipe):
    fps, centres = {
        "ltx": (25, [0.5, 5, 13]),
        "cogvideox": (8, [0.5, 3, 7, 11, 15]),
        "cogvideox-1.5": (16, [0.5, 0.5, 3, 7, 11, 15]),  # the pipeline pads in front, to whole patches
    }[kind]
    events, frame_times = encode_timelines(pipe, [FIRST], 17)
    torch.testing.assert_close(frame_times * fps, torch.tensor([centres]))
    torch.testing.assert_close(events.spans * fps, torch.tensor([[[0, 0.4], [0.4, 1.1]]]) * 17 / 1.1)


def test_captions_are_the_pipelines_own_tokens_and_one_cut_short_is_reported(pipe, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("diffusers"), "propagate", True)
    long = Timeline("a hill", [Event("the ball moves", 0, 1), Event("abcdefghijklmnop", 1, 2)])
    events, _ = encode_timelines(pipe, [long], 17, max_sequence_length=TEXT_LENGTH)
    assert "truncated" in caplog.text
    assert events.token_mask.sum(-1).tolist() == [[4, TEXT_LENGTH]]
    expected = pipe.encode_prompt("the ball moves", max_sequence_length=TEXT_LENGTH)[0]
    torch.testing.assert_close(events.tokens[0, 0, :4], expected[0, :4])


@pytest.mark.parametrize("guidance", [{}, {"guidance_scale": 1}])
def test_only_the_conditional_half_sees_events(pipe, guidance):
    changed, branch = [], pipe.transformer.transformer_blocks[0].event_attn
    branch.register_forward_hook(lambda _, __, residual: changed.append(residual.flatten(1).any(1).tolist()))
    run_timeline(pipe, [FIRST, SECOND], **options(0, 1, **guidance))
    assert changed == [[True] * 2 if guidance else [False, False, True, True]] * 2


def test_each_video_of_a_batch_is_the_one_made_alone(pipe):
    both = options(0, 1, 2, 3, negative_prompt=["blur", "the"])
    batch = run_timeline(pipe, [FIRST, SECOND], num_videos_per_prompt=2, **both).frames
    assert len(batch) == 4
    for seed, timeline, negative in ((1, FIRST, "blur"), (2, SECOND, "the")):
        alone = run_timeline(pipe, timeline, **options(seed, negative_prompt=negative)).frames
        assert relative_error(batch[seed], alone[0]) < 1e-4


def test_ltx_takes_its_frame_rate():
    pipe = stock_pipeline("ltx")
    add_event_branch(pipe.transformer)
    assert run_timeline(pipe, FIRST, frame_rate=8, output_type="pt", **SMALL).frames.shape[1] == 9


def test_the_flat_baseline_gets_one_prompt_and_no_branch():
    pipe = stock_pipeline("ltx")
    expected = pipe(FIRST.flat_prompt(), **options(max_sequence_length=32)).frames
    add_event_branch(pipe.transformer, "flat", lora_rank=2)
    assert torch.equal(run_timeline(pipe, FIRST, **options(max_sequence_length=32)).frames, expected)


def test_a_style_lora_goes_beside_the_adapter():
    pipe = stock_pipeline("ltx")
    disturb_adapter(add_event_branch(pipe.transformer, lora_rank=2))
    expected = run_timeline(pipe, FIRST, **options()).frames
    parts = {"lora_A": torch.randn(2, 32), "lora_B": torch.zeros(32, 2)}
    layer = "transformer.transformer_blocks.0.attn1.to_q"
    pipe.load_lora_weights({f"{layer}.{part}.weight": weight for part, weight in parts.items()}, "style")
    assert relative_error(run_timeline(pipe, FIRST, **options()).frames, expected) < 1e-6


def test_bad_requests_are_refused():
    pipe = stock_pipeline("cogvideox")
    with pytest.raises(InputError, match="has no event branch"):
        run_timeline(pipe, FIRST)
    add_event_branch(pipe.transformer)
    for timeline, changes, message in (
        ("the ball", {}, "takes a Timeline"),
        ([], {}, "takes a Timeline"),
        (FIRST, {"num_frames": 13}, r"8n\+1, such as 9 or 17"),  # stock would decode 16 frames
        (FIRST, {"num_videos_per_prompt": 0}, "at least 1"),
        (FIRST, {"negative_prompt": ["a", "b"]}, "2 entries for 1 timelines"),
        ([FIRST, FIRST.scaled_to(3)], {}, r"take \[9, 25\] frames"),
    ):
        with pytest.raises(InputError, match=message):
            run_timeline(pipe, timeline, **changes)


@pytest.mark.filterwarnings("ignore:torch.meshgrid")
def test_the_steps_where_faster_cache_drops_the_unconditional_half_keep_their_events():
    pipe, seen = stock_pipeline("cogvideox"), []
    add_event_branch(pipe.transformer).enable_cache(FasterCacheConfig(tensor_format="BFCHW"))
    branch = pipe.transformer.transformer_blocks[0].event_attn
    branch.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[1].lengths))
    run_timeline(pipe, [FIRST, SECOND], **options(0, 1, num_inference_steps=3))
    assert [len(lengths) for lengths in seen] == [4, 2, 2]
    assert seen[0][2:].any() and torch.equal(seen[1], seen[0][2:])
