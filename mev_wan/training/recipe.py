"""A recipe: everything about one training run, from a YAML file and the command line's overrides."""

from collections.abc import Iterator, Sequence
from functools import reduce
from os.path import expanduser
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError

from mev_wan.errors import InputError, describe
from mev_wan.models.adapter_config import AdapterDesign
from mev_wan.timeline.documents import RepeatedKey, load_yaml
from mev_wan.timeline.fields import located

_PACKAGE = Path(__file__).parents[1]
RECIPES = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"  # wheel, or clone
MAX_BYTES = 1 << 20
MAX_BASES = 8
MAX_VALUES = 10_000


def _expanded(path: Path) -> Path:
    """No shell reads a recipe, or the `~` in `--out=~/run`."""
    return Path(expanduser(path))  # noqa: PTH111 (pathlib's own raises for an unknown user)


_Folder = Annotated[Path, AfterValidator(_expanded)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class DataSettings(_Section):
    batch_size: PositiveInt = 1
    num_workers: int = Field(default=0, ge=0)
    max_speedup: PositiveFloat | None = None
    prompt: Literal["short", "middle", "long", "random"] = "short"
    captions: Literal["annotated", "cut"] = "annotated"  # cut: the Ultra-Wan baseline


class ParallelSettings(_Section):
    fsdp: bool = False
    context: PositiveInt = 1  # ranks that share each take


class ValidationSettings(_Section):
    every: PositiveInt | None = None  # steps
    count: PositiveInt = 32


class SampleSettings(ValidationSettings):
    count: PositiveInt = 1
    steps: PositiveInt | None = None  # of denoising; by default the model's


class FlowSettings(_Section):
    shift: PositiveFloat | None = None  # by default, that of the model's scheduler
    drop_conditions: float = Field(default=0.1, ge=0, lt=1)


class OptimizerSettings(_Section):
    learning_rate: PositiveFloat = 1e-4
    gate_rate_factor: PositiveFloat = 20
    weight_decay: float = Field(default=0.01, ge=0)
    warmup_steps: int = Field(default=100, ge=0)
    final_rate_factor: float = Field(default=0.1, ge=0, le=1)


class Recipe(_Section):
    cache: _Folder
    out: _Folder
    model: str | None = None  # by default, the one that the cache was prepared with
    seed: int = Field(default=0, ge=0, lt=2**32)
    gradient_checkpointing: bool = True
    keep_attention: bool = True
    compile: bool = False
    attention_backend: str | None = None
    save_every: PositiveInt = 500
    keep_checkpoints: PositiveInt = 2
    ema_decay: float | None = Field(default=None, gt=0, lt=1)
    allow_changes: bool = False
    parallel: ParallelSettings = ParallelSettings()
    validation: ValidationSettings = ValidationSettings()
    samples: SampleSettings = SampleSettings()
    adapter: AdapterDesign = AdapterDesign()
    data: DataSettings = DataSettings()
    flow: FlowSettings = FlowSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    trainer: dict[str, Any] = Field(default_factory=dict)  # arguments of Lightning's Trainer


_SECTIONS = {"trainer", *(name for name, field in Recipe.model_fields.items() if isinstance(field.default, BaseModel))}


def read_recipe(name: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """A YAML file or a shipped recipe's name, then overrides: `--trainer.max_steps 5` or `trainer.max_steps=5`."""
    path = _find(Path(name))
    changes: dict[str, Any] = {}
    for key, value in _pairs(overrides):
        changes = _merged(changes, reduce(lambda inner, part: {part: inner}, reversed(key.split(".")), value))
    base = changes.pop("base", None)
    tree = _merged(_with_bases(path, None if base is None else _find(Path(base))), changes)
    try:
        return Recipe.model_validate(tree)
    except ValidationError as error:
        fault = error.errors()[0]
        where = " with its overrides" if _holds(changes, fault["loc"]) else ""
        typed = isinstance(fault["input"], str) and fault["type"] != "extra_forbidden"
        given = f" (given {fault['input'][:60]!r})" if typed else ""
        raise InputError(f"{path}{where}: {describe(error)}{given}") from None


def _holds(tree: Any, keys: Sequence[str | int]) -> bool:
    return not keys or (isinstance(tree, dict) and keys[0] in tree and _holds(tree[keys[0]], keys[1:]))


def _with_bases(path: Path, base: Path | None = None, depth: int = 0) -> dict[str, Any]:
    """The file's settings over those of the recipe that it names as its `base`."""
    with located(path):
        tree = load_yaml(path, MAX_BYTES)
        _check(tree)
        # A section whose lines are all commented out changes nothing.
        tree = {key: value for key, value in tree.items() if value is not None or key not in _SECTIONS}
        if (name := tree.pop("base", None)) is not None and base is None:
            base = _find(Path(str(name)), path.parent)
        if base is not None and depth == MAX_BASES:
            raise InputError(f"more than {MAX_BASES} recipes are each the base of the last; do they form a loop?")
    return tree if base is None else _merged(_with_bases(base, depth=depth + 1), tree)


def _merged(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """Sections merge key by key. Naming a class replaces the earlier one, with its arguments."""
    result = dict(under)
    for key, value in over.items():
        merges = isinstance(value, dict) and isinstance(under.get(key), dict) and "class_path" not in value
        result[key] = _merged(under[key], value) if merges else value
    return result


def _find(path: Path, beside: Path = Path()) -> Path:
    if (file := beside / _expanded(path)).is_file():
        return file
    shipped = {recipe.stem: recipe for recipe in sorted(RECIPES.glob("*.yaml"))}
    if str(path) not in shipped:
        raise InputError(f"{path}: no such file; the shipped recipes are {', '.join(shipped)}")
    return shipped[str(path)]


def _check(tree: Any) -> None:
    if not isinstance(tree, dict):
        raise InputError("a recipe is a mapping of settings")
    values = [tree]
    for value in values:  # grows as it goes
        if isinstance(value, RepeatedKey):
            raise InputError(f"{value.key} is given twice")
        if isinstance(value, dict | list):
            values.extend(value.values() if isinstance(value, dict) else value)
        if len(values) > MAX_VALUES:
            raise InputError(f"more than {MAX_VALUES:,} values, once its aliases are expanded")


def _pairs(overrides: Sequence[str]) -> Iterator[tuple[str, Any]]:
    words = iter(overrides)
    for word in words:
        key, equals, text = word.removeprefix("--").partition("=")
        value = text if equals else next(words, None)
        if value is None or not (equals or word.startswith("--")):
            raise InputError(f"{word}: an override is --key value or key=value")
        yield key.replace("-", "_"), None if value == "null" else value
