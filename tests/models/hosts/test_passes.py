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
from torch.utils._python_dispatch import TorchDispatchMode

from mev_wan import InputError, add_event_branch
from mev_wan.models.hosts import predict_flow
from mev_wan.models.hosts.descriptions import host_of
from mev_wan.models.hosts.passes import accepting_events
from mev_wan.nn import EventCondition, ReRoPE
from tests.fixtures import TEXT_DIM, disturb_adapter, random_events, relative_error
from tests.models.hosts.tiny import CROSS, FRAMES, TEXT_LENGTH, denoise, stock_model

few_kinds = pytest.mark.parametrize("kind", ["wan", "ltx", "cogvideox"])


def set_gates(model, value):
    for name, weight in model.named_parameters():
        if name.endswith("event_attn.gate"):
            weight.data.fill_(value)
    return model


def untrained(model, **timing):
    with accepting_events(model, host_of(model)):
        return denoise(model, **timing)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_no_events_or_a_zero_gate_with_no_captions_in_the_text_is_stock(kind, timing, dtype):
    model = stock_model(kind).to(dtype).requires_grad_(False)  # torch picks other kernels for frozen weights
    expected = denoise(model)
    assert add_event_branch(model, captions_in_text=False) is model
    assert torch.equal(denoise(set_gates(model, 0), **timing), expected)
    assert torch.equal(denoise(set_gates(model, 1)), expected)
    assert relative_error(denoise(model, **timing), expected) > 0.01


