"""Each way of saving work gives the plain way's result, and does save the work."""

from collections import Counter
from itertools import pairwise

import pytest
import torch
from peft import LoraConfig
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

from mev_wan import Event, MEVWanPipeline, MEVWanTransformer3DModel, Timeline
from mev_wan.models.adapters.lora import LoraLinear, merged_linears
from mev_wan.models.adapters.settings import AdapterDesign
from mev_wan.models.adapters.weights import add_adapter
from mev_wan.models.wan.context import Prompt
from mev_wan.nn import EventCondition
from tests.fixtures import TEXT_DIM, disturb_adapter, random_events, relative_error, stock_transformer

TIMELINE = Timeline("a hill", [Event("it crawls out", 0, 0.3), Event("it stretches", 0.3, 0.8)])


class OpCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.counts[op.overloadpacket.__name__] += 1
        return op(*args, **kwargs or {})


def adapted(model):
    add_adapter(model, AdapterDesign(lora_rank=4, lora_alpha=6))
    return disturb_adapter(model)


def merged_pass(model, call, timing, device):
    linears = [merged_linears(block, device) for block in model.blocks]
    prompt = Prompt(call[2], timing["events"], timing["frame_times"], linears=linears)
    return model(*call[:2], prompt, attention_kwargs=timing.get("attention_kwargs")).sample


def inputs(prompt_length=9, events=3, caption_length=5):
    text = torch.randn(2, 64, TEXT_DIM)
    text[:, prompt_length:] = 0
    edges = torch.linspace(0, 1.3, events + 1).tolist()
    condition = EventCondition.from_captions(
        [list(torch.randn(events, caption_length, TEXT_DIM))] * 2, [list(pairwise(edges))] * 2
    )
    return (torch.randn(2, 16, 6, 4, 4), 1000 * torch.rand(2), text), {
        "events": condition,
        "frame_times": random_events()[1].contiguous(),
    }


def gradients(model, call, timing):
    loss = model(*call, **timing).sample.square().sum()
    return torch.autograd.grad(loss, [weight for weight in model.parameters() if weight.requires_grad])


def assert_all_close(actual, expected, tolerance=1e-4):
    assert relative_error(*(torch.cat([x.flatten() for x in side]) for side in (actual, expected))) < tolerance


def sample(pipe, **options):
    generator = torch.Generator().manual_seed(1)
    return pipe(TIMELINE, None, 16, 16, None, 3, generator=generator, output_type="latent", **options).frames


def plain_lora(layer, x):
    return x @ layer.weight.T + layer.bias + 6 / 4 * (x @ layer.event_down.T @ layer.event_up.T)


def count_calls(module):
    calls = []
    module.register_forward_hook(lambda *_: calls.append(1))
    return calls


@pytest.fixture
def model():
    return adapted(MEVWanTransformer3DModel.from_wan(stock_transformer()))


@pytest.fixture
def pipe(stock_folder):
    pipe = MEVWanPipeline.from_pretrained(stock_folder)
    adapted(pipe.transformer)
    return pipe


def test_a_generation_projects_its_keys_once_and_runs_no_lora(pipe):
    block = pipe.transformer.blocks[1]
    watched = block.attn2.to_k, block.event_attn.key, block.event_attn.query
    merged = []
    block.register_forward_pre_hook(lambda _, given: merged.append("attn1.to_q" in given[1].linears))
    calls = [count_calls(module) for module in watched]
    fast = sample(pipe)
    assert [len(each) for each in calls] == [2, 1, 3]
    plain = sample(pipe, callback_on_step_end=lambda *arguments: arguments[-1])
    assert [len(each) for each in calls] == [2 + 6, 1 + 3, 3 + 3]
    assert merged == [True] * 6 + [False] * 6
    assert relative_error(fast, plain) < 1e-5


def test_a_lora_scale_for_one_call_is_honoured(pipe):
    pipe.transformer.add_adapter(LoraConfig(r=2, target_modules=["to_v"], init_lora_weights=False), "style")
    scaled, whole = sample(pipe, attention_kwargs={"scale": 0.25}), sample(pipe)
    pipe.set_adapters("style", 0.25)
    assert relative_error(scaled, sample(pipe)) < 1e-5 < relative_error(scaled, whole)


