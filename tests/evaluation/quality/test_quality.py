import csv
import json
import shlex
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mev_wan.data import read_video, write_video
from mev_wan.errors import InputError
from mev_wan.evaluation.features import Features, FrameEncoder
from mev_wan.evaluation.protocol.prompts import Asked
from mev_wan.evaluation.protocol.videos import videos_with_events
from mev_wan.evaluation.quality import quality_scores, stretch_scores
from tests.evaluation.saved_results import save_result, write_clip

TIMELINE = {
    "prompt": "a ramp",
    "events": [
        {"caption": "=1+1", "start": 0, "end": 1},
        {"caption": "blink", "start": 1, "end": 1.1},
        {"caption": "rest", "start": 2, "end": 4},
    ],
}


class Corners:
    """Features that can be read off a frame: its first pixel and its last."""

    batch_size, seen = 3, 0

    def features(self, frames):
        self.seen += len(frames)
        vectors = frames[:, 0, 0] - 127.5, frames[:, -1, -1] - 127.5
        return Features(*(vector / np.linalg.norm(vector, axis=1, keepdims=True) for vector in vectors))


@pytest.fixture(scope="module")
def tiny_clip_model(tmp_path_factory):
    from transformers import CLIPConfig, CLIPImageProcessorPil, CLIPModel

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text, vision = sizes | {"vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1}, sizes | {"image_size": 64}
    folder = tmp_path_factory.mktemp("clip")
    CLIPModel(CLIPConfig(text_config=text, vision_config=vision, projection_dim=8)).save_pretrained(folder)
    CLIPImageProcessorPil(size={"shortest_edge": 64}, crop_size=64).save_pretrained(folder)
    return folder


@pytest.fixture
def videos(tmp_path):
    write_clip(tmp_path / "videos" / "ramp.mp4", 16)
    (tmp_path / "videos" / "ramp.json").write_text(json.dumps({"timeline": TIMELINE}))
    return tmp_path / "videos"


def test_the_encoder_gives_the_stock_models_features_in_any_batches(tiny_clip_model):
    from transformers import CLIPImageProcessorPil, CLIPModel

    frames = np.random.default_rng(0).integers(0, 256, (5, 64, 64, 3), np.uint8)
    pixels = CLIPImageProcessorPil.from_pretrained(tiny_clip_model)(list(frames), return_tensors="pt").pixel_values
    with torch.no_grad():
        stock = CLIPModel.from_pretrained(tiny_clip_model)(torch.tensor([[0, 1]]), pixels).image_embeds
    ours = FrameEncoder(tiny_clip_model, batch_size=2)(frames)
    assert ours.dtype == np.float32
    np.testing.assert_allclose(ours, stock, atol=1e-5)
    assert FrameEncoder(tiny_clip_model, size=32)(frames).shape == (5, 8)


def test_a_wrong_encoder_fails_on_first_use_with_one_message(tmp_path):
    encoder = FrameEncoder(tmp_path)
    with pytest.raises(InputError, match="cannot be loaded as an image encoder"):
        encoder(np.zeros((1, 8, 8, 3), np.uint8))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 99), st.lists(st.tuples(st.integers(0, 10), st.integers(0, 10)), min_size=1, max_size=4))
def test_each_stretch_gets_vbenchs_formulas_from_one_pass(seed, stretches):
    frames, encoder = np.random.default_rng(seed).integers(0, 256, (10, 4, 4, 3), np.uint8), Corners()
    for (first, stop), found in zip(stretches, stretch_scores(iter(frames), encoder, stretches), strict=True):
        if len(clip := frames[first:stop]) < 2:
            assert found is None
            continue
        expected = [
            np.mean([(max(0, f[t] @ f[t - 1]) + max(0, f[t] @ f[0])) / 2 for t in range(1, len(f))])
            for f in Corners().features(clip)
        ]
        expected.append(1 - abs(np.diff(clip.astype(float), axis=0)).mean() / 255)
        assert list(found.values())[:3] == pytest.approx(expected)
    assert encoder.seen == 10


def test_memory_does_not_grow_with_length():
    def peak(count):
        tracemalloc.start()
        quality_scores((np.full((64, 64, 3), n % 256, np.uint8) for n in range(count)), Corners())
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(300) < 1.2 * peak(30)


