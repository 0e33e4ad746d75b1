"""CSV files, Parquet files and lists of JSON rows as one thing: named columns, read a row at a time."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from mev_wan.data.annotations.formats.columns import CAPTION, Column, column_named, is_unit, read_header
from mev_wan.data.annotations.labels import snake_case
from mev_wan.data.annotations.takes import Skipped
from mev_wan.data.names import is_video_file
from mev_wan.errors import InputError
from mev_wan.files.documents import MAX_BYTES, open_text
from mev_wan.files.spreadsheet import from_text

MAX_COLUMNS = 1_000
MAX_ROWS = 5_000_000
HEADER_LINES = 50
DELIMITERS = ",;\t|"
_TIME = re.compile(r"\s*-?\d[\d.,:]*\s*")
Row = tuple[int, Sequence[Any]]  # its line's number, and its cells
Lacks = Callable[[Sequence[Column | None]], list[str]]  # the names of the required columns that a header lacks


def find_header(head: list[str], lacks: Lacks) -> tuple[int, str, list[str]]:
    """The index of the first line of data, the separator, and the line that lacks the fewest required columns."""
    lines = [
        (index, delimiter, _split(line, delimiter))
        for index, line in enumerate(head)
        for delimiter in DELIMITERS
        if delimiter in line
    ]
    headers = [
        (missing, index + 1, delimiter, cells)
        for index, delimiter, cells in lines
        if not (missing := len(lacks(read_header(cells)))) or not any(map(_TIME.fullmatch, cells))
    ]
    missing, start, delimiter, names = min(headers, key=lambda header: header[0], default=(0, 0, ",", []))
    if missing == len(lacks([])) or not names:  # no line is anything like a header
        if found := _headerless(lines) or _unnamed(lines, lacks):
            return found
        table = f"a table needs a header with {', '.join(lacks([]))}"
        raise InputError(f"not annotations in a known format, such as JSON, CSV or a LosslessCut project; {table}")
    if with_units := _with_units(names, _split("".join(head[start : start + 1]), delimiter)):
        return start + 1, delimiter, with_units
    return start, delimiter, names


def _with_units(names: list[str], below: list[str]) -> list[str] | None:
    """The header joined to a row of units under it, if that is what `below` is."""
    units = {
        index: cell.strip(" ()[]").lower()
        for index, (column, cell) in enumerate(zip(read_header(names), below, strict=False))
        if column and column.kind == "time" and cell.strip()
    }
    if not units or not all(map(is_unit, units.values())):
        return None
    return [f"{name} ({units[index]})" if index in units else name for index, name in enumerate(names)]


def _headerless(lines: list[tuple[int, str, list[str]]]) -> tuple[int, str, list[str]] | None:
    """The columns are `start,end,caption` if a row opens with two times, or `video,start,end,caption`."""
    for _, delimiter, cells in lines:
        timed = [bool(_TIME.fullmatch(cell)) for cell in cells]
        width = 4 if len(cells) > 3 and all(timed[1:3]) else 3 if len(cells) > 2 and all(timed[:2]) else 0
        # ELAN starts a row with its tier, and separates cells with tabs or gives times in milliseconds.
        in_milliseconds = width == 4 and cells[1].isdecimal() and re.fullmatch(r"\d{3,}", cells[2])
        if width == 4 and (delimiter == "\t" or in_milliseconds) and not is_video_file(cells[0]):
            raise InputError(
                f"has no header, so {cells[0][:40]!r} could be a video or one of ELAN's tiers; add the header "
                "video,start,end,caption or, in ELAN, export with a separate column for each tier"
            )
        if width:
            for index, _, row in (line for line in lines if line[1] == delimiter):
                if any(map(_TIME.fullmatch, row[:width])):  # a broken row or a marker is data too, to be listed
                    return index, delimiter, ["video", "start", "end", "caption"][-width:]
                if len(row) >= width:  # a header in other words, whose columns may mean anything
                    return None
    return None


def _unnamed(lines: list[tuple[int, str, list[str]]], lacks: Lacks) -> tuple[int, str, list[str]] | None:
    """`start,end,` throughout: LosslessCut's segments before anyone has named them."""
    if lacks(read_header(["start", "end"])):
        return None
    for delimiter in reversed(DELIMITERS):  # the comma last, as it may be decimal
        rows = [(index, cells) for index, used, cells in lines if used == delimiter and cells]
        timed = [index for index, cells in rows if len(cells) == 2 and all(map(_TIME.fullmatch, cells))]
        if 2 * len(timed) > len(rows):
            start = next(index for index, cells in rows if any(map(_TIME.fullmatch, cells)))  # a broken row is listed
            return start, delimiter, ["start", "end", "caption"]
    return None


def _split(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])[: MAX_COLUMNS + 1]
    except csv.Error:
        return []
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


class Sheet(NamedTuple):
    names: Sequence[str]
    columns: list[Column | None]
    rows: Callable[[Sequence[int]], Iterator[Row | Skipped]]  # from the top, with the columns at these indices
    delimiter: str | None = None  # None where the cells have types
    line_name: str = "line"


def is_parquet(path: Path) -> bool:
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise InputError("is a workbook; save its sheet as CSV (UTF-8)")
    with open_text(path) as file:
        return path.suffix.lower() == ".parquet" or file.buffer.read(4) == b"PAR1"


