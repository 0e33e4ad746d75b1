"""From annotations and footage to a cache. What is already there is not made again."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from statistics import mode
from tempfile import TemporaryDirectory

from mev_wan.data import Footage, Splits, update_splits
from mev_wan.errors import InputError
from mev_wan.models.folder import ModelFolder
from mev_wan.models.text import check_vocabulary
from mev_wan.timeline.fields import located
from mev_wan.training.cache import MANIFEST, Manifest, Sample
from mev_wan.training.caching import ledger
from mev_wan.training.caching.disk import missing_keys
from mev_wan.training.caching.encoders import Encoders
from mev_wan.training.caching.encoding import clip_work, encode_clips, encode_texts
from mev_wan.training.caching.jobs import Jobs
from mev_wan.training.caching.ranks import Ranks
from mev_wan.training.caching.store import claimed, write_record
from mev_wan.training.caching.survey import Survey, survey_takes
from mev_wan.training.plan import Plan

logger = logging.getLogger(__name__)


def prepare(plan: Plan, footage: Footage, model: ModelFolder, out: Path, device: str | None = None) -> Manifest:
    """Cache every planned group, or list it in the manifest with the reason why not.

    Under torchrun or srun every rank makes this call, does a share of the work, and gets the whole manifest.
    """
    if (tokenizer := model.small_tokenizer()) is not None:
        for take, groups in plan.takes:
            with located(f"take {take.id}"):
                check_vocabulary(tokenizer, sorted(plan.texts_of(take, groups)))
    ranks = Ranks.from_environment()
    with ranks.joined(), ExitStack() as held:
        encoders = Encoders(model, ranks.device(device), plan.settings.max_sequence_length)
        empty_prompt = encoders.text_key("")
        ranks.first(held.enter_context, claimed(out))

        takes = plan.annotated if plan.split or plan.excluded else [take for take, _ in plan.takes]
        surveys, faults = survey_takes(takes, footage, len(plan.grouping.buckets.sizes) > 1, out, ranks)
        jobs = Jobs(plan, footage, encoders)
        jobs.collect(surveys, faults, ranks.first(_split_and_withdraw, plan, surveys, out))
        missing = ranks.first(missing_keys, out, _samples(jobs), encoders)
        ranks.first(ledger.record, out, jobs.keys_by_video(empty_prompt))

        for unread in ranks.each(encode_clips, ranks.share(clip_work(jobs.jobs, missing)), footage, encoders, out):
            jobs.drop(unread)
        samples = _samples(jobs)
        texts = {empty_prompt}.union(*(sample.keys for sample in samples)) & missing & encoders.texts.keys()
        by_length = sorted(texts, key=lambda key: (len(encoders.texts[key]), key))
        ranks.each(encode_texts, ranks.share(by_length), encoders, out)

        frames, height, width = mode(sample.shape for sample in samples)
        manifest = Manifest(
            model=model.name,
            encoders=encoders.fingerprint,
            settings=plan.settings.replace(num_frames=frames, height=height, width=width),
            empty_prompt=empty_prompt,
            samples=samples,
            skipped=list(dict.fromkeys([*plan.skipped, *jobs.skipped])),  # a clipped take is grouped twice
            clipped=jobs.clipped,
        )
        ranks.first(write_record, out / MANIFEST, manifest)
    return manifest


def _split_and_withdraw(plan: Plan, surveys: Mapping[str, Survey], out: Path) -> Splits | None:
    """The split of each video that is neither excluded nor a copy of one. The others leave the cache."""
    if plan.split is None and not plan.excluded:
        return None
    hashes = {take: survey.fingerprint for take, survey in surveys.items()}
    known = {take.id for take in plan.annotated} | set(hashes.values()) | ledger.videos(out)
    if unmatched := sorted(plan.excluded - known):
        example = plan.annotated[0].id
        logger.warning(
            "These exclusions match no id (such as %s) and no file's hash: %s", example, ", ".join(unmatched)
        )
    excluded = plan.excluded | ledger.hashes_of(out, plan.excluded)  # a withdrawn video's files may be gone
    if plan.split is not None:
        splits = update_splits(plan.split, plan.annotated, hashes, excluded)
    else:
        with TemporaryDirectory() as scratch:
            splits = update_splits(Path(scratch, "splits.json"), plan.annotated, hashes, excluded, (1, 0, 0))
    ledger.withdraw(out, excluded | {take.id for take in plan.annotated if take.id not in splits})
    return splits


def _samples(jobs: Jobs) -> list[Sample]:
    if not jobs.jobs:
        raise InputError(f"nothing is left to cache; the first to be left out is {jobs.skipped[0]}")
    return [sample for job in jobs.jobs for sample in job.samples]
