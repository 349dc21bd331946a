"""A source's labels before parsing (`LabelCells`) and after it (`Labels`)."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import pandas as pd

from xrayfuse.matching import normalize_text

MISSING_LABEL_MARKERS = ("", "?", "todo", "to do", "tbd", "unlabelled", "unlabeled", "n/a", "#n/a")
NO_LABEL = "it has no label"
NO_SUCH_CLASS = "the model has no class"


class LabelRules(NamedTuple):
    """The `--data.*` options that control label parsing."""

    classes: Any = None
    positive: str | int | None = None
    blank: str | None = None
    uncertain: str | None = None
    readers: str | None = None


@dataclass
class LabelCells:
    """A source's label columns, as text.

    Attributes:
        files: The image of each row. Several rows may name one image.
        are_flags: Each column is a finding, and its cells say whether that is present.
        readers: The annotator of each row, if the table has a row for each finding, box or reader.
        has_other_findings: The table has findings that are not among `columns`.
        has_unselected_finding: For each row, whether one of those may be present.
        is_other_target: The column was not named by the user, and is not the model's target.
    """

    columns: pd.DataFrame
    files: pd.Series
    are_flags: bool = False
    readers: pd.Series | None = None
    has_other_findings: bool = False
    is_other_target: bool = False
    has_unselected_finding: pd.Series | None = None

    @property
    def text(self) -> pd.Series:
        return self.columns.iloc[:, 0]


@dataclass
class Labels:
    """The label of each labelled row, in the task's canonical text form.

    Attributes:
        names: The classes, the findings or the quantity that the source labels.
        excluded: The `reason` and the `kind` of each excluded row.
        positive: The class that the user named as the positive one.
        merged: The original labels of each class or finding that was renamed or merged.
        policies: Sentences that state how blank, uncertain and repeated labels were handled.
        has_other_findings, is_other_target: As in `LabelCells`.
    """

    text: pd.Series
    names: list[str]
    excluded: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=["reason", "kind"]))
    positive: str | None = None
    merged: dict[str, list[str]] = field(default_factory=dict)
    policies: list[str] = field(default_factory=list)
    has_other_findings: bool = False
    is_other_target: bool = False

    def exclude_rows(self, is_dropped: pd.Series, reason: str, kind: str = "unlabelled") -> Self:
        """Exclude the rows where `is_dropped` is true. `kind` is a value of `ExclusionKind`."""
        dropped = pd.DataFrame({"reason": reason, "kind": kind}, self.text.index[is_dropped])
        excluded = pd.concat([self.excluded, dropped])
        return replace(self, text=self.text[~is_dropped], excluded=excluded)


def is_unlabelled(text: pd.Series, extra_markers: tuple[str, ...] = ()) -> pd.Series:
    markers = MISSING_LABEL_MARKERS + extra_markers
    return text.isin([label for label in text.unique() if normalize_text(label) in markers])
