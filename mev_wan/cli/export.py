"""Write an adapter in a form that other tools take, with a model card."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from mev_wan.errors import InputError
from mev_wan.models.adapters.settings import find_adapter


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("adapter", metavar="ADAPTER", help="an adapter's or a checkpoint's folder, or a Hub repo")
    parser.add_argument(
        "--format",
        choices=("adapter", "diffusers", "comfyui", "merged"),
        default="adapter",
        help="the whole adapter (the default), its LoRA alone for diffusers or ComfyUI, or a merged pipeline",
    )
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new folder")
    parser.add_argument(
        "--model", metavar="nano|REPO|DIR", help="the base to merge into, or name on the card (default: the adapter's)"
    )
    parser.add_argument("--allow-other-base", action="store_true", help="merge into a fine-tune of its base")
    parser.add_argument("--push", metavar="OWNER/NAME", help="also upload it to a new, private Hub repo")
    parser.add_argument("--public", action="store_true", help="make that repo public")
    parser.add_argument("--overwrite", action="store_true", help="push to a repo that exists")


def run(arguments: Namespace) -> None:
    adapter, config = find_adapter(arguments.adapter)
    if arguments.out.is_file() or arguments.out.resolve() == Path.cwd():
        raise InputError(f"--out {arguments.out}: it must name a new folder")
    if arguments.out.exists() and any(arguments.out.iterdir()):
        raise InputError(f"{arguments.out}: it is not empty; choose another --out")

    from mev_wan.models.adapters.export import export, push

    export(
        adapter, config, arguments.format, arguments.out, arguments.model, arguments.allow_other_base, arguments.push
    )
    if arguments.push:
        push(arguments.out, arguments.push, arguments.public, arguments.overwrite)
    print(arguments.out)
