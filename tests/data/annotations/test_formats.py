"""Each format other than MEV's JSON and the tables, and the real files."""

import json
from itertools import combinations

import pytest

from mev_wan.data import Footage, read_annotations, write_annotations
from mev_wan.errors import InputError

PROJECT = """{  // as LosslessCut saves it
  version: 1, mediaFileName: '%s',
  cutSegments: [{start: 2, end: 3.5, name: "it's late"}, {end: 1, name: 'early', tags: {a: 'b'}},
    {start: 9, name: 'x'},],
}"""


def spans(takes):
    return {take.id: [(e.start, e.end, e.caption) for e in take.timeline.events] for take in takes}


@pytest.fixture
def read(tmp_path):
    def read_content(content, name="data"):  # no suffix: the content must tell
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        skipped = []
        takes = read_annotations(tmp_path / name, skipped.append)
        return takes, [str(skip).removeprefix(f"{tmp_path / name}: ") for skip in skipped]

    return read_content


def test_activitynet_is_clipped_and_its_broken_events_are_listed(read):
    good = {"duration": 10, "timestamps": [[6, 12], [0, 4], [5, 3], [10, 11], [1]], "sentences": [" b", "a", *"cde"]}
    takes, skipped = read({"version": "1", "v": good, "w": {"timestamps": [[0, 1]], "sentences": []}})
    assert spans(takes) == {"v": [(0, 4, "a"), (6, 10, "b")]}
    assert takes[0].prompts == {"short": ""}
    assert skipped == [
        "video 1 (v), event 3: the end (3.0 s) must come after the start (5.0 s)",
        "video 1 (v), event 4: starts at 10 s, but the video ends at 10 s",
        "video 1 (v), event 5: its span must be a list of a start and an end",
        "video 2 (w): has 1 timestamps but 0 sentences, so they cannot be matched",
    ]


def test_a_repeated_video_key_is_listed_and_does_not_replace_the_first(read):
    entry = '"v": {"timestamps": [[0, 1]], "sentences": ["%s"]}'
    takes, skipped = read(f"{{{entry % 'first'}, {entry % 'second'}}}")
    assert (spans(takes), skipped) == ({"v": [(0, 1, "first")]}, ["video 2 (v): has the same uuid as video 1"])


def test_youcook2s_original_layout(read):
    takes, _ = read({"database": {"v": {"duration": 5, "annotations": [{"segment": [1, 6], "sentence": "chop"}]}}})
    assert spans(takes) == {"v": [(1, 5, "chop")]}


def lines(*rows):
    return "\r\n".join(map(json.dumps, rows))


EVENTS = [{"start": 0, "end": 48, "text": "a"}, {"start": 48, "end": 120, "text": "b"}]
FRAMES = {"timestamps": [[0, 48], [48, 120]], "sentences": ["a", "b"]}
COIN = [{"id": "7", "segment": [0.0, 2.0], "label": "a"}, {"id": "8", "segment": [2.0, 5.0], "label": "b"}]
REGIONS = [
    {"ranges": [{"start": 1, "end": 48}], "timelinelabels": ["a"]},
    {"ranges": [{"start": 49, "end": 120}], "timelinelabels": ["b"]},
]


def task(video, values, **data):
    """As Label Studio exports it, after a first annotator skipped it."""
    results = [{"id": f"r{n}", "value": value} for n, value in enumerate([*values, {"choices": ["sharp"]}])]
    annotations = [{"result": [], "was_cancelled": True}, {"result": results, "was_cancelled": False, "lead_time": 3}]
    return {"id": 1, "annotations": annotations, "predictions": [], "data": {"video": video, **data}, "meta": {}}


