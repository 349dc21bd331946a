"""Write a feature table of any length in chunks."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pandas as pd
from numpy.lib import format as npy

from xrayfuse.console import show_progress
from xrayfuse.errors import XrayfuseError
from xrayfuse.io.cache import ShardedArray
from xrayfuse.results.writing import write_csv

CHUNK_BYTES = 64 * 2**20

# Arguments: output file, leading columns, feature names, feature blocks.
Writer = Callable[[Path, pd.DataFrame, list[str], Sequence[ShardedArray]], None]


def get_writer(out: Path) -> Writer:
    writers = {".parquet": _write_parquet, ".npz": _write_npz, ".csv": _write_csv_chunks}
    if out.suffix.lower() not in writers:
        raise XrayfuseError(f"--out {out} must end in .parquet, .npz or .csv")
    return writers[out.suffix.lower()]


def _iterate_chunks(
    table: pd.DataFrame, feature_count: int, blocks: Sequence[ShardedArray]
) -> Iterator[tuple]:
    chunk_rows = max(256, CHUNK_BYTES // (4 * feature_count))
    with show_progress("Writing", len(table)) as advance:
        for start in range(0, len(table), chunk_rows):
            chunk = slice(start, start + chunk_rows)
            yield table.iloc[chunk], np.hstack([block[chunk] for block in blocks])
            advance(min(chunk_rows, len(table) - start))


def _write_parquet(
    file: Path, table: pd.DataFrame, names: list[str], blocks: Sequence[ShardedArray]
) -> None:
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    leading_schema = pa.Schema.from_pandas(table, preserve_index=False).remove_metadata()
    schema = pa.schema([*leading_schema, *((name, pa.float32()) for name in names)])
    with ParquetWriter(file, schema, use_dictionary=False, write_statistics=False) as writer:
        for rows, values in _iterate_chunks(table, len(names), blocks):
            columns = [*(rows[name] for name in rows), *np.ascontiguousarray(values.T)]
            writer.write_table(pa.table(columns, schema=schema))


def _write_csv_chunks(
    file: Path, table: pd.DataFrame, names: list[str], blocks: Sequence[ShardedArray]
) -> None:
    for index, (rows, values) in enumerate(_iterate_chunks(table, len(names), blocks)):
        features = pd.DataFrame(values, rows.index, names)
        write_csv(pd.concat([rows, features], axis=1), file, append=index > 0)


def _write_npz(
    file: Path, table: pd.DataFrame, names: list[str], blocks: Sequence[ShardedArray]
) -> None:
    with ZipFile(file, "w") as archive:
        for name, values in {**table.to_dict("list"), "names": names}.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, np.array(values))
        with archive.open("X.npy", "w", force_zip64=True) as member:
            header = {"descr": "<f4", "fortran_order": False, "shape": (len(table), len(names))}
            npy.write_array_header_1_0(member, header)
            for _, values in _iterate_chunks(table, len(names), blocks):
                member.write(values.data)
