"""The nodes under ComfyUI's own loader, patcher and sampler, against the library's transformer."""

import asyncio
import copy
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from diffusers import WanVACETransformer3DModel
from safetensors.torch import load_file, save_file

import mev_wan
from mev_wan import Event, InputError, MEVWanPipeline, MEVWanTransformer3DModel, Timeline
from mev_wan.models.adapters.export import export
from mev_wan.models.adapters.settings import AdapterDesign, find_adapter
from mev_wan.models.adapters.styles import original_name
from mev_wan.models.adapters.weights import adapter_tensors, add_adapter, config_of, save_adapter
from mev_wan.models.folder import NANO
from mev_wan.models.sampling import Sampling
from mev_wan.models.window import TimeWindow
from mev_wan.nn import ReRoPE, bindings
from tests.fixtures import disturb_adapter, relative_error, stock_transformer, write_nano_lora

EVENTS = [Event("the blue ball moves up", 1.2, 3, weight=2), Event("the red ball moves left", 0, 1)]
TIMELINE = Timeline("a ball on a dark background", EVENTS)
TEXT, SIGMA = json.dumps(TIMELINE.to_dict()), 0.7
TOLERANCE = 1e-4

pytestmark = pytest.mark.usefixtures("comfy")


class Learned(ReRoPE):
    def __init__(self, start=2.0):
        super().__init__()
        self.width = torch.nn.Parameter(torch.tensor([start]))

    def _bias(self, delta):
        return -(delta * self.width).square()


@pytest.fixture(scope="module")
def pipe():
    return MEVWanPipeline.from_pretrained(NANO, dtype=torch.float32)


@pytest.fixture
def nano(pipe):
    return copy.deepcopy(pipe.transformer)


@pytest.fixture
def node(comfy):
    """Run a node as ComfyUI's executor does."""

    @torch.inference_mode()
    def run(name, **inputs):
        kind = comfy.nodes.NODE_CLASS_MAPPINGS[name]
        return getattr(kind(), kind.FUNCTION)(**inputs)

    return run


@pytest.fixture
def timed(node, clip):
    return lambda model, text=TEXT, fps=0: node("MEVWanTimeline", model=model, clip=clip, timeline=text, fps=fps)


@pytest.fixture
def adapted(node):
    return lambda model, name="nano", **more: node("MEVWanEventAdapter", model=model, adapter=name, **more)[0]


@pytest.fixture
def train(comfy, tmp_path, monkeypatch):
    """Give each transformer an adapter, save it in ComfyUI's folder, and return its name."""

    monkeypatch.setitem(bindings._BINDINGS, "learned", Learned)

    def save(*experts, **design):
        for expert in experts:
            add_adapter(expert, AdapterDesign(**design))
            disturb_adapter(expert)
            for binding in (layer for layer in expert.modules() if isinstance(layer, Learned)):
                binding.width.data += 3
        save_adapter(comfy.adapters / tmp_path.name, config_of(experts[0], "tiny"), adapter_tensors(*experts))
        return tmp_path.name

    return save


def tiny(seed=0, **changes):
    return MEVWanTransformer3DModel.from_wan(stock_transformer(seed, text_dim=64, **changes), None)


@torch.inference_mode()
def in_comfy(transformer, change=dict, **options):
    """The transformer, before it has an adapter, through ComfyUI's checkpoint loader."""
    from comfy.sd import load_diffusion_model_state_dict

    weights = change({original_name(name): w.clone() for name, w in transformer.state_dict().items()})
    config = transformer.config
    sizes = {"num_heads": config.num_attention_heads, "freq_dim": config.freq_dim, "text_dim": config.text_dim}
    return load_diffusion_model_state_dict(weights, options, {"config": json.dumps({"transformer": sizes})})


def latent(frames=13, batch=1, channels=16):
    return torch.randn(batch, channels, frames, 4, 4)


