import tracemalloc

import av
import numpy as np
import pytest
from scipy.signal import correlate

from mev_wan import Event, InputError
from mev_wan.data import read_video, write_video
from mev_wan.data.video.media import Media
from mev_wan.data.video.read import describe_video
from mev_wan.data.video.sound import RATE, SoundSpan
from mev_wan.data.video.write import encode_video
from tests.fixtures import delay_picture

PICTURE = "-f lavfi -i color=s=32x32:r=16:d=5"
CHIRP = "-f lavfi -i aevalsrc=0.5*sin(2*PI*(200+150*t)*t):s={rate}:d=5"  # no stretch of it looks like another


def chirp(times):
    return 0.5 * np.sin(2 * np.pi * (200 + 150 * times) * times)


def black(seconds):
    return np.zeros((round(16 * seconds), 32, 32, 3), np.uint8)


@pytest.fixture
def heard(ffmpeg):
    """What ffmpeg plays, in mono, from the file's time 0."""
    options = f"-af aresample={RATE}:async=1:first_pts=0:min_hard_comp=0.002 -ac 1 -f s16le -"
    return lambda path: np.frombuffer(ffmpeg("-i", path, options), "<i2") / 2**15


@pytest.fixture
def source(tmp_path, ffmpeg):
    ffmpeg(PICTURE, CHIRP.format(rate=RATE), "-b:a 160k", tmp_path / "source.mp4")
    return Media(tmp_path / "source.mp4")


def lag(sound, at, expected):
    """Seconds by which `expected` comes later than `at`."""
    return correlate(sound, expected, "valid").argmax() / RATE - at


@pytest.mark.parametrize(
    ("name", "rate", "options"),
    [
        ("a.mp4", 44_100, "-ac 2"),
        ("a.mp4", 48_000, "-ac 6"),
        ("a.mov", 96_000, "-ac 4 -c:a pcm_s24le"),
        ("a.mkv", 8_000, "-c:a pcm_s16le"),
        ("a.webm", 48_000, "-ac 2"),
        ("a.ts", 32_000, "-c:v libx264 -c:a aac"),
    ],
)
def test_sound_moves_with_its_span(tmp_path, ffmpeg, heard, name, rate, options):
    ffmpeg(PICTURE, CHIRP.format(rate=rate), options, tmp_path / name)
    media, out = Media(tmp_path / name), tmp_path / "out.mp4"
    encode_video(out, black(3), 16, sound=[SoundSpan(media, 3.5, 4.5, 1.75), SoundSpan(media, 0.5, 1.5, 0.25)])
    # FFmpeg makes room for these encoders' padding, by starting the sound or the picture later.
    sound, late = heard(out), {"a.ts": 0.032, "a.webm": -0.0065}.get(name, 0)
    for start, at in ((0.5, 0.25), (3.5, 1.75)):
        assert abs(lag(sound, at, chirp(start - late + np.arange(RATE) / RATE))) < 0.002
    assert abs(sound[np.r_[:10_000, 62_000:82_000, 134_000:144_000]]).max() < 0.002
    with av.open(out) as container:
        assert [stream.duration * stream.time_base for stream in container.streams] == [3, 3]


@pytest.mark.parametrize(("picture", "sound"), [(1, 0), (0, 1)])
def test_a_track_that_starts_late_keeps_its_place(tmp_path, ffmpeg, heard, source, picture, sound):
    inputs = [part for late in (picture, sound) for part in (f"-itsoffset {late} -i", source.path)]
    ffmpeg(*inputs, "-map 0:v -map 1:a -c copy", tmp_path / "late.mp4")
    encode_video(tmp_path / "out.mp4", black(2), 16, sound=[SoundSpan(Media(tmp_path / "late.mp4"), 0.5, 2.5, 0)])
    assert abs(lag(heard(tmp_path / "out.mp4"), 0.5, chirp(1 - sound + np.arange(RATE) / RATE))) < 0.002


def test_an_edit_list_is_honoured(tmp_path, ffmpeg, heard, source):
    ffmpeg("-ss 1.25 -i", source.path, "-c copy", tmp_path / "cut.mp4")
    encode_video(tmp_path / "out.mp4", black(3.75), 16, sound=[SoundSpan(Media(tmp_path / "cut.mp4"), 0, 3.75, 0)])
    assert abs(lag(heard(tmp_path / "out.mp4"), 0.5, chirp(1.75 + np.arange(RATE) / RATE))) < 0.002


