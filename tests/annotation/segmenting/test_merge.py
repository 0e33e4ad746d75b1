import json
from itertools import pairwise, permutations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mev_wan import Event, InputError, Timeline
from mev_wan.annotation.marks import by_model, cut_take, makers, spans_of, with_event_labels
from mev_wan.annotation.segmenting.boundaries import boundaries
from mev_wan.annotation.segmenting.merge import find_consensus
from mev_wan.data import UNCAPTIONED, Take, read_annotations
from mev_wan.data.names import group_by_video


def take(spans, captions="abcdefgh", id="clip"):
    return Take(id, Timeline("", [Event(caption, *span) for span, caption in zip(spans, captions, strict=False)]))


def consensus(*annotators):
    return find_consensus("clip", [take(pairwise([0, *marks, 10])) for marks in annotators])


@pytest.mark.parametrize(
    ("annotators", "agreed", "disputed"),
    [
        (([2, 5], [2.2, 7], [2.3]), [2.2], [5, 7]),
        (([0.6], [1.1], []), [0.85], []),  # exactly the tolerance
        (([2], [2.51], []), [], [2, 2.51]),
        (([2, 2.2], [], []), [], [2, 2.2]),  # nobody seconds their own mark
        (([1], [1.4], [1.8]), [1.4], []),
        (([1, 1.7], [1.4, 2.1], []), [1.2, 1.9], []),  # pairing the closest first would lose one
        (([1, 3], [1.1, 3.6], [1.2, 3.3]), [1.1, 3.3], []),  # the mark between two others comes last
        (([2, 2.3], [2, 2.3], [2, 2.3]), [2, 2.3], []),
        (([2, 5], [2.2]), [2.1], [5]),
        (([2, 5], [2, 5], [2], []), [2], [5]),  # half is no majority
        (([], [], []), [], []),
    ],
)
def test_cases_worked_by_hand(annotators, agreed, disputed):
    found = consensus(*annotators)
    assert (found.agreed, found.disputed) == (agreed, disputed)
    assert spans_of(found.take) == list(pairwise([0, *agreed, 10]))


def test_gaps_and_late_starts_follow_the_majority():
    gapped, whole = take([(1, 3), (5, 8)]), take([(0, 1), (1, 3), (3, 5), (5, 8)])
    found = find_consensus("clip", [gapped, whole, gapped])
    assert (spans_of(found.take), found.disputed) == ([(1, 3), (5, 8)], [])
    assert spans_of(find_consensus("clip", [gapped, whole]).take) == [(1, 3), (5, 8)]
    assert spans_of(find_consensus("clip", [whole, gapped, whole]).take) == spans_of(whole)
    with pytest.raises(InputError, match="no stretch"):
        find_consensus("clip", [take([(0, 1)]), take([(5, 6)])])


def test_captions_are_the_commonest_and_merged_events_tell_both():
    found = find_consensus(
        "clip", [take([(0, 2), (2, 9)], words) for words in (["x", "sits"], ["runs", "sits"], ["runs", "y"])]
    )
    assert [event.caption for event in found.take.timeline.events] == ["runs", "sits"]
    assert consensus([2], [5], [8]).take.timeline.events[0].caption == "a, then b"


def test_a_model_s_labels_stay_marked():
    proposal = with_event_labels(cut_take("clip", [0, 5], by_model("m"), {}), 0, {"caption": "x"}, by_model("m"))
    (record,) = find_consensus("clip", [proposal, cut_take("clip", [0, 5], "person", {})]).take.records
    assert makers(record.fields) == {"times": "model-labelled: consensus of 2", "caption": "model-labelled: m"}


SPAN = st.tuples(st.integers(0, 20), st.integers(1, 12)).map(lambda pair: (pair[0] / 4, sum(pair) / 4))
EDGES = st.sets(st.integers(1, 19), max_size=5).map(lambda marks: [0, *sorted(mark / 4 for mark in marks), 5])
BACK_TO_BACK = EDGES.map(lambda edges: list(pairwise(edges)))
TAKES = st.builds(take, BACK_TO_BACK | st.lists(SPAN, min_size=1, max_size=4), st.text("xy", min_size=6, max_size=6))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(TAKES, min_size=2, max_size=4))
def test_the_annotators_order_changes_nothing(takes):
    def outcome(order):
        try:
            return repr(find_consensus("clip", order))
        except InputError as error:
            return str(error)

    assert len({outcome(order) for order in permutations(takes)}) == 1


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(BACK_TO_BACK, min_size=3, max_size=3))
def test_what_stands_has_two_votes_and_no_two_lone_marks_agree(annotators):
    found = find_consensus("clip", [take(spans) for spans in annotators])
    marks = [boundaries(spans) for spans in annotators]
    for time in found.agreed:
        assert sum(any(abs(time - mark) <= 0.5 for mark in own) for own in marks) >= 2
    for first, second in pairwise(found.disputed):
        assert second - first > 0.5 or any(first in own and second in own for own in marks)


def test_ids_meet_when_only_one_video_fits():
    ids = [["day1/Clip.mp4", "x.mp4", "x.mov"], ["clip", "x"], ["clip.MP4", "x.mov"]]
    groups, skipped = group_by_video([(f"f{n}", [take([(0, 1)], id=id) for id in own]) for n, own in enumerate(ids)])
    assert {id: list(files) for id, files in groups.items()} == {
        "day1/Clip.mp4": [0, 1, 2],
        "x.mov": [0, 2],
        "x.mp4": [0],
    }
    assert skipped == [("f1: x", "could be x.mov or x.mp4")]


