"""Maps, presets, checksum lists and sizes are read as docs/files.md says, or refused."""

import pytest
import torch
from builders import safetensors_file, write

import ckptscope
from ckptscope.sources.local import LocalPath
from ckptscope.userfiles.checksum_lists import read_reference
from ckptscope.userfiles.name_maps import read_renames
from ckptscope.userfiles.option_values import parse_size
from ckptscope.userfiles.presets import read_convert_preset
from ckptscope.userfiles.renames import Renames


def test_an_entry_for_one_graph_overrides_one_for_all():
    renames = Renames({"w": "any", "encoder": {"w": "own"}})
    assert renames.apply("w", graph="encoder") == "own"
    assert renames.apply("w", graph="decoder") == "any"


def test_a_bar_in_a_comment_starts_no_step(tmp_path):
    path = write(tmp_path / "map.txt", "a -> b  # this | that\n")
    assert read_renames(path, ckptscope.Session()).apply("a") == "b"


@pytest.mark.parametrize("sizes", ["-2,-3", "-1,-1", "4,-1", "0,-1"])
def test_a_reshape_that_cannot_hold_the_elements_is_refused(tmp_path, out, sizes):
    model = safetensors_file(tmp_path / "a.safetensors", {"a": torch.ones(6)})
    with pytest.raises(ckptscope.UsageError, match="it has 6 elements"):
        ckptscope.convert(model, out, name_map={"a": f"b | reshape {sizes}"})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("version = 2", "version is not 1"),
        ("version = true", "version is not 1"),
        ("dtpye = 'bf16'\nsauce = 'a'", "dtpye is not a setting"),
        ("dtypes.int64 = 'int4'", "can't become int4"),
        ("dtypes.int64 = 'float32'", "can't become float32"),
        ("dtypes.float32 = 'int32'", "can't become int32"),
    ],
)
def test_a_wrong_preset_is_refused(tmp_path, text, cause):
    with pytest.raises(ckptscope.UsageError, match=cause):
        read_convert_preset(write(tmp_path / "preset.toml", text))


def test_a_listed_name_may_start_with_a_space(tmp_path):
    path = write(tmp_path / "SHA256SUMS", f"{'0' * 64}   a.bin\n")
    [file] = read_reference(LocalPath(str(path))).files
    assert " a.bin" in file.spellings


@pytest.mark.parametrize(
    ("text", "size"),
    [(7, 7), ("7B", 7), ("1.5 kb", 1500), ("2GB", 2 * 1000**3), ("500MiB", 500 * 1024**2)],
)
def test_a_size_is_in_bytes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "0", "-1", "2iB", "GB", pytest.param("9" * 400, id="huge")])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(ckptscope.UsageError, match="is not a size"):
        parse_size(text)
