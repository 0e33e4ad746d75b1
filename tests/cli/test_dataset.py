import json

import pytest

from mev_wan.cli import main


@pytest.fixture
def split(tmp_path):
    """Twenty pairs of identical videos, and one that is missing."""
    names = [f"{letter}{n}.mp4" for n in range(20) for letter in "ab"]
    for name in names:
        (tmp_path / name).write_text(name[1:])
    rows = "".join(f"{name},0,1,x\n" for name in [*names, "lost.mp4"])
    (tmp_path / "sheet.csv").write_text("video,start,end,caption\n" + rows)

    def run(*options):
        out = tmp_path / "splits.json"
        status = main(["dataset", "split", str(tmp_path / "sheet.csv"), "--out", str(out), *map(str, options)])
        return json.loads(out.read_text())["videos"] if status == 0 else out.exists()

    return run


def test_copies_share_a_split_and_leave_together(split, tmp_path, capsys):
    videos = split("--videos", tmp_path, "--fractions", 50, 0, 50)
    assert all(videos[f"a{n}.mp4"] == videos[f"b{n}.mp4"] for n in range(20))
    assert (len(videos), set(videos.values())) == (41, {"train", "test"})
    assert "take lost.mp4" in capsys.readouterr().err

    (tmp_path / "gone.txt").write_text("a3.mp4")
    assert split("--exclude", tmp_path / "gone.txt") == {id: s for id, s in videos.items() if id[1:] != "3.mp4"}
    assert "Excluded 2 of 41" in capsys.readouterr().out
    assert len(split()) == 39
    assert split("--restore", tmp_path / "gone.txt") == videos

    (tmp_path / "gone.txt").write_text("A4\nb44.mp4")
    assert split("--exclude", tmp_path / "gone.txt") is True
    assert "b44.mp4 matches no id" in capsys.readouterr().err
    assert videos.keys() - split().keys() == {"a4.mp4", "b4.mp4"}


def test_the_wrong_folder_writes_no_manifest(split, tmp_path, capsys):
    (tmp_path / "empty").mkdir()
    assert split("--videos", tmp_path / "empty") is False
    assert "none of the videos can be read" in capsys.readouterr().err
