from pathlib import Path

import torch
from safetensors.torch import load_file

from mev_wan import MEVWanPipeline
from mev_wan.data import read_annotations
from tests.fixtures import relative_error

STORED = Path(__file__).parent


def sample():
    pipe = MEVWanPipeline.from_pretrained(STORED / "v1" / "model")
    pipe.load_event_adapter(STORED / "v2" / "run" / "checkpoints" / "step-000004")
    timeline = read_annotations(STORED / "v1" / "annotations" / "takes.json")[0].timeline
    return pipe(timeline, num_frames=9, generator=torch.Generator().manual_seed(0), output_type="latent").frames


def test_an_adapter_samples_what_it_did():
    assert relative_error(sample(), load_file(STORED / "v2" / "sampled.safetensors")["latents"]) < 1e-4
