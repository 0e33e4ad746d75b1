"""Timed events in a video model written from scratch. A caption names the corner of the picture that lights up."""

import torch
from torch import Tensor, nn

from mev_wan.nn import EventCondition, TemporalCrossAttention

FRAMES, DIM, CORNERS = 16, 32, "▘▝▖▗"
TIMES = (torch.arange(FRAMES) + 0.5) / 4  # four seconds
WORDS = torch.eye(4)  # stands in for a text encoder: one token a caption


class Denoiser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(4 + 1, DIM), nn.Linear(DIM, 4)  # 2×2 pixels a token, and the noise level
        self.position = nn.Parameter(torch.randn(4, DIM))
        self.block = nn.TransformerEncoderLayer(DIM, 2, 2 * DIM, dropout=0, batch_first=True, norm_first=True)
        self.event_attn = TemporalCrossAttention(DIM, num_heads=2, context_dim=4, gate_init=0.5)

    def forward(self, noisy: Tensor, sigma: Tensor, events: EventCondition) -> Tensor:
        """The clean video, from a noisy one [B, frames, 4 patches, 4 pixels]."""
        x = (self.embed(torch.cat([noisy, sigma.expand_as(noisy[..., :1])], -1)) + self.position).flatten(1, 2)
        x = x + self.event_attn(x, events, TIMES.expand(len(x), -1))  # the one line that adds events
        return self.head(self.block(x)).view_as(noisy)


def random_timelines(count: int) -> tuple[EventCondition, Tensor]:
    """Three events of random lengths each, and the corner that is lit in each frame."""
    words, lengths = torch.rand(count, 4).argsort()[:, :3], torch.rand(count, 3) + 0.3
    edges = nn.functional.pad(4 * lengths.cumsum(1) / lengths.sum(1, keepdim=True), (1, 0))
    events = EventCondition(WORDS[words, None], torch.ones(count, 3, 1, dtype=torch.bool), edges.unfold(1, 2, 1))
    return events, words.gather(1, (TIMES[:, None] >= edges[:, None, 1:3]).sum(-1))


torch.manual_seed(0)
model = Denoiser()
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for _ in range(150):
    events, lit = random_timelines(16)
    video, sigma = 2 * WORDS[lit, :, None].expand(-1, -1, -1, 4) - 1, torch.rand(16, 1, 1, 1) ** 0.25
    optimizer.zero_grad()
    nn.functional.mse_loss(model(video.lerp(torch.randn_like(video), sigma), sigma, events), video).backward()
    optimizer.step()

events, lit = random_timelines(128)
print(f"{'asked for':>12}", *(CORNERS[corner] for corner in lit[0]))
for name, condition in (("with events", events), ("without", events.keep(torch.zeros(128, dtype=torch.bool)))):
    video = torch.randn(128, FRAMES, 4, 4)
    for left in range(4, 0, -1):  # four Euler steps from pure noise
        video = video.lerp(model(video, torch.tensor(left / 4), condition).detach(), 1 / left)
    seen = video.mean(-1).argmax(-1)
    print(f"{name:>12}", *(CORNERS[corner] for corner in seen[0]), f" {(seen == lit).float().mean():.0%} right frames")
