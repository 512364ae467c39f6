"""The quick ways to read a header must give what the general readers give."""

import pickletools
from unittest.mock import patch

import pytest
import torch
from builders import (
    members_of,
    raw_safetensors,
    safetensors_file,
    torch_bytes,
    weights,
    write,
    zip_bytes,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from invariants import message, read, rows, torch_rows

from ckptscope.core.tensors import Address
from ckptscope.formats.pytorch import opcodes, repeats
from ckptscope.formats.safetensors import reader as safetensors
from ckptscope.sources.base import Memory

NAMES = st.text('ab.r(X"\\é\n0', max_size=6) | st.sampled_from(["w" * 300, "r1234h\x02(("])


def is_compact(data):
    header = data[8 : 8 + int.from_bytes(data[:8], "little")]
    return safetensors.read_compact(header, Memory(Address("a"), data)) is not None


def assert_safetensors_readers_agree(path):
    quick = read(path)
    with patch.object(safetensors, "read_compact", return_value=None):
        assert quick == read(path)


@pytest.mark.parametrize("metadata", [None, {"note": 'é "},"a":{\\', "format": "pt"}])
def test_what_the_safetensors_library_writes_is_compact(tmp_path, metadata):
    state = weights() | {"scalar": torch.tensor(1), "empty": torch.ones(0, 3)}
    path = safetensors_file(tmp_path / "a.safetensors", state, metadata)
    assert is_compact(path.read_bytes())
    assert_safetensors_readers_agree(path)


def test_a_header_with_python_s_spaces_is_compact(tmp_path):
    entry = {"dtype": "U8", "shape": [2, 2], "data_offsets": [0, 4]}
    path = raw_safetensors(tmp_path / "a", {"__metadata__": {"a": "1"}, "w": entry}, bytes(4))
    assert is_compact(path.read_bytes())
    assert_safetensors_readers_agree(path)


@settings(max_examples=300)
@given(st.floats(0, 1, exclude_max=True), st.sampled_from(b'ab0148,:"{}[] \\\xff'))
def test_a_compact_header_with_one_byte_changed(tmp_path, place, byte):
    state = {"a": torch.ones(2, 10), "b": torch.ones(1)}
    path = safetensors_file(tmp_path / "a.safetensors", state, {"a": "1"})
    data = bytearray(path.read_bytes())
    data[8 + int(place * data[0])] = byte
    assert_safetensors_readers_agree(write(path, bytes(data)))


def assert_pickle_readers_agree(path):
    quick = read(path, all=True)
    with patch.object(opcodes, "RepeatMatcher", return_value=None):
        assert quick == read(path, all=True)
    return quick


def like_tensors(names):
    """Enough that the memo's slots take four bytes, as repeats need."""
    return {name: torch.ones(2, 3) for name in [*map("w{}".format, range(40)), *names, "last"]}


def test_most_of_a_state_dict_is_matched_whole(tmp_path):
    path = write(tmp_path / "a.pt", torch_bytes(like_tensors(map(str, range(200)))))
    with patch.object(repeats, "Repeat", wraps=repeats.Repeat) as made:
        read(path)
    assert made.call_count > 200


@given(st.lists(NAMES, max_size=12))
def test_twins_under_any_names(tmp_path, names):
    state = like_tensors(filter(None, names))
    path = write(tmp_path / "a.pt", torch_bytes({"model": state, "again": dict(state)}))
    assert_pickle_readers_agree(path)
    assert rows(read(path)) == torch_rows(state)


@settings(max_examples=150)
@given(st.integers(300, 900), st.sampled_from(b"\0\1\2\3\x061(hjrtKRX"))
def test_twins_with_one_byte_changed(tmp_path, from_end, byte):
    members = members_of(torch_bytes(like_tensors("abcdefgh")))
    data = bytearray(members["archive/data.pkl"])
    data[-from_end] = byte
    members["archive/data.pkl"] = bytes(data)
    assert_pickle_readers_agree(write(tmp_path / "a.pt", zip_bytes(members)))


def test_twins_cannot_hide_an_import_by_shifting_the_memo(tmp_path):
    """MEMOIZE takes the slot after all those in use, which repeats leave out of the count."""
    members = members_of(torch_bytes(like_tensors("abcdefgh")))
    data = members["archive/data.pkl"]
    used = sum("PUT" in opcode.name for opcode, _, _ in pickletools.genops(data))
    slot = (used + 1).to_bytes(4, "little")
    decoy, real = b"\x8c\x04mathr" + slot + b"0", b"\x8c\x02os\x940"
    members["archive/data.pkl"] = data[:-1] + decoy + real + b"j" + slot + b"\x8c\x06system\x930."
    manifest = assert_pickle_readers_agree(write(tmp_path / "a.pt", zip_bytes(members)))
    assert "os.system" in message(manifest, "unsafe-pickle")


def test_a_twin_whose_name_has_a_wrong_length_is_not_matched(tmp_path):
    members = members_of(torch_bytes(like_tensors(["name", *"abcdefgh"])))
    data = members["archive/data.pkl"]
    members["archive/data.pkl"] = data.replace(b"X\x04\0\0\0name", b"X\x03\0\0\0name")
    manifest = assert_pickle_readers_agree(write(tmp_path / "a.pt", zip_bytes(members)))
    assert "makes no sense" in message(manifest, "malformed")
