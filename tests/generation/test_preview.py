import json
import math

import numpy as np
from PIL import Image

from mev_wan import Event, MEVWanPipeline, Timeline
from mev_wan.generation.preview import frame_attention
from mev_wan.models.sampling import Sampling

SETTINGS = Sampling(num_frames=81)
SPANS = [(0, 20), (10, 30), (61, 81)]  # in frames: an overlap, then a gap
TIMELINE = Timeline("", [Event(name, *span) for name, span in zip("abc", SPANS, strict=True)])


def test_weights_follow_the_window_worked_by_hand():
    attention = frame_attention(TIMELINE, SETTINGS)
    assert (16 * attention.edges[:4]).tolist() == [0, 1, 5, 9]
    assert math.isclose(attention.weights[0, 0], math.exp(-(((0.475 - 0.35) / 0.1) ** 2) / 2), rel_tol=1e-4)
    at_frames_3_15_47_71 = attention.shares[[1, 4, 12, 18]]
    np.testing.assert_allclose(at_frames_3_15_47_71, [[1, 0, 0], [0.5, 0.5, 0], [0, 0, 0], [0, 0, 1]], atol=1e-3)


def test_an_adapters_own_binding_is_drawn():
    assert set(frame_attention(TIMELINE, SETTINGS, binding="hard-mask").weights.flat) == {0, 1}
    assert set(frame_attention(TIMELINE, SETTINGS, binding="paper").weights.flat) == {1}


def test_the_command_draws_each_timeline_and_loads_no_model(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(MEVWanPipeline, "from_pretrained", None)
    lines = [{"prompts": ["it costs $\\frac{ or $2 " * 30, "b"]}, TIMELINE.to_dict()]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, lines)))
    words = "preview", tmp_path / "t.jsonl", "--model", "nano", "--num-frames", 81, "--out", tmp_path / "p"
    assert cli(*words)[0] == 0
    pixels = np.asarray(Image.open(tmp_path / "p" / "t-0002.png").convert("RGB"))
    blue, orange, green = (
        np.nonzero((pixels == colour).all(-1))[1] for colour in ((31, 119, 180), (255, 127, 14), (44, 160, 44))
    )
    assert blue.min() < orange.min() < blue.max() < orange.max() < green.min()
    assert "--overwrite" in cli(*words)[1].err
