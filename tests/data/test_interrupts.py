import signal
import sys
import tarfile

import numpy as np
import pytest

from mev_wan.data import write_video
from mev_wan.data.decoding import video_seconds
from mev_wan.data.media import find_media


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
