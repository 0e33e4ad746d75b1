"""HDR, wide gamuts and ICC profiles, converted to the sRGB that models and ordinary screens expect."""

import io
from contextlib import suppress
from functools import cache

import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc
from numpy.typing import NDArray
from PIL import Image, ImageCms

_PQ, _HLG = ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67
_WHITE = 203  # cd/m² of diffuse white in HDR (ITU-R BT.2408), which is 1 in linear light here
_PEAKS: dict[int, float] = {_PQ: 10_000 / _WHITE, _HLG: 1000 / _WHITE}
_KNEE = 0.18  # light up to middle grey is kept as it is
_BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_FROM_BT2020 = [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
_FROM_P3 = [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]]
_TO_BT709: dict[int, list[list[float]]] = {
    ColorPrimaries.BT2020: _FROM_BT2020,
    ColorPrimaries.SMPTE431: _FROM_P3,
    ColorPrimaries.SMPTE432: _FROM_P3,
}
_TOP = 2**16 - 1


def conversion(primaries: int, transfer: int) -> str | None:
    """A name for what `to_srgb` does to pixels with these tags, or None if they do not need it."""
    return "tone map" if transfer in _PEAKS else "wide gamut" if primaries in _TO_BT709 else None


def to_srgb(signal: NDArray[np.uint16], primaries: int, transfer: int) -> NDArray[np.uint8]:
    """RGB [H,W,3]. HDR's highlights roll off along a fixed curve, so brightness never varies with the frame."""
    light = _linear_table(transfer).take(signal.reshape(-1, 3).T)
    if transfer == _HLG:  # its system gamma, 1.2 on a display of 1,000 cd/m²
        light *= _PEAKS[_HLG] * (_BT2020_LUMINANCE @ light) ** 0.2
    if primaries != ColorPrimaries.BT709:
        light = np.array(_TO_BT709.get(primaries, _FROM_BT2020), np.float32) @ light
    if peak := _PEAKS.get(transfer):
        # Reinhard's curve, from the knee to white at the peak. One gain for all three channels keeps the hue.
        brightest = light.max(axis=0).clip(min=_KNEE)
        above, span = (brightest - _KNEE) / (1 - _KNEE), (peak - _KNEE) / (1 - _KNEE)
        light *= (_KNEE + (1 - _KNEE) * above * (1 + above / span**2) / (1 + above)) / brightest
    return np.stack(list(_srgb_table().take((light * _TOP).astype(np.int32), mode="clip")), -1).reshape(signal.shape)


@cache
def _linear_table(transfer: int) -> NDArray[np.float32]:
    """The light for each 16-bit signal, by ITU-R BT.2100. Other video takes sRGB's curve, as in browsers."""
    x = np.linspace(0, 1, _TOP + 1)
    if transfer == _PQ:
        root = x ** (32 / 2523)
        light = _PEAKS[_PQ] * ((root - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * root)) ** (8192 / 1305)
    elif transfer == _HLG:
        light = np.where(x <= 0.5, x**2 / 3, (np.exp((x - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    else:
        light = np.where(x <= 0.04045, x / 12.92, ((x + 0.055) / 1.055) ** 2.4)
    return light.astype(np.float32)


@cache
def _srgb_table() -> NDArray[np.uint8]:
    """The sRGB level for each 16-bit light."""
    levels = np.interp(np.linspace(0, 1, _TOP + 1), _linear_table(ColorTrc.BT709), np.linspace(0, 255, _TOP + 1))
    return levels.round().astype(np.uint8)


def apply_profile(image: Image.Image, profile: bytes | None) -> Image.Image:
    """An RGB, grey or CMYK image in sRGB. As in viewers, a profile that is broken or for another mode is ignored."""
    if profile:
        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    return image.convert("RGB")
