from mev_kernels import window
from mev_kernels.window_check import check_window


def test_the_window_passes_in_each_dtype_until_its_anchors_stay_unturned(monkeypatch):
    assert [check.status for check in check_window("cpu")] == ["ok"] * 3
    monkeypatch.setattr(window, "_move_anchors", lambda *_: None)
    assert [(check.status, check.error > 0.1) for check in check_window("cpu")] == [("wrong", True)] * 3
