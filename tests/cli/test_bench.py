import json
import re
import shutil
from functools import partial

import numpy as np
import pytest
import torch

from mev_kernels import tiles
from mev_kernels.check import TOLERANCE, ragged_problem, relative_errors
from mev_kernels.tiles import Tile
from mev_wan.diagnostics.bench import op, rig, video
from mev_wan.models.wan import float8
from mev_wan.models.wan.videos import Videos
from tests.stored.test_v1 import V1

SMALL = "--frames 2 --tokens-per-frame 6 --heads 2 --head-dim 16 --events 3 --rounds 1".split()  # noqa: SIM905


def rows(text):
    """Each contender's cells."""
    cells = [[cell.strip() for cell in line.split("│")[1:-1]] for line in text.splitlines() if line.startswith("│")]
    return {row[0]: row[1:] for row in reversed(cells)}  # of the first table that has it


@pytest.mark.parametrize(
    ("words", "baseline", "checked"),
    [
        ("op --backward", "dense mask", True),
        ("layer", "plain torch", True),
        ("step --layers 1", "stock", True),
        ("train --layers 1", "stock", False),
        ("video --layers 1", "stock", False),
    ],
)
def test_each_case_prints_time_memory_and_error_beside_a_baseline(words, baseline, checked, cli, monkeypatch):
    monkeypatch.setattr(rig, "Widths", partial(rig.Widths, text=24, text_ffn=32, text_heads=1, vae=4))
    status, printed = cli("bench", *words.split(), *SMALL, "--device", "cpu")
    assert status == 0 and "float32: 2 frames of 6 tokens, 2 heads of 16, 3 events" in printed.out
    assert ("32×48×5" in printed.out) == ("--layers" in words)
    table = rows(printed.out)
    for name in ("ours", baseline):
        wall, _, _, _, device, memory, _ = table[name]
        assert re.fullmatch(r"[\d.]+ [mµ]?s", wall) and device.endswith("s") and memory.endswith("B")
    assert float(table["ours"][-1]) < 1e-5 if checked else not table["ours"][-1]
    assert "Not measured" in printed.out  # the compiled contenders


def test_a_videos_stages_add_up_and_no_contender_writes_noise(cli, monkeypatch):
    monkeypatch.setattr(rig, "Widths", partial(rig.Widths, text=24, text_ffn=32, text_heads=1, vae=4))
    monkeypatch.setattr(float8, "DEVICES", ("cpu",))
    monkeypatch.setattr(video, "USUAL_STEPS", 1)
    written, methods, read = [], [], Videos.each
    monkeypatch.setattr(video, "write_video", lambda _, frames, fps: written.append(np.stack(list(frames))))
    monkeypatch.setattr(Videos, "each", lambda self: methods.append(self.method["self_attention"]) or read(self))
    status, printed = cli("bench", "video", "--layers=1", *SMALL, "--device=cpu")
    totals, stages = map(rows, printed.out.split("denoising", 1))
    assert status == 0 and {"stock", "ours", "ours, VSA", "ours, VSA, float8, tiny decoder"} <= stages.keys()
    assert methods[:3] == ["dense", "vsa", "vsa"]

    def seconds(cell):
        return float(cell.split()[0]) * {"s": 1, "ms": 1e-3, "µs": 1e-6}[cell.split()[1]]

    for name, cells in stages.items():
        assert len(cells) == 4 and 0 < sum(map(seconds, cells)) <= 1.02 * seconds(totals[name][0])
    assert all(np.array_equal(frames, written[0]) for frames in written) and written[0].shape == (5, 32, 48, 3)
    assert np.abs(np.diff(written[0].astype(int), axis=2)).mean() < 10  # uniform noise gives 85


def test_a_wrong_result_of_ours_fails_the_command(cli, monkeypatch):
    def doubled(*arguments, real=op.event_attention, **options):
        return real(*arguments, **options) * (1 if options else 2)

    monkeypatch.setattr(op, "event_attention", doubled)
    status, printed = cli("bench", "op", *SMALL, "--no-compile")
    assert status == 1 and "wrong" in rows(printed.out)["ours"][-1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("op --frames 0", "--frames must be from 1"),
        ("layer --rounds -1", "--rounds must be from 1"),
        ("op --head-dim 7", "must be even"),
        ("op --device meta", "benchmarks run on a CPU"),
        ("step --tokens-per-frame 1031", "not 5 frames of 1×1031 tokens"),
        ("tune --head-dim 256", "head sizes up to 128"),
    ],
)
def test_bad_sizes_get_one_message(words, message, cli):
    status, printed = cli("bench", *words.split(), *["--device", "cpu"] * ("meta" not in words))
    assert status == 1 and message in printed.err and not printed.out


