"""From annotations and footage to a cache. What is already there is not made again."""

from contextlib import ExitStack
from pathlib import Path
from statistics import mode

from mev_wan.data import Footage
from mev_wan.errors import located
from mev_wan.files.atomic import clear_partial
from mev_wan.files.locks import locked
from mev_wan.models.folder import ModelFolder
from mev_wan.models.vocabulary import check_vocabulary
from mev_wan.runtime import Ranks
from mev_wan.training.cache import ledger
from mev_wan.training.cache.encoders import Encoders
from mev_wan.training.cache.encoding import clips_to_encode, encode_clips, encode_texts, missing_keys
from mev_wan.training.cache.held_out import CacheSplit
from mev_wan.training.cache.manifest import MANIFEST, Manifest, write_record
from mev_wan.training.cache.plan import Plan
from mev_wan.training.cache.samples import Selection
from mev_wan.training.cache.survey import survey_takes


def prepare(plan: Plan, footage: Footage, model: ModelFolder, out: Path, device: str | None = None) -> Manifest:
    """Cache every planned group, or list it in the manifest with the reason why not.

    Under torchrun or srun every rank makes this call, does a share of the work, and gets the complete manifest.
    """
    if (tokenizer := model.small_tokenizer()) is not None:
        for take, groups in plan.takes:
            with located(f"take {take.id}"):
                check_vocabulary(tokenizer, sorted(plan.texts_of(take, groups)))
    ranks = Ranks.from_environment()
    with ranks.joined(), ExitStack() as held:
        encoders = Encoders(model, ranks.device(device), plan.settings.max_sequence_length)
        empty_prompt = encoders.text_key("")
        ranks.first(held.enter_context, locked(out, "prepare"))
        ranks.first(lambda: clear_partial(out, *out.glob("tensors/*/")))  # safe, now that other runs are locked out

        takes = ranks.first(lambda: CacheSplit(out, plan.split).takes_to_hash(plan))
        surveys, faults = survey_takes(takes, footage, len(plan.buckets.sizes) > 1, out, ranks)
        hashes = {id: survey.fingerprint for id, survey in surveys.items()}
        # Read again, as the manifest may have been changed during the hashing.
        splits, kept_out = ranks.first(lambda: CacheSplit(out, plan.split).update(plan, hashes))
        selection = Selection(plan, footage, encoders)
        selection.collect(surveys, faults | kept_out, splits)
        missing = ranks.first(missing_keys, out, selection.samples(), encoders)
        keys = [(one.take.id, one.fingerprint, one.sample.keys - {empty_prompt}) for one in selection.chosen]
        ranks.first(ledger.record, out, keys)  # the empty prompt belongs to no video

        share = ranks.share(clips_to_encode(selection.chosen, missing))
        for unread in ranks.each(encode_clips, share, footage, encoders, out):
            selection.drop(unread)
        samples = selection.samples()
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
            skipped=list(dict.fromkeys([*plan.skipped, *selection.skipped])),  # a clipped take is grouped twice
            clipped=selection.clipped,
        )
        ranks.first(write_record, out / MANIFEST, manifest)
    return manifest
