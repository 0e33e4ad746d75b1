import hashlib
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import av
import numpy as np
import pytest

from mev_wan.data import EventRecord, Footage, Take, read_annotations, read_video
from mev_wan.data.footage import read_clips
from mev_wan.data.video import catalog, decoding
from mev_wan.data.video.media import find_media
from mev_wan.errors import InputError
from mev_wan.timeline import Event, Timeline
from tests.fixtures import delay_picture

FIRST, SECOND = list(range(0, 100, 10)), list(range(150, 250, 10))


def take_of(*events, id="take"):
    """Each event is (start, end, filename)."""
    pairs = [(Event("e", start, end), EventRecord(str(n), name)) for n, (start, end, name) in enumerate(events, 1)]
    return Take.from_events(id, "", pairs, {})


TAKE = take_of((5, 6, "a.mp4"), (6, 7, "b.mp4"))
TIMES = 5.05 + np.arange(20) / 10


def pack(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w", format=tarfile.GNU_FORMAT) as shard:
        for name, file in members.items():
            shard.add(file, name)
    return path


@pytest.fixture
def loose(tmp_path, encode):
    encode(tmp_path / "loose" / "a.mp4", FIRST)
    return encode(tmp_path / "loose" / "b.mp4", SECOND).parent


@pytest.fixture
def release(tmp_path, loose):
    """The metadata's names differ from the events' filenames, and both shards use the same one."""
    root = tmp_path / "release"
    pack(root / "videos" / "0.tar", {"clip.mp4": loose / "a.mp4", "b.mp4": loose / "a.mp4"})
    pack(root / "videos" / "1.tar", {"clip.mp4": loose / "b.mp4"})
    (root / "metadata").mkdir()
    rows = (
        "UUID,event_id,shard_path,tar_member\r\ntake,1,videos/0.tar,clip.mp4\r\n\r\ntake,2.0,videos/1.tar,clip.mp4\r\n"
    )
    (root / "metadata" / "events.csv").write_text(rows, encoding="utf-8-sig")
    return root


def test_every_layout_gives_the_same_frames_and_fingerprint(tmp_path, loose, release, greys):
    bare = pack(tmp_path / "bare" / "s.tar", {"./x/a.mp4": loose / "a.mp4", "b.mp4": loose / "b.mp4"}).parent
    unpacked = shutil.copytree(loose, release / "unpacked")
    for folder in (loose, release, release / "videos", bare, unpacked):
        assert greys(Footage(folder).read(TAKE, TIMES, 8, 8)) == FIRST + SECOND
        assert Footage(folder).fingerprint(TAKE) == Footage(loose).fingerprint(TAKE)


@pytest.mark.parametrize("delimiter", [b";", b"\t"])
def test_metadata_saved_by_a_spreadsheet(release, greys, delimiter):
    table = release / "metadata" / "events.csv"
    table.write_bytes(table.read_bytes().replace(b",", delimiter))
    assert greys(Footage(release).read(TAKE, TIMES, 8, 8)) == FIRST + SECOND


def test_the_fingerprint_follows_the_content(loose, encode):
    footage = Footage(loose)
    before = footage.fingerprint(TAKE)
    encode(loose / "b.mp4", SECOND[::-1])
    assert footage.fingerprint(TAKE) != before


def test_a_take_that_names_no_files_is_one_video(loose, greys):
    for take in (take_of((0.5, 1, None), id="b"), Take("b.mp4", Timeline("", [Event("e", 0.5, 1)]))):
        assert greys(Footage(loose).read(take, [0.05, 0.55, 0.55, 1.1], 8, 8)) == [150, 200, 200, 240]
        with pytest.raises(InputError, match=r"b\.mp4: lasts 1.00 s"):
            Footage(loose).read(take, [0.5, 3], 8, 8)


def test_gaps_hold_the_nearest_frame_and_overlaps_show_the_latest_starter(loose, greys):
    gap = take_of((1, 1.5, "a.mp4"), (3, 4, "b.mp4"))  # a.mp4 runs on past its event
    assert greys(Footage(loose).read(gap, [0, 1.5, 2.2, 2.3, 9], 8, 8)) == [0, 40, 40, 150, 240]
    nested = take_of((0, 1, "a.mp4"), (0.3, 0.5, "b.mp4"))
    assert greys(Footage(loose).read(nested, [0.25, 0.45, 0.55], 8, 8)) == [20, 160, 50]


def test_frames_are_scaled_to_cover_antialiased_and_centred(tmp_path, encode):
    wide = np.zeros((60, 180, 3), np.uint8)
    wide[:, 50:130:2] = 200  # stripes one pixel wide, only in the middle
    encode(tmp_path / "take.mp4", [wide])
    frames = Footage(tmp_path).read(take_of((0, 0.1, None)), [0], 12, 10)
    assert frames.shape == (1, 12, 10, 3)
    np.testing.assert_allclose(frames, 100, atol=12)


def test_threads_share_one_index_and_each_file_is_decoded_once(release, greys, monkeypatch):
    monkeypatch.setattr(catalog, "index_shard", indexed := Mock(wraps=catalog.index_shard))
    monkeypatch.setattr(decoding, "open_video", opened := Mock(wraps=decoding.open_video))
    footage = Footage(release)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: greys(footage.read(TAKE, TIMES, 8, 8)), range(8)))
    assert results == [FIRST + SECOND] * 8
    assert (len(indexed.call_args_list), len(opened.call_args_list)) == (2, 16)


