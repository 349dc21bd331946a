"""Maps free-text labels to one class for each image."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

import pandas as pd

from xrayfuse.console import print_note
from xrayfuse.errors import XrayfuseError, make_unknown_name_error
from xrayfuse.io.column_types import ColumnType, parse_column
from xrayfuse.matching import (
    EMPTY_CELLS,
    format_value_counts,
    matches_any,
    normalize_text,
    parse_boolean,
    parse_rules,
    sort_naturally,
    unify_spellings,
)
from xrayfuse.tasks.findings import (
    NO_FINDING,
    NO_SELECTED_FINDING,
    build_finding_matrix,
    describe_policies,
    format_findings,
    get_negative_label,
    lists_findings,
)
from xrayfuse.tasks.labels import NO_LABEL, LabelCells, LabelRules, Labels, is_unlabelled

NO_CLASS, SEVERAL_CLASSES = "\0none", "\0several"
SEPARATOR = re.compile(r"[,;/+&]| and | with ")
# Negations and hedges that may scope over a list: 'No edema/effusion', 'Edema/effusion absent'.
NEGATION_PREFIX = re.compile(
    r"\b(no|not|non|neither|without|negative for|absence of|free of|rule out|r/o|possibl[ey]"
    r"|probabl[ey]|suspected|questionable|resolved|history of)\b|\bw/o\b"
)
NEGATION_SUFFIX = re.compile(
    r"(\b(absent|excluded|ruled out|negative|resolved|unlikely|not (seen|present))|\?)\W*$"
)


def read_classes(cells: LabelCells, rules: LabelRules) -> Labels:
    if cells.are_flags and cells.columns.shape[1] == 1 and not rules.classes:
        is_boolean_positive = rules.positive is None or parse_boolean(str(rules.positive))
        rules = rules._replace(positive=cells.columns.columns[0]) if is_boolean_positive else rules
    if lists_findings(cells):
        matrix = build_finding_matrix(cells, rules)
        text, text_if_present = (
            _format_findings(matrix.fillna(value), cells, rules) for value in (0, 1)
        )
    else:
        non_empty = cells.text[~is_unlabelled(cells.text)]
        parse_column(non_empty, ColumnType.CATEGORY if rules.classes else None).require_no_typos(
            "Correct those cells, or list the classes with --data.classes"
        )
        text = text_if_present = _normalize_labels(cells.text)
    class_by_label = _assign_classes(sorted({*text.unique(), *text_if_present.unique()}), rules)
    classes = text.map(class_by_label).reindex(cells.files.index, fill_value="")
    positive = None if rules.positive is None else str(rules.positive).strip()
    labels = Labels(classes, [], positive=positive).exclude_rows(classes == "", NO_LABEL)
    is_uncertain = labels.text != text_if_present.map(class_by_label)
    labels = labels.exclude_rows(is_uncertain, "its class is uncertain")
    for marker, description in {NO_CLASS: "no class", SEVERAL_CLASSES: "several classes"}.items():
        if (is_dropped := labels.text == marker).any():
            counts = format_value_counts(text[labels.text.index[is_dropped]])
            print_note(f"These labels match {description}: {counts}.")
            labels = labels.exclude_rows(
                is_dropped, f"its label matches {description} in --data.classes", "filtered"
            )
    for name, originals in text[labels.text.index].groupby(labels.text):
        if (originals != name).any():
            print_note(f"Class '{name}' comes from the labels {format_value_counts(originals)}.")
            labels.merged[name] = originals.value_counts().index.tolist()
    labels.policies = describe_policies(cells, rules) if lists_findings(cells) else []
    return replace(labels, names=sort_naturally(labels.text.unique()))


def _format_findings(matrix: pd.DataFrame, cells: LabelCells, rules: LabelRules) -> pd.Series:
    """A rule that names `No Finding` must not match an image with an unselected finding."""
    classes = parse_rules(rules.classes or {})
    patterns = [pattern for name in classes for pattern in classes[name] or [name]]
    if not matches_any(NO_FINDING, {*patterns, str(rules.positive)} - {"*"}):
        is_named = matches_any(NO_SELECTED_FINDING, set(patterns) - {"*"})
        return format_findings(matrix, get_negative_label(cells.has_other_findings or is_named))
    text = format_findings(matrix)
    if cells.has_unselected_finding is None:
        return text
    is_abnormal = cells.has_unselected_finding.groupby(cells.files).transform("any")
    return text.mask((text == NO_FINDING) & is_abnormal[text.index], NO_SELECTED_FINDING)


def _normalize_labels(text: pd.Series) -> pd.Series:
    """Drop missing labels and unify spellings, so that 1, TRUE and yes are one class."""
    text = unify_spellings(text[~is_unlabelled(text)])
    non_empty = text[~is_unlabelled(text, EMPTY_CELLS)]
    booleans = {label: parse_boolean(label) for label in non_empty.unique()}
    if not booleans or None in booleans.values():
        return text
    if len(set(booleans.values())) == len(booleans):
        return non_empty
    # Use digits if any cell does, so that both classes have the same notation.
    spelling = {value: label for label, value in booleans.items()}
    if any(label[0].isdigit() for label in booleans):
        spelling = {True: "1", False: "0"}
    return non_empty.map({label: spelling[value] for label, value in booleans.items()})


def _assign_classes(labels: list[str], rules: LabelRules) -> dict[str, str]:
    class_by_label = {label: label for label in labels}
    if rules.classes and labels:
        classes = parse_rules(rules.classes)
        class_by_label = {label: _match_class(label, classes) for label in labels}
        if set(class_by_label.values()) == {NO_CLASS}:
            raise XrayfuseError(
                f"--data.classes matches none of the labels: {', '.join(labels[:12])}"
            )
    if rules.positive is not None and labels:
        names = set(class_by_label.values()) - {NO_CLASS, SEVERAL_CLASSES}
        binary = _binarize_labels(names, str(rules.positive).strip())
        class_by_label = {label: binary.get(name, name) for label, name in class_by_label.items()}
    return class_by_label


def _match_class(label: str, classes: dict[str, list[str]]) -> str:
    """Return the class that matches `label` exactly, else in part, else the `*` class."""
    fallback = [name for name, patterns in classes.items() if "*" in patterns]
    specific = {
        name: [pattern for pattern in patterns if pattern != "*"] or [name]
        for name, patterns in classes.items()
    }
    matches = [name for name in specific if _matches_exactly(label, specific[name])]
    if not matches:
        matches = [name for name in specific if _matches_part(label, specific[name])] or fallback
    return SEVERAL_CLASSES if len(matches) > 1 else next(iter(matches), NO_CLASS)


def _binarize_labels(labels: set[str], positive: str) -> dict[str, str]:
    matches = {label for label in labels if _matches_exactly(label, [positive])}
    matches |= {label for label in labels - matches if _matches_part(label, [positive])}
    if not matches:
        parts = {part for label in labels for part in label.split("|")}
        raise make_unknown_name_error("--data.positive label", positive, parts)
    # 'Viral pneumonia' and 'Possible pneumonia' both contain 'pneumonia', which is ambiguous.
    word = re.escape(normalize_text(positive))
    for label in sorted(labels - matches):
        without_negations = re.sub(rf"\b(no|non|not)[ _-]?{word}", "", normalize_text(label))
        if re.search(rf"(?<![^\W_]){word}(?![^\W_])", without_negations) and not word.isdigit():
            raise _make_ambiguity_error(label, positive)
    return {label: positive if label in matches else f"not {positive}" for label in labels}


def _matches_exactly(label: str, patterns: Iterable[str]) -> bool:
    value = parse_boolean(label)
    return any(
        normalize_text(label) == normalize_text(pattern)
        or (value is not None and value == parse_boolean(pattern))
        for pattern in patterns
    )


def _matches_part(label: str, patterns: list[str]) -> bool:
    """Whether `patterns` match `label`, or a part of it as in 'COVID-19, ARDS' or 'Mass|Edema'."""
    matches = [is_stated for part, is_stated in _split_label(label) if matches_any(part, patterns)]
    if matches and not any(matches):
        raise _make_ambiguity_error(label, patterns[0])
    return bool(matches)


def _split_label(label: str) -> Iterator[tuple[str, bool]]:
    """Yield each part of `label`, and whether it is outside the scope of any negation or hedge."""
    yield label, True
    for phrase in normalize_text(label).split("|"):
        yield phrase, True
        start = 0
        for end, next_start in [*(match.span() for match in SEPARATOR.finditer(phrase)), (None, 0)]:
            before, after = phrase[:start], phrase[end:] if end is not None else ""
            is_negated = NEGATION_PREFIX.search(before) or NEGATION_SUFFIX.search(after)
            yield phrase[start:end], not is_negated
            start = next_start


def _make_ambiguity_error(label: str, name: str) -> XrayfuseError:
    return XrayfuseError(
        f"is the label '{label}' a case of '{name}'? Assign it to a class with --data.classes, "
        f'as in \'{{{name}: [{name}], other: ["{label}", "*"]}}\''
    )
