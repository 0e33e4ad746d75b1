import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mev_wan.errors import InputError
from mev_wan.timeline import frame_event_indices, latent_frame_times, nearest_frame_count, read_timeline, read_timelines
from mev_wan.timeline.files import parse_timeline

ABC = ["a", "b", "c"]
THIRDS = [(0, 27), (27, 54), (54, 81)]


def frames(timeline):
    return [(round(16 * event.start, 6), round(16 * event.end, 6)) for event in timeline.events]


@pytest.mark.parametrize(
    ("document", "spans"),
    [
        ({"local_prompts": ABC, "segment_lengths": [7, 12, 14]}, [(0, 25), (25, 73), (73, 129)]),
        ({"local_prompts": "a | b |\nc |", "segment_lengths": "20, 30,31"}, [(0, 20), (20, 50), (50, 81)]),
        ({"local_prompts": ABC, "segment_lengths": [], "mode": "gaussian"}, THIRDS),
        ({"Local_Prompts": "a|b|c", "segment_lengths": ""}, THIRDS),
        ({"local_prompts": ABC, "frame_intervals": [[0, 10], [5, 10], [12, 21]]}, [(0, 37), (17, 37), (45, 81)]),
        ({"local_prompts": ["a"], "segment_intervals": [[0.5, 2]], "time_unit": "seconds"}, [(8, 32)]),
        ({"local_prompts": ["a"], "segment_intervals": [[1, 3]], "id": "p1", "sigma": 0.9}, [(1, 9)]),
        ({"local_prompts": ["a", "b"], "time_intervals": [[0.0, 3.0], [2.0, 5.0]]}, [(0, 48), (32, 80)]),
        ({"smart_prompt": "a [0-10] | b [10-30] | c [51]"}, [(0, 10), (10, 30), (30, 81)]),
        ({"prompt": [[0, 1], [1, 3], ["a", "b"]]}, [(0, 16), (16, 48)]),
        ({"prompts": ABC, "idx": 3}, [(0, 157), (157, 317), (317, 477)]),
        ({"prompts": ABC, "switch_frame_indices": "3, 9"}, [(0, 9), (9, 33), (33, 57)]),
        ({"prompts": ABC, "switch_frame_indices": [3, 9], "num_output_frames": 21}, [(0, 9), (9, 33), (33, 81)]),
        ({"prompts": ABC, "num_output_frames": 21}, [(0, 25), (25, 53), (53, 81)]),
        ({"prompts": ["a"], "switch_frame_indices": ""}, [(0, 157)]),
    ],
)
def test_spans_in_frames_are_those_worked_by_hand(document, spans):
    timeline = parse_timeline(document)
    assert frames(timeline) == spans
    assert [event.caption for event in timeline.events] == ABC[: len(spans)]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=8))
def test_each_latent_frame_gets_the_prompt_that_the_other_tool_gives_it(lengths):
    captions, ends = [str(n) for n in range(len(lengths))], np.cumsum(lengths).tolist()
    relay = parse_timeline({"global_prompt": " g ", "local_prompts": captions, "segment_lengths": lengths})
    longlive = parse_timeline({"prompts": captions, "switch_frame_indices": ends[:-1], "num_output_frames": ends[-1]})
    times = latent_frame_times(nearest_frame_count(relay.duration, 16), 16)
    assert frame_event_indices(relay, times).tolist() == np.repeat(range(len(lengths)), lengths).tolist()
    assert (relay.prompt, longlive.prompt, longlive.events) == ("g", "", relay.events)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_line_is_a_timeline(tmp_path, encoding):
    lines = [{"prompts": ["é\u2028e", "b"]}, {"prompts": ["a", "b"], "switch_frame_indices": 2}]
    path = tmp_path / "many.jsonl"
    path.write_bytes("\r\n\r\n".join(json.dumps(line, ensure_ascii=False) for line in lines).encode(encoding))
    first, second = read_timelines(path, switch_frames="5")
    assert (first.name, second.name, second.place) == ("many-0001", "many-0002", f"{path}: line 3")
    assert first.timeline.events[0].caption == "é\u2028e"
    assert (frames(first.timeline), frames(second.timeline)) == ([(0, 17), (17, 37)], [(0, 5), (5, 13)])
    with pytest.raises(InputError, match="holds 2 timelines"):
        read_timeline(path)


