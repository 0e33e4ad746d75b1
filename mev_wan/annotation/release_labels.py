"""Keeping what a release's `metadata/` tables add, which would not lie beside a stage's output."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mev_wan.data import Take


def with_tables_inside(take: Take) -> Take:
    records = tuple(replace(record, fields=_completed(record.fields, record.metadata)) for record in take.records)
    return replace(take, records=records, fields=_completed(take.fields, take.metadata))


def _completed(fields: Mapping[str, Any], row: Mapping[str, Any] | None) -> dict[str, Any]:
    return {
        **fields,
        **{key: value for key, value in (row or {}).items() if value is not None and fields.get(key) is None},
    }
