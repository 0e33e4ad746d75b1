import math
from functools import partial
from itertools import accumulate, pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from mev_wan.nn import EventCondition, ReRoPE, TemporalCrossAttention

quick = settings(max_examples=40, deadline=None, derandomize=True)
durations = st.lists(st.floats(0.3, 6), min_size=1, max_size=21)


def rerope(spans, times, **options):
    spans, times = torch.tensor([spans], dtype=torch.float64), torch.tensor([times], dtype=torch.float64)
    offset, bias = ReRoPE(**options)(spans, times, torch.ones(spans.shape[:2], dtype=torch.bool))
    return offset[0], bias[0]


def back_to_back(lengths):
    spans = list(pairwise([0.0, *accumulate(lengths)]))
    return spans, [(frame + 0.5) / 4 for frame in range(int(spans[-1][1] * 4))]


@quick
@given(durations)
def test_back_to_back_events_follow_mints_formula(lengths):
    spans, times = back_to_back(lengths)

    def rescaled(t):
        n, (start, end) = next((n, span) for n, span in enumerate(spans, 1) if span[0] <= t < span[1])
        return 8 * ((t - start) / (end - start) + n - 1)

    expected = [[rescaled(t) - rescaled((start + end) / 2) for start, end in spans] for t in times]
    torch.testing.assert_close(rerope(spans, times)[0], torch.tensor(expected, dtype=torch.float64))


@quick
@given(durations, st.sampled_from([-0.001, 0.001]))
def test_a_milliseconds_gap_or_overlap_barely_moves_it(lengths, nudge):
    spans, times = back_to_back([1.0, *lengths])
    offset, bias = rerope(spans, times)
    moved_offset, moved_bias = rerope([(0.0, 1.0 + nudge), *spans[1:]], times)
    assert (moved_offset - offset).abs().max() < 0.03
    assert (moved_bias.exp() - bias.exp()).abs().max() < 0.03


@quick
@given(st.lists(st.tuples(st.floats(0, 8), st.floats(0.5, 4)), min_size=1, max_size=6))
def test_gaps_and_overlaps_follow_the_integral(events):
    spans = [(start, start + length) for start, length in events]
    times = [(frame + 0.5) / 4 for frame in range(52)]
    lengths = torch.tensor([length for _, length in events])
    grid = (torch.arange(130_000) + 0.5) / 10_000
    playing = torch.stack([(start <= grid) & (grid < end) for start, end in spans], 1)
    step = 1e-4 / torch.where(playing.any(1), torch.where(playing, lengths, math.inf).amin(1), lengths.mean())
    clock = torch.cat([torch.zeros(1), step.double().cumsum(0)])

    def expected(t, start, end):
        if t < start:
            return -0.5 - (clock[round(start * 1e4)] - clock[round(t * 1e4)])
        if t >= end:
            return 0.5 + clock[round(t * 1e4)] - clock[round(end * 1e4)]
        return (t - start) / (end - start) - 0.5

    deltas = torch.tensor([[expected(t, *span) for span in spans] for t in times], dtype=torch.float64)
    torch.testing.assert_close(rerope(spans, times)[0], 8 * deltas, atol=0.01, rtol=0)


def test_the_window_by_hand():
    _, bias = rerope([(0, 2), (2, 4)], [1.0, 1.7, 1.9, 2.0, 2.9, 3.1])
    assert bias[:, 0].tolist() == pytest.approx([0, 0, -0.5, -1.125, -18, -math.inf])
    assert bias[3, 0] == bias[3, 1]


def test_the_papers_preset_has_the_rotation_alone():
    spans, times = back_to_back([1, 2, 3])
    offset, bias = rerope(spans, times, window=False)
    assert torch.equal(offset, rerope(spans, times)[0])
    assert not bias.any()


@pytest.mark.parametrize(("span", "nearest"), [((2.0, 2.01), 8), ((2.95, 2.96), 11), ((0.0, 0.001), 0)])
def test_an_event_between_two_frames_binds_to_the_nearest(span, nearest):
    offset, bias = rerope([span], [(frame + 0.5) / 4 for frame in range(12)])
    assert bias.isfinite().nonzero().tolist() == [[nearest, 0]]
    assert offset[nearest].abs() <= 4


def test_an_event_far_from_every_frame_binds_to_none():
    assert rerope([(0, 1), (9.0, 9.01)], [0.1, 0.4, 0.7])[1][:, 1].isinf().all()


