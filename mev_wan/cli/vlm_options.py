"""The options of every command that asks a vision-language model."""

from argparse import ArgumentParser, Namespace
from typing import Any

from mev_wan.runtime import Ranks
from mev_wan.vlm import VisionLanguageModel, open_model
from mev_wan.vlm.runner import check_limits

SPECS = "gemini:NAME, openai:NAME or local:REPO_OR_DIR"


def add_vlm_options(parser: ArgumentParser, flag: str, required: bool = True, help: str = SPECS) -> None:
    """The model's spec goes under `flag`, and is parsed to `arguments.vlm`."""
    group = parser.add_argument_group("vision-language model")
    group.add_argument(flag, dest="vlm", required=required, metavar="SPEC", help=help)
    group.add_argument("--base-url", metavar="URL", help="another server; it gets only the key in MEV_WAN_SERVER_KEY")
    group.add_argument("--max-frames", type=int, metavar="N", help="a call's frame budget (default: the model's)")
    group.add_argument("--concurrency", type=int, default=8, metavar="N", help="calls in flight (default: 8)")
    group.add_argument("--per-minute", type=float, metavar="N", help="calls started a minute (default: no limit)")
    group.add_argument("--timeout", type=float, default=600.0, metavar="SECONDS", help="for a reply (default: 600)")
    group.add_argument("--retries", type=int, default=4, metavar="N", help="for each call (default: 4)")
    group.add_argument("--dry-run", action="store_true", help="count the calls, and make none")


def model_from(arguments: Namespace) -> VisionLanguageModel:
    """Loads nothing. Unless this is a dry run, a missing key or extra is refused now."""
    device = Ranks.from_environment().device(getattr(arguments, "device", None))
    options = {name: getattr(arguments, name) for name in ("base_url", "timeout", "max_frames")}
    model = open_model(arguments.vlm, device=device, **options)
    if not arguments.dry_run:
        model.check()
    return model


def ask_options(arguments: Namespace) -> dict[str, Any]:
    """The keywords for `ask_all`, checked."""
    options = {name: getattr(arguments, name) for name in ("concurrency", "per_minute", "retries")}
    check_limits(**options)
    return options
