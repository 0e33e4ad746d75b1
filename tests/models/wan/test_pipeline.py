import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from diffusers import DPMSolverMultistepScheduler, FlowMatchEulerDiscreteScheduler, WanPipeline
from diffusers import UniPCMultistepScheduler as UniPC
from safetensors.torch import load_file

from mev_wan import Event, InputError, MEVWanPipeline, Timeline, add_event_branch, run_timeline
from mev_wan.models import folder
from mev_wan.models.sampling import NEGATIVE_PROMPT, Sampling, recommended_settings
from mev_wan.models.wan.videos import one_ahead
from tests.fixtures import disturb_adapter, edit_json, relative_error, stock_transformer

TIMELINE = Timeline("a hill", [Event("it crawls out", 0, 0.3), Event("it stretches", 0.3, 0.8)])
SMALL = {"height": 16, "width": 32, "num_inference_steps": 3}


def sample(pipe, prompt, **options):
    return pipe(prompt, **{"generator": torch.Generator().manual_seed(1)} | SMALL | options).frames


@pytest.fixture
def pipe(stock_folder):
    return MEVWanPipeline.from_pretrained(stock_folder)


@pytest.fixture(scope="module")
def stock(stock_folder):
    return WanPipeline.from_pretrained(stock_folder)


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        ("a  hill &amp; a rabbit", {}),
        (["a hill", "the ball moves"], {"negative_prompt": ["blur", "noise, dust"], "num_videos_per_prompt": 2}),
        ("a hill that is long", {"guidance_scale": 1.0, "max_sequence_length": 6}),
    ],
)
def test_a_plain_prompt_gives_stocks_video(pipe, stock, prompt, options):
    ours, theirs = (sample(p, prompt, num_frames=5, **options) for p in (pipe, stock))
    assert relative_error(ours, theirs) < 1e-5


def test_a_timeline_gives_stocks_video_at_a_zero_gate_and_nearly_so_at_the_default(pipe, stock):
    pipe.transformer.add_event_branch("paper")
    pipe.sampling = Sampling()
    expected = sample(stock, TIMELINE.prompt, num_frames=13)
    assert 1e-6 < relative_error(sample(pipe, TIMELINE), expected) < 0.01
    for block in pipe.transformer.blocks:
        torch.nn.init.zeros_(block.event_attn.gate)
    assert relative_error(sample(pipe, TIMELINE), expected) < 1e-5


def test_text_embeddings_are_stocks_and_the_encoders_table_is_loaded(pipe, stock, stock_folder):
    stored = load_file(stock_folder / "text_encoder" / "model.safetensors")
    assert "encoder.embed_tokens.weight" not in stored  # as in Wan's checkpoint
    assert torch.equal(pipe.text_encoder.encoder.embed_tokens.weight, stored["shared.weight"])

    timed = pipe.encode_timelines([TIMELINE], pipe.sampling)
    texts = [TIMELINE.prompt, *(event.caption for event in TIMELINE.events)]
    expected, _ = stock.encode_prompt(texts, do_classifier_free_guidance=False, max_sequence_length=512)
    torch.testing.assert_close(timed.text, expected[:1])
    assert not timed.text[0, 8:].any()
    width = timed.events.tokens.shape[2]
    torch.testing.assert_close(timed.events.tokens[0], expected[1:, :width])
    assert torch.equal(timed.events.token_mask[0].sum(1), expected[1:].any(-1).sum(1))


def test_guidance_drops_the_events_in_its_unconditional_pass(pipe):
    pipe.transformer.add_event_branch()
    seen = []
    pipe.transformer.blocks[0].register_forward_pre_hook(lambda _, arguments: seen.append(arguments[1].events))
    sample(pipe, TIMELINE, output_type="latent")
    assert [events is not None for events in seen] == [True, False] * 3


def test_the_timeline_sets_the_length_or_is_scaled_to_it(pipe):
    assert sample(pipe, TIMELINE).shape == (1, 13, 16, 32, 3)
    torch.testing.assert_close(sample(pipe, TIMELINE.scaled_to(60), num_frames=13), sample(pipe, TIMELINE))
    timed = pipe.encode_timelines([TIMELINE], pipe.sampling.replace(num_frames=9))
    assert (timed.frame_times[0] * 16).tolist() == [0.5, 3, 7]
    assert (timed.events.spans[0].flatten() * 16).tolist() == pytest.approx([0, 3.375, 3.375, 9])