def project(path, media, *edges):
    segments = [{"start": start, "end": end, "name": f"from {start:.0f}"} for start, end in pairwise(edges)]
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"version": 1, "mediaFileName": media, "cutSegments": segments}))
    return path


def test_the_command_merges_or_filters(tmp_path, cli):
    files = [
        project(tmp_path / "ann.llc", "clip.mp4", 0, 2, 5, 9),
        project(tmp_path / "bob.llc", "clip.mp4", 0, 2.2, 9),
    ]
    (tmp_path / "clip.csv").write_text("0,2.4,\n2.4,9,\n")
    files += [tmp_path / "clip.csv", *(project(tmp_path / who / "x-proj.llc", "x.mp4", 0, 4) for who in "ab")]
    files += [project(tmp_path / "lone.llc", "lone.mp4", 0, 1)]
    status, output = cli("dataset", "merge", *files, "--out", out := tmp_path / "out.json")
    clip, other = read_annotations(out)
    assert (status, clip.id, other.id) == (0, "clip.mp4", "x.mp4")
    assert clip.timeline.events == (Event("from 0", 0, 2.2), Event("from 2", 2.2, 9))
    assert "boundary F1 0.750" in output.out  # 3 pairs match, of 8 marks
    assert "1 stand (1 unanimous), 1 disputed" in output.out
    assert "lone.mp4: only" in output.err

    first = out.read_bytes()
    assert (cli("dataset", "merge", *files[::-1], "--out", out)[0], out.read_bytes()) == (0, first)
    _, output = cli("dataset", "merge", *files, "--out", out, "--disputed=filter")
    assert [take.id for take in read_annotations(out)] == ["x.mp4"]
    assert "Filtered clip.mp4: no agreement at 5 s" in output.out

    assert "given twice" in cli("dataset", "merge", files[0], files[0], "--out", out)[1].err
    assert "no video is named by two" in cli("dataset", "merge", files[0], files[-1], "--out", out)[1].err
    assert "left as it is" in cli("dataset", "merge", *files, "--out", files[0])[1].err


@pytest.mark.parametrize(
    "text",
    [
        "0,1.5,\n1.5,4,\n",
        "0;1,5;\n1,5;4;\n",
        "0,1.5\n1.5,4\n",
        "Start,End\n0,1.5\n1.5,4\n",
        "My cuts,,\nn/a,1,\n0,1.5,\n1.5,4,\n2,,\n9,9,\n9,9,\n",
        "video,start,end\nclip,0,1.5\nclip,1.5,4\nTotal,1.5,5.5\n",
    ],
)
def test_tables_need_no_captions(tmp_path, text):
    (tmp_path / "clip.csv").write_text(text)
    (found,) = read_annotations(tmp_path / "clip.csv", uncaptioned=True)
    assert found.timeline.events == (Event(UNCAPTIONED, 0, 1.5), Event(UNCAPTIONED, 1.5, 4))


@pytest.mark.parametrize("out", ["merged.json", "merged.csv"])
@pytest.mark.parametrize("suffixes", ["llc llc llc", "csv csv csv", "json json json", "csv llc json"])
@pytest.mark.parametrize("name", ["", "it hops"])
def test_a_plain_read_gives_the_consensus_back(tmp_path, cli, suffixes, name, out):
    files = [tmp_path / f"{who}.{suffix}" for who, suffix in zip("abc", suffixes.split(), strict=True)]
    for file, marks in zip(files, ([2, 5], [2.2, 7], [2.3]), strict=True):
        spans = list(pairwise([0, *marks, 9]))
        segments = [{"start": start, "end": end, "name": name} for start, end in spans]
        texts = {
            ".llc": json.dumps({"mediaFileName": "clip.mp4", "cutSegments": segments}),
            ".csv": "".join(f"{start},{end},{name}\n" for start, end in spans),
            ".json": json.dumps({"clip.mp4": {"timestamps": spans, "sentences": [name] * len(spans)}}),
        }
        file.write_text(texts[file.suffix])
    status, output = cli("dataset", "merge", *files, "--out", tmp_path / out)
    (found,) = read_annotations(tmp_path / out)
    assert (status, "taken to describe" in output.out) == (0, "csv" in suffixes)
    assert found.timeline.events == (Event(name or UNCAPTIONED, 0, 2.2), Event(name or UNCAPTIONED, 2.2, 9))


@pytest.mark.parametrize("names", ["a/x.csv b/x.csv a/y.csv", "a/x.mp4.csv b/x.mp4.csv a/y.mp4.csv"])
def test_a_table_named_after_another_video_gets_no_vote(tmp_path, cli, names):
    for file in (files := [tmp_path / name for name in names.split()]):
        file.parent.mkdir(exist_ok=True)
        file.write_text("0,1.5,\n")
    _, output = cli("dataset", "merge", *files, "--out", tmp_path / "out.json")
    assert "Not merged: 1, such as y" in output.out
    assert read_annotations(tmp_path / "out.json")[0].fields["consensus"]["annotators"] == 2