def test_padding_changes_nothing_whatever_it_holds():
    spans = torch.tensor([[[0.5, 1.0], [math.nan, math.inf], [2.0, 3.0], [7.0, -1.0]]])
    valid, times = torch.tensor([[True, False, True, False]]), torch.linspace(0, 4, 17)[None]
    offset, bias = ReRoPE()(spans, times, valid)
    torch.testing.assert_close((offset[..., ::2], bias[..., ::2]), ReRoPE()(spans[:, ::2], times, valid[:, ::2]))
    assert offset.isfinite().all()
    assert (bias[..., 1::2] == -math.inf).all()
    assert not ReRoPE()(spans, times, torch.zeros_like(valid))[0].any()


def test_times_stay_float32_under_autocast():
    arguments = torch.tensor([[[0.0, 40.1], [40.1, 40.7]]]), torch.tensor([[40.2, 40.45]]), torch.ones(1, 2).bool()
    with torch.autocast("cpu", torch.bfloat16):
        inside = ReRoPE()(*arguments)
    torch.testing.assert_close(inside, ReRoPE()(*arguments), rtol=0, atol=0)


def test_a_weight_adds_its_log_to_the_bias_and_changes_nothing_else():
    captions, times = [[torch.randn(2, 4)] * 2, [torch.randn(3, 4)]], torch.linspace(0, 3, 9).expand(2, -1)
    plain, weighted = (
        ReRoPE().bind(EventCondition.from_captions(captions, [[(0, 1, weight), (2, 3)], [(0, 3)]]), times)
        for weight in (1, 0.25)
    )
    plain.bias[0, :, 0] += math.log(0.25)
    torch.testing.assert_close(weighted, plain)


def short_event():
    events = EventCondition.from_captions([[torch.randn(2, 4)] * 3], [[(0, 1), (1.0, 1.02), (1.02, 3)]])
    return events, (torch.arange(12)[None] + 0.5) / 4


class Shifted(ReRoPE):
    def forward(self, spans, frame_times, valid):
        offset, bias = super().forward(spans, frame_times, valid)
        return offset + 1, bias


@pytest.mark.parametrize("binding", [ReRoPE(), Shifted()])
def test_frames_in_any_order_repeated_extra_or_at_nan_change_no_other_frame(binding):
    events, times = short_event()
    alone, order = binding.bind(events, times), torch.tensor([11, 0, 0, *torch.randperm(12)])
    extra, nan = torch.tensor([[1.01, 9.0, math.nan, 1.3]]), torch.tensor([[math.nan]])
    bound = binding.bind(events, torch.cat([times[:, order], nan, extra], 1), extra_frames=4)
    for actual, expected in zip(bound[2:], alone[2:], strict=True):
        assert torch.equal(actual[:, :15], expected[:, order]) and not actual.isnan().any()
    assert bound.bias[0, [15, 17, 18]].isinf().all() and not bound.presence[0, [15, 17, 18]].any()
    assert bound.bias[0, 16, 1] == 0 and bound.bias[0, 19, 2] > -math.inf
    dense = binding.bind(events, torch.arange(300)[None] / 100)  # no event is short here
    torch.testing.assert_close(bound.offset[:, [16, 19]], dense.offset[:, [101, 130]])


def test_frame_times_that_are_all_nan_or_all_extra():
    events, times = short_event()
    bound = ReRoPE().bind(events, times * math.nan)
    assert bound.bias.isinf().all() and not bound.offset.any() and not bound.presence.any()
    with pytest.raises(ValueError, match="F above 12"):
        ReRoPE().bind(events, times, extra_frames=12)


class Learned(ReRoPE):
    """Each weight meets −∞, as it would in a first attempt."""

    settings = ()

    def __init__(self):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.tensor([0.9, 0.3, 1.2], dtype=torch.float64))

    def forward(self, spans, frame_times, valid):
        offset, bias = super().forward(spans, frame_times, valid)
        return offset * self.weights[0], bias * self.weights[1]

    def _bias(self, delta):
        return super()._bias(delta) / self.weights[2]


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_subclass_learns_through_offset_bias_and_presence(checkpointed):
    layer = TemporalCrossAttention(8, 2, 4, rerope=Learned(), gate_init=1.0).double()
    captions = [[torch.randn(2, 4).double()] * 2, [torch.randn(3, 4).double()]]
    events = EventCondition.from_captions(captions, [[(0, 1), (1, 2)], [(0, 1)]])  # padding, a fade, and no event
    x, times = torch.randn(2, 18, 8).double(), torch.linspace(0.1, 3.3, 9).double().expand(2, -1)
    run = partial(checkpoint, layer, use_reentrant=False) if checkpointed else layer
    assert torch.autograd.gradcheck(lambda _: run(x, events, times).sum(), layer.rerope.weights)
    assert torch.autograd.grad(run(x, events, times).sum(), layer.rerope.weights)[0].all()
