import copy
from types import SimpleNamespace

import pytest
import torch
from accelerate import cpu_offload, cpu_offload_with_hook
from diffusers import FirstBlockCacheConfig
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig
from torch._dynamo.testing import CompileCounter

from mev_wan import InputError, add_event_branch
from mev_wan.nn import EventCondition
from tests.fixtures import TEXT_DIM, disturb_adapter, random_events, relative_error, stock_transformer
from tests.models.hosts.tiny import FRAMES, denoise, stock_model


def set_gates(model, value):
    for block in model.transformer_blocks:
        block.event_attn.gate.data.fill_(value)
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_zero_gate_or_no_events_is_exactly_stock(kind, timing, dtype):
    expected, model = denoise(stock_model(kind).to(dtype)), stock_model(kind).to(dtype)
    assert add_event_branch(model, lora_rank=2) is model
    assert model.transformer_blocks[0].event_attn.gate.dtype == torch.float32
    assert torch.equal(denoise(set_gates(model, 0), **timing), expected)
    assert torch.equal(denoise(set_gates(model, 1)), expected)
    assert relative_error(denoise(model, **timing), expected) > 0.01


def test_an_open_gate_changes_only_the_frames_in_an_events_reach(kind):
    """An event reaches half its length past each edge: 0–2 s reaches 3 s, and 4–6 s reaches back to it."""
    model = set_gates(add_event_branch(stock_model(kind, num_layers=1)), 1)
    events = EventCondition.from_captions([[torch.randn(3, TEXT_DIM)]] * 2, [[(0, 2)], [(4, 6)]])
    times = torch.tensor([0.5, 1.5, 1.9, 4.1, 4.5, 5.5]).expand(2, -1)
    change = (denoise(model, events=events, frame_times=times) - denoise(model)).abs().amax(-1)
    if kind == "cogvideox-1.5":  # the middle two frames share a token, at 3 s, where the fade has all but ended
        assert (change > 1e-3).tolist() == [[True] * 2 + [False] * 4, [False] * 4 + [True] * 2]
        assert not change[0, 4:].any() and not change[1, :2].any()
    else:
        assert (change > 1e-3).tolist() == (change > 0).tolist() == [[True] * 3 + [False] * 3, [False] * 3 + [True] * 3]


@settings(max_examples=10, deadline=None, derandomize=True)
@given(start=st.integers(0, 4), length=st.integers(1, 3))
def test_any_event_changes_its_own_frames_and_none_past_its_reach(start, length):
    model = set_gates(add_event_branch(stock_model("ltx", num_layers=1)), 1)
    events = EventCondition.from_captions([[torch.randn(3, TEXT_DIM)]] * 2, [[(start, start + length)]] * 2)
    times = torch.arange(FRAMES).expand(2, -1) + 0.25
    change = (denoise(model, events=events, frame_times=times) - denoise(model)).abs().amax(-1)
    lengths_from_the_middle = ((times - start) / length - 0.5).abs()
    assert (change[lengths_from_the_middle < 0.5] > 1e-3).all()
    assert not change[lengths_from_the_middle > 1].any()


def test_the_branch_starts_as_a_copy_of_the_hosts_attention_and_alone_trains(kind):
    model = add_event_branch(stock_model(kind, attention_bias=kind != "cogvideox"))
    block = model.transformer_blocks[1]
    source, branch = block.attn2 if kind == "ltx" else block.attn1, block.event_attn
    assert torch.equal(branch.key.weight, source.to_k.weight)
    assert branch.key.weight.data_ptr() != source.to_k.weight.data_ptr()
    assert torch.equal(branch.out.bias, source.to_out[0].bias)
    assert bool(branch.value.bias.any()) == (kind != "cogvideox")
    assert torch.equal(branch.query_norm.weight, source.norm_q.weight.repeat(1 if kind == "ltx" else 2))
    assert all(weight.requires_grad == (".event_attn." in name) for name, weight in model.named_parameters())


def test_checkpointing_gives_the_same_gradients_for_two_conditions_before_one_backward(trained, timing):
    other = random_events()[0]
    other = other._replace(spans=other.spans.flip(1))

    def gradients(model):
        first, second = denoise(model, **timing), denoise(model, **timing | {"events": other})
        (first.square().sum() + second.sin().sum()).backward()
        return {name: weight.grad for name, weight in model.named_parameters()}

    plain = trained.requires_grad_().train()
    checkpointed, runs = copy.deepcopy(plain), []
    checkpointed.enable_gradient_checkpointing()
    checkpointed.transformer_blocks[0].event_attn.register_forward_pre_hook(lambda *_: runs.append(1))
    expected = gradients(plain)
    assert all(gradient.any() for name, gradient in expected.items() if "event_attn" in name or "lora_" in name)
    torch.testing.assert_close(gradients(checkpointed), expected, rtol=1e-5, atol=1e-6)
    assert len(runs) == 4


