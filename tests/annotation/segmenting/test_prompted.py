import pytest

from mev_wan import Event, InputError, Timeline
from mev_wan.annotation.marks import cut_take
from mev_wan.annotation.segmenting.prompted import segment_answer
from mev_wan.data import Take

TAKE = Take("a", Timeline("", [Event("wakes", 0, 1.5), Event("yawns", 1.5, 4), Event("sits", 4, 6)]))


def test_targets_of_a_stretch_count_from_its_start():
    assert segment_answer(TAKE, "status", 0, 6).model_dump() == {"status": "multiple"}
    assert segment_answer(TAKE, "timestamps", 1, 4).model_dump() == {
        "status": "multiple",
        "events": [{"start": 0, "end": 0.5}, {"start": 0.5, "end": 3}],
    }
    assert segment_answer(TAKE, "explanation", 4, 6).model_dump() == {
        "status": "single",
        "events": [{"start": 0, "end": 2, "explanation": "sits"}],
    }


def test_explanations_need_captions():
    with pytest.raises(InputError, match="no caption yet"):
        segment_answer(cut_take("a", [0, 1], "person", {}), "explanation", 0, 1)
