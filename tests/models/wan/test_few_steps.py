import shutil
from dataclasses import replace

import pytest
import torch
from diffusers import WanPipeline
from safetensors.torch import save_file

from mev_wan import InputError, MEVWanPipeline, generate
from mev_wan.generation.generate import plan_jobs
from mev_wan.generation.record import read_record
from mev_wan.models.few_steps import recognise
from mev_wan.models.sampling import Sampling
from mev_wan.models.settings import settle
from tests.fixtures import edit_json, relative_error, stock_transformer
from tests.models.wan.test_pipeline import TIMELINE

CAUSVID = "Wan21_CausVid_14B_T2V_lora_rank32.safetensors"
SIZE = {"height": 16, "width": 32, "num_frames": 5}
PUBLISHED = {
    "fastwan": ([1000, 757, 522], True),
    "causvid": ([1000, 757, 522], True),
    "rcm": ([987.7, 933.8, 852.9, 609.0], True),
    "self-forcing": ([1000, 937.5, 833.333, 625], True),
    "5b-turbo": ([1000, 937.5, 833.333, 625], True),
    "lightx2v": ([1000, 937.5, 833.333, 625], False),
}


@pytest.fixture
def pipe(stock_folder):
    return MEVWanPipeline.from_pretrained(stock_folder)


def latents(pipe, prompt, seeds=(1,), **options):
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    return pipe([prompt] * len(seeds), generator=generators, output_type="latent", **SIZE | options).frames


def passes(pipe, prompt, **options):
    seen = []
    with pipe.transformer.register_forward_pre_hook(lambda _, a, k: seen.append(k["timestep"]), with_kwargs=True):
        latents(pipe, prompt, **options)
    return torch.cat(seen).flatten().tolist()


def write_lora(path, header=None):
    name = "transformer.blocks.0.attn1.to_q.lora_{}.weight"
    save_file({name.format("A"): torch.randn(2, 32), name.format("B"): torch.randn(32, 2)}, path, header)
    return path


@torch.no_grad()
def naive_loop(stock, timesteps, renoise):
    text, generator = stock.encode_prompt("a hill", max_sequence_length=512)[0], torch.Generator().manual_seed(1)
    sigmas = [t / 1000 for t in timesteps]
    x = sigmas[0] * torch.randn(1, 16, 2, 2, 4, generator=generator)
    for now, later in zip(sigmas, [*sigmas[1:], 0], strict=True):
        v = stock.transformer(x, torch.tensor([1000 * now]), text).sample
        noise = torch.randn(x.shape, generator=generator)
        x = (1 - later) * (x - now * v) + later * noise if renoise else x + (later - now) * v
    return x


def test_each_schedule_is_a_naive_loop_on_stock_wan(pipe, stock_folder):
    stock = WanPipeline.from_pretrained(stock_folder)
    for name, published in PUBLISHED.items():
        assert relative_error(latents(pipe, "a hill", sampler=name), naive_loop(stock, *published)) < 1e-4, name
    own = latents(pipe, "a hill", timesteps=[900, 300], guidance_scale=1)
    assert relative_error(own, naive_loop(stock, [900, 300], False)) < 1e-4
    even = latents(pipe, "a hill", sampler="renoise", num_inference_steps=4, shift=5, guidance_scale=1)
    assert relative_error(even, naive_loop(stock, *PUBLISHED["self-forcing"])) < 1e-4


def test_a_seed_repeats_whatever_else_is_in_the_batch(pipe):
    together = latents(pipe, TIMELINE, (1, 2), sampler="fastwan")
    assert relative_error(together[1:], latents(pipe, TIMELINE, (2,), sampler="fastwan")) < 1e-5


def test_few_steps_are_unguided_and_never_reused(pipe):
    assert passes(pipe, TIMELINE, sampler="fastwan") == pytest.approx([1000, 757, 522])
    assert torch.equal(*(latents(pipe, TIMELINE, sampler="rcm", preset=preset) for preset in ("fast", "exact")))


def test_other_choices_bend_a_schedule():
    fast = Sampling().replace(sampler="fastwan")
    assert fast.replace(num_inference_steps=6).timesteps == (1000, 878.5, 757, 639.5, 522, 261)
    assert fast.replace(sampler="unipc").timesteps is None
    assert Sampling().replace(sampler="rcm", guidance_scale=2).guidance_scale == 2
    for changes, message in (
        ({"timesteps": [500, 700]}, "must fall"),
        ({"timesteps": [1000, float("nan")]}, "finite"),
        ({"timesteps": [1000, 500], "num_inference_steps": 3}, "2 timesteps are not 3 steps"),
        ({"timesteps": [1000], "sampler": "unipc"}, "euler or renoise"),
        ({"timesteps": [1, 0.5]}, "look like sigmas"),
        ({"sampler": "fast"}, "fastwan"),
    ):
        with pytest.raises(InputError, match=message):
            Sampling().replace(**changes)


