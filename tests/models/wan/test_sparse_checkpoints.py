"""FastWan and TurboWan, against stock's transformer with a processor that attends under a dense mask."""

import json
import math
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Barrier
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file

from mev_wan import InputError, Keyframe, MEVWanPipeline, MEVWanTransformer3DModel, Timeline, generate
from mev_wan.generation.options import generation_options
from mev_wan.generation.record import read_record
from mev_wan.models.adapters.styles import original_name
from mev_wan.models.folder import ModelFolder
from mev_wan.models.offload import place_pipeline
from mev_wan.models.wan.context_parallel import Shard
from mev_wan.models.wan.self_attention import SparseAttention
from mev_wan.studio.folder import Folder
from mev_wan.studio.session import Session
from mev_wan.training import EventFlowMatching
from tests.fixtures import TEXT_DIM, edit_json, random_events, relative_error, stock_transformer
from tests.kernels.sparse import naive
from tests.models.wan.test_conditioning import FIRST, TIMELINE, with_adapter

GRID = 6, 13, 17  # 40 ragged tiles, and 21 runs of 64 tokens
SIZE = {"height": 80, "width": 144}
WEIGHTS = "diffusion_pytorch_model.safetensors"
FASTVIDEO = {  # as its converter renames Wan's original layout
    r"self_attn\.([qkv])\.": r"to_\1.",
    r"self_attn\.o\.": "to_out.",
    r"self_attn\.norm": "norm",
    r"cross_attn\.([qkv])\.": r"attn2.to_\1.",
    r"cross_attn\.o\.": "attn2.to_out.",
    r"cross_attn\.norm": "attn2.norm",
    "norm3": "self_attn_residual_norm.norm",
    r"ffn\.0": "ffn.fc_in",
    r"ffn\.2": "ffn.fc_out",
    r"(head\.)?modulation": "scale_shift_table",
    r"text_embedding\.0": "condition_embedder.text_embedder.fc_in",
    r"text_embedding\.2": "condition_embedder.text_embedder.fc_out",
    r"time_embedding\.0": "condition_embedder.time_embedder.mlp.fc_in",
    r"time_embedding\.2": "condition_embedder.time_embedder.mlp.fc_out",
    r"time_projection\.1": "condition_embedder.time_modulation.linear",
    r"head\.head": "proj_out",
}


def fastvideo_name(name):
    name = original_name(name)
    for pattern, replacement in FASTVIDEO.items():
        name = re.sub(pattern, replacement, name)
    return name


LAYOUTS = {  # how the base's weights are named, and the extra layer
    "vsa": (str, "to_gate_compress"),
    "sla": (fastvideo_name, "attn1.attn_impl.proj_l"),
    "sla, SGLang's": (str, "attn1.attn_op.local_attn.proj_l"),
    "sla, original": (original_name, "self_attn.attn_op.local_attn.proj_l"),
}


def extra_layers(layout):
    width, generator = 32 if layout == "vsa" else 16, torch.Generator().manual_seed(3)
    return [[torch.randn(size, generator=generator) / 2 for size in ((width, width), (width,))] for _ in range(2)]


def checkpoint(layout):
    rename, layer = LAYOUTS[layout]
    weights = {rename(name): weight for name, weight in stock_transformer().state_dict().items()}
    if rename is original_name:
        weights["patch_embedding.weight"] = weights["patch_embedding.weight"].flatten(1)
    for block, (weight, bias) in enumerate(extra_layers(layout)):
        weights |= {f"blocks.{block}.{layer}.weight": weight, f"blocks.{block}.{layer}.bias": bias}
    return weights


def write_folder(stock_folder, folder, layout, pipeline="WanPipeline"):
    shutil.copytree(stock_folder, folder)
    save_file(checkpoint(layout), folder / "transformer" / WEIGHTS)
    edit_json(folder / "model_index.json", _class_name=pipeline)
    return folder


