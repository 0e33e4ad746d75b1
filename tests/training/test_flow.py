import pytest
import torch
from diffusers import UniPCMultistepScheduler
from diffusers.training_utils import compute_density_for_timestep_sampling

from mev_wan.training.flow import sample_flow, sample_given_frames


@pytest.mark.parametrize("shift", [1.0, 3.0, 5.0])
def test_training_timesteps_are_spread_as_the_samplers_are(shift):
    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=shift)
    scheduler.set_timesteps(10)
    drawn = sample_flow(torch.zeros(100_000, 1, 1, 1, 1), shift).timestep
    torch.testing.assert_close(drawn.quantile(torch.linspace(1, 0.1, 10)), scheduler.timesteps.float(), atol=8, rtol=0)


def test_the_target_takes_stocks_sampler_from_noise_to_the_data():
    latents = torch.randn(1, 4, 3, 8, 8) + 3
    flow = sample_flow(latents, 3.0)
    noise = flow.noisy + (1 - flow.timestep / 1000) * flow.velocity
    assert (float(noise.mean()), float(noise.std())) == pytest.approx((0, 1), abs=0.1)

    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)
    scheduler.set_timesteps(4)
    for timestep in scheduler.timesteps:
        noise = scheduler.step(flow.velocity, timestep, noise).prev_sample
    torch.testing.assert_close(noise, latents, atol=1e-4, rtol=0)


@pytest.mark.parametrize("sigmas", [(0, 1), (0, 0.875), (0.875, 1)])
def test_logit_normal_timesteps_are_diffusers_own_within_an_experts_range(sigmas):
    u = compute_density_for_timestep_sampling("logit_normal", 200_000, logit_mean=0.5, logit_std=1.5)
    theirs = 3 * u / (1 + 2 * u)
    theirs = theirs[(sigmas[0] <= theirs) & (theirs <= sigmas[1])]
    ours = sample_flow(torch.zeros(100_000, 1, 1, 1, 1), 3, None, "logit_normal", (0.5, 1.5), sigmas).timestep / 1000
    points = torch.linspace(0.05, 0.95, 10)
    torch.testing.assert_close(ours.quantile(points), theirs.quantile(points), atol=0.008, rtol=0)


@pytest.mark.parametrize(("frames", "most_leading", "most_trailing"), [(1, 0, 0), (2, 1, 1), (13, 6, 5), (21, 10, 8)])
def test_given_frames_are_a_leading_and_a_trailing_run_around_a_free_one(frames, most_leading, most_trailing):
    given = sample_given_frames(torch.zeros(20_000, 1, frames, 1, 1))
    leading, trailing = given.cumprod(1).sum(1), given.flip(1).cumprod(1).sum(1)
    assert torch.equal(leading + trailing, given.sum(1)) and not given.all(1).any()
    assert ({*leading.tolist()}, {*trailing.tolist()}) == ({*range(most_leading + 1)}, {*range(most_trailing + 1)})
    if frames > 2:
        assert [float((run > 0).float().mean()) for run in (leading, trailing)] == pytest.approx([0.7, 0.3], abs=0.01)
        assert (leading == 1).float().mean() > 0.25
