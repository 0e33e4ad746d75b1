import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, WanPipeline
from peft import LoraConfig
from safetensors.torch import load_file, save_file

from mev_wan import Event, InputError, MEVWanPipeline, Timeline
from mev_wan.errors import DivergenceError
from mev_wan.models.adapters.settings import SHAPE_KEYS, AdapterConfig, AdapterDesign
from mev_wan.models.adapters.weights import adapter_tensors, add_adapter, save_adapter
from mev_wan.models.sampling import Sampling
from tests.fixtures import (
    disturb_adapter,
    edit_json,
    relative_error,
    stock_transformer,
    write_stock_folder,
)

TIMELINE = Timeline("a hill", [Event("it crawls out", 0, 0.3), Event("it stretches", 0.3, 0.8)])
SAMPLING = Sampling(height=16, width=32, num_frames=5, num_inference_steps=2, guidance_scale=2)


def sample(pipe, prompt=TIMELINE, **options):
    return pipe(prompt, generator=torch.Generator().manual_seed(1), output_type="latent", **options).frames


def config_for(model, design):
    shape = {key: model.config[key] for key in SHAPE_KEYS}
    return AdapterConfig(base="lab/first-base", base_shape=shape, design=design, flow_shift=7, sampling=SAMPLING)


@pytest.fixture
def pipe(stock_folder):
    return MEVWanPipeline.from_pretrained(stock_folder)


@pytest.fixture
def trained(stock_folder, tmp_path):
    """A pipeline whose adapter is saved in `tmp_path / "adapter"`."""
    pipe = MEVWanPipeline.from_pretrained(stock_folder)
    design = AdapterDesign(lora_rank=4, lora_alpha=12, event_preset="paper")
    add_adapter(pipe.transformer, design)
    tensors = adapter_tensors(disturb_adapter(pipe.transformer))
    save_adapter(tmp_path / "adapter", config_for(pipe.transformer, design), tensors)
    pipe.sampling = SAMPLING
    pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config, flow_shift=7)
    return pipe


def test_a_reload_gives_the_same_video_with_the_stored_alpha_preset_shift_and_size(trained, pipe, tmp_path):
    for _ in range(2):  # the second load takes the place of the first
        pipe.load_event_adapter(tmp_path / "adapter")
        assert torch.equal(sample(pipe), sample(trained))


def test_only_the_lora_and_the_branch_train(pipe):
    add_adapter(pipe.transformer, AdapterDesign())
    names = [name for name, weight in pipe.transformer.named_parameters() if weight.requires_grad]
    lora = [name for name in names if "event_attn" not in name]
    assert len(lora) == 2 * 10 * 2
    assert len(names) == len(lora) + 2 * 9
    assert all("event_attn" not in name and 32 in pipe.transformer.get_parameter(name).shape for name in lora)


def test_a_style_lora_stays_active_beside_it(trained, pipe, tmp_path):
    pipe.transformer.add_adapter(LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False), "style")
    pipe.load_event_adapter(tmp_path / "adapter")
    assert relative_error(sample(pipe), sample(trained)) > 1e-4
    pipe.disable_lora()
    assert relative_error(sample(pipe), sample(trained)) < 1e-6


def test_a_style_lora_loaded_afterwards_leaves_it_on(trained, pipe, tmp_path):
    pipe.load_event_adapter(tmp_path / "adapter")
    parts = {"lora_A": torch.randn(2, 32), "lora_B": torch.zeros(32, 2)}
    pipe.load_lora_weights({f"transformer.blocks.0.attn1.to_q.{k}.weight": w for k, w in parts.items()}, "style")
    assert set(pipe.get_active_adapters()) == {"style"}
    assert relative_error(sample(pipe), sample(trained)) < 1e-6


def test_the_shift_reaches_another_kind_of_scheduler(trained, pipe, tmp_path):
    pipe.scheduler = FlowMatchEulerDiscreteScheduler.from_config(pipe.scheduler.config)
    pipe.load_event_adapter(tmp_path / "adapter")
    assert torch.equal(sample(pipe), sample(trained, sampler="euler", shift=7))


def test_the_lora_keys_are_those_of_stock_diffusers(trained, stock_folder, tmp_path):
    weights = load_file(tmp_path / "adapter" / "adapter.safetensors")
    stock = WanPipeline.from_pretrained(stock_folder, scheduler=trained.scheduler)
    stock.load_lora_weights({f"transformer.{k}": w for k, w in weights.items() if "lora_" in k}, "lora")
    stock.set_adapters("lora", 12 / 4)
    expected = sample(stock, "a hill", **SAMPLING.model_dump(exclude={"fps"}))
    assert relative_error(sample(trained, "a hill"), expected) < 1e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_same_base_in_another_dtype_is_accepted(trained, stock_folder, tmp_path, dtype):
    pipe = MEVWanPipeline.from_pretrained(stock_folder, dtype=dtype)
    pipe.load_event_adapter(tmp_path / "adapter")
    assert relative_error(sample(pipe), sample(trained)) < 0.05


@pytest.mark.parametrize("to_disk", [False, True])
def test_it_samples_the_same_under_offload(trained, pipe, tmp_path, to_disk):
    pipe.load_event_adapter(tmp_path / "adapter")
    disk = str(tmp_path / "offload") if to_disk else None
    pipe.transformer.enable_group_offload(torch.device("cpu"), num_blocks_per_group=1, offload_to_disk_path=disk)
    assert relative_error(sample(pipe), sample(trained)) < 1e-5
    with pytest.raises(InputError, match="before enabling offload"):
        pipe.load_event_adapter(tmp_path / "adapter")


