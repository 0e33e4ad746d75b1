"""Settings in layers, for recipes and experiments: a YAML file over its `base`, and the command line over both."""

from collections.abc import Set
from os.path import expanduser
from pathlib import Path
from typing import Any

from mev_wan.errors import InputError, located
from mev_wan.files.documents import RepeatedKey, parse_yaml, read_bytes

MAX_BYTES = 1 << 20
MAX_BASES = 8
MAX_VALUES = 10_000


def expanded(path: str | Path) -> Path:
    """No shell has expanded a ~ in a file, or in `--out=~/run`."""
    return Path(expanduser(path))  # noqa: PTH111 (pathlib's own raises for an unknown user)


def read_layers(
    path: Path, shipped: Path | None = None, sections: Set[str] = frozenset(), base: Path | None = None, depth: int = 0
) -> dict[str, Any]:
    """The file's settings over those of the file that it names as its `base`, which may be one in `shipped`."""
    with located(path):
        tree = parse_yaml(read_bytes(path, MAX_BYTES))
        _check(tree)
        # A section whose lines are all commented out changes nothing.
        tree = {key: value for key, value in tree.items() if value is not None or key not in sections}
        if (name := tree.pop("base", None)) is not None and base is None:
            base = find_file(Path(str(name)), shipped, path.parent)
        if base is not None and depth == MAX_BASES:
            raise InputError(f"more than {MAX_BASES} files are each the base of the last; do they form a loop?")
    return tree if base is None else merged(read_layers(base, shipped, sections, depth=depth + 1), tree)


def merged(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """Sections merge key by key. Naming a class replaces the earlier one, with its arguments."""
    result = dict(under)
    for key, value in over.items():
        merges = isinstance(value, dict) and isinstance(under.get(key), dict) and "class_path" not in value
        result[key] = merged(under[key], value) if merges else value
    return result


def find_file(path: Path, folder: Path | None, beside: Path = Path()) -> Path:
    if (file := beside / expanded(path)).is_file():
        return file
    shipped = {recipe.stem: recipe for recipe in sorted(folder.glob("*.yaml") if folder else ())}
    if str(path) not in shipped:
        raise InputError(f"{path}: no such file" + f"; the shipped recipes are {', '.join(shipped)}" * bool(shipped))
    return shipped[str(path)]


def _check(tree: Any) -> None:
    if not isinstance(tree, dict):
        raise InputError("it must be a mapping of settings")
    values = [tree]
    for value in values:  # grows as it goes
        if isinstance(value, RepeatedKey):
            raise InputError(f"{value.key} is given twice")
        if isinstance(value, dict | list):
            values.extend(value.values() if isinstance(value, dict) else value)
        if len(values) > MAX_VALUES:
            raise InputError(f"more than {MAX_VALUES:,} values, once its aliases are expanded")
