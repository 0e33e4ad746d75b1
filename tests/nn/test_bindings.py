import math

import pytest
import torch

from mev_wan import InputError
from mev_wan.nn import EventCondition, ReRoPE, TemporalCrossAttention, register_binding
from mev_wan.nn.bindings import make_binding
from tests.bindings import Learned
from tests.docs.pages import DOCS, run_page
from tests.fixtures import TEXT_DIM, random_events, relative_error


def test_arguments_are_literals_and_random_weights_start_alike_without_moving_the_generator():
    state = torch.get_rng_state()
    first, second = make_binding("learned( width = 1e-1, )"), make_binding("learned")
    assert (type(first), first.width, second.width) == (Learned, 0.1, 0.3)
    assert torch.equal(first.to_q.weight, second.to_q.weight) and torch.equal(state, torch.get_rng_state())
    assert make_binding("default(window=False, event_length=-2)").event_length == -2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("os.system(command='true')", "unknown binding 'os.system'"),
        ("tests.bindings.Learned", "unknown binding"),
        ("learned(width=open('ran', 'w'))", "write learned"),
        ("learned(0.2)", "write learned"),
        ("learned(width=1", "write learned"),
        ("learned(width=1)(width=2)", "write learned"),
        ("learned(width=" + "[" * 900, "write learned"),
        ("learned(widht=1)", "unexpected keyword argument 'widht'"),
        ("learned(width='wide')", "binding learned"),
        ("prompt-relay(sigma=0)", "finite"),
    ],
)
def test_bad_text_is_refused_and_never_run(text, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        make_binding(text)
    assert not list(tmp_path.iterdir())


def test_what_cannot_be_a_binding_is_told_why():
    for name, binding, message in (
        ("default", Learned, "none of default"),
        ("a(b)", Learned, "letters"),
        ("mine", Learned(), "not an instance"),
    ):
        with pytest.raises(InputError, match=message):
            register_binding(name, binding)
    register_binding("no-subclass", torch.nn.Identity)
    with pytest.raises(InputError, match="not a subclass of ReRoPE"):
        make_binding("no-subclass")


@pytest.mark.parametrize("name", ["default", "paper", "hard-mask", "plain-rope", "prompt-relay", "learned", "gaussian"])
def test_padding_keyframes_and_frames_outside_the_video_hold_for_any_binding(name):
    run_page(DOCS / "bindings.md")
    binding, caption = make_binding(name), torch.randn(2, 4)
    events = EventCondition.from_captions([[caption] * 3, [caption]], [[(0, 0.1), (0.1, 1), (1, 3)], [(0, 3)]])
    times = (torch.arange(6) / 2 + 0.25).expand(2, -1)
    plain = binding.bind(events, times)
    more = torch.cat([torch.full((2, 1), math.nan), times, torch.tensor([[0.05, 0.75]] * 2)], 1)
    bound = binding.bind(events, more, extra_frames=2)
    torch.testing.assert_close([x[:, 1:7] for x in bound[2:]], list(plain[2:]))
    torch.testing.assert_close(bound.bias[:, 8], plain.bias[:, 1])
    assert (
        bound.bias[:, 0].isneginf().all() and not bound.presence[:, 0].any() and bound.bias[1, :, 1:].isneginf().all()
    )
    if weights := list(binding.parameters()):
        total = bound.offset.sum() + bound.bias.exp().sum() + bound.presence.sum()
        assert all(gradient.isfinite().all() and gradient.any() for gradient in torch.autograd.grad(total, weights))


def test_times_and_weights_stay_float32_under_autocast_and_in_a_bfloat16_model():
    events, times = EventCondition.from_captions([[torch.ones(1, 1)]], [[(4, 4.1)]]), torch.tensor([[4.01, 4.02]])
    expected = make_binding("learned").bind(events, times).bias
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(
            torch.nn.Sequential(make_binding("learned")).bfloat16()[0].bind(events, times).bias, expected
        )
    assert isinstance(make_binding("learned").double(), ReRoPE) and Learned().double().turns.dtype == torch.float64


def test_a_layer_with_a_learnable_binding_exports_and_has_the_float64_references_gradients(tmp_path):
    layer = TemporalCrossAttention(16, 2, TEXT_DIM, rerope=Learned(), gate_init=1.0)
    x, (events, times) = torch.randn(2, 12, 16), random_events()
    torch.export.save(torch.export.export(layer, (x, events, times := times.contiguous())), tmp_path / "layer.pt2")
    events = events._replace(spans=events.spans * 0.8)
    torch.testing.assert_close(
        torch.export.load(tmp_path / "layer.pt2").module()(x, events, times), layer(x, events, times)
    )

    exact = TemporalCrossAttention(16, 2, TEXT_DIM, rerope=Learned(), backend="reference").double()
    exact.load_state_dict(layer.state_dict())
    layer(x, events, times).square().sum().backward()
    exact(x.double(), events.to("cpu", torch.float64), times.double()).square().sum().backward()
    for ours, reference in zip(layer.rerope.parameters(), exact.rerope.parameters(), strict=True):
        assert not ours.requires_grad or relative_error(ours.grad, reference.grad) < 1e-3