def test_damaged_shards_cost_only_their_damaged_members(tmp_path, loose, greys):
    shard = pack(tmp_path / "v" / "1.tar", dict.fromkeys(["lost.mp4", "good.mp4", "cut.mp4"], loose / "a.mp4"))
    with tarfile.open(shard) as index:
        cut = index.getmember("cut.mp4").offset_data + 100
    shard.write_bytes(b"x" * 512 + shard.read_bytes()[512:cut])
    (shard.parent / "0.tar").write_bytes(b"not a tar" * 200)
    footage = Footage(shard.parent)
    assert greys(footage.read(take_of((0, 1, "good.mp4")), [0.55], 8, 8)) == [50]
    with pytest.raises(InputError, match=r"no video named lost\.mp4; 0\.tar is empty, damaged"):
        footage.read(take_of((0, 1, "lost.mp4")), [0.5], 8, 8)
    with pytest.raises(InputError, match=r"1\.tar::cut\.mp4: truncated"):
        footage.fingerprint(take_of((0, 1, "cut.mp4")))


@pytest.mark.parametrize(
    ("events", "times", "cause"),
    [
        ([(0, 1, "gone.mp4")], [0], "no video named gone.mp4"),
        ([(0, 2, "a.mp4")], [0], "a.mp4: lasts 1.00 s, but its annotations need 2.00 s"),
        ([(0, 1, "a.mp4"), (1, 2, None)], [0], "names no file"),
        ([(0, 1, "a.mp4"), (1, 2, "a.mp4")], [0], "a file starts with its event"),
        ([(0, 1, "a.mp4")], [0.5, 0.1], "ascending"),
    ],
)
def test_footage_that_does_not_fit_is_refused(loose, events, times, cause):
    with pytest.raises(InputError, match=cause):
        Footage(loose).read(take_of(*events), times, 8, 8)


def test_an_ambiguous_name_or_a_missing_shard_is_refused(release):
    with pytest.raises(InputError, match=r"could be .*0\.tar::clip.mp4 or .*1\.tar::clip.mp4"):
        Footage(release).fingerprint(take_of((0, 1, "clip.mp4"), id="unlisted"))
    (release / "videos" / "1.tar").unlink()
    with pytest.raises(InputError, match=r"nor its shard, videos/1\.tar"):
        Footage(release).fingerprint(TAKE)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("uuid,event_id", "lacks tar_member"),
        ("uuid,event_id,tar_member\na,1,x\na,1,y", "line 3: .* listed twice"),
    ],
)
def test_broken_metadata_is_named(release, rows, cause):
    (release / "metadata" / "events.csv").write_text(rows)
    with pytest.raises(InputError, match=rf"events\.csv: .*{cause}"):
        Footage(release)


def test_the_mini_release_stitches_into_the_clip_it_was_cut_from(shared_data):
    take = read_annotations(shared_data / "mini_release" / "annotations" / "mev.json")[1]
    source = read_video(shared_data / "footage" / "bikes.mp4", fps=3)[:29].reshape(29, 17, 16, 40, 16, 3)
    stitched = Footage(shared_data / "mini_release").read(take, (np.arange(29) + 0.5) / 3, 17, 40)
    assert abs(stitched - source.mean(axis=(2, 4))).mean(axis=(1, 2, 3)).max() < 5


