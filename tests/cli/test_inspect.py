import json
import subprocess
import sys

import pytest
from PIL import Image

from mev_wan.cli import main

SHEET = """video,start,end,caption,prompt,has_animal,camera_motion_label,vbench_flicker
a,0,2,one two,a b c,True,static,1
a,1,4,one,a b c,False,pan-left,3
b,0,1,one two three,,,static,6
b,3,9,one two,,False,,10
b,9,8,reversed,,,,
"""


@pytest.fixture
def sheet(tmp_path):
    (tmp_path / "sheet.csv").write_text(SHEET)
    return str(tmp_path / "sheet.csv")


def test_figures_worked_out_by_hand(sheet, capsys):
    assert main(["inspect", sheet, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert [found[key] for key in ("takes", "events", "takes_with_overlaps", "takes_with_gaps")] == [2, 4, 1, 1]
    assert found["hours"] == pytest.approx(13 / 3600)
    assert [found["event_seconds"][key] for key in ("min", "median", "mean", "max")] == [1, 2.5, 3, 6]
    assert found["takes_by_event_count"] == {"2": 2}
    assert {name: words["mean"] for name, words in found["caption_words"].items()} == {"event": 2, "short": 3}
    assert found["camera_labels"] == {"static": 2, "pan-left": 1}
    assert found["attributes"] == {"has_animal": {"events": 1, "labelled": 3, "share": 1 / 3}}
    variances = {"variance_within_videos": 2.5, "variance_between_videos": 9}
    assert found["scores"] == {"flicker": {"events": 4, "mean": 5} | variances}
    assert [skip["place"] for skip in found["skipped"]] == [f"{sheet}: line 6 (b)"]


def test_tables_and_the_picture(sheet, tmp_path, capsys):
    assert main(["inspect", sheet, "--plot", str(tmp_path / "new" / "a.png")]) == 0
    out, err = capsys.readouterr()
    assert out.startswith("2 takes, 4 events, 13 seconds")
    assert ["has_animal", "1", "33.3%"] in [line.replace("│", " ").split() for line in out.splitlines()]
    assert "line 6 (b): the end" in err
    assert (76, 146, 195) in {
        colour for _, colour in Image.open(tmp_path / "new" / "a.png").convert("RGB").getcolors(1 << 20)
    }


def test_nothing_usable_is_an_error(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("video,start,end,caption\nv,2,1,a")
    assert main(["inspect", str(tmp_path / "a.csv")]) == 1
    assert "line 2 (v): the end" in capsys.readouterr().err


def test_no_heavy_library_loads(sheet):
    code = (
        "import sys; from mev_wan.cli import main; main(); print({'torch', 'pyarrow', 'matplotlib'} & {*sys.modules})"
    )
    result = subprocess.run([sys.executable, "-c", code, "inspect", sheet], capture_output=True, text=True, check=True)
    assert result.stdout.endswith("set()\n")