@torch.inference_mode()
def flow(model, positive, x, negative=None, cfg=1.0, guider=None, mask=None):
    """The flow that ComfyUI's guider predicts at x, from one step of its Euler sampler."""
    from comfy.samplers import CFGGuider, sampler_object

    if guider is None:
        guider = CFGGuider(model)
        guider.set_conds(positive, negative or positive)
        guider.set_cfg(cfg)
    sigmas = torch.tensor([SIGMA, 0])
    clean = guider.sample(x / SIGMA, torch.zeros_like(x), sampler_object("euler"), sigmas, mask, disable_pbar=True)
    return (x - model.model.process_latent_in(clean)) / SIGMA


@pytest.fixture
def ours(pipe):
    @torch.no_grad()
    def predict(transformer, x, events=True, text=None, window=None, before=0, after=0, fps=16, **more):
        frames = 4 * (x.shape[2] - before - after) - 3
        prompt, captions, times, *_ = pipe.encode_timelines([TIMELINE] * len(x), Sampling(num_frames=frames, fps=fps))
        times = torch.nn.functional.pad(times, (before, after), value=torch.nan)
        if window:
            more["self_attention"] = TimeWindow.anchored(window, captions, times)
        more |= {"events": captions, "frame_times": times} if events else {}
        text = prompt if text is None else text.expand(len(x), -1, -1)
        return transformer(x, more.pop("timestep", torch.full((len(x),), 1000 * SIGMA)), text, **more).sample

    return predict


def with_values(conditioning, **values):
    return [[text, extras | values] for text, extras in conditioning]


@pytest.mark.parametrize(("frames", "batch"), [(13, 1), (7, 2)])
def test_a_pass_is_ours_and_the_timeline_fills_any_latent(nano, timed, ours, frames, batch):
    model, positive, length = timed(in_comfy(nano))
    x = latent(frames, batch)
    assert length == 49
    assert relative_error(flow(model, positive, x), ours(nano, x)) < TOLERANCE
    assert relative_error(ours(nano, x, events=False), ours(nano, x)) > 0.02


def test_the_adapter_is_ours_in_either_order_and_the_first_model_stays_as_it_was(
    nano, timed, adapted, ours, node, clip
):
    base, x = in_comfy(nano), latent()
    (prompt,) = node("CLIPTextEncode", clip=clip, text=TIMELINE.prompt)
    before, untrained = flow(base, prompt, x), ours(nano, x)
    mev_wan.load_event_adapter(nano, "nano")
    first, positive, _ = timed(adapted(base))
    assert relative_error(flow(first, positive, x), ours(nano, x)) < TOLERANCE
    alone, positive, _ = timed(base)
    second = adapted(alone)  # while the first one's LoRA is merged into the shared weights
    assert relative_error(flow(second, positive, x), ours(nano, x)) < TOLERANCE
    assert relative_error(flow(adapted(base), prompt, x), ours(nano, x, events=False)) < TOLERANCE
    assert relative_error(flow(alone, positive, x), untrained) < TOLERANCE < relative_error(untrained, ours(nano, x))
    assert torch.equal(flow(base, prompt, x), before)
    assert not (base.patches or base.object_patches or base.model_options["transformer_options"])


@pytest.mark.parametrize("zeroed", [False, True])
@pytest.mark.parametrize("dual", [False, True])
def test_the_unconditional_pass_sees_no_events(nano, timed, adapted, ours, node, clip, zeroed, dual):
    """A zeroed positive shares a batch with it. The dual guider lists its passes in the other order."""
    from comfy_extras.nodes_custom_sampler import Guider_DualCFG

    model, positive, _ = timed(adapted(in_comfy(nano)))
    inputs = {"conditioning": positive} if zeroed else {"clip": clip, "text": "dark"}
    (negative,) = node("ConditioningZeroOut" if zeroed else "CLIPTextEncode", **inputs)
    x, batches, guider = latent(batch=2), [], None
    model.set_model_unet_function_wrapper(
        lambda run, given: (
            batches.append(given["cond_or_uncond"]) or run(given["input"], given["timestep"], **given["c"])
        )
    )
    if dual:
        guider = Guider_DualCFG(model)
        guider.set_conds(positive, negative, negative)
        guider.set_cfg(3.0, 3.0)
    mev_wan.load_event_adapter(nano, "nano")
    unconditional = ours(nano, x, events=False, text=negative[0][0])
    expected = unconditional.lerp(ours(nano, x), 3.0)
    assert relative_error(flow(model, positive, x, negative, 3.0, guider), expected) < TOLERANCE
    assert len(batches) == (1 if zeroed else 2)