def test_a_whole_video_has_its_own_hash_and_may_serve_several_takes(loose):
    take = Take("b#2", Timeline("", [Event("e", 0, 1)]), fields={"source_video": "b"})
    assert Footage(loose).fingerprint(take) == hashlib.sha256((loose / "b.mp4").read_bytes()).hexdigest()


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "avi"])
def test_a_whole_videos_real_length_and_upright_size(tmp_path, encode, suffix):
    encode(tmp_path / f"take.{suffix}", FIRST + SECOND, setup=lambda stream: stream.set_display_rotation(90))
    take, footage = take_of((0, 9, None)), Footage(tmp_path)
    assert footage.seconds(take) == pytest.approx(2)
    assert footage.size(take) == ((48, 32) if suffix in ("mp4", "mkv") else (32, 48))  # the others store no rotation


@pytest.mark.parametrize(("pattern", "seconds"), [("*firstpts_10_sec*", 4), ("*odd-dim*", 1), ("*slow_motion*", 0.53)])
def test_real_files_lengths(shared_data, pattern, seconds):
    (path,) = (shared_data / "videos").glob(pattern)
    assert Footage(path.parent).seconds(take_of((0, 1, None), id=path.name)) == pytest.approx(seconds, abs=0.02)


@pytest.fixture
def decoded(monkeypatch):
    """Every frame that comes out of a decoder."""
    frames, original = [], decoding._frames
    monkeypatch.setattr(decoding, "_frames", lambda *given: (frames.append(f) or f for f in original(*given)))
    return frames


def long_video(encode, path, x264="keyint=20:scenecut=0", first=0):
    """30 s of drifting noise, so that no two frames are alike and x264 uses B-frames."""
    texture = np.random.default_rng(0).integers(0, 256, (32, 350, 3), dtype=np.uint8)

    def setup(stream):
        stream.codec_context.options = {"x264-params": x264}

    frames = [texture[:, n : n + 48].copy() for n in range(300)]
    encode(path, frames, milliseconds=[first + 100 * n for n in range(300)], setup=setup)
    return read_video(path, fps=10)


LATE = np.array([119, 120, 121, 200, 279, 281, 299])


@pytest.mark.parametrize("first", [0, 10_000])
@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_late_frames_are_reached_by_seeking(tmp_path, encode, decoded, suffix, first):
    every = long_video(encode, tmp_path / f"take.{suffix}", first=first)
    decoded.clear()
    assert np.array_equal(Footage(tmp_path).read(take_of((0, 30, None)), (LATE + 0.5) / 10, 32, 48), every[LATE])
    assert len(decoded) < 100


@pytest.mark.parametrize(
    ("suffix", "x264"), [("mp4", "keyint=20:open-gop=1"), ("mkv", "keyint=20:intra-refresh=1"), ("ts", "keyint=20")]
)
def test_files_that_are_hard_to_seek_in_give_the_same_frames(tmp_path, encode, suffix, x264):
    every = long_video(encode, tmp_path / f"take.{suffix}", x264)
    assert np.array_equal(Footage(tmp_path).read(take_of((0, 30, None)), (LATE + 0.5) / 10, 32, 48), every[LATE])


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_frames_are_picked_by_time_at_a_variable_rate(tmp_path, encode, suffix):
    rng = np.random.default_rng(0)
    texture, stamps = (
        rng.integers(0, 256, (32, 250, 3), dtype=np.uint8),
        rng.choice([10, 20, 90], 200).cumsum().tolist(),
    )
    frames = [texture[:, n : n + 48].copy() for n in range(200)]
    every = read_video(encode(tmp_path / f"take.{suffix}", frames, milliseconds=stamps), fps=200)
    picks = np.sort(rng.choice(len(every), 60))
    assert np.array_equal(Footage(tmp_path).read(take_of((0, 9, None)), (picks + 0.5) / 200, 32, 48), every[picks])


def test_a_seek_that_lands_too_late_is_not_believed(tmp_path, encode, monkeypatch):
    every = long_video(encode, tmp_path / "take.mp4")
    monkeypatch.setattr(decoding, "_REORDERING", -3.0)
    assert np.array_equal(Footage(tmp_path).read(take_of((0, 30, None)), [12.05], 32, 48), every[[120]])