def test_another_base_is_refused_by_name(trained, stock_folder, tmp_path):
    other = MEVWanPipeline.from_pretrained(write_stock_folder(tmp_path / "second-base", seed=1))
    with pytest.raises(InputError, match=r"made for lab/first-base, and .*second-base has other weights"):
        other.load_event_adapter(tmp_path / "adapter")
    assert other.transformer.config.event_preset is None
    other.load_event_adapter(tmp_path / "adapter", allow_other_base=True)
    assert other.transformer.config.event_preset == "paper"

    deeper = MEVWanPipeline.from_pretrained(stock_folder, transformer=stock_transformer(num_layers=3))
    with pytest.raises(InputError, match=r"made for lab/first-base \(num_layers 2\), not for .* \(num_layers 3\)"):
        deeper.load_event_adapter(tmp_path / "adapter", allow_other_base=True)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-9])


def edit_weights(path, change):
    weights = load_file(path)
    change(weights)
    save_file(weights, path.with_name("new"))
    path.with_name("new").replace(path)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("adapter.safetensors", truncate, "adapter.safetensors: truncated or damaged"),
        ("adapter.safetensors", lambda path: path.unlink(), "adapter.safetensors: no such file"),
        ("adapter.safetensors", lambda p: edit_weights(p, lambda w: w.pop("blocks.1.event_attn.gate")), "is missing"),
        (
            "adapter.safetensors",
            lambda p: edit_weights(p, lambda w: w["blocks.1.event_attn.gate"].fill_(torch.nan)),
            "gate is not finite",
        ),
        ("adapter.json", truncate, "adapter.json: Invalid JSON"),
        ("adapter.json", lambda path: path.unlink(), "not an adapter folder"),
        ("adapter.json", lambda path: edit_json(path, format_version=9), "cannot read format 9"),
        ("adapter.json", lambda path: edit_json(path, design={"lora_rank": 5}), "does not fit the settings"),
    ],
)
def test_a_damaged_adapter_is_named_and_changes_nothing(trained, tmp_path, name, damage, message):
    before = sample(trained)
    damage(tmp_path / "adapter" / name)
    with pytest.raises(InputError, match=message):
        trained.load_event_adapter(tmp_path / "adapter")
    assert torch.equal(sample(trained), before)


def test_weights_that_are_not_finite_are_never_saved(trained, tmp_path):
    trained.transformer.blocks[0].event_attn.out.bias.data[3] = torch.inf
    with pytest.raises(DivergenceError, match=r"blocks\.0\.event_attn\.out\.bias"):
        save_adapter(
            tmp_path / "next", config_for(trained.transformer, AdapterDesign()), adapter_tensors(trained.transformer)
        )
    assert [path.name for path in tmp_path.iterdir()] == ["adapter"]


ZERO_STYLE = {
    "transformer.blocks.0.attn1.to_q.lora_A.weight": torch.ones(2, 32),
    "transformer.blocks.0.attn1.to_q.lora_B.weight": torch.zeros(32, 2),
}


@pytest.mark.parametrize(
    "call",
    [
        lambda pipe: pipe.set_adapters(["style"], [0.5]),
        lambda pipe: pipe.unload_lora_weights(),
        lambda pipe: pipe.disable_lora(),
        lambda pipe: pipe.delete_adapters("style"),
        lambda pipe: pipe.fuse_lora(adapter_names=["style"], lora_scale=0.5),
        lambda pipe: (pipe.fuse_lora(lora_scale=0.5), pipe.unload_lora_weights()),
        lambda pipe: {"attention_kwargs": {"scale": 0.5}},
    ],
)
@pytest.mark.parametrize("style_first", [False, True])
def test_calls_on_a_style_leave_the_adapter_whole(trained, pipe, tmp_path, call, style_first):
    steps = [lambda: pipe.load_event_adapter(tmp_path / "adapter"), lambda: pipe.load_lora_weights(ZERO_STYLE, "style")]
    for step in steps[:: -1 if style_first else 1]:
        step()
    options = call(pipe)
    assert relative_error(sample(pipe, **options if isinstance(options, dict) else {}), sample(trained)) < 1e-6


def test_unloading_brings_back_the_base_and_its_settings(trained, pipe, tmp_path):
    size = {"height": 16, "width": 16, "num_inference_steps": 2}
    before = sample(pipe, **size), sample(pipe, "a hill", num_frames=5, **size)
    pipe.load_event_adapter(tmp_path / "adapter")
    pipe.unload_event_adapter()
    assert torch.equal(sample(pipe, **size), before[0])
    assert torch.equal(sample(pipe, "a hill", num_frames=5, **size), before[1])
    assert not [name for name, _ in pipe.transformer.named_parameters() if "event" in name]


@pytest.mark.parametrize("shift", [3.0, 11.0])
def test_a_shift_that_the_user_set_outlives_an_adapter(trained, pipe, tmp_path, shift):
    pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config, flow_shift=shift)
    pipe.load_event_adapter(tmp_path / "adapter")
    assert pipe.scheduler.config.flow_shift == shift
    assert torch.equal(sample(pipe), sample(trained, shift=shift))


def test_a_saved_pipeline_holds_its_adapter(trained, tmp_path):
    expected = sample(trained)
    trained.save_pretrained(tmp_path / "saved")
    assert torch.equal(sample(trained), expected)
    assert relative_error(sample(MEVWanPipeline.from_pretrained(tmp_path / "saved")), expected) < 1e-5
