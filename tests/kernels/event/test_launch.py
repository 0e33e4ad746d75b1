"""Which kernels run, and how the work is divided between launches."""

import pytest
import torch

from mev_kernels.check import TOLERANCE, attend, ragged_problem, relative_errors

launch = pytest.importorskip("mev_kernels.event.launch")


@pytest.fixture
def launches(monkeypatch, device):
    if device != "cpu":
        pytest.skip("these run the H200's tiles in the interpreter")
    calls, run = [], launch.Launch.run
    monkeypatch.setattr(launch, "architecture_of", lambda device: "sm_90")
    monkeypatch.setattr(launch.Launch, "run", lambda call: calls.append(call) or run(call))
    launch._split.cache_clear()
    yield calls
    launch._split.cache_clear()


def make(**shape):
    return ragged_problem("cpu", torch.float16, **{"batch": 1, "frames": 3, "heads": 1, "head_dim": 64} | shape)


def assert_matches(problem, timing=False):
    errors = relative_errors(problem, "triton", timing)
    assert max(errors.values()) <= TOLERANCE[torch.float16], errors


def names(launches):
    return [call.kernel.__name__.removesuffix("_kernel") for call in launches]


@pytest.mark.parametrize("keys", [1, 64, 96, 97, 128, 129, 300])
def test_the_device_keeps_up_to_96_keys_resident_and_streams_more(launches, keys):
    problem = make(events=2, max_length=150, tokens_per_frame=70)
    problem.lengths[0], problem.bias[0, 0], problem.offset[0, 0] = torch.tensor([keys - keys // 2, keys // 2]), 0, 1
    assert_matches(problem._replace(k=torch.randn_like(problem.k), v=torch.randn_like(problem.v)))
    assert names(launches) == ["pack", "resident", "streaming", "pack", "backward", "unpack"]
    left_to_stream = launches[2].arguments[5][:, 3]
    assert left_to_stream.tolist() == [70 * (keys > 96)] * 3


@pytest.mark.parametrize(
    ("shape", "kernel"),
    [
        ({"max_length": 32}, "resident"),
        ({"max_length": 32, "trim": (21, 0)}, "resident"),
        ({"max_length": 32, "trim": (45, 2)}, "resident"),
        ({"trim": (5, 3)}, "streaming"),
        ({"head_dim": 80}, "streaming"),
    ],
)
def test_where_the_shapes_decide_one_kernel_is_launched(launches, shape, kernel):
    assert_matches(make(**shape))
    assert names(launches)[:3] == ["pack", kernel, "pack"]


@pytest.mark.parametrize(("size", "trim", "resident"), [(72, (0, 0), True), (73, (0, 0), False), (72, (50, 9), False)])
def test_frames_are_split_into_runs_that_take_turns_in_a_bounded_buffer(launches, monkeypatch, size, trim, resident):
    problem = make(batch=2, frames=2, events=4, max_length=8, tokens_per_frame=size, trim=trim, seed=3)
    problem.bias[:, 1], problem.offset[:, 1] = 0.5, 2
    monkeypatch.setattr(launch, "_MIN_SHARE", 32)
    monkeypatch.setattr(launch, "_PACKED_BYTES", limit := 3 * problem.k.nbytes)
    assert_matches(problem, timing=True)
    buffers = [call.arguments[5] for call in launches if call.kernel.__name__ == "pack_kernel"]
    assert len(buffers) == 2 * 3 and max(x.nbytes for x in buffers) == limit  # 8 runs, 3 at a time, in both passes
    assert ("resident" in names(launches)) == resident


def test_recorded_launches_serve_other_values_as_a_cuda_graph_replays_them(launches):
    problem = make(max_length=70)
    problem.lengths.fill_(5)
    out, recorded = attend(problem, "triton"), launches.copy()
    other = make(max_length=70, seed=1)
    other.lengths[0, 1], other.bias[0, 0, 1], other.offset[0, 0, 1] = 70, 0, 0
    for kept, new in zip(problem[:6], other._replace(k=other.k.nan_to_num(), v=other.v.nan_to_num())[:6], strict=True):
        kept.copy_(new)
    for call in recorded:
        call.run()
    torch.testing.assert_close(out, attend(problem, "reference"), rtol=0, atol=2e-3)


def test_more_tokens_than_32_bits_count_are_refused():
    with pytest.raises(ValueError, match="split the batch"):
        launch._split(2**30, torch.Size([2, 1, 1, 1, 16]), 64, 2**30, 0)
