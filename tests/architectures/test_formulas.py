"""The evaluator of the tables' formulas."""

import pytest

from ckptscope.architectures.errors import NotKnownError, RefusedError
from ckptscope.architectures.formulas import Scope

SETTINGS = {"width": 64, "heads": 4, "none": None, "zero": 0, "depths": [2, 3], "huge": 10**12}
DEFINITIONS = {"_head": "width // heads", "_wide(i)": "width if i == 0 else 2 * _wide(i - 1)"}


def evaluate(formula, **variables):
    return Scope(SETTINGS.__getitem__, DEFINITIONS).evaluate(formula, variables)


@pytest.mark.parametrize(
    "formula",
    [
        "width // heads * 3 - 1",
        "(width, heads)",
        "none or width",
        "zero and width // zero",
        "width if none is None else none * 2",
        "[depths[i] * 2 for i in range(len(depths))]",
        "depths[::-1] + [-1]",
        "{'a': width}.get('b', heads)",
        "not (3 in depths)",
    ],
)
def test_a_formula_means_what_it_does_in_python(formula):
    assert evaluate(formula) == eval(formula, dict(SETTINGS))


def test_definitions_may_take_counters_and_recur():
    assert evaluate("_wide(i) + _head", i=3) == 512 + 16


def test_a_setting_inside_a_table_is_named_by_its_path():
    scope = Scope({"rope": {"factor": 0}}.__getitem__)
    with pytest.raises(RefusedError, match=r"with rope\.factor = 0"):
        scope.evaluate("1 / rope['factor']")
    with pytest.raises(RefusedError, match="KeyError"):
        scope.evaluate("rope['base']")


def test_a_failure_names_the_settings_in_it():
    with pytest.raises(RefusedError, match="with width = 64, heads = 4, zero = 0"):
        evaluate("1 + _head // zero")


@pytest.mark.parametrize("formula", ["depths * huge", "sum(range(huge))", "2 ** huge"])
def test_work_is_bounded(formula):
    with pytest.raises(NotKnownError, match="beyond any real model's"):
        evaluate(formula)


@pytest.mark.parametrize("formula", ["width.__class__", "depths.pop()", "lambda: 1"])
def test_nothing_of_python_can_be_reached(formula):
    with pytest.raises((NotKnownError, RefusedError)):
        evaluate(formula)
    assert SETTINGS["depths"] == [2, 3]
