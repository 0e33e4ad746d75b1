from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from mev_wan.training.data import BatchOrder


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 3), min_size=1, max_size=40), st.integers(1, 7), st.integers(0, 99))
def test_each_epoch_uses_every_sample_once_and_any_stretch_can_be_drawn_alone(buckets, batch_size, seed):
    samples = [SimpleNamespace(number=number, shape=bucket) for number, bucket in enumerate(buckets)]
    order = BatchOrder(samples, batch_size, seed)
    draws = list(order.draws(range(3 * order.epoch_length)))
    for first in range(0, len(draws), order.epoch_length):
        used = [sample.number for draw in draws[first : first + order.epoch_length] for sample in draw.samples]
        assert sorted(used) == list(range(len(samples)))
    assert all(len({sample.shape for sample in draw.samples}) == 1 for draw in draws)
    assert len({draw.seed for draw in draws}) == len(draws)
    assert list(order.draws(range(1, len(draws), 2))) == draws[1::2]


def test_epochs_and_seeds_shuffle_differently():
    samples = [SimpleNamespace(number=number, shape=0) for number in range(20)]
    draws = [*BatchOrder(samples, 20, 0).draws(range(2)), *BatchOrder(samples, 20, 1).draws(range(1))]
    assert len({tuple(sample.number for sample in draw.samples) for draw in draws}) == 3
