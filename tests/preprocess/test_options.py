import subprocess
import sys

import pytest

from xrayfuse.errors import XrayfuseError
from xrayfuse.preprocess.options import PreprocessOptions


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("median", 4),
        ("median", -3),
        ("gaussian", 0.0),
        ("gaussian", float("nan")),
        ("window", (0.8, 0.2)),
        ("window", (0, 255)),
        ("window", (0.5,)),
        ("normalize", "zscore"),
        ("clahe", -1.0),
        ("clahe_tiles", 0),
    ],
)
def test_invalid_value_error_names_option(option, value):
    with pytest.raises(XrayfuseError, match=rf"preprocess\.{option} must be"):
        PreprocessOptions(**{option: value})


def test_window_list_is_converted_to_tuple():
    assert PreprocessOptions(window=[0.1, 0.9]) == PreprocessOptions(window=(0.1, 0.9))


def test_options_import_neither_torch_nor_numpy():
    code = "import sys, xrayfuse.preprocess.options; assert not {'torch', 'numpy'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)
