from benchmarks.studies.ablations import RECIPES, run_one, table
from mev_wan.models.folder import ModelFolder
from mev_wan.toy.experiment import make_cache


def test_an_ablation_trains_is_judged_and_is_not_done_twice(tmp_path):
    make_cache(ModelFolder.find("nano"), tmp_path, 4, baselines=True)
    first = run_one(RECIPES["flat LoRA"], 0, 1, 2, tmp_path)
    assert 0.3 < first["right_frames"] < 1
    video = tmp_path / "ablation-flat-0" / "videos" / "000.mp4"
    video.unlink()
    assert run_one(RECIPES["flat LoRA"], 0, 1, 2, tmp_path) == first
    assert not video.exists()


def test_the_table_gives_means_and_ranges():
    runs = [{"right_frames": 0.5, "tga": 1}, {"right_frames": 0.7, "tga": 0.8}]
    assert table({"a": runs}).splitlines()[-1] == "| a | 0.600 (0.500–0.700) | 0.900 (0.800–1.000) |"
