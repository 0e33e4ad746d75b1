"""Both real SDKs, against a server that the tests start."""

import io
import signal
import subprocess
import sys
import time
from collections import Counter
from email.utils import formatdate

import numpy as np
import pytest
from PIL import Image

from mev_wan.data import read_video
from mev_wan.errors import InputError
from mev_wan.vlm import ask_all, count_unanswered, open_model
from mev_wan.vlm.services.service import retry_after
from tests.vlm import fake_services as fake
from tests.vlm.clips import ask_for, echo
from tests.vlm.fake_services import FakeServices, Status

pytest.importorskip("google.genai")
pytest.importorskip("openai")
both = pytest.mark.parametrize("kind", ["gemini", "openai"])
KEY = "sk-made-up-for-this-test"


def model_at(server, kind, **options):
    return open_model(f"{kind}:m", base_url=server.url(kind), **options)


def in_turn(*replies):
    """These replies, then answers."""
    waiting = list(replies)
    return lambda call: waiting.pop(0) if waiting else echo(call)


@both
def test_passing_faults_are_retried_and_each_answer_is_bought_once(kind, video, tmp_path):
    faults = [Status(429), Status(500), Status(503), fake.DROP, fake.GARBAGE, '{"said": ', '{"other": 1}', ""]
    scripts = {f"q{index}": in_turn(fault, fault) for index, fault in enumerate(faults)}
    questions = [ask_for(words, video) for words in scripts]
    with FakeServices(lambda call: scripts[call.prompt](call)) as server:
        for _ in range(2):
            answers = ask_all(model_at(server, kind), questions, tmp_path, retries=2)
            assert [answer.value.said for answer in answers] == list(scripts)
            assert Counter(call.prompt for call in server.calls) == dict.fromkeys(scripts, 3)
    assert answers[0].model_version == fake.VERSION
    assert {"temperature": 0, "fps": 2, "frames": 4}.items() <= answers[0].sampling.items()


@both
def test_a_time_out_is_named_and_retried(kind, video, tmp_path):
    with FakeServices(lambda call: fake.HANG) as server:
        (failure,) = ask_all(model_at(server, kind, timeout=0.3), [ask_for("q", video)], tmp_path, retries=1)
    assert (failure.reason, len(server.calls)) == ("timeout", 2)


@both
def test_failures_are_named_and_not_kept(kind, video, tmp_path):
    replies = {"a": fake.BLOCKED, "b": fake.FILTERED, "c": fake.TRUNCATED, "d": "prose", "e": Status(400)}
    questions = [ask_for(words, video) for words in replies]
    (tmp_path / "cut.mp4").write_bytes(video.read_bytes()[:-200])
    questions += [ask_for("f", tmp_path / "cut.mp4"), ask_for("g", video, start=5)]
    with FakeServices(lambda call: replies[call.prompt]) as server:
        reasons = [failure.reason for failure in ask_all(model_at(server, kind), questions, tmp_path, retries=1)]
    assert reasons == ["blocked", "blocked", "truncated", "malformed", "service", "unreadable", "unreadable"]
    assert sorted(call.prompt for call in server.calls) == list("abcdde")
    assert count_unanswered(model_at(server, kind), questions, tmp_path) == 7


@both
def test_two_servers_with_one_model_name_each_keep_their_answers(kind, video, tmp_path, monkeypatch):
    def said(model):
        return ask_all(model, [ask_for("q", video)], tmp_path)[0].value.said

    with FakeServices(lambda _: {"said": "first"}) as first, FakeServices(lambda _: {"said": "second"}) as second:
        assert [said(model_at(server, kind)) for server in (first, second, first)] == ["first", "second", "first"]
        assert count_unanswered(f"{kind}:m", [ask_for("q", video)], tmp_path) == 1  # nor are they the vendor's
        url = second.url(kind).replace("://", f"://me:{KEY}@") + "/"
        monkeypatch.setenv("OPENAI_BASE_URL" if kind == "openai" else "GOOGLE_GEMINI_BASE_URL", url)
        assert said(model := open_model(f"{kind}:m")) == "second"
    assert (len(first.calls), len(second.calls)) == (1, 1)
    assert KEY not in str([model.settings(), *(path.read_text() for path in tmp_path.iterdir())])


@pytest.mark.parametrize("url", [None, "https://API.openai.com/v1/"])
def test_the_vendors_answers_keep_the_keys_that_they_were_first_saved_under(url):
    assert open_model("openai:m", base_url=url).settings() == {"max_frames": 128, "max_side": 768}