@pytest.mark.parametrize("branch", [True, False])
def test_a_batch_gives_each_timeline_the_video_it_gets_alone(pipe, branch):
    if branch:
        pipe.transformer.add_event_branch()
        disturb_adapter(pipe.transformer)
    other = Timeline("", [Event("a much longer caption than any other", 0.2, 0.8)])
    generators = [torch.Generator().manual_seed(1) for _ in range(4)]
    together = sample(pipe, [TIMELINE, other], num_videos_per_prompt=2, generator=generators)
    assert relative_error(together[1], sample(pipe, TIMELINE)[0]) < 1e-5
    assert relative_error(together[2], sample(pipe, other)[0]) < 1e-5
    assert relative_error(together[1], together[2]) > 1e-4


def test_a_step_callback_sees_a_tensor_and_the_events_stay(pipe):
    def callback(_pipe, _step, _timestep, tensors):
        return tensors | {"prompt_embeds": tensors["prompt_embeds"] * 1}

    options = {"callback_on_step_end": callback, "callback_on_step_end_tensor_inputs": ["prompt_embeds"]}
    expected = sample(pipe, TIMELINE)
    assert (sample(pipe, TIMELINE, **options) == expected).all()
    assert (sample(pipe, TIMELINE, callback_on_step_end=lambda *arguments: arguments[-1]) == expected).all()


def test_a_text_that_is_cut_short_is_reported(pipe, caplog):
    output = pipe("x" * 40, **SMALL, num_frames=5, max_sequence_length=8)
    assert output.cut_short == [[("the prompt", "x" * 40, 42, 8)]]
    assert "only 8 of its 42 tokens" in caplog.text


def test_a_timeline_samples_as_wans_makers_advise(pipe, stock):
    advised = WanPipeline(**stock.components | {"scheduler": UniPC.from_config(stock.scheduler.config, flow_shift=8)})
    options = {"negative_prompt": NEGATIVE_PROMPT, "guidance_scale": 6, "num_frames": 13}
    assert relative_error(sample(pipe, TIMELINE, flat=True), sample(advised, TIMELINE.flat_prompt(), **options)) < 1e-5
    assert pipe.scheduler.config.flow_shift == 3


@pytest.mark.parametrize(
    ("sampler", "scheduler"),
    [
        ("euler", FlowMatchEulerDiscreteScheduler(shift=4)),
        ("dpm++", DPMSolverMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=4)),
    ],
)
def test_the_sampler_and_the_shift_can_be_named(pipe, stock, sampler, scheduler):
    expected = sample(WanPipeline(**stock.components | {"scheduler": scheduler}), "a hill", num_frames=5)
    assert relative_error(sample(pipe, "a hill", num_frames=5, sampler=sampler, shift=4), expected) < 1e-5


@pytest.mark.parametrize(
    ("index", "heads", "shift", "advice"),
    [
        ({}, 12, 3, {"shift": 8, "guidance_scale": 6}),
        ({}, 12, 4, {"guidance_scale": 6}),
        ({}, 40, 3, {"shift": 5, "guidance_scale": 5}),
        ({"expand_timesteps": True}, 24, 5, {"guidance_scale": 5}),
        (
            {"boundary_ratio": 0.875},
            40,
            3,
            {"shift": 12, "guidance_scale": 4, "guidance_scale_2": 3, "num_inference_steps": 40},
        ),
    ],
)
def test_each_published_model_gets_its_own_advice(index, heads, shift, advice):
    assert recommended_settings("", index, {"num_attention_heads": heads}, shift) == advice | {
        "negative_prompt": NEGATIVE_PROMPT
    }


