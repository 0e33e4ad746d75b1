import pytest
import torch
from diffusers import FirstBlockCacheConfig
from diffusers.models.transformers.transformer_wan import WanAttnProcessor

from mev_wan import InputError, MEVWanTransformer3DModel
from mev_wan.models.adapters.settings import AdapterDesign
from mev_wan.models.adapters.weights import add_adapter
from tests.fixtures import TEXT_DIM, disturb_adapter, random_events, relative_error, stock_transformer


@pytest.fixture
def stock():
    return stock_transformer()


@pytest.fixture
def call():
    text = torch.randn(2, 512, TEXT_DIM)
    text[0, 9:] = text[1, 30:] = 0
    return torch.randn(2, 16, 6, 4, 6), torch.tensor([310.5, 997.0]), text


@pytest.fixture
def timing():
    return dict(zip(("events", "frame_times"), random_events(), strict=True))


@pytest.mark.parametrize("padding", ["ragged", "none", "all", "a zero row within"])
def test_without_events_it_is_stock(stock, call, padding):
    latents, timestep, text = call
    if padding == "none":
        text = torch.randn_like(text)
    elif padding == "all":
        text = torch.zeros_like(text)
    elif padding == "a zero row within":
        text[:, 3] = 0
    expected = stock(latents, timestep, text).sample
    assert relative_error(MEVWanTransformer3DModel.from_wan(stock)(latents, timestep, text).sample, expected) < 1e-5


def test_padding_is_attended_not_masked(stock, call):
    latents, timestep, text = call
    model = MEVWanTransformer3DModel.from_wan(stock)
    assert relative_error(model(latents, timestep, text[:, :30]).sample, model(*call).sample) > 1e-3


def test_gradients_are_stocks(stock, call):
    model = MEVWanTransformer3DModel.from_wan(stock.double(), event_preset=None)
    call = call[0].double(), call[1], call[2].double()
    for net in (stock, model):
        net(*call).sample.square().sum().backward()
    for name, weight in stock.named_parameters():
        assert relative_error(model.get_parameter(name).grad, weight.grad) < 1e-5, name

    call[2].requires_grad_()
    ours, theirs = (torch.autograd.grad(net(*call).sample.square().sum(), call[2])[0] for net in (model, stock))
    assert relative_error(ours, theirs) < 1e-5


def test_a_timestep_for_each_token_and_image_keys_work_as_in_stock(call):
    latents, _, text = call
    stock = stock_transformer(image_dim=8, added_kv_proj_dim=32)
    arguments = latents, 1000 * torch.rand(2, 36), text, torch.randn(2, 5, 8)
    assert relative_error(MEVWanTransformer3DModel.from_wan(stock)(*arguments).sample, stock(*arguments).sample) < 1e-5


def test_a_users_attention_processor_is_not_bypassed(stock, call):
    class Silent(WanAttnProcessor):
        def __call__(self, attn, hidden_states, *_):
            return torch.zeros_like(hidden_states)

    model = MEVWanTransformer3DModel.from_wan(stock)
    for net in (stock, model):
        net.blocks[1].attn2.set_processor(Silent())
    assert relative_error(model(*call).sample, stock(*call).sample) < 1e-5


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_the_gate_starts_near_shut(stock, call, timing, preset):
    """Shut, the default design is the result with no training, and the paper's is stock's."""
    model, untrained = MEVWanTransformer3DModel.from_wan(stock, preset), MEVWanTransformer3DModel.from_wan(stock, None)
    expected = stock(*call).sample if preset == "paper" else untrained(*call, **timing).sample
    assert 1e-5 < relative_error(model(*call, **timing).sample, expected) < 0.01
    for block in model.blocks:
        torch.nn.init.zeros_(block.event_attn.gate)
    assert relative_error(model(*call, **timing).sample, expected) < 1e-5


@pytest.mark.parametrize(("preset", "count"), [("default", 9), ("paper", 13)])
def test_every_new_parameter_gets_a_gradient(stock, call, timing, preset, count):
    model = disturb_adapter(MEVWanTransformer3DModel.from_wan(stock.requires_grad_(False), preset))
    model(*call, **timing).sample.square().sum().backward()
    new = dict(model.named_parameters()).keys() - dict(stock.named_parameters()).keys()
    assert len(new) == 2 * count
    assert all(model.get_parameter(name).grad.abs().sum() > 0 for name in new)


def test_the_papers_branch_is_a_copy_of_the_text_attention(stock):
    block = MEVWanTransformer3DModel.from_wan(stock, "paper").blocks[1]
    assert torch.equal(block.event_attn.key.weight, block.attn2.to_k.weight)
    assert torch.equal(block.event_attn.norm.bias, block.norm2.bias)
    assert block.event_attn.key.weight.data_ptr() != block.attn2.to_k.weight.data_ptr()


