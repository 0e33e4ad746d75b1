import csv
import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mev_wan.data import Take, read_annotations, write_annotations
from mev_wan.timeline import Event, Timeline

SUFFIXES = ["json", "csv", "parquet"]

texts = st.text("=+-@'\",; \n\r\ta1é", max_size=5) | st.sampled_from(["True", "007", "1,234", "```"])
values = st.recursive(
    texts | st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.just("\ud83d"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=3,
)
keys = st.sampled_from(
    "has_animal focus_object background video start name global_x vbench_x extra_json event_extra_json a-b =c".split()  # noqa: SIM905
)
others = st.dictionaries(keys, values, max_size=4)


@st.composite
def videos(draw):
    events = [
        draw(others)
        | {"event_id": draw(st.sampled_from([n, f"e{n}"])), "start_time": n, "end_time": n + 1.234}
        | {"caption": draw(texts.filter(str.strip)), "vbench_scores": draw(others)}
        for n in range(draw(st.integers(1, 3)))
    ]
    prompt = draw(others) | {"short_caption": draw(texts)}
    return draw(others) | {"uuid": draw(st.sampled_from(["v", "=v", "007"])), "global_prompt": prompt, "events": events}


@pytest.mark.parametrize("suffix", SUFFIXES)
@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(video=videos())
def test_any_entry_survives(tmp_path_factory, suffix, video):
    folder = tmp_path_factory.mktemp("trip")
    (folder / "given.json").write_text(json.dumps(document := {"total_videos": 1, "videos": [video]}))
    write_annotations(folder / f"between.{suffix}", read_annotations(folder / "given.json"))
    write_annotations(folder / "back.json", read_annotations(folder / f"between.{suffix}"))
    assert json.loads((folder / "back.json").read_bytes()) == document


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("name", ["mev/annotations.json", "mini_release/annotations/mev.json"])
def test_real_files_survive(shared_data, tmp_path, name, suffix):
    write_annotations(tmp_path / f"between.{suffix}", read_annotations(shared_data / name))
    write_annotations(tmp_path / "back.json", read_annotations(tmp_path / f"between.{suffix}"))
    assert json.loads((tmp_path / "back.json").read_bytes()) == json.loads((shared_data / name).read_bytes())


def test_no_cell_is_a_formula(tmp_path):
    captions = ["=1+1", "+a", "-b", "@c", "'=d", "'e"]
    take = Take("=v", Timeline("=p", [Event(caption, n, n + 1) for n, caption in enumerate(captions)]))
    write_annotations(tmp_path / "a.csv", [take])
    with (tmp_path / "a.csv").open(encoding="utf-8-sig") as file:
        assert not any(cell.startswith(tuple("=+-@")) for row in csv.reader(file) for cell in row)
    assert [(back.id, back.timeline) for back in read_annotations(tmp_path / "a.csv")] == [(take.id, take.timeline)]


def test_an_edited_take_wins_over_its_entry(tmp_path):
    event = {"start_time": 0, "end_time": 2, "duration": 2, "caption": "old", "focus_object": "kept"}
    video = {"uuid": "v", "total_events": 2, "global_prompt": {"theme": "T"}, "events": [event, {}]}
    (path := tmp_path / "a.json").write_text(json.dumps({"videos": [video]}))
    (take,) = read_annotations(path)
    write_annotations(path, [replace(take, id="w", timeline=Timeline("P", [Event("new", 0, 1)]))])
    events = [event | {"end_time": 1, "duration": 1, "caption": "new"}]
    prompt = {"theme": "T", "short_caption": "P"}
    assert json.loads(path.read_text())["videos"] == [
        {"uuid": "w", "total_events": 1, "global_prompt": prompt, "events": events}
    ]
