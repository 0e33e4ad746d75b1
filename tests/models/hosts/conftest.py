import pytest

from mev_wan import add_event_branch
from tests.fixtures import disturb_adapter, random_events
from tests.models.hosts.tiny import KINDS, stock_model


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def trained(kind):
    return disturb_adapter(add_event_branch(stock_model(kind), lora_rank=2, lora_alpha=6))


@pytest.fixture
def timing():
    events, frame_times = random_events()
    return {"events": events, "frame_times": frame_times}