def test_sequential_offload_gives_the_same_video(pipe):
    from accelerate import cpu_offload

    expected = sample(pipe)
    cpu_offload(pipe.transformer, torch.device("cpu"), offload_buffers=True)
    assert pipe.transformer.blocks[0].attn1.norm_q.weight.is_meta
    assert relative_error(sample(pipe), expected) < 1e-5


def test_a_prepared_prompt_keeps_nothing_while_training(model):
    call, timing = inputs()
    prompt = model.prepare(call[2], **timing)
    with torch.no_grad():
        model(*call[:2], prompt)
    assert_all_close(gradients(model, (*call[:2], prompt), {}), gradients(model, call, timing))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("device", ["cpu", "cuda"])  # a GPU merges at each pass
def test_merging_leaves_the_weights_as_they_were_even_after_an_error(model, dtype, device):
    model.add_adapter(LoraConfig(r=2, target_modules=["to_v"], init_lora_weights=False), "style")
    layer, x = model.to(dtype).blocks[0].attn1.to_v, torch.randn(5, 32, dtype=dtype)
    before, expected = {name: weight.clone() for name, weight in model.state_dict().items()}, layer(x)
    merged = merged_linears(model.blocks[0], torch.device(device))["attn1.to_v"]
    assert relative_error(merged(x), expected) < (1e-6 if dtype == torch.float32 else 1e-2)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(layer(x), expected)


def test_an_update_that_bfloat16_would_round_away_is_not_merged(model):
    attn = model.bfloat16().blocks[0].attn1
    attn.to_v.event_up.data *= 0.02
    assert merged_linears(model.blocks[0], torch.device("cpu")).keys() & {"attn1.to_q", "attn1.to_v"} == {"attn1.to_q"}


@pytest.mark.parametrize(("autocast", "tolerance"), [(False, 1e-5), (True, 2e-2)])
def test_the_lora_layer_has_the_plain_formulas_gradients(model, autocast, tolerance, monkeypatch):
    call, timing = inputs()
    with torch.autocast("cpu", enabled=autocast):
        ours = gradients(model, call, timing)
        monkeypatch.setattr(LoraLinear, "forward", plain_lora)
        assert_all_close(ours, gradients(model, call, timing), tolerance)


def test_checkpointing_recomputes_the_block_but_not_its_self_attention(model):
    model.enable_gradient_checkpointing()
    call, timing = inputs()
    loss = model(*call, **timing).sample.sum()
    with OpCounter() as ops:
        loss.backward()
    assert ops.counts["gelu"] == 2
    assert ops.counts["_scaled_dot_product_flash_attention_for_cpu_backward"] == 2 * 3  # self, text and events
    assert ops.counts["_scaled_dot_product_flash_attention_for_cpu"] == 0


@pytest.mark.parametrize("lora", [False, True])
def test_fused_projections_give_the_same_result_and_never_hide_a_lora(lora):
    model = MEVWanTransformer3DModel.from_wan(stock_transformer())
    model.fuse_qkv_projections()
    calls = count_calls(model.blocks[0].attn1.to_qkv)
    if lora:
        model.add_adapter(LoraConfig(r=2, target_modules=["to_v"], init_lora_weights=False))
    call, timing = inputs()
    fused = model(*call, **timing).sample
    model.unfuse_qkv_projections()
    assert relative_error(fused, model(*call, **timing).sample) < 1e-5
    assert len(calls) == (not lora)


def test_the_whole_model_on_triton_has_the_portable_paths_gradients(monkeypatch):
    pytest.importorskip("triton")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = adapted(MEVWanTransformer3DModel.from_wan(stock_transformer(num_layers=1))).to(device)
    model.enable_gradient_checkpointing()
    (video, time, text), timing = inputs(events=2)  # Triton's interpreter is slow, so one video of two frames
    call, results = [x[:1].to(device) for x in (video[:, :, :2], time, text)], []
    timing = {"events": EventCondition(*(x[:1] for x in timing["events"])), "frame_times": torch.tensor([[0.3, 0.7]])}
    for backend in ("sdpa", "triton"):
        monkeypatch.setenv("MEV_KERNELS_BACKEND", backend)
        results.append(gradients(model, call, timing))
    assert_all_close(*results)
    assert not torch.equal(results[0][0], results[1][0])


