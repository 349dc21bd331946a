"""Control labels, keyed by option name."""

import re

LABELS = {
    "task": "Task",
    "match_patients": "Equal patient ids",
    "skip_unreadable": "Skip unreadable files",
    "data.path_column": "Image column",
    "data.label_column": "Label columns",
    "data.patient_column": "Patient column",
    "data.root": "Image folder",
    "data.where": "Rows to keep",
    "data.classes": "Classes",
    "data.positive": "Positive class",
    "data.pattern": "File name pattern",
    "data.test_where": "Rows to test on",
    "data.blank": "Blank findings",
    "data.uncertain": "Uncertain findings",
    "data.readers": "Several readers",
    "data.frontal_only": "Frontal views only",
    "test": "Use this source as the test set",
    "preprocess.lungs": "Lungs",
    "preprocess.frame": "Frame the chest",
    "preprocess.trim": "Trim blank borders",
    "trainer.max_epochs": "Epochs",
    "covariates": "Covariates",
    "by": "Subgroups",
    "folds": "Folds",
    "fold_column": "Folds by column",
    "repeats": "Repeats",
    "threshold": "Threshold",
    "features": "Features",
    "network": "Network",
    "select": "Selection",
    "head": "Head",
}
_FLAG = re.compile(
    r"(?<!\S)(?P<verb>[Pp]ass |[Gg]ive )?(--|(?=\w+\.\w|\w+ has no effect))"
    r"(?P<name>\w+(\.\w+)?)(?P<off> false)?"
)


def replace_flags_with_labels(message: str) -> str:
    """Replace the CLI flags in `message` with the labels of their controls."""

    def replace_flag(flag: re.Match[str]) -> str:
        if flag["name"] not in LABELS:
            return flag[0]
        verb = "turn off " if flag["off"] else "use " if flag["verb"] else ""
        return f"{verb.capitalize() if flag[0][0] in 'PG' else verb}“{LABELS[flag['name']]}”"

    return _FLAG.sub(replace_flag, message)
