import numpy as np
import pytest
from PIL import Image, ImageDraw

from mev_wan.annotation.audit.frames import is_blank
from mev_wan.data import read_video
from tests.fixtures import SHARED


def test_what_any_two_videos_may_share_is_blank():
    black, rng = np.zeros((252, 448, 3), np.uint8), np.random.default_rng(0)
    card = Image.fromarray(black)
    ImageDraw.Draw(card).text((150, 110), "THE END", font_size=32)
    gradient = black + np.linspace(0, 255, 448).astype(np.uint8)[:, None]
    grainy = rng.normal(20, 8, black.shape).clip(0, 255).astype(np.uint8)
    assert all(map(is_blank, [black, black + 255, gradient, grainy, np.asarray(card)]))


@pytest.mark.skipif(not SHARED.is_dir(), reason="../shared/data is absent")
def test_dark_real_frames_are_not():
    night = read_video(SHARED / "videos" / "sample_android_slow_motion.mp4", 1)
    street = read_video(SHARED / "footage" / "bikes.mp4", 1)[1:]
    assert not any(map(is_blank, [*night, *street]))
