import os

import pytest
import torch

from mev_kernels.check import BackendCheck
from mev_wan.diagnostics import kernels


def test_doctor_checks_the_fused_kernels_with_no_set_up_and_leaves_the_environment_alone(cli, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr(kernels.check_kernels, "__defaults__", ([torch.bfloat16],))  # the kernels' tests take the rest
    status, printed = cli("doctor")
    triton = [line for line in printed.out.splitlines() if "triton" in line]
    assert status == 0 and len(triton) == 4
    assert all(" ok " in line for line in triton)
    assert "flash" in printed.out
    assert "TRITON_INTERPRET" not in os.environ


def test_doctor_fails_when_a_back_end_is_wrong(cli, monkeypatch):
    wrong = BackendCheck("triton", torch.bfloat16, "wrong", 0.5, "dq is off")
    monkeypatch.setattr(kernels, "check_backends", lambda *_: [wrong])
    for name in ("check_fusions", "check_sparse", "check_vae"):
        monkeypatch.setattr(kernels, name, lambda *_: [])
    status, printed = cli("doctor")
    assert status == 1
    assert "wrong" in printed.out and "triton: dq is off" in printed.out
