"""Spreadsheets as people save them, MEV's tables, and LosslessCut's CSV."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mev_wan.data import Footage, read_annotations
from mev_wan.data.annotations.labels import labels_of
from mev_wan.errors import InputError

HEADER = "video,start,end,caption\n"


@pytest.fixture
def read(tmp_path):
    def read_text(text, on_skip=lambda skip: pytest.fail(str(skip)), **options):
        (tmp_path / "v.csv").write_bytes(text.encode())
        takes = read_annotations(tmp_path / "v.csv", on_skip, **options)
        return [(take.id, e.start, e.end, e.caption) for take in takes for e in take.timeline.events]

    return read_text


@pytest.mark.parametrize(
    "text",
    [
        HEADER + 'v,0,1.125,"a, b"\nv,1.125,61.5,é',
        "\ufeffMy shots, take 2\r\n\r\n Caption , END,Video Name,Start Time\r\n"
        '"a, b",1.125,v,0\r\n,,,\r\né,61.5,v,1.125\r\n',
        "sep=;\nvideo;start;end;caption;\nv;0;1,125;a, b;\nv;1,125;61,5;é;",
        "file;start;duration;description\nv;0;1,125;a, b\nv;1,125;60,375;é",
        "video\tstart\tend\tcaption\nv\t0\t1,125\ta, b\nvideo\tstart\tend\tcaption\nv\t1,125\t61,5\té",
        "id|file|start_ms|end_ms|text|notes\n1|v|0|1125|a, b\n2|v|1125|61 500|é|x",
        HEADER + ',ms,ms,\nv,0,1125,"a, b"\nv,1125,61500,é',
        ',video,start,end,caption\n0,C:\\clips\\v,0,1.125s,"a, b"\n1,C:\\clips\\v,"00:00:01,125",1:01.5,é',
        'v,0,1.125,"a, b"\nv,1.125,61.5,é',
        'Start,End,Name\n0,1.125,"a, b"\n1.125,61.5,é',
        '00:00:00.000,00:00:01.125,"a, b"\r00:00:01.125,00:01:01.500,é',
        'Start (8 fps),End (8 fps),Name\n0,9,"a, b"\n9,492,é',
        'video,start_frame,end_frame,FPS,caption\nv,0,9,8,"a, b"\nv,18,984,16/1,é',
        'video,startFrame,endFrame,frame rate,video_duration,caption\nv,0,9,8,62,"a, b"\nv,9,492,8,62,é',
        'video,start_frame,end_frame,fps,caption\nv,0,9,,"a, b"\nv,9,492,8.0E+00,é',
        'video,start,end,unit,fps,caption\nv,0,9,frames,8,"a, b"\nv,1125,61500,ms,,é',
        'video,start,end,fps,video_duration,caption\nv,0,9,8,62,"a, b"\nv,9,492,8,62,é',
        'video,start,end,fps,caption\nv,0,1.125,25,"a, b"\nv,1.125,61.5,25,é',
        'video, start, end, caption, notes\nv, 0, 1.125, "a, b", x\nv, 1.125, 61.5, é, y',
        "narration_id,video_id,narration_timestamp,start_timestamp,stop_timestamp,start_frame,stop_frame,narration,verb\n"
        'v_0,v,00:00:00.5,00:00:00.00,00:00:01.125,1,67,"a, b",x\nv_1,v,,00:00:01.125,00:01:01.50,67,3690,é,y',
        'qid,query,duration,vid,relevant_windows\n1,"a, b",150,v,"[[0, 1.125]]"\n2,é,150,v,"[[1.125, 61.5]]"',
    ],
)
def test_spellings_of_one_sheet(read, text):
    assert read(text) == [("v", 0, 1.125, "a, b"), ("v", 1.125, 61.5, "é")]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (HEADER + 'v,0,1,a\nv,1,"1,234",b', "line 3: 1,234 could be 1.234 or 1234"),
        ("video;start;end;caption\nv;0,5;1.234;a", "line 2: 1.234 could be"),
        ("video;start;end;caption\nv;0.5;1,234;a", "line 2: 1,234 could be"),
        ("0,48,a\n48,120,b", "could be seconds or frames"),
        ("video,start_frame,end_frame,caption\nv,0,48,a", "25 fps"),
        ("video,start,end,fps,caption\nv,0,48,24,a", "line 2: 48, beside 24 fps, could be seconds or frames"),
        ("video,start,end,time_unit,caption\nv,0,48,ticks,a", "'ticks', which says nothing of seconds"),
        ("film,start,end,caption\nv,0,1,a\nv,1,2,b\nw,0,1,c", "times start again with each 'film'"),
        ("video,start,end,Caption,caption\nv,0,1,a,b", "mean the same"),
        ("video,start,caption\nv,0,a", "the header lacks end"),
        (HEADER + 'v,0,1,"never closed\nv,1,2,b', "line 2: .*quote"),
        ("Film,Beginn,Dauer,Inhalt\nv,1,2.5,a", "needs a header with start, end, caption"),
        (HEADER, "holds no events"),
    ],
)
def test_an_ambiguous_sheet_is_refused(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


def test_the_unit_can_be_given(read):
    assert read("0,48,a", time_unit="24fps") == read("0,2,a") == [("v", 0, 2, "a")]
    assert read("0,2,Action") == [("v", 0, 2, "Action")]  # a caption, though a column could be named so
    assert read("0,48,a", time_unit="s") == read("start (s),end (s),name\n0,48,a") == [("v", 0, 48, "a")]
    with pytest.raises(InputError, match="such as 25fps"):
        read("0,48,a", time_unit="frames")


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("name,start,end,description", ["v.mp4,0,1,a", "w.MOV,5,6,b"]),
        ("name,start,end,description", ["v,0,1,a", "w,0,1,b"]),
        ("start,end,caption,footage", ["0,1,a,v.mp4", "5,6,b,w.mp4"]),
        ("id,name,start,end,description", ["1,v.mp4,0,1,a", "2,w.mp4,0,1,b"]),
    ],
)
def test_videos_are_told_apart_under_any_columns_name(read, header, rows):
    assert [(video[0], caption) for video, *_, caption in read("\n".join([header, *rows]))] == [("v", "a"), ("w", "b")]


def test_segments_names_are_not_videos(read):
    assert read("name,start,end,description\nintro,0,1,a\nend,1,2,b") == [("v", 0, 1, "a"), ("v", 1, 2, "b")]
    assert read("no,start,end,description\n1,1,2,b\n2,0,1,a") == [("v", 0, 1, "a"), ("v", 1, 2, "b")]


@pytest.mark.parametrize("last", ["prompt", "notes"])
def test_the_rest_of_a_caption_is_not_taken_for_the_next_cell(read, last):
    skipped = []
    text = f"video,start,end,caption,{last}\nv,0,1.5,It stretches, and yawns\nv,1.5,3,It sits,A rabbit"
    assert read(text, skipped.append) == [("v", 1.5, 3, "It sits")]
    assert [str(skip).partition("v.csv: ")[2] for skip in skipped] == [
        "line 2: 'and yawns' looks like the rest of its caption; quote text that holds ','"
    ]


def test_prompts_that_disagree_are_listed(read):
    skipped = []
    rows = "v,0,1,It stretches,and yawns\nv,1,2,b,A rabbit\nw,0,1,c,A dog\nw,1,2,d,\nw,2,3,e,A dog "
    assert [video for video, *_ in read(f"video,start,end,caption,prompt\n{rows}", skipped.append)] == ["w"] * 3
    assert [skip.reason for skip in skipped] == [
        "line 3 gives the prompt 'A rabbit', but an earlier row gives 'and yawns'"
    ]


def test_broken_rows_are_listed_by_line(read):
    skipped = []
    rows = 'v,0,1,"two\nlines"\nv,1,2,comma, unquoted\n,2,3,orphan\nv,n/a,4,x\nv,4\nv,5,6,last'
    assert read(HEADER + rows, skipped.append) == [("v", 0, 1, "two\nlines"), ("v", 5, 6, "last")]
    assert sorted(skip.place.rpartition(": ")[2] for skip in skipped) == ["line 4", "line 5", "line 6 (v)", "line 7"]


def test_a_marker_above_the_first_segment_is_listed(read):
    skipped = []
    assert read("0.5,,marker\n1,2.5,a", skipped.append) == [("v", 1, 2.5, "a")]
    assert [skip.reason for skip in skipped] == ["has neither an end nor a duration"]


def test_footage_finds_the_videos_that_sheets_name(tmp_path):
    (tmp_path / "clip.mp4").write_text("pixels")
    (tmp_path / "clip.mp4.csv").write_text("0,1.5,a")
    (tmp_path / "sheet.csv").write_text("filename,start,end,caption\nclip,0,1,a\n/home/me/clip.mp4,0,1,a")
    takes = read_annotations(tmp_path / "clip.mp4.csv") + read_annotations(tmp_path / "sheet.csv")
    assert len(takes) == 3
    assert len({Footage(tmp_path).fingerprint(take) for take in takes}) == 1


ROW = {"uuid": "v", "event_id": 4, "event_caption": "a", "start_time": 0.0, "end_time": 1.6, "background": "B"}
ROW |= {"global_short_caption": "S", "has_animal": "True", "camera_motion_label": "pan-left", "vbench_flicker": 0.5}
LABELS = ({"has_animal": True}, "pan-left", {"flicker": 0.5})


def write_table(path, row):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".csv":
        path.write_text(f"{','.join(row)}\n{','.join(map(str, row.values()))}")
    else:
        pq.write_table(pa.Table.from_pylist([row]), path)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_mevs_table_becomes_its_nested_entry(tmp_path, suffix):
    write_table(tmp_path / f"events.{suffix}", ROW)
    (take,) = read_annotations(tmp_path / f"events.{suffix}")
    assert take.fields == {"uuid": "v", "global_prompt": {"background": "B", "short_caption": "S"}}
    span = {"event_id": 4, "caption": "a", "start_time": 0, "end_time": 1.6}
    labels = {"has_animal": True, "camera_motion_label": "pan-left", "vbench_scores": {"flicker": 0.5}}
    assert take.records[0].fields == span | labels


@pytest.fixture
def release(tmp_path):
    event = {"event_id": 4, "caption": "a", "start_time": 0, "end_time": 1.6}
    (tmp_path / "annotations").mkdir()
    (tmp_path / "annotations" / "mev.json").write_text(json.dumps({"videos": [{"uuid": "v", "events": [event]}]}))
    return tmp_path


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_the_releases_tables_complete_its_json(release, suffix):
    write_table(release / "metadata" / f"events.{suffix}", ROW)
    write_table(release / "metadata" / f"videos.{suffix}", {"uuid": "v", "raw_720p_sha256": "abc", "width": 3})
    (take,) = read_annotations(release / "annotations" / "mev.json")
    assert (labels_of(take.records[0]), take.metadata) == (LABELS, {"raw_720p_sha256": "abc"})


@pytest.mark.parametrize(
    ("row", "cause"), [(ROW | {"event_id": 5}, "no event_id matches"), ({"uuid": 1, "a": 2}, "lacks")]
)
def test_a_table_that_cannot_complete_the_json_is_listed(release, row, cause):
    write_table(release / "metadata" / "events.csv", row)
    skipped = []
    assert len(read_annotations(release, skipped.append)) == 1
    assert [(skip.place.endswith("events.csv"), cause in skip.reason) for skip in skipped] == [(True, True)]


def elan(units, tiers, *rows):
    """ELAN's export with a column for each tier. A row is its start and end in milliseconds, then its other cells."""
    forms = {"hh:mm:ss.ms": lambda ms: f"00:{ms // 60_000:02d}:{ms % 60_000 / 1000:06.3f}", "msec": str}
    forms["ss.msec"] = lambda ms: str(ms / 1000)
    lines = [[f"{time} - {unit}" for time in ("Begin Time", "End Time", "Duration") for unit in units] + tiers]
    lines += [[forms[unit](ms) for ms in (a, b, b - a) for unit in units] + cells for a, b, *cells in rows]
    return '"#file:///C:/films/v.mp4 -- offset: 0"\r\n' + "\r\n".join(map("\t".join, lines))


