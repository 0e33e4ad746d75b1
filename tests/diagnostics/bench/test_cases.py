import re
from functools import partial

import pytest
import torch

from benchmarks.cases import CASES
from mev_kernels import event_attention
from mev_kernels.check import worst_error
from mev_wan.diagnostics.bench import inputs, op
from mev_wan.diagnostics.bench.contest import tensor_workload
from mev_wan.diagnostics.bench.op import KeyTable
from mev_wan.diagnostics.bench.results import OURS, STOCK, Trial
from mev_wan.diagnostics.bench.rig import Rig
from mev_wan.diagnostics.bench.timing import measure
from mev_wan.diagnostics.bench.video import word_tokenizer
from mev_wan.nn import ReRoPE

SMALL = Trial(case="op", frames=17, height=32, width=48, layers=1, warmups=1, repeats=1)


def build(case, rig):
    return {each.name: each.build() for each in CASES[case].contest(SMALL, rig).contenders if not each.compiles}


def plain_xformers(q, k, v, attn_bias):
    """The documented layout of `memory_efficient_attention`, whose bias may not broadcast."""
    assert attn_bias.shape == (len(q), q.shape[2], q.shape[1], k.shape[1]) and attn_bias.stride(0) % 8 == 0
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5 + attn_bias
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(("frames", "events"), [(81, 5), (17, 21)])
@pytest.mark.parametrize(
    ("name", "skip"),
    [("dense_mask", False), ("folded_sdpa", False), ("folded_sdpa", True), ("xformers", True), ("flex", True)],
)
def test_each_baseline_computes_the_op(name, skip, frames, events, rig, monkeypatch):
    monkeypatch.setattr(op, "xformers_attention", lambda q: plain_xformers)
    trial = SMALL.but(frames=frames, events=events)
    bound = ReRoPE().bind(inputs.event_condition(trial, rig, 32), inputs.frame_times(trial, rig))
    timing = bound.lengths, bound.offset, bound.bias
    q, (k, v) = torch.randn(1, trial.tokens, 2, 16), torch.randn(2, *bound.tokens.shape[:3], 2, 16)
    grads = None if name == "flex" else [torch.randn_like(q)]  # it has no backward pass on the CPU

    table = KeyTable.build(k, *timing, skip)
    actual = tensor_workload(partial(table.attend, getattr(op, name)(table, q)), (q, k, v), grads).run()
    expected = tensor_workload(lambda *qkv: event_attention(*qkv, *timing, "reference"), (q, k, v), grads).run()
    assert len(actual) == (4 if grads else 1) and worst_error(actual, expected) < 1e-5
    assert (table.token.shape[1] < bound.lengths.sum()) == skip


def test_texts_have_real_lengths(rig):
    trial = SMALL.but(events=21)
    timeline, tokenizer = inputs.timeline(trial), word_tokenizer()
    captions = [event.caption for event in timeline.events]
    lengths = [len(ids) for ids in tokenizer(captions).input_ids]
    assert (min(lengths), max(lengths), len(set(captions))) == (25, 60, 21)
    assert inputs.event_condition(trial, rig, 8).token_mask.sum(-1).tolist() == [lengths]
    assert len(tokenizer(timeline.prompt).input_ids) == inputs.padded_text(rig).any(-1).sum() == 30


def test_only_our_guided_step_runs_the_event_branch_and_only_once(rig):
    workloads, calls = build("guided_step", rig), []
    ours, stock = workloads[OURS].holds[0], workloads[STOCK].holds[0]
    ours.blocks[0].event_attn.register_forward_hook(lambda *_: calls.append("events"))
    ours.register_forward_hook(lambda *_: calls.append(OURS))
    stock.register_forward_hook(lambda *_: calls.append(STOCK))
    workloads[OURS].run(), workloads[STOCK].run()
    assert calls == ["events", OURS, OURS, STOCK, STOCK]
    assert all(type(module).__module__.startswith(("torch.", "diffusers.")) for module in stock.modules())


def test_lora_steps_train_like_adapters_and_disturb_no_other_contender(rig):
    forward = build("forward", rig)[STOCK]
    before, trained = forward.run()[0], {}
    for name, workload in build("lora_step", rig).items():
        model = workload.holds[0]
        start = {key: weight.detach().clone() for key, weight in model.named_parameters()}
        workload.run()
        trained[name] = {key: w.shape for key, w in model.named_parameters() if not torch.equal(w, start[key])}
        assert model.is_gradient_checkpointing

    def lora(name):
        return {
            re.split(".lora_B|.event_up", key)[0]: shape
            for key, shape in trained[name].items()
            if re.search("lora_B|event_up", key)
        }

    assert lora(OURS) == lora(STOCK) and len(lora(OURS)) == 10
    assert all(".lora_" in key for key in trained[STOCK])
    assert {"event_attn" in key for key in trained[OURS] if not key.endswith(("event_up", "event_down"))} == {True}
    assert torch.equal(forward.run()[0], before)


@pytest.mark.parametrize("case", [name for name in CASES if name != "startup"])
def test_cases_run_in_a_gpus_precision(case, rig):
    half, trial = Rig(rig.device, rig.widths, torch.bfloat16), SMALL.but(frames=5, backward=True, repeats=0)
    timings = measure(CASES[case].contest(trial, half), trial, half).timings
    assert sum(not timing.reason for timing in timings) >= 2, timings
    assert all(timing.error < 0.03 for timing in timings if timing.error is not None), timings
