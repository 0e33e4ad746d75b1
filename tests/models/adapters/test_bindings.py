"""A binding of one's own on each kind of host: it acts, is stored and comes back, or is refused."""

import json

import pytest
import torch
from diffusers import WanPipeline

import mev_wan
from mev_wan import Event, InputError, MEVWanPipeline, MEVWanTransformer3DModel, Timeline, add_event_branch
from mev_wan.data import read_video
from mev_wan.generation.preview import frame_attention
from mev_wan.models.adapters.settings import AdapterDesign, find_adapter
from mev_wan.models.hosts import predict_flow
from mev_wan.models.offload import place_pipeline
from mev_wan.models.sampling import Sampling
from mev_wan.nn import ReRoPE
from tests.bindings import WEIGHTS, Learned
from tests.fixtures import disturb_adapter, edit_json, random_events, relative_error, stock_transformer
from tests.models.hosts.tiny import stock_model
from tests.training.runs import weights

TIMELINE = Timeline("the ball", [Event("the red ball moves left", 0, 0.3), Event("the blue ball moves up", 0.3, 1)])
SMALL = {"height": 32, "width": 32, "num_frames": 17, "num_inference_steps": 2}
HOSTS = {
    "fast": lambda: MEVWanTransformer3DModel.from_wan(stock_transformer(), None),
    "stock": stock_transformer,
    "ltx": lambda: stock_model("ltx"),
    "mochi": lambda: stock_model("mochi"),
}


def velocity(model):
    torch.manual_seed(1)
    events, times = random_events()
    noisy = torch.randn(2, model.config.in_channels, 6, 4, 4)
    return predict_flow(model, noisy, torch.tensor([300.0, 700.0]), events.tokens[:, 0], None, events, times)


def trained(model):
    with torch.no_grad():
        for weight in model.rerope.parameters():
            weight *= 0.5
    return disturb_adapter(model)


def latents(run, **options):
    return run(TIMELINE, **SMALL, output_type="latent", generator=torch.Generator().manual_seed(0), **options).frames


@pytest.mark.parametrize("host", HOSTS)
def test_its_weights_get_gradients_and_reload_with_its_arguments(host, tmp_path):
    model = trained(add_event_branch(HOSTS[host](), "learned(width=0.4)", lora_rank=2))
    (expected := velocity(model)).square().sum().backward()
    assert {name for name, w in model.named_parameters() if "rerope" in name and w.grad.any()} == WEIGHTS
    mev_wan.save_event_adapter(model, tmp_path)
    assert {name for name in weights(tmp_path) if "rerope" in name} == WEIGHTS
    again = mev_wan.load_event_adapter(HOSTS[host](), tmp_path)
    assert torch.equal(velocity(again), expected) and again.rerope.width == 0.4
    assert not [name for name, _ in add_event_branch(again).named_parameters() if "rerope" in name]


@pytest.mark.parametrize(
    "design",
    [
        {"preset": "learned", "text_binding": "default"},
        {"preset": "default", "text_binding": "learned"},
        {"preset": "learned", "text_binding": "learned(width=1)"},
        {"preset": "learned", "branch_rank": None, "captions_in_text": False},
        {"preset": "learned", "branch_rank": 0},
        {"preset": "hard-mask", "branch_rank": 0, "captions_in_text": True},
    ],
    ids=str,
)
def test_it_acts_in_the_branch_and_in_the_text_alike_on_both_of_wans_paths(design, tmp_path):
    def made(**design):
        torch.manual_seed(0)
        return disturb_adapter(add_event_branch(HOSTS["fast"](), lora_rank=2, **design))

    model = made(**design)
    mev_wan.save_event_adapter(model, tmp_path)
    assert relative_error(velocity(mev_wan.load_event_adapter(stock_transformer(), tmp_path)), velocity(model)) < 1e-5
    assert (
        relative_error(velocity(made(**design | {"preset": "default", "text_binding": "default"})), velocity(model))
        > 1e-3
    )


