import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mev_wan.data import Take, read_exclusions, update_splits
from mev_wan.errors import InputError
from mev_wan.timeline import Event, Timeline

THIRDS = (0.34, 0.33, 0.33)


def takes_of(ids, **fields):
    return [Take(str(id), Timeline("", [Event("e", 0, 1)]), fields=fields) for id in ids]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "splits.json"


def test_default_shares_and_the_saved_manifest(path):
    splits = update_splits(path, takes_of(range(5000)))
    assert list(splits.counts().values()) == pytest.approx([3900, 100, 1000], abs=60)
    saved = json.loads(path.read_text())
    assert (saved["format_version"], saved["videos"]) == (1, {str(n): splits.of(str(n)) for n in range(5000)})


def test_the_seed_decides_and_the_order_does_not(tmp_path):
    takes = takes_of(range(60))
    first = update_splits(tmp_path / "a", takes).videos
    assert (
        first
        == update_splits(tmp_path / "b", takes[::-1]).videos
        != update_splits(tmp_path / "c", takes, seed=1).videos
    )


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(st.lists(st.integers(0, 8), min_size=1, max_size=24), st.lists(st.sets(st.integers(0, 23)), max_size=4))
def test_copies_stay_together_and_nothing_moves(tmp_path_factory, contents, rounds):
    path, before = tmp_path_factory.mktemp("splits") / "splits.json", {}
    for seed, chosen in enumerate(rounds):
        hashes = {str(n): f"hash{contents[n]}" for n in chosen if n < len(contents)}
        now = update_splits(path, takes_of(hashes), hashes, fractions=THIRDS, seed=seed).videos
        assert before.items() <= now.items()
        assert now.keys() == before.keys() | hashes.keys()
        assert len({(contents[int(id)], split) for id, split in now.items()}) == len({contents[int(id)] for id in now})
        before = now


def test_given_and_stated_hashes_chain(path):
    takes, hashes = [], {}
    for n in range(20):
        takes += takes_of([f"a{n}", f"b{n}"], raw_720p_sha256=f"raw{n}") + takes_of([f"c{n}"])
        takes += takes_of([f"d{n}", f"e{n}"], source_video=f"film{n}")
        hashes |= dict.fromkeys([f"b{n}", f"c{n}", f"d{n}"], f"bytes{n}")
    splits = update_splits(path, takes, hashes, fractions=THIRDS)
    assert all(len({splits.of(f"{letter}{n}") for letter in "abcde"}) == 1 for n in range(20))
    assert all(splits.counts().values())


def test_copies_found_late_keep_their_splits_and_are_reported(path, caplog):
    update_splits(path, takes_of("a"), fractions=(1, 0, 0))
    update_splits(path, takes_of("b"), fractions=(0, 0, 1))
    splits = update_splits(path, takes_of("abc"), dict.fromkeys("abc", "same"))
    assert splits.videos == {"a": "train", "b": "test", "c": "test"}
    assert "a (train), b (test)" in caplog.text
    assert splits.for_training() == dict.fromkeys("abc", "test")


def test_a_lone_video_trains(tmp_path):
    assert {update_splits(tmp_path / str(n), takes_of([n])).of(str(n)) for n in range(30)} == {"train"}


def test_exclusion_drops_a_video_and_its_copies(path, tmp_path):
    hashes = {"a#1": "1" * 64, "copy": "1" * 64, "b": "f" * 64, "kept": "2" * 64}
    before = update_splits(path, takes_of(hashes), hashes)
    (tmp_path / "list.txt").write_text(f"\ufeff# withdrawn\r\n a#1  # asked\r\n\r\n{'F' * 64}\r\n")
    after = update_splits(path, [], excluded=read_exclusions(tmp_path / "list.txt"))
    assert after.videos == {"kept": before.of("kept")}
    assert "copy" not in path.read_text()
    with pytest.raises(InputError, match="excluded"):
        after.of("b")
    assert update_splits(path, takes_of(["copy", "b", "renamed"]), {"renamed": "f" * 64}).videos == after.videos


SPELLINGS = {
    "v01": "v01.mp4",
    "V01.MP4": "v01.mp4",
    "clips/v01.mp4": "v01.mp4",
    '"C:\\clips\\v01.mp4",': "v01.mp4",
    "./v01.mp4": "v01.mp4",
    "bare.mov": "bare",
    "e\u0301te\u0301": "été.mov",
    "/media/b/c1.MP4": "b/C1.mp4",
    "Twin.mp4": "Twin.mp4",
    "two.MOV": "two.mov",
    f"{'AB' * 32}  clips/any name.mp4": "bare",
    "C1": "could be a/C1.mp4 or b/C1.mp4",
    "TWIN": "could be",
    "two": "could be",
    "c/C1.mp4": "matches no id",
    "v01.mov": "matches no id",
    "v0": "matches no id",
    "cd" * 32: "matches no id",
}


