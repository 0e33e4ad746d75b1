from itertools import accumulate, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mev_wan.errors import InputError
from mev_wan.timeline import Event, Timeline, event_groups
from mev_wan.timeline.groups import cut_groups

seeded = settings(derandomize=True, deadline=None, database=None)


def timeline_of(spans):
    return Timeline("scene", [Event(f"e{n}", *span) for n, span in enumerate(spans)])


def whole(spans):
    return event_groups(timeline_of(spans), len(spans), len(spans))[0]


@seeded
@given(st.integers(1, 9), st.integers(1, 4), st.integers(0, 5))
def test_groups_are_the_contiguous_runs(count, least, extra):
    timeline = timeline_of(pairwise(range(count + 1)))
    runs = [(a, b) for a in range(count) for b in range(a, count + 1) if least <= b - a <= least + extra]
    longest = [(a, b) for a, b in runs if sum(c <= a and b <= d for c, d in runs) == 1]
    for longest_only, expected in ((False, runs), (True, longest)):
        groups = event_groups(timeline, least, least + extra, longest_only)
        assert [(group.first, group.events) for group in groups] == [(a, timeline.events[a:b]) for a, b in expected]


def test_a_group_runs_to_its_latest_end():
    group = whole([(10, 18), (12, 14)])
    assert (group.start, group.end, group.speedup(4, 2)) == (10, 18, 4)
    assert group.source_times(4).tolist() == [11, 13, 15, 17]
    assert group.timeline(4, 2) == timeline_of([(0, 2), (0.5, 1)])


def test_layout_with_an_overlap_a_gap_and_padding():
    layout = whole([(2, 6), (4, 5), (7, 10)]).layout(8, max_events=4)
    assert layout.frame_counts.tolist() == [4, 1, 3, 0]
    assert layout.event_indices.tolist() == [0, 0, 1, 0, -1, 2, 2, 2]
    assert layout.timestamps.tolist() == [[0, 0.5], [0.25, 0.375], [0.625, 1], [0, 0]]
    assert layout.valid.tolist() == [True, True, True, False]
    assert layout.spans.tolist() == [[0, 4], [2, 3], [5, 8], [0, 0]]


def test_short_events_take_the_nearest_frames_in_order():
    layout = whole(list(pairwise([0, 3.1, 3.101, 3.102, 6]))).layout(6)
    assert layout.event_indices.tolist() == [0, 0, 1, 2, 3, 3]


@seeded
@given(st.lists(st.sampled_from([0.001, 0.1, 0.7, 1.0, 5.3]), min_size=2, max_size=5), st.sampled_from([5, 17, 81]))
def test_back_to_back_counts_and_indices_agree(durations, num_frames):
    layout = whole(list(pairwise(accumulate(durations, initial=0.3)))).layout(num_frames)
    assert np.bincount(layout.event_indices).tolist() == layout.frame_counts.tolist()
    assert layout.frame_counts.min() >= 1


def test_impossible_sizes_are_refused():
    with pytest.raises(InputError, match="min_events"):
        event_groups(timeline_of([(0, 1)]), 3, 2)
    with pytest.raises(InputError, match="does not fit"):
        whole([(0, 1), (1, 2)]).layout(9, max_events=1)


@seeded
@given(st.lists(st.tuples(st.integers(0, 300), st.integers(1, 200)), min_size=1, max_size=8), st.integers(1, 8))
def test_cut_groups_show_all_of_every_event_and_nothing_else(tenths, max_events):
    timeline = timeline_of([(start / 10, (start + length) / 10) for start, length in tenths])
    groups = cut_groups(timeline, 5, 5.75, 2.5, max_events)
    assert all(group.end - group.start <= 5.75 + 1e-9 and len(group.events) <= max_events for group in groups)
    for index, event in enumerate(timeline.events):
        parts = [part for group in groups for i, part in zip(group.indices, group.events, strict=True) if i == index]
        assert all(p.caption == event.caption and event.start <= p.start < p.end <= event.end for p in parts)
        times = np.linspace(event.start, event.end, 50)
        assert all(any(p.start - 0.051 <= time <= p.end + 0.051 for p in parts) for time in times)


@seeded
@given(st.lists(st.integers(10, 120), min_size=2, max_size=8))
def test_every_change_of_event_is_shown_with_time_on_both_sides(tenths):
    edges = [edge / 10 for edge in accumulate(tenths, initial=0)]
    groups = cut_groups(timeline_of(pairwise(edges)), 5, 5.75, 2.5, 8)
    assert all(any(g.start + 0.6 <= edge <= g.end - 0.6 for g in groups) for edge in edges[1:-1])


def test_a_run_that_fits_is_one_group_and_a_long_gap_parts_runs():
    groups = cut_groups(timeline_of([(0, 1), (2, 5.5), (9, 10)]), 5, 5.75, 2.5, 8)
    assert [(group.start, group.end, list(group.indices)) for group in groups] == [(0, 5.5, [0, 1]), (9, 10, [2])]
