"""Windowed self-attention on the device at hand, against a float64 loop over frames."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from mev_kernels.backends import FUSED_DTYPES
from mev_kernels.check import BackendCheck, compare, verdict
from mev_kernels.window import WindowPlan, plan_window, run_length, window_attention

FRAMES, WINDOW = 15, 7  # runs of two frames, and a last run of one


def check_window(device: torch.device | str, dtypes: Sequence[torch.dtype] = FUSED_DTYPES) -> list[BackendCheck]:
    """Forwards and backwards at Wan's head size, on two videos whose events start at different frames."""
    frames = torch.arange(FRAMES, device=device)
    frequencies = 10000.0 ** -(torch.arange(22, dtype=torch.float64, device=device) / 22)
    plan = plan_window(torch.stack([frames // 6 * 6, (frames >= 2) * 2]), WINDOW, frequencies)
    size = 5 if torch.device(device).type == "cpu" else 100
    inputs = torch.randn(3, 2, FRAMES * size, 2, 128, generator=torch.Generator().manual_seed(0))
    functions = partial(window_attention, plan=plan), partial(_frame_by_frame, plan=plan, frequencies=frequencies)
    return [
        verdict("sdpa", dtype, partial(compare, *functions, **dict(zip("qkv", inputs.to(device, dtype), strict=True))))
        for dtype in dtypes
    ]


def _frame_by_frame(q: Tensor, k: Tensor, v: Tensor, plan: WindowPlan, frequencies: Tensor) -> Tensor:
    """Each frame attends to its clip, whose keys are turned to consecutive positions that end at its last frame."""
    q, k, v = (x.unflatten(1, (FRAMES, -1)) for x in (q, k, v))
    rates = torch.nn.functional.pad(frequencies, (0, q.shape[-1] // 2 - len(frequencies)))
    results = []
    for sample, clips in enumerate(plan.frames):
        for frame in range(FRAMES):
            clip = clips[frame // run_length(WINDOW)]
            moves = clip[-1] + torch.arange(1 - WINDOW, 1, device=clip.device) - clip
            turns = torch.exp(1j * moves[:, None] * rates)[:, None, None]
            keys = torch.view_as_real(torch.view_as_complex(k[sample, clip].unflatten(-1, (-1, 2))) * turns)
            scores = torch.einsum("phd,khd->hpk", q[sample, frame], keys.flatten(-2).flatten(0, 1))
            weights = (scores / q.shape[-1] ** 0.5).softmax(-1)
            results.append(torch.einsum("hpk,khd->phd", weights, v[sample, clip].flatten(0, 1)))
    return torch.cat(results).unflatten(0, (len(q), -1))