@pytest.mark.parametrize(
    "content",
    [
        lines(
            *(
                {"vid": "v", "query": q, "duration": 150, "relevant_windows": [w]}
                for q, w in (("a", [0, 2]), ("b", [2, 5]))
            )
        ),
        lines(
            {"video": "v", "start": 0, "end": "0:02", "caption": "a"},
            {"Video": "v", "start": 2, "end": 5.0, "caption": "b"},
        ),
        lines({"video_id": "v", "fps": 24, "time_unit": "frames"} | FRAMES),
        [
            {"video": "v", "start_ms": 0, "end_ms": 2000, "text": "a"},
            {"video": "v", "start_ms": 2000, "end_ms": 5000, "text": "b"},
        ],
        {"v": FRAMES | {"fps": 24, "num_frames": 130}},  # TACoS
        {"v": FRAMES | {"fps": "24", "duration": 5.2}},
        {"v": FRAMES | {"duration": 120}, "fps": 24, "time_unit": "frames"},
        {"v": {"timestamps": [[0, 2], [2, 5]], "sentences": ["a", "b"], "fps": 24}},
        {"fps": 24, "unit": "frames", "videos": [{"uuid": "v", "events": EVENTS}]},
        {
            "videos": [
                {
                    "id": "v",
                    "fps": 24,
                    "events": [
                        {"start_frame": e["start"], "end_frame": e["end"], "caption": e["text"]} for e in EVENTS
                    ],
                }
            ]
        },
        {"database": {"v": {"duration": 9.5, "class": "Mend", "start": 0.0, "end": 5.5, "annotation": COIN}}},
        [{"video": "v", "annotation": "sure"} | event | {"time_unit": "24fps"} for event in EVENTS],
        [task("/data/upload/3/0a1b2c3d-v", REGIONS, fps=24)],
        [task("https://films.example/day1/v?signature=a/b", REGIONS, fps=24)],
        [
            task(
                "/data/local-files/?d=v",
                [{"start": 0, "end": 2, "labels": ["a"]}, {"start": 2, "end": 5, "text": ["b"]}],
            )
        ],
        [{"video": "s3://films/v", "id": 1, "fps": 24, "videoLabels": REGIONS, "annotator": 1, "lead_time": 3.2}],
    ],
    ids=range(16),
)
def test_spellings_of_one_take_in_json(read, tmp_path, content):
    takes, skipped = read(content)
    assert (spans(takes), skipped) == ({"v": [(0, 2, "a"), (2, 5, "b")]}, [])
    for name in ("again.json", "again.csv"):
        write_annotations(tmp_path / name, takes)
        assert spans(read_annotations(tmp_path / name)) == spans(takes)


def test_whole_numbers_beside_a_frame_rate_need_their_unit(read, tmp_path):
    with pytest.raises(InputError, match="video 1: 120, beside 24 fps, could be seconds or frames"):
        read({"v": FRAMES | {"fps": 24}})
    for unit, end in (("frames", 5), ("48fps", 2.5), ("ms", 0.12), ("s", 120)):
        (take,) = read_annotations(tmp_path / "data", time_unit=unit)
        write_annotations(tmp_path / "again.json", [take])
        assert take.timeline.duration == read_annotations(tmp_path / "again.json")[0].timeline.duration == end


def test_label_studios_frames_need_their_rate_and_a_second_annotator_is_listed(read, tmp_path):
    twice = task("/data/upload/3/0a1b2c3d-my%20clip.mp4", REGIONS)
    twice["annotations"][1]["result"].append({"id": "r0", "value": REGIONS[0] | {"text": ["it sits"]}})
    with pytest.raises(InputError, match="no fps gives their rate"):
        read([twice])
    twice["annotations"].append(twice["annotations"][1])
    (tmp_path / "data").write_text(json.dumps([twice]))
    takes = read_annotations(tmp_path / "data", (skipped := []).append, time_unit="48fps")
    assert spans(takes) == {"my clip.mp4": [(0, 1, "it sits"), (1, 2.5, "b")]}
    assert [skip.reason for skip in skipped] == ["only the task's first annotation is read"]


def test_a_file_may_be_one_videos_entry(read):
    (take,), _ = read({"video": "v.mp4", "prompt": "A rabbit", "events": EVENTS})
    assert (spans([take]), take.prompts) == ({"v.mp4": [(0, 48, "a"), (48, 120, "b")]}, {"short": "A rabbit"})


def test_json_lines_list_their_broken_lines(read):
    row = {"qid": 7, "vid": "v", "query": "a", "duration": 5, "relevant_windows": [[0, 1], [4, 6]]}
    takes, skipped = read(f"{lines(row)}\n\n{{oops\n{lines(row | {'relevant_windows': []})}", "a.jsonl")
    assert spans(takes) == {"v": [(0, 1, "a"), (4, 5, "a")]}
    assert takes[0].records[0].fields["qid"] == 7
    assert [skip.split(":")[0] for skip in skipped] == ["line 3", "line 4 (v)"]


def test_charades_gathers_scattered_lines(read):
    takes, skipped = read("A 2 3.5##late, ## really\r\nB 0 1##other\n\nA 0.5 2##early\nA 7##lost\nB 4 4##empty\n")
    assert spans(takes) == {"A": [(0.5, 2, "early"), (2, 3.5, "late, ## really")], "B": [(0, 1, "other")]}
    assert [skip.split(":")[0] for skip in skipped] == ["line 5", "line 6 (B)"]


def test_storybench_keeps_later_events_in_place_after_a_broken_one(read):
    story = {"texts": ["a", "", "c"], "exact_frames_per_prompt": [4, 8, 2], "background": "sky", "comment": "s"}
    takes, skipped = read([story, story | {"comment": "t", "exact_frames_per_prompt": [4, None, 2]}])
    assert spans(takes) == {"s": [(0, 0.5, "a"), (1.5, 1.75, "c")]}
    assert (takes[0].prompts, len(skipped)) == ({"short": "sky"}, 2)


