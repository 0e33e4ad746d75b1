import csv
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from mev_wan.annotation.finetune.batches import AnswerBatches
from mev_wan.annotation.finetune.corpus import read_corpus
from mev_wan.annotation.finetune.module import SegmenterTuning
from mev_wan.annotation.finetune.recipe import RECIPES, read_recipe
from mev_wan.annotation.segmenting.prompted import FPS, SCHEMAS, segment_prompt
from mev_wan.files.content import hash_file, hash_text
from mev_wan.vlm import Question, open_model
from mev_wan.vlm.frames import Frames
from mev_wan.vlm.local.chat import load
from tests.vlm.clips import ramp
from tests.vlm.tiny_qwen import write_tiny_qwen

pytest.importorskip("llguidance")
TAKE = {"duration": 2, "timestamps": [[0, 0.7], [0.7, 2]], "sentences": ["It is dark", "It is light"]}
SPANS = {"status": "multiple", "events": [{"start": 0, "end": 0.7}, {"start": 0.7, "end": 2}]}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("segmenter")
    write_tiny_qwen(folder / "qwen", segment_prompt("explanation", 2) + json.dumps(SPANS) + " Frame at s:")
    ramp(folder / "videos" / "a.mp4")
    ramp(folder / "videos" / "b.mp4", first=30)
    (folder / "one.json").write_text(json.dumps({"a": TAKE}))
    (folder / "four.json").write_text(json.dumps(dict.fromkeys(["a", "b", "lost", "held"], TAKE)))
    (folder / "split.json").write_text('{"videos": {"a": "train", "b": "validation", "lost": "train", "held": "test"}}')
    return folder


def settings(data, out, *changes):
    given = {"model": data / "qwen", "annotations": data / "one.json", "videos": data / "videos", "out": out}
    given |= {"data.max_frames": 2, "data.num_workers": 0, "optimizer.warmup_steps": 2, "trainer.accelerator": "cpu"}
    given |= {"trainer.precision": "32-true", "trainer.accumulate_grad_batches": 1, "trainer.max_steps": 4}
    return [f"{key}={value}" for key, value in given.items()] + list(changes)


def logged(out, name):
    with (out / "logs" / "version_0" / "metrics.csv").open() as file:
        return [float(row[name]) for row in csv.DictReader(file) if row[name]]


def test_the_language_model_alone_learns_and_the_saved_folder_gives_the_answer(data, tmp_path, cli):
    changes = "targets=timestamps", "data.single_event_share=0", "optimizer.learning_rate=0.01", "trainer.max_steps=70"
    changes += ("gradient_checkpointing=false", "optimizer.final_rate_factor=0.5")
    status, printed = cli("dataset", "train-segmenter", "qwen3-vl", *settings(data, tmp_path, *changes))
    assert (status, printed.out.strip()) == (0, str(tmp_path / "model"))

    before, after = (load_file(folder / "model.safetensors") for folder in (data / "qwen", tmp_path / "model"))
    assert before.keys() == after.keys()
    unchanged = {name for name in before if torch.equal(before[name], after[name])}
    assert unchanged == {name for name in before if ".visual." in name}
    assert any("merger" in name for name in unchanged)
    losses = logged(tmp_path, "loss")
    assert losses[-1] < losses[0] / 20

    question = Question(segment_prompt("timestamps", 2), SCHEMAS["timestamps"], data / "videos" / "a.mp4", FPS)
    answer = open_model(f"local:{tmp_path / 'model'}", device="cpu").ask(question)
    assert (answer.value.model_dump(), answer.sampling["frames"]) == (SPANS, 2)