def reference(layout, grid=GRID):
    def processor(weight, bias):
        def attend(attn, x, _text, _mask, rotary_emb):
            q, k, v = attn.norm_q(attn.to_q(x)), attn.norm_k(attn.to_k(x)), attn.to_v(x)
            q, k, v, gate = (y.unflatten(-1, (2, 16)) for y in (q, k, v, x @ weight.T + bias if layout == "vsa" else v))
            turn = torch.complex(*(table[..., ::2].float() for table in rotary_emb))
            q, k = (
                torch.view_as_real(torch.view_as_complex(y.unflatten(-1, (8, 2))) * turn).flatten(3) for y in (q, k)
            )
            if layout == "vsa":
                out = naive.vsa(q, k, v, gate, grid, math.ceil(math.prod(-(-side // 4) for side in grid) / 5))
            else:
                out = naive.sla(q, k, v, weight, bias, max(1, -(-q.shape[1] // 64) // 10))
            return attn.to_out[0](out.flatten(2))

        return attend

    model = stock_transformer()
    for block, layer in zip(model.blocks, extra_layers(layout), strict=True):
        block.attn1.set_processor(processor(*layer))
    return model


def inputs():
    torch.manual_seed(1)
    return torch.randn(1, 16, GRID[0], 2 * GRID[1], 2 * GRID[2]), torch.tensor([757.0]), torch.randn(1, 7, TEXT_DIM)


def sample(pipe, prompt=TIMELINE, **options):
    return pipe(prompt, generator=torch.Generator().manual_seed(1), output_type="latent", **SIZE | options)


@pytest.fixture(scope="module")
def folders(stock_folder, tmp_path_factory):
    root = tmp_path_factory.mktemp("sparse")
    classes = {"vsa": "WanDMDPipeline", "sla": "TurboDiffusionPipeline"}
    return {kind: write_folder(stock_folder, root / f"mine-{kind}", kind, name) for kind, name in classes.items()}


@pytest.fixture(params=["vsa", "sla"])
def kind(request):
    return request.param


@pytest.mark.parametrize("layout", LAYOUTS)
@torch.no_grad()
def test_folders_shards_and_files_match_the_dense_mask_reference(stock_folder, tmp_path, layout):
    folder, weights = write_folder(stock_folder, tmp_path / "model", layout), checkpoint(layout)
    expected = reference(layout)(*inputs()).sample
    assert relative_error(stock_transformer()(*inputs()).sample, expected) > 0.05
    models = [MEVWanPipeline.from_pretrained(folder).transformer]
    file = (folder / "transformer" / WEIGHTS).rename(tmp_path / "one.safetensors")
    models.append(MEVWanPipeline.from_pretrained(stock_folder, transformer=file).transformer)
    shards = {name: f"diffusion_pytorch_model-0000{n % 2 + 1}-of-00002.safetensors" for n, name in enumerate(weights)}
    for shard in set(shards.values()):
        save_file({name: w for name, w in weights.items() if shards[name] == shard}, folder / "transformer" / shard)
    (folder / "transformer" / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": shards}))
    models.append(MEVWanTransformer3DModel.from_pretrained(folder, subfolder="transformer", event_preset=None))
    assert max(relative_error(model(*inputs()).sample, expected) for model in models) < 1e-5
    assert ModelFolder.find(folder).sparse_attention() == layout[:3]


@torch.no_grad()
def test_the_pipeline_takes_the_schedule_and_the_attention_of_its_weights(folders, stock_folder, kind):
    pipe, stock = MEVWanPipeline.from_pretrained(folders[kind]), MEVWanPipeline.from_pretrained(stock_folder)
    sampler, size = {"vsa": "fastwan", "sla": "rcm"}[kind], {"num_frames": 17}
    dense = sample(pipe, "a hill", self_attention="dense", **size)
    assert dense.method["self_attention"] == "dense"
    assert relative_error(dense.frames, sample(stock, "a hill", sampler=sampler, **size).frames) < 1e-6
    for ours, theirs in zip(stock.transformer.blocks, reference(kind, (5, 5, 9)).blocks, strict=True):
        ours.attn1 = theirs.attn1
    for prompt, options in (("a hill", size), (TIMELINE, {"preset": "fast"})):
        made = sample(pipe, prompt, **options)
        assert made.method["self_attention"] == kind
        assert relative_error(made.frames, sample(stock, prompt, sampler=sampler, **options).frames) < 1e-4


def test_the_dense_bases_adapter_loras_and_a_first_picture_all_apply(folders, stock_folder, kind, tmp_path):
    stock = with_adapter(MEVWanPipeline.from_pretrained(stock_folder))
    stock.save_event_adapter(tmp_path / "adapter")
    pipe = MEVWanPipeline.from_pretrained(stock_folder, transformer=folders[kind] / "transformer" / WEIGHTS)
    pipe.load_event_adapter(tmp_path / "adapter")  # this pipeline is not distilled, so the base's probe is compared
    for ours, theirs in zip(stock.transformer.blocks, reference(kind, (5, 5, 9)).blocks, strict=True):
        ours.attn1.set_processor(theirs.attn1.processor)
    name = "blocks.0.attn1.to_v.lora_{}.weight"
    save_file(
        {name.format("A"): torch.randn(2, 32), name.format("B"): torch.randn(32, 2)}, lora := tmp_path / "a.safetensors"
    )
    options = {"image": FIRST, "sampler": "fastwan"}
    on_events = Timeline("a hill", [replace(event, lora=str(lora)) for event in TIMELINE.events])
    results, without = [sample(pipe, on_events, **options).frames], sample(pipe, **options).frames
    for each in (pipe, stock):
        each.load_lora_weights(lora)
    results.append(sample(pipe, **options).frames)
    expected = sample(stock, **options).frames
    assert max(relative_error(result, expected) for result in results) < 1e-4 < relative_error(without, expected) / 100


def test_saving_offload_and_compiling_keep_the_attention(folders, kind, tmp_path):
    pipe = MEVWanPipeline.from_pretrained(folders[kind])
    expected = sample(pipe).frames
    pipe.save_pretrained(tmp_path)
    assert ModelFolder.find(tmp_path).sparse_attention() == kind
    again = MEVWanPipeline.from_pretrained(tmp_path)
    place_pipeline(again, "sequential", torch.device("cpu"))
    torch._dynamo.reset()
    pipe.transformer.compile_repeated_blocks(fullgraph=True, backend="eager")
    assert max(relative_error(sample(each).frames, expected) for each in (again, pipe)) < 1e-5


def on_two_ranks(models, run):
    """`run(rank)` for both. The ranks are threads here, which trade rows through a list."""
    posted, barrier = [None, None], Barrier(2, timeout=60)

    def exchange(shard, rows, _received, sent):
        posted[shard.rank] = rows.split(sent)
        barrier.wait()
        own = torch.cat([parts[shard.rank] for parts in posted])
        barrier.wait()
        return own

    for rank, model in enumerate(models):
        model.enable_context_parallel(SimpleNamespace(size=lambda: 2, rank=lambda rank=rank: rank))
    with patch.object(Shard, "_exchange", exchange), ThreadPoolExecutor(2) as pool:
        return list(pool.map(run, range(2)))


def test_two_ranks_give_one_ranks_result(folders, kind):
    models = [MEVWanTransformer3DModel.from_pretrained(folders[kind] / "transformer") for _ in range(2)]
    (events, times), arguments = random_events(1), inputs()

    @torch.no_grad()
    def run(rank):
        return models[rank](*arguments, events=events, frame_times=times).sample

    expected = run(0)
    assert max(relative_error(result, expected) for result in on_two_ranks(models, run)) < 1e-5


def test_the_record_names_the_attention_and_one_line_says_when_a_window_replaces_it(folders, kind, tmp_path, caplog):
    options = {"model": folders[kind], "height": 16, "width": 16}
    for frames, attention in ((81, kind), (85, "windowed")):
        generate(TIMELINE, tmp_path / f"{frames}.mp4", num_frames=frames, **options)
        assert read_record(tmp_path / f"{frames}.json").method["self_attention"] == attention
        assert caplog.text.count(f"a window takes the place of {kind.upper()}") == (frames > 81)


def test_a_released_record_of_fastwan_is_made_dense_again(folders, tmp_path):
    model = shutil.copytree(folders["vsa"], tmp_path / "FastWan2.1-T2V-1.3B-Diffusers")
    generate(TIMELINE, tmp_path / "a.mp4", model=model, self_attention="dense", **SIZE)
    edit_json(tmp_path / "a.json", ["outline"], format_version=1, self_attention="auto")
    assert generate(tmp_path / "a.json", tmp_path / "b.mp4").read_bytes() == (tmp_path / "a.mp4").read_bytes()


def test_keyframes_and_training_are_refused_before_any_weights_load(folders, stock_folder, kind, tmp_path):
    with_adapter(MEVWanPipeline.from_pretrained(stock_folder)).save_event_adapter(tmp_path / "adapter")
    pinned = Timeline("a hill", TIMELINE.events, [Keyframe(0.5, FIRST)])
    options = {"model": folders[kind], "adapter": tmp_path / "adapter", "height": 16, "width": 32}
    with patch.object(MEVWanTransformer3DModel, "from_pretrained", side_effect=AssertionError):
        with pytest.raises(InputError, match=f"{kind.upper()}, which has no place for a picture"):
            generate(pinned, tmp_path / "a.mp4", **options)
        with pytest.raises(InputError, match="too slow to train"):
            EventFlowMatching.from_pretrained(folders[kind])
    refusals = Session(Folder(tmp_path), generation_options(options)).describe()["refusals"]
    assert (refusals["first"], kind.upper() in refusals["middle"]) == (None, True)
    assert generate(pinned, tmp_path / "a.mp4", self_attention="dense", **options).exists()
    with pytest.raises(InputError, match="too slow to train"):
        EventFlowMatching(MEVWanTransformer3DModel.from_pretrained(folders[kind] / "transformer"))


@pytest.mark.parametrize(
    ("name", "attention"),
    [("FastWan2.2-TI2V-5B-FullAttn-Diffusers", "dense"), ("FullAttn/FastWan2.1-T2V-1.3B-Diffusers", "vsa")],
)
def test_a_name_that_says_fullattn_stays_dense(folders, tmp_path, name, attention):
    folder = shutil.copytree(folders["vsa"], tmp_path / name)
    assert sample(MEVWanPipeline.from_pretrained(folder)).method["self_attention"] == attention
    assert (ModelFolder.find(folder).sparse_attention() or "dense") == attention


@pytest.mark.parametrize(("heads", "sparsity"), [(12, 0.8), (40, 0.9)])
def test_the_14b_is_sparser(heads, sparsity):
    model = SimpleNamespace(config=SimpleNamespace(sparse_attention="vsa", num_attention_heads=heads))
    assert SparseAttention().plan(model, torch.empty(1, 1, *GRID), ()).sparsity == sparsity


def test_a_checkpoint_that_lacks_one_gate_is_refused(folders, tmp_path):
    file = shutil.copytree(folders["vsa"], tmp_path / "model") / "transformer" / WEIGHTS
    save_file({name: w.clone() for name, w in load_file(file).items() if "1.to_gate" not in name}, file)
    with pytest.raises(InputError, match=r"transformer: .* lacks some of the weights"):
        MEVWanPipeline.from_pretrained(tmp_path / "model")
