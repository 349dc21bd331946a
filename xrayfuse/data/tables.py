"""Read a label table into columns of text, and find the column for each role."""

import codecs
import csv
import gzip
import io
import math
import re
import zlib
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

import pandas as pd

from xrayfuse.data.frames import InMemoryTable, to_text_table
from xrayfuse.data.table_limits import MAX_LINE_LENGTH, MAX_UNPACKED_BYTES, require_within_limits
from xrayfuse.errors import XrayfuseError, make_unknown_name_error
from xrayfuse.io.files import IMAGE_SUFFIX
from xrayfuse.matching import format_truncated_list, normalize_header

# Patterns for each role's header, without spaces and punctuation, in order of priority.
ROLE_HEADERS = {
    "path": (
        "path",
        "(image|img|dicom)?(file)?(path|filename)|(image|img)?file",
        "(image|img)(name|id|index)?",
        "dicomid",
    ),
    "label": ("label", "labels|class(name|label)?|findings?(labels?)?|diagnosis|target|category"),
    "patient": (
        "patient",
        "(anon|anonymi[sz]ed)?patient(id|identifier|no|nr|num|number|code|key)|idpatient",
        "(subject|participant|person)(id|no|number)?|(p|pt|pat)id|mrn|patients",
        "patientname|case(id|no|number)",
    ),
    "split": ("split", "(data|dataset|traintest)split|splits|set|subset|partition"),
}
MAX_TITLE_ROWS = 30
UNICODE_ENCODINGS = ["utf_8", "utf_16"]
# Bytes do not show their code page, so such text is read only if these two agree on it.
CODE_PAGES = ["cp1252", "cp1250"]
PARSE_ERRORS = (
    *(OSError, EOFError, ValueError, LookupError, TypeError),
    *(csv.Error, zlib.error, BadZipFile, ParseError),
)
DELIMITER = re.compile(r"[,;\t|]")


def find_column(columns: Iterable[str], name: str, option: str) -> str:
    """Return the column called `name`, ignoring case, spacing and punctuation."""
    columns = list(columns)
    exact = [column for column in columns if column.rstrip("'") == name]
    matches = exact or [
        column for column in columns if normalize_header(column) == normalize_header(name)
    ]
    if not matches:
        raise make_unknown_name_error(f"{option} column", name, columns)
    if len(matches) > 1:
        raise XrayfuseError(f"{option}: several columns are called '{name}'; rename one")
    return matches[0]


def find_role_column(role: str, columns: Iterable[str], column_name: str | None) -> str | None:
    """Return `column_name`, or else the usual column for `role`, if there is one."""
    if column_name:
        return find_column(columns, column_name, f"--data.{role}_column")
    matches = match_role_headers(role, list(columns))
    if len(matches) > 1:
        advice = "Rename one" if role == "split" else f"Choose with --data.{role}_column"
        raise XrayfuseError(
            f"the {role} could be in any of the columns {format_truncated_list(matches)}. {advice}"
        )
    return matches[0] if matches else None


def read_table(source: str, path_column: str | None, encoding: str | None = None) -> pd.DataFrame:
    """Return the rows under the header as stripped text, indexed by their row in the file."""
    if isinstance(source, InMemoryTable):
        return source.value
    try:
        if source.lower().endswith(".parquet"):
            from xrayfuse.data.parquet import read_parquet

            return to_text_table(read_parquet(source))
        sheets = _read_sheets(Path(source), path_column, encoding)
        tables = {
            name: _build_table(source, rows, path_column) for name, rows in sheets.items() if rows
        }
    except PARSE_ERRORS as error:
        raise XrayfuseError(f"{source}: cannot be read as a table ({error})") from error
    image_sheets = [
        name for name, table in tables.items() if has_path_column(list(table), path_column)
    ]
    if len(image_sheets) > 1:
        raise XrayfuseError(
            f"{source}: several sheets list images ({format_truncated_list(image_sheets)}); "
            "keep one"
        )
    if not tables or (table := tables[(image_sheets or list(tables))[0]]).empty:
        raise XrayfuseError(f"{source}: the table has no rows")
    # A first row of data names an image, or else repeats in its own column.
    if any(map(IMAGE_SUFFIX.search, table)) or (
        not image_sheets and any((table[name] == name).any() for name in table)
    ):
        raise XrayfuseError(
            f"{source}: the table has no header row: it begins with "
            f"{format_truncated_list(table)}. Add a first row that names the columns, "
            "such as path,label"
        )
    return table


def read_single_column(file: Path, encoding: str | None) -> list[str]:
    """Return the cells of a text file that has one on each line, and otherwise []."""
    with suppress(*PARSE_ERRORS):  # `read_table` reports these.
        rows = _read_sheets(file, None, encoding)[""].values()
        return [] if any(any(row[1:]) for row in rows) else [row[0] for row in rows]
    return []


