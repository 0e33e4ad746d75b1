"""Tiny Wan models on random weights, in stock diffusers' own classes and folder layout."""

import json
import os
import shutil
import string
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import av
import pytest
import torch

SHARED = Path(__file__).parents[2] / "shared" / "data"
TEXT_DIM = 24
QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"


def relative_error(actual, expected):
    actual, expected = torch.as_tensor(actual).detach().double(), torch.as_tensor(expected).detach().double()
    return float((actual - expected).norm() / expected.norm())


def stock_transformer(seed=0, **changes):
    from diffusers import WanTransformer3DModel

    torch.manual_seed(seed)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "ffn_dim": 48, "num_layers": 2, "freq_dim": 16}
    model = WanTransformer3DModel(**sizes | {"text_dim": TEXT_DIM} | changes)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" in name:  # ones and zeros would hide a norm that is skipped or mixed up
                weight += 0.2 * torch.randn_like(weight)
    return model.eval()


def write_stock_folder(folder, seed=0):
    from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline
    from transformers import T5Tokenizer, UMT5Config, UMT5EncoderModel

    words = ["▁", *string.ascii_letters, *string.digits, *string.punctuation, "▁the", "▁ball", "▁moves"]
    vocabulary = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *((word, -1.0) for word in words)]
    tokenizer = T5Tokenizer(vocab=vocabulary, extra_ids=300)
    transformer = stock_transformer(seed)
    text = UMT5Config(vocab_size=len(tokenizer), d_model=TEXT_DIM, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)
    vae = AutoencoderKLWan(base_dim=4, num_res_blocks=1)
    WanPipeline(tokenizer, UMT5EncoderModel(text), vae, scheduler, transformer).save_pretrained(folder)

    # Wan's published configs differ from what is saved today in these ways.
    edit_json(folder / "text_encoder" / "config.json", tie_word_embeddings=False)
    edit_json(folder / "vae" / "config.json", drop=["scale_factor_temporal", "scale_factor_spatial"])
    return folder


def write_nano_lora(path):
    from safetensors.torch import save_file

    layer = "transformer.blocks.0.attn1.to_v.lora_{}.weight"
    save_file({layer.format("A"): torch.randn(2, 128) / 9, layer.format("B"): torch.randn(128, 2) / 9}, path)
    return path


def edit_json(path, drop=(), **changes):
    content = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(content | changes))


def random_events(batch=2, dim=TEXT_DIM, dtype=torch.float32):
    """Three events of unequal captions over 1.3 s, and the times of six latent frames."""
    from mev_wan.nn import EventCondition

    mask = (torch.arange(5) < torch.tensor([5, 2, 3])[:, None]).expand(batch, -1, -1)
    spans = torch.tensor([[0.0, 0.3], [0.3, 0.9], [0.9, 1.3]], dtype=dtype).expand(batch, -1, -1)
    times = torch.tensor([0.03, 0.19, 0.44, 0.69, 0.94, 1.19], dtype=dtype).expand(batch, -1)
    return EventCondition(torch.randn(batch, 3, 5, dim, dtype=dtype), mask, spans), times


def disturb_adapter(model):
    """Stand in for training: no LoRA or gate is left at zero."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "event_" in name:
                weight += 0.5 if name.endswith("gate") else 0.05 * torch.randn_like(weight)
    return model


@contextmanager
def locked_by_another_process(folder):
    script = (
        "import sys, pathlib, mev_wan.files.locks as m\nwith m.locked(pathlib.Path(sys.argv[1]), ''): input('held\\n')"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, folder], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        try:
            holder.stdout.readline()
            yield
        finally:
            holder.kill()


@pytest.fixture(scope="session")
def stock_folder(tmp_path_factory):
    return write_stock_folder(tmp_path_factory.mktemp("models") / "tiny-wan")


@pytest.fixture(scope="session")
def toy_release(tmp_path_factory):
    from mev_wan.toy.dataset import write_dataset

    return write_dataset(tmp_path_factory.mktemp("release"), 6).parents[1]


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        (pytest.fail if "CI" in os.environ else pytest.skip)("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=[*QUIET.split(), "--disable-sync"])
        yield browser
        browser.close()


@pytest.fixture
def cli(capsys):
    """Run a command in this process. Gives its exit status, and what it printed."""
    from mev_wan.cli import main

    def run(*words):
        capsys.readouterr()
        return main([str(word) for word in words]), capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def baseline_cache(toy_release, stock_folder, tmp_path_factory):
    """Three frames of three tokens: two ranks get five and four, and the second starts in mid-frame."""
    from mev_wan.cli import main

    out = tmp_path_factory.mktemp("baselines")
    words = toy_release / "annotations" / "mev.json", "--videos", toy_release, "--model", stock_folder, "--out", out
    assert (
        main(["prepare", *map(str, words), "--height=16", "--width=48", "--num-frames=9", "--baselines", "--paper"])
        == 0
    )
    return out


def delay_picture(source, target, seconds):
    """A copy of a video's packets, whose picture starts `seconds` after a track of silence."""
    with av.open(source) as old, av.open(target, "w") as new:
        video, sound = new.add_stream_from_template(old.streams.video[0]), new.add_stream("aac", 48_000)
        silence = av.AudioFrame.from_ndarray(torch.zeros(2, 48_000).numpy(), "fltp", "stereo")
        silence.sample_rate, silence.pts = 48_000, 0
        new.mux(sound.encode(silence) + sound.encode(None))
        for packet in old.demux(video=0):
            if packet.size:
                shift = round(seconds / packet.time_base)
                packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, video
                new.mux(packet)
    return target


@pytest.fixture
def first_use_checks(monkeypatch):
    """The back end "auto" takes Triton on a CPU too, and no kernel has been checked yet."""
    pytest.importorskip("triton")
    from mev_kernels import first_use

    monkeypatch.setattr(first_use, "CHECKED_DEVICES", ("cpu", "cuda"))
    monkeypatch.setattr(first_use, "_faults", {})
    first_use._warn_once.cache_clear()