@pytest.fixture
def tiles_file(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("MEV_KERNELS_TILES", str(path := tmp_path / "tiles.json"))
    tiles.tuned_tiles.cache_clear()
    yield path
    tiles.tuned_tiles.cache_clear()


def test_tuning_keeps_the_fastest_right_tiles_and_later_calls_launch_them(tiles_file, cli, monkeypatch):
    from mev_kernels.event import launch
    from mev_kernels.triton_base import Launch, architecture_of
    from mev_wan.diagnostics.bench import tune

    fast, broken, unfit = Tile(64, 64, 4), Tile(64, 64, 8), Tile(64, 64, 2)
    seconds = {tune.describe(tile): time for tile, time in ((fast, 3), (broken, 1), (unfit, 2))}
    launched = []

    def run(self, real=Launch.run):
        warps, large = self.options["num_warps"], self.options["BLOCK_N"] == 64
        if "BLOCK_M" in self.options:
            launched.append((self.options["BLOCK_M"], self.options["BLOCK_N"], warps))
        if large and warps == unfit.warps and self.arguments[2] is not None:  # only in training
            raise RuntimeError("out of shared memory")
        q = self.arguments[0] * (2 if large and warps == broken.warps else 1)
        real(self._replace(arguments=(q, *self.arguments[1:])))

    monkeypatch.setattr(Launch, "run", run)
    monkeypatch.setattr(tune, "CANDIDATES", {"streaming": [broken, unfit, fast], "backward": []})
    monkeypatch.setattr(tune, "_sparse_tiles", lambda trial, rig: [])
    monkeypatch.setattr(tune, "_seconds", lambda timing: seconds.get(timing.name, 6))
    shutil.copy(V1 / "tiles.json", tiles_file)
    sizes = ["--frames=1", "--tokens-per-frame=4", "--heads=1", "--head-dim=16", "--events=2", "--rounds=1"]
    status, printed = cli("bench", "tune", *sizes, "--dtype=float32")
    assert status == 0 and "streaming: 64×64, 4 warps, 1 stage, at 2.00×" in printed.out

    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    built_in, earlier = launch.built_in_tiles("", torch.float32, 16), tiles.read_tiles(V1 / "tiles.json")
    key = tiles.tuning_key(architecture_of(device), torch.float32, 16)
    assert len(earlier) == 1 and tiles.read_tiles(tiles_file) == earlier | {key: built_in | {"streaming": fast}}
    launched.clear()
    problem = ragged_problem(device, torch.float32, batch=1, heads=1, tokens_per_frame=3, max_length=4, head_dim=16)
    assert max(relative_errors(problem, "triton").values()) < TOLERANCE[torch.float32]
    assert launched == [fast[:3], built_in["backward"][:3]]
    assert tiles.tuned_tiles(architecture_of(device), torch.float32, 32) == {}


@pytest.mark.parametrize(("version", "applied"), [("v1", set()), ("v2", {"streaming", "backward"})])
def test_stored_tiles_open_and_apply_only_to_their_own_kernels(version, applied, tiles_file, monkeypatch):
    from mev_kernels.event import launch

    shutil.copy(V1.parent / version / "tiles.json", tiles_file)
    *_, key = tiles.read_tiles(tiles_file)
    monkeypatch.setattr(tiles, "tuning_key", lambda *_: key)
    stored = tiles.tuned_tiles("interpreter", torch.bfloat16, 16)
    used = launch._tiles("interpreter", torch.empty(16, dtype=torch.bfloat16))
    assert len(stored) >= 2 and {name for name, tile in used.items() if tile in stored.values()} == applied


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:40], "not a file of tuned tiles"),
        (lambda text: text.replace('"warps": 4', '"warps": 3'), "not a file of tuned tiles"),
        (lambda text: "[]", "not a file of tuned tiles"),
        (lambda text: json.dumps({"format_version": 3}), "cannot read format 3"),
    ],
)
def test_a_damaged_file_of_tiles_stops_no_kernel_and_is_not_overwritten(change, message, tiles_file, cli, caplog):
    tiles_file.write_text(text := change((V1 / "tiles.json").read_text()))
    assert tiles.tuned_tiles("gfx90a", torch.bfloat16, 128) == {}
    assert message in caplog.text
    status, printed = cli("bench", "tune")
    assert status == 1 and f"{tiles_file}: " in printed.err and message in printed.err
    assert tiles_file.read_text() == text
