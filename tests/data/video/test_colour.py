import av
import numpy as np
import pytest

from mev_wan.data import read_video, write_video
from mev_wan.data.video.media import Media
from mev_wan.data.video.picture import corrections

SQUARE = np.full((64, 64, 3), 128, np.uint8)
SQUARE[20:44, 20:44] = 200, 60, 60
RGB_IN, RGB_OUT = "-f rawvideo -s 64x64 -pix_fmt rgb24 -i -", "-f rawvideo -pix_fmt rgb24 -"
PQ, HLG = 16, 18


def pixels(data):
    return np.frombuffer(data, np.uint8).reshape(64, 64, 3)


def colour_shift(frame):
    """How far the square's colour lies from its middle, in pixels."""
    redness = frame[..., 0].astype(float) - frame[..., 1]
    redness -= redness[0, 0]
    return abs((np.indices((64, 64)) * redness).sum((1, 2)) / redness.sum() - 31.5).max()


def test_written_colour_stays_in_place(tmp_path):
    frames = SQUARE[None]
    for _ in range(3):
        write_video(tmp_path / "a.mp4", frames, 16, crf=1)
        frames = read_video(tmp_path / "a.mp4")
    assert colour_shift(frames[0]) < 0.05


@pytest.mark.parametrize("filters", ["null", "zscale,format=gbrp"], ids=["ignoring the tag", "by the tag"])
def test_ffmpeg_shows_written_colour_in_place(tmp_path, ffmpeg, filters):
    write_video(tmp_path / "a.mp4", SQUARE[None], 16)
    shown = pixels(ffmpeg("-i", tmp_path / "a.mp4", "-vf", filters, RGB_OUT))
    assert colour_shift(shown) < 0.1
    np.testing.assert_allclose(shown[[4, 32], [4, 32]], SQUARE[[4, 32], [4, 32]], atol=3)


@pytest.mark.parametrize("siting", ["left", "center", "topleft", "top", "bottomleft", "bottom"])
def test_each_chroma_siting_is_honoured(tmp_path, ffmpeg, siting):
    options = f"-vf format=gbrp,zscale=m=709:r=tv:c={siting},format=yuv420p -chroma_sample_location {siting}"
    ffmpeg(RGB_IN, options, "-colorspace bt709 -crf 1", tmp_path / "a.mp4", data=SQUARE.tobytes())
    assert colour_shift(read_video(tmp_path / "a.mp4")[0]) < 0.05


def greys_in_hdr(path, encode, transfer, signals):
    def tagged(stream):
        codec = stream.codec_context
        codec.pix_fmt, codec.colorspace, codec.color_primaries, codec.color_trc = "yuv420p10le", 9, 9, transfer

    frames = [av.VideoFrame(32, 32, "yuv420p10le") for _ in signals]
    for frame, signal in zip(frames, signals, strict=True):
        for plane, level in zip(frame.planes, (round(64 + 876 * signal), 512, 512), strict=True):
            plane.update(np.full(plane.buffer_size // 2, level, "<u2").tobytes())
    return read_video(encode(path, frames, setup=tagged), fps=10).mean((1, 2, 3))


@pytest.mark.parametrize(("transfer", "white"), [(HLG, 0.75), (PQ, 0.58)])
def test_hdrs_highlights_roll_off(tmp_path, encode, transfer, white):
    """By ITU-R BT.2408, a grey card is 38% in both, and 26 cd/m² where white is 203: level 100 in sRGB."""
    black, card, *bright = greys_in_hdr(tmp_path / "a.mp4", encode, transfer, [0, 0.38, *np.linspace(white, 1, 6)])
    assert (black, card, bright[-1]) == pytest.approx((0, 100, 255), abs=2)
    assert bright[0] > 195 and np.diff(bright).min() >= 1
    assert corrections(Media(tmp_path / "a.mp4")) == ["tone map"]


@pytest.mark.parametrize("transfer", ["arib-std-b67", "smpte2084"])
def test_real_footage_in_hdr_looks_as_ffmpeg_tone_maps_it(tmp_path, ffmpeg, shared_data, transfer):
    to_hdr = f"zscale=tin=709:pin=709:min=709:t={transfer}:p=2020:m=2020_ncl:npl=600,format=yuv420p10le"
    source, path = shared_data / "footage" / "bigbuckbunny.mp4", tmp_path / "a.mp4"
    tags = f"-color_trc {transfer} -color_primaries bt2020 -colorspace bt2020nc"
    ffmpeg("-i", source, f"-an -frames 1 -vf scale=64:64,setsar=1,{to_hdr} -crf 1", tags, path)
    hable = "zscale=t=linear:npl=100,format=gbrpf32le,zscale=p=709,tonemap=hable:desat=0:peak=10,zscale=t=709"
    theirs, ours = pixels(ffmpeg("-i", path, f"-vf {hable},format=gbrp", RGB_OUT)), read_video(path)[0]
    assert abs(ours.astype(int) - theirs).mean() < 10
    assert (ours == 255).any(2).mean() < 0.001


@pytest.mark.parametrize("primaries", ["bt2020", "smpte432"])
def test_a_wide_gamut_is_converted(tmp_path, ffmpeg, primaries):
    convert = f"zscale=pin=709:tin=iec61966-2-1:p={primaries}:t=iec61966-2-1:m=709:r=tv"
    options = f"-vf format=gbrp,{convert},format=yuv444p10le -colorspace bt709 -color_primaries {primaries} -crf 1"
    ffmpeg(RGB_IN, options, tmp_path / "a.mp4", data=SQUARE.tobytes())
    np.testing.assert_allclose(read_video(tmp_path / "a.mp4")[0], SQUARE, atol=2)
    assert corrections(Media(tmp_path / "a.mp4")) == ["wide gamut"]