@pytest.mark.parametrize(
    "design",
    [
        {"event_preset": "paper"},
        {"event_preset": "plain-rope", "branch_rank": 4, "captions_in_text": True},
        {"event_preset": "hard-mask", "lora_rank": 0},
        {"branch_rank": None},
        {"branch_rank": 0, "lora_rank": 4, "lora_alpha": 12, "lora_targets": ("to_v", "linear_1", "proj_out")},
        {"window": 5},
        {"event_preset": "prompt-relay", "branch_rank": 0},
        {"event_preset": "learned(start=0.5)"},
        {"event_preset": "paper", "captions_in_text": True, "text_binding": "learned"},
    ],
    ids=str,
)
def test_each_design_is_ours(train, timed, adapted, ours, node, clip, design):
    transformer, x, window = tiny(), latent(batch=2), design.get("window")
    model, positive, _ = timed(adapted(in_comfy(transformer), train(transformer, **design)))
    (negative,) = node("CLIPTextEncode", clip=clip, text="")
    unconditional = ours(transformer, x, events=False, text=negative[0][0], window=window)
    expected = unconditional.lerp(ours(transformer, x, window=window), 2.0)
    assert relative_error(flow(model, positive, x, negative, 2.0), expected) < TOLERANCE


def test_a_window_runs_on_the_workflows_attention(train, timed, adapted, ours):
    from comfy.ldm.modules.attention import attention_basic

    transformer, x, keys = tiny(), latent(), set()
    model, positive, _ = timed(adapted(in_comfy(transformer), train(transformer, window=5)))
    model.set_model_optimized_attention(
        lambda q, k, v, **more: keys.add(k.shape[1]) or attention_basic(q, k, v, **more)
    )
    assert relative_error(flow(model, positive, x), ours(transformer, x, window=5)) < TOLERANCE
    assert keys == {5 * 4}