def test_a_float32_adapter_trains_on_a_bfloat16_base(trained, timing):
    expected = denoise(trained, **timing)
    for weight in trained.parameters():
        weight.data = weight.data if weight.requires_grad else weight.data.bfloat16()
    trained.enable_gradient_checkpointing()
    with torch.autocast("cpu", torch.bfloat16):
        result = denoise(trained, **timing)
    result.float().square().mean().backward()
    assert relative_error(result, expected) < 0.03
    assert all(
        w.grad.dtype == torch.float32 and w.grad.isfinite().all() for w in trained.parameters() if w.requires_grad
    )


def test_events_may_come_in_attention_kwargs_beside_a_lora_scale(trained, timing):
    trained.add_adapter(LoraConfig(r=2, target_modules=["to_v"], init_lora_weights=False), "style")
    options = timing | {"scale": 0.5}
    result = denoise(trained, attention_kwargs=options)
    assert torch.equal(result, denoise(trained, attention_kwargs={"scale": 0.5}, **timing))
    assert relative_error(result, denoise(trained, **timing)) > 1e-3
    assert options.keys() == {"events", "frame_times", "scale"}


@pytest.mark.parametrize(
    "enable",
    [
        lambda model, _: cpu_offload(model, "cpu"),
        lambda model, disk: model.enable_group_offload("cpu", num_blocks_per_group=1, offload_to_disk_path=str(disk)),
        lambda model, _: model.enable_cache(FirstBlockCacheConfig()),
    ],
    ids=["sequential offload", "group offload", "step cache"],
)
@torch.no_grad()
def test_diffusers_hooks_go_on_after_the_branch(trained, timing, enable, tmp_path):
    expected = denoise(trained, **timing)
    enable(trained, tmp_path)
    for _ in range(2):
        with trained.cache_context("cond_uncond"):
            assert relative_error(denoise(trained, **timing), expected) < 1e-5
    with pytest.raises(InputError, match="before enabling offload"):
        add_event_branch(trained)


def test_whole_model_offload_may_come_first(timing):
    model, hook = cpu_offload_with_hook(stock_model("ltx"), "cpu")
    hooked = model.forward
    expected = denoise(add_event_branch(model), **timing)
    assert model.forward is hooked
    hook.remove()
    assert torch.equal(denoise(model, **timing), expected)


@torch.no_grad()
def test_the_blocks_compile_to_one_graph_for_all_timelines(timing):
    model, counter = disturb_adapter(add_event_branch(stock_model("ltx"))), CompileCounter()
    fewer = timing | {"events": EventCondition(*(part[:, 1:].clone() for part in timing["events"]))}
    expected = [denoise(model, **timing), denoise(model, **fewer)]
    model.compile_repeated_blocks(backend=counter, fullgraph=True)
    torch.testing.assert_close([denoise(model, **timing), denoise(model, **fewer)], expected)
    assert counter.frame_count == 1


def test_events_that_would_bind_to_the_wrong_frames_are_refused(trained, timing):
    for times in (None, timing["frame_times"][:, ::2]):
        with pytest.raises(InputError, match=rf"frame_times of shape \[2, {FRAMES}\]"):
            denoise(trained, **timing | {"frame_times": times})
    with pytest.raises(InputError, match="the batch has 2 videos, and the events are for 1"):
        denoise(trained, **timing | {"events": random_events(batch=1)[0]})
    trained._parallel_config = SimpleNamespace(context_parallel_config=object())
    with pytest.raises(InputError, match="context parallelism"):
        denoise(trained, **timing)


def test_ltx_tokens_at_free_coordinates_are_refused(timing):
    with pytest.raises(InputError, match="events need num_frames"):
        denoise(add_event_branch(stock_model("ltx")), num_frames=None, video_coords=torch.zeros(2, 3, 96), **timing)


def test_what_cannot_take_the_branch_is_told_why():
    with pytest.raises(InputError, match=r"MEVWanTransformer3DModel\.from_wan"):
        add_event_branch(stock_transformer())
    with pytest.raises(InputError, match="Linear is not a known transformer"):
        add_event_branch(torch.nn.Linear(2, 2))
    with pytest.raises(InputError, match=r"event_preset: .*'paper'"):
        add_event_branch(stock_model("ltx"), "papr")
    with pytest.raises(InputError, match="lora_rank cannot be 0"):
        add_event_branch(stock_model("ltx"), "flat")
    with pytest.raises(InputError, match="before quantising"):
        add_event_branch(stock_model("ltx").to(torch.float8_e4m3fn))