@pytest.mark.parametrize(
    ("kind", "refusal"),
    [
        ("openai", Status(429, headers={"retry-after": "0.3"})),
        ("gemini", Status(429, headers={"retry-after": "0.3"})),
        ("gemini", Status(429, {"details": [{"@type": "google.rpc.RetryInfo", "retryDelay": "0.3s"}]})),
    ],
)
def test_the_wait_that_the_service_names_is_kept(kind, refusal, video, tmp_path):
    with FakeServices(in_turn(refusal)) as server:
        ask_all(model_at(server, kind), [ask_for("q", video)], tmp_path)
    assert server.calls[1].time - server.calls[0].time >= 0.3


def test_retry_after_may_be_a_date():
    assert retry_after({"retry-after": formatdate(time.time() + 100, usegmt=True)}) == pytest.approx(100, abs=10)
    assert retry_after({"retry-after": "soon"}) is retry_after({}) is None


@pytest.mark.parametrize(
    ("kind", "refusal", "cause"),
    [
        ("openai", Status(401, {"message": f"Incorrect API key: {KEY}"}), "check the key in MEV_WAN_SERVER_KEY"),
        ("gemini", Status(400, {"message": KEY, "details": [{"reason": "API_KEY_INVALID"}]}), "check the key"),
        ("openai", Status(429, {"code": "insufficient_quota"}), "no credit"),
        ("openai", Status(404), "no such model"),
        ("gemini", Status(404), "no such model"),
    ],
)
def test_a_fault_that_all_would_meet_stops_the_run(kind, refusal, cause, video, tmp_path, monkeypatch):
    monkeypatch.setenv("MEV_WAN_SERVER_KEY", KEY)
    with FakeServices(lambda call: refusal) as server, pytest.raises(InputError, match=cause) as stop:
        ask_all(model_at(server, kind), [ask_for(str(n), video) for n in range(40)], tmp_path, concurrency=3)
    assert len(server.calls) <= 3
    assert KEY not in str(stop.value)


@both
def test_the_vendors_key_goes_only_where_the_environment_sends_it(kind, video, tmp_path, monkeypatch):
    with pytest.raises(InputError, match=f"set {kind.upper()}_API_KEY"):
        open_model(f"{kind}:m").check()
    monkeypatch.setenv(f"{kind.upper()}_API_KEY", KEY)
    with FakeServices(echo) as server:
        ask_all(model_at(server, kind), [ask_for("a", video)], tmp_path)
        monkeypatch.setenv("MEV_WAN_SERVER_KEY", "the-servers-own")
        ask_all(model_at(server, kind), [ask_for("b", video)], tmp_path)
        monkeypatch.setenv("OPENAI_BASE_URL" if kind == "openai" else "GOOGLE_GEMINI_BASE_URL", server.url(kind))
        ask_all(open_model(f"{kind}:m"), [ask_for("c", video)], tmp_path)
    assert [call.key for call in server.calls] == ["no-key", "the-servers-own", KEY]
    assert not any(KEY in path.read_text() for path in tmp_path.iterdir())


def test_openai_gets_the_stretchs_frames_after_their_times(video):
    question = ask_for("q", video, start=1, end=9, fps=10, context={"private": "fact"})
    with FakeServices(echo) as server:
        answer = model_at(server, "openai", max_frames=2).ask(question)
    (call,) = server.calls
    assert [part["text"] for part in call.parts if "text" in part] == ["Frame at 0.25 s:", "Frame at 0.75 s:", "q"]
    assert [np.mean(Image.open(io.BytesIO(data))) for data in call.media] == pytest.approx([120, 170], abs=3)
    assert (answer.sampling["fps"], call.body["temperature"], call.schema["additionalProperties"]) == (2, 0, False)
    assert "private" not in str(call.body)


def test_another_server_gets_nothing_of_the_openai_account(video, monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"Authorization: Bearer {KEY}\nX-Gateway-Key: {KEY}")
    with FakeServices(echo) as server:
        assert model_at(server, "openai").ask(ask_for("q", video)).value.said == "q"
    assert KEY not in str(server.calls[0].headers)


@both
def test_video_follows_no_redirect(kind, video):
    with FakeServices(in_turn(Status(307, headers={"location": "/elsewhere"}))) as server:
        with pytest.raises(InputError, match="base URL is wrong"):
            model_at(server, kind).ask(ask_for("q", video))
        assert len(server.calls) == 1


def test_gemini_is_not_paid_to_run_on(video):
    with FakeServices(in_turn(fake.RUNS_ON)) as server:
        assert model_at(server, "gemini").ask(ask_for("q", video)).reason == "truncated"
    assert len(server.calls) == 1


@both
def test_a_model_that_refuses_a_temperature_is_asked_without(kind, video):
    refusal = Status(400, {"message": "Unsupported value: 'temperature' does not support 0 with this model."})
    with FakeServices(
        lambda c: refusal if "temperature" in c.body.get("generationConfig", c.body) else echo(c)
    ) as server:
        model = model_at(server, kind)
        assert [model.ask(ask_for(words, video)).sampling["temperature"] for words in "ab"] == [None, None]
    assert len(server.calls) == 3