def test_stocks_layers_keep_their_contracts(stock, call, timing):
    model, seen = MEVWanTransformer3DModel.from_wan(stock), []
    block, x = model.blocks[0], torch.randn(1, 3, 32)
    for layer in (block.attn2, block.norm2):
        layer.register_forward_hook(lambda layer, *_: seen.append(layer))
    model(*call, **timing)
    assert seen == [block.norm2, block.attn2]
    assert torch.equal(block.norm2(x), stock.blocks[0].norm2(x))
    assert relative_error(block.attn2(x, x), stock.blocks[0].attn2(x, x)) < 1e-6


def test_a_timestep_for_each_frame_is_stocks_for_each_token(stock, call):
    latents, _, text = call
    timestep = 1000 * torch.rand(len(latents), latents.shape[2])
    per_token = timestep.repeat_interleave(latents.shape[3] * latents.shape[4] // 4, 1)
    found = MEVWanTransformer3DModel.from_wan(stock)(latents, timestep, text).sample
    assert relative_error(found, stock(latents, per_token, text).sample) < 1e-5


@pytest.mark.parametrize("preset", ["default", None])
def test_a_caption_acts_on_the_frames_in_its_reach_alone(call, timing, preset):
    model = disturb_adapter(MEVWanTransformer3DModel.from_wan(stock_transformer(num_layers=1), preset))
    before = model(*call, **timing).sample
    timing["events"].tokens[:, 2] += 1
    changed = (model(*call, **timing).sample - before).abs().amax((0, 1, 3, 4)) > 1e-6
    assert changed[4:].all()
    assert not changed[:3].any()


def test_checkpointing_gives_the_same_gradients_with_two_passes_in_flight(stock, call, timing):
    model = MEVWanTransformer3DModel.from_wan(stock)
    add_adapter(model, AdapterDesign(lora_rank=4))
    trainable = [weight for weight in disturb_adapter(model).parameters() if weight.requires_grad]
    other = dict(zip(timing, random_events(), strict=True))

    def gradients():
        return torch.autograd.grad((model(*call, **timing).sample * model(*call, **other).sample).sum(), trainable)

    plain = gradients()
    model.enable_gradient_checkpointing()
    torch.testing.assert_close(gradients(), plain)


def test_it_loads_a_stock_checkpoint_and_saves_and_loads_its_own(stock_folder, call, timing, tmp_path):
    model = MEVWanTransformer3DModel.from_pretrained(stock_folder, subfolder="transformer", event_preset="paper")
    disturb_adapter(model).save_pretrained(tmp_path)
    again = MEVWanTransformer3DModel.from_pretrained(tmp_path)
    assert (again.config.num_layers, again.config.event_preset) == (2, "paper")
    assert torch.equal(again(*call, **timing).sample, model(*call, **timing).sample)


def test_in_bfloat16_the_error_is_like_stocks(stock_folder, call, timing):
    from diffusers import WanTransformer3DModel

    exact = WanTransformer3DModel.from_pretrained(stock_folder / "transformer")(*call).sample
    half = call[0].bfloat16(), call[1], call[2].bfloat16()
    stock, ours = (
        kind.from_pretrained(stock_folder / "transformer", dtype=torch.bfloat16)
        for kind in (WanTransformer3DModel, MEVWanTransformer3DModel)
    )
    assert relative_error(ours(*half, **timing).sample, exact) < 1.1 * relative_error(stock(*half).sample, exact)


def test_diffusers_step_cache_knows_our_block(stock, call, timing):
    model = MEVWanTransformer3DModel.from_wan(stock)
    expected = model(*call, **timing).sample
    model.enable_cache(FirstBlockCacheConfig(threshold=0.1))
    with torch.no_grad(), model.cache_context("cond"):
        for _ in range(2):
            assert relative_error(model(*call, **timing).sample, expected) < 1e-5


def test_misuse_is_named(stock, call, timing):
    model = MEVWanTransformer3DModel.from_wan(stock)
    with pytest.raises(InputError, match=r"frame_times of shape \[2, 6\]"):
        model(*call, events=timing["events"], frame_times=timing["frame_times"][:, :3])
    with pytest.raises(InputError, match="takes a stock Wan transformer"):
        MEVWanTransformer3DModel.from_wan(model)
    with pytest.raises(InputError, match="default, paper"):
        MEVWanTransformer3DModel.from_wan(stock, "fast")
