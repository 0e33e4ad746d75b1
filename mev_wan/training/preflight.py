"""`doctor`'s quick check, before a run relies on the kernels: they may never have been tested on this GPU."""

import logging
import os
from typing import Any

import torch
from lightning import Callback, Trainer

from mev_kernels.block.check import check_fusions
from mev_kernels.check import check_backends, check_window, working_sdpa_backends
from mev_wan.errors import InputError

CHECKED_DEVICES = ("cuda",)  # ROCm too

logger = logging.getLogger(__name__)


class Preflight(Callback):
    def __init__(self, dtype: torch.dtype, windowed: bool) -> None:
        self.dtype, self.windowed = dtype, windowed

    def on_fit_start(self, trainer: Trainer, _: Any) -> None:
        if (device := trainer.strategy.root_device).type not in CHECKED_DEVICES:
            return
        portable = os.environ.get("MEV_KERNELS_BACKEND", "auto") not in ("", "auto", "triton")
        unused = {"xformers", "triton"} if portable else {"xformers"}
        advice = "See `mev-wan doctor`; MEV_KERNELS_BACKEND=sdpa trains without the Triton kernels"
        for check in (*check_backends(device, [self.dtype]), *check_fusions(device, [self.dtype])):
            if check.status == "wrong" and check.backend not in unused:
                raise InputError(f"{check.backend} is wrong on {device}: {check.reason} {advice}")
        if self.windowed and (check := check_window(device, [self.dtype])[0]).status == "wrong":
            raise InputError(f"windowed self-attention is wrong on {device}: {check.reason} See `mev-wan doctor`")
        if set(working_sdpa_backends(device, self.dtype)) <= {"math"}:
            logger.warning("torch has no fused attention on %s, and its math path takes 26 GB a layer at 480p", device)
