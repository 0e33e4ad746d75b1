"""CPU seconds for a local model to load, to read a video's frames, and to write its answer.

python -m benchmarks.studies.local_vlm VIDEO
"""

import time
from argparse import ArgumentParser
from pathlib import Path

from pydantic import BaseModel, Field

from mev_wan.vlm import Answer, Question, open_model


class Short(BaseModel):
    moves: bool


class Long(BaseModel):
    sentences: list[str] = Field(min_length=4, max_length=4)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("video", type=Path)
    parser.add_argument("--model", default="local:HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    arguments = parser.parse_args()
    model = open_model(arguments.model)
    cases: list[tuple[str, float | None, type[BaseModel]]]
    cases = [("load, then 1 frame", 0.1, Short), ("1 frame", 0.1, Short), ("long", 0.1, Long), ("all", None, Short)]
    for name, end, schema in cases:
        start = time.process_time()
        answer = model.ask(Question("Describe the video, in JSON.", schema, arguments.video, fps=8, end=end))
        if not isinstance(answer, Answer):
            raise SystemExit(str(answer))
        print(f"{name}: {time.process_time() - start:.1f} CPU s, {len(answer.text)} characters, {answer.sampling}")


if __name__ == "__main__":
    main()
