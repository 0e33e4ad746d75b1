"""`doctor --model` passes healthy models, and names the part that a planted fault is in."""

import gc
import shutil

import pytest
import torch
from diffusers import AutoencoderKLWan, WanPipeline, WanTransformer3DModel
from transformers import UMT5EncoderModel

from mev_wan import MEVWanPipeline
from mev_wan.diagnostics import parity
from mev_wan.diagnostics.parity import judge
from mev_wan.models.folder import ModelFolder
from mev_wan.models.vae import wan
from mev_wan.nn import text_attention
from tests.fixtures import edit_json, stock_transformer

CPU = torch.device("cpu")
STEP = "one step of the transformer"


@pytest.fixture(autouse=True)
def _quick_collections():
    """The check collects garbage before each load, which need not look at all that has been imported."""
    gc.freeze()
    yield
    gc.unfreeze()


def wrong(folder, dtype=torch.float32):
    return [check.name for check in parity.compare_with_stock(ModelFolder.find(folder), CPU, dtype) if not check.ok]


def wrap(monkeypatch, owner, name, change):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: change(original(*args, **kwargs)))


def drop_padding(monkeypatch):
    wrap(monkeypatch, text_attention.TimedText, "of", lambda groups: groups._replace(bias=groups.bias * 0))


def swap_heads(monkeypatch):
    wrap(monkeypatch, text_attention, "event_attention", lambda attended: attended.flip(2))


def test_nano_passes_and_a_wrong_kernel_fails_the_command(cli, monkeypatch, caplog):
    monkeypatch.setenv("COLUMNS", "200")
    status, printed = cli("doctor", "--model", "nano", "--device", "cpu")
    assert "Keyword arguments" not in caplog.text
    assert (status, printed.out.count(" ok "), printed.out.count(" wrong ")) == (0, 5, 0)
    swap_heads(monkeypatch)
    status, printed = cli("doctor", "--model", "nano", "--dtype", "bfloat16")
    assert status == 1
    assert [STEP in line for line in printed.out.splitlines() if " wrong " in line] == [True]


def test_where_convolutions_run_in_tf32_nano_passes_and_small_faults_do_not(monkeypatch):
    def tf32(x):
        return ((x.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32)  # 10 of the mantissa's 23 bits

    def rounding(conv):
        return lambda x, weight, *arguments, **options: conv(tf32(x), tf32(weight), *arguments, **options)

    for name in ("conv2d", "conv3d"):
        monkeypatch.setattr(torch.nn.functional, name, rounding(getattr(torch, name)))
    assert wrong("nano") == []
    drop_padding(monkeypatch)
    wrap(monkeypatch, parity, "encode_frames", lambda encoded: encoded * 1.005)
    assert wrong("nano") == [STEP, "VAE's normalised latents"]


def test_in_bfloat16_thirty_layers_pass_and_dropped_padding_does_not(stock_folder, tmp_path, monkeypatch):
    WanPipeline.from_pretrained(stock_folder, transformer=stock_transformer(num_layers=30)).save_pretrained(tmp_path)
    monkeypatch.setattr(parity, "_check_vae", lambda _: [])
    assert wrong(tmp_path, torch.bfloat16) == []
    drop_padding(monkeypatch)
    assert wrong(tmp_path, torch.bfloat16) == [STEP]


def test_a_token_table_that_loads_as_zeros_for_stock_too_is_caught(stock_folder, monkeypatch):
    def zeroed(pipe):
        if pipe.text_encoder is not None:
            pipe.text_encoder.encoder.embed_tokens.weight.zero_()
        return pipe

    wrap(monkeypatch, parity.PartLoader, "load", zeroed)
    assert wrong(stock_folder)[0] == "text encoder's token table"


def test_faults_in_the_text_and_the_vae_are_each_named(stock_folder, monkeypatch):
    wrap(monkeypatch, MEVWanPipeline, "encode_texts", lambda texts: [rows[:-1] for rows in texts])
    wrap(monkeypatch, parity, "encode_frames", lambda encoded: encoded * 1.01)
    monkeypatch.setattr(wan, "_moved", lambda *_: {})
    assert wrong(stock_folder) == ["text embeddings", "VAE's normalised latents", "decoding in pieces"]


def test_wan22_in_shards_passes_with_one_part_in_memory_at_a_time(stock_folder, tmp_path, monkeypatch):
    patched = {"patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
    vae = AutoencoderKLWan(base_dim=4, num_res_blocks=1, is_residual=True, **patched)
    pipe = WanPipeline.from_pretrained(stock_folder, vae=vae, transformer_2=stock_transformer(1), boundary_ratio=0.875)
    pipe.save_pretrained(tmp_path)
    shutil.rmtree(tmp_path / "text_encoder")
    pipe.text_encoder.save_pretrained(tmp_path / "text_encoder", max_shard_size="20KB")
    edit_json(tmp_path / "model_index.json", expand_timesteps=True)
    del pipe, vae
    large, held = (UMT5EncoderModel, WanTransformer3DModel, AutoencoderKLWan), []

    def count(pipe):
        # Ours shares the weights of the stock transformer that it was made from.
        parts = [item for item in gc.get_objects() if issubclass(type(item), large)]
        held.append(len({next(part.parameters()).data_ptr() for part in parts}))
        return pipe

    wrap(monkeypatch, parity.PartLoader, "load", count)
    checks = list(parity.compare_with_stock(ModelFolder.find(tmp_path), CPU, torch.float32))
    assert all(check.ok for check in checks) and checks[3].name == f"{STEP}_2"
    assert checks[2].noise != checks[3].noise and held == [1] * 7


@pytest.mark.parametrize(
    ("result", "again", "ok"),
    [(1.02, 1.01, True), (1.04, 1.01, False), (1.00005, 1.0, True), (1.5, 2.0, False), (torch.nan, 1.01, False)],
)
def test_three_times_the_noise_is_allowed_within_a_floor_and_a_ceiling(result, again, ok):
    assert judge("", *(torch.full((4,), value) for value in (result, 1.0, again))).ok == ok


def test_bad_input_gets_one_message(cli, tmp_path):
    for words, cause in ((("--model", tmp_path), "no model_index.json"), (("--dtype", "float32"), "goes with --model")):
        status, printed = cli("doctor", *words)
        assert status == 1 and cause in printed.err
