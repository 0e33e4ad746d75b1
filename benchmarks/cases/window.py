"""Windowed self-attention, against FlexAttention on the same frames and against dense attention."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.contest import OURS, Contender, Contest, Job, tensor_job
from benchmarks.rig import Rig
from benchmarks.trial import Trial
from mev_kernels.window import MIN_WINDOW, dense_attention, plan_window, run_length, window_attention
from mev_wan.models.sampling import MAX_WINDOW


def contest(trial: Trial, rig: Rig) -> Contest:
    count, size = max(trial.latent_frames, MIN_WINDOW), trial.tokens_per_frame
    q, k, v, grad = (rig.randn(1, count * size, rig.widths.heads, rig.widths.head_dim) for _ in range(4))
    frames, window = torch.arange(count, device=rig.device), min(MAX_WINDOW, count)
    event_length = max(1, count // trial.events)
    plan = plan_window(frames[None] // event_length * event_length, window, torch.rand(rig.widths.head_dim // 6))
    job = partial(tensor_job, inputs=(q, k, v), grads=[grad] if trial.backward else None)

    def flex() -> Job:
        sees = torch.zeros(count, count, dtype=torch.bool, device=rig.device)
        sees.scatter_(1, plan.frames[0, frames // run_length(window)], True)
        mask = torch.compile(create_block_mask)(
            lambda b, h, i, j: sees[i // size, j // size], None, None, count * size, count * size, rig.device
        )
        compiled: Any = torch.compile(flex_attention)

        def attend(*tensors: Tensor) -> Tensor:
            return compiled(*(x.transpose(1, 2) for x in tensors), block_mask=mask).transpose(1, 2)

        return job(attend)

    contenders = [
        Contender(OURS, lambda: job(partial(window_attention, plan=plan))),
        Contender("FlexAttention", flex, compiles=True),
        Contender("dense", lambda: job(dense_attention)),
    ]
    return Contest(contenders, note="FlexAttention reads the same frames, but is spared moving the anchors' positions.")
