from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks.memory_estimate import peak
from mev_wan import Event, InputError, Timeline
from mev_wan.models import free_memory
from mev_wan.models.folder import ModelFolder
from mev_wan.models.footprint import Footprint, Weights
from mev_wan.models.generation import generate
from mev_wan.models.jobs import Planner
from mev_wan.models.loading import load_setup
from mev_wan.models.memory import Budget, check_memory, plain_out_of_memory
from mev_wan.models.sampling import Sampling
from mev_wan.models.setup import Runtime, Setup

GIB = 2**30
TIMELINE = Timeline("a ball", [Event("the red ball moves left", 0, 1)])
WAN = Footprint(
    {"patch_size": [1, 2, 2], "num_attention_heads": 12, "attention_head_dim": 128, "ffn_dim": 8960},
    {},
    {"text_encoder": Weights(11 * GIB, 0, 2 * GIB), "transformer": Weights(3 * GIB, 0, 0), "vae": Weights(0, 0, 0)},
    item_size=2,
)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def nano_job(**changes):
    return Planner(Setup(model="nano")).job(TIMELINE, Path("v.mp4"), "t.yaml", num_inference_steps=1, **changes)


def test_weights_are_counted_as_they_load(stock_folder):
    pipe = load_setup(Setup(model=str(stock_folder)), Runtime("cpu"))
    as_stored, halved = (Footprint.of(ModelFolder.find(stock_folder), size) for size in (4, 2))
    loaded = {
        part: sum(w.nbytes for w in getattr(pipe, part).parameters()) for part in ("transformer", "text_encoder", "vae")
    }
    assert {part: as_stored.weights[part].total for part in loaded} == loaded
    assert (as_stored.in_ram, halved.in_ram) == (0, (loaded["transformer"] + loaded["text_encoder"]) // 2)


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_the_estimate_is_below_the_measured_peak(device):
    job = nano_job(height=192, width=192, guidance_scale=1)
    footprint = Footprint.of(ModelFolder.find("nano"), 2 if device == "cuda" else 4)
    measured = peak(lambda: list(generate(load_setup(job.setup, Runtime(device)), [job.request])), torch.device(device))
    assert 10 << 20 < Budget(footprint, 0, device == "cuda").need(job.request.settings) <= measured


def test_advice_is_the_least_change_that_fits():
    minute, card = Sampling(num_frames=961), Budget(WAN, 24 * GIB, on_gpu=True)
    assert card.need(minute) == 14 * GIB + 241 * 30 * 52 * (4 * 1536 + 8960) * 2
    assert replace(card, free=36 * GIB).advice(minute).startswith("What should fit: --offload model; or --num-frames 7")
    assert replace(card, free=12 * GIB).advice(Sampling()).startswith("What should fit: --offload model --vae-tiling")
    assert replace(card, free=8 * GIB).advice(Sampling()).startswith("What should fit: --offload group --vae-tiling")
    assert "No request" in replace(card, free=GIB).advice(minute)

    tiled = replace(card, tiled=True)
    most = int(tiled.advice(minute).split("--num-frames ")[1].split(";")[0])
    assert tiled.is_ample(Sampling(num_frames=most))
    assert not tiled.is_ample(Sampling(num_frames=most + 4))


def test_limits_of_both_kinds_of_cgroup_and_of_their_parents_count(tmp_path):
    files = {
        "proc/self/cgroup": "4:memory:/job\n1:cpu:/\n0::/slurm/step\n",
        "sys/fs/cgroup/memory/job/memory.limit_in_bytes": "1000\n",
        "sys/fs/cgroup/memory/job/memory.stat": "total_cache 800\ntotal_rss 100\n",
        "sys/fs/cgroup/slurm/step/memory.max": "max\n",
        "sys/fs/cgroup/slurm/step/memory.stat": "anon 1\n",
        "sys/fs/cgroup/slurm/memory.max": "500\n",
        "sys/fs/cgroup/slurm/memory.stat": "anon 200\nfile 250\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(free_memory.cgroup_room(tmp_path)) == [900, 300]


def test_other_faults_are_not_called_out_of_memory():
    with pytest.raises(RuntimeError, match="shape"), plain_out_of_memory([nano_job()]):
        torch.ones(2).view(3)


@needs_gpu
def test_a_card_refuses_early_or_in_plain_words():
    check_memory([nano_job()], Runtime("cuda"))
    with pytest.raises(InputError, match=r"t\.yaml: .* on cuda.*What should fit"):
        check_memory([nano_job(height=8192, width=8192, num_frames=4093)], Runtime("cuda"))
    with pytest.raises(InputError, match="out of memory"), plain_out_of_memory([nano_job()]):
        torch.empty(2**42, device="cuda")
