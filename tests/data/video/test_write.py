import weakref

import av
import numpy as np
import pytest

from mev_wan.data import read_video, write_video
from mev_wan.data.video import write
from mev_wan.data.video.media import Media
from mev_wan.data.video.read import frames_at
from mev_wan.errors import InputError
from mev_wan.timeline import Event

BLACK = np.zeros((2, 32, 32, 3), np.uint8)


@pytest.mark.parametrize(("count", "fps"), [(1, 16), (2, 16), (8, 16), (49, 16), (81, 29.97), (5, 0.5)])
def test_frames_read_back_one_for_one(tmp_path, count, fps):
    colours = np.random.default_rng(0).integers(0, 256, (count, 1, 1, 3), dtype=np.uint8)
    frames = np.broadcast_to(colours, (count, 32, 32, 3))
    write_video(tmp_path / "new" / "a.mp4", frames, fps, crf=10)
    np.testing.assert_allclose(read_video(tmp_path / "new" / "a.mp4", fps), frames, atol=4)


def test_the_file_is_what_browsers_expect(tmp_path):
    path = tmp_path / "red.mp4"
    write_video(path, BLACK + np.uint8([255, 0, 0]), 16)
    with av.open(path) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.profile, codec.pix_fmt) == ("h264", "High", "yuv420p")
        assert (codec.colorspace, codec.color_primaries, codec.color_trc, codec.color_range) == (1, 1, 1, 1)
        yuv = [bytes(plane)[0] for plane in next(container.decode()).planes]
    np.testing.assert_allclose(yuv, [63, 102, 240], atol=1)  # red in limited-range BT.709
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((BLACK / 255, 16), "must be uint8"),
        ((BLACK[0], 16), "must be uint8"),
        ((BLACK[:0], 16), "must be uint8"),
        ((BLACK[:, :31], 16), "even height"),
        ((BLACK[None], 16), "must be uint8"),
        ((iter([]), 16), "at least one frame"),
        (([BLACK, BLACK[:, :16]], 16), "change size"),
        ((BLACK, 0), "fps"),
        ((BLACK, 16, 0), "crf"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, arguments, cause):
    with pytest.raises(InputError, match=rf"a\.mp4: .*{cause}"):
        write_video(tmp_path / "a.mp4", *arguments)


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(path, *_):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    (tmp_path / "a.mp4").write_bytes(b"old")
    monkeypatch.setattr(write, "_encode", fill_the_disk)
    with pytest.raises(InputError, match="No space left"):
        write_video(tmp_path / "a.mp4", BLACK, 16)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_pieces_give_the_same_file_and_are_not_kept(tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (13, 32, 32, 3), dtype=np.uint8)
    held = []

    def pieces():
        for part in np.split(frames, [1, 1, 3, 5, 7, 9]):
            assert sum(piece() is not None for piece in held) <= 3
            held.append(weakref.ref(copy := part.copy()))
            yield copy

    for name, given in {"whole": frames, "pieces": pieces(), "frames": list(frames)}.items():
        write_video(tmp_path / f"{name}.mp4", given, 16)
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1


def test_an_interrupted_stream_leaves_nothing(tmp_path):
    def pieces():
        yield BLACK
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_video(tmp_path / "a.mp4", pieces(), 16)
    assert not list(tmp_path.iterdir())


def test_subtitles_are_a_track_of_the_file(tmp_path):
    events = [Event("é", 0, 0.5), Event("b", 0.25, 0.5), Event("c", 0.75, 1)]
    write_video(tmp_path / "a.mp4", [BLACK] * 8, 16, subtitles=events)
    with av.open(tmp_path / "a.mp4") as container:
        track = container.streams.subtitles[0]
        cues = [(p.pts * p.time_base, cue.dialogue.decode()) for p in container.demux(track) for cue in p.decode()]
    assert [cue for cue in cues if cue[1]] == [(0, "é"), (0.25, "é\nb"), (0.75, "c")]
    assert len(read_video(tmp_path / "a.mp4", 16)) == 16


def test_frames_edited_after_reading_are_written_as_edited(tmp_path):
    write_video(tmp_path / "a.mp4", BLACK, 16)
    (frame,) = frames_at(Media(tmp_path / "a.mp4"), [0])
    frame[:] = 200
    write_video(tmp_path / "b.mp4", [frame], 16)
    np.testing.assert_allclose(read_video(tmp_path / "b.mp4"), 200, atol=2)


@pytest.mark.parametrize("size", [(32, 32), (400, 16)])
def test_the_same_frames_give_the_same_bytes(tmp_path, size):
    frames = np.random.default_rng(0).integers(0, 256, (30, *size, 3), dtype=np.uint8)
    for number in range(5):
        write_video(tmp_path / f"{number}.mp4", frames, 16)
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1
