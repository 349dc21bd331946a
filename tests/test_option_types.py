"""Validation must not change what a number means."""

import pytest

from xrayfuse.options import validate_options


class Limits:
    def __init__(self, a: int | float = 1.0, b: float | int | None = None, rate: float = 0.5):
        pass


@pytest.mark.parametrize("name", ["a", "b"])
@pytest.mark.parametrize("value", [1, 1.0])
def test_count_and_fraction_stay_distinct_in_any_union_order(name, value):
    assert repr(validate_options(Limits, {name: value}, "test")[name]) == repr(value)


def test_integer_becomes_float_where_only_floats_are_accepted():
    assert repr(validate_options(Limits, {"rate": 1}, "test")["rate"]) == "1.0"
