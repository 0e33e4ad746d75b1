import shutil
import subprocess
import sys
import tarfile
import threading
import time
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from mev_wan.errors import InputError
from mev_wan.files.content import hash_file
from mev_wan.vlm import Answer, Failure, VisionLanguageModel, ask_all, count_unanswered, open_model
from mev_wan.vlm.model import parse_answer
from mev_wan.vlm.runner import OUTAGE
from tests.fixtures import delay_picture
from tests.vlm.clips import Echo, ask_for, ramp


class Parrot(VisionLanguageModel):
    def __init__(self, before=lambda question: None, name="parrot"):
        self.name, self.before, self.asked = name, before, []

    def ask(self, question):
        self.asked.append(question.prompt)
        value = Echo(said=question.prompt)
        return self.before(question) or Answer(value, value.model_dump_json(), "v1", {"fps": question.fps})


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.sampled_from("abcdeX")), max_size=3), st.integers(1, 5))
def test_over_any_runs_answers_keep_their_order_and_are_bought_once(video, tmp_path_factory, runs, concurrency):
    model = Parrot(lambda question: Failure("blocked") if question.prompt == "X" else None)
    store = tmp_path_factory.mktemp("store")
    for words in runs:
        questions, earlier = [ask_for(word, video) for word in words], len(model.asked)
        promised = count_unanswered(model, questions, store)
        outcomes = ask_all(model, questions, store, concurrency=concurrency)
        assert ["X" if isinstance(outcome, Failure) else outcome.value.said for outcome in outcomes] == words
        assert len(model.asked) - earlier == promised
    assert sorted(word for word in model.asked if word != "X") == sorted(set().union(*runs) - {"X"})
    assert model.asked.count("X") == sum("X" in words for words in runs)


def test_answers_keyed_by_bytes_alone_are_reused_unless_the_video_is_now_read_differently(video, tmp_path, monkeypatch):
    plain, late = ask_for("q", video), ask_for("q", delay_picture(video, tmp_path / "late.mp4", 0.5))
    with monkeypatch.context() as released:
        released.setattr("mev_wan.vlm.store.content_key", lambda media: hash_file(media.path))
        ask_all(Parrot(), [plain, late], tmp_path)
    assert [count_unanswered(Parrot(), [question], tmp_path) for question in (plain, late)] == [0, 1]


def test_the_key_covers_all_that_decides_an_answer_and_not_where_the_video_lies(video, tmp_path):
    class Wider(BaseModel):
        said: str
        more: int = 0

    question = ask_for("q", video)
    first = ask_all(Parrot(), [question], tmp_path)
    with tarfile.open(tmp_path / "shard.tar", "w") as shard:
        shard.add(video, "member.mp4")
    places = shutil.copy(video, tmp_path / "moved.mp4"), tmp_path / "shard.tar::member.mp4"
    assert ask_all(idle := Parrot(), [replace(question, video=place) for place in places], tmp_path) == first * 2
    assert not idle.asked
    changes = {"prompt": "r", "schema": Wider, "fps": 3, "start": 0.5, "end": 1, "context": {"a": 1}}
    changes["video"] = ramp(tmp_path / "other.mp4", first=5)
    assert count_unanswered(Parrot(), [replace(question, **{k: v}) for k, v in changes.items()], tmp_path) == 7
    assert count_unanswered(Parrot(name="other"), [question], tmp_path) == 1
    assert open_model("openai:m").settings() != open_model("openai:m", max_frames=3).settings()


def test_calls_overlap_up_to_the_limit_and_no_further(video, tmp_path):
    together, threads = threading.Barrier(4), set()

    def meet(_):
        threads.add(threading.current_thread())
        together.wait(timeout=30)

    ask_all(Parrot(meet), [ask_for(str(n), video) for n in range(12)], tmp_path, concurrency=4)
    assert len(threads) == 4


