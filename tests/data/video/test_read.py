import signal
import sys
import tarfile
import tracemalloc
import wave
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from mev_wan.data import read_video, write_video
from mev_wan.data.video.decoding import video_seconds
from mev_wan.data.video.media import find_media
from mev_wan.errors import InputError

RAMP = list(range(0, 200, 10))


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "avi"])
def test_the_source_rate_is_honoured(tmp_path, encode, greys, suffix):
    path = encode(tmp_path / f"ramp.{suffix}", RAMP, fps=10)
    assert greys(read_video(path, fps=10)) == RAMP
    assert greys(read_video(path, fps=2)) == [20, 70, 120, 170]
    assert greys(read_video(path, fps=20)) == np.repeat(RAMP, 2).tolist()


@pytest.mark.parametrize("first", [0, 10_000])
@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_variable_rate_frames_are_picked_by_timestamp(tmp_path, encode, greys, first, suffix):
    stamps = [first + stamp for stamp in (0, 500, 520, 540, 800, 900)]
    path = encode(tmp_path / f"vfr.{suffix}", [10, 20, 30, 40, 50, 60], milliseconds=stamps)
    assert greys(read_video(path, fps=10))[:9] == [10] * 5 + [40] * 3 + [50]


def test_a_video_shorter_than_a_frame_gives_one(tmp_path, encode, greys):
    assert greys(read_video(encode(tmp_path / "a.mp4", [90], fps=60), fps=1)) == [90]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_frames_come_upright(tmp_path, encode, turns, mirrored):
    stored = np.kron([[20, 60, 100], [140, 180, 220]], np.ones((16, 16)))[..., None].repeat(3, 2).astype(np.uint8)
    path = encode(tmp_path / "a.mp4", [stored], setup=lambda s: s.set_display_rotation(90 * turns, hflip=mirrored))
    shown = np.rot90(stored, turns)[:, :: -1 if mirrored else 1]
    np.testing.assert_allclose(read_video(path, fps=10)[0], shown, atol=4)


