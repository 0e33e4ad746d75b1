from functools import partial

import diffusers
import pytest
import torch
from accelerate import cpu_offload
from diffusers import FasterCacheConfig, FirstBlockCacheConfig

from mev_wan import Event, InputError, MEVWanPipeline, Timeline, add_event_branch, load_event_adapter, run_timeline
from mev_wan.models.folder import NANO
from mev_wan.models.hosts import encode_timelines
from mev_wan.toy import world
from tests.fixtures import disturb_adapter, relative_error
from tests.models.hosts.tiny import CROSS, PICTURE, PIPELINES, TEXT_LENGTH, stock_model, stock_pipeline

FIRST = Timeline("the ball", [Event("it moves", 0, 0.4), Event("the ball moves", 0.4, 1.1)])
SECOND = Timeline("a big hill", [Event("up", 0, 0.5), Event("it moves", 0.3, 0.7), Event("down", 0.9, 1.1)])
SMALL = {"height": 32, "width": 32, "num_inference_steps": 2, "max_sequence_length": TEXT_LENGTH}

pytestmark = pytest.mark.filterwarnings("ignore:torch.meshgrid")


def options(*seeds, **changes):
    generators = [torch.Generator().manual_seed(seed) for seed in seeds or [0]]
    generator = generators if seeds else generators[0]
    return SMALL | {"num_frames": 17, "output_type": "latent", "generator": generator} | changes


def state(model):
    """All that a run could leave behind."""
    return [(set(vars(module)), dict(module._forward_pre_hooks), module.forward) for module in model.modules()]


def record_events(model):
    """For each pass to come, which of its videos have events, and their frames' times."""
    passes = []

    def record(_, args, kwargs, output):
        events = kwargs.get("events")
        passes.append(
            (None, None) if events is None else (events.token_mask.any((1, 2)).tolist(), kwargs["frame_times"])
        )

    return passes, model.register_forward_hook(record, with_kwargs=True)


@pytest.fixture(params=["ltx", "cogvideox", "cogvideox-1.5"])
def kind(request):
    return request.param


@pytest.fixture
def pipe(kind):
    pipe = stock_pipeline(kind)
    disturb_adapter(add_event_branch(pipe.transformer))
    return pipe


@pytest.mark.parametrize("name", PIPELINES)
def test_every_pipeline_follows_a_timeline_and_is_stocks_again_afterwards(name):
    pipe, (_, kind, _, needed) = stock_pipeline(name), PIPELINES[name]
    timeline = Timeline("", FIRST.events)  # so the prompt equals the negative one

    def run(call, **more):
        torch.manual_seed(0)  # some VAEs sample from the global state
        given = options(negative_prompt="", **needed | more)
        if call is pipe:
            length = given.pop("num_frames")
            given |= (
                {}
                if name in ("wan-video", "cogvideox-video", "cogvideox-control")
                else {"frames" if kind == "sana" else "num_frames": length}
            )
        return call(**given)[0]

    def fail(*_):
        raise KeyboardInterrupt

    expected, timed = run(pipe, prompt=""), partial(run_timeline, pipe, timeline)
    if kind in CROSS:
        before, (passes, hook) = state(pipe.transformer), record_events(pipe.transformer)
        assert relative_error(run(timed), expected) > 1e-4
        hook.remove()
        with pytest.raises(KeyboardInterrupt):
            run(timed, callback_on_step_end=fail)
        assert state(pipe.transformer) == before
        assert torch.equal(run(pipe, prompt=""), expected)
    else:
        passes, hook = record_events(disturb_adapter(add_event_branch(pipe.transformer)))
        assert relative_error(run(timed), expected) > 1e-4
        hook.remove()

    batched = kind.startswith(("ltx", "sana", "cogvideox", "mochi"))
    step = [[False, True]] + [[True]] * 2 * (kind == "ltx2") if batched else [[True], None]
    assert [seen for seen, _ in passes] == step * 2
    extra = name in ("vace", "ltx-condition")  # a reference picture or a key frame comes first
    assert passes[0][1][0].isnan().tolist()[:2] == [extra, False]

    for name, weight in add_event_branch(pipe, captions_in_text=False).transformer.named_parameters():
        if name.endswith("event_attn.gate"):
            weight.data.zero_()
    assert torch.equal(run(timed), expected)