@pytest.mark.parametrize("kind", [kind for kind in CROSS if kind != "wan-image"])  # it reads 512 rows and no more
@torch.no_grad()
def test_without_training_it_equals_stock_on_a_longer_text_under_a_dense_mask(kind, timing):
    """The reference is the stock model, with the captions after its text and a mask for each query and key."""
    model, events, times = stock_model(kind), timing["events"], timing["frame_times"]
    weights = torch.tensor([1, 3, 0.5]).expand(2, 3)
    events = events._replace(spans=torch.cat([events.spans, weights[..., None]], -1))
    result = untrained(model, events=events, frame_times=times)

    bias = ReRoPE()(events.spans[..., :2], times, events.token_mask.any(-1))[1] + weights.log()[:, None]
    dense = bias[..., None].masked_fill(~events.token_mask[:, None], -torch.inf).flatten(2)  # [B,F,E·S]

    def lengthen(_, args, kwargs):
        text = kwargs["encoder_hidden_states"]
        return args, kwargs | {"encoder_hidden_states": torch.cat([text, events.tokens.flatten(1, 2)], 1)}

    def masked(attention, args, kwargs):
        given = dict(zip(("hidden_states", "encoder_hidden_states", "attention_mask"), args, strict=False)) | kwargs
        x, text, mask = given["hidden_states"], given["encoder_hidden_states"], given.get("attention_mask")
        own = torch.zeros(2, 1, TEXT_LENGTH) if mask is None else mask
        mask = torch.cat([own.expand(-1, FRAMES, -1), dense], -1).repeat_interleave(x.shape[1] // FRAMES, 1)
        mask = mask if kind.startswith(("ltx", "sana")) else mask[:, None]
        return (x,), {"encoder_hidden_states": text, "attention_mask": mask}

    model.register_forward_pre_hook(lengthen, with_kwargs=True)
    for block in host_of(model).all_blocks(model):
        block.attn2.register_forward_pre_hook(masked, with_kwargs=True)
    assert relative_error(result, denoise(model)) < 1e-5 < 0.003 < relative_error(result, denoise(stock_model(kind)))


@torch.no_grad()
def test_a_caption_changes_the_frames_in_its_reach_and_no_others(kind):
    """An event reaches half an event past each edge: 0–2 s reaches 3 s, and 4–6 s reaches back to it."""
    model = stock_model(kind, num_layers=1, **{"num_single_layers": 0} if kind == "hunyuan" else {})
    if kind == "vace":  # its control block comes before the first
        model.vace_blocks[0].proj_out.weight.zero_()
    if kind == "sana":  # its feed-forward layer mixes neighbouring frames
        model.transformer_blocks[0].ff.conv_temp.weight.zero_()
    events = EventCondition.from_captions([[torch.randn(3, TEXT_DIM)] * 2] * 2, [[(0, 2), (4, 6)]] * 2)
    other = events._replace(tokens=torch.where(torch.eye(2).bool()[..., None, None], -events.tokens, events.tokens))
    times = torch.tensor([0.5, 1.5, 1.9, 4.1, 4.5, 5.5]).expand(2, -1)
    expected = [[True] * 3 + [False] * 3, [False] * 3 + [True] * 3]
    if kind == "cogvideox-1.5":  # two frames share each token
        times = torch.tensor([0.5, 1.5, 1.7, 1.9, 4.5, 5.5]).expand(2, -1)
        expected = [[True] * 4 + [False] * 2, [False] * 4 + [True] * 2]
    for adapted in (False, True) if kind in CROSS else (True,):
        if adapted:
            disturb_adapter(add_event_branch(model))
        before, after = (untrained(model, events=given, frame_times=times) for given in (events, other))
        change = (after - before).abs().amax(-1)
        assert (change > 1e-4).tolist() == (change > 0).tolist() == expected


@settings(max_examples=10, deadline=None, derandomize=True)
@given(start=st.integers(0, 4), length=st.integers(1, 3))
def test_any_event_changes_its_own_frames_and_none_past_its_reach(start, length):
    model = stock_model("ltx", num_layers=1)
    events = EventCondition.from_captions([[torch.randn(3, TEXT_DIM)]] * 2, [[(start, start + length)]] * 2)
    times = torch.arange(FRAMES).expand(2, -1) + 0.25
    change = (untrained(model, events=events, frame_times=times) - denoise(model)).abs().amax(-1)
    lengths_from_the_middle = ((times - start) / length - 0.5).abs()
    assert (change[lengths_from_the_middle < 0.5] > 1e-3).all()
    assert (change[lengths_from_the_middle > 1] < 1e-5).all()


@pytest.mark.parametrize("kind", ["ltx", "cogvideox", "hunyuan"])
@torch.no_grad()
def test_a_whole_branch_is_the_plain_layer_after_each_block(kind, timing):
    """As in the adapters of format 1."""
    model, stock = disturb_adapter(add_event_branch(stock_model(kind), captions_in_text=False)), stock_model(kind)
    embed = stock.get_submodule(host_of(stock).text_projection or "caption_projection")
    events = timing["events"]._replace(tokens=embed(timing["events"].tokens))

    def add(layer, output):
        x, *others = output if isinstance(output, tuple) else (output,)
        x = x + layer(x, events, timing["frame_times"])
        return (x, *others) if others else x

    for ours, theirs in zip(*(host_of(stock).all_blocks(each) for each in (model, stock)), strict=True):
        theirs.register_forward_hook(lambda _, __, output, layer=ours.event_attn: add(layer, output))
    assert relative_error(denoise(model, **timing), denoise(stock)) < 1e-5


@pytest.mark.parametrize("kind", ["wan", "ltx", "mochi"])
def test_no_tensor_of_queries_by_keys_is_made(kind):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    model, latents, text = (
        add_event_branch(stock_model(kind, num_layers=1)),
        torch.randn(1, 4, 5, 16, 16),
        torch.randn(1, 256, TEXT_DIM),
    )
    events = EventCondition.from_captions([[torch.randn(60, TEXT_DIM)] * 5], [[(n, n + 1) for n in range(5)]])
    with Largest() as largest:
        predict_flow(model, latents, torch.ones(1), text, None, events, torch.arange(5.0)[None] + 0.5).sum().backward()
    queries = 5 * 16 * 16 // (1 if kind == "ltx" else 4)
    assert largest.size < queries * 5 * 60


@pytest.mark.parametrize("kind", ["wan", "cosmos"])
@torch.no_grad()
def test_another_attention_back_end_is_left_for_the_other_attentions(kind, timing):
    model = stock_model(kind)
    expected = untrained(model, **timing)
    for block in host_of(model).all_blocks(model):
        block.attn2.processor._attention_backend = "flash"  # not installed, so a call to it would fail
    assert torch.equal(untrained(model, **timing), expected)
    assert block.attn2.processor._attention_backend == "flash"
    block.attn2.processor = lambda attention, x, *args, **kwargs: x
    with pytest.raises(InputError, match="a text attention that calls torch's own"):
        untrained(model, **timing)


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
    host_of(plain).adapted_blocks(checkpointed)[0].event_attn.register_forward_pre_hook(lambda *_: runs.append(1))
    expected = gradients(plain)
    assert all(gradient.any() for name, gradient in expected.items() if "event_attn" in name)
    torch.testing.assert_close(gradients(checkpointed), expected, rtol=1e-5, atol=1e-6)
    assert len(runs) == 4


@few_kinds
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


@few_kinds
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
@few_kinds
@torch.no_grad()
def test_diffusers_hooks_go_on_after_the_branch(trained, timing, enable, tmp_path):
    expected = denoise(trained, **timing)
    enable(trained, tmp_path)
    for _ in range(2):
        with trained.cache_context("cond_uncond"):
            assert relative_error(denoise(trained, **timing), expected) < 1e-5
    if not trained.is_cache_enabled:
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


@few_kinds
def test_events_that_would_bind_to_the_wrong_frames_are_refused(trained, timing):
    for times in (None, timing["frame_times"][:, ::2]):
        with pytest.raises(InputError, match=rf"frame_times of shape \[2, {FRAMES}\]"):
            denoise(trained, **timing | {"frame_times": times})
    with pytest.raises(InputError, match="the batch has 2 videos, and the events are for 1"):
        denoise(trained, **timing | {"events": random_events(batch=1)[0]})
    trained._parallel_config = SimpleNamespace(context_parallel_config=object())
    with pytest.raises(InputError, match="context parallelism"):
        denoise(trained, **timing)


def test_ltx_tokens_out_of_the_order_of_their_frames_are_refused(timing):
    coords = torch.cartesian_prod(torch.arange(4), torch.arange(4), torch.arange(FRAMES)).T.flip(0).expand(2, -1, -1)
    with pytest.raises(InputError, match="events need num_frames"):
        denoise(add_event_branch(stock_model("ltx")), num_frames=None, video_coords=coords, **timing)