def test_cuts_do_not_click_and_continuing_spans_have_none(tmp_path, heard, source):
    spans = [SoundSpan(source, 0.1013, 0.6, 0.1), SoundSpan(source, 0.2007, 0.5, 0.5987)]
    encode_video(tmp_path / "a.mp4", black(2), 16, sound=[*spans, SoundSpan(source, 0.5, 5, 0.898)])
    sound = heard(tmp_path / "a.mp4")
    assert abs(np.diff(sound, 2)).max() < 0.01  # a step would show at its full height, up to 1
    around = np.arange(-480, 480)
    np.testing.assert_allclose(sound[round(0.898 * RATE) + around], chirp(0.5 + around / RATE), atol=0.04)


def test_an_unmoved_track_is_copied_beside_the_same_picture_and_subtitles(tmp_path, heard, source):
    frames, events = np.random.default_rng(0).integers(0, 256, (80, 32, 32, 3), np.uint8), [Event("é", 1, 5)]
    spans = [SoundSpan(source, 0, 2, 0), SoundSpan(source, 2, 5, 2)]
    encode_video(tmp_path / "a.mp4", frames, 16, subtitles=events, sound=spans)
    write_video(tmp_path / "silent.mp4", frames, 16, subtitles=events)
    assert np.array_equal(heard(tmp_path / "a.mp4"), heard(source.path))
    assert np.array_equal(read_video(tmp_path / "a.mp4"), read_video(tmp_path / "silent.mp4"))
    with av.open(tmp_path / "a.mp4") as container:
        cues = [(p.pts * p.time_base, cue.dialogue) for p in container.demux(subtitles=0) for cue in p.decode()]
    assert [cue for cue in cues if cue[1]] == [(1, "é".encode())]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.mp4", "silent.mp4", "source.mp4"]


def test_ten_moves_neither_drift_nor_decay(tmp_path, heard, source):
    for number in range(10):
        start, at = (0, 0.3125) if number % 2 == 0 else (0.3125, 0)
        encode_video(tmp_path / f"{number}.mp4", black(1.5), 16, sound=[SoundSpan(source, start, start + 1, at)])
        source = Media(tmp_path / f"{number}.mp4")
    middle = np.arange(2000, RATE - 2000)
    assert np.std(heard(source.path)[middle] - chirp(middle / RATE)) < 0.01


def test_a_broken_packet_does_not_move_what_follows(tmp_path, heard, source):
    with av.open(source.path) as container:
        packet = list(container.demux(audio=0))[20]
    with source.path.open("rb+") as file:
        file.seek(packet.pos)
        file.write(b"\x55" * packet.size)
    encode_video(tmp_path / "a.mp4", black(2), 16, sound=[SoundSpan(source, 0, 2, 0)])
    assert abs(lag(heard(tmp_path / "a.mp4"), 0.75, chirp(0.75 + np.arange(RATE) / RATE))) < 0.002


def test_a_source_without_sound_gives_no_track(tmp_path):
    write_video(tmp_path / "a.mp4", black(1), 16)
    encode_video(tmp_path / "b.mp4", black(1), 16, sound=[SoundSpan(Media(tmp_path / "a.mp4"), 0, 1, 0)])
    assert (tmp_path / "b.mp4").read_bytes() == (tmp_path / "a.mp4").read_bytes()


@pytest.mark.parametrize("times", [[(1, 0, 0)], [(0, 1, -1)], [(0, 1, 0), (2, 3, 0.5)], [(0, np.nan, 0)]])
def test_bad_spans_are_refused_before_any_frame_is_asked_for(tmp_path, times):
    with pytest.raises(InputError, match="`sound`: the span at"):
        encode_video(tmp_path / "a.mp4", None, 16, sound=[SoundSpan(Media(tmp_path), *span) for span in times])


def test_memory_does_not_grow_with_the_track(tmp_path, source):
    tracemalloc.start()
    encode_video(tmp_path / "a.mp4", black(2), 1, sound=[SoundSpan(source, 0, 5, 25)])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32 * RATE * 4 / 3  # a third of the track as floats


def test_a_video_is_described_as_a_player_shows_it(tmp_path, encode):
    path = encode(tmp_path / "a.mp4", [90] * 20, setup=lambda stream: stream.set_display_rotation(90))
    assert describe_video(Media(path)) == pytest.approx((48, 32, 10, 2))
    assert describe_video(Media(delay_picture(path, tmp_path / "b.mp4", 1))).seconds == pytest.approx(3)
