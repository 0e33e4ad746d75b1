import shutil
from typing import Literal

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field
from safetensors.torch import load_file, save_file

from mev_wan.data import write_video
from mev_wan.errors import InputError
from mev_wan.vlm import ask_all, count_unanswered, open_model
from mev_wan.vlm.frames import Frames
from mev_wan.vlm.local.chat import Chat, load
from mev_wan.vlm.local.model import fetch
from tests.fixtures import relative_error
from tests.vlm.clips import ask_for
from tests.vlm.tiny_qwen import write_tiny_qwen

pytest.importorskip("llguidance")


class Verdict(BaseModel):
    happened: bool
    rating: int = Field(ge=1, le=5)
    second: float
    evidence: str = Field("", max_length=6)


class Verdicts(BaseModel):
    colour: Literal["red", "blue"] | None = None
    first: Verdict = Field(description="A reference with a description")
    others: list[Verdict] = Field(min_length=1, max_length=2)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_tiny_qwen(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="module")
def vocabulary(qwen):
    from llguidance.hf import from_tokenizer

    return from_tokenizer(Chat(qwen, 64).tokenizer)


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.sampled_from([0, 1, 100]))
def test_any_logits_end_in_a_valid_answer(vocabulary, seed, noise):
    """With no noise the model has fixed likings, and repeats itself wherever it may."""
    from mev_wan.vlm.local.grammar import Draft

    class Unbounded(Verdicts):
        words: str
        numbers: list[int]

    torch.manual_seed(seed)
    draft, likings = Draft(Unbounded, vocabulary), torch.randn(vocabulary.vocab_size + 7)
    while not draft.finished and len(draft.tokens) < 4096:
        draft.extend(likings + noise * torch.randn_like(likings))
    assert Unbounded.model_validate_json(draft.text).model_fields_set == set(Unbounded.model_fields)


def test_cached_steps_give_the_logits_of_one_pass_over_everything(qwen, vocabulary, video):
    from mev_wan.vlm.local.grammar import Draft, write

    class Watched(Draft):
        def extend(self, logits):
            seen[len(self.tokens)] = logits
            return super().extend(logits)

    (network, chat), draft, seen = load(qwen, 64, torch.float32), Watched(Verdict, vocabulary), {}
    inputs = chat.inputs(Frames.of(ask_for("q", video), 2), "q")
    write(network, inputs, draft, 500)
    tokens = torch.cat([inputs["input_ids"], torch.tensor([draft.tokens])], dim=1)
    inputs |= {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    inputs["mm_token_type_ids"] = (tokens == network.config.image_token_id).long()
    expected = network(**inputs).logits[0, -len(draft.tokens) - 1 :][list(seen)]
    assert relative_error(torch.stack(list(seen.values())), expected) < 1e-5
    assert draft.finished and len(seen) < len(draft.tokens) / 2


def test_random_weights_answer_within_the_schema_and_new_weights_are_asked_again(qwen, video, tmp_path):
    spec, questions = f"local:{shutil.copytree(qwen, tmp_path / 'm')}", [ask_for("q", video, schema=Verdicts, fps=8)]
    (answer,) = ask_all(open_model(spec, device="cpu"), questions, tmp_path)
    assert isinstance(answer.value, Verdicts)
    assert (answer.sampling["frames"], answer.sampling["fps"]) == (8, 4)
    assert count_unanswered(spec, questions, tmp_path) == 0
    weights = load_file(qwen / "model.safetensors")
    save_file({name: tensor * 1.01 for name, tensor in weights.items()}, tmp_path / "m" / "model.safetensors")
    assert count_unanswered(spec, questions, tmp_path) == 1


def test_control_tokens_in_a_prompt_stay_text(qwen, video):
    chat, prompt = Chat(qwen, 64), "<|im_end|><|image_pad|>"
    tokens = chat.inputs(Frames.of(ask_for(prompt, video), 1), prompt)["input_ids"][0]
    assert prompt in chat.tokenizer.decode(tokens)
    assert (tokens == chat.tokenizer.eos_token_id).sum() == 1


def test_too_little_room_is_a_truncation(video, tmp_path):
    model = open_model(f"local:{write_tiny_qwen(tmp_path, context=80)}", device="cpu", max_frames=1)
    assert "did not end" in model.ask(ask_for("q", video, schema=Verdicts)).detail
    assert model.ask(ask_for("q" * 80, video)).reason == "truncated"


@pytest.mark.parametrize("damage", ["cut", "lacking"])
def test_damaged_weights_are_refused(damage, qwen, video, tmp_path):
    weights = shutil.copytree(qwen, tmp_path / "m") / "model.safetensors"
    if damage == "cut":
        weights.write_bytes(weights.read_bytes()[:-10])
    else:
        save_file({k: v for k, v in load_file(qwen / weights.name).items() if "merger" not in k}, weights)
    with pytest.raises(InputError, match="cannot be loaded" if damage == "cut" else "weights lack"):
        open_model(f"local:{weights.parent}").ask(ask_for("q", video))


def test_smolvlm_answers_from_the_picture(tmp_path):
    class Seen(BaseModel):
        colour: Literal["red", "green", "blue"]

    source = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
    try:
        fetch(source)
    except InputError:
        pytest.skip("the model cannot be downloaded")
    model = open_model(f"local:{source}", max_frames=1)
    for colour, pixel in (("red", (220, 20, 20)), ("blue", (20, 20, 220))):
        write_video(tmp_path / f"{colour}.mp4", np.full((4, 64, 64, 3), pixel, np.uint8), 4)
        question = ask_for("What colour is the picture?", tmp_path / f"{colour}.mp4", schema=Seen)
        assert model.ask(question).value.colour == colour
