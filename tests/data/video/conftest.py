import shutil
import subprocess

import pytest


@pytest.fixture
def ffmpeg():
    """Run the ffmpeg program, and return its output. Strings are split into words, and paths are not."""
    if not shutil.which("ffmpeg"):
        pytest.skip("needs the ffmpeg program")

    def run(*parts, data=b""):
        words = [word for part in parts for word in (part.split() if isinstance(part, str) else [part])]
        return subprocess.run(["ffmpeg", "-v", "error", "-y", *words], input=data, stdout=-1, check=True).stdout

    return run