@pytest.mark.parametrize(("entry", "meaning"), SPELLINGS.items())
def test_an_entry_is_matched_as_people_write_it_or_reported(path, entry, meaning):
    ids = {"v01.mp4", "bare", "été.mov", "a/C1.mp4", "b/C1.mp4", "Twin.mp4", "twin.mp4", "two.mp4", "two.mov"}
    for takes in (takes_of(ids), []):  # the list still matches once the video has left the annotations
        faults = []
        splits = update_splits(path, takes, {"bare": "ab" * 32}, {entry}, on_unmatched=faults.append)
        assert splits.videos.keys() == ids - {meaning}
        assert [meaning in fault for fault in faults] == [True] * (meaning not in ids)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    st.lists(st.tuples(st.sampled_from(["excluded", "restored", None]), st.integers(0, 7), st.sets(st.integers(0, 7))))
)
def test_withdrawn_stays_withdrawn_until_restored_and_returns_to_its_split(tmp_path_factory, rounds):
    path, out = tmp_path_factory.mktemp("splits") / "splits.json", set()
    hashes = {str(n): f"hash{n // 2}" for n in range(8)}
    first = update_splits(path, takes_of(hashes), hashes, fractions=THIRDS).videos
    for seed, (action, named, annotated) in enumerate(rounds, 1):
        lists = {action: {str(named)}} if action else {}
        now = update_splits(path, takes_of(annotated), hashes, seed=seed, **lists).videos
        out = {"excluded": out | {named // 2}, "restored": out - {named // 2}, None: out}[action]
        assert now.items() <= first.items()
        assert {int(id) // 2 for id in now}.isdisjoint(out)
        assert {str(n) for n in annotated if n // 2 not in out} <= now.keys()


OTHER_NAMES = [
    ("take{}.mp4", "take{}"),
    ("take{}", "Take{}.MOV"),
    ("take{}.MP4", "clips\\take{}.mp4"),
    ("day1/Take{}.mp4", "take{}"),
    ("day1/take{}", "./take{}.mp4"),
]


@pytest.mark.parametrize(("first", "second"), OTHER_NAMES)
def test_a_video_is_placed_once_and_stays_withdrawn_however_it_is_named(path, first, second):
    firsts, seconds = (list(map(form.format, range(30))) for form in (first, second))
    before = update_splits(path, takes_of(firsts), fractions=THIRDS)
    saved = path.read_text()
    assert list(map(update_splits(path, takes_of(seconds)).of, seconds)) == list(map(before.of, firsts))
    assert path.read_text() == saved
    update_splits(path, takes_of(firsts), excluded=set(firsts[:2]))
    after = update_splits(path, takes_of(seconds), excluded={seconds[2]})
    assert after.videos.keys() == set(seconds[3:]) and "take2." not in path.read_text().lower()
    assert update_splits(path, takes_of(firsts)).videos.keys() == set(firsts[3:])
    restored = update_splits(path, takes_of(seconds), restored={seconds[0]})
    assert (restored.of(seconds[0]), len(restored.videos)) == (before.of(firsts[0]), 28)


def test_different_videos_with_like_names_stay_apart(path):
    update_splits(path, takes_of(["a/one.mp4", "two.mp4", "three.mp4", "four.mp4", "five"]), {"three.mp4": "3" * 64})
    later = ["b/one.mp4", "two.mov", "b/three.mp4", "four.mp4", "b/four.mp4", "a/five.mp4", "b/five.mp4"]
    assert len(update_splits(path, takes_of(later), {"b/three.mp4": "4" * 64}).videos) == 11
    with pytest.raises(InputError, match=r"one could be the split's a/one\.mp4 or b/one\.mp4"):
        update_splits(path, takes_of(["one"]))
    assert len(update_splits(path, takes_of(["three"]), {"three": "4" * 64}).videos) == 11


def test_a_video_cannot_be_on_both_lists(path):
    with pytest.raises(InputError, match="b is to be restored, but it or a copy is on the exclusion list"):
        update_splits(path, takes_of("ab"), dict.fromkeys("ab", "same"), {"a"}, restored={"b"})
    assert not path.exists()


@pytest.mark.parametrize("fractions", [(0.5, 0.5), (0.9, 0.2, 0.1), (1.5, -0.5, 0), (float("nan"), 0, 0)])
def test_bad_fractions(path, fractions):
    with pytest.raises(InputError, match="adding up"):
        update_splits(path, takes_of("a"), fractions=fractions)


@pytest.mark.parametrize(("text", "cause"), [('{"format_version": 2, "videos": {}}', "format 2"), ("{}", "videos")])
def test_another_file_is_not_overwritten(path, text, cause):
    path.write_text(text)
    with pytest.raises(InputError, match=cause):
        update_splits(path, takes_of("a"))
    assert path.read_text() == text
