"""Telling which ids, in different annotators' files, name the same video."""

from collections import defaultdict
from collections.abc import Sequence

from mev_wan.data import Skipped, Take
from mev_wan.data.names import shortenings
from mev_wan.data.video.media import fold_name


def group_by_video(files: Sequence[tuple[str, Sequence[Take]]]) -> tuple[dict[str, dict[int, Take]], list[Skipped]]:
    """For each video, under its fullest id, its take in each file, by the file's index.

    An id may lack the folders or the suffix that another has, if only one video fits it. Letter case is free.
    """
    ids = {take.id for _, takes in files for take in takes}
    spellings = {fold_name(id): id for id in sorted(ids, reverse=True)}
    # Two ids in one file are two videos, however alike.
    holders: dict[str, set[int]] = defaultdict(set)
    for index, (_, takes) in enumerate(files):
        for take in takes:
            holders[fold_name(take.id)].add(index)
    fuller: dict[str, list[str]] = defaultdict(list)
    for name in spellings:
        for short in shortenings(name):
            if short in spellings and holders[short].isdisjoint(holders[name]):
                fuller[short].append(name)

    groups: dict[str, dict[int, Take]] = defaultdict(dict)
    skipped = []
    for index, (label, takes) in enumerate(files):
        for take in takes:
            name = fold_name(take.id)
            fits = sorted(spellings[other] for other in fuller.get(name, [name]) if other not in fuller)
            if len(fits) > 1:
                skipped.append(Skipped(f"{label}: {take.id}", f"could be {fits[0]} or {fits[1]}"))
            elif (first := groups[fits[0]].setdefault(index, take)) is not take:
                skipped.append(Skipped(f"{label}: {take.id}", f"names the same video as {first.id}"))
    return dict(sorted(groups.items())), skipped
