from pathlib import Path

import pytest
import torch

from mev_wan import InputError
from mev_wan.generation import memory
from mev_wan.generation.load import load_setup
from mev_wan.generation.options import Runtime, Setup
from mev_wan.models.folder import ModelFolder
from mev_wan.models.sampling import Sampling

GIB = 2**30
SMALL = {"num_attention_heads": 12, "ffn_dim": 8960}, 2.7, 0
LARGE = {"num_attention_heads": 40, "ffn_dim": 13824}, 26.6, 0
EXPERTS = *LARGE[:2], 26.6
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_weights_are_counted_as_they_load(stock_folder):
    pipe, model = load_setup(Setup(model=str(stock_folder)), Runtime(device="cpu")), ModelFolder.find(stock_folder)
    for part in ("transformer", "text_encoder", "vae"):
        loaded = sum(weight.nbytes for weight in getattr(pipe, part).parameters())
        assert memory.weight_bytes(model, part, torch.float32) == loaded
        assert memory.weight_bytes(model, part, torch.float32, only_converted=True) == 0
        assert memory.weight_bytes(model, part, torch.bfloat16, only_converted=True) == loaded // 2


@pytest.mark.parametrize(
    ("wan", "card", "offload"),
    [
        *[(SMALL, card, offload) for card, offload in ((79, "none"), (23, "text"), (11, "text"), (5, "group"))],
        *[(LARGE, card, offload) for card, offload in ((79, "none"), (39, "text"), (23, "group"))],
        (EXPERTS, 47, "model"),
    ],
)
def test_the_offload_suits_the_card(monkeypatch, wan, card, offload):
    sizes = {"text_encoder": 10.6, "vae": 0.5, "transformer": wan[1], "transformer_2": wan[2]}
    configs = {"vae": {}, "transformer": wan[0] | {"attention_head_dim": 128, "patch_size": [1, 2, 2]}}
    monkeypatch.setattr(memory, "weight_bytes", lambda _, part, __: sizes.get(part, 0) * GIB)
    monkeypatch.setattr(ModelFolder, "config", lambda _, part: configs.get(part, {}))
    assert memory.choose_offload(ModelFolder("wan", Path()), Sampling(), torch.bfloat16, card * GIB) == offload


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
    assert list(memory.cgroup_room(tmp_path)) == [900, 300]


def test_other_faults_are_not_called_out_of_memory():
    with pytest.raises(RuntimeError, match="shape"), memory.explaining_out_of_memory(Sampling()):
        torch.ones(2).view(3)


@needs_gpu
def test_a_card_refuses_early_or_in_plain_words():
    model, card = ModelFolder.find("nano"), torch.device("cuda", 0)
    memory.check_memory(model, model.info.sampling, torch.bfloat16, card)
    with pytest.raises(InputError, match=r"on cuda.*What should fit"):
        memory.check_memory(model, Sampling(height=8192, width=8192, num_frames=4093), torch.bfloat16, card)
    with pytest.raises(InputError, match="out of memory"), memory.explaining_out_of_memory(Sampling()):
        torch.empty(2**42, device="cuda")