def test_frozen_flickering_and_cut_clips_each_move_the_right_score():
    import matplotlib.cbook
    from PIL import Image

    photo = np.array(Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg")).resize((128, 150)))
    pan = np.stack([photo[10:122, 2 * n : 2 * n + 112] for n in range(4)])
    other = np.broadcast_to((np.indices((112, 112)).sum(0) // 8 % 2 * 200).astype(np.uint8)[..., None], pan.shape)
    flicker, cut, new_subject, new_background = (pan.copy() for _ in range(4))
    flicker[::2] = flicker[::2] * 0.6
    cut[2:] = new_background[2:] = other[2:]
    new_background[2:, 14:-14, 14:-14] = pan[2:, 14:-14, 14:-14]
    new_subject[2:, 18:-18, 24:-24] = other[2:, 18:-18, 24:-24]

    encoder = FrameEncoder(size=112)
    plain = quality_scores(pan, encoder)

    def falls(clip):
        return [plain[name] - score for name, score in quality_scores(clip, encoder).items()]

    assert list(quality_scores(pan[[0, 0, 0]], encoder).values()) == pytest.approx([1, 1, 1, 0], abs=1e-5)
    assert plain["motion"] > 0.2
    subject, background, steadiness, motion = falls(flicker)
    assert steadiness > 0.05 and max(abs(subject), abs(background)) < 0.02 and abs(motion) < 0.1
    assert min(falls(cut)[:2]) > 0.3
    subject, background, *_ = falls(new_subject)
    assert subject > background + 0.05
    subject, background, *_ = falls(new_background)
    assert background > subject + 0.05


def test_the_command_scores_events_lists_what_it_cannot_and_feeds_the_report(cli, videos, tiny_clip_model, tmp_path):
    frames = np.full((16, 16, 16, 3), 100, np.uint8)
    frames[9::2] = 151  # only the last event flickers, by a fifth of the range
    write_video(videos / "ramp.mp4", frames, 8, crf=1)
    (videos / "broken.mp4").write_text("no video")
    words = "quality", videos, "--encoder", tiny_clip_model, "--out", tmp_path / "judged"
    status, printed = cli(*words)
    assert status == 1 and "broken.mp4: corrupt" in printed.err and "ramp.mp4, event 2" in printed.err
    with (tmp_path / "judged" / "quality.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [(row["caption"], row["end"]) for row in rows] == [
        *[("", ""), ("'=1+1", "0.5")],
        *[("blink", "0.55"), ("rest", "2.0")],
    ]
    steadiness = [float(row["temporal_flickering"] or "nan") for row in rows]
    assert steadiness == pytest.approx([1 - 0.2 * 7 / 15, 1, np.nan, 0.8], abs=0.005, nan_ok=True)
    assert "pass --overwrite" in cli(*words)[1].err

    (videos / "ramp.json").unlink()
    save_result(tmp_path / "judged", "p", [True, True], videos / "ramp.mp4")
    assert cli("compare", tmp_path / "judged", "--out", tmp_path / "report")[0] == 0
    scores = json.loads((tmp_path / "report" / "statistics.json").read_text())["methods"]["judged"]["scores"]
    assert scores["temporal_flickering"]["value"] == steadiness[0]


def test_events_come_from_results_or_records_unless_a_sidecar_disagrees(cli, videos, tmp_path):
    def captions(name, *words):
        assert cli("vbench", "layout", videos, *words, "--out", tmp_path / name)[0] == 0
        return list(json.loads((tmp_path / name / "prompts.json").read_text()).values())[1:]

    save_result(tmp_path / "judged", "p", [True, True], videos / "ramp.mp4")
    refusal = cli("vbench", "layout", videos, "--results", tmp_path / "judged", "--out", tmp_path / "a")[1].err
    assert "generated for another prompt: 3 events against 2" in refusal
    (videos / "ramp.json").unlink()
    assert captions("a", "--results", tmp_path / "judged") == ["event 1 of p", "event 2 of p"]
    (videos / "ramp.mp4").rename(videos / "u_e1-e2_v05_x_seed0001.mp4")
    (tmp_path / "r.json").write_text(json.dumps([{"uuid": "u", "prompt_variant_id": 5, "event_captions": ["a", "b"]}]))
    assert captions("b", "--records", tmp_path / "r.json", "--equal-shares") == ["a", "b"]
    one, options = videos / "u_e1-e2_v05_x_seed0001.mp4", ("--records", tmp_path / "r.json", "--equal-shares")
    assert cli("vbench", "layout", one, *options, "--out", tmp_path / "c")[0] == 0
    assert list(json.loads((tmp_path / "c" / "prompts.json").read_text()).values())[1:] == ["a", "b"]


def test_a_wrong_sidecar_is_named_and_another_tools_is_passed_over(videos):
    (videos / "ramp.json").write_text('{"timeline": {"events": [{"caption": "x"}]}}')
    with pytest.raises(InputError, match=r"ramp\.json: timeline: event 1"):
        videos_with_events([videos / "ramp.mp4"], {})
    (videos / "ramp.json").write_text("[1]")
    assert videos_with_events([videos / "ramp.mp4"], {}) == {videos / "ramp.mp4": Asked()}


def test_clips_are_laid_out_for_vbench_and_its_results_read_back(cli, videos, tmp_path):
    out = tmp_path / "my clips"
    status, printed = cli("vbench", "layout", videos, "--out", out)
    words = shlex.split(printed.out.splitlines()[1])
    assert status == 0 and words[:5] == ["cd", str(out), "&&", "vbench", "evaluate"]
    options = dict(zip(words[5::2], words[6::2], strict=True))
    assert options["--mode"] == "custom_input" and len(options["--dimension"].split()) == 9
    clips, prompts = out / options["--videos_path"], json.loads((out / options["--prompt_file"]).read_text())
    assert {clip.name for clip in clips.iterdir()} == prompts.keys()
    assert list(prompts.values()) == ["a ramp. =1+1, then blink, then rest", "=1+1", "rest"]
    whole, first, last = prompts
    assert (clips / whole).read_bytes() == (videos / "ramp.mp4").read_bytes()
    assert read_video(clips / last).mean((1, 2, 3)) == pytest.approx(np.linspace(0, 255, 16)[8:], abs=3)
    assert "run VBench first" in cli("vbench", "read", out)[1].err
    assert "not empty" in cli("vbench", "layout", videos, "--out", out)[1].err

    def save(time, **dimensions):  # in the layout of vbench 0.1.5
        content = {
            name: [0.5, [{"video_path": f"clips/{clip}", "video_results": value} for clip, value in values.items()]]
            for name, values in dimensions.items()
        }
        (out / options["--output_path"]).mkdir(exist_ok=True)
        (out / options["--output_path"] / f"results_{time}_eval_results.json").write_text(json.dumps(content))

    save(1, imaging_quality={whole: 10.0, last: 50.0}, dynamic_degree={whole: True, first: False, last: True})
    status, printed = cli("vbench", "read", out)
    assert status == 1 and f"{first}: VBench gave no imaging_quality" in printed.err
    save(2, imaging_quality={whole: 70.0, first: 60.0})
    assert cli("vbench", "read", out)[0] == 0
    [video] = json.loads((out / "vbench.json").read_text())["videos"]
    assert video["scores"] == {"vbench_imaging_quality": 0.7, "vbench_dynamic_degree": 1}
    events = [[event["scores"].get(name) for name in video["scores"]] for event in video["events"]]
    assert events == [[0.6, 0], [None, None], [0.5, 1]]
    save(3, imaging_quality={"other.mp4": 1.0})
    assert "other.mp4 is not one of the clips" in cli("vbench", "read", out)[1].err


def test_quality_scores_of_replaced_videos_or_with_other_options_are_not_compared(cli, tiny_clip_model, tmp_path):
    encoder = shutil.copytree(tiny_clip_model, tmp_path / "encoder")

    def measure(name, *words):
        words = "--encoder", encoder, "--out", tmp_path / name, "--overwrite", *words
        assert cli("quality", tmp_path / f"{name}.mp4", *words)[0] == 0

    def compare():
        return cli("compare", tmp_path / "a", tmp_path / "b", "--out", tmp_path / "report")[1].err

    for name in "ab":
        save_result(tmp_path / name, "p", [True, False], write_clip(tmp_path / f"{name}.mp4", 8))
        measure(name)
    assert compare() == ""
    write_video(tmp_path / "b.mp4", read_video(tmp_path / "b.mp4"), 8)
    assert "b.mp4: has changed since `mev-wan quality` read it" in compare()
    measure("b")
    assert "another fps ([16.0] against [8.0])" in compare()
    measure("a", "--fps", 8)
    assert compare() == ""
    (encoder / "config.json").write_text((encoder / "config.json").read_text() + " ")
    measure("b")
    assert "another encoder" in compare()


def test_vbenchs_scores_of_a_replaced_video_are_refused(cli, tmp_path):
    out = tmp_path / "a" / "vbench"
    save_result(tmp_path / "a", "p", [True, False], video := write_clip(tmp_path / "v.mp4", 8))
    assert cli("vbench", "layout", video, "--out", out)[0] == 0
    (out / "results").mkdir()
    scores = {"dynamic_degree": [1, [{"video_path": "clips/000000_whole.mp4", "video_results": 1}]]}
    (out / "results" / "1_eval_results.json").write_text(json.dumps(scores))
    commands = ("vbench", "read", out), ("compare", tmp_path / "a", "--out", tmp_path / "report")
    assert [cli(*words)[0] for words in commands] == [0, 0]
    write_clip(video, 8, shade=100)
    assert all("v.mp4: has changed since `mev-wan vbench" in cli(*words)[1].err for words in commands)
