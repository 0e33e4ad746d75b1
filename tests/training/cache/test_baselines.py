import pytest
import torch
from diffusers import WanPipeline
from safetensors.torch import load_file

from mev_wan import Event
from mev_wan.data import read_annotations
from mev_wan.training.cache.connectives import cut_captions
from mev_wan.training.cache.manifest import TENSOR, read_manifest, tensor_path


@pytest.mark.parametrize(
    ("captions", "pieces"),
    [
        (["A dog sits.", "It barks."], ["A dog sits", "It barks."]),
        (["He sits and then eats. After that, he naps"], ["He sits", "eats", "he naps"]),
        (["She waves then leaves", "Finally, night falls"], ["She waves", "leaves", "night falls"]),
        (["Next he kneels; next, he prays, and finally he stands"], ["he kneels", "he prays", "he stands"]),
        (["He then finally sits, next to a map of Athens in the next room"], None),
        (["Then"], None),
    ],
)
def test_the_joined_caption_is_cut_at_its_connectives(captions, pieces):
    assert cut_captions(Event(text, n, n + 1) for n, text in enumerate(captions)) == (pieces or captions)


def test_the_baselines_texts_are_cached_on_request(toy_release, cache, stock_folder, make_cache, tmp_path):
    assert {(s.flat_prompt, s.cut_captions) for s in read_manifest(cache).samples} == {(None, None)}
    sample = make_cache(toy_release, stock_folder, tmp_path, longest_only=True, baselines=True).samples[0]
    take = next(take for take in read_annotations(toy_release / "annotations" / "mev.json") if take.id == sample.take)
    flat = take.timeline.flat_prompt()
    (padded,), _ = WanPipeline.from_pretrained(stock_folder).encode_prompt(flat, None, False, max_sequence_length=512)
    stored = load_file(tensor_path(tmp_path, sample.flat_prompt))[TENSOR]
    torch.testing.assert_close(stored, padded[padded.any(1)].detach())
    assert sample.cut_captions == sample.captions  # the toy captions hold no connective of their own
