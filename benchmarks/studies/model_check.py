"""`doctor --model` at Wan 1.3B's size on random weights: its margins in bfloat16, with and without a planted fault.

The text encoder has UMT5-XXL's 24 layers at a sixteenth of its width. Run: python -m benchmarks.studies.model_check
"""

import string
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from torch import Tensor
from transformers import T5Tokenizer, UMT5Config, UMT5EncoderModel

from mev_wan.diagnostics.parity import compare_with_stock
from mev_wan.models.folder import ModelFolder
from mev_wan.models.wan import transformer as wan_transformer
from mev_wan.models.wan.context import TextGroups, collapse_padding

TEXT_DIM = 256


def write_model(folder: Path) -> None:
    torch.manual_seed(0)
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters]
    tokenizer = T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=300)
    text = UMT5Config(vocab_size=len(tokenizer), d_model=TEXT_DIM, d_ff=640, num_layers=24, num_heads=4)
    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)
    encoder, vae = UMT5EncoderModel(text), AutoencoderKLWan()
    torch.set_default_dtype(torch.bfloat16)  # half the memory
    transformer = WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=30, text_dim=TEXT_DIM)
    torch.set_default_dtype(torch.float32)
    WanPipeline(tokenizer, encoder, vae, scheduler, transformer).save_pretrained(folder)


def without_padding(text: Tensor) -> TextGroups:
    groups = collapse_padding(text)
    return groups._replace(bias=groups.bias * 0)


def main() -> None:
    with TemporaryDirectory() as folder:
        write_model(Path(folder))
        for title, collapse in (("healthy", collapse_padding), ("padding dropped", without_padding)):
            with patch.object(wan_transformer, "collapse_padding", collapse):
                for check in compare_with_stock(ModelFolder.find(folder), torch.device("cpu"), torch.bfloat16):
                    print(title, check, check.ok, flush=True)


if __name__ == "__main__":
    main()
