import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from diffusers.utils import is_torchvision_available

from mev_wan import InputError, MEVWanTransformer3DModel
from mev_wan.models.hosts import check_host, predict_flow
from tests.fixtures import TEXT_DIM, relative_error
from tests.models.hosts.test_pipelines import options
from tests.models.hosts.tiny import FRAMES, SANA, TEMPLATE, stock_model, stock_pipeline


@pytest.mark.filterwarnings("ignore:torch.meshgrid")
@pytest.mark.parametrize("name", ["wan", "ltx", "sana", "hunyuan", "mochi"])
@torch.no_grad()
def test_one_euler_step_from_noise_is_the_stock_pipelines(name):
    """At σ = 1, a step to the end gives noise − velocity."""
    pipe, seen = stock_pipeline(name), {}
    pipe.scheduler = FlowMatchEulerDiscreteScheduler(invert_sigmas=name == "mochi")
    noise = torch.randn(1, 4, 3, 2, 2) if name == "ltx" else torch.randn(1, 4, 3, 4, 4)
    given = options(num_inference_steps=1, guidance_scale=1, latents=noise, num_frames=13 if name == "mochi" else 9)
    if name == "ltx":
        given |= {"latents": pipe._pack_latents(noise), "num_frames": 17, "height": 64, "width": 64}
    if name == "sana":
        given |= {"frames": given.pop("num_frames")} | SANA
    if name == "hunyuan":
        given["prompt_template"] = TEMPLATE
    if name == "mochi":  # its schedule needs two steps; the first ends where the second starts
        given |= {
            "num_inference_steps": 2,
            "callback_on_step_end": lambda *stop: setattr(pipe, "_interrupt", True) or {},
        }
    hook = pipe.transformer.register_forward_pre_hook(lambda _, __, kwargs: seen.update(kwargs), with_kwargs=True)
    expected = pipe("the ball", **given).frames
    hook.remove()

    text, mask = seen["encoder_hidden_states"], seen.get("encoder_attention_mask")
    more = {key: seen[key] for key in ("pooled_projections",) if key in seen}
    velocity = predict_flow(pipe.transformer, noise, torch.tensor([1000.0]), text, mask, **more)
    result = noise - velocity * (pipe.scheduler.sigmas[1] if name == "mochi" else 1)
    assert relative_error(pipe._pack_latents(result) if name == "ltx" else result, expected) < 1e-4


def test_it_takes_events_on_any_flow_host_in_one_layout(kind, trained, timing):
    given = torch.randn(2, 4, FRAMES, 4, 6), torch.tensor([900.0, 50]), torch.randn(2, 512, TEXT_DIM), None
    more = {"pooled_projections": torch.randn(2, 8)} if kind == "hunyuan" else {}
    more |= {"encoder_hidden_states_image": torch.randn(2, 3, 8)} if kind == "wan-image" else {}
    if kind.startswith("cogvideox"):
        with pytest.raises(InputError, match="not a flow-matching model"):
            predict_flow(trained, *given)
        return
    plain, timed = predict_flow(trained, *given, **more), predict_flow(trained, *given, **timing, **more)
    assert plain.shape == timed.shape == given[0].shape
    assert relative_error(timed, plain) > 1e-3


def test_stock_wan_with_no_adapter_equals_the_fast_path_and_a_missing_argument_is_named(timing):
    given = torch.randn(2, 4, FRAMES, 4, 4), torch.tensor([900.0, 50]), torch.randn(2, 9, TEXT_DIM)
    given += (torch.arange(9).expand(2, -1) < 4,)
    fast = MEVWanTransformer3DModel.from_wan(stock_model("wan"), event_preset=None)
    assert relative_error(*(predict_flow(model, *given, **timing) for model in (stock_model("wan"), fast))) < 1e-5
    with pytest.raises(InputError, match="also needs pooled_projections"):
        predict_flow(stock_model("hunyuan"), *given)


@pytest.mark.parametrize("padding_mask", [False, True])
def test_cosmos_works_as_it_is_published_or_names_what_to_install(timing, padding_mask):
    projected = {"use_crossattn_projection": True, "crossattn_proj_in_channels": TEXT_DIM, "text_embed_dim": 10}
    model = stock_model(
        "cosmos", in_channels=5, concat_padding_mask=padding_mask, encoder_hidden_states_channels=10, **projected
    )
    noisy, text = torch.randn(2, 4, FRAMES, 4, 4), torch.randn(2, 9, TEXT_DIM)
    given = noisy, torch.tensor([900.0, 50]), text
    if padding_mask and not is_torchvision_available():
        for call in (lambda: check_host(model), lambda: predict_flow(model, *given)):
            with pytest.raises(InputError, match="torchvision"):
                call()
        return
    check_host(model)
    masks = {"condition_mask": torch.zeros(2, 1, FRAMES, 4, 4), "padding_mask": torch.zeros(1, 1, 4, 4)}
    expected = model(noisy, torch.tensor([0.9, 0.05]), text, **masks).sample
    assert relative_error(predict_flow(model, *given), expected) < 1e-6
    assert relative_error(predict_flow(model, *given, **timing), expected) > 1e-4
