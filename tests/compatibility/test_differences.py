"""The compatibility test is only as good as what it notices."""

import pytest
from differences import csv_breaks, json_breaks, lost_facts

NOTE = {"code": "not-checked", "severity": "note", "message": "3 tensors"}
WARNING = NOTE | {"code": "all-zero", "severity": "warning"}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"a": 1}, {"a": 1, "b": 2}),
        ({"message": "x.weight has 3 NaN"}, {"message": "3 values of x.weight are NaN"}),
        ({"findings": []}, {"findings": [NOTE]}),
    ],
)
def test_added_fields_and_reworded_prose_pass(old, new):
    assert list(json_breaks(old, new)) == []


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"a": 1}, {"b": 1}),
        ({"a": 1}, {"a": 1.0}),
        ({"a": 0.5}, {"a": 0.501}),
        ({"a": [1]}, {"a": [1, 2]}),
        ({"status": "same"}, {"status": "equal"}),
        ({"message": "x.weight has 3 NaN"}, {"message": "x.weight has 4 NaN"}),
        ({"findings": [NOTE]}, {"findings": []}),
        ({"findings": []}, {"findings": [WARNING]}),
    ],
)
def test_anything_else_is_a_break(old, new):
    assert list(json_breaks(old, new))


def test_text_keeps_its_verdict_numbers_and_names():
    old = "FAIL  1,024 in a.b [non-finite]"
    assert lost_facts(old, "PASS") == ["1,024", "FAIL", "[non-finite]", "a.b"]


def test_csv_may_only_gain_columns_at_the_end():
    assert csv_breaks("a,b\n1,2", "a,b,c\n1,2,3") == []
    assert csv_breaks("a,b\n1,2", "a,c,b\n1,3,2")
