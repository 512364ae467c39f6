"""Zip and tar archives, whole and cut, against what the standard library wrote."""

import io
import random
import tarfile
import zipfile

import pytest

from ckptscope import DamageError
from ckptscope.core.tensors import Address
from ckptscope.sources.base import Memory
from ckptscope.sources.tar import read_tar
from ckptscope.sources.zip import Salvage, open_member, read_index

NOISE = random.Random(0).randbytes(40_000)
MEMBERS = {
    "a": b"first",
    "b": NOISE,
    "c": b"like a descriptor: PK\x07\x08" + bytes(40),
    "empty": b"",
}


class Unseekable(io.BytesIO):
    """Makes `zipfile` put the sizes after each member, as torch does."""

    def tell(self):
        raise OSError


def source(data):
    return Memory(Address("archive"), data)


def zipped(members=MEMBERS, method=zipfile.ZIP_STORED, file=io.BytesIO, zip64=False, comment=b""):
    out = file()
    with zipfile.ZipFile(out, "w", method) as archive:
        archive.comment = comment
        for name, data in members.items():
            with archive.open(name, "w", force_zip64=zip64) as member:
                member.write(data)
    return out.getvalue()


def contents(archive, entries):
    return {entry.name: open_member(archive, entry).read_all() for entry in entries}


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("file", [io.BytesIO, Unseekable])
@pytest.mark.parametrize("zip64", [False, True])
class TestEveryKindOfZip:
    @pytest.fixture
    def archive(self, method, file, zip64):
        return source(zipped(method=method, file=file, zip64=zip64))

    def test_the_index_leads_to_the_members(self, archive):
        assert contents(archive, read_index(archive).entries) == MEMBERS

    def test_the_headers_give_what_the_index_gives(self, archive):
        assert list(Salvage(archive)) == read_index(archive).entries


def test_sizes_and_offsets_in_zip64_records(monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)
    archive = source(zipped(method=zipfile.ZIP_DEFLATED, zip64=True))
    assert contents(archive, read_index(archive).entries) == MEMBERS


def test_a_zip64_record_may_follow_another():
    info = zipfile.ZipInfo("a")
    info.extra = b"FB\x03\x00ZZZ"  # as torch pads its headers
    archive = source(zipped({info: b"first"}, zip64=True))
    assert contents(archive, Salvage(archive)) == {"a": b"first"}


def test_a_comment_is_no_trailing_data():
    assert read_index(source(zipped(comment=b"a comment") + bytes(7))).trailing == 7


def test_a_zip_inside_a_cut_one_is_not_taken_for_its_index():
    outer = zipped({"inner.zip": zipped()})
    assert read_index(source(outer[: outer.rindex(b"PK\x01\x02")])) is None


def test_an_index_is_found_before_much_other_data():
    salvage = Salvage(source(zipped() + bytes(100_000)))
    list(salvage)
    assert salvage.index().trailing == 100_000


@pytest.mark.parametrize("file", [io.BytesIO, Unseekable])
def test_a_cut_member_keeps_what_is_left(file):
    data = zipped(file=file)
    archive = source(data[: data.index(NOISE) + 1000])
    entries = Salvage(archive, {"b": len(NOISE)}.get)
    assert contents(archive, entries) == {"a": b"first", "b": NOISE[:1000]}


def test_a_cut_member_that_is_compressed_is_all_missing():
    *_, last = Salvage(source(zipped(method=zipfile.ZIP_DEFLATED)[:1000]))
    assert last.missing == len(NOISE)


def test_a_descriptor_is_found_across_two_reads():
    for size in range(16_345, 16_360):
        first, *_ = Salvage(source(zipped({"a": bytes(size), "b": b""}, file=Unseekable)))
        assert first.size == size


def tarred():
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        for name, data in {"./a": b"first", "./b": NOISE}.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return out.getvalue()


def test_a_cut_tar_member_keeps_what_is_left():
    data = tarred()
    tar = read_tar(source(data[: data.index(NOISE) + 1000]))
    found = {name: member.read_all() for name, member in tar.members.items()}
    assert found == {"a": b"first", "b": NOISE[:1000]}


@pytest.mark.parametrize(("zeros", "is_cut"), [(511, True), (512, False)])
def test_a_tar_needs_a_block_of_zeros_after_its_padding(zeros, is_cut):
    data = tarred()
    end = data.index(NOISE) + len(NOISE) + -len(NOISE) % 512
    assert read_tar(source(data[: end + zeros])).is_cut is is_cut


def test_a_tar_whose_first_header_is_damaged():
    with pytest.raises(DamageError, match="tar headers are damaged"):
        read_tar(source(b"x" + tarred()[1:]))
