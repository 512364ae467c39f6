"""Orbax's folders: lost chunks, paths that lead elsewhere, and databases of many nodes."""

import json
import shutil
import sys

import pytest
import tensorstore
from invariants import read
from ports import PORTS, arrays_in, assert_equal_arrays, copy_of, expected, fault_codes

import ckptscope


def edit_metadata(folder, change):
    metadata = json.loads((folder / "_METADATA").read_text())
    change(metadata)
    (folder / "_METADATA").write_text(json.dumps(metadata))


def database(folder, **spec):
    return tensorstore.KvStore.open(
        {"driver": "ocdbt", "base": f"file://{folder}/", **spec}
    ).result()


def rewritten(tmp_path, **spec):
    """Return a copy of a checkpoint, in a database that tensorstore writes with these settings."""
    source, folder = database(PORTS / "orbax/ocdbt-zarr2"), tmp_path / "model"
    copy = database(folder, **spec)
    for key in source.list().result():
        copy[key] = source[key]
    shutil.copy(PORTS / "orbax/ocdbt-zarr2/_METADATA", folder)
    return folder


SMALL_NODES = {"max_inline_value_bytes": 1, "max_decoded_node_bytes": 200}


@pytest.mark.parametrize("compression", [None, {"id": "zstd", "level": 3}])
def test_a_tree_of_several_levels(compression, tmp_path):
    folder = rewritten(tmp_path, config=SMALL_NODES | {"compression": compression})
    assert_equal_arrays(arrays_in(folder), expected("orbax/ocdbt-zarr2"))


def test_a_key_that_the_database_lacks_fails(tmp_path):
    folder = rewritten(tmp_path)
    del database(folder)["big/1.0"]
    (fault,) = read(folder).findings
    assert (fault.code, fault.tensors) == ("missing-shard", ("big",))


def test_a_flipped_bit_in_the_database_fails(tmp_path):
    manifest = copy_of("orbax/ocdbt-zarr2", tmp_path) / "manifest.ocdbt"
    data = bytearray(manifest.read_bytes())
    data[40] ^= 1
    manifest.write_bytes(data)
    assert fault_codes(manifest.parent) == {"checksum-mismatch"}


def test_an_older_save_may_leave_out_a_chunk_of_zeros(tmp_path):
    folder = copy_of("orbax/files-zarr3", tmp_path)
    (folder / "zeros/c/0/0").unlink()
    edit_metadata(folder, lambda own: own.pop("store_array_data_equal_to_fill_value"))
    assert_equal_arrays(arrays_in(folder), expected("orbax/files-zarr3"))
    assert [(item.code, item.tensors) for item in read(folder).findings] == [
        ("not-checked", ("zeros",))
    ]


def test_a_key_may_not_lead_out_of_the_folder(tmp_path):
    folder = copy_of("orbax/files-zarr2", tmp_path)
    shutil.move(folder / "big", tmp_path / "outside")

    def lead_outside(metadata):
        metadata["tree_metadata"]["('big',)"]["key_metadata"][0]["key"] = "../outside"

    edit_metadata(folder, lead_outside)
    assert fault_codes(folder) == {"unsafe-path"}


def test_nor_may_the_database(tmp_path):
    folder = rewritten(tmp_path, config=SMALL_NODES, value_data_prefix="values/")
    shutil.move(folder / "values", tmp_path / "outside")
    (folder / "values").symlink_to(tmp_path / "outside")
    assert fault_codes(folder) == {"unsafe-path"}


def test_nnx_keeps_statistics_and_keys_among_its_weights():
    assert read(PORTS / "orbax/nnx").totals.parameters == 3 * 4 + 4 + 2 * 4


def test_without_the_extra_it_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    monkeypatch.setitem(sys.modules, "zstandard", None)
    assert len(read(PORTS / "orbax/files-zarr2").tensors) == 8  # which takes no database
    for name in ("files-zarr2", "ocdbt-zarr2"):
        with pytest.raises(ckptscope.UsageError, match="extra `orbax`") as raised:
            arrays_in(PORTS / "orbax" / name)
        assert "pip install tensorstore" in raised.value.hint


def test_a_managers_item_may_be_the_optimizers_state(tmp_path):
    folder = shutil.copytree(PORTS / "orbax/transformer", tmp_path / "opt_state")
    assert {tensor.role for tensor in read(folder).tensors} == {"optimizer"}
    assert fault_codes(folder) == set()


def test_a_step_stands_for_its_weights_and_not_for_that_state(tmp_path):
    for item in ("params", "opt_state"):
        shutil.copytree(PORTS / "orbax/transformer", tmp_path / item)
    assert ckptscope.diff(tmp_path, PORTS / "orbax/transformer").verdict == "identical"


def test_strings_are_metadata_in_a_file_of_their_own(tmp_path):
    folder = copy_of("orbax/transformer", tmp_path)
    leaf = {"key_metadata": [{"key": "run"}], "value_metadata": {"value_type": "string"}}
    edit_metadata(folder, lambda own: own["tree_metadata"].update({"('run',)": leaf}))
    assert fault_codes(folder) == {"missing-file"}
    (folder / "_strings.json").write_text('{"run": "first"}')
    assert read(folder).metadata == {"run": "first"}


def test_a_save_that_was_never_committed_fails_and_is_passed_over(tmp_path):
    for step in ("1", "2.orbax-checkpoint-tmp"):
        shutil.copytree(PORTS / "orbax/transformer", tmp_path / step / "default")
    assert fault_codes(tmp_path) == {"truncated"}
    assert_equal_arrays(arrays_in(tmp_path), arrays_in(tmp_path / "1"))


def test_a_store_may_refuse_the_files_that_a_save_need_not_have(server):
    shutil.copytree(PORTS / "orbax/transformer", server.root / "save")
    server.status_if_absent = 403
    assert fault_codes(f"{server.url}/save/_METADATA") == set()