@pytest.mark.parametrize(
    ("name", "temperature", "budget"),
    [
        ("gemini-2.5-pro", 0, 128),
        ("models/gemini-2.5-pro", 0, 128),
        ("gemini-2.5-flash", 0, None),
        ("gemini-3-pro-preview", None, None),
        ("models/gemini-3.1-pro-preview", None, None),
        ("gemini-flash-latest", None, None),
    ],
)
def test_each_gemini_is_asked_as_the_official_judge_and_googles_guide_say(name, temperature, budget, video):
    with FakeServices(echo) as server:
        answer = open_model(f"gemini:{name}", base_url=server.url("gemini")).ask(ask_for("q", video))
    (call,) = server.calls
    config = call.body["generationConfig"]
    assert (config.get("temperature"), *config.get("thinkingConfig", {"": None}).values()) == (temperature, budget)
    assert (answer.sampling["temperature"], answer.sampling.get("thinking_budget")) == (temperature, budget)
    assert (call.parts[0]["mediaProcessing"], call.headers["X-Server-Timeout"]) == ("STATIC", "600")


def test_gemini_gets_a_whole_video_untouched_and_a_stretch_as_its_own_clip(video, tmp_path):
    with FakeServices(echo) as server:
        model = model_at(server, "gemini")
        model.ask(ask_for("whole", video, fps=60))
        model.ask(ask_for("part", video, start=1, end=2))
    whole, part = server.calls
    assert whole.media == [video.read_bytes()]
    assert [call.parts[0]["videoMetadata"]["fps"] for call in server.calls] == [24, 2]
    assert (part.body["generationConfig"]["temperature"], part.schema["required"]) == (0, ["said"])
    (tmp_path / "sent.mp4").write_bytes(part.media[0])
    assert read_video(tmp_path / "sent.mp4", fps=2).mean((1, 2, 3)) == pytest.approx([120, 170], abs=3)


@pytest.mark.parametrize(("last", "calls"), [("ACTIVE", 1), ("FAILED", 0)])
def test_gemini_gets_a_large_clip_by_an_upload_that_is_deleted(last, calls, video, monkeypatch):
    monkeypatch.setattr("mev_wan.vlm.services.gemini.INLINE_BYTES", 100)
    with FakeServices(echo) as server:
        server.file_states = ["PROCESSING", "PROCESSING", last]
        outcome = model_at(server, "gemini").ask(ask_for("q", video))
    assert (len(server.uploads), len(server.deleted), len(server.calls)) == (1, 1, calls)
    assert "fileData" in server.calls[0].parts[0] if calls else outcome.reason == "service"


RUN = """
import signal, sys
from mev_wan.vlm import ask_all, open_model
from tests.vlm.clips import ask_for
signal.signal(signal.SIGINT, signal.default_int_handler)
kind, url, video, store = sys.argv[1:]
ask_all(open_model(f"{kind}:m", base_url=url), [ask_for(str(n), video) for n in range(20)], store, concurrency=4)
"""


@pytest.mark.parametrize(("kind", "stop"), [("gemini", "SIGKILL"), ("openai", "SIGKILL"), ("openai", "SIGINT")])
def test_a_kill_repeats_only_the_calls_in_flight_and_ctrl_c_none(kind, stop, video, tmp_path, request):
    held = []

    def reply(call):
        if int(call.prompt) >= 9 and not server.closing.is_set():
            held.append(call.prompt)
            server.closing.wait()
        return echo(call)

    with FakeServices(reply) as server:
        command = [sys.executable, "-c", RUN, kind, server.url(kind), video, tmp_path]
        with subprocess.Popen(command, cwd=request.config.rootpath, stderr=subprocess.PIPE, text=True) as job:
            while len(held) < 4 and job.poll() is None:
                time.sleep(0.01)
            job.send_signal(getattr(signal, stop))
            if stop == "SIGINT":
                assert any("Saving the calls in flight" in line for line in job.stderr)
            else:
                job.wait()
            server.closing.set()
            job.communicate()
        questions = [ask_for(str(n), video) for n in range(20)]
        assert count_unanswered(model_at(server, kind), questions, tmp_path) == (11 if stop == "SIGKILL" else 7)
        answers = ask_all(model_at(server, kind), questions, tmp_path)
    assert [answer.value.said for answer in answers] == [str(n) for n in range(20)]
    repeated = Counter(call.prompt for call in server.calls) - Counter(map(str, range(20)))
    assert repeated == Counter(held if stop == "SIGKILL" else [])
