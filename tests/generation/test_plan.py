from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from mev_wan import Event, Timeline
from mev_wan.generation.plan import Planner, share

PLANNER, TIMELINE = Planner.of({"model": "nano"}), Timeline("", [Event("the red ball moves left", 0, 1)])


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 50), min_size=1, max_size=20), st.integers(1, 8))
def test_shares_cover_each_job_once_and_differ_by_at_most_one_job(steps, count):
    jobs = [
        PLANNER.job(TIMELINE, Path(f"{n}.mp4"), "", {"seed": n, "num_inference_steps": s}) for n, s in enumerate(steps)
    ]
    shares = [share(jobs, rank, count) for rank in range(count)]
    assert sorted(job.seed for part in shares for job in part) == list(range(len(steps)))
    loads = [sum(job.request.settings.sampling.num_inference_steps for job in part) for part in shares]
    assert max(loads) - min(loads) <= max(steps)