def open_sheet(path: Path, lacks: Lacks) -> AbstractContextManager[Sheet]:
    return (_parquet if is_parquet(path) else _delimited)(path, lacks)


def needing(*names: str) -> Lacks:
    """For a table that must have these columns, and may have others."""
    return lambda columns: [name for name in names if column_named(name) not in columns]


def sheet_of(objects: dict[int, dict[str, Any]], lacks: Lacks, line_name: str) -> Sheet:
    """`objects` holds JSON's rows, by their numbers."""
    names = list(dict.fromkeys(chain.from_iterable(objects.values())))

    def rows(wanted: Sequence[int]) -> Iterator[Row]:
        return ((line, [row.get(names[index]) for index in wanted]) for line, row in objects.items())

    return Sheet(names, checked_header(names, lacks), rows, None, line_name)


def checked_header(names: Sequence[str], lacks: Lacks) -> list[Column | None]:
    if len(names) > MAX_COLUMNS:
        raise InputError(f"has more than {MAX_COLUMNS:,} columns")
    columns = read_header(names)
    if missing := lacks(columns):
        raise InputError(f"the header lacks {', '.join(missing)}")
    seen: dict[object, int] = {}
    for index, (name, column) in enumerate(zip(names, columns, strict=True)):
        for mark in (column[:2], snake_case(name)) if column else ():
            if (first := seen.setdefault(mark, index)) != index:
                raise InputError(f"the columns {names[first]!r} and {name!r} mean the same; remove or rename one")
    return columns


@contextmanager
def _parquet(path: Path, lacks: Lacks) -> Iterator[Sheet]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def values(array: Any) -> list[Any]:
        if pa.types.is_decimal(array.type) or pa.types.is_float32(array.type):
            array = array.cast(pa.string()).cast(pa.float64())  # by its digits, so that 1.6 stays 1.6
        elif pa.types.is_binary(array.type):
            array = array.cast(pa.string())
        return array.to_pylist()

    def rows(wanted: Sequence[int]) -> Iterator[Row]:
        chosen = [names[index] for index in wanted]
        batches = file.iter_batches(1000, columns=chosen, use_threads=False)
        cells = (zip(*(values(batch[name]) for name in chosen), strict=True) for batch in batches)
        return enumerate(chain.from_iterable(cells), 1)

    try:
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            if file.metadata.num_rows > MAX_ROWS or sum(group.total_byte_size for group in groups) > MAX_BYTES:
                raise InputError(f"is past the limit of {MAX_ROWS:,} rows and {MAX_BYTES >> 20:,} MiB unpacked")
            names = file.schema_arrow.names
            columns = checked_header([name.replace("__index_level_0__", "") for name in names], lacks)
            yield Sheet(names, columns, rows, None, "row")
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"not a readable Parquet file: {error}") from None


def csv_rows(lines: Iterable[str], delimiter: str, lines_above: int) -> Iterator[tuple[int, list[str]]]:
    """Each row, with the number of the line that it starts on."""
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), lines_above + 1
    try:
        for cells in reader:
            yield line, cells
            line = lines_above + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"line {line}: {error}; a quote must be closed, and doubled inside a cell") from None


@contextmanager
def _delimited(path: Path, lacks: Lacks) -> Iterator[Sheet]:
    def remembered(lines: Iterator[str]) -> Iterator[str]:
        for line in lines:
            raw[0] = line
            yield line

    def is_cut(text: str, following: str) -> bool:
        """Whether a caption was split at its own comma: only that separator has a space after it."""
        return bool(text and following) and f"{delimiter}{text}{delimiter} {following}" in raw[0]

    def rows(wanted: Sequence[int]) -> Iterator[Row | Skipped]:
        file.seek(0)
        advice = f"quote text that holds {delimiter!r}"
        for line, row in csv_rows(remembered(islice(file, start, None)), delimiter, start):
            if "".join(row[len(names) :]).strip():
                yield Skipped(f"line {line}", f"has {len(row)} cells, not {len(names)}; {advice}")
            elif row == names or not any(map(str.strip, row)) or row == ["```"]:
                pass  # joined files repeat their header, and pasted ones keep their fence
            elif len(row) < len(names) and lacks(header[: len(row)]):
                yield Skipped(f"line {line}", f"has {len(row)} cells, not {len(names)}")
            elif caption and row[caption + 1 :] and is_cut(*row[caption : caption + 2]):
                yield Skipped(f"line {line}", f"{row[caption + 1][:40]!r} looks like the rest of its caption; {advice}")
            else:
                row += [""] * (len(names) - len(row))
                yield line, [from_text(row[index]) for index in wanted]

    with open_text(path) as file:
        head = list(islice(file, HEADER_LINES))
        if not "".join(head).strip():
            raise InputError("the file is empty")
        start, delimiter, names = find_header(head, lacks)
        raw = [""]  # the latest line, before parsing
        header = checked_header(names, lacks)
        before_text = [column for column, after in pairwise(header) if after and after.kind == "text"]
        caption = header.index(CAPTION) if CAPTION in before_text and delimiter in ",;" else None
        yield Sheet(names, header, rows, delimiter)
