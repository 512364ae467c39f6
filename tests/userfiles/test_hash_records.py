"""A hash record is read as `hash --json` wrote it, or refused with the cause."""

import json

import pytest
from builders import write

import ckptscope


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "model/a.bin", b"weights")
    return tmp_path / "model"


@pytest.fixture
def record(folder):
    return ckptscope.hash(folder, revision="v1").to_json()


def verify(folder, text):
    return ckptscope.verify(folder, against=write(folder.parent / "record.json", text))


def test_a_record_keeps_its_revision(folder, record):
    assert verify(folder, json.dumps(record)).revision == "v1"


def test_a_digest_may_be_in_upper_case(folder, record):
    record["files"][0]["sha256"] = record["files"][0]["sha256"].upper()
    assert verify(folder, json.dumps(record)).ok


def test_broken_json_names_its_line(folder):
    with pytest.raises(ckptscope.UsageError, match=r"not a hash record: .*line 2"):
        verify(folder, '{"files":\n[,]}')


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"record_version": 2}, "another version than 1"),
        ({"record_version": "1"}, "`record_version` is not a number"),
        ({"failures": [{"message": "unreadable"}]}, "is incomplete"),
        ({"files": None}, "no list of `files`"),
        ({"files": []}, "lists no files"),
        ({"files": ["a.bin"]}, "has no `path`"),
    ],
)
def test_a_wrong_field_is_named(folder, record, change, cause):
    with pytest.raises(ckptscope.UsageError, match=cause):
        verify(folder, json.dumps(record | change))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"sha256": "abc"}, "a.bin has no `sha256`"),
        ({"sha256": None}, "a.bin has no `sha256`"),
        ({"bytes": "7"}, "`bytes` of a.bin is not an integer"),
        ({"path": "../a.bin"}, "outside the folder"),
    ],
)
def test_a_wrong_file_is_named(folder, record, change, cause):
    record["files"][0] |= change
    with pytest.raises(ckptscope.UsageError, match=cause):
        verify(folder, json.dumps(record))