@pytest.mark.parametrize(("degrees", "shape"), [(0, (32, 96)), (90, (96, 32))])
def test_pixels_come_square(tmp_path, encode, degrees, shape):
    def anamorphic(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        stream.set_display_rotation(degrees)

    assert read_video(encode(tmp_path / "a.mp4", [90], setup=anamorphic)).shape[1:3] == shape


@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize(("tag", "kr", "kb"), [(1, 0.2126, 0.0722), (6, 0.299, 0.114), (9, 0.2627, 0.0593)])
def test_the_colour_matrix_and_range_are_honoured(tmp_path, encode, tag, kr, kb, full_range):
    r, g, b = rgb = np.array([220, 60, 30])
    y = kr * r + (1 - kr - kb) * g + kb * b
    u, v = (b - y) / (2 - 2 * kb), (r - y) / (2 - 2 * kr)
    if not full_range:
        y, u, v = 16 + y * 219 / 255, u * 224 / 255, v * 224 / 255
    planes = np.repeat(np.round([y, 128 + u, 128 + v]), [1024, 256, 256]).astype(np.uint8).reshape(48, 32)

    def tagged(stream):
        stream.codec_context.colorspace, stream.codec_context.color_range = tag, 2 if full_range else 1

    path = encode(tmp_path / "a.mp4", [av.VideoFrame.from_ndarray(planes, "yuv420p")], setup=tagged)
    np.testing.assert_allclose(read_video(path).mean(axis=(0, 1, 2)), rgb, atol=2)


def flat_frame(y, u, v):
    planes = np.repeat(np.round([y, u, v]), [1024, 256, 256]).astype(np.uint8).reshape(48, 32)
    return av.VideoFrame.from_ndarray(planes, "yuv420p")


def test_ycgco_is_converted_and_a_matrix_that_cannot_be_is_named(tmp_path, encode):
    r, g, b = rgb = np.array([220, 60, 30])
    y, cg, co = (r + 2 * g + b) / 4, (2 * g - r - b) / 4, (r - b) / 2  # ITU-T H.273
    frame = flat_frame(16 + y * 219 / 255, 128 + cg * 224 / 255, 128 + co * 224 / 255)
    path = encode(tmp_path / "a.mp4", [frame], setup=lambda stream: setattr(stream.codec_context, "colorspace", 8))
    np.testing.assert_allclose(read_video(path).mean(axis=(0, 1, 2)), rgb, atol=3)
    encode(path, [frame], setup=lambda stream: setattr(stream.codec_context, "colorspace", 14))
    with pytest.raises(InputError, match=r"a\.mp4: its colours .* cannot be converted"):
        read_video(path)


def test_an_interlaced_frame_shows_one_moment(tmp_path, encode):
    def interlaced(stream):
        stream.codec_context.options = {"qp": "4", "x264-params": "tff=1"}

    combed = np.full((32, 48, 3), 40, np.uint8)
    combed[1::2] = 200
    frames = read_video(encode(tmp_path / "a.mp4", [combed], setup=interlaced), fps=10)
    assert frames.shape == (1, 32, 48, 3)
    np.testing.assert_allclose(frames, 40, atol=4)


def test_animated_webp_is_read_or_named(tmp_path, greys):
    dark, light = (Image.new("L", (16, 16), level) for level in (20, 200))
    dark.save(tmp_path / "a.webp", save_all=True, append_images=[light], duration=200, lossless=True)
    if "webp_anim" in av.codecs_available:  # from FFmpeg 9
        assert greys(read_video(tmp_path / "a.webp", fps=10)) == [20, 20, 200, 200]
    else:
        with pytest.raises(InputError, match=r"a\.webp: animated WebP is not supported"):
            read_video(tmp_path / "a.webp")


def test_a_tar_member_reads_like_its_file(tmp_path, encode, greys):
    with tarfile.open(tmp_path / "s.tar", "w") as shard:
        shard.add(encode(tmp_path / "a.mp4", [50]), "a.mp4")
        shard.add(encode(tmp_path / "b.mp4", RAMP), "./clips/b.mp4")
        (tmp_path / "link.mp4").hardlink_to(tmp_path / "b.mp4")
        shard.add(tmp_path / "link.mp4", "link.mp4")
    for member in ("clips/b.mp4", "link.mp4"):
        assert greys(read_video(f"{tmp_path}/s.tar::{member}", fps=10)) == RAMP
    with pytest.raises(InputError, match=r"s\.tar::c\.mp4: the shard has no such member"):
        read_video(f"{tmp_path}/s.tar::c.mp4")


def test_memory_follows_the_frames_asked_for(tmp_path, encode):
    path = encode(tmp_path / "long.mp4", [np.zeros((128, 128, 3), np.uint8)] * 300, fps=100)
    tracemalloc.start()
    frames = read_video(path, fps=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(frames) == 3
    assert peak < 20 * frames[0].nbytes


@pytest.mark.parametrize(("name", "options"), [("a.mp4", None), ("a.mp4", {"movflags": "faststart"}), ("a.mkv", None)])
def test_a_truncated_file_is_refused(tmp_path, encode, noise, name, options):
    path = encode(tmp_path / name, noise, options=options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=f"{name}: .*truncated"):
        read_video(path)


def test_damage_inside_a_frame_is_refused(tmp_path, encode, noise):
    path = encode(tmp_path / "a.mp4", noise)
    data = path.read_bytes()
    path.write_bytes(data[:3000] + bytes(500) + data[3500:])
    with pytest.raises(InputError, match=r"a\.mp4: corrupt"):
        read_video(path)


def test_frames_that_matroskas_demuxer_skips_are_missed(tmp_path, encode, noise):
    path = encode(tmp_path / "a.mkv", noise, setup=lambda stream: setattr(stream.codec_context, "gop_size", 10))
    with av.open(path) as container:
        position = list(container.demux())[14].pos
    data = path.read_bytes()
    path.write_bytes(data[: position - 3] + bytes(8) + data[position + 5 :])  # a block's header
    with pytest.raises(InputError, match=r"a\.mkv: corrupt: the frames from 1\.\d0 to .* s are missing"):
        read_video(path)


def test_what_is_not_a_video_is_named(tmp_path):
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "page.mp4").write_text("<html>Not found</html>")
    with wave.open(str(tmp_path / "sound.wav"), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(1600))
    causes = {"empty.mp4": "empty", "page.mp4": "not a video", "sound.wav": "no video", "gone.mp4": "cannot be read"}
    for name, cause in causes.items():
        with pytest.raises(InputError, match=f"{name}: .*{cause}"):
            read_video(tmp_path / name)


@pytest.mark.parametrize(
    ("pattern", "fps", "shape"),
    [
        ("*slow_motion*", 16, (8, 720, 1280)),
        ("*firstpts_10_sec*", 4, (16, 640, 1137)),  # stored 800 wide, with pixels of 1137:800
        ("*odd-dimensions*", 30, (30, 121, 161)),
        ("*increasing_timestamps*", 16, (80, 240, 320)),
    ],
)
def test_real_files(shared_data, pattern, fps, shape):
    (path,) = (shared_data / "videos").glob(pattern)
    assert read_video(path, fps).shape == (*shape, 3)


def test_a_real_reflected_file_is_its_stored_picture_transposed(shared_data):
    path = shared_data / "videos" / "sample_rotate_and_reflect.mp4"
    with av.open(path) as container:
        stored = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)][14]
    (frame,) = read_video(path, fps=1)
    assert frame.shape == (1080, 720, 3)
    assert abs(frame.astype(int) - stored.swapaxes(0, 1)).mean() < 2


def test_a_real_file_with_sound_only(shared_data):
    with pytest.raises(InputError, match=r"long_edit_list_audioonly\.mp4: has no video"):
        read_video(shared_data / "videos" / "long_edit_list_audioonly.mp4")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a timer's signal")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", ["a.mp4", "shard.tar::a.mp4"])
def test_ctrl_c_is_not_taken_for_damage(tmp_path, name):
    write_video(tmp_path / "a.mp4", np.zeros((3, 16, 16, 3), np.uint8), 16)
    with tarfile.open(tmp_path / "shard.tar", "w") as shard:
        shard.add(tmp_path / "a.mp4", "a.mp4")
    media = find_media(tmp_path / name)
    sent, caught = [], 0

    def interrupt(*_):
        sent.append(True)
        raise KeyboardInterrupt

    earlier = signal.signal(signal.SIGALRM, interrupt)
    try:
        for microseconds in range(10, 2010, 10):
            sent.clear()
            try:
                signal.setitimer(signal.ITIMER_REAL, microseconds / 1e6)
                while not sent:
                    video_seconds(media)
            except KeyboardInterrupt:
                caught += 1
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)
    assert caught > 150  # PyAV itself still drops a few


def test_a_tag_that_is_not_utf8_does_no_harm(tmp_path, encode, greys):
    path = encode(tmp_path / "a.mkv", [90], setup=lambda stream: stream.metadata.update(title="cafe"))
    path.write_bytes(path.read_bytes().replace(b"cafe", "café".encode("latin-1")))
    assert greys(read_video(path, fps=10)) == [90]
