"""Train an event adapter for LTX-Video in an ordinary Lightning Trainer: python train_ltx.py OUT

The model is tiny and random, and the data made up, so that it runs anywhere. To train the real LTX-Video, use its
pipeline's `transformer`, encode clips with its VAE, and get `events` and `frame_times` from
`mev_wan.models.hosts.encode_timelines`.
"""

import sys
from functools import partial

import torch
from diffusers import LTXVideoTransformer3DModel
from lightning import Trainer
from torch.utils.data import DataLoader

import mev_wan
from mev_wan.nn import EventCondition
from mev_wan.training import EventFlowMatching

torch.manual_seed(0)
sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "cross_attention_dim": 32, "caption_channels": 4}
base = LTXVideoTransformer3DModel(in_channels=4, out_channels=4, num_layers=1, **sizes)
TIMES = torch.arange(6) + 0.5  # of each latent frame, in seconds


def clip() -> dict:
    """Two events. Each has a caption of one token, which names the latent channel that is high while it plays."""
    captions, cut = torch.eye(4)[torch.randperm(4)[:2]], float(torch.randint(1, 6, ()))
    frames = captions[TIMES.gt(cut).long()] * 4 - 1
    return {
        "latents": frames.T[..., None, None].expand(-1, -1, 2, 2),  # [C,F,H,W]
        "text": torch.zeros(1, 4),  # the global prompt
        "events": EventCondition(captions[:, None], torch.ones(2, 1).bool(), torch.tensor([[0, cut], [cut, 6]])),
        "frame_times": TIMES,
    }


training, validation = (DataLoader([clip() for _ in range(count)], batch_size=32) for count in (2560, 64))
module = EventFlowMatching(mev_wan.add_event_branch(base, lora_rank=8), optimizer=partial(torch.optim.Adam, lr=1e-2))
trainer = Trainer(max_epochs=1, devices=1, logger=False, enable_checkpointing=False)
before = trainer.validate(module, validation)
trainer.fit(module, training)
after = trainer.validate(module, validation)
module.save_adapter(sys.argv[1])  # for mev_wan.load_event_adapter(pipe, OUT)
