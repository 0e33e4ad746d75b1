"""Files that earlier releases wrote. Every later release must open them, so never write them again."""

import csv
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch
from safetensors.torch import load_file

from mev_wan import Event, MEVWanPipeline, load_event_adapter, read_timeline
from mev_wan.data import UNCAPTIONED, read_annotations, read_video, update_splits
from mev_wan.evaluation.protocol.records import read_records
from mev_wan.files.stored import read_stored
from mev_wan.generation.record import subtitles_path
from mev_wan.models.adapters.weights import adapter_parameters
from mev_wan.toy.judge import Score
from tests.fixtures import relative_error

ROOT, V1 = Path(__file__).parents[2], Path(__file__).parent / "v1"
CHECKPOINT = "run/checkpoints/step-000002"
# For each module that declares formats, a file of each.
FIXTURES = {
    "benchmarks/studies/ablations.py": ["ablation-score.json"],
    "benchmarks/results.py": ["benchmark.json"],
    "mev_wan/diagnostics/bench/tune.py": ["tiles.json"],
    "mev_wan/annotation/curating/report.py": ["curation/curated.report.json"],
    "mev_wan/annotation/scoring/run.py": ["curation/scored.retrieval.json"],
    "mev_wan/annotation/stage.py": ["curation/stage-result.json"],
    "mev_wan/data/splits.py": ["splits.json"],
    "mev_wan/evaluation/protocol/longlive.py": ["evaluation/longlive.json"],
    "mev_wan/evaluation/protocol/videos.py": ["evaluation/results/unmatched.json"],
    "mev_wan/evaluation/quality/measurements.py": ["evaluation/quality.json"],
    "mev_wan/evaluation/ratings/agreement.py": ["ratings/agreement.json"],
    "mev_wan/evaluation/ratings/sheet.py": ["ratings/key.json"],
    "mev_wan/evaluation/protocol/records.py": ["evaluation/records.json"],
    "mev_wan/evaluation/results/schema.py": ["evaluation/results/raw/*.mev_eval.json"],
    "mev_wan/evaluation/statistics/comparison.py": ["evaluation/statistics.json"],
    "mev_wan/evaluation/results/write.py": ["evaluation/results/summary_metrics.json"],
    "mev_wan/models/adapters/settings.py": ["adapter/adapter.json"],
    "mev_wan/models/sampling.py": ["model/sampling.json"],
    "mev_wan/generation/record.py": ["videos/ball.json"],
    "mev_wan/toy/demo.py": ["scores.json"],
    "mev_wan/training/cache/manifest.py": ["cache/mev-cache.json"],
    "mev_wan/training/cache/ledger.py": ["cache/ledger.json"],
    "mev_wan/training/cache/survey.py": ["cache/footage.json"],
    "mev_wan/training/engine/run.py": ["run/run.json"],
    "mev_wan/training/engine/checkpoints.py": [f"{CHECKPOINT}/training.json"],
    "mev_wan/vlm/local/model.py": ["segmenter/frame_budget.json"],
    "mev_wan/vlm/store.py": ["evaluation/results/answers/*.json"],
}
# For each format that has later versions, a file of version 2, of version 3 and so on.
LATER = {
    "mev_wan/generation/record.py": ["v2/videos/edited.json"],
    "mev_wan/models/adapters/settings.py": [f"v2/{CHECKPOINT}/adapter.json", "v3/adapter/adapter.json"],
    "mev_wan/models/sampling.py": ["v2/sampling.json"],
    "mev_wan/training/cache/manifest.py": ["v2/cache/mev-cache.json"],
    "mev_wan/training/engine/checkpoints.py": [f"v2/{CHECKPOINT}/training.json"],
    "mev_wan/training/engine/run.py": ["v2/run/run.json", "v3/run/run.json"],
}


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V1, tmp_path / "v1"))


def document(path):
    return json.loads(Path(path).read_bytes())


def holds(found, saved):
    """Whether all that was saved is found. A later release may add keys."""
    if isinstance(saved, dict):
        return all(key in found and holds(found[key], value) for key, value in saved.items())
    if isinstance(saved, list):
        return len(found) == len(saved) and all(map(holds, found, saved))
    return found == (pytest.approx(saved) if isinstance(saved, float) else saved)