def test_eval_records_take_their_times_from_the_annotations_beside_them(read):
    record = {"id": "r", "uuid": "v", "event_ids": [2, 3], "event_captions": ["b", "c"], "global_caption": "G"}
    takes, (skipped,) = read([record], "records.json")
    assert (takes, "holds no times" in skipped) == ([], True)
    events = [{"event_id": n, "start_time": n * n, "end_time": (n + 1) ** 2, "caption": "x"} for n in (1, 2, 3)]
    read({"videos": [{"uuid": "v", "events": events}]}, "annotations.json")
    (take,), _ = read([record | {"global_caption_type": "middle"}], "records.json")
    assert (spans([take]), take.prompts) == ({"r": [(4, 9, "b"), (9, 16, "c")]}, {"middle": "G"})


def test_a_losslesscut_project(read):
    takes, skipped = read(PROJECT % "clip.mp4")
    assert spans(takes) == {"clip.mp4": [(0, 1, "early"), (2, 3.5, "it's late")]}
    assert skipped == ["the project (clip.mp4), event 3: has no end, so it marks a point"]


def test_a_folder_of_projects_finds_its_videos(tmp_path):
    names = ["b.MOV", "day1/a.mp4", "day2/a.mp4"]
    for name in names:
        (video := tmp_path / name).parent.mkdir(exist_ok=True)
        video.write_text(name)
        video.with_name(f"{video.stem}-proj.llc").write_text(PROJECT % video.name)
    (tmp_path / "c-proj.llc").write_text("{cutSegments: [")
    skipped = []
    takes = read_annotations(tmp_path, skipped.append)
    assert [take.id for take in takes] == names
    assert len({Footage(tmp_path).fingerprint(take) for take in takes}) == 3
    assert (skipped[0].place, skipped[0].reason[:15]) == (f"{tmp_path}: c-proj.llc", "not valid JSON5")


def test_a_repeated_id_is_listed_and_broken_json_is_located(read):
    video = '"v": {"timestamps": [[0, 1]], "sentences": ["%s"]}'
    takes, (skipped,) = read(f"{{{video % 'a'},\n{video % 'b'}}}", "a.json")
    assert (spans(takes), "same uuid" in skipped) == ({"v": [(0, 1, "a")]}, True)
    with pytest.raises(InputError, match="line 2, column 1: not valid JSON"):
        read(f"{{{video % 'a'}\n{video % 'b'}}}", "a.json")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", b'{"videos": [{"uuid": "a", "events": []}', "not valid JSON"),
        ("a.json", b"12", "neither an object nor a list"),
        ("a.json", b"[" * 100_000, "nested too deeply"),
        ("a.llc", b"{" + b" " * (1 << 19), "limit of 256 KiB"),
        ("a.csv", b"video,start,end,caption\nv,0,1,caf\xe9", "save the file as UTF-8"),
        ("a.csv", b" \n", "empty"),
        ("a.xlsx", b"PK", "save its sheet as CSV"),
        ("a.csv", b"PK\x03\x04\xff", "is a workbook"),
        ("a.jsonl", b'{"vid": "v", "query": "a"}', "not annotations in a known format: .* start, end"),
        ("a.parquet", b"PAR1 cut short", "not a readable Parquet file"),
        ("a.txt", b"Dear diary, today\nwas long", "not annotations in a known format"),
    ],
    ids=range(11),
)
def test_an_unreadable_file_is_named_with_its_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}: .*{cause}"):
        read_annotations(tmp_path / name)


def test_a_file_past_the_limit_is_not_read(tmp_path):
    with (tmp_path / "a.json").open("wb") as file:
        file.truncate((1 << 30) + 1)
    with pytest.raises(InputError, match="larger than the limit"):
        read_annotations(tmp_path / "a.json")


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("mev/records.json", (2, 6)),
        ("mini_release", (2, 8)),
        ("mini_release/metadata/events.csv", (2, 8)),
        ("footage/captions.json", (2, 8)),
        ("annotations/activitynet_val_1.json", (4917, 17505)),
        ("annotations/youcook2_val.json", (457, 3492)),
        ("annotations/charades_sta_test.txt", (1334, 3720)),
        ("annotations/storybench_oops_test.json", (1665, 3726)),
    ],
)
def test_real_files(shared_data, name, counts):
    takes = read_annotations(shared_data / name, lambda skip: pytest.fail(str(skip)))
    assert (len(takes), sum(len(take.timeline.events) for take in takes)) == counts
    if "activitynet" in name:
        assert all(take.timeline.duration <= take.fields["duration"] for take in takes)
        assert sum(any(a.end > b.start for a, b in combinations(t.timeline.events, 2)) for t in takes) == 2871
