"""Compare methods in one go: draw prompts, make each method's videos, judge them and write the report."""

from argparse import ArgumentError, ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from mev_wan.cli.compare import report
from mev_wan.cli.evaluate import JUDGES, judge_from, show_unmatched
from mev_wan.cli.evaluation_options import read_prompts
from mev_wan.cli.generate import showing_progress
from mev_wan.cli.options import add_options, add_time_unit_option, given_options
from mev_wan.cli.records import add_draw_options, drawn_records, show_seen
from mev_wan.cli.vlm_options import add_vlm_options, ask_options
from mev_wan.errors import InputError, located
from mev_wan.evaluation.experiment import RESULTS, Experiment, method_options
from mev_wan.evaluation.protocol.records import read_records
from mev_wan.evaluation.protocol.videos import UNMATCHED
from mev_wan.evaluation.report import check_report_folder
from mev_wan.files.layers import expanded, read_layers
from mev_wan.generation.options import SHARED, generation_options
from mev_wan.runtime import Ranks
from mev_wan.timeline.fields import as_mapping


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", type=Path, metavar="FILE.yaml", help="these options; a flag wins over it")
    parser.add_argument(
        "--method",
        nargs="+",
        action="append",
        default=[],
        dest="methods",
        metavar=("NAME", "OPTION=VALUE"),
        help="once for each: its own options of `generate`, such as flat=true, or videos=DIR for another system's",
    )
    _add_settings(parser)
    add_options(parser, SHARED)
    # None tells a flag that was not given from one that was given its default.
    parser.set_defaults(**dict.fromkeys(vars(_settings_parser().parse_args([]))))


def _add_settings(parser: ArgumentParser) -> None:
    parser.add_argument("--annotations", type=Path, metavar="FILE", help="in any known format")
    add_time_unit_option(parser)
    parser.add_argument("--split", type=Path, metavar="FILE", help="prompts are drawn from its test videos")
    parser.add_argument("--records", type=Path, metavar="FILE", help="prompts that are drawn already, for no --split")
    add_draw_options(parser)
    parser.add_argument("--out", type=Path, metavar="DIR", help="for all of it; a rerun keeps what is done")
    parser.add_argument("--title", default="MEV-Eval", help="of the page")
    add_vlm_options(parser, "--judge", required=False, help=JUDGES)


def _settings_parser() -> ArgumentParser:
    parser = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    _add_settings(parser)
    return parser


def run(arguments: Namespace) -> int:
    settings, shared, methods = _read_settings(arguments)
    out, limits, judge = settings.out, ask_options(settings), judge_from(settings)
    records = read_records(settings.records) if settings.records else drawn_records(settings)
    check_report_folder(out)
    experiment = Experiment(read_prompts(records, settings), methods, shared | {"distributed": True}, judge, out)
    for name, plan in experiment.plans.items():
        show_unmatched(plan.unmatched, None if settings.dry_run else out / RESULTS / name / UNMATCHED)
        show_seen(plan.videos)
        if settings.dry_run:
            calls = experiment.calls_left(name)
            print(f"{name}: of {len(plan.jobs):,} videos, {len(plan.unmade):,} to make and {calls:,} to judge")
        else:
            with showing_progress(paths=False) as progress:
                experiment.make_videos(name, progress)
    if settings.dry_run:
        return 0
    if Ranks.from_environment().count > 1:
        print("This process has made its share of the videos. Once all have, run it again as one process, to judge")
        return 0
    return report(experiment.judge_videos(**limits), out, settings.title)


def _read_settings(arguments: Namespace) -> tuple[Namespace, dict[str, Any], dict[str, Any]]:
    """The experiment's own settings, the options of `generate` that all methods share, and each method's."""
    settings, shared, methods = _settings_parser().parse_args([]), {}, {}
    if arguments.file:
        tree = read_layers(arguments.file)
        with located(arguments.file):
            fields = _fields(tree)
            if not isinstance(methods := fields.pop("methods", {}), dict):
                raise InputError("methods: write each on its own line, as NAME: {OPTION: VALUE}")
            _parse_into(settings, fields)
            shared = method_options(fields)
    flags = {key: value for key, value in vars(arguments).items() if value is not None and key in settings}
    vars(settings).update(dict.fromkeys(("split", "records") if flags.keys() & {"split", "records"} else ()) | flags)
    shared |= generation_options(given_options(arguments, SHARED))
    settings.device, settings.equal_shares = shared.get("device"), False
    for flag, value in ("annotations", settings.annotations), ("judge", settings.vlm), ("out", settings.out):
        if value is None:
            raise InputError(f"give --{flag}, or {flag}: in a YAML file")
    if bool(settings.split) == bool(settings.records):
        raise InputError("give either --split, to draw the prompts, or --records")

    own: dict[str, Any] = {}
    for name, given in [(name, words) for name, *words in arguments.methods] or methods.items():
        with located(f"method {name}" if arguments.methods else f"{arguments.file}: method {name}"):
            if name in own:
                raise InputError("the name is given twice")
            own[name] = _fields(_from_words(given) if arguments.methods else given or {})
            if "videos" not in own[name]:
                method_options(own[name])  # here, where a message can name the file
    return settings, shared, own


def _parse_into(settings: Namespace, fields: dict[str, Any]) -> None:
    """A file's keys are the flags, so the same parser checks them. Options of `generate` stay in `fields`."""
    for key in [key for key in fields if key == "judge" or key in vars(settings).keys() - {"vlm", "dry_run"}]:
        flag, value = f"--{key.replace('_', '-')}", fields.pop(key)
        words = [flag, *value] if isinstance(value, list) else [f"{flag}={value}"]
        try:
            if not all(isinstance(word, str) for word in (value if isinstance(value, list) else [value])):
                raise ArgumentError(None, "expected a value, such as a name or a number")
            if _settings_parser().parse_known_args(words, settings)[1]:
                raise ArgumentError(None, "has too many values")
        except ArgumentError as error:
            raise InputError(f"{key}: {error.message}") from None
    vars(settings).update({key: expanded(value) for key, value in vars(settings).items() if isinstance(value, Path)})


def _from_words(words: list[str]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals:
            raise InputError(f"write {word!r} as OPTION=VALUE, such as flat=true")
        if key in given and not key.startswith("lora"):
            raise InputError(f"{key} is given twice")
        given[key] = [*given.get(key, []), value] if key.startswith("lora") else value
    return given


def _fields(value: object) -> dict[str, Any]:
    """A key may be written like its flag, or with underscores."""
    fields: dict[str, Any] = {}
    for key, item in as_mapping(value, "options").items():
        if (name := key.lstrip("-").replace("-", "_")) in fields:
            raise InputError(f"{key} is given twice")
        fields[name] = item
    return fields
