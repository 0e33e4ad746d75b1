"""Bindings as a user would write them. Importing or running this file registers them."""

import torch

from mev_wan.nn import ReRoPE, register_binding


class Learned(ReRoPE):
    """It has a scalar, a layer with a LoRA target's name, a frozen weight, and a weight that only the offset uses."""

    def __init__(self, width=0.3):
        super().__init__()
        self.width = width
        self.sharpness, self.turns = torch.nn.Parameter(torch.tensor(1.0)), torch.nn.Parameter(torch.tensor([8.0]))
        self.to_q = torch.nn.Linear(1, 3)
        self.frozen = torch.nn.Parameter(torch.randn(3) / 3, requires_grad=False)

    def forward(self, spans, frame_times, valid):
        start, end = spans[:, None].unbind(-1)
        delta = (frame_times[..., None] - (start + end) / 2) / (end - start)
        bias = self.to_q(delta[..., None]).tanh() @ self.frozen - self.sharpness * (delta / self.width) ** 2 / 2
        return self.turns * delta, bias


register_binding("learned", Learned)
WEIGHTS = {f"rerope.{name}" for name in ("sharpness", "turns", "to_q.weight", "to_q.bias")}