def test_every_format_has_a_fixture():
    declared = {}
    for path in (*ROOT.glob("mev_wan/**/*.py"), *ROOT.glob("benchmarks/**/*.py")):
        source = path.read_text(encoding="utf-8")
        if count := source.count(" format_version:") + len(re.findall(r'"format_version": (?:1|tiles)', source)):
            declared[path.relative_to(ROOT).as_posix()] = count
    assert declared == {module: len(files) for module, files in FIXTURES.items()}
    for pattern in (pattern for files in FIXTURES.values() for pattern in files):
        (file,) = V1.glob(pattern)
        assert '"format_version": 1' in file.read_text(encoding="utf-8")


def test_every_later_version_has_a_fixture():
    for module in FIXTURES:
        source = (ROOT / module).read_text(encoding="utf-8")
        declared = [
            int(n) for n in re.findall(r"\d+", "".join(re.findall(r"format_version: Literal\[1, (.*?)]", source)))
        ]
        assert declared == [document(V1.parent / file)["format_version"] for file in LATER.get(module, ())], module


@pytest.mark.parametrize(
    ("schema", "file"),
    [
        ("benchmarks.results:BenchResults", "benchmark.json"),
        ("mev_wan.annotation.curating.report:Report", "curation/curated.report.json"),
        ("mev_wan.annotation.scoring.run:Retrieval", "curation/scored.retrieval.json"),
        ("mev_wan.annotation.stage:SavedResult", "curation/stage-result.json"),
        ("mev_wan.evaluation.protocol.longlive:LongLiveExport", "evaluation/longlive.json"),
        ("mev_wan.evaluation.protocol.videos:Unmatched", "evaluation/results/unmatched.json"),
        *(
            ("mev_wan.evaluation.quality.measurements:Measurements", f"evaluation/{n}.json")
            for n in ("quality", "vbench", "layout")
        ),
        ("mev_wan.evaluation.ratings.agreement:Agreement", "ratings/agreement.json"),
        ("mev_wan.evaluation.statistics.comparison:Comparison", "evaluation/statistics.json"),
        ("mev_wan.vlm.store:SavedAnswer", "evaluation/results/answers/*.json"),
    ],
)
def test_its_schema_loses_no_value(schema, file):
    (path,) = V1.glob(file)
    assert holds(read_stored(path, resolve_name(schema)).model_dump(mode="json"), document(path))


def test_an_adapter_and_its_settings_sample_what_they_did():
    pipe = MEVWanPipeline.from_pretrained("model")
    assert (pipe.sampling.height, pipe.sampling.width, pipe.sampling.num_inference_steps) == (16, 32, 2)
    pipe.load_event_adapter("adapter")
    timeline = read_annotations("annotations/takes.json")[0].timeline
    latents = pipe(timeline, num_frames=9, generator=torch.Generator().manual_seed(0), output_type="latent").frames
    assert relative_error(latents, load_file("sampled.safetensors")["latents"]) < 1e-4


def test_a_run_resumes_to_the_adapter_that_it_was_making(cli):
    assert cli("train", "recipe.yaml")[0] == 0
    ours, theirs, halfway = (
        load_file(f"{name}/adapter.safetensors") for name in ("run/adapter", "adapter", CHECKPOINT)
    )
    assert ours.keys() == theirs.keys()
    ours, theirs, halfway = (torch.cat([file[key].flatten() for key in theirs]) for file in (ours, theirs, halfway))
    assert relative_error(ours - halfway, theirs - halfway) < 0.01
    (log,) = Path("run/logs").glob("*/metrics.csv")
    assert [row["step"] for row in csv.DictReader(log.read_text().splitlines())] == ["3", "4"]


def test_a_run_keeps_the_design_that_it_began_in_whatever_the_recipes_defaults_become(cli):
    record = Path("run/run.json")  # as the MI210 recipes began theirs
    record.write_text(
        record.read_text().replace('"adapter.event_preset": "default"', '"adapter.event_preset": "paper"')
    )
    shutil.copytree("adapter", "run/adapter")
    status, printed = cli("train", "recipe.yaml", "trainer.max_steps=5")
    assert status == 1 and "with --init" in printed.err  # finished, and without its last checkpoint
    shutil.rmtree("run/adapter")
    assert [cli("train", "recipe.yaml", f"trainer.max_steps={steps}")[0] for steps in (4, 5)] == [0, 0]
    design = document("run/adapter/adapter.json")["design"]
    assert (design["event_preset"], design["branch_rank"], design["given_frames"]) == ("paper", None, False)


