import pytest

from tests.vlm.clips import ramp


@pytest.fixture(scope="session")
def video(tmp_path_factory):
    return ramp(tmp_path_factory.mktemp("ramp") / "ramp.mp4")


@pytest.fixture(autouse=True)
def _no_keys_and_short_waits(monkeypatch):
    for name in ("OPENAI_API_KEY", "GEMINI_API_KEY", "GOOGLE_API_KEY", "MEV_WAN_SERVER_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("mev_wan.vlm.runner.FIRST_BACKOFF", 0.001)
    monkeypatch.setattr("mev_wan.vlm.services.gemini.POLL_SECONDS", 0.001)