def test_text_with_bars_is_split_unless_it_is_yaml(tmp_path):
    path = tmp_path / "t.txt"
    path.write_text("[wide] scene: a |\n# b | 'c\n", encoding="utf-16")
    assert [event.caption for event in read_timeline(path).events] == ["[wide] scene: a", "# b", "'c"]
    assert frames(read_timeline(path)) == THIRDS
    path.write_text("prompt: |\n  p\nevents: [{caption: a | b, duration: 1}]")
    assert [event.caption for event in read_timeline(path).events] == ["a | b"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"global_prompt": "g"}', "'local_prompts' is missing"),
        ('{"local_prompts": "|"}', "between 1 and 1,000"),
        ('{"local_prompts": ["a", "b"], "segment_lengths": [3]}', "1 entries, and local_prompts has 2"),
        ('{"local_prompts": ["a"], "segment_lengths": [1.5]}', "whole numbers"),
        ('{"local_prompts": ["a"], "segment_lengths": [0]}', "from 1 up"),
        ('{"local_prompts": ["a"], "segment_lengths": [true]}', "whole numbers"),
        ('{"local_prompts": ["a"], "segment_length": [3]}', "unknown key 'segment_length'"),
        ('{"local_prompts": ["a"], "segment_lengths": [3], "frame_intervals": [[0, 3]]}', "not both"),
        ('{"local_prompts": ["a"], "segment_lengths": [3], "time_unit": "seconds"}', "time_unit"),
        ('{"local_prompts": "a [1] | b [2]", "segment_lengths": "3, 4"}', "not both"),
        ('{"local_prompts": ["a"], "time_intervals": [[null, 3]]}', "missing"),
        ('{"prompt": [[0, 1], [1], ["a", "b"]]}', "three lists of one length"),
        ('{"local_prompts": ["a"], "frame_intervals": [3]}', r"\[start, end\]"),
        ('{"prompts": ["a", " "]}', "event 2: the caption is empty"),
        ('{"prompts": "a"}', "must be a list"),
        ('{"prompts": ["a", "b"], "switch_frame_indices": [1, 2]}', "2 prompts need 1"),
        ('{"prompts": ["a", "b", "c"], "switch_frame_indices": [9, 3]}', "must rise"),
        ('{"prompts": ["a", "b"], "switch_frames_indices": [9]}', "did you mean switch_frame_indices"),
        ('{"prompts": ["a"]', "column 18: not valid JSON"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    (tmp_path / "t.jsonl").write_text(f'{{"prompts": ["fine"]}}\n{line}\n')
    with pytest.raises(InputError, match=rf"t\.jsonl: line 2.*{cause}"):
        read_timelines(tmp_path / "t.jsonl")


def test_too_many_lines_are_refused(tmp_path):
    (tmp_path / "t.jsonl").write_text("{}\n" * 10_001)
    with pytest.raises(InputError, match="10,000 timelines"):
        read_timelines(tmp_path / "t.jsonl")


@pytest.mark.parametrize(
    "text",
    [
        "a [0-20] | b [20-100]",
        "[0:20] a |\r\n[20 – 100] b\r\n",
        "a | b [4]",
        "Shot 0-1:\na\n\nMy shot 1-5:\nb",
        "Scene 1:\r\na\r\nScene 2:\r\nb [4]",
    ],
)
def test_shares_are_those_of_the_comfyui_node(tmp_path, text):
    (tmp_path / "t.txt").write_bytes(text.encode())
    timeline = read_timeline(tmp_path / "t.txt")
    assert [event.caption for event in timeline.events] == ["a", "b"]
    assert frames(timeline) == [(0, 16.2), (16.2, 81)]


@pytest.mark.parametrize(
    "text",
    [
        "0-1 | a\n1-3 | b",
        "0-1 | a",
        "a | 2s | b | 3s",
        "0:00 to 0:01 | a |\n0:01 to 0:03 | b |",
        "| start | caption |\n|---|---|\n| 0 | a |",
        "a | slowly\nb | quickly",
        "start,end,caption\n0,1,a | b\n1,3,c",
        "0-1s: a | 1-3s: b",
        "0:00 a | 0:02 b",
        "a [0s-1s] | b [1s-3s]",
        "a [0%-20%] | b [20%-100%]",
        "a (1s) | b (2s)",
        "a [20-0] | b [20-100]",
    ],
)
def test_other_text_with_bars_is_refused(tmp_path, text):
    (tmp_path / "t.txt").write_text(text)
    with pytest.raises(InputError, match="Prompt Relay's text is"):
        read_timeline(tmp_path / "t.txt")


def test_prompts_may_wrap_and_hold_numbers(tmp_path):
    (tmp_path / "t.txt").write_text("2-3 people walk,\nslowly\n|\n10 dogs run |\na 1950s car stops")
    captions = [event.caption for event in read_timeline(tmp_path / "t.txt").events]
    assert captions == ["2-3 people walk,\nslowly", "10 dogs run", "a 1950s car stops"]


def test_a_list_of_prompt_relays_files_is_several_timelines(tmp_path):
    (tmp_path / "t.json").write_text(json.dumps([{"file_name": "x.mp4", "local_prompts": [c]} for c in "ab"]))
    found = [(name, timeline.events[0].caption) for name, _, timeline in read_timelines(tmp_path / "t.json")]
    assert found == [("t-0001", "a"), ("t-0002", "b")]


def test_ties_two_forms_give_the_scene_as_the_prompt():
    events = [
        {"start_time": 0, "end_time": 4, "description": "a"},
        {"start_time": 4, "end_time": 10, "description": "b"},
    ]
    nested = parse_timeline({"prompt": {"global_description": "scene", "entities": [{"events": events}]}})
    assert nested == parse_timeline({"video": "v.mp4", "prompt": [[0, 0, 4], [10, 4, 10], ["scene", "a", "b"]]})
    assert (nested.prompt, frames(nested)) == ("scene", [(0, 64), (64, 160)])