@pytest.mark.parametrize(
    ("events", "remark"),
    [
        ([Event("a", 10, 11), Event("b", 11, 13)], "no event plays from 0 s to 10 s"),
        ([Event("a", 0, 1), Event("b", 9, 10)], "no event plays from 1 s to 9 s"),
        ([Event("a", n / 10, (n + 1) / 10) for n in range(30)], "30 of 30 events .* shorter than a latent frame"),
        ([Event("a", 0.2, 1), Event("b", 1.5, 3)], None),
    ],
)
def test_what_a_video_cannot_show_is_said_before_denoising(pipe, caplog, events, remark):
    pipe.transformer.register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        sample(pipe, Timeline("", events))
    assert [bool(re.search(remark, message)) for message in caplog.messages] == ([True] if remark else [])


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (TIMELINE, {"height": 40}, "height must be a multiple of 16, such as 32 or 48, not 40"),
        (TIMELINE, {"width": 0}, "`width` must be greater than 0, not 0"),
        (TIMELINE, {"num_frames": 16}, r"num_frames must be 4n\+1, such as 13 or 17, not 16"),
        (TIMELINE, {"num_frames": 1}, "one frame cannot show several events"),
        (TIMELINE, {"guidance_scale": float("nan")}, "`guidance` must be a finite number"),
        (TIMELINE.scaled_to(600), {}, "positions for at most 4,093"),
        ([TIMELINE, TIMELINE.scaled_to(2)], {}, r"take \[13, 33\] frames"),
        ([TIMELINE, "a hill"], {}, "not both"),
    ],
)
def test_bad_requests_are_refused_before_any_work(pipe, prompt, options, message):
    pipe.text_encoder = None
    with pytest.raises(InputError, match=message):
        sample(pipe, prompt, **options)


@pytest.mark.parametrize("flat", [False, True])
def test_a_saved_pipeline_loads_again_with_its_settings(pipe, tmp_path, flat):
    disturb_adapter(add_event_branch(pipe.transformer, "flat" if flat else "default", lora_rank=2))
    pipe.sampling = pipe.sampling.replace(guidance_scale=2)
    pipe.save_pretrained(tmp_path)
    assert relative_error(sample(MEVWanPipeline.from_pretrained(tmp_path), TIMELINE), sample(pipe, TIMELINE)) < 1e-5


def test_a_hub_repo_is_fetched_by_component_and_without_pickles(stock_folder, tmp_path, monkeypatch):
    from huggingface_hub.utils import filter_repo_objects

    files = [path.relative_to(stock_folder).as_posix() for path in stock_folder.rglob("*") if path.is_file()]

    def snapshot_download(repo, allow_patterns, revision):
        assert (repo, revision) == ("lab/wan", "v2")
        for name in filter_repo_objects([*files, "vae/weights.bin"], allow_patterns=allow_patterns):
            (tmp_path / name).parent.mkdir(exist_ok=True)
            shutil.copy(stock_folder / name, tmp_path / name)
        return str(tmp_path)

    monkeypatch.setattr(folder, "snapshot_download", snapshot_download)
    MEVWanPipeline.from_pretrained("lab/wan", revision="v2", transformer=None)
    assert not list(tmp_path.glob("transformer/*.safetensors"))
    assert sample(MEVWanPipeline.from_pretrained("lab/wan", revision="v2"), TIMELINE).shape == (1, 13, 16, 32, 3)


def test_stocks_ways_of_handling_a_pipeline_work(pipe, stock_folder):
    pipe.sampling = pipe.sampling.replace(guidance_scale=2)
    expected = sample(pipe, TIMELINE, output_type="latent")
    assert WanPipeline(**pipe.components).vae is pipe.vae
    twin = MEVWanPipeline.from_pipe(pipe, vae=None)
    twin.transformer = torch.compile(twin.transformer, backend="eager", fullgraph=True)
    assert relative_error(sample(twin, TIMELINE, output_type="latent"), expected) < 1e-5
    mapped = MEVWanPipeline.from_pretrained(stock_folder, device_map="cpu")
    options = {"num_frames": 13, "guidance_scale": 2, "shift": 8, "negative_prompt": NEGATIVE_PROMPT}
    assert relative_error(sample(mapped, TIMELINE.flat_prompt(), **options), sample(pipe, TIMELINE, flat=True)) < 1e-5


