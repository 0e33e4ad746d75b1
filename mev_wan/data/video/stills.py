"""Reading a still picture as a viewer shows it."""

import os
from functools import lru_cache
from pathlib import Path
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from mev_wan.data.video.colour import apply_profile, conversion, to_srgb
from mev_wan.data.video.media import Media
from mev_wan.errors import InputError
from mev_wan.files.layers import expanded

_KINDS = ("PNG", "JPEG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM")
_FORMATS = {suffix: kind for suffix, kind in Image.registered_extensions().items() if kind in _KINDS}


def read_picture(source: Any, size: tuple[int, int] | None = None) -> NDArray[np.uint8]:
    """uint8 [H,W,3] from a path, a PIL image or an array: sRGB, upright, and on white where it is transparent.

    It is scaled to cover `size` (height, width) and cropped at its centre, as clips are.
    """
    if isinstance(source, str | Path):
        path = expanded(source)
        try:
            # A stranger's timeline may name any path, so nothing is opened that is not named and stored as a picture.
            if path.suffix.lower() not in _FORMATS or (path.exists() and not path.is_file()):
                raise ValueError("a picture is a PNG, JPEG, WebP, AVIF, TIFF, BMP, GIF or PPM file")
            with Image.open(path, formats=sorted({*_FORMATS.values()})) as opened:
                image = _as_shown(opened, path)
        except (OSError, SyntaxError, ValueError, av.FFmpegError, Image.DecompressionBombError) as error:
            cause = getattr(error, "strerror", "") or error
            raise InputError(f"{source}: not a readable picture ({cause})") from None
    else:
        image = _as_shown(source if isinstance(source, Image.Image) else Image.fromarray(_as_bytes(source)))
    return np.array(ImageOps.fit(image, size[::-1]) if size else image)


def check_picture(source: Any) -> None:
    """Refuse what `read_picture` would. The studio plans after every edit, so an unchanged file is decoded once."""
    if isinstance(source, str | Path) and os.path.isfile(path := expanded(source)):  # noqa: PTH113 (it never raises)
        _check_version(source, Media(path.absolute()).stamp())
    else:
        read_picture(source)


@lru_cache(maxsize=4096)
def _check_version(source: str | Path, stamp: object) -> None:
    read_picture(source)


def _as_shown(source: Image.Image, path: Path | None = None) -> Image.Image:
    image = ImageOps.exif_transpose(source)
    if image.mode[0] in "IF":  # deep grey, which PIL would clip
        image = Image.fromarray(_grey_bytes(np.asarray(image), source))
    mode = "CMYK" if image.mode == "CMYK" else Image.getmodebase(image.mode).replace("P", "RGB")
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    image = apply_profile(image.convert(mode), profile := source.info.get("icc_profile"))
    if path and not profile and source.format in ("AVIF", "PNG"):
        with path.open("rb") as file, av.open(file, "r") as container:  # PIL does not read their colour tags
            codec = container.streams.video[0].codec_context
            if conversion(*(tags := (codec.color_primaries, codec.color_trc))):
                image = Image.fromarray(to_srgb(np.asarray(image) * np.uint16(257), *tags))
            elif abs(2.2 * (gamma := source.info.get("gamma") or 1 / 2.2) - 1) > 0.05 and "srgb" not in source.info:
                image = image.point(lambda level: round(255 * (level / 255) ** (1 / (2.2 * gamma))))
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha) if alpha else image


def _grey_bytes(values: np.ndarray, source: Image.Image) -> NDArray[np.uint8]:
    if source.mode == "F" and values.min() >= 0 and values.max() <= 1:
        return (values * 255).round().astype(np.uint8)
    if source.mode.startswith("I;16") or source.format in ("PNG", "PPM"):
        (bits,) = getattr(source, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, [16])  # a TIFF may have 12
        return (values >> (bits - 8)).astype(np.uint8)
    raise InputError(
        f"the picture's values run from {values.min():g} to {values.max():g}, and nothing says which is white; "
        "save it with 8 or 16 unsigned bits, or as floats in 0–1"
    )


def _as_bytes(source: Any) -> np.ndarray:
    array = np.asarray(source)
    if array.dtype.kind == "f" and array.size and array.min() >= 0 and array.max() <= 1:  # as the pipeline returns
        array = (array * 255).round().astype(np.uint8)
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] not in (3, 4) or not array.size:
        raise InputError(f"a picture or a frame is uint8 [H,W,3], or floats in 0–1, not {array.dtype} {[*array.shape]}")
    return array
