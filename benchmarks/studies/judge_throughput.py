"""Calls in flight against a serial loop, through each real SDK, on a local server that replies after a fixed delay.

python -m benchmarks.studies.judge_throughput
"""

import time
from argparse import ArgumentParser
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from pydantic import BaseModel

from mev_wan.data import write_video
from mev_wan.progress import track
from mev_wan.vlm import Answer, Question, ask_all, open_model

SDKS = ("gemini", "openai")


class Reply(BaseModel):
    happened: bool


def make_questions(folder: Path, count: int) -> list[Question]:
    """Each about a video of its own: 17 frames of 32×32 noise, asked at 8 frames a second."""
    questions = []
    for index in track(range(count), "Writing videos"):
        path = folder / f"{index}.mp4"
        write_video(path, np.random.default_rng(index).integers(256, size=(17, 32, 32, 3), dtype=np.uint8), fps=16)
        questions.append(Question("Did it happen?", Reply, path, fps=8))
    return questions


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--videos", type=int, default=640)
    parser.add_argument("--delay", type=float, default=0.5, help="seconds for each reply")
    parser.add_argument("--concurrency", type=int, default=16)
    parser.add_argument("--sdks", nargs="+", choices=SDKS, default=SDKS)
    arguments = parser.parse_args()
    services = import_module("tests.vlm.fake_services")

    with TemporaryDirectory() as scratch:
        questions = make_questions(Path(scratch), arguments.videos)
        for kind in arguments.sdks:
            with services.FakeServices(lambda call: {"happened": True}, arguments.delay) as server:
                model = open_model(f"{kind}:fake", base_url=server.url(kind))
                model.ask(questions[0])  # imports the SDK
                start = time.perf_counter()
                outcomes = [model.ask(question) for question in track(questions, "One at a time")]
                middle, cpu = time.perf_counter(), time.process_time()
                outcomes += ask_all(model, questions, Path(scratch, kind), concurrency=arguments.concurrency)
                serial, together, cpu = middle - start, time.perf_counter() - middle, time.process_time() - cpu
            if len(server.calls) != len(outcomes) + 1 or not all(isinstance(outcome, Answer) for outcome in outcomes):
                raise SystemExit(f"{kind}: a call failed or was repeated")
            print(
                f"{kind}: serial {serial:.1f} s, {arguments.concurrency} in flight {together:.1f} s "
                f"({cpu:.1f} CPU s with the server's), {serial / together:.1f}×",
                flush=True,
            )


if __name__ == "__main__":
    main()