def test_the_rate_limit_counts_retries_too(video, tmp_path):
    model, start = Parrot(lambda _: Failure("timeout", transient=True)), time.monotonic()
    ask_all(model, [ask_for(word, video) for word in "abc"], tmp_path, per_minute=1200, retries=1)
    assert len(model.asked) == 6
    assert time.monotonic() - start >= 5 * 0.05


def test_a_service_that_is_down_or_spent_is_given_up(video, tmp_path):
    questions = [ask_for(str(n), video) for n in range(100)]
    for failure in (Failure("service", "down", transient=True), Failure("service", "quota", True, retry_after=1e5)):
        outcomes = ask_all(model := Parrot(lambda _, f=failure: f), questions, tmp_path, concurrency=1, retries=1)
        assert len(set(model.asked)) == OUTAGE
        assert "given up" in outcomes[-1].detail and failure.detail in outcomes[-1].detail


def test_ctrl_c_keeps_a_local_models_answers(video, tmp_path):
    def interrupt(question):
        if question.prompt == "c":
            raise KeyboardInterrupt

    model, questions = Parrot(interrupt), [ask_for(word, video) for word in "abcd"]
    model.concurrent = False
    with pytest.raises(KeyboardInterrupt):
        ask_all(model, questions, tmp_path)
    assert count_unanswered(model, questions, tmp_path) == 2


def test_a_store_that_cannot_be_used_stops_the_run_before_any_call(video, tmp_path):
    model, questions = Parrot(), [ask_for("q", video)]
    ask_all(model, questions, tmp_path)
    (saved,) = tmp_path.glob("*.json")
    with pytest.raises(OSError):
        ask_all(model, questions, saved)
    saved.write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="cannot read format 2"):
        ask_all(model, questions, tmp_path)
    assert model.asked == ["q"]


def test_a_missing_video_is_one_failure(video, tmp_path):
    lost, found = ask_all(Parrot(), [ask_for("q", tmp_path / "lost.mp4"), ask_for("q", video)], tmp_path)
    assert (lost.reason, found.value.said) == ("unreadable", "q") and "lost.mp4" in lost.detail


def test_json_in_a_markdown_fence_is_read(video):
    assert parse_answer(ask_for("q", video), '```json\n{"said": "```"}\n```\n', "v", {}).value.said == "```"


@pytest.mark.parametrize(
    ("spec", "options", "cause"),
    [
        ("gpt-4o", {}, "gemini:NAME"),
        ("gemini:", {}, "gemini:NAME"),
        ("openai:m", {"base_url": "localhost:8000"}, "must look like"),
        ("openai:m", {"base_url": "http://me:secret@localhost/v1"}, "no password"),
        ("openai:m", {"timeout": 0}, "timeout"),
        ("local:./lost", {}, "no such folder"),
        ("local:~no-such-user/model", {}, "no such folder"),
        ("local:a/b", {"base_url": "http://localhost"}, "takes no base URL"),
    ],
)
def test_a_bad_model_is_refused_plainly(spec, options, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        open_model(spec, **options)
    assert "secret" not in str(refusal.value)


def test_a_dry_run_loads_no_library_needs_no_key_and_writes_nothing(video, tmp_path, request):
    script = """
import argparse, sys
from mev_wan.cli.vlm_options import add_vlm_options, ask_options, model_from
from mev_wan.vlm import count_unanswered
from tests.vlm.clips import ask_for
add_vlm_options(parser := argparse.ArgumentParser(), "--judge")
for spec in ("gemini:m", "openai:m", "local:some/repo"):
    arguments = parser.parse_args(["--judge", spec, "--dry-run", "--per-minute", "6"])
    assert count_unanswered(model_from(arguments), [ask_for("q", sys.argv[1])], sys.argv[2]) == 1
assert ask_options(arguments) == {"concurrency": 8, "per_minute": 6, "retries": 4}
assert not {"torch", "transformers", "openai", "google.genai"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, video, tmp_path / "store"], check=True, cwd=request.config.rootpath)
    assert not any(tmp_path.iterdir())
