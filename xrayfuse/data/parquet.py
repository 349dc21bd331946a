"""Reads a Parquet file once its decoded size is known to be within the table limits."""

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from xrayfuse.data.table_limits import MAX_UNPACKED_BYTES, require_within_limits

BATCH_ROWS = 2**16
# Each item of a list is formatted on its own, which costs about as much as this many cells.
CELLS_PER_LIST_ITEM = 10


def read_parquet(path: str) -> pd.DataFrame:
    metadata = pq.read_metadata(path)
    require_within_limits(rows=metadata.num_rows, columns=metadata.num_columns)
    row_groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    chunks = [
        (metadata.schema.column(index), group.column(index))
        for group in row_groups
        for index in range(metadata.num_columns)
    ]
    require_within_limits(
        rows=sum(group.num_rows for group in row_groups),
        cells=sum(
            chunk.num_values * (CELLS_PER_LIST_ITEM if column.max_repetition_level else 1)
            for column, chunk in chunks
        ),
        unpacked_bytes=sum(
            max(chunk.total_uncompressed_size, chunk.num_values * column.length)
            for column, chunk in chunks
        ),
    )
    _require_string_size(path, [pair for pair in chunks if pair[0].physical_type == "BYTE_ARRAY"])
    return pd.read_parquet(path)


def _require_string_size(
    path: str, chunks: list[tuple[pq.ColumnSchema, pq.ColumnChunkMetaData]]
) -> None:
    """Limit decoded string bytes, which metadata understate for dictionary or prefix encodings."""
    dictionary_columns, largest_row_bytes = {column.path for column, _ in chunks}, 1
    schema = pq.read_schema(path)
    extension_columns = tuple(field.name for field in schema if "extension<" in str(field))
    for column, chunk in chunks:
        # These cannot be read as dictionaries, so they are read a few rows at a time.
        if "DELTA_BYTE_ARRAY" in chunk.encodings or column.path.startswith(extension_columns):
            dictionary_columns.discard(column.path)
            values_per_row = chunk.num_values if column.max_repetition_level else 1
            row_bytes = values_per_row * chunk.total_uncompressed_size
            largest_row_bytes = max(largest_row_bytes, row_bytes)
    require_within_limits(unpacked_bytes=largest_row_bytes)
    batch_rows, byte_count = min(BATCH_ROWS, MAX_UNPACKED_BYTES // largest_row_bytes), 0
    with pq.ParquetFile(path, read_dictionary=list(dictionary_columns)) as file:
        for name in file.schema_arrow.names:
            for batch in file.iter_batches(batch_rows, columns=[name]):
                byte_count += sum(map(_count_string_bytes, batch.columns))
                require_within_limits(unpacked_bytes=byte_count)


def _count_string_bytes(array: pa.Array) -> int:
    if isinstance(array, pa.StructArray):
        return sum(map(_count_string_bytes, array.flatten()))
    if pa.types.is_nested(array.type):
        return _count_string_bytes(array.values)
    if pa.types.is_primitive(array.type):
        return 0
    if isinstance(array, pa.DictionaryArray) and not pa.types.is_primitive(array.dictionary.type):
        return pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    return array.nbytes