@pytest.mark.parametrize(
    ("name", "schedule"),
    [
        ("FastVideo/FastWan2.1-T2V-1.3B-Diffusers", "fastwan"),
        ("Wan21_CausVid_bidirect2_T2V_1_3B_lora_rank32.safetensors", "causvid"),
        ("Wan_2_1_T2V_1_3B_480p_rCM_lora_average_rank_64_bf16.safetensors", "rcm"),
        ("Wan21_T2V_14B_lightx2v_cfg_step_distill_lora_rank32.safetensors", "lightx2v"),
        ("Wan2_1_self_forcing_dmd_1_3B_lora_rank_32_fp16.safetensors", "self-forcing"),
        ("Wan2.2-T2V-A14B-4steps-lora-rank64-Seko-V1/high_noise_model.safetensors", "lightx2v"),
        ("wan2.2_i2v_A14b_low_noise_lora_rank64_lightx2v_4step_1022 (1).safetensors", "lightx2v"),
        ("Wan2.1-T2V-14B-StepDistill-CfgDistill-Lightx2v/distill_models/distill_model.safetensors", "lightx2v"),
        ("hub/models--FastVideo--FastWan2.2-TI2V-5B-FullAttn-Diffusers/snapshots/" + "0f" * 20, "fastwan"),
        ("yetter-ai/Wan2.2-TI2V-5B-Turbo-Diffusers", "5b-turbo"),
        ("loayrashid/TurboWan2.1-T2V-1.3B-Diffusers", "rcm"),
    ],
)
def test_published_names_are_known(name, schedule):
    assert recognise(name)[1:] == (schedule, True)


@pytest.mark.parametrize("name", ["RCM-logo", "my_style_for_lightx2v", "wan_t2v_causvid_anime", "rcm", "fastwan/mage"])
def test_a_name_that_only_resembles_one_gets_a_hint_and_no_schedule(pipe, tmp_path, caplog, name):
    (tmp_path / "fastwan").mkdir()
    pipe.load_lora_weights(write_lora(tmp_path / f"{name}.safetensors"))
    assert len(passes(pipe, TIMELINE, num_inference_steps=2)) == 4
    assert ("does not choose the steps" in caplog.text) == (name != "fastwan/mage")


def test_a_renamed_file_is_known_by_its_title_and_one_line_says_so(pipe, tmp_path, caplog):
    pipe.load_lora_weights(write_lora(tmp_path / "quick.safetensors", {"modelspec.title": CAUSVID}))
    assert passes(pipe, TIMELINE) == pytest.approx([1000, 757, 522])
    assert caplog.messages[0] == f"{CAUSVID} is distilled, so the default is causvid's 3 unguided steps"


def test_a_distilled_lora_sets_a_timelines_steps_while_it_is_active(pipe, tmp_path):
    pipe.sampling = pipe.sampling.replace(num_inference_steps=1)
    pipe.load_lora_weights(write_lora(tmp_path / CAUSVID))
    assert passes(pipe, TIMELINE) == pytest.approx([1000, 757, 522])
    assert passes(pipe, "a hill") == pytest.approx([1000, 757, 522])
    pipe.set_adapters("default_0", 0.2)
    assert len(passes(pipe, TIMELINE)) == 2
    pipe.set_adapters("default_0", 1.0)
    pipe.unload_lora_weights()
    assert len(passes(pipe, TIMELINE)) == 2


def test_the_steps_ignore_a_running_calls_scale_and_follow_the_transformers_own_unloading(pipe, tmp_path):
    pipe.load_lora_weights(write_lora(tmp_path / CAUSVID))
    seen = []  # as another thread would plan its call
    pipe.transformer.blocks[0].register_forward_pre_hook(lambda *_: seen.append(pipe.info.defaults.timesteps))
    latents(pipe, TIMELINE, attention_kwargs={"scale": 0.2})
    assert seen == [(1000, 757, 522)] * 3
    pipe.transformer.unload_lora()
    assert (pipe.info.loras, pipe.info.defaults.timesteps) == ([], None)


def test_a_fused_lora_keeps_its_steps_when_unloaded_and_saved(pipe, tmp_path):
    pipe.load_lora_weights(write_lora(tmp_path / CAUSVID))
    pipe.fuse_lora()
    pipe.unload_lora_weights()
    pipe.save_pretrained(tmp_path / "saved")
    for model in (pipe, MEVWanPipeline.from_pretrained(tmp_path / "saved")):
        assert passes(model, TIMELINE) == pytest.approx([1000, 757, 522])


