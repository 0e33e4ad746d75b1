"""nano in ComfyUI's own classes. Tests that use `comfy` skip unless COMFYUI names a checkout."""

import asyncio
import json
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from mev_wan.models.folder import NANO

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def comfy(tmp_path_factory):
    """ComfyUI's `nodes`, once its own loader has found ours in `custom_nodes`."""
    if not (checkout := os.environ.get("COMFYUI")):
        pytest.skip("COMFYUI does not name a checkout of ComfyUI")
    base = tmp_path_factory.mktemp("comfy")
    shutil.copytree(ROOT / "comfyui", base / "custom_nodes" / "mev-wan")
    shutil.copytree(NANO / "adapter", base / "models" / "event_adapters" / "nano")
    sys.path.append(checkout)
    from comfy.cli_args import args

    args.cpu, args.base_directory = True, str(base)
    import nodes

    path = sys.path.copy()
    asyncio.run(nodes.init_external_custom_nodes())
    sys.path[:] = path  # the loader puts ComfyUI's inner modules first
    for name in ("hunyuan", "video", "wan"):
        assert asyncio.run(nodes.load_custom_node(str(Path(checkout, "comfy_extras", f"nodes_{name}.py"))))
    return SimpleNamespace(nodes=nodes, base=base, adapters=base / "models" / "event_adapters")


@pytest.fixture(scope="session")
def clip(comfy):
    """ComfyUI's UMT5 and its prompt parser, with nano's weights and vocabulary."""
    from comfy import sd, sd1_clip
    from comfy.text_encoders import t5, wan
    from transformers import PreTrainedTokenizerFast

    config = json.loads((NANO / "text_encoder" / "config.json").read_text()) | {"dense_act_fn": "gelu_pytorch_tanh"}

    def encoder(**options):
        masks = {"enable_attention_masks": True, "zero_out_masked": True, "special_tokens": {"end": 1, "pad": 0}}
        own = {"clip_model": sd1_clip.SDClipModel, "textmodel_json_config": config, "model_class": t5.T5}
        return sd1_clip.SD1ClipModel(name="umt5xxl", **own, **masks, **options)

    with pytest.MonkeyPatch.context() as patch:
        words = PreTrainedTokenizerFast(tokenizer_file=str(NANO / "tokenizer" / "tokenizer.json"))
        patch.setattr(wan.SPieceTokenizer, "from_pretrained", lambda path: words)
        target = SimpleNamespace(params={}, clip=encoder, tokenizer=wan.WanT5Tokenizer)
        made = sd.CLIP(target, [str(comfy.base)], model_options={"dtype": torch.float32})
    missing, _ = made.load_sd(load_file(NANO / "text_encoder" / "model.safetensors"))
    assert not missing
    return made
