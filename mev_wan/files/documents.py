"""Reading the text files that users write, within limits of size: JSON and YAML as plain lists, dicts and scalars."""

import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import yaml

from mev_wan.errors import InputError

JSON_LINES = (".jsonl", ".ndjson")
MAX_BYTES = 1 << 30
MAX_DEPTH = 16
MAX_ALIASES = 1_000
MAX_NODES = 20_000
MAX_REPEATED = 1 << 20  # characters that aliases stand for

_NOT_TEXT = {
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a workbook or another office file",
    rb"\{\\rtf": "rich text",
    rb"%PDF-": "a PDF",
    rb"\x1f\x8b": "compressed with gzip",
    rb"....ftyp|\x1a\x45\xdf\xa3": "a video",
    rb"\x89PNG|\xff\xd8\xff": "a picture",
    rb"(\xef\xbb\xbf)?\[Script Info\]": "an ASS subtitle file",
}
_NUMERIC = re.compile(r"[-+\d.,:e ]+s?")
_HASH_WORD = re.compile(r"[ \t]+(#+[^\s\0#][^\s\0]{0,30})")


class RepeatedKey(dict[str, Any]):
    """A mapping that gave `key` twice. Marking it, and not raising, lets a dataset skip that entry alone."""

    key: str
    pairs: list[tuple[str, Any]]


@contextmanager
def open_checked(path: Path, max_bytes: int, advice: str) -> Iterator[io.BufferedReader]:
    """A file that should hold text. What goes wrong in reading it is an InputError; `advice` says what is expected."""
    try:
        if path.is_dir():
            raise InputError(f"is a folder; {advice}")
        with path.open("rb") as file:
            for signature, kind in _NOT_TEXT.items():  # "not UTF-8" would mislead the owner of such a file
                if re.match(signature, file.peek(16), re.DOTALL):
                    raise InputError(f"is {kind}; {advice}")
            _check_size(path.stat().st_size, max_bytes)
            yield file
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError("not UTF-8 text; save the file as UTF-8") from None


@contextmanager
def open_text(path: Path, max_bytes: int = MAX_BYTES, newline: str | None = "") -> Iterator[TextIO]:
    advice = "give annotations as JSON, or save a sheet as CSV (UTF-8)"
    with open_checked(path, max_bytes, advice) as data, io.TextIOWrapper(data, "utf-8-sig", newline=newline) as file:
        yield file


def read_bytes(path: Path, max_bytes: int, advice: str = "write it as plain text, in YAML or JSON") -> bytes:
    with open_checked(path, max_bytes, advice) as file:
        data = file.read(max_bytes + 1)
    _check_size(len(data), max_bytes)  # a pipe's size is known only now
    if not data.strip():
        raise InputError("the file is empty")
    return data


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        limit = f"{max_bytes >> 20:,} MiB" if max_bytes >> 20 else f"{max_bytes >> 10} KiB"
        raise InputError(f"the file is larger than the limit of {limit}")


def decode_text(data: bytes) -> str:
    """UTF-8 or UTF-16, told apart as the JSON parser does."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise InputError(f"byte {error.start}: not UTF-8 text; save the file as UTF-8") from None


def parse_json(data: bytes | str, first_line: int = 1) -> Any:
    text = decode_text(data) if isinstance(data, bytes) else data
    try:
        return json.loads(text, object_pairs_hook=_mapping_of)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise InputError(f"line {line}, column {error.colno}: not valid JSON: {error.msg}") from None
    except RecursionError:
        raise InputError("the JSON is nested too deeply") from None
    except ValueError:
        raise InputError("the JSON holds a number with too many digits") from None


def parse_yaml(data: bytes, prose: bool = False) -> Any:
    """Scalars stay text (or None), so YAML 1.1 never turns `010` into 8 or the caption `no` into False.

    In `prose`, words that YAML would drop from a sentence are an error.
    """
    try:
        return yaml.load(data, _ProseLoader if prose else _TextLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise InputError(f"{place}not valid YAML: {cause}") from None
    except yaml.reader.ReaderError as error:
        if error.encoding == "unicode":
            raise InputError(f"character {error.position + 1}: a control character, which YAML forbids") from None
        raise InputError(f"byte {error.position}: not UTF-8 text; save the file as UTF-8") from None
    except InputError:
        raise
    except (ValueError, OverflowError):  # PyYAML passes "\U99999999" straight to chr()
        raise InputError("not valid YAML: an escape or a number is out of range") from None


def _mapping_of(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        mapping = RepeatedKey(mapping)
        mapping.key, mapping.pairs = Counter(key for key, _ in pairs).most_common(1)[0][0], pairs
    return mapping


class _TextLoader(yaml.BaseLoader):
    depth = aliases = nodes = repeated = 0

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self.lengths: dict[str | None, int] = {}  # of each anchor's text, with its own aliases written out

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        self.nodes += 1
        event, repeated_before = self.peek_event(), self.repeated
        if is_alias := isinstance(event, yaml.AliasEvent):
            self.aliases += 1
            self.repeated += self.lengths.get(event.anchor, 0)
        for count, limit, unit in (
            (self.depth, MAX_DEPTH, "levels of nesting"),
            (self.aliases, MAX_ALIASES, "aliases"),
            (self.nodes, MAX_NODES, "keys and values"),
            (self.repeated, MAX_REPEATED, "characters repeated by aliases"),
        ):
            if count > limit:
                raise InputError(f"line {event.start_mark.line + 1}: more than {limit:,} {unit}")
        node: Any = super().compose_node(parent, index)
        if not is_alias:
            self.lengths[event.anchor] = node.end_mark.index - node.start_mark.index + self.repeated - repeated_before
        self.depth -= 1
        return node

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value in ("", "~", "null", "Null", "NULL") else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"line {key.start_mark.line + 1}: a key must be text")
        return _mapping_of([(key.value, self.construct_object(value, deep)) for key, value in node.value])


class _ProseLoader(_TextLoader):
    def compose_scalar_node(self, anchor: Any) -> Any:
        tag, node = self.peek_event().tag, super().compose_scalar_node(anchor)
        end: Any = node.end_mark
        cut = node.style is None and not _NUMERIC.fullmatch(node.value) and _HASH_WORD.match(end.buffer, end.pointer)
        if cut:
            advice = "put the text in quotes or, for a comment, a space after the #"
            raise InputError(f"line {end.line + 1}: YAML drops the text from {cut[1]!r} on; {advice}")
        if tag and tag.startswith("!"):
            raise InputError(f"line {end.line + 1}: YAML drops {tag[:30]!r} as a tag; put the text in quotes")
        return node