def test_a_setting_that_would_do_nothing_is_refused(pipe, stock_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("mev_wan.generation.run.load_setup", None)
    for options, message in (({"guidance_scale_2": 3}, "one transformer"), ({"shift": 3, "sampler": "rcm"}, "fixed")):
        with pytest.raises(InputError, match=message):
            latents(pipe, TIMELINE, **options)
        with pytest.raises(InputError, match=message):
            generate(TIMELINE, tmp_path / "a.mp4", model=stock_folder, **options)
    pipe.sampling = Sampling(num_inference_steps=1, guidance_scale_2=3)  # as an adapter or a record may bring it
    assert len(passes(pipe, TIMELINE)) == 2
    experts = replace(pipe.info, index={"boundary_ratio": 0.875})
    with pytest.raises(InputError, match="a first one above 1"):
        settle(experts, [TIMELINE], {"guidance_scale": 1, "guidance_scale_2": 3})


def test_a_record_takes_the_steps_of_a_lora_that_is_added_or_removed(stock_folder, tmp_path):
    generate(TIMELINE, tmp_path / "a.mp4", model=stock_folder, steps=1, **SIZE)
    generate(tmp_path / "a.json", tmp_path / "b.mp4", lora=write_lora(tmp_path / CAUSVID))
    assert read_record(tmp_path / "b.json").settings.timesteps == (1000, 757, 522)
    (job,) = plan_jobs([tmp_path / "b.json"], tmp_path / "c.mp4", {"lora": []})
    settings = job.request.settings.sampling
    assert (settings.timesteps, settings.num_inference_steps, settings.guidance_scale) == (None, 50, 6)


def test_generate_needs_no_flags_and_its_record_remakes_the_video(stock_folder, tmp_path):
    model = shutil.copytree(stock_folder, tmp_path / "renamed")
    edit_json(model / "model_index.json", _class_name="WanDMDPipeline")
    lora = write_lora(tmp_path / "Wan_2_1_T2V_rCM_lora.safetensors")
    for name, options, first in (("a", {}, 757), ("b", {"lora": lora}, 933.8), ("c", {"lora": f"{lora}:0.2"}, 757)):
        generate(TIMELINE, tmp_path / f"{name}.mp4", model=model, **SIZE, **options)
        settings = read_record(tmp_path / f"{name}.json").settings
        assert (settings.timesteps[1], settings.guidance_scale) == (first, 1)
    assert generate(tmp_path / "b.json", tmp_path / "again.mp4").read_bytes() == (tmp_path / "b.mp4").read_bytes()


def test_one_distilled_expert_of_two_is_refused(stock_folder, tmp_path):
    model = shutil.copytree(stock_folder, tmp_path / "two")
    shutil.copytree(model / "transformer", model / "transformer_2")
    edit_json(model / "model_index.json", boundary_ratio=0.9, transformer_2=["diffusers", "WanTransformer3DModel"])
    weights, lora = model / "transformer/diffusion_pytorch_model.safetensors", write_lora(tmp_path / CAUSVID)
    high = shutil.copy(weights, tmp_path / "wan2.2_t2v_high_noise_lightx2v_4step.safetensors")
    low = tmp_path / "wan2.2_t2v_low_noise_lightx2v_4step.safetensors"
    save_file(stock_transformer(1).state_dict(), low)
    for options in ({"transformer": high}, {"transformer_2": low}, {"lora": lora}, {"lora_2": lora}):
        with pytest.raises(InputError, match="only one of two experts"):
            generate(TIMELINE, tmp_path / "a.mp4", model=model, **options)
    pair = generate(TIMELINE, tmp_path / "a.mp4", model=model, transformer=high, transformer_2=low, **SIZE)
    same = generate(TIMELINE, tmp_path / "b.mp4", model=model, sampler="lightx2v", **SIZE)
    assert generate(tmp_path / "a.json", tmp_path / "c.mp4").read_bytes() == pair.read_bytes() != same.read_bytes()


def test_a_causal_checkpoint_is_refused(stock_folder, tmp_path):
    model = shutil.copytree(stock_folder, tmp_path / "renamed")
    file = shutil.copy(next(model.glob("transformer/*.safetensors")), tmp_path / "Wan2.1-Self-Forcing-DMD.safetensors")
    edit_json(model / "transformer/config.json", _class_name="CausalWanTransformer3DModel")
    for options in ({"model": model}, {"model": stock_folder, "transformer": file}):
        with pytest.raises(InputError, match="causal"):
            generate(TIMELINE, tmp_path / "a.mp4", **options)
