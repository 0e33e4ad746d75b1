import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mev_wan.data import read_annotations
from mev_wan.data.names import name_keys
from mev_wan.errors import InputError
from mev_wan.evaluation import draw_records, match_videos, place_events, read_records
from mev_wan.evaluation.protocol.prompts import read_durations
from mev_wan.evaluation.protocol.records import Identity, Record, record_of
from tests.evaluation.protocol_files import CAPTIONS, annotated, record, video_name, write_json
from tests.fixtures import SHARED


def records_of(tmp_path, *records):
    return read_records(write_json(tmp_path / "records.json", records))


def takes_of(tmp_path, *videos):
    return read_annotations(write_json(tmp_path / "mev.json", {"videos": videos}))


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the shared data")
def test_the_official_records_get_the_official_boundaries_and_can_be_rebuilt():
    records, takes = read_records(SHARED / "mev/records.json"), read_durations(SHARED / "mev/annotations.json")[0]
    assert [round(target.end, 4) for target in place_events(records, takes)[1].targets] == [0.1238, 0.3226, 0.7845, 1]

    official = json.loads((SHARED / "mev/records.json").read_text())[1]
    takes[1].fields["global_prompt"] = {"short_caption": "unused", "middle_caption": official["global_caption"]}
    assert record_of(takes[1], 0, 4).model_dump(exclude={"format_version", "seeds", "source_hashes"}) == official


@pytest.mark.parametrize(("first_id", "ids"), [(1, [2, 3]), (7, [8, 9]), (7, [2, 3]), (2, [3, 4]), (2, [2, 3])])
def test_event_ids_may_be_ids_or_places(tmp_path, first_id, ids):
    records = records_of(tmp_path, record("a", CAPTIONS[1:], event_ids=ids))
    (prompt,) = place_events(records, takes_of(tmp_path, annotated("a", first_id)))
    assert [(target.start, target.end) for target in prompt.targets] == [(0, 0.6), (0.6, 1)]


def ends(prompt):
    return [round(target.end, 4) for target in prompt.targets]


def test_events_that_are_not_annotated_get_equal_shares_unless_none_is(tmp_path, caplog):
    takes = takes_of(tmp_path, annotated("a"))
    records = records_of(tmp_path, record("a"), record("b"), record("a", event_range="e2-e4"))
    assert list(map(ends, place_events(records, takes))) == [[0.1667, 0.6667, 1], *[[0.3333, 0.6667, 1]] * 2]
    assert "b_e1-e3_v5, a_e2-e4_v5" in caplog.text
    with pytest.raises(InputError, match="events of no record"):
        place_events(records[1:], takes)


def test_an_unreadable_event_lends_its_place_to_no_other(tmp_path):
    video = annotated("a")
    video["events"][1]["end_time"] = "soon"
    with pytest.raises(InputError, match="events of no record"):
        place_events(records_of(tmp_path, record("a", CAPTIONS[:2])), takes_of(tmp_path, video))


@pytest.mark.parametrize("more", [{}, {"start_time": 0, "end_time": 9, "caption": "x"}])
def test_annotations_need_only_ids_and_durations_in_any_order(tmp_path, more):
    events = [{"event_id": n, "duration": seconds} | more for n, seconds in [(3, 1), (1, 5), (10, "3"), (2, 0)]]
    takes, skipped = read_durations(write_json(tmp_path / "mev.json", [{"uuid": "a", "duration": 6, "events": events}]))
    (prompt,) = place_events(records_of(tmp_path, record("a", event_ids=[2, 3, 4])), takes)
    assert (ends(prompt), skipped) == ([0, 0.25, 1], [])


def test_a_record_may_be_repeated_and_hold_nulls(tmp_path):
    bare = record("a", event_range=None, event_ids=None, prompt_variant_name=None, seeds=[1, 0])
    (only,) = records_of(tmp_path, record("a", seeds=[0]), bare)
    assert (only.id, only.seeds) == ("a_e1-e3_v5", [0, 1])


def test_a_damaged_sidecar_leaves_the_name_to_decide(tmp_path, caplog):
    for name in (video_name("a"), "other.mp4"):
        (tmp_path / name).touch()
        (tmp_path / name).with_suffix(".json").write_text('{"uuid": ')
    matches, unmatched = match_videos(tmp_path, records_of(tmp_path, record("a")))
    assert [match.video.name for match in matches] == [video_name("a")] and "name is used" in caplog.text
    assert "other.json: line 1" in unmatched.videos_with_no_record[0]


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (record("a", CAPTIONS[::-1]), "record 2: is a_e1-e3_v5 again"),
        (record("b" * 250), "record 2: .* file name"),
        (record("b", event_count=4), "record 2: has event_count 4"),
        (record("b", event_range="1-3"), "record 2: event_range must be"),
        (record("b", ["fine", " "]), r"record 2: event_captions\.1"),
        (record("b", ["half \ud83d"]), r"record 2: event_captions\.0"),
        (record("b", ["x"] * 101), "at most 100"),
        ("text", "record 2: expected a mapping"),
    ],
)
def test_a_bad_record_is_named(tmp_path, second, cause):
    with pytest.raises(InputError, match=cause):
        records_of(tmp_path, record("a"), second)