@pytest.mark.parametrize("host", ["fast", "ltx"])
@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "rerope", type("Mine", (Learned,), {})()),
        lambda model: setattr(model, "rerope", ReRoPE()),
        lambda model: setattr(model.rerope, "width", 0.31),
        lambda model: model.rerope.frozen.add_(0.1),
        lambda model: model.rerope.register_forward_hook(lambda _, __, out: (out[0], 2 * out[1])),
    ],
)
def test_one_that_would_come_back_as_another_is_not_saved(host, change, tmp_path):
    change(model := add_event_branch(HOSTS[host](), "learned"))
    with pytest.raises(InputError, match="cannot be stored"):
        mev_wan.save_event_adapter(model, tmp_path / "adapter")
    if host == "fast":
        with pytest.raises(InputError, match="cannot be stored"):
            model.save_pretrained(tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_an_unknown_one_is_refused_by_name_and_nothing_is_imported(tmp_path, monkeypatch):
    mev_wan.save_event_adapter(add_event_branch(stock_transformer()), tmp_path / "adapter")
    design = find_adapter(tmp_path / "adapter")[1].design.model_dump() | {"event_preset": "strangers.Binding"}
    edit_json(tmp_path / "adapter" / "adapter.json", design=design)
    (tmp_path / "strangers.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match=r"adapter: unknown binding 'strangers\.Binding'"):
        mev_wan.load_event_adapter(stock_transformer(), tmp_path / "adapter")


@pytest.mark.parametrize("rank", [8, 0])
def test_a_merged_export_and_offload_keep_it_and_a_lora_export_refuses_it(rank, stock_folder, tmp_path, cli):
    pipe = add_event_branch(
        MEVWanPipeline.from_pretrained(stock_folder), "learned(width=0.4)", lora_rank=2, branch_rank=rank
    )
    trained(pipe.transformer)
    pipe.save_event_adapter(adapter := tmp_path / "adapter")
    for form in ("comfyui", "diffusers"):
        status, printed = cli("export", adapter, "--format", form, "--out", tmp_path / form)
        assert status == 1 and "needs the binding learned(width=0.4)" in printed.err
    assert cli("export", adapter, "--format", "merged", "--out", tmp_path / "merged")[0] == 0
    merged, expected = MEVWanPipeline.from_pretrained(tmp_path / "merged"), latents(pipe)
    assert relative_error(latents(merged), expected) < 1e-5
    place_pipeline(merged, "sequential" if rank else "group", torch.device("cpu"))
    assert relative_error(latents(merged), expected) < 1e-5
    drawn, fresh = (frame_attention(TIMELINE, Sampling(), 4, "learned(width=0.4)", a).weights for a in (adapter, None))
    assert abs(drawn - fresh).max() > 0.1


def test_with_no_training_it_is_one_calls_own_in_both_pipelines(stock_folder):
    ours, stock = MEVWanPipeline.from_pretrained(stock_folder), WanPipeline.from_pretrained(stock_folder)
    options = {"binding": "prompt-relay(sigma=0.5)", "guidance_scale": 1, "shift": 3, "max_sequence_length": 16}
    relay, usual = latents(ours, **options), latents(ours, **options | {"binding": None})
    assert relative_error(relay, usual) > 1e-3 and torch.equal(usual, latents(ours, **options | {"binding": "default"}))
    assert relative_error(latents(lambda *a, **k: mev_wan.run_timeline(stock, *a, **k), **options), relay) < 1e-5
    stock.transformer, plain = ours.transformer, stock.transformer
    assert relative_error(latents(lambda *a, **k: mev_wan.run_timeline(stock, *a, **k), **options), relay) < 1e-5
    stock.transformer = plain
    for pipe in (ours, stock):
        with pytest.raises(InputError, match="no adapter"):
            mev_wan.run_timeline(add_event_branch(pipe), TIMELINE, **SMALL, **options)


def test_a_record_names_it_so_the_video_is_never_taken_for_the_defaults(tmp_path):
    video, options = tmp_path / "a.mp4", {"model": "nano", "steps": 2}
    timeline = Timeline("a ball on a dark background", TIMELINE.events)
    mev_wan.generate(timeline, video, binding="learned(width=2)", **options)
    record = json.loads(video.with_suffix(".json").read_bytes())
    assert (record["binding"], record["adapter"]) == ("learned(width=2)", "none")
    mev_wan.generate(video.with_suffix(".json"), tmp_path / "again.mp4")
    assert (read_video(video) == read_video(tmp_path / "again.mp4")).all()
    for other, message in (
        ({"adapter": "none"}, "its binding is not what is asked for"),
        ({"binding": "learned"}, "its binding is not what is asked for"),
        ({"binding": "learned", "adapter": "nano"}, "neither `flat` nor `adapter`"),
        ({"binding": "lerned"}, "unknown binding 'lerned'"),
    ):
        with pytest.raises(InputError, match=message):
            mev_wan.generate(timeline, video, resume=True, **options, **other)


def test_alpha_follows_the_rank_and_the_hash_still_leaves_out_32():
    assert [
        AdapterDesign(**given).lora_alpha for given in ({}, {"lora_rank": 8}, {"lora_rank": 8, "lora_alpha": 32})
    ] == [32, 8, 32]
    assert AdapterDesign(lora_rank=8, lora_alpha=32).model_dump(exclude_defaults=True) == {"lora_rank": 8}
    assert AdapterDesign(lora_rank=8).model_dump(exclude_defaults=True) == {"lora_rank": 8, "lora_alpha": 8}


def test_compiled_and_checkpointed_blocks_give_it_the_same_gradients():
    model = trained(add_event_branch(HOSTS["fast"](), "learned"))
    expected = torch.autograd.grad(velocity(model).square().sum(), list(model.rerope.parameters()))
    model.enable_gradient_checkpointing()
    model.compile_repeated_blocks(fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        torch.autograd.grad(velocity(model).square().sum(), list(model.rerope.parameters())),
        expected,
        rtol=1e-3,
        atol=1e-4,
    )
