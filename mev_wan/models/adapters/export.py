"""An adapter in the forms that other tools take. Each export is a new folder with a model card."""

import json
from http import HTTPStatus
from pathlib import Path, PurePath
from typing import Literal

import torch
from huggingface_hub import CommitOperationAdd, HfApi
from jinja2 import Template
from torch import Tensor

from mev_wan.errors import InputError, first_line
from mev_wan.files.atomic import atomic_path, write_text
from mev_wan.files.stored import open_tensors, save_tensors
from mev_wan.models.adapters.settings import WEIGHTS, AdapterConfig, split_experts, write_adapter
from mev_wan.models.adapters.styles import for_comfyui

Form = Literal["adapter", "diffusers", "comfyui", "merged"]


def export(
    adapter: Path,
    config: AdapterConfig,
    form: Form,
    out: Path,
    model: str | None = None,
    allow_other_base: bool = False,
    repo: str | None = None,
) -> None:
    """`model` is the base, by default the adapter's own. `repo` is where the card says that the export lies."""
    if form in ("diffusers", "comfyui") and not config.design.lora_rank:
        raise InputError(f"{adapter}: it has no LoRA, which is all that the {form} format holds")
    if form in ("diffusers", "comfyui") and (others := config.design.other_bindings):
        raise InputError(f"{adapter}: its LoRA needs the binding {others[0]}, which the {form} format cannot hold")
    with open_tensors(adapter / WEIGHTS) as file:
        tensors = file.get_tensors()
    base = model or config.base
    local = PurePath(base).is_absolute() or Path(base).is_dir()
    public = config.model_copy(update={"base": PurePath(base).name if local else base})  # no private paths
    with atomic_path(out, durable=True) as draft:
        card = Template(Path(__file__).with_name("card.md").read_text("utf-8"), keep_trailing_newline=True)
        text = card.render(config=public, form=form, on_hub="/" in public.base, name=repo or out.name)
        write_text(draft / "README.md", text)
        if form == "adapter":
            write_adapter(draft, public, tensors)
        elif form == "merged":
            _merge(adapter, base, draft, allow_other_base)
        else:
            stem, convert = ("lora", for_comfyui) if form == "comfyui" else ("pytorch_lora_weights", _for_diffusers)
            experts = split_experts(tensors)
            for expert, own in zip(("_high_noise", "_low_noise") if len(experts) > 1 else ("",), experts, strict=True):
                save_tensors(draft / f"{stem}{expert}.safetensors", convert(own, config))


def push(folder: Path, repo: str, public: bool = False, overwrite: bool = False) -> None:
    """Upload an export to a new Hub repo, which is private unless asked otherwise."""
    api = HfApi()
    try:
        api.create_repo(repo, private=not public, exist_ok=overwrite)
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        additions = [CommitOperationAdd(path.relative_to(folder).as_posix(), path) for path in files]
        api.create_commit(repo, additions, commit_message="Add a mev-wan export")
    except (OSError, ValueError) as error:
        exists = getattr(getattr(error, "response", None), "status_code", None) == HTTPStatus.CONFLICT
        cause = "it exists; pass `overwrite=True` to replace its files" if exists else first_line(error)
        raise InputError(f"{repo}: not pushed, and the export stays in {folder}: {cause}") from None


def _for_diffusers(tensors: dict[str, Tensor], config: AdapterConfig) -> dict[str, Tensor]:
    """alpha / rank goes into B, where no loader can lose it."""
    scale = config.design.lora_alpha / config.design.lora_rank
    lora = {name: weight for name, weight in tensors.items() if ".lora_" in name}
    return {f"transformer.{name}": weight * scale if ".lora_B." in name else weight for name, weight in lora.items()}


def _merge(adapter: Path, model: str, out: Path, allow_other_base: bool) -> None:
    from mev_wan.models.wan.pipeline import MEVWanPipeline  # seconds that the other forms need not wait

    pipe = MEVWanPipeline.from_pretrained(model, dtype=torch.float32)
    pipe.load_event_adapter(adapter, allow_other_base)
    pipe.save_pretrained(out)
    for path in (out / "model_index.json", *out.glob("*/config.json")):  # diffusers notes where each part came from
        settings = json.loads(path.read_bytes())
        settings.pop("_name_or_path", None)
        write_text(path, json.dumps(settings, indent=2))