@pytest.mark.parametrize("name", ["wan", "ltx"])
def test_with_no_guidance_every_pass_has_events_even_if_a_callback_replaces_the_text(name):
    pipe = stock_pipeline(name)
    passes, _ = record_events(pipe.transformer)
    replace = {"callback_on_step_end": lambda *given: {"prompt_embeds": given[3]["prompt_embeds"] * 2}}
    replace["callback_on_step_end_tensor_inputs"] = ["prompt_embeds"]
    run_timeline(pipe, [FIRST, SECOND], **options(0, 1, guidance_scale=1, **replace))
    assert [seen for seen, _ in passes] == [[True, True]] * 2


@pytest.mark.parametrize("adapter", [None, "nano"])
def test_nanos_weights_in_stock_classes_give_the_fast_paths_video(adapter):
    fast, timeline = MEVWanPipeline.from_pretrained("nano"), world.held_out_timelines(1, 0)[0]
    wan = diffusers.WanPipeline.from_pretrained(NANO)
    parts = {name: wan.components[name] for name in ("tokenizer", "text_encoder", "vae", "scheduler")}
    skyreels = diffusers.SkyReelsV2Transformer3DModel.from_config(wan.transformer.config)
    skyreels.load_state_dict(wan.transformer.state_dict())
    skyreels = diffusers.SkyReelsV2Pipeline(transformer=skyreels, **parts)
    skyreels.vae_scale_factor_spatial = 8  # it leaves out the VAE's patch size
    results = []
    for pipe in (fast, wan, skyreels):
        if adapter:
            load_event_adapter(pipe, adapter)
        given = options(num_frames=49, guidance_scale=4.5, negative_prompt="", max_sequence_length=512)
        results.append(run_timeline(pipe, timeline, **given).frames)
    assert max(relative_error(result, results[0]) for result in results[1:]) < 1e-3


def test_both_of_wans_experts_follow_the_timeline():
    pipe = stock_pipeline("wan")
    pipe = diffusers.WanPipeline(**pipe.components | {"transformer_2": stock_model("wan", 1)}, boundary_ratio=0.9)
    result = run_timeline(pipe, FIRST, **options()).frames
    fast = MEVWanPipeline.from_pipe(pipe)(FIRST, **options(negative_prompt="", guidance_scale=5, guidance_scale_2=5))
    assert relative_error(result, fast.frames) < 1e-4


@pytest.mark.parametrize(
    "enable",
    [
        lambda pipe, _: pipe.enable_model_cpu_offload(device="cpu"),
        lambda pipe, disk: pipe.transformer.enable_group_offload(
            "cpu", num_blocks_per_group=1, offload_to_disk_path=disk
        ),
        lambda pipe, _: pipe.transformer.enable_cache(FirstBlockCacheConfig(threshold=0)),
        lambda pipe, _: pipe.transformer.fuse_qkv_projections(),
        lambda pipe, _: cpu_offload(pipe.transformer, "cpu"),
    ],
    ids=["model offload", "group offload", "step cache", "fused projections", "sequential offload"],
)
def test_a_pipeline_is_taken_with_its_hooks_and_keeps_them(enable, tmp_path):
    pipe = stock_pipeline("wan")
    expected = run_timeline(pipe, FIRST, **options()).frames, pipe("the ball", **options()).frames
    enable(pipe, str(tmp_path))
    for _ in range(2):
        results = run_timeline(pipe, FIRST, **options()).frames, pipe("the ball", **options()).frames
        torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4)
    with pytest.raises(TypeError, match="events"):
        pipe.transformer(None, None, None, events=None)


def test_pipelines_that_would_run_on_the_wrong_frames_are_refused():
    for name, kind_of_pipeline in (
        ("skyreels", "SkyReelsV2DiffusionForcingPipeline"),
        ("ltx", "LTXI2VLongMultiPromptPipeline"),
    ):
        with pytest.raises(InputError, match=f"{kind_of_pipeline} is not known to denoise the whole"):
            run_timeline(stock_pipeline(name, kind_of_pipeline), FIRST)
    with pytest.raises(InputError, match="denoises 3 latent frames at once, and the timeline covers 5"):
        run_timeline(stock_pipeline("wan"), FIRST, **options(latents=torch.randn(1, 4, 3, 4, 4)))
    with pytest.raises(InputError, match="the video sets the length, 9 frames"):
        run_timeline(stock_pipeline("wan-video"), FIRST, **options(video=[PICTURE] * 10))


