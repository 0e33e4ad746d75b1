"""`TemporalCrossAttention`, in each way that it can be called, against the same layer in plain torch."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, rms_norm

from mev_wan.diagnostics.bench import inputs, op
from mev_wan.diagnostics.bench.contest import Contender, Contest, Workload, tensor_workload
from mev_wan.diagnostics.bench.results import OURS, Trial
from mev_wan.diagnostics.bench.rig import Rig
from mev_wan.nn import TemporalCrossAttention

PLAIN, BOUND, NEW_TIMELINE = "plain torch", f"{OURS}, bound beforehand", f"{OURS}, a new timeline"


def contest(trial: Trial, rig: Rig) -> Contest:
    dim, heads = rig.widths.dim, (rig.widths.heads, rig.widths.head_dim)
    layer = TemporalCrossAttention(dim, rig.widths.heads, gate_init=0.5).to(rig.device, rig.dtype)
    events, times = inputs.event_condition(trial, rig, dim), inputs.frame_times(trial, rig)
    bound, x = layer.rerope.bind(events, times), rig.randn(1, trial.tokens, dim)
    grads = [torch.randn_like(x)] if trial.backward else None
    workload = partial(tensor_workload, inputs=[x], grads=grads, weights=list(layer.parameters()))

    def plain(compiled: bool) -> Workload:
        table = op.KeyTable.build(bound.tokens.unflatten(-1, heads), *bound[1:4], skip=True)
        attend = partial(table.attend, op.folded_sdpa(table, x))
        presence = bound.presence.repeat_interleave(trial.tokens_per_frame, 1)[..., None].to(x.dtype)

        def call(x: Tensor) -> Tensor:
            x = layer_norm(x, [dim], layer.norm.weight, layer.norm.bias, layer.norm.eps)
            q = rms_norm(layer.query(x), [dim], layer.query_norm.weight, layer.query_norm.eps)
            k = rms_norm(layer.key(bound.tokens), [dim], layer.key_norm.weight, layer.key_norm.eps)
            attended = attend(*(y.unflatten(-1, heads) for y in (q, k, layer.value(bound.tokens))))
            return layer.out(attended.flatten(2)) * (layer.gate.tanh() * presence)

        return workload(torch.compile(call, fullgraph=True) if compiled else call)

    def with_new_timeline(x: Tensor) -> Tensor:
        return layer(x, events._replace(spans=events.spans.clone()), times)

    contenders = [
        Contender(PLAIN, partial(plain, False)),
        Contender(f"{PLAIN} compiled", partial(plain, True), compiles=True),
        Contender(OURS, lambda: workload(lambda x: layer(x, events, times))),
        Contender(BOUND, lambda: workload(lambda x: layer(x, bound))),
        Contender(NEW_TIMELINE, lambda: workload(with_new_timeline)),
    ]
    note = (
        "The whole call: the four projections, the op and the gate. Ours is layer(x, events, frame_times), as each "
        "layer of a model calls it; with a new timeline it is the first of those layers. Plain torch has the same "
        "weights, and folded SDPA with its tables made beforehand. Errors are against plain torch."
    )
    return Contest(contenders, PLAIN, note)
