import json
import math

import pytest

from mev_wan.data import read_annotations
from mev_wan.errors import InputError
from mev_wan.timeline import Event, Timeline


def event(start=0, **fields):
    return {"start_time": start, "end_time": start + 1, "caption": f"at {start}"} | fields


def video(uuid="a", **fields):
    return {"uuid": uuid, "events": [event()]} | fields


@pytest.fixture
def write(tmp_path):
    def write_videos(*videos):
        (tmp_path / "mev.json").write_text(json.dumps({"videos": videos}))
        return tmp_path / "mev.json"

    return write_videos


def test_records_follow_their_events_into_order(write):
    late, early = event(5, event_id=7, filename="late.mp4", vbench_scores={"Flicker": 0.5}), event(0, event_id="8")
    (take,) = read_annotations(write(video(events=[late, early], total_events=2)))
    assert take.timeline == Timeline("", [Event("at 0", 0, 1), Event("at 5", 5, 6)])
    assert [(r.event_id, r.filename, r.fields) for r in take.records] == [("8", None, early), ("7", "late.mp4", late)]
    assert take.fields == {"uuid": "a", "total_events": 2}


@pytest.mark.parametrize(
    ("global_prompt", "prompt"),
    [
        ({"long_caption": "L", "middle_caption": "M", "short_caption": "S"}, "S"),
        ({"long_caption": "L", "middle_caption": "M", "short_caption": " "}, "M"),
        ({"long_caption": "L", "middle_caption": None}, "L"),
        ({"theme": "T"}, ""),
        ("plain", "plain"),
        (None, ""),
    ],
)
def test_the_prompt_is_the_shortest_caption(write, global_prompt, prompt):
    assert read_annotations(write(video(global_prompt=global_prompt)))[0].timeline.prompt == prompt


def test_a_file_saved_on_windows_with_other_spellings(tmp_path):
    text = '{"Videos": [{"UUID": 12,\r\n"Events": [{"Start_Time": "1.5", "Duration": "2", "Caption": " café "}]}]}'
    (tmp_path / "a.json").write_text(text, encoding="utf-8-sig")
    (take,) = read_annotations(tmp_path / "a.json")
    assert (take.id, take.timeline.events) == ("12", (Event("café", 1.5, 3.5),))


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        (event(3, end_time=2), "must come after"),
        (event(end_time=math.nan), "end must be between"),
        (event(start_time=None), "no start_time"),
        (event(duration=4), "disagrees"),
        (event(caption=""), "caption is empty"),
        (event(filename=["a"]), "filename must be text"),
        (event(Caption="again"), "given twice"),
        (None, "expected a mapping"),
    ],
)
def test_a_broken_event_costs_only_itself(write, broken, cause):
    skipped, path = [], write(video(events=[event(0), broken, event(9)]))
    (take,) = read_annotations(path, skipped.append)
    assert [e.start for e in take.timeline.events] == [0, 9]
    assert [(skip.place, cause in skip.reason) for skip in skipped] == [(f"{path}: video 1 (a), event 2", True)]


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        (video(None), "no uuid"),
        (video("a"), "same uuid as video 1"),
        (video("b", events=[]), "no usable event"),
        (video("b", events="none"), "must be a list"),
        (video("b", global_prompt=[1]), "global_prompt"),
        (video("b", events=[event()] * 1001), "at most 1,000"),
        (7, "expected a mapping"),
    ],
)
def test_a_broken_take_costs_only_itself_and_is_logged(write, caplog, broken, cause):
    assert [take.id for take in read_annotations(write(video("a"), broken, video("c")))] == ["a", "c"]
    (message,) = caplog.messages
    assert "mev.json: video 2" in message
    assert cause in message


@pytest.mark.parametrize("text", ["[]", "{}", '{"videos": 3}', '{"videos": []}', '{"videos": [{"url": 1}]}', "a,b"])
def test_another_kind_of_file_is_an_error(tmp_path, text):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(InputError, match=r"a\.json: .*(not annotations in a known format|not valid JSON|no events)"):
        read_annotations(tmp_path / "a.json")


@pytest.mark.parametrize(
    ("name", "sizes"), [("mev/annotations.json", [5, 5]), ("mini_release/annotations/mev.json", [3, 5])]
)
def test_real_annotations(shared_data, name, sizes):
    takes = read_annotations(shared_data / name, lambda skip: pytest.fail(str(skip)))
    assert [len(take.timeline.events) for take in takes] == sizes


def test_a_csv_beside_projects_is_listed(tmp_path):
    (tmp_path / "a-proj.llc").write_text("{mediaFileName: 'a.mp4', cutSegments: [{start: 0, end: 1, name: 'hop'}]}")
    (tmp_path / "b.csv").write_text("0,1,skip\n")
    skipped = []
    assert [take.id for take in read_annotations(tmp_path, skipped.append)] == ["a.mp4"]
    assert "b.csv" in str(*skipped)


@pytest.mark.parametrize("nameless", [{}, {"uuid": None}, {"uuid": ""}])
def test_entries_with_no_id_in_a_folder_are_listed(tmp_path, nameless):
    entry, skipped = {"events": [event()]} | nameless, []
    (tmp_path / "metadata.json").write_text(json.dumps([entry, video(), entry]))
    assert [take.id for take in read_annotations(tmp_path, skipped.append)] == ["a"]
    assert [skip.reason for skip in skipped] == ["has no uuid"] * 2


@pytest.mark.parametrize("fields", [{}, {"uuid": "b", "source_video": ["b.mp4"]}])
def test_a_malformed_record_with_no_times_is_listed(write, fields):
    record, skipped = {"event_ids": [1], "events": [{"caption": "x"}]} | fields, []
    assert [take.id for take in read_annotations(write(record, video()), skipped.append)] == ["a"]
    assert ["holds no times" in skip.reason for skip in skipped] == [True]
