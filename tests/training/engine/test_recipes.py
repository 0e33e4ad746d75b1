from pathlib import Path

import pytest

from mev_wan import InputError
from mev_wan.training.recipe import read_recipe


def test_overrides_take_each_usual_form_and_keep_their_neighbours():
    words = ["--out", "runs/007", "optimizer.learning_rate=3e-5", "--trainer.max-steps=7", "--flow.shift", "null"]
    recipe = read_recipe("wan-1.3b", words)
    assert (recipe.out, recipe.optimizer.learning_rate, recipe.flow.shift) == (Path("runs/007"), 3e-5, None)
    assert (recipe.trainer["max_steps"], recipe.trainer["precision"]) == ("7", "bf16-mixed")
    assert recipe.adapter.lora_rank == 32


@pytest.mark.parametrize(
    ("text", "words", "message"),
    [
        ("cache: a\nout: b\noptimiser: {}", [], "optimiser: no such key; did you mean optimizer"),
        ("cache: a\nout: b\nout: c", [], "out is given twice"),
        ("cache: a", [], "out: Field required"),
        ("- a", [], "a mapping of settings"),
        ("cache: [a", [], "line 1"),
        ("cache: a\nout: b", ["--data.batch_size=0"], r"overrides: data\.batch_size: Input should be greater than 0"),
        ("cache: a\nout: b\nema_decay: 0,99", ["seed=1"], r"(?<=yaml): ema_decay: .* \(given '0,99'\)"),
        ("cache: a\nout: b", ["--optimizer.learning_rate=nan"], "finite"),
        (
            "a: &a [1,1,1,1,1,1]\n" + "".join(f"{n}: &{n} [{f'*{m},' * 9}]\n" for m, n in ["ab", "bc", "cd", "de"]),
            [],
            "aliases",
        ),
    ],
)
def test_a_bad_recipe_names_the_file_and_the_key(tmp_path, text, words, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=rf"mine\.yaml.*{message}"):
        read_recipe(tmp_path / "mine.yaml", words)


def test_a_missing_recipe_lists_the_shipped_ones_and_a_bare_word_is_no_override():
    with pytest.raises(InputError, match=r"nano, paper, wan-1\.3b"):
        read_recipe("nothing.yaml")
    with pytest.raises(InputError, match="--key value or key=value"):
        read_recipe("nano", ["--out"])


def test_a_recipe_is_laid_over_its_base_which_an_override_can_swap(tmp_path):
    (tmp_path / "lab.yaml").write_text("base: mi210-8\noptimizer: {warmup_steps: 7}")
    (tmp_path / "mine.yaml").write_text("base: lab.yaml\noptimizer: {learning_rate: 2e-4}")
    recipe = read_recipe(tmp_path / "mine.yaml")
    assert (recipe.optimizer.learning_rate, recipe.optimizer.warmup_steps) == (2e-4, 7)
    assert (recipe.trainer["devices"], recipe.adapter.event_preset, recipe.ema_decay) == ("8", "default", 0.999)
    swapped = read_recipe("ablation-hard-mask", ["--base", "nano"])
    assert (swapped.adapter.event_preset, swapped.data) == ("hard-mask", read_recipe("nano").data)

    (tmp_path / "lab.yaml").write_text("base: mine.yaml")
    with pytest.raises(InputError, match="form a loop"):
        read_recipe(tmp_path / "mine.yaml")


def test_a_tilde_is_the_home_folder_and_an_emptied_section_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "lab.yaml").write_text("base: nano\ncache: ~/cache")
    (tmp_path / "mine.yaml").write_text("base: ~/lab.yaml\ntrainer:\ndata:\n  # batch_size: 2\n")
    expected = read_recipe("nano", [f"cache={tmp_path}/cache", f"out={tmp_path}/run"])
    assert read_recipe(tmp_path / "mine.yaml", ["--out=~/run"]) == expected


def test_a_class_keeps_arguments_given_before_it():
    words = "cache=a", "out=b", "trainer.profiler.init_args.filename=x", "trainer.profiler.class_path=SimpleProfiler"
    assert read_recipe("nano", words).trainer["profiler"]["init_args"] == {"filename": "x"}
