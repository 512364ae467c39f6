"""The compatibility test is only as good as what it notices."""

import pytest
from differences import breaks
from fields import promised

NOTE = {"code": "foreign-class", "severity": "note", "message": "3 imports", "hint": None}
SKIP = NOTE | {"code": "not-checked", "tensors": []}
WARNING = NOTE | {"code": "all-zero", "severity": "warning"}


def check_breaks(old, new):
    """Compare two checkpoints as `check --json` gives them."""
    return breaks(*(promised("check", {"checkpoints": [fields]}) for fields in (old, new)))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"verdict": "pass"}, {"verdict": "pass", "loader": "transformers"}),
        ({"verdict": "pass", "undocumented": 1}, {"verdict": "pass"}),
        ({"metadata": {"loss": 0.5}}, {"metadata": {"loss": 0.5000001}}),
        ({"checked": ["5 headers", "5 values"]}, {"checked": ["everything"]}),
        ({"not_checked": []}, {"not_checked": ["the tokenizer"]}),
        ({"findings": [NOTE]}, {"findings": [NOTE | {"message": "other words", "rule": "id"}]}),
        ({"findings": [NOTE, WARNING]}, {"findings": [WARNING, NOTE]}),
        ({"findings": []}, {"findings": [NOTE]}),
        ({"findings": [SKIP]}, {"findings": []}),
        ({"findings": [NOTE]}, {"findings": [NOTE | {"hint": "trust its source"}]}),
    ],
)
def test_added_fields_and_reworded_prose_pass(old, new):
    assert check_breaks(old, new) == []


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"verdict": "pass"}, {}),
        ({"verdict": "pass"}, {"verdict": "ok"}),
        ({"totals": {"tensors": 1}}, {"totals": {"tensors": 1.0}}),
        ({"metadata": {"loss": 0.5}}, {"metadata": {"loss": 0.501}}),
        ({"metadata": {"message": "the file's own"}}, {"metadata": {"message": "another"}}),
        ({"files": [{"path": "a"}]}, {"files": [{"path": "a"}, {"path": "b"}]}),
        ({"checked": ["5 headers"]}, {"checked": []}),
        ({"checked": ["5 headers"]}, {"checked": [{"rule": "headers"}]}),
        ({"findings": [NOTE]}, {"findings": [NOTE | {"message": None}]}),
        ({"findings": [NOTE]}, {"findings": []}),
        ({"findings": [SKIP | {"tensors": ["fc.weight"]}]}, {"findings": []}),
        ({"findings": [WARNING, WARNING]}, {"findings": [WARNING]}),
        ({"findings": []}, {"findings": [WARNING]}),
    ],
)
def test_anything_else_is_a_break(old, new):
    assert check_breaks(old, new) != []


def test_text_may_gain_keywords():
    assert breaks({"keywords": ["FAIL"]}, {"keywords": ["FAIL", "[non-finite]"]}) == []


def test_text_may_not_lose_keywords():
    assert breaks({"keywords": ["FAIL"]}, {"keywords": ["PASS"]}) == ["the text lost FAIL"]


def test_csv_may_gain_columns_at_the_end():
    assert breaks({"csv": [["a", "b"]]}, {"csv": [["a", "b", "c"]]}) == []


def test_csv_may_not_gain_columns_elsewhere():
    assert breaks({"csv": [["a", "b"]]}, {"csv": [["a", "c", "b"]]}) != []
