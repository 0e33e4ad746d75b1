import pytest
import torch

from mev_wan import InputError, add_event_branch
from mev_wan.models.hosts import predict_flow
from mev_wan.nn import EventCondition
from mev_wan.training import EventBatch, EventFlowMatching
from tests.fixtures import TEXT_DIM, disturb_adapter
from tests.models.hosts.tiny import stock_model


def sample(lengths, words=3, weight=1, channels=4, **more):
    spans = [(n / 2, n / 2 + 0.5, weight) for n in range(len(lengths))]
    events = EventCondition.from_captions([[torch.randn(n, TEXT_DIM) for n in lengths]], [spans]) if lengths else None
    clip = {"latents": torch.randn(channels, 3, 2, 2), "text": torch.randn(words, TEXT_DIM), "events": events}
    return clip | {"frame_times": torch.tensor([0.1, 0.6, 1.1])} | more


def test_each_sample_of_a_ragged_batch_gets_the_result_that_it_gets_alone():
    samples = [sample([2, 5, 1], 2), sample([7], 6, weight=2), sample([], 1), sample([3, 3], 4)]
    samples[3]["events"] = EventCondition(*(part[0] for part in samples[3]["events"]))
    model, batch = disturb_adapter(add_event_branch(stock_model("ltx"))), EventBatch.collate(samples)
    assert batch.events.tokens.shape == (4, 3, 7, TEXT_DIM) and batch.text_mask.sum(1).tolist() == [2, 6, 1, 4]
    timing = batch.events, batch.frame_times
    together = predict_flow(model, batch.latents, torch.full((4,), 500.0), batch.text, batch.text_mask, *timing)
    samples[3]["events"] = EventCondition(*(part[None] for part in samples[3]["events"]))
    for clip, result in zip(samples, together, strict=True):
        inputs = clip["latents"][None], torch.tensor([500.0]), clip["text"][None], None
        torch.testing.assert_close(predict_flow(model, *inputs, clip["events"], clip["frame_times"][None])[0], result)


def test_the_empty_prompt_is_padded_with_the_others_and_other_keys_are_stacked():
    more = {"empty_text": torch.ones(1, TEXT_DIM), "pooled_projections": torch.ones(8)}
    batch = EventBatch.collate([sample([2], 2, **more), sample([], 5, **more)])
    assert batch.empty_text.shape == (1, 5, TEXT_DIM) and batch.empty_text_mask.tolist() == [[True] + [False] * 4]
    assert batch.more["pooled_projections"].shape == (2, 8)
    assert EventBatch.collate([sample([])]).events is None


def test_keyframes_at_the_same_positions_reach_the_model(stock_folder, calls):
    pinned = [sample([2], channels=16, keyframes=(torch.randn(16, 1, 2, 2), [1.5], torch.tensor([0.8]))) for _ in "ab"]
    EventFlowMatching.from_pretrained(stock_folder).loss(EventBatch.collate(pinned))
    assert torch.equal(calls[0]["keyframes"][0][1], pinned[1]["keyframes"][0]) and calls[0]["frame_times"].shape == (
        2,
        4,
    )


def test_samples_that_cannot_share_a_batch_are_told_why():
    pinned = sample([2], keyframes=(torch.randn(4, 1, 2, 2), [1.5], torch.tensor([0.8])))
    for other, message in ((sample([2], channels=5), "one shape"), (pinned, "the same positions")):
        with pytest.raises(InputError, match=message):
            EventBatch.collate([sample([2]), other])
    with pytest.raises(InputError, match="only some of a batch's samples have a `text`"):
        EventBatch.collate([sample([2], text=None), sample([2])])
