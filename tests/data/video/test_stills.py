import struct
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from mev_wan import InputError
from mev_wan.data import read_video
from mev_wan.data.video.stills import read_picture

SIZE = 16, 16
TILED = Path(__file__).with_name("tiled.avif")  # four flat quarters, by `avifenc --grid 2x2`
D50 = 0.9642, 1, 0.8249
# Each space's red, green and blue in XYZ, adapted to D50.
SRGB = [[0.4361, 0.2225, 0.0139], [0.3851, 0.7169, 0.0971], [0.1431, 0.0606, 0.7141]]
ADOBE_RGB = [[0.6097, 0.3111, 0.0195], [0.2053, 0.6257, 0.0609], [0.1492, 0.0632, 0.7446]]
PROPHOTO = [[0.7977, 0.2880, 0], [0.1352, 0.7119, 0], [0.0313, 0.0001, 0.8249]]
DISPLAY_P3 = [[0.5151, 0.2412, -0.0011], [0.2920, 0.6922, 0.0419], [0.1571, 0.0666, 0.7841]]


def fixed(*values):
    return struct.pack(f">{len(values)}i", *(round(value * 65536) for value in values))


def profile(space, tags, connection=b"XYZ "):
    """An ICC version 2 profile."""
    table, body, start = struct.pack(">I", len(tags)), b"", 132 + 12 * len(tags)
    for name, data in tags.items():
        table += name + struct.pack(">II", start + len(body), len(data))
        body += data + bytes(-len(data) % 4)
    head = struct.pack(">I4xI4s4s4s12x4s28x", start + len(body), 0x02100000, b"scnr", space, connection, b"acsp")
    return (head + fixed(*D50)).ljust(128, b"\0") + table + body


def curve(gamma):
    return b"curv" + struct.pack(">4xIH", 1, round(gamma * 256))


def rgb_profile(primaries, gamma):
    tags = {b"%cXYZ" % name: b"XYZ " + bytes(4) + fixed(*xyz) for name, xyz in zip(b"rgb", primaries, strict=True)}
    return profile(b"RGB ", tags | {b"%cTRC" % name: curve(gamma) for name in b"rgb"})


def srgb_level(light):
    return 255 * np.where(light < 0.0031308, 12.92 * light, 1.055 * np.clip(light, 0, 1) ** (1 / 2.4) - 0.055)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif", "a.webp", "a.avif"])
@pytest.mark.parametrize(("primaries", "gamma"), [(ADOBE_RGB, 2.2), (PROPHOTO, 1.8), (DISPLAY_P3, 2.2)])
def test_an_rgb_profile_is_applied(tmp_path, name, primaries, gamma):
    colour = 140, 90, 60
    quality = {} if name == "a.tif" else {"quality": 100}
    Image.new("RGB", SIZE, colour).save(tmp_path / name, icc_profile=rgb_profile(primaries, gamma), **quality)
    shown = srgb_level((np.array(colour) / 255) ** gamma @ primaries @ np.linalg.inv(SRGB))
    np.testing.assert_allclose(read_picture(tmp_path / name, SIZE)[8, 8], shown, atol=3)
    if name == "a.png" and av.__version__.startswith("18."):  # which would crash
        with pytest.raises(InputError, match="needs PyAV 19"):
            read_video(tmp_path / name)
    elif name in ("a.png", "a.jpg"):
        np.testing.assert_allclose(read_video(tmp_path / name)[0, 8, 8], shown, atol=3)


def test_grey_and_cmyk_profiles_are_applied(tmp_path):
    Image.new("LA", SIZE, (64, 255)).save(tmp_path / "a.png", icc_profile=profile(b"GRAY", {b"kTRC": curve(1)}))
    np.testing.assert_allclose(read_picture(tmp_path / "a.png", SIZE), srgb_level(64 / 255), atol=1)

    # A press on which any ink prints the neutral L* = 50, which is level 119.
    ramp, corners = bytes(range(256)), bytes([255, 128, 128] + [128, 128, 128] * 15)
    table = b"mft1" + struct.pack(">4x3Bx", 4, 3, 2) + fixed(*np.eye(3).flat) + ramp * 4 + corners + ramp * 3
    press = profile(b"CMYK", {b"A2B0": table}, b"Lab ")
    Image.new("CMYK", SIZE, (0, 255, 0, 0)).save(tmp_path / "a.tif", icc_profile=press)
    shown = read_picture(tmp_path / "a.tif", SIZE)
    assert np.ptp(shown) <= 1 and shown.max() <= 120  # black point compensation may darken it


