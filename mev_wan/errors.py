"""Errors that the command line shows as one plain message."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from pydantic import BaseModel, ValidationError

Schema = TypeVar("Schema", bound="BaseModel")


class InputError(ValueError):
    """Something the user gave is wrong. The message names the file, the place and the cause."""


class DivergenceError(RuntimeError):
    """Training or sampling produced a value that is not finite."""


class StoppedError(RuntimeError):
    """A run was asked to stop before its end, and saved its place."""


@contextmanager
def located(place: object) -> Iterator[None]:
    """Put `place` in front of any InputError raised inside."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def printable(text: object) -> str:
    """Text that UTF-8 can hold: a file name's undecodable bytes, and lone surrogates, become escapes."""
    return str(text).encode(errors="backslashreplace").decode()


def describe(error: "ValidationError") -> str:
    """The first fault that pydantic found, as `place: cause`."""
    fault = error.errors()[0]
    place = ".".join(map(str, fault["loc"]))
    cause = fault["msg"].removeprefix("Value error, ")
    return f"{place}: {cause}" if place else cause


def checked(schema: type[Schema], values: object) -> Schema:
    """`schema.model_validate`, with its first fault as an InputError."""
    from pydantic import ValidationError  # not at the top, which every command imports before it parses arguments

    try:
        return schema.model_validate(values)
    except ValidationError as error:
        raise InputError(describe(error)) from None


def first_line(error: Exception) -> str:
    """The first line of another library's error, which may run to pages."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
