import pytest

from mev_wan.data import EventRecord, Subset, Take
from mev_wan.errors import InputError
from mev_wan.timeline import Event, Timeline, event_groups

RECORDS = (
    EventRecord(fields={"has_animal": True, "camera_motion_label": "Pan Left", "vbench_scores": {"flicker": 0.9}}),
    EventRecord(fields={"has_animal": "False", "vbench_flicker": "0.5"}, metadata={"has_animal": True}),
    EventRecord(fields={"vbench_scores": {"flicker": 0.7}}, metadata={"is_cooking": True}),
    EventRecord(fields={"camera_motion_label": "static", "vbench_scores": {"flicker": None}}),
)
TAKE = Take("v", Timeline("", [Event("e", n, n + 1) for n in range(4)]), RECORDS)


@pytest.mark.parametrize(
    ("subset", "inside"),
    [
        (Subset(), [0, 1, 2]),
        (Subset(attributes=["has_animal"]), [0]),
        (Subset(attributes="cooking"), [1, 2]),
        (Subset(attributes=["animal", "cooking"]), []),
        (Subset(without_attributes=["animal"]), [1, 2]),
        (Subset(camera=["pan-left", "STATIC"]), [0, 2]),
        (Subset(min_scores={"vbench_flicker": 0.5}), [0, 1]),
        (Subset(min_scores={"flicker": 0.6}), []),
    ],
)
def test_which_pairs_are_inside(subset, inside):
    subset.check([TAKE])
    assert [g.first for g in event_groups(TAKE.timeline, 2, 2) if subset.rejects(TAKE, g) is None] == inside


@pytest.mark.parametrize(
    ("subset", "known"),
    [
        (Subset(without_attributes=["animals"]), "has_animal, is_cooking"),
        (Subset(camera=["pan"]), "pan-left, static"),
        (Subset(min_scores={"beauty": 1}), "flicker"),
    ],
)
def test_an_unknown_name_lists_the_known(subset, known):
    with pytest.raises(InputError, match=f"the known ones are {known}$"):
        subset.check([TAKE])


def test_prompts_hold_only_the_captions_given():
    fields = {"global_prompt": {"Long_Caption": " L ", "middle_caption": "M", "short_caption": ""}}
    assert Take("v", TAKE.timeline, fields=fields).prompts == {"middle": "M", "long": "L"}