@pytest.mark.parametrize("mode", ["sampling", "sampling with no branch", "training"])
def test_one_graph_serves_every_block_and_every_timeline(mode):
    def build():
        model = MEVWanTransformer3DModel.from_wan(stock_transformer(), None)
        if mode != "sampling with no branch":
            adapted(model).enable_gradient_checkpointing()
        return model

    def run(model, call, timing):
        if mode == "training":
            return gradients(model, call, timing)
        with torch.no_grad():
            return model(*call[:2], model.prepare(call[2], **timing), return_dict=False)

    torch._dynamo.reset()
    counter, eager, compiled = CompileCounterWithBackend("aot_eager"), build(), build()
    compiled.compile_repeated_blocks(fullgraph=True, backend=counter)
    for sizes in [(4, 4, 4), (9, 3, 5), (1, 1, 1), (64, 21, 40), (0, 2, 7)]:
        call, timing = inputs(*sizes)
        assert_all_close(run(compiled, call, timing), run(eager, call, timing))
    assert counter.frame_count == (2 if mode == "training" else 1)  # the first block's input needs no gradient


def test_a_checkpoint_does_not_recompute_a_block_s_last_product():
    model = adapted(MEVWanTransformer3DModel.from_wan(stock_transformer(num_layers=1)))
    call, timing = inputs()
    expected = gradients(model, call, timing)
    model.enable_gradient_checkpointing()
    products = Counter()

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten.addmm_.default and not args[2].is_contiguous():  # a transposed weight: forwards
                products[args[2].data_ptr()] += 1
            return op(*args, **kwargs or {})

    with Watcher():
        assert_all_close(gradients(model, call, timing), expected)
    first, last = model.blocks[0].ffn.net[0].proj, model.blocks[0].ffn.net[2]
    assert [products[layer.weight.data_ptr()] for layer in (first, last)] == [2, 1]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-3), (torch.bfloat16, 3e-2)], ids=str)
def test_a_gpu_gives_the_cpu_s_samples_and_gradients(dtype, tolerance):
    from mev_wan.models.window import TimeWindow

    def results(device, dtype):
        model = adapted(MEVWanTransformer3DModel.from_wan(stock_transformer())).to(device, dtype)
        model.enable_gradient_checkpointing()
        (video, time, text), timing = inputs()
        call = video.to(device, dtype), time.to(device), text.to(device, dtype)
        timing["attention_kwargs"] = {"window": TimeWindow(5)}
        grads = torch.cat([grad.flatten() for grad in gradients(model, call, timing)])
        with torch.no_grad():
            return merged_pass(model, call, timing, call[0].device).float().cpu(), grads.float().cpu()

    for found, expected in zip(results("cuda", dtype), results("cpu", torch.float32), strict=True):
        assert relative_error(found, expected) < tolerance


def test_a_lora_layer_has_second_derivatives(model):
    layer = model.blocks[0].attn1.to_q
    x = torch.randn(5, layer.in_features, requires_grad=True)
    factors = [weight for weight in layer.parameters() if weight.requires_grad]

    def penalty_gradients(forward):
        (slope,) = torch.autograd.grad(forward(layer, x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), factors)

    assert_all_close(penalty_gradients(type(layer).forward), penalty_gradients(plain_lora))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_merged_loras_compile_once_for_all_calls(model, device):
    model.add_adapter(LoraConfig(r=2, target_modules=["to_v"], init_lora_weights=False), "style")
    call, timing = inputs()
    torch._dynamo.reset()
    with torch.no_grad():
        expected = model(*call, **timing).sample
        model.compile_repeated_blocks(fullgraph=True, backend=(counter := CompileCounterWithBackend("eager")))
        for _ in range(2):
            assert relative_error(merged_pass(model, call, timing, torch.device(device)), expected) < 1e-5
    assert counter.frame_count == 1
