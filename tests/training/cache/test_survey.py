import numpy as np

from mev_wan.data import Footage, write_video
from mev_wan.data.video import media
from mev_wan.training.cache.manifest import read_manifest
from tests.fixtures import delay_picture


def test_only_a_late_picture_is_encoded_again_in_a_cache_that_counted_from_first_frames(
    cli, stock_folder, tmp_path, monkeypatch
):
    write_video(tmp_path / "plain.mp4", np.random.default_rng(0).integers(0, 256, (16, 32, 32, 3), np.uint8), 8)
    delay_picture(tmp_path / "plain.mp4", tmp_path / "late.mp4", 1)
    rows = [f"{video},{start},{start + 1},a" for video in ("plain", "late") for start in (0, 1)]
    (tmp_path / "e.csv").write_text("\n".join(rows))
    cache = tmp_path / "cache"

    def prepare():
        size = ("--height", 32, "--width", 32, "--num-frames", 9)
        cli("prepare", tmp_path / "e.csv", "--videos", tmp_path, "--model", stock_folder, "--out", cache, *size)
        return {sample.take: sample.latents for sample in read_manifest(cache).samples}

    with monkeypatch.context() as patch:
        patch.setattr(Footage, "corrections", lambda *_: [])
        patch.setattr(media, "READER_VERSION", 1)
        before = prepare()
    after = prepare()
    assert (after["plain"] == before["plain"], after["late"] == before["late"]) == (True, False)
