import json
from pathlib import Path

import pytest
from safetensors.torch import load_file

from mev_wan.data import read_video
from mev_wan.evaluation import read_results
from mev_wan.training.cache.manifest import read_manifest
from tests.docs.pages import DOCS, run_page, tokens

GUIDES = DOCS / "guides"


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def test_fine_tuning_ends_in_a_video_made_with_the_new_adapter_and_its_cache_suits_ones_own_trainer():
    run_page(GUIDES / "fine-tuning.md")
    assert Path(read_json("mine.json")["adapter"]).samefile("runs/mine/adapter")
    assert read_video("mine.mp4").shape == read_video("clips/first.mp4").shape
    samples = read_manifest(Path("cache/mine")).samples
    assert [(sample.take, len(sample.captions)) for sample in samples] == [("first.mp4", 2), ("second.mp4", 2)]

    script = "".join(block.content for block in tokens(DOCS / "training.md") if block.info == "python")
    exec(script.replace("max_steps=100", "max_steps=2"), names := {})
    assert Path("my-adapter/adapter.safetensors").is_file()
    assert names["mine"].transformer.events.gate != 1e-3


def test_the_tutorial_edits_a_video_and_keeps_the_rest():
    run_page(DOCS / "tutorial.md")
    first, second, third = (read_video(f"take{number}.mp4").astype(int) for number in (1, 2, 3))
    assert [len(first), len(second), len(third)] == [49, 81, 81]
    assert abs(second[44:52] - first[36:44]).mean() < 2 and abs(third[:56] - second[:56]).mean() < 2
    assert Path("tries/take4-seeds-1-4.png").is_file()


def test_benchmarking_ends_in_tables_plots_and_times(capsys):
    run_page(GUIDES / "benchmarking.md")
    (folder,) = Path("runs/benchmarks").iterdir()
    assert "dense mask" in (folder / "report.md").read_text(encoding="utf-8")
    assert (folder / "op.png").is_file()
    assert "op in float32: 5 frames of 64 tokens" in capsys.readouterr().out.replace("bfloat16", "float32")


def test_comparing_ends_in_a_page_with_both_methods_videos():
    run_page(GUIDES / "comparing-methods.md")
    results = [Path("comparison/results", name) for name in ("flat", "timeline")]
    assert [len(read_results(folder)) for folder in results] == [6, 6]
    flat, timeline = (read_json(folder / "summary_metrics.json")["overall"] for folder in results)
    assert timeline["tga"] > flat["tga"]
    assert Path("comparison/index.html").is_file()
    assert len(list(Path("comparison").rglob("*.mp4"))) == 12


def test_a_new_binding_ends_in_a_report_whose_videos_each_name_their_binding():
    run_page(GUIDES / "your-own-binding.md")
    learned = load_file("runs/early/adapter/adapter.safetensors")
    assert learned["rerope.log_sharpness"] != 0 and 0 < abs(learned["rerope.seconds"] - 0.05) < 0.01
    first = {folder.name: min(folder.glob("*.mp4")) for folder in Path("comparison/videos").iterdir()}
    assert {
        name: read_json(video.with_suffix(".json"))["method"].get("text_binding") for name, video in first.items()
    } == {
        "ours": None,
        "prompt-relay": "prompt-relay",
        "early-untrained": "early(seconds=0.05)",
        "early-trained": "early(seconds=0.05)",
    }
    assert len({read_video(video).tobytes() for video in first.values()}) == 4
    assert "early-trained" in Path("comparison/index.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("language", "code"),
    [("sh", "true\nfalse"), ("sh", "mev-wan inspect \\\n  absent.csv"), ("python", "assert False")],
)
def test_a_block_that_fails_fails_its_page(tmp_path, language, code):
    page = tmp_path / "page.md"
    page.write_text(f"```{language}\n{code}\n```\n")
    with pytest.raises(AssertionError):
        run_page(page)
