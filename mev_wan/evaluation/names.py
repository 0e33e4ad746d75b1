"""The official name of a generated video, and what it says."""

import re
from typing import Annotated, NamedTuple
from urllib.parse import unquote

from pydantic import Field

EVENT_RANGE = r"e\d{1,9}-e\d{1,9}"
Seed = Annotated[int, Field(ge=0, lt=2**64)]
VariantId = Annotated[int, Field(ge=0, lt=10**9)]

_NAME = re.compile(rf"(.+?)_({EVENT_RANGE})_v(\d{{1,9}})_(.*)_seed(\d{{1,20}})")
_UNSAFE = re.compile(r"^\.|[^\w.-]")


class Identity(NamedTuple):
    uuid: str
    event_range: str
    variant_id: int
    variant_name: str
    seed: int

    @classmethod
    def from_stem(cls, stem: str) -> "Identity | None":
        if not (match := _NAME.fullmatch(stem)):
            return None
        return cls(unquote(match[1]), match[2], int(match[3]), unquote(match[4]), int(match[5]))

    @property
    def stem(self) -> str:
        """Percent-encoded, so that no id makes a path or a hidden file. MEV's own ids are unchanged."""
        name = f"{self.uuid}_{self.event_range}_v{self.variant_id:02d}_{self.variant_name}_seed{self.seed:04d}"
        return _UNSAFE.sub(lambda found: "".join(f"%{byte:02X}" for byte in found[0].encode()), name)


def prompt_key(uuid: str, event_range: str, variant_id: int) -> str:
    """Names a prompt across seeds and methods. It is the official record's id."""
    return f"{uuid}_{event_range}_v{variant_id}"


def printable(text: object) -> str:
    """A file's name need not be UTF-8, and JSON can spell half a surrogate pair. Our files can hold neither."""
    return str(text).encode(errors="replace").decode()
