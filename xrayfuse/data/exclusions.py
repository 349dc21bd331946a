"""The record of every excluded file. The terminal, the result files and the report read it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import NamedTuple

import pandas as pd

from xrayfuse.console import print_note
from xrayfuse.matching import format_truncated_list

FILE = "exclusions.csv"


class ExclusionKind(StrEnum):
    FILTERED = auto()
    UNLABELLED = auto()
    OTHER_CLASS = auto()
    NOT_AN_IMAGE = auto()
    UNREADABLE = auto()
    NOT_FRONTAL = auto()
    BLANK = auto()
    TRAINED_ON = auto()
    RELATED_TO_TRAINING = auto()
    SPLIT_OVERLAP = auto()
    UNUSED_TEST_SPLIT = auto()
    NOT_JOINED = auto()
    NO_PREDICTION = auto()


class Exclusion(NamedTuple):
    """`reason` is a clause that follows "because". `cause` is a decoder's error message."""

    path: str
    reason: str
    kind: ExclusionKind
    cause: str


@dataclass
class Exclusions:
    records: list[Exclusion] = field(default_factory=list)

    def add(
        self,
        paths: Iterable[str],
        reasons: str | Iterable[str],
        advice: str = "",
        *,
        kind: ExclusionKind,
        causes: str | Iterable[str] = "",
    ) -> None:
        """Record `paths`, and print a note with `advice` for each distinct reason."""
        table = pd.DataFrame({"path": list(paths)})
        for column, values in {"reason": reasons, "cause": causes}.items():
            table[column] = values if isinstance(values, str) else list(values)
        for reason, files in table.groupby("reason", sort=False)["path"]:
            subject = "1 file" if len(files) == 1 else f"{len(files):,} files, each"
            examples = format_truncated_list(files, 2)
            print_note(f"Left out {subject} because {reason}: {examples}. {advice}".strip())
        self.records += [
            Exclusion(path, reason, kind, cause)
            for path, reason, cause in table.itertuples(index=False)
        ]

    def add_rows(self, paths: pd.Series, excluded: pd.DataFrame) -> None:
        """Record the `reason` and `kind` of each row of `excluded`, which indexes `paths`."""
        for kind, reasons in excluded.groupby("kind", sort=False)["reason"]:
            self.add(paths[reasons.index], reasons, kind=ExclusionKind(kind))

    def reconcile(self, used_paths: Iterable[str]) -> None:
        """Keep one record for each file, and none for `used_paths`.

        Several sources may list one file, as when each selects its own rows of one table.
        """
        used = set(used_paths)
        by_path = {record.path: record for record in self.records if record.path not in used}
        self.records = list(by_path.values())

    def select(self, *kinds: ExclusionKind) -> list[Exclusion]:
        return [record for record in self.records if record.kind in kinds]

    def count_by_reason(self) -> dict[str, int]:
        return dict(Counter(record.reason for record in self.records))

    def count_by_kind(self) -> dict[str, int]:
        return dict(Counter(record.kind.value for record in self.records))

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.records, columns=Exclusion._fields).drop(columns="cause")