def is_text_table(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() not in (".xlsx", ".xlsm", ".parquet")


def match_role_headers(role: str, columns: list[str]) -> list[str]:
    tiers = (
        [column for column in columns if re.fullmatch(tier, normalize_header(column))]
        for tier in ROLE_HEADERS[role]
    )
    return next(filter(None, tiers), [])


def has_path_column(cells: list[str], column_name: str | None) -> bool:
    if column_name:
        return normalize_header(column_name) in map(normalize_header, cells)
    return bool(match_role_headers("path", cells))


def _read_sheets(
    file: Path, path_column: str | None, encoding: str | None
) -> dict[str, dict[int, list[str]]]:
    """Return each sheet's non-empty rows, by row number."""
    suffix = file.suffix.lower()
    if suffix in (".xlsx", ".xlsm"):
        # This and the readers of text are imported late, because most data sets are directories.
        from xrayfuse.data.workbooks import read_workbook

        return read_workbook(file)
    if suffix in (".xls", ".ods", ".numbers", ".json", ".zip", ".tar"):
        raise ValueError("give a folder, or a CSV, TSV, xlsx or Parquet file")
    lines = _decode_lines(_gunzip(file) if suffix == ".gz" else file.read_bytes(), encoding)
    return {"": _parse_delimited(lines, path_column)}


def _gunzip(file: Path) -> bytes:
    with gzip.open(file) as stream:
        # Seeking unpacks the data without keeping them.
        require_within_limits(unpacked_bytes=stream.seek(MAX_UNPACKED_BYTES + 1))
        stream.seek(0)
        return stream.read()


def _decode_lines(content: bytes, encoding: str | None) -> list[str]:
    from charset_normalizer import from_bytes

    require_within_limits(rows=max(content.count(b"\n"), content.count(b"\r")))
    encodings = [codecs.lookup(encoding).name] if encoding else UNICODE_ENCODINGS + CODE_PAGES
    decodings = from_bytes(
        content, threshold=math.inf, cp_isolation=encodings, preemptive_behaviour=False
    )
    texts = {
        str(decoding) for decoding in decodings if decoding.encoding in UNICODE_ENCODINGS
    } or set(map(str, decodings))
    if len(texts) != 1:
        raise ValueError(
            f"it is not {encoding or 'UTF-8, and its code page is ambiguous'}; save it as UTF-8, "
            "or pass --data.encoding, such as cp1252 (Western) or cp1250 (Central European)"
        )
    if "\0" in (text := texts.pop()):
        raise ValueError("it is not text; save it as UTF-8")
    lines = io.StringIO(text, newline=None).readlines() or [""]
    if max(map(len, lines)) > MAX_LINE_LENGTH:
        raise ValueError(f"it has a line of over {MAX_LINE_LENGTH:,} characters")
    return lines


def _parse_delimited(lines: list[str], path_column: str | None) -> dict[int, list[str]]:
    # Only a character in the header can be the delimiter, since labels contain commas and bars.
    first_rows = dict(enumerate(map(DELIMITER.split, lines[:MAX_TITLE_ROWS])))
    header_row = _find_header_row(first_rows, path_column)
    delimiters = DELIMITER.findall(lines[header_row]) or ["\t"]
    delimiter = delimiters[0]
    if len(set(delimiters)) > 1:
        from clevercsv import Sniffer

        sample = "".join(lines[header_row : header_row + 50])
        dialect = Sniffer().sniff(sample, delimiters=delimiters)
        delimiter = (dialect and dialect.delimiter) or delimiter
    require_within_limits(cells=sum(line.count(delimiter) for line in lines))
    cells = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    stripped = ([cell.strip() for cell in row] for row in cells)
    return {number: row for number, row in enumerate(stripped, 1) if any(row)}


def _find_header_row(rows: dict[int, list[str]], path_column: str | None) -> int:
    """Return the first row that names the path column beside others. Titles may precede it."""
    return max(
        list(rows)[:MAX_TITLE_ROWS],
        key=lambda row: (has_path_column(rows[row], path_column), len(set(rows[row]) - {""}) > 1),
    )


def _build_table(source: str, rows: dict[int, list[str]], path_column: str | None) -> pd.DataFrame:
    header_row = _find_header_row(rows, path_column)
    header = rows[header_row]
    # A header has several rows where the path column's cell is merged downwards.
    while next_row := rows.get(header_row + 1):
        pairs = list(zip_longest(header, next_row, fillvalue=""))
        if not has_path_column([upper for upper, lower in pairs if upper == lower], path_column):
            break
        header_row, header = header_row + 1, [lower or upper for upper, lower in pairs]
    body = {number: row for number, row in rows.items() if number > header_row and row != header}
    width = len(header)
    require_within_limits(columns=width, cells=width * len(body))
    for number, row in body.items():
        if any(row[width:]):
            raise XrayfuseError(f"{source}: row {number} has more cells than the header")
    cells = [(row + [""] * width)[:width] for row in body.values()]
    table = pd.DataFrame(cells, index=list(body), columns=range(width), dtype=str)
    names: dict[int, str] = {}
    name_counts: Counter[str] = Counter()
    for index, name in enumerate(header):
        is_merged = index and name == header[index - 1] and table[index].equals(table[index - 1])
        if name and not is_merged:
            # `normalize_header` ignores this suffix, so no repeated header is preferred.
            names[index] = name + "'" * name_counts[name]
            name_counts[name] += 1
    return table[list(names)].set_axis(list(names.values()), axis=1)
