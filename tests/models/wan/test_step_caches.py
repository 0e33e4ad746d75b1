"""Each of diffusers' step caches gives stock's result or is refused, and `fast` goes with the other options."""

from types import SimpleNamespace

import diffusers
import pytest
import torch
from diffusers import hooks

from mev_wan import Event, InputError, MEVWanPipeline, Timeline, add_event_branch
from mev_wan.models.offload import place_pipeline
from tests.fixtures import TEXT_DIM, relative_error, stock_transformer

TIMELINE = Timeline("a hill", [Event("it crawls out", 0, 1), Event("it stretches", 1, 3)])


def sample(pipe, prompt=TIMELINE, frames=9, steps=8, **options):
    generator = torch.Generator().manual_seed(1)
    return pipe(prompt, None, 16, 16, frames, steps, generator=generator, output_type="latent", **options)


@pytest.fixture
def pipe(stock_folder):
    return MEVWanPipeline.from_pretrained(stock_folder)


@pytest.mark.parametrize(
    "config",
    [
        hooks.PyramidAttentionBroadcastConfig(spatial_attention_block_skip_range=2),
        hooks.FasterCacheConfig(is_guidance_distilled=True),
        hooks.TaylorSeerCacheConfig(use_lite_mode=True, taylor_factors_dtype=torch.float32),
        hooks.SeaCacheConfig(threshold=10),
        hooks.FirstBlockCacheConfig(threshold=0.5),
    ],
    ids=lambda config: type(config).__name__,
)
def test_a_cache_approximates_as_it_does_in_stock(pipe, stock_folder, config):
    stock, exact = diffusers.WanPipeline.from_pretrained(stock_folder), sample(pipe, "a hill").frames
    for each in (pipe, stock):
        each.transformer.enable_cache(config)
    cached = sample(pipe, "a hill").frames
    assert relative_error(cached, sample(stock, "a hill").frames) < 1e-5 < relative_error(cached, exact)


def test_caches_that_cannot_work_are_refused(pipe):
    model = pipe.transformer
    for config in (hooks.TextKVCacheConfig(), hooks.FasterCacheConfig()):
        with pytest.raises(InputError):
            model.enable_cache(config)
    model.enable_cache(hooks.FirstBlockCacheConfig())
    model.enable_context_parallel(SimpleNamespace(size=lambda: 2, rank=lambda: 0))
    with pytest.raises(InputError, match="ranks would skip different steps"):
        model(torch.randn(1, 16, 2, 2, 2), torch.ones(1), torch.randn(1, 3, TEXT_DIM))


def test_fast_covers_both_of_wan22_s_transformers(stock_folder):
    pipe = MEVWanPipeline.from_pretrained(stock_folder, transformer_2=stock_transformer(1), boundary_ratio=0.875)
    times = []
    for model in (pipe.transformer, pipe.transformer_2):
        model.blocks[1].ffn.register_forward_hook(lambda *_: times.append(float(pipe.current_timestep)))
    sample(pipe, steps=15, preset="fast", shift=3)
    pipe.scheduler.set_timesteps(15)  # the second transformer takes over at step 5
    assert [pipe.scheduler.timesteps.tolist().index(time) for time in times[::2]] == [0, 1, 2, 5, 8, 11, 14]


def test_compiled_blocks_go_with_fast_and_group_offload(pipe):
    expected, graphs = sample(pipe, frames=49, preset="fast").frames, []
    place_pipeline(pipe, "group", torch.device("cpu"))
    torch._dynamo.reset()
    pipe.transformer.compile_repeated_blocks(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    assert relative_error(sample(pipe, frames=49, preset="fast").frames, expected) < 1e-5
    assert 1 <= len(graphs) <= 2


@pytest.mark.parametrize("window", [None, 7])
def test_a_saved_pipeline_keeps_the_window_that_its_adapter_gave_it(pipe, tmp_path, window):
    pipe.sampling = pipe.sampling.replace(num_frames=49)
    add_event_branch(pipe, window=window)
    pipe.save_pretrained(tmp_path)
    assert sample(MEVWanPipeline.from_pretrained(tmp_path), frames=81, steps=1).method["window"] == window
