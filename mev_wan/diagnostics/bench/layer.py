"""`TemporalCrossAttention`, as its timeline gains events."""

from functools import partial

import torch

from mev_wan.diagnostics.bench import inputs
from mev_wan.diagnostics.bench.contest import Contender, Contest, Outputs, Workload
from mev_wan.diagnostics.bench.results import Trial
from mev_wan.diagnostics.bench.rig import Rig
from mev_wan.nn import TemporalCrossAttention

EVENT_COUNTS = (2, 5, 21)


def contest(trial: Trial, rig: Rig) -> Contest:
    """The counts compete in one contest, so that their ratio comes from interleaved rounds."""
    dim = rig.widths.dim
    layer = TemporalCrossAttention(dim, rig.widths.heads, dim).to(rig.device, rig.dtype)
    x, times = rig.randn(1, trial.tokens, dim).requires_grad_(), inputs.frame_times(trial, rig)
    grad = torch.randn_like(x) if trial.backward else None

    def build(count: int) -> Workload:
        events = inputs.event_condition(trial.but(events=count), rig, dim)

        @torch.set_grad_enabled(trial.backward)
        def run() -> Outputs:
            out = layer(x, events, times)
            return torch.autograd.grad(out, [x, *layer.parameters()], grad) if trial.backward else [out]

        return Workload(run, (layer, x, events, grad))

    contenders = [Contender(f"{count} events", partial(build, count)) for count in EVENT_COUNTS]
    return Contest(contenders, note="The whole call: ReRoPE, the four projections, the op and the gate.")