def test_draws_are_seeded_full_and_blind_to_the_order_of_takes(tmp_path):
    takes = takes_of(tmp_path, *(annotated(f"v{index}", 4) for index in range(30)))
    records = draw_records(takes, [3, 4], count=20)
    draws = [{r.uuid for r in records if seed in r.seeds} for seed in (3, 4)]
    assert [len(draw) for draw in draws] == [20, 20] and draws[0] != draws[1]
    assert sum(len(r.seeds) for r in records) == 40 > len(records) == len({r.id for r in records})
    assert {(r.event_range, *r.event_captions) for r in records} == {
        ("e4-e5", *CAPTIONS[:2]),
        ("e5-e6", *CAPTIONS[1:]),
        ("e4-e6", *CAPTIONS),
    }
    assert draw_records(reversed(takes), [3, 4], count=20) == records
    with pytest.raises(InputError, match="a draw of 128 needs"):
        draw_records(takes)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.text("./\\% é_-a", min_size=1), st.text("./_a"), st.integers(0, 2**64 - 1))
def test_a_name_is_one_visible_file_and_reads_back(uuid, variant_name, seed):
    identity = Identity(uuid, "e2-e4", 5, variant_name, seed)
    assert not {"/", "\\"} & set(identity.stem) and identity.stem[0] != "."
    assert Identity.from_stem(identity.stem) == identity


def test_a_sidecar_wins_over_the_name_unless_it_is_another_tools(tmp_path):
    videos = tmp_path / "videos"
    sidecars = {
        video_name("a"): {"uuid": "b", "event_range": "e1-e3", "prompt_variant_id": "5", "seed": 7},
        f"deep/{video_name('a', 1)}": {"fps": 16},
        video_name("a", 2): {"uuid": "c"},
        video_name("a", 4): {"uuid": "a", "seed": 5},
        "a_e2-e3_v05_plain_seed0000.mp4": {},
        f".partial-x/{video_name('c')}": {},
    }
    for name, content in sidecars.items():
        write_json((videos / name).with_suffix(".json"), content)
        (videos / name).touch()
    records = records_of(tmp_path, record("a", seeds=[1, 3]), record("b"), record("c"))
    matches, unmatched = match_videos(videos, records)
    assert [(match.record.uuid, match.seed) for match in matches] == [("b", 7), ("a", 5), ("a", 1)]
    assert unmatched.records_with_no_video == ["a_e1-e3_v5, seed 3", "c_e1-e3_v5"]
    broken, other_range = unmatched.videos_with_no_record
    assert "prompt_variant_id: Field required" in broken and "event_range e2-e3" in other_range

    (videos / video_name("b", 7)).touch()
    with pytest.raises(InputError, match="one method at a time"):
        match_videos(videos, records)


@pytest.mark.parametrize(
    ("recorded", "uuids", "hashes", "seen"),
    [
        ({"Take1.MP4"}, ["Take1", "take2"], [], [True, False]),  # an older adapter holds the id alone
        ({"take1"}, ["clips/TAKE1.mov"], [], [True]),
        (name_keys("day1/Take1.mp4"), ["take1"], [], [True]),
        (name_keys("day1/take1.mp4"), ["day2/take1.mp4", "take1.mov"], [], [False, False]),
        (name_keys("day1/take1.mp4"), ["day1/take1.mp4", "take1.mp4"], [], [True, False]),
        (name_keys("take1.mp4"), ["take1.mp4", "day1/take1.mp4"], [], [True, False]),
        (name_keys("take1.mp4") | {"a" * 64}, ["day1/take1.mp4"], ["b" * 64], [False]),
    ],
)
def test_a_training_video_is_known_by_any_name_that_no_other_video_has(recorded, uuids, hashes, seen):
    records = [Record(uuid=uuid, prompt_variant_id=5, event_captions=["a"], source_hashes=hashes) for uuid in uuids]
    assert [not recorded.isdisjoint(prompt.sources) for prompt in place_events(records, None)] == seen


def test_the_time_unit_applies_to_json_too(tmp_path):
    path = write_json(tmp_path / "a.json", [{"video": "v", "start_frame": 0, "end_frame": 48, "text": "a"}])
    assert read_durations(path, "24fps")[0][0].timeline.duration == 2