@pytest.mark.parametrize("icc", [b"nonsense", profile(b"GRAY", {b"kTRC": curve(1)})], ids=["broken", "for grey"])
def test_a_profile_that_cannot_apply_is_ignored(tmp_path, icc):
    Image.new("RGB", SIZE, (200, 60, 50)).save(tmp_path / "a.png", icc_profile=icc)
    assert read_picture(tmp_path / "a.png", SIZE)[0, 0].tolist() == [200, 60, 50]


@pytest.mark.parametrize(
    ("chunk", "shown"),  # as Chromium shows them
    [((b"cICP", bytes([12, 13, 0, 1])), [217, 42, 37]), ((b"gAMA", (100_000).to_bytes(4)), [229, 133, 122])],
    ids=["Display P3", "linear"],
)
def test_colour_tags_are_applied(tmp_path, chunk, shown):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(*chunk)
    Image.new("RGB", SIZE, (200, 60, 50)).save(tmp_path / "a.png", pnginfo=chunks)
    np.testing.assert_allclose(read_picture(tmp_path / "a.png", SIZE)[0, 0], shown, atol=2)


@pytest.mark.parametrize(
    ("name", "value"),
    [("a.tif", np.float32(0.4)), *((name, np.uint16(102 * 257)) for name in ("a.tif", "a.png", "a.pgm"))],
)
def test_deep_grey_keeps_its_level(tmp_path, name, value):
    Image.fromarray(np.full(SIZE, value)).save(tmp_path / name)
    assert (read_picture(tmp_path / name, SIZE) == 102).all()


@pytest.mark.parametrize("value", [np.int32(200), np.int32(2**30), np.float32(200), np.float32("nan")])
def test_values_with_no_known_white_are_refused(tmp_path, value):
    Image.fromarray(np.full(SIZE, value)).save(tmp_path / "a.tif")
    with pytest.raises(InputError, match=r"a\.tif: .*which is white"):
        read_picture(tmp_path / "a.tif", SIZE)


def test_a_tiled_picture_is_read_whole_and_is_no_video():
    quarters = [[[200, 60, 50], [50, 200, 60]], [[60, 50, 200], [200, 200, 200]]]
    np.testing.assert_allclose(read_picture(TILED, SIZE)[4::8, 4::8], quarters, atol=5)
    with pytest.raises(InputError, match=r"tiled\.avif: it is a picture stored in tiles"):
        read_video(TILED)


def test_an_animated_avif_is_a_video_and_not_its_still(tmp_path, greys):
    dark, light = (Image.new("RGB", SIZE, (level,) * 3) for level in (20, 200))
    dark.save(tmp_path / "a.avif", save_all=True, append_images=[light], duration=200)
    assert greys(read_video(tmp_path / "a.avif", fps=10)) == [20, 20, 200, 200]


def test_a_picture_is_upright_cropped_and_opaque(tmp_path):
    pixels = np.zeros((64, 16, 3), np.uint8)
    pixels[16:48, :8] = 255  # on its side: upright, the top half of the middle is white
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(pixels).save(tmp_path / "phone.png", exif=exif)
    fitted = read_picture(tmp_path / "phone.png", SIZE)
    assert (fitted[:8].min(), fitted[8:].max()) == (255, 0)
    assert read_picture(Image.new("RGBA", (4, 4), (9, 9, 9, 0)), SIZE).min() == 255
    assert read_picture(Image.new("I;16", (4, 4), 128 << 8), SIZE).max() == 128
    assert read_picture(np.full((4, 4, 3), 0.2), SIZE).max() == 51
    (tmp_path / "notes.png").write_text("a ball")
    for bad in (tmp_path / "notes.png", tmp_path / "missing.png", np.zeros((3, 16, 16), np.uint8), {}):
        with pytest.raises(InputError, match="picture"):
            read_picture(bad, SIZE)
