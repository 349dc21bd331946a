"""Reads the sheets of an xlsx file as sparse rows of text."""

import re
from bisect import bisect_left, bisect_right
from contextlib import closing
from pathlib import Path

from openpyxl.reader.excel import ExcelReader
from openpyxl.worksheet.cell_range import CellRange

from xrayfuse.data.frames import format_cell
from xrayfuse.data.table_limits import require_within_limits

# openpyxl gives merged ranges only outside its read-only mode, where it makes an object of every
# cell that they cover: billions, for a large one.
MERGED_RANGE = re.compile(rb"mergeCell\s+ref=[\"']([A-Z]+\d+:[A-Z]+\d+)[\"']\s*/?>")


def read_workbook(file: Path) -> dict[str, dict[int, list[str]]]:
    """Return each sheet's non-empty rows by row number, with merged cells expanded."""
    reader = ExcelReader(file, read_only=True, data_only=True, keep_links=False)
    with closing(reader.archive) as archive:
        require_within_limits(unpacked_bytes=sum(member.file_size for member in archive.infolist()))
        reader.read()
        members = {sheet.name: link.target for sheet, link in reader.parser.find_sheets()}
        sheets: dict[str, dict[int, list[str]]] = {}
        cell_count = 0
        for sheet in reader.wb.worksheets:
            rows = sheets[sheet.title] = {}
            sheet.reset_dimensions()  # Otherwise every row is padded to the maximum width.
            for row_number, values in enumerate(sheet.iter_rows(values_only=True), 1):
                cell_count += len(values)
                require_within_limits(rows=row_number, cells=cell_count)
                if values.count(None) < len(values) and any(row := list(map(format_cell, values))):
                    rows[row_number] = row
            ranges = MERGED_RANGE.findall(archive.read(members[sheet.title]))
            cell_ranges = [CellRange(text.decode()) for text in ranges]
            cell_count = _fill_merged_cells(rows, cell_ranges, cell_count)
        return sheets


def _fill_merged_cells(rows: dict[int, list[str]], ranges: list[CellRange], cell_count: int) -> int:
    """Expand `ranges` within the bounds of `rows`. Return `cell_count` plus the added cells."""
    row_numbers, width = list(rows), max(map(len, rows.values()), default=0)
    for merged in ranges:
        left, right = merged.min_col - 1, min(merged.max_col, width)
        anchor_cell = rows.get(merged.min_row, [])[left : left + 1]
        if not any(anchor_cell):
            continue
        start = bisect_left(row_numbers, merged.min_row)
        end = bisect_right(row_numbers, merged.max_row)
        cell_count += (end - start) * right
        require_within_limits(cells=cell_count)
        for row_number in row_numbers[start:end]:
            row = rows[row_number]
            row.extend([""] * (right - len(row)))
            row[left:right] = anchor_cell * (right - left)
    return cell_count
