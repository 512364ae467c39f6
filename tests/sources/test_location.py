"""Local paths: what a walk lists, and which files one file may name."""

import os

import pytest

from ckptscope import AccessError, DamageError
from ckptscope.sources.local import LocalPath
from ckptscope.sources.location import confined

needs_links = pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"data")


@pytest.mark.parametrize("path", ["", ".", "../a", "a/../b", "/a", "C:a", "s3://a", "a\0"])
def test_a_path_that_could_leave_its_folder(path):
    assert confined(path) is None


def test_a_path_is_given_with_plain_slashes():
    assert confined(".\\a//b") == "a/b"


@pytest.mark.parametrize(("recursive", "listed"), [(True, ["a", "sub/b"]), (False, ["a"])])
def test_a_walk_leaves_out_version_control(tmp_path, recursive, listed):
    touch(tmp_path, "a", "sub/b", ".git/c")
    assert sorted(LocalPath(str(tmp_path)).files(recursive)) == listed


@needs_links
def test_a_walk_lists_a_broken_link_and_follows_no_link_back_up(tmp_path):
    touch(tmp_path, "sub/a")
    (tmp_path / "sub/up").symlink_to(tmp_path)
    (tmp_path / "broken").symlink_to("absent")
    assert sorted(LocalPath(str(tmp_path)).files()) == ["broken", "sub/a"]


@needs_links
def test_a_file_may_not_name_a_link_that_leads_out(tmp_path):
    touch(tmp_path, "model/index", "outside")
    (tmp_path / "model/shard").symlink_to(tmp_path / "outside")
    with pytest.raises(DamageError, match="outside its folder"):
        LocalPath(str(tmp_path / "model/index")).beside("shard")


@needs_links
def test_a_link_may_name_another_into_the_same_folder(tmp_path):
    touch(tmp_path, "real/index", "real/shard", "model/other")
    for name in ("index", "shard"):
        (tmp_path / "model" / name).symlink_to(tmp_path / "real" / name)
    assert LocalPath(str(tmp_path / "model/index")).beside("shard").read() == b"data"


def test_the_working_folder_is_not_shown_in_a_path():
    assert str(LocalPath("a").parent.child("b")) == "b"


def test_a_closed_file_says_so(tmp_path):
    touch(tmp_path, "a")
    source = LocalPath(str(tmp_path / "a")).open()
    source.close()
    with pytest.raises(AccessError, match="is closed"):
        source.read_all()


@pytest.mark.skipif(not hasattr(os, "pread"), reason="needs pread")
def test_a_short_read_is_carried_on(tmp_path, monkeypatch):
    touch(tmp_path, "a")
    pread = os.pread
    monkeypatch.setattr(os, "pread", lambda number, most, offset: pread(number, 1, offset))
    assert LocalPath(str(tmp_path / "a")).read() == b"data"