def test_image_tokens_keep_their_meaning(train, timed, adapted, ours, node, clip):
    sizes = {"in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 32}
    transformer, x = tiny(**sizes), latent()
    base = in_comfy(transformer)
    model, positive, _ = timed(adapted(base, train(transformer)))
    image = torch.randn(1, 257, 1280)
    seen = with_values(positive, clip_vision_output=SimpleNamespace(penultimate_hidden_states=image))
    expected = ours(transformer, torch.cat([x, torch.zeros(1, 20, 13, 4, 4)], 1), encoder_hidden_states_image=image)
    assert relative_error(flow(model, seen, x), expected) < TOLERANCE

    # With no CLIP image, frames that no event reaches get ComfyUI's own result. Self-attention would mix them.
    base = in_comfy(tiny(**sizes), lambda weights: {k: w * ("self_attn.o." not in k) for k, w in weights.items()})
    late = timed(base, f"{{prompt: {TIMELINE.prompt}, events: [{{caption: red, start: 2.5, end: 3}}]}}")
    plain = flow(base, node("CLIPTextEncode", clip=clip, text=TIMELINE.prompt)[0], x)
    assert relative_error(flow(*late[:2], x)[:, :, :6], plain[:, :, :6]) < TOLERANCE


@pytest.mark.parametrize(("references", "design"), [(0, {}), (1, {}), (1, {"branch_rank": None})])
def test_vaces_reference_frames_see_no_event(comfy, train, timed, adapted, ours, node, references, design):
    wan = tiny()
    vace = WanVACETransformer3DModel.from_config(dict(stock_transformer(text_dim=64).config) | {"vace_layers": [0]})
    vace.load_state_dict(wan.state_dict(), strict=False)
    names = {"vace_blocks.0.head.head": "vace_blocks.0.after_proj", "proj_in": "before_proj"}

    def renamed(weights):
        for old, new in names.items():
            weights = {name.replace(old, new): weight for name, weight in weights.items()}
        return weights

    name = train(wan, **design)
    model, positive, length = timed(adapted(in_comfy(vace, renamed), name))
    mev_wan.load_event_adapter(vace, comfy.adapters / name)
    vae = SimpleNamespace(encode=lambda frames: latent((len(frames) + 3) // 4))
    masks = torch.cat([torch.zeros(5, 32, 32), torch.ones(length - 5, 32, 32)])  # kept frames are no references
    inputs = {"width": 32, "height": 32, "length": length, "batch_size": 1, "strength": 1.0, "control_masks": masks}
    picture = torch.rand(1, 32, 32, 3) if references else None
    positive = node("WanVaceToVideo", positive=positive, negative=[], vae=vae, reference_image=picture, **inputs)[0]
    x = latent(13 + references)
    control = model.model.extra_conds(noise=x, device="cpu", **positive[0][1])["vace_context"].cond[:, 0]
    expected = ours(vace, x, before=references, control_hidden_states=control)
    assert relative_error(flow(model, positive, x), expected) < TOLERANCE


def test_phantoms_pictures_follow_the_video(nano, timed, ours):
    model, positive, _ = timed(in_comfy(nano))
    x, pictures = latent(), latent(2)
    expected = ours(nano, torch.cat([x, model.model.process_latent_in(pictures)], 2), after=2)[:, :, :13]
    assert relative_error(flow(model, with_values(positive, time_dim_concat=pictures), x), expected) < TOLERANCE


def test_fun_controls_picture_leads_the_video(nano, timed, ours):
    def with_reference(weights):
        kernel, bias = weights["patch_embedding.weight"], weights["patch_embedding.bias"]
        return weights | {"ref_conv.weight": kernel[:, :, 0], "ref_conv.bias": bias}

    model, positive, _ = timed(in_comfy(nano, with_reference))
    x, picture = latent(), latent(1)
    expected = ours(nano, torch.cat([model.model.process_latent_in(picture), x], 2), before=1)[:, :, 1:]
    assert relative_error(flow(model, with_values(positive, reference_latents=[picture]), x), expected) < TOLERANCE


def test_the_5b_runs_at_24_frames_a_second(train, timed, adapted, ours):
    transformer, x = tiny(in_channels=48, out_channels=48), latent(19, channels=48)
    base = in_comfy(transformer)
    model, positive, length = timed(adapted(base, train(transformer, event_preset="plain-rope")))
    assert (length, timed(base, fps=8)[2]) == (73, 25)
    assert relative_error(flow(model, positive, x), ours(transformer, x, fps=24)) < TOLERANCE

    # From an image, the first frame is held clean, at timestep 0.
    mask, held = torch.ones_like(x), x.clone()
    mask[:, :, 0] = held[:, :, 0] = 0
    expected = ours(transformer, held, fps=24, timestep=1000 * SIGMA * mask[:, 0, :, 0, 0])
    assert relative_error(flow(model, positive, x, mask=mask)[:, :, 1:], expected[:, :, 1:]) < TOLERANCE


def test_the_camera_model_takes_events(timed, ours):
    transformer, x = tiny(in_channels=36), latent()
    base = in_comfy(transformer, lambda weights: weights | {"control_adapter.conv.weight": torch.zeros(32, 1536, 2, 2)})
    assert type(base.model.diffusion_model).__name__ == "CameraWanModel"
    expected = ours(transformer, torch.cat([x, torch.zeros(1, 20, 13, 4, 4)], 1))
    assert relative_error(flow(*timed(base)[:2], x), expected) < TOLERANCE


def test_context_windows_keep_each_frames_events(timed, ours):
    from comfy_extras.nodes_context_windows import WanContextWindowsManualNode

    transformer, x = tiny(), latent()
    for block in transformer.blocks:  # so that a frame does not depend on its window
        block.attn1.to_out[0].weight.data.zero_()
    model, positive, _ = timed(in_comfy(transformer))
    for schedule in ("standard_static", "looped_uniform"):
        windowed = WanContextWindowsManualNode.execute(model, 21, 8, schedule, 1, True, "pyramid", False)[0]
        assert relative_error(flow(windowed, positive, x), ours(transformer, x)) < TOLERANCE


def test_comfyuis_lora_loader_and_offloading_go_with_the_adapter(comfy, pipe, timed, adapted, ours, node, monkeypatch):
    from comfy import model_management

    (folder := comfy.base / "models" / "loras").mkdir()
    style = load_file(write_nano_lora(folder / "style.safetensors"))
    renamed = {original_name(name).replace("transformer", "diffusion_model"): w for name, w in style.items()}
    save_file(renamed, folder / "renamed.safetensors")
    nano, x = copy.deepcopy(pipe.transformer), latent()
    base = in_comfy(nano)
    mev_wan.load_event_adapter(nano, "nano")
    down, up = (style[f"transformer.blocks.0.attn1.to_v.lora_{part}.weight"] for part in "AB")
    nano.blocks[0].attn1.to_v.weight.data += 0.8 * up @ down

    def styled(model):
        return node("LoraLoaderModelOnly", model=model, lora_name="renamed.safetensors", strength_model=0.8)[0]

    for model in (adapted(styled(base)), styled(adapted(base))):
        assert relative_error(flow(*timed(model)[:2], x), ours(nano, x)) < TOLERANCE
    model, positive, _ = timed(styled(adapted(base)))
    model_management.unload_all_models()
    load = model_management.LoadedModel.model_load
    monkeypatch.setattr(model_management.LoadedModel, "model_load", lambda self, *_, **more: load(self, 1e6, **more))
    assert relative_error(flow(model, positive, x), ours(nano, x)) < TOLERANCE
    assert model.model.model_lowvram and model.model.lowvram_patch_counter


def test_the_exported_lora_is_the_adapters_in_comfyuis_loader(nano, ours, node, clip, tmp_path):
    from comfy.sd import load_lora_for_models

    export(*find_adapter("nano"), "comfyui", tmp_path / "out")
    model, _ = load_lora_for_models(in_comfy(nano), None, load_file(tmp_path / "out" / "lora.safetensors"), 1, 0)
    x, (prompt,) = latent(), node("CLIPTextEncode", clip=clip, text=TIMELINE.prompt)
    expected = ours(mev_wan.load_event_adapter(nano, "nano"), x, events=False)
    assert relative_error(flow(model, prompt, x), expected) < TOLERANCE


def scaled_float8(weights):
    scaled = {"scaled_fp8": torch.zeros(2, dtype=torch.float8_e4m3fn)}
    for name, weight in weights.items():
        if name.startswith("blocks.") and weight.ndim == 2:
            scaled[name.replace(".weight", ".scale_weight")] = scale = weight.abs().max() / 448
            weight = (weight / scale).to(torch.float8_e4m3fn)
        scaled[name] = weight
    return scaled


PRECISIONS = {
    "float16": ({"dtype": torch.float16}, 0.002),
    "bfloat16": ({"dtype": torch.bfloat16}, 0.01),
    "float8": ({"dtype": torch.float8_e4m3fn}, 0.06),
    "e5m2": ({"dtype": torch.float8_e5m2}, 0.1),
    "widened float8": ({"change": lambda ws: {k: w.to(torch.float8_e4m3fn).float() for k, w in ws.items()}}, 0.06),
    "scaled float8": ({"change": scaled_float8}, 0.06),
}


@pytest.mark.parametrize(("options", "tolerance"), PRECISIONS.values(), ids=PRECISIONS)
def test_each_expert_gets_its_half_in_any_precision(train, timed, adapted, ours, options, tolerance):
    experts, x = [tiny(0), tiny(1)], latent()
    models, name = [in_comfy(expert, **options) for expert in experts], train(*experts)
    for model, expert in zip(models, experts, strict=True):
        whole, untrained = (flow(*timed(each)[:2], x) for each in (adapted(model, name), model))
        assert relative_error(whole, ours(expert, x)) < tolerance < relative_error(untrained, ours(expert, x))
    with pytest.raises(InputError, match="other weights"):
        adapted(in_comfy(tiny(2), **options), name)


def test_a_fine_tune_needs_permission_and_its_expert(train, timed, adapted, ours):
    experts, x = [tiny(0), tiny(1)], latent()
    name, tuned = train(*experts), tiny(1)
    for each in (experts[1], tuned):
        each.blocks[1].ffn.net[2].weight.data *= 1.03
    model = in_comfy(tuned)
    for more, message in (({}, "allow_other_base"), ({"allow_other_base": True}, "choose an `expert`")):
        with pytest.raises(InputError, match=message):
            adapted(model, name, **more)
    model = adapted(model, name, allow_other_base=True, expert="low noise")
    assert relative_error(flow(*timed(model)[:2], x), ours(experts[1], x)) < TOLERANCE


def test_adapters_that_do_not_fit_are_refused(comfy, nano, train, adapted):
    transformer = tiny()
    model, name = in_comfy(transformer), train(transformer)
    with pytest.raises(InputError, match=r"made for nano \(num_layers 4\)"):
        adapted(model)
    with pytest.raises(InputError, match="no folder of that name"):
        adapted(model, "../event_adapters/nano")
    with pytest.raises(InputError, match="already"):
        adapted(adapted(model, name), name)
    path = comfy.adapters / name / "adapter.safetensors"
    whole = {key: tensor.clone() for key, tensor in load_file(path).items()}
    for key in ("blocks.1.event_attn.gate", "blocks.0.attn1.to_q.lora_B.weight"):
        for damaged in ({k: w for k, w in whole.items() if k != key}, whole | {key: whole[key] * torch.nan}):
            save_file(damaged, path)
            with pytest.raises(InputError, match=key):
                adapted(model, name)


@pytest.mark.parametrize("preset", ["flat", "learned"])
def test_a_flat_adapter_and_an_unregistered_binding_are_refused(train, adapted, preset):
    transformer = tiny()
    model, name = in_comfy(transformer), train(transformer, event_preset=preset)
    del bindings._BINDINGS["learned"]
    with pytest.raises(InputError, match=f"[`']{preset}[`']"):
        adapted(model, name)


def test_workflows_that_would_lose_the_events_are_refused(train, timed, adapted, node, clip):
    transformer, x = tiny(), latent()
    base, (prompt,) = in_comfy(transformer), node("CLIPTextEncode", clip=clip, text="ball")
    model, positive, _ = timed(base)
    theirs_first, theirs_last = base.clone(), model.clone()
    for each in (theirs_first, theirs_last):
        each.add_object_patch("diffusion_model.blocks.1.cross_attn.forward", lambda x, *_, **__: x)
    windowed = adapted(model, train(transformer, window=5))
    for arguments, message in (
        ((base, positive, x), "`model` output"),
        ((model, prompt, x), "same timeline"),
        ((model, timed(base, "red | blue")[1], x), "same timeline"),
        ((timed(theirs_first)[0], positive, x), "another node replaces .*blocks.1.cross_attn"),
        ((theirs_last, positive, x), "another node replaces"),
        ((model, positive, latent(1)), "one frame"),
        ((model, with_values(positive, context_latents=[latent(1)]), x), "context latents"),
        ((windowed, with_values(positive, time_dim_concat=latent(1)), x), "window cannot go with reference"),
    ):
        with pytest.raises(InputError, match=message):
            flow(*arguments)
    assert torch.equal(flow(timed(base)[0], positive, x), flow(model, positive, x))  # as for two experts


def test_other_models_and_text_encoders_are_refused(timed, adapted, node, nano):
    from comfy.model_patcher import ModelPatcher

    other = ModelPatcher(torch.nn.ModuleDict({"diffusion_model": torch.nn.Linear(1, 1)}), "cpu", "cpu")
    for apply in (timed, adapted):
        with pytest.raises(InputError, match="is a Linear, and timelines need Wan"):
            apply(other)
    with pytest.raises(InputError, match="not Wan's text encoder"):
        node("MEVWanTimeline", model=in_comfy(nano), clip=SimpleNamespace(tokenize=lambda _: {"l": []}), timeline=TEXT)
    with pytest.raises(InputError, match="timeline: event 2 has 601 tokens"):
        timed(in_comfy(nano), "red | " + "ball " * 600)


def test_texts_are_read_as_typed_and_open_no_embedding(nano, pipe, timed, monkeypatch):
    opened, text = [], "(red:1.5) embedding:ball"
    monkeypatch.setattr("comfy.sd1_clip.load_embed", lambda name, *_: opened.append(name))
    _, positive, _ = timed(in_comfy(nano), json.dumps({"prompt": text, "events": [{"caption": text, "duration": 1}]}))
    rows = positive[0][0][0]
    assert not opened and rows.any(1).sum() == len(pipe.tokenizer(text).input_ids)


def test_ksampler_gives_the_pipelines_video(comfy, nano, timed, adapted, node, clip):
    from comfy.samplers import calculate_sigmas

    model, positive, length = timed(adapted(in_comfy(nano)))
    (negative,) = node("CLIPTextEncode", clip=clip, text="")
    empty = node("EmptyHunyuanLatentVideo", width=32, height=32, length=length, batch_size=1)[0]
    inputs = {"seed": 3, "steps": 6, "cfg": 4.5, "sampler_name": "euler", "scheduler": "simple"}
    (made,) = node("KSampler", model=model, positive=positive, negative=negative, latent_image=empty, **inputs)

    pipe = MEVWanPipeline.from_pretrained(NANO, dtype=torch.float32)
    pipe.load_event_adapter("nano")
    timesteps = 1000 * calculate_sigmas(model.get_model_object("model_sampling"), "simple", 6)[:-1]
    noise = torch.randn(1, 16, 13, 4, 4, generator=torch.manual_seed(3))
    options = {"sampler": "euler", "timesteps": timesteps.tolist(), "guidance_scale": 4.5, "negative_prompt": ""}
    expected = pipe(TIMELINE, latents=noise, output_type="latent", **options).frames
    assert relative_error(model.model.process_latent_in(made["samples"]), expected) < 10 * TOLERANCE


@pytest.mark.parametrize("adapter", ["nano", "absent"])
def test_the_example_passes_comfyuis_validation(comfy, adapter):
    """Empty files stand in for Wan's weights, which validation only looks for."""
    from execution import validate_prompt

    graph = json.loads((Path(__file__).parents[2] / "comfyui/example_workflows/timeline.json").read_text())
    folders = {"UNETLoader": "diffusion_models", "CLIPLoader": "text_encoders", "VAELoader": "vae"}
    sources, prompt = {link[0]: [str(link[1]), link[2]] for link in graph["links"]}, {}
    for each in graph["nodes"]:
        values = [adapter if v == "my-adapter" else v for v in each["widgets_values"] if v != "fixed"]  # the editor's
        if folder := folders.get(each["type"]):
            (comfy.base / "models" / folder).mkdir(exist_ok=True)
            (comfy.base / "models" / folder / values[0]).touch()
        sockets = {socket["name"] for socket in each["inputs"] if "widget" not in socket}
        required = comfy.nodes.NODE_CLASS_MAPPINGS[each["type"]].INPUT_TYPES()["required"]
        inputs = dict(zip((name for name in required if name not in sockets), values, strict=False))
        inputs |= {socket["name"]: sources[socket["link"]] for socket in each["inputs"]}
        prompt[str(each["id"])] = {"class_type": each["type"], "inputs": inputs}
    valid, _, _, errors = asyncio.run(validate_prompt("example", prompt, None))
    assert (valid, list(errors)) == ((True, []) if adapter == "nano" else (False, ["3"]))
