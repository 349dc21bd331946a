import pytest

from xrayfuse.io.views import describe_non_frontal_view


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("LL", "a lateral view (LL)"),
        (" l ", "a lateral view (L)"),
        ("Lateral", "a lateral view (LATERAL)"),
        ("XTABLE LATERAL of Mrs Smith", "a lateral view (LATERAL)"),
        ("left lateral decubitus", "a decubitus view (DECUBITUS)"),
        ("RAO", "an oblique view (RAO)"),
        ("OBLICUA", "an oblique view (OBLICUA)"),
        ("COSTAL", "a rib view (COSTAL)"),
        ("EXCLUDE", "an unusable view (EXCLUDE)"),
        ("Axial", "a cross-section (AXIAL)"),
    ],
)
def test_non_frontal_view_has_reason(code, reason):
    assert describe_non_frontal_view(code) == reason


@pytest.mark.parametrize(
    "code",
    ["", "PA", "AP_horizontal", "AP Supine", "Frontal", "PA/LAT", "UNK", "nan", "Bilateral", "L 2"],
)
def test_frontal_or_ambiguous_view_has_no_reason(code):
    assert describe_non_frontal_view(code) == ""