def test_a_cache_is_reused_and_its_ledger_withdraws_a_video(cli):
    def tensors():
        return {path.stem: path.stat().st_mtime_ns for path in Path("cache/tensors").glob("*/*")}

    before, (kept, withdrawn) = tensors(), document("cache/mev-cache.json")["samples"]
    Path("gone.txt").write_text(withdrawn["take"])
    words = "release/annotations/mev.json", "--videos", "release", "--model", "model", "--exclude", "gone.txt"
    assert cli("prepare", *words, "--out", "cache", "--device", "cpu")[0] == 0  # a GPU encodes the texts anew
    samples = document("cache/mev-cache.json")["samples"]
    assert holds(samples, [kept])
    gone, after = (withdrawn["latents"], *withdrawn["captions"]), tensors()
    del after[samples[0]["pictures"]]  # which version 2 adds
    assert after == {key: date for key, date in before.items() if key not in gone}


@pytest.mark.parametrize("suffix", ["json", "csv", "parquet"])
def test_annotations(suffix):
    takes = read_annotations(f"annotations/takes.{suffix}")
    assert [len(take.timeline.events) for take in takes] == [2, 1, 2]
    assert takes[0].timeline.events[1] == Event("the yellow ball moves left", 2.5, 3.0625)
    assert (takes[2].id, takes[2].timeline.prompt) == ("toy-00002", "a ball on a dark background")
    assert takes[2].records[1].filename == "toy-00002_event2.mp4"


def test_uncaptioned_annotations():
    (take,) = read_annotations("curation/curated.json", uncaptioned=True)
    assert (take.id, take.timeline.events) == ("ball.mp4", (Event(UNCAPTIONED, 0, 3.062),))


def test_a_manifest_keeps_its_splits_and_knows_a_withdrawn_videos_copy():
    copies = [replace(take, id=f"copy of {take.id}") for take in read_annotations("annotations/takes.json")[1:]]
    hashes = {"copy of toy-00001": "cd" * 32, "copy of toy-00002": "ef" * 32}
    splits = update_splits("splits.json", copies, hashes, {"toy-00002"})
    assert splits.videos == {"toy-00000": "train", "toy-00001": "test", "copy of toy-00001": "test"}
    assert (splits.seed, splits.fractions) == (3, (0.5, 0, 0.5))


def test_a_videos_record_opens_and_says_what_it_lacks(cli):
    assert read_timeline("videos/ball.json").events[1] == Event("the blue ball moves up", 1, 3)
    assert read_video("videos/ball.mp4", fps=16).shape == (49, 32, 32, 3)
    assert subtitles_path(Path("videos/ball.mp4")).name == "ball.vtt"
    status, printed = cli("generate", "videos/ball.json", "--out", "videos", "--resume", "--adapter", "nano")
    assert (status, "its record has no hashes" in printed.err) == (1, True)


def test_another_hosts_adapter():
    from tests.models.hosts.tiny import stock_model

    model = load_event_adapter(stock_model("ltx", num_layers=1), "ltx-adapter", allow_other_base=True)
    saved, loaded = load_file("ltx-adapter/adapter.safetensors"), adapter_parameters(model)
    assert loaded.keys() == saved.keys() - {"base_probe"}
    assert all(torch.equal(weight, saved[name]) for name, weight in loaded.items())


def test_records_and_results_score_as_they_did(cli):
    assert [(r.key, r.seeds) for r in read_records("evaluation/records.json")] == [
        ("cc_e1-e3_v5", [0]),
        ("bb_e2-e3_v5", [1]),
    ]
    assert cli("score", "evaluation/results", "--out", "again")[0] == 1  # one of its two videos was unreadable
    assert holds(document("again/summary_metrics.json"), document("evaluation/results/summary_metrics.json"))


def test_a_rating_key_gives_the_same_agreement(cli):
    assert cli("ratings", "agree", "a=ratings/filled.csv", "--key", "ratings/key.json", "--out", "again.json")[0] == 0
    timing = document("again.json")["pairs"][0]["metrics"]["tga"]
    assert (timing["questions"], timing["same"], timing["kappa"]["value"]) == (10, 0.9, pytest.approx(14 / 19))


def test_a_frame_budget():
    from mev_wan.vlm.local.model import read_budget

    budget = read_budget("segmenter")
    assert (budget.max_frames, budget.max_side) == (2, 384)


def test_scores_hold_what_is_written_today():
    from benchmarks.studies.ablations import right_frames

    assert Score(**document("scores.json")["flat"]) == Score(149 / 196, 15 / 16)
    Path("ablation-score.json").rename("score-1.json")
    assert right_frames(None, None, 1, Path()) == pytest.approx(0.051, abs=1e-3)
