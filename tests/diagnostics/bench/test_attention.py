import pytest
import torch

from mev_kernels import block_sparse_attention, tiles
from mev_kernels.tiles import Tile
from mev_wan.diagnostics.bench import attention
from tests.cli.test_bench import rows

SMALL = ["--frames=5", "--tokens-per-frame=30", "--heads=1", "--head-dim=16", "--rounds=1"]


def test_both_kinds_of_block_are_timed_beside_dense_and_flex_gives_its_reason(cli):
    status, printed = cli("bench", "attention", *SMALL, "--backward", "--compile", "--device=cpu")
    table = rows(printed.out)
    assert status == 0 and len(table) == 5 and {"dense", "VSA", "SLA"} < set(table)
    assert all(float(table[f"ours ({blocks})"][-1]) < 1e-5 for blocks in (attention.TILES, attention.RUNS))
    assert printed.out.count("it has no backward pass on the CPU") == 2


def test_a_wrong_result_on_one_kind_of_block_fails_the_command(cli, monkeypatch):
    def wrong_on_runs(*arguments):
        return block_sparse_attention(*arguments) * (2 if arguments[4] == (128, 1, 1) and "auto" in arguments[7] else 1)

    monkeypatch.setattr(attention, "block_sparse_attention", wrong_on_runs)
    status, printed = cli("bench", "attention", *SMALL, "--no-compile")
    assert status == 1 and printed.out.count("**wrong**") == 1


def test_tuned_tiles_are_kept_and_later_launched(cli, tmp_path, monkeypatch, request):
    pytest.importorskip("triton")
    from mev_kernels.triton_base import Launch
    from mev_wan.diagnostics.bench import tune

    monkeypatch.setenv("MEV_KERNELS_TILES", str(path := tmp_path / "tiles.json"))
    request.addfinalizer(tiles.tuned_tiles.cache_clear)
    monkeypatch.setattr(tune, "_event_tiles", lambda trial, rig: [])
    monkeypatch.setattr(tune, "SPARSE_CANDIDATES", [small := Tile(64, 64, 2), large := Tile(128, 64, 1)])
    times = {tune.describe(small): 2, tune.describe(large): 1}
    monkeypatch.setattr(tune, "_seconds", lambda timing: times.get(timing.name, 4))
    assert cli("bench", "tune", *SMALL, "--tokens-per-frame=2", "--dtype=float16")[0] == 0
    assert list(tiles.read_tiles(path).values()) == [{"sparse_small_blocks": small, "sparse_large_blocks": large}]

    warps, device = [], "cuda" if torch.cuda.is_available() else "cpu"
    q, kept = torch.randn(1, 8, 1, 16, device=device).half(), torch.zeros(1, 1, 1, 1, dtype=torch.long)
    monkeypatch.setattr(Launch, "run", lambda self, run=Launch.run: run(self) or warps.append(self.options))
    for queries, tile in (64, small), (128, large):
        block_sparse_attention(q, q, q, kept, queries, 64, backend="triton")
        assert warps[-1]["num_warps"] == tile.warps
