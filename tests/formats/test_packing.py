"""Whether a `.nemo` is a plain or a gzipped tar."""

import pytest
from builders import nemo_bytes, weights, write
from invariants import assert_holds

import ckptscope


@pytest.mark.parametrize(("mode", "packing"), [("w", "plain tar"), ("w:gz", "gzipped tar")])
def test_the_kind_of_tar_is_named(tmp_path, run, mode, packing):
    path = write(tmp_path / "a.nemo", nemo_bytes(weights(), mode))
    assert assert_holds(path, weights()).details["packing"] == packing
    assert f"a {packing}" in run("inspect", path).out
    assert f"in a {packing}" in run("check", path).out


def test_diff_names_the_kinds_only_where_they_differ(tmp_path):
    plain = write(tmp_path / "a.nemo", nemo_bytes(weights()))
    gzipped = write(tmp_path / "b.nemo", nemo_bytes(weights(), "w:gz"))
    comparison = ckptscope.diff(plain, gzipped)
    assert comparison.verdict == "identical"
    assert comparison.causes == ["A is a plain tar, and B a gzipped tar"]
    assert ckptscope.diff(plain, plain).causes == []
