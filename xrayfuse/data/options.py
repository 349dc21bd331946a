"""The `--data.*` options. The CLI imports this module at startup, so it has no slow imports."""

from dataclasses import dataclass
from typing import Any, Literal

# Names with their value patterns: {"view": ["PA", "AP*"]}, or typed as "view=PA,AP*;sex=F".
Rules = dict[str, Any] | list[Any] | str
Policy = Literal["negative", "positive", "ignore"]


@dataclass
class DataOptions:
    """Choice of images, labels and patients.

    Args:
        path_column: The table's column of file names. By default, a column with a name such as
            path, file or image.
        label_column: The column of labels, or a list with one column for each finding. By default,
            a column with a name such as label, class or finding.
        patient_column: The column of patient ids. By default, a column with a name such as patient
            or Patient ID.
        root: The folder that holds a table's images. By default, the table's own folder.
        where: Keep only the rows with these values, as in 'view=PA,AP*;modality!=CT'. Repeat the
            flag to add rules.
        classes: Group labels into classes, as in 'covid=COVID*;normal=No finding', or list the
            labels to keep, as in 'COVID,Normal'. Other rows are counted and left out.
        positive: Classify this label against all others. The classes are LABEL and 'not LABEL'.
        pattern: A regular expression for the file names. Each named group becomes a column, as in
            `(?P<patient>[0-9]+)_(?P<label>[01])`.
        test_where: Test on the rows with these values and train on the rest, as in 'site=MCUCXR'.
        blank: How to treat a blank cell in a finding's column: negative (the default), positive or
            ignore.
        uncertain: How to treat an uncertain finding (-1): ignore (the default), negative or
            positive.
        readers: For a table with one row for each reader: whether a finding counts if any reader
            reports it (the default), or only if the majority does.
        frontal_only: Leave out images that are not frontal chest X-rays, by the table, the DICOM
            header or the pixels. Set it to false to keep them.
        encoding: The encoding of a text table, such as cp1252 or cp1250. By default, UTF-8 or
            UTF-16.
        join: A further table, whose columns are added by the id columns that it shares with the
            others. Repeat the flag for several. An image without a row in it is left out.

    Examples:
        >>> from xrayfuse.data.options import DataOptions
        >>> options = DataOptions(where={"sex": "F"})  # train(..., data=options)
        >>> options.frontal_only
        True
    """

    path_column: str | None = None
    label_column: str | list[str] | None = None
    patient_column: str | None = None
    root: str | None = None
    where: Rules | None = None
    classes: Rules | None = None
    positive: str | int | None = None
    pattern: str | None = None
    test_where: Rules | None = None
    blank: Policy | None = None
    uncertain: Policy | None = None
    readers: Literal["any", "majority"] | None = None
    frontal_only: bool = True
    encoding: str | None = None
    join: list[str] | str | None = None
