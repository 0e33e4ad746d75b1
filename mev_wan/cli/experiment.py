"""Compare methods in one go: draw prompts, make each method's videos, judge them and write the report."""

import gc
import os
import re
import sys
from argparse import ArgumentError, ArgumentParser, Namespace
from collections.abc import Mapping, Sequence, Set
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from mev_wan.cli.compare import report
from mev_wan.cli.evaluate import JUDGES, judge_from, matches_in, show_unmatched
from mev_wan.cli.evaluation_options import read_prompts
from mev_wan.cli.generate import add_generation_options
from mev_wan.cli.options import add_time_unit_option
from mev_wan.cli.records import add_draw_options, drawn_records, show_seen
from mev_wan.cli.vlm_options import add_vlm_options, ask_options
from mev_wan.errors import InputError, located

if TYPE_CHECKING:
    from mev_wan.evaluation.judging.judge import Job
    from mev_wan.evaluation.protocol.prompts import Prompt
    from mev_wan.evaluation.protocol.videos import Unmatched
    from mev_wan.generation.generate import Options
    from mev_wan.generation.plan import VideoJob

MAX_BYTES = 1 << 20
RECORDS, VIDEOS, RESULTS = "records.json", "videos", "results"
_NAME = re.compile(r"\w([\w .+-]{0,48}[\w+])?")  # it names folders too
_NOT_PER_METHOD = {"seed", "extra", "resume", "overwrite", "dry_run"}

MethodEntry = tuple[str, dict[str, Any] | Path]  # a name, and its options of `generate` or its folder of videos


class MethodPlan(NamedTuple):
    jobs: list["Job"]  # every video to judge
    unmatched: "Unmatched"
    options: "Options | None" = None  # None for another system's videos
    videos: Sequence["VideoJob"] = ()
    unmade: Set[Path] = frozenset()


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
    generation = ArgumentParser(add_help=False)
    for each in (parser, generation):
        add_generation_options(each)
    # None tells a flag that was not given from one that was given its default.
    parser.set_defaults(**dict.fromkeys(vars(_settings_parser().parse_args([])) | vars(generation.parse_args([]))))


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
    """Every method is checked before the first video is made."""
    from mev_wan.evaluation.judging.judge import count_calls, judge_videos
    from mev_wan.evaluation.methods import read_methods
    from mev_wan.evaluation.protocol.records import read_records, records_text, write_records
    from mev_wan.evaluation.protocol.videos import UNMATCHED
    from mev_wan.evaluation.report import check_report_folder
    from mev_wan.files.stored import write_stored
    from mev_wan.generation.generate import run_jobs

    settings, methods = _read_settings(arguments)
    out, limits, judge = settings.out, ask_options(settings), judge_from(settings)
    records = read_records(settings.records) if settings.records else drawn_records(settings)
    saved = (out / RECORDS).exists() and records_text(read_records(out / RECORDS)) == records_text(records)
    if (out / RECORDS).exists() and not saved and not settings.overwrite:
        raise InputError(f"{out / RECORDS}: holds other prompts; choose another --out, or pass --overwrite")
    check_report_folder(out)
    prompts, plans = read_prompts(records, settings), {}
    for name, source in methods.items():
        with located(f"method {name}"):
            plans[name] = _plan(name, source, prompts, settings, judge.name)

    if settings.dry_run:
        for name, plan in plans.items():
            made = [job for job in plan.jobs if job.video not in plan.unmade]
            calls = count_calls(made, judge, out / RESULTS / name)[0] + len(plan.unmade)
            print(f"{name}: of {len(plan.jobs):,} videos, {len(plan.unmade):,} to make and {calls:,} to judge")
        return 0
    if not saved:
        write_records(out / RECORDS, records)
    for name, plan in plans.items():
        if plan.options and plan.unmade:
            print(f"{name}: generating", file=sys.stderr)
            run_jobs(plan.videos, plan.options)
            gc.collect()  # the pipeline holds cycles, and must leave the GPU before the next model loads
    from mev_wan.runtime import Ranks

    if Ranks.from_environment().count > 1:
        print("This process has made its share of the videos. Once all have, run it again as one process, to judge")
        return 0
    for name, plan in plans.items():
        print(f"{name}: judging {len(plan.jobs):,} videos", file=sys.stderr)
        judge_videos(plan.jobs, judge, out / RESULTS / name, overwrite=settings.overwrite, **limits)
        write_stored(out / RESULTS / name / UNMATCHED, plan.unmatched)
    return report(read_methods({name: out / RESULTS / name for name in plans}), out, settings.title)


def _plan(name: str, source: "Options | Path", prompts: list["Prompt"], settings: Namespace, judge: str) -> MethodPlan:
    from mev_wan.evaluation.judging.judge import Job
    from mev_wan.evaluation.protocol.prompts import with_seeds
    from mev_wan.evaluation.protocol.videos import UNMATCHED, Unmatched, check_sidecar, plan_videos
    from mev_wan.evaluation.results.write import check_replaceable
    from mev_wan.generation.record import still_to_make

    if isinstance(source, Path):
        by_key = {prompt.record.key: prompt for prompt in prompts}
        matches, unmatched = matches_in(source, [prompt.record for prompt in prompts])
        show_unmatched(unmatched, None if settings.dry_run else settings.out / RESULTS / name / UNMATCHED)
        plan = MethodPlan([Job(video, by_key[record.key], seed) for video, record, seed in matches], unmatched)
        for job in plan.jobs:
            check_sidecar(job.video, job.prompt.asked)
    else:
        pairs = with_seeds(prompts)
        videos = plan_videos(pairs, settings.out / VIDEOS / name, source)
        show_seen(videos)
        jobs = [Job(video.target, *pair) for video, pair in zip(videos, pairs, strict=True)]
        unmade = {video.target for video in still_to_make(videos, source.overwrite, resume=True)}
        plan = MethodPlan(jobs, Unmatched(), source, videos, unmade)
    if not settings.overwrite:
        check_replaceable(settings.out / RESULTS / name, [job.identity for job in plan.jobs], judge)
    return plan