def test_a_transformer_whose_hooks_would_be_lost_is_refused(stock_folder):
    transformer = stock_transformer()
    transformer.enable_group_offload(torch.device("cpu"), num_blocks_per_group=1)
    with pytest.raises(InputError, match="enable them after"):
        MEVWanPipeline.from_pretrained(stock_folder, transformer=transformer)


def test_a_missing_vocabulary_is_refused_and_an_unknown_config_key_is_not(stock_folder, tmp_path):
    copy = shutil.copytree(stock_folder, tmp_path / "copy")
    edit_json(copy / "transformer" / "config.json", model_type="t2v", drop=["rope_max_seq_len"])
    assert folder.ModelFolder.find(copy).info.grid.max_positions == 1024
    assert sample(MEVWanPipeline.from_pretrained(copy), TIMELINE).shape == (1, 13, 16, 32, 3)
    (copy / "tokenizer" / "tokenizer.json").unlink()
    with pytest.raises(InputError, match=r"no tokenizer\.json"):
        MEVWanPipeline.from_pretrained(copy)


def test_an_event_of_weight_two_counts_as_two_of_it(pipe):
    first, second = TIMELINE.events[0], Event("it stretches", 0.3, 0.8)
    doubled = sample(pipe, Timeline("a hill", [first, second, second]))
    weighted = sample(pipe, Timeline("a hill", [first, Event("it stretches", 0.3, 0.8, weight=2)]))
    assert relative_error(weighted, doubled) < 1e-5 < relative_error(weighted, sample(pipe, TIMELINE))


@pytest.mark.parametrize(
    ("name", "config", "stored", "expected"),
    [
        ("Wan2.1-I2V-14B-480P", {}, 3, (480, 832, 40, 3)),
        ("Wan2.1-I2V-14B-720P", {}, 3, (720, 1280, 40, 5)),
        ("renamed", {}, 5, (720, 1280, 40, None)),
        ("Wan2.1-FLF2V-14B-720P", {"pos_embed_seq_len": 514}, 3, (720, 1280, 50, 16)),
    ],
)
def test_the_image_models_get_the_size_steps_and_shift_of_wans_own_script(name, config, stored, expected):
    found = Sampling(**recommended_settings(name, {}, config | {"image_dim": 1280}, stored))
    assert (*found.size, found.num_inference_steps, found.shift) == expected


def test_threads_that_share_a_pipeline_each_get_their_own_video(pipe, stock):
    disturb_adapter(add_event_branch(pipe.transformer, lora_rank=2))
    options = [{}, {"shift": 2}, {"sampler": "fastwan"}, {"preset": "fast", "num_inference_steps": 10}]
    calls = [partial(sample, pipe, TIMELINE, **own) for own in options]
    calls += [partial(sample, partial(run_timeline, stock), TIMELINE.scaled_to(n), guidance_scale=2) for n in (0.5, 1)]
    expected, before = [call() for call in calls], (pipe.scheduler, list(pipe.transformer.modules()))
    with ThreadPoolExecutor(4) as threads:
        for video, alone in zip(threads.map(lambda call: call(), calls * 2), expected * 2, strict=True):
            assert (video == alone).all()
    assert (pipe.scheduler, list(pipe.transformer.modules())) == before


def test_a_callback_sees_the_calls_scheduler_and_can_stop_the_loop(pipe):
    seen, before = [], pipe.scheduler.timesteps.clone()

    def callback(pipeline, step, timestep, tensors):
        seen.append(float(pipeline.scheduler.sigmas[step]))
        assert torch.equal(pipe.scheduler.timesteps, before)
        pipeline._interrupt = step == 1
        return tensors

    sample(pipe, TIMELINE, sampler="fastwan", callback_on_step_end=callback)
    assert seen == pytest.approx([1, 0.757])


def test_the_next_piece_is_made_while_this_one_is_used():
    made = [threading.Event() for _ in range(3)]
    pieces = one_ahead(event.set() or n for n, event in enumerate(made))
    assert (next(pieces), made[1].wait(5), made[2].is_set(), list(pieces)) == (0, True, False, [1, 2])
