"""What runs without ComfyUI."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from comfyui.text import timeline_from_text
from mev_wan import InputError, read_timeline

ROOT = Path(__file__).parents[2]
EVENTS = [{"caption": "a 🐇 runs", "start": 0, "end": 1.5}, {"caption": "it stops", "duration": 2, "weight": 2}]
DIRECTOR = {"version": 1, "settings": {"frame_rate": 16, "duration_frames": 49}, "global_prompt": "g"}


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        (".yaml", (ROOT / "examples" / "ball.yaml").read_text()),
        (".json", json.dumps({"prompt": "p", "events": EVENTS}, indent="\t")),
        (".json", json.dumps({"mev_wan_version": "0.1.0", "timeline": {"events": EVENTS}})),
        (".srt", "1\n00:00:00,000 --> 00:00:01,500\na <i>b</i>\n\n2\n00:00:01,500 --> 00:00:03,000\nc\n"),
        (".vtt", "WEBVTT\n\n00:00.000 --> 00:01.500\na\n\n00:01.500 --> 00:03.000\nb\n"),
        (".txt", "a [0-20] | b [20-100]"),
        (".json", json.dumps([{"global_prompt": "g", "local_prompts": ["a", "b"], "segment_lengths": [9, 12]}])),
        (".jsonl", json.dumps({"prompts": ["a", "b"], "switch_frame_indices": [9], "num_output_frames": 21})),
        (".json", json.dumps({"prompt": [[0, 0, 4], [10, 4, 10], ["scene", "a", "b"]]})),
        (".json", json.dumps(DIRECTOR | {"timeline": {"segments": [{"length": 9, "prompt": "a", "type": "text"}]}})),
    ],
)
def test_pasted_text_is_read_as_its_file_is(tmp_path, suffix, text):
    (path := tmp_path / f"timeline{suffix}").write_text(text, encoding="utf-8")
    for pasted in (text, "\ufeff" + text.replace("\n", "\r\n") + "\r\n\r\n"):
        assert timeline_from_text(pasted) == read_timeline(path)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"events": EVENTS, "keyframes": [{"time": 1, "image": "a.png"}]}, "`keyframes`"),
        (DIRECTOR | {"timeline": {"segments": [{"length": 9, "prompt": "a", "imageFile": "a.png"}]}}, "`keyframes`"),
        ({"events": [EVENTS[0], EVENTS[1] | {"lora": "a.safetensors"}]}, "event 2: .*`lora`"),
        ({"events": EVENTS, "references": ["a.png"]}, "references"),
        (" ", "not a timeline"),
        (str(ROOT / "examples" / "ball.yaml"), "not a timeline"),
        pytest.param("a | b" * 300_000, "limit of 1 MiB", id="too long"),
    ],
)
def test_what_comfyui_cannot_honour_is_refused_by_name(document, message):
    with pytest.raises(InputError, match=message):
        timeline_from_text(document if isinstance(document, str) else json.dumps(document))


def test_the_nodes_import_nothing_that_comfyui_lacks():
    lacking = ["accelerate", "diffusers", "ftfy", "json5", "jsonargparse", "lightning", "matplotlib", "peft", "pyarrow"]
    code = f"import sys; sys.modules.update(dict.fromkeys({lacking})); import comfyui"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