def test_cosmos_checks_the_captions_as_it_does_the_prompt():
    with pytest.raises(InputError, match="safety checker refuses the caption 'a bad thing'"):
        run_timeline(stock_pipeline("cosmos"), Timeline("a hill", [Event("a bad thing", 0, 1)]), **options())


@pytest.mark.parametrize("name", ["wan", "ltx2", "sana", "cosmos", "hunyuan", "mochi"])
def test_a_caption_keeps_its_own_tokens_and_no_padding(name):
    given = PIPELINES[name][3] | {"complex_human_instruction": None, "num_frames": 25}
    events, _ = encode_timelines(stock_pipeline(name), [FIRST], max_sequence_length=TEXT_LENGTH, **given)
    assert events.token_mask.sum(-1).tolist() == [[5, 4]]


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


def test_captions_are_the_pipelines_own_tokens_and_one_cut_short_is_reported(pipe, caplog):
    long = Timeline("a hill", [Event("the ball moves", 0, 1), Event("abcdefghijklmnop", 1, 2)])
    events, _ = encode_timelines(pipe, [long], 17, max_sequence_length=TEXT_LENGTH)
    assert "truncated" in caplog.text
    assert events.token_mask.sum(-1).tolist() == [[4, TEXT_LENGTH]]
    expected = pipe.encode_prompt("the ball moves", max_sequence_length=TEXT_LENGTH)[0]
    torch.testing.assert_close(events.tokens[0, 0, :4], expected[0, :4])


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
    with pytest.raises(InputError, match="no event branch"):
        run_timeline(pipe, FIRST)
    add_event_branch(pipe.transformer)
    for timeline, changes, message in (
        ("the ball", {}, "takes a Timeline"),
        ([], {}, "takes a Timeline"),
        (FIRST, {"num_frames": 13}, r"8n\+1, such as 9 or 17"),  # stock would decode 16 frames
        (FIRST, {"prompt_embeds": torch.ones(1, 2, 3)}, "leave out prompt_embeds"),
        (FIRST, {"fps": 0}, "fps must be a positive number"),
        (FIRST, {"num_videos_per_prompt": 0}, "at least 1"),
        (FIRST, {"negative_prompt": ["a", "b"]}, "2 entries for 1 timelines"),
        ([FIRST, FIRST.scaled_to(3)], {}, r"take \[9, 25\] frames"),
    ):
        with pytest.raises(InputError, match=message):
            run_timeline(pipe, timeline, **changes)


def test_the_steps_where_faster_cache_drops_the_unconditional_half_keep_their_events():
    pipe, seen = stock_pipeline("cogvideox"), []
    add_event_branch(pipe.transformer).enable_cache(FasterCacheConfig(tensor_format="BFCHW"))
    branch = pipe.transformer.transformer_blocks[0].event_attn
    branch.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[1].lengths))
    run_timeline(pipe, [FIRST, SECOND], **options(0, 1, num_inference_steps=3))
    assert [len(lengths) for lengths in seen] == [4, 2, 2]
    assert seen[0][2:].any() and torch.equal(seen[1], seen[0][2:])


def test_a_length_that_needs_the_window_is_refused_and_the_pipelines_shift_stays():
    pipe, timeline = diffusers.WanPipeline.from_pretrained(NANO), world.held_out_timelines(1, 0)[0]
    for seconds, attention, message in ((4, "auto", "MEVWanPipeline"), (300, "dense", "positions for at most 4,093")):
        with pytest.raises(InputError, match=message):
            run_timeline(pipe, timeline.scaled_to(seconds), self_attention=attention)
    load_event_adapter(pipe, "nano")
    own, other = (
        run_timeline(pipe, timeline, self_attention="dense", **options(num_frames=65, shift=s)) for s in (None, 5)
    )
    assert relative_error(own.frames, other.frames) > 1e-3
    assert pipe.scheduler.config.flow_shift == 5