def _read_settings(arguments: Namespace) -> tuple[Namespace, dict[str, "Options | Path"]]:
    """A method's own options win over the flags, and the flags over the file."""
    from mev_wan.evaluation.methods import MAX_METHODS
    from mev_wan.files.documents import load_yaml
    from mev_wan.generation.generate import Options

    flags = {key: value for key, value in vars(arguments).items() if value is not None}
    settings, shared, entries = _from_file({})
    if arguments.file:
        with located(arguments.file):
            settings, shared, entries = _from_file(load_yaml(arguments.file, MAX_BYTES))
    if flags.keys() & {"split", "records"}:
        settings.split = settings.records = None
    vars(settings).update({key: flags[key] for key in flags.keys() & vars(settings)})
    shared |= {key: flags[key] for key in flags.keys() & Options.model_fields.keys() - {"seed"}} | {"resume": True}
    settings.device, settings.overwrite, settings.equal_shares = shared.get("device"), bool(arguments.overwrite), False
    entries = [_from_words(*words) for words in arguments.methods] or entries

    for flag, value in ("annotations", settings.annotations), ("judge", settings.vlm), ("out", settings.out):
        if value is None:
            raise InputError(f"give --{flag}, or `{flag}:` in a YAML file")
    if bool(settings.split) == bool(settings.records):
        raise InputError("give either --split, to draw the prompts, or --records")
    if not 1 <= len(entries) <= MAX_METHODS:
        raise InputError(f"give 1 to {MAX_METHODS} methods, each with --method or under `methods:`, not {len(entries)}")
    methods: dict[str, Options | Path] = {}
    for name, own in entries:
        if not _NAME.fullmatch(name):
            raise InputError(f"method {name!r}: a name is up to 50 letters, digits, spaces and _ . + -")
        if name.casefold() in map(str.casefold, methods):
            raise InputError(f"method {name}: the name is given twice")
        methods[name] = own if isinstance(own, Path) else Options.of(shared | own)
    return settings, methods


def _from_file(document: object) -> tuple[Namespace, dict[str, Any], list[MethodEntry]]:
    """Its keys are the flags, so the same parser checks them. Those left over are options of `generate`."""
    from mev_wan.files.documents import RepeatedKey

    fields, parser = _fields(document), _settings_parser()
    settings, methods = parser.parse_args([]), fields.pop("methods", {})
    for key in [key for key in fields if key == "judge" or key in vars(settings).keys() - {"vlm", "dry_run"}]:
        flag, value = f"--{key.replace('_', '-')}", fields.pop(key)
        values = value if isinstance(value, list) else [value]
        try:
            if not all(isinstance(one, str) for one in values):
                raise ArgumentError(None, "expected a value, such as a name or a number")
            words = [flag, *values] if isinstance(value, list) else [f"{flag}={value}"]
            if parser.parse_known_args(words, settings)[1]:
                raise ArgumentError(None, "has too many values")
        except ArgumentError as error:
            raise InputError(f"{key}: {error.message}") from None
    for key, value in vars(settings).items():
        if isinstance(value, Path):
            setattr(settings, key, _path(value))
    if not isinstance(methods, dict):
        raise InputError("methods: write each on its own line, as `NAME: {OPTION: VALUE}`")
    if isinstance(methods, RepeatedKey):
        raise InputError(f"method {methods.key}: the name is given twice")
    return settings, _generation_options(fields), [_method(name, own or {}) for name, own in methods.items()]


def _from_words(name: str, *words: str) -> MethodEntry:
    given: dict[str, Any] = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals:
            raise InputError(f"method {name}: write {word!r} as OPTION=VALUE, such as flat=true")
        if key in given and key != "lora":
            raise InputError(f"method {name}: {key} is given twice")
        given[key] = [*given.get(key, []), value] if key == "lora" else value
    return _method(name, given)


def _method(name: str, given: object) -> MethodEntry:
    with located(f"method {name}"):
        if "videos" not in (fields := _fields(given)):
            return name, _generation_options(fields)
        if len(fields) > 1 or not isinstance(fields["videos"], str) or not fields["videos"]:
            raise InputError("videos names one folder that is already made, and goes with no other option")
        return name, _path(fields["videos"])


def _path(name: str | Path) -> Path:
    """No shell has expanded a ~ in a file, or after `videos=`."""
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)


def _fields(value: object) -> dict[str, Any]:
    """A key may be written like its flag, or with underscores."""
    from mev_wan.timeline.fields import as_mapping

    fields: dict[str, Any] = {}
    for key, item in as_mapping(value, "options").items():
        if (name := key.lstrip("-").replace("-", "_")) in fields:
            raise InputError(f"{key} is given twice")
        fields[name] = item
    return fields


def _generation_options(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Checked, and under one name each, so that `steps` in one place overrides `num_inference_steps` in another."""
    from mev_wan.generation.generate import Options

    if taken := sorted(fields.keys() & _NOT_PER_METHOD):
        raise InputError(f"{taken[0]}: cannot be set here; it is a flag of the whole command, or is set by it")
    try:
        return Options.of(fields).model_dump(exclude_unset=True)
    except InputError as error:
        plain = "not an option here; a method takes `videos`, or those of `mev-wan generate`"
        raise InputError(str(error).replace("Extra inputs are not permitted", plain)) from None