@pytest.mark.parametrize("units", [["ss.msec"], ["msec"], ["hh:mm:ss.ms"], ["hh:mm:ss.ms", "ss.msec", "msec"]])
def test_elans_one_filled_tier_gives_the_captions(read, units):
    text = elan(units, ["default", "Hands"], (0, 1125, "", "a, b"), (1125, 61500, "", "é"))
    assert read(text) == [("v", 0, 1.125, "a, b"), ("v", 1.125, 61.5, "é")]
    text = elan(units, ["Hands", "File", "File path"], (0, 1000, "a", "w.eaf", "file:///films/w.eaf"))
    assert read(text) == [("w", 0, 1, "a")]
    with pytest.raises(InputError, match="has the tiers Hands, Speech; rename one"):
        read(elan(units, ["Hands", "Speech"], (0, 1000, "a", "b")))


@pytest.mark.parametrize("unit", [None, "ms"])
@pytest.mark.parametrize(
    "row",
    [
        "default\t0\t1000\ta",
        "default\t0.0\t1.5\ta",
        '"default",0,1000,"a"',
        "default\t0\t1000\t1000\ta",
        "default\t\t00:00:00.000\t0.0\t00:00:01.000\t1.0\ta",
        "default\tAnn\t0\t1000\ta",
    ],
)
def test_elans_tier_is_never_taken_for_a_video(read, row, unit):
    with pytest.raises(InputError, match="header"):
        read(row, time_unit=unit)
    assert read("v.mp4\t0\t1.5\ta") == [("v.mp4", 0, 1.5, "a")]
