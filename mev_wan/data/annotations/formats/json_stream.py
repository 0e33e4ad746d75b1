"""A JSON dataset, one video at a time: parsed whole, its text would take more memory than its takes."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TextIO

from mev_wan.errors import InputError
from mev_wan.files.documents import json_errors, marked_mapping, parse_json

MAX_ITEM_CHARS = 4 << 20
REACH = 1 << 15  # small enough for the window to stay in the processor's cache

_WRAPPERS = {("videos", "["), ("database", "{")}  # MEV's, and that of YouCook2's original files
_OPENING = re.compile(r'\{\s*"\w+"')
_TOKEN = re.compile(r"[^ \t\r\n]")


def json_items(file: TextIO) -> Iterator[tuple[str | None, Any]]:
    """The (key, value) pairs of the outer mapping or list, and of a wrapper inside it. A list's keys are None."""
    cursor = _Cursor(file)
    if cursor.peek() not in ("{", "["):
        raise cursor.fault("Expecting '{' or '['")
    yield from _items(cursor, outer=True)
    if cursor.peek():
        raise cursor.fault("Extra data")


def starts_as_lines(file: TextIO) -> bool:
    """Whether a whole object on the first line is followed by another, as in JSON Lines."""
    head = file.read(MAX_ITEM_CHARS >> 2)
    file.seek(0)
    return bool(re.match(r"\s*\{.*\}[ \t]*\r?\n\s*\{", head))


def json_lines(file: TextIO) -> Iterator[tuple[int, Any]]:
    """Each line's number, with its value or the InputError that stands for it."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_ITEM_CHARS), ""), 1):
        if len(line) == MAX_ITEM_CHARS:
            raise InputError(f"line {number}: it is longer than the limit of {MAX_ITEM_CHARS:,} characters")
        if line.strip():
            try:
                yield number, parse_json(line.rstrip(), number)
            except InputError as error:
                yield number, InputError(str(error).removeprefix(f"line {number}, "))


def _items(cursor: "_Cursor", outer: bool) -> Iterator[tuple[str | None, Any]]:
    closing = "}" if cursor.take("{[") == "{" else "]"
    if cursor.peek() == closing:
        cursor.take(closing)
        return
    while True:
        key = None
        if closing == "}":
            if cursor.peek() != '"':
                raise cursor.fault("Expecting property name enclosed in double quotes")
            key = cursor.value()
            cursor.take(":")
        if outer and key and (key.strip().lower(), cursor.peek()) in _WRAPPERS:
            yield from _items(cursor, outer=False)
        elif key is None:
            yield from ((None, value) for value in cursor.run())
        else:
            yield key, cursor.value()
        if cursor.take("," + closing) == closing:
            return


class _Cursor:
    """A window on the file that reaches at least REACH characters past the position, or to the end."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self._at, self._ended = file, "", 0, False
        self._line, self._column = 1, 1  # of the window's start
        self._guessing = True
        self._decode = json.JSONDecoder(object_pairs_hook=marked_mapping).raw_decode

    def peek(self) -> str:
        """The next character that is not white space; empty at the end."""
        while True:
            token = _TOKEN.search(self._text, self._at)
            self._at = token.start() if token else len(self._text)
            if self._ended or len(self._text) - self._at > REACH:
                return token[0] if token else ""
            self._slide(4 * REACH)

    def take(self, choices: str) -> str:
        if not (token := self.peek()) or token not in choices:
            raise self.fault(f"Expecting {' or '.join(map(repr, choices))}")
        self._at += 1
        return token

    def value(self) -> Any:
        self.peek()
        try:
            value, self._at = self._decode(self._text, self._at)
        except json.JSONDecodeError as error:
            cut = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
            if cut and not self._ended:
                if (missing := MAX_ITEM_CHARS - (len(self._text) - self._at)) > 0:
                    self._slide(missing)
                    return self.value()
                limit = f"one entry is longer than the limit of {MAX_ITEM_CHARS:,} characters"
                raise InputError(f"line {self._position()[0]}: {limit}") from None
            self._at = error.pos
            raise self.fault(error.msg) from None
        except (RecursionError, ValueError):
            with json_errors():
                raise
        return value

    def run(self) -> list[Any]:
        """The next items of a list. Parsing many in one call is quicker, and they then share their keys' strings."""
        self.peek()
        opening = self._guessing and _OPENING.match(self._text, self._at)
        # The last item in the window is guessed from how this one opens. Only a right guess leaves a list that parses.
        if opening and (end := self._text.rfind(",", self._at, self._text.rfind(opening[0], self._at))) > 0:
            batch = f"[{self._text[self._at : end]}]"
            with suppress(ValueError, RecursionError):
                values, length = self._decode(batch)
                if length == len(batch):
                    self._at = end
                    return values
            self._guessing = False
        return [self.value()]

    def fault(self, cause: str) -> InputError:
        line, column = self._position()
        return InputError(f"line {line}, column {column}: not valid JSON: {cause}")

    def _slide(self, count: int) -> None:
        self._line, self._column = self._position()
        more = self._file.read(count)
        self._text, self._at, self._ended = self._text[self._at :] + more, 0, len(more) < count

    def _position(self) -> tuple[int, int]:
        if breaks := self._text.count("\n", 0, self._at):
            return self._line + breaks, self._at - self._text.rindex("\n", 0, self._at)
        return self._line, self._column + self._at
