from benchmarks.studies.ablations import DESIGNS, curve, table
from mev_wan.models.folder import ModelFolder
from mev_wan.toy.experiment import make_cache


def test_an_ablation_trains_is_judged_and_is_not_done_twice(tmp_path):
    nano = ModelFolder.find("nano")
    run = nano, make_cache(nano, tmp_path, 4, baselines=True), tmp_path / "run", DESIGNS["flat LoRA"], [1], 2
    first = curve(*run)
    assert 0.3 < first[1] < 1
    video = tmp_path / "run" / "at-1" / "videos" / "000.mp4"
    video.unlink()
    assert curve(*run) == first
    assert not video.exists()


def test_the_table_gives_means_and_ranges():
    lines = table({"a": [{1: 0.5, 2: 1}, {1: 0.7, 2: 0.8}]}, 0.25).splitlines()
    assert lines[-2:] == ["| no training | 25.0 | 25.0 |", "| a | 60.0 (50.0–70.0) | 90.0 (80.0–100.0) |"]
