import pytest

from xrayfuse.app.labels import replace_flags_with_labels


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Pass --skip_unreadable to go on.", "Use “Skip unreadable files” to go on."),
        ("Name it with --data.label_column.", "Name it with “Label columns”."),
        (
            "To keep them, pass --data.frontal_only false",
            "To keep them, turn off “Frontal views only”",
        ),
        (
            "preprocess.trim has no effect with preprocess.frame. Give --preprocess.frame false",
            "“Trim blank borders” has no effect with “Frame the chest”. Turn off “Frame the chest”",
        ),
        ("scan--task.png, or --allow", "scan--task.png, or --allow"),
    ],
)
def test_flags_are_replaced_with_control_labels(message, expected):
    assert replace_flags_with_labels(message) == expected