@pytest.mark.parametrize(("frames_held", "passes"), [(30, 1), (20, 2), (1, 3)])
def test_clips_share_one_decoding_as_far_as_memory_allows(tmp_path, encode, decoded, monkeypatch, frames_held, passes):
    encode(tmp_path / "take.mp4", FIRST)
    take, footage = take_of((0, 1, None)), Footage(tmp_path)
    times = [np.linspace(start, 0.95, 10) for start in (0.35, 0.05, 0.25)]
    monkeypatch.setattr("mev_wan.data.footage.OPEN_PIXELS", frames_held * 8 * 8)
    result = dict(read_clips(footage, take, times, 8, 8))
    assert 10 * (passes - 1) < len(decoded) <= 10 * passes
    assert len({id(frames[-1]) for frames in result.values()}) == passes  # and converted once
    for index, wanted in enumerate(times):
        assert np.array_equal(result[index], footage.read(take, wanted, 8, 8))


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_times_are_a_players_where_the_picture_starts_after_the_sound(tmp_path, encode, greys, suffix):
    source = encode(tmp_path / "source.mp4", FIRST + SECOND)
    delay_picture(source, tmp_path / f"take.{suffix}", 1)
    footage, take = Footage(tmp_path), take_of((0, 3, None))
    assert greys(footage.read(take, [0.5, 1.05, 1.55, 2.95], 8, 8)) == [0, 0, 50, 240]
    assert footage.seconds(take) == pytest.approx(3, abs=0.03)
    assert footage.corrections(take)

    delay_picture(source, tmp_path / f"take.{suffix}", 0)  # the sound now leads by its encoder's padding alone
    assert footage.corrections(take) == []
    assert footage.seconds(take) == pytest.approx(2)


def test_seeking_keeps_a_players_clock(tmp_path, encode):
    every = long_video(encode, tmp_path / "source.mp4")
    delay_picture(tmp_path / "source.mp4", tmp_path / "take.mp4", 2)
    assert np.array_equal(Footage(tmp_path).read(take_of((0, 32, None)), (LATE + 20.5) / 10, 32, 48), every[LATE])


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_cut_copied_out_of_open_gop_h264_is_exact(tmp_path, encode, suffix):
    every = long_video(encode, tmp_path / "source.mp4", "keyint=20:scenecut=0:open-gop=1:b-adapt=0:bframes=3")
    with av.open(tmp_path / "source.mp4") as source, av.open(tmp_path / f"take.{suffix}", "w") as cut:
        stream = cut.add_stream_from_template(source.streams.video[0])
        packets = [packet for packet in source.demux() if packet.size]
        for packet in packets[[n for n, packet in enumerate(packets) if packet.is_keyframe][1] :]:
            packet.stream = stream
            cut.mux(packet)
    assert np.array_equal(read_video(tmp_path / f"take.{suffix}", fps=10)[-280:], every[20:])
    picks = LATE[:-1] - 20
    frames = Footage(tmp_path).read(take_of((0, 27, None)), (picks + 0.5) / 10, 32, 48)
    assert np.array_equal(frames, read_video(tmp_path / f"take.{suffix}", fps=10)[picks])


@pytest.mark.parametrize(
    ("name", "found"),
    [
        ("IMG_0001.mov", "day/IMG_0001.MOV"),
        ("img_0001", "day/IMG_0001.MOV"),
        ("Day\\IMG_0001", "day/IMG_0001.MOV"),
        ("clips/day/IMG_0001.MOV", "day/IMG_0001.MOV"),
        ("\u00e9t\u00e9.mp4", "e\u0301te\u0301.mp4"),
        ("a", "a.mp4"),
        ("A", "A.mp4"),
        ("00001", "00001.MTS"),
    ],
)
def test_a_video_is_found_as_people_spell_it(tmp_path, name, found):
    (tmp_path / "clips" / "day").mkdir(parents=True)
    for file in ("day/IMG_0001.MOV", "e\u0301te\u0301.mp4", "a.mp4", "A.mp4", "a.webp", "00001.MTS"):
        (tmp_path / "clips" / file).touch()
    footage = Footage(tmp_path / "clips")
    assert footage.media(take_of((0, 1, None), id=name))[0].path == tmp_path / "clips" / found
    for wrong, cause in (("a.MP4", "could be .*A.mp4 or .*a.mp4"), ("IMG_0001.mp4", "it has IMG_0001.MOV")):
        with pytest.raises(InputError, match=cause):
            footage.media(take_of((0, 1, None), id=wrong))


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi"])
def test_a_member_too_large_to_copy_reads_as_the_loose_file_does(tmp_path, encode, monkeypatch, suffix):
    video = encode(tmp_path / f"a{suffix}", FIRST)
    shard = pack(tmp_path / "s.tar", {"before": video, video.name: video, "after": video})
    monkeypatch.setattr("mev_wan.data.video.media.MAX_COPIED", 0)
    assert np.array_equal(read_video(f"{shard}::{video.name}"), read_video(video))
    assert find_media(f"{shard}::{video.name}").sha256() == hashlib.sha256(video.read_bytes()).hexdigest()
