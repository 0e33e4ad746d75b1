"""Draw method.md's picture of ReRoPE's offset and bias, from the layer itself."""

from pathlib import Path

import torch
from matplotlib.figure import Figure

from mev_wan.nn import ReRoPE

spans = torch.tensor([[0.0, 1.0], [1.0, 4.0], [4.0, 6.0]])
times = torch.linspace(0, 6, 1201)
offset, bias = ReRoPE()(spans[None], times[None], torch.ones(1, 3, dtype=torch.bool))

figure = Figure(figsize=(9, 4.2), layout="constrained")
above, below = figure.subplots(2, sharex=True)
for event, (start, end) in enumerate(spans.tolist()):
    for axes, values in ((above, offset), (below, bias.exp())):
        axes.axvspan(start, end, color=f"C{event}", alpha=0.1, linewidth=0)
        axes.plot(times, values[0, :, event], color=f"C{event}")
    above.text((start + end) / 2, 13, f"event {event + 1}", color=f"C{event}", ha="center")
above.set(ylabel="offset", ylim=(-12, 12), yticks=range(-12, 13, 4))
above.grid(axis="y", alpha=0.3)
below.set(ylabel="exp(bias)", xlabel="the frame's time, in seconds", xlim=(0, 6))
figure.savefig(Path(__file__).with_name("rerope.png"), dpi=100)