def test_training_sees_the_questions_own_tensors_and_scores_only_the_answer(data, tmp_path):
    recipe = read_recipe("qwen3-vl", settings(data, tmp_path, "targets=timestamps", "data.single_event_share=0"))
    corpus, (network, chat) = read_corpus(recipe), load(data / "qwen", 64, torch.float32)
    batch = AnswerBatches(corpus.training, corpus.footage, chat, 3, 8192, seed=0)[0]
    question = Question(segment_prompt("timestamps", 2), SCHEMAS["timestamps"], data / "videos" / "a.mp4", FPS)
    asked = chat.inputs(Frames.of(question, 3), question.prompt)
    length = asked["input_ids"].shape[1]
    assert torch.equal(batch.inputs["input_ids"][:, :length], asked["input_ids"])
    assert torch.equal(batch.inputs["pixel_values"], asked["pixel_values"])
    assert json.loads(chat.tokenizer.decode(batch.answer).removesuffix("<|im_end|>")) == SPANS

    tokens = torch.cat([asked["input_ids"], batch.answer[None]], dim=1)
    whole = asked | {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    whole["mm_token_type_ids"] = (tokens == network.config.image_token_id).long()
    stock = network(**whole, labels=tokens.masked_fill(torch.arange(tokens.shape[1]) < length, -100)).loss
    assert SegmenterTuning(network, recipe).loss(batch).item() == pytest.approx(stock.item(), rel=1e-5)


def test_a_stopped_run_resumes_to_the_same_weights(data, tmp_path, cli, monkeypatch):
    def train(out, *changes):
        changes += (f"annotations={data / 'four.json'}", f"split={data / 'split.json'}", "validation.every=4")
        return cli("dataset", "train-segmenter", "qwen3-vl", *settings(data, tmp_path / out, *changes))

    assert train("straight")[0] == 0
    assert len(logged(tmp_path / "straight", "validation_loss")) == 1
    assert (tmp_path / "straight" / "skipped.txt").read_text().startswith("take lost")

    def signalled_loss(self, batch, loss=SegmenterTuning.loss):
        if self.global_step == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return loss(self, batch)

    with monkeypatch.context() as patch:
        patch.setattr(SegmenterTuning, "loss", signalled_loss)
        assert train("stopped")[0] == 75
    status, printed = train("stopped", "seed=1")
    assert status == 1 and "whose seed is 0 and not 1" in printed.err
    assert train("stopped")[0] == 0
    straight, resumed = (load_file(tmp_path / out / "model" / "model.safetensors") for out in ("straight", "stopped"))
    assert all(torch.equal(straight[name], resumed[name]) for name in straight)


def test_a_run_resumes_after_the_run_whose_model_it_began_from_went_on(data, tmp_path, cli):
    for out, steps in (("a", 1), ("b", 1), ("a", 2), ("b", 2)):
        base = [f"model={tmp_path / 'a' / 'model'}"] * (out == "b")
        words = settings(data, tmp_path / out, f"trainer.max_steps={steps}", *base)
        assert cli("dataset", "train-segmenter", "qwen3-vl", *words)[0] == 0
    assert (tmp_path / "b" / "checkpoints" / "step-000002").is_dir()


def test_examples_cover_long_takes_and_single_events_and_no_test_take(data, tmp_path):
    changes = f"annotations={data / 'four.json'}", f"split={data / 'split.json'}", "targets=status,explanation"
    corpus = read_corpus(
        read_recipe("smolvlm2", settings(data, tmp_path, *changes, "data.max_seconds=1", "data.single_event_share=.5"))
    )
    assert ({e.take.id for e in corpus.training}, {e.take.id for e in corpus.validation}) == ({"a"}, {"b"})
    statuses = {(e.start, e.end): e.answer.status for e in corpus.training}
    assert statuses == {(0, 1): "multiple", (1, 2): "single", (0, 0.7): "single", (0.7, 1.7): "single"}
    assert corpus.training[3].answer.model_dump()["events"] == [{"start": 0, "end": 1, "explanation": "It is light"}]


@pytest.mark.parametrize("original", ["test", "validation", "withdrawn"])
def test_a_copy_of_a_held_out_or_withdrawn_video_is_not_trained_on(data, tmp_path, original):
    videos = shutil.copytree(data / "videos", tmp_path / "videos")
    shutil.copy(videos / "b.mp4", videos / "copy.mp4")
    (tmp_path / "two.json").write_text(json.dumps(dict.fromkeys(["a", "copy"], TAKE)))
    split = {"videos": {"a": "train", "copy": "train", "b": original}}
    if original == "withdrawn":
        split["withdrawn"] = {hash_text(split["videos"].popitem()[0]): [hash_file(videos / "b.mp4")]}
    (tmp_path / "split.json").write_text(json.dumps(split))
    changes = f"annotations={tmp_path / 'two.json'}", f"split={tmp_path / 'split.json'}", f"videos={videos}"
    corpus = read_corpus(read_recipe("smolvlm2", settings(data, tmp_path, *changes)))
    assert {example.take.id for example in corpus.training} == {"a"}
    assert list(map(str, corpus.skipped)) == ["take copy: a copy of it is held out or withdrawn"]


def test_a_damaged_video_is_reported_and_replaced(data, tmp_path, caplog):
    videos = shutil.copytree(data / "videos", tmp_path / "videos")
    (videos / "b.mp4").write_bytes(b"not a video")
    changes = f"annotations={data / 'four.json'}", f"videos={videos}", "targets=status", "data.single_event_share=0"
    corpus = read_corpus(read_recipe("smolvlm2", settings(data, tmp_path, *changes)))
    batches = AnswerBatches(corpus.training, corpus.footage, load(data / "qwen", 64, torch.float32)[1], 1, 8192, seed=0)
    assert torch.equal(batches[0].inputs["pixel_values"], batches[1].inputs["pixel_values"])
    assert "skipped take b" in caplog.text


@pytest.mark.parametrize("name", sorted(path.stem for path in RECIPES.glob("*.yaml")))
def test_shipped_recipes_are_valid(name):
    assert read_recipe(name).targets == ["status", "timestamps", "explanation"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("targets=captions", "targets.0"),
        ("data.max_frame=3", "data.max_frame"),
        ("model=/no/such/folder", "no such folder"),
        ("videos={out}", "nothing to train on. The first fault: take a"),
    ],
)
def test_bad_settings_get_one_message(change, cause, data, tmp_path, cli):
    status, printed = cli(
        "dataset", "train-segmenter", "smolvlm2", *settings(data, tmp_path, change.format(out=tmp_path))
    )
    assert status == 1 and cause in printed.err and not any(tmp_path.iterdir())


def test_a_recipe_may_build_on_a_shipped_one_and_name_the_home_folder(tmp_path):
    (tmp_path / "mine.yaml").write_text("base: smolvlm2\nout: ~/run\n")
    recipe = read_recipe(tmp_path / "mine.yaml")
    assert (recipe.model, recipe.out) == (read_recipe("smolvlm2").model, Path.home() / "run")
