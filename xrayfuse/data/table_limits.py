"""Size limits for label tables, so that a small compressed file cannot exhaust memory."""

# PadChest's table, the largest public one, has 100 MB, 160,000 rows and 6 million cells.
MAX_UNPACKED_BYTES = 300 * 10**6
MAX_ROWS = 3 * 10**6
MAX_COLUMNS = 2**14  # As in Excel.
MAX_CELLS = 50 * 10**6
MAX_LINE_LENGTH = 10**6


def require_within_limits(
    unpacked_bytes: int = 0, rows: int = 0, columns: int = 0, cells: int = 0
) -> None:
    if unpacked_bytes > MAX_UNPACKED_BYTES:
        raise ValueError(
            f"it unpacks to over {MAX_UNPACKED_BYTES // 10**6} MB; "
            "if that size is intended, save it as plain CSV"
        )
    for dimension, count, limit in (
        ("rows", rows, MAX_ROWS),
        ("columns", columns, MAX_COLUMNS),
        ("cells", cells, MAX_CELLS),
    ):
        if count > limit:
            raise ValueError(f"it has over {limit:,} {dimension}")
