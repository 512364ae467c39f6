"""Broken files, look-alikes and hostile input."""

import gzip
import json
import os
import pickle
import struct
import zipfile
from contextlib import suppress

import pytest
import torch
from builders import (
    FIXTURES,
    LFS_POINTER,
    nemo_bytes,
    onnx_file,
    raw_gguf,
    raw_safetensors,
    safetensors_file,
    tar_bytes,
    torch_bytes,
    torch_file,
    weights,
    write,
    zip_bytes,
)
from hypothesis import given
from hypothesis import strategies as st
from invariants import SPECIMENS, codes, message, read, rows, torch_rows

import ckptscope
from ckptscope.formats.protobuf import delimited


@pytest.mark.parametrize("extension", ["pt", "safetensors", "onnx", "gguf", "bin"])
def test_an_lfs_pointer(tmp_path, run, extension):
    outcome = run(write(tmp_path / f"model.{extension}", LFS_POINTER))
    assert outcome.code == 1
    assert all(part in outcome.out for part in ("Git LFS pointer", "4.0 GiB", "git lfs pull"))
    with pytest.raises(ckptscope.DamageError, match="Git LFS"):
        ckptscope.read_manifest(tmp_path)


@pytest.mark.parametrize(
    ("data", "code", "words"),
    [
        (b"\n<!DOCTYPE html><title>404 &amp; gone</title>", "html-page", "404 & gone"),
        (b"# xet version 0\nfilesize = 2048\nhash = 'ab'", "lfs-pointer", "2.0 KiB"),
        (b"/annex/objects/SHA256E-s123--ab.pt\n", "lfs-pointer", "123 bytes"),
        (b'{"error": "Invalid credentials"}', "unknown-format", "download failed"),
        (b'<?xml version="1.0"?><Error>AccessDenied</Error>', "unknown-format", "XML"),
        (b"Entry not found", "unknown-format", "download failed"),
        (b"", "unknown-format", "empty"),
        (bytes(5000), "unknown-format", "zeros"),
        (b"\0\5\x16\7" + bytes(20), "unknown-format", "AppleDouble"),
        (b"tjgg\1\0\0\0", "unknown-format", "before GGUF"),
        (gzip.compress(b"anything"), "unknown-format", "gzip"),
        (bytes(128) + b"data" * 40, "unknown-format", "unfinished write"),
        (zip_bytes({"m/saved_model.pb": b"x"}), "unknown-format", "TensorFlow SavedModel"),
        (
            zip_bytes({"a.safetensors": b"x", "b.pt": b"x"}),
            "unknown-format",
            "wraps a.safetensors, b.pt",
        ),
        (tar_bytes({"last.ckpt": b"x"}, "w:gz"), "unknown-format", "wraps last.ckpt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_look_alikes_are_named(tmp_path, data, code, words):
    manifest = read(write(tmp_path / "model.pt", data))
    assert manifest.format is None
    assert codes(manifest) == {code}
    assert words in message(manifest, code)


def test_a_dangling_git_annex_link(tmp_path):
    (tmp_path / "a.pt").symlink_to(".git/annex/objects/Xx/SHA256E-s2048--ab.pt")
    assert "2.0 KiB" in message(read(tmp_path), "lfs-pointer")


@pytest.mark.parametrize("length", [0x280, 0x208, 0x3A08 + (0x20 << 8)])
def test_a_safetensors_header_may_start_like_a_pickle_or_onnx(tmp_path, length):
    path = raw_safetensors(tmp_path / "model.ckpt", "{}".ljust(length))
    manifest = read(path)
    assert manifest.format == "safetensors"
    assert codes(manifest) == {"misleading-extension"}


def test_cut_safetensors_lists_everything_and_marks_what_is_lost(tmp_path, run):
    path = safetensors_file(tmp_path / "a.safetensors", weights(width=32))
    size = path.stat().st_size
    os.truncate(path, size - 1000)
    manifest = read(path)
    assert f"expected {size:,} bytes, found {size - 1000:,}" in message(manifest, "truncated")
    assert [tensor.complete for tensor in manifest.tensors] == [True] * 4 + [False]
    assert manifest.findings[0].tensors == ("layers.1.fc.weight",)
    assert "incomplete" in run("manifest", path).out
    with ckptscope.open(path) as checkpoint:
        assert checkpoint.read("embed.weight").shape == (10, 32)
        with pytest.raises(ckptscope.DamageError):
            checkpoint.read("layers.1.fc.weight")


@pytest.mark.parametrize("size", [2000, 26_000])
def test_a_cut_zip_still_gives_names_and_shapes(tmp_path, size):
    state = weights(width=60)
    manifest = read(write(tmp_path / "a.pt", torch_bytes(state)[:size]))
    assert rows(manifest) == torch_rows(state)
    assert codes(manifest) == {"truncated"}
    assert sum(tensor.complete for tensor in manifest.tensors) == (0 if size == 2000 else 3)


@pytest.mark.parametrize("legacy", [False, True])
def test_a_cut_inside_the_pickle_keeps_the_entries_before_it(tmp_path, legacy):
    data = torch_bytes({"epoch": 1, "state_dict": weights(layers=20)}, legacy=legacy)
    manifest = read(write(tmp_path / "a.pt", data[:2000]))
    assert rows(manifest)[:10] == torch_rows(weights(layers=20))[:10]
    assert manifest.totals.partial is True
    assert codes(manifest) == {"truncated"}


@pytest.mark.parametrize("kind", SPECIMENS)
def test_a_cut_is_always_called_truncated(tmp_path, specimens, kind):
    data = specimens[kind].read_bytes()
    used = len(data.rstrip(b"\0")) - (80 if kind == "nemo-gzip" else 0)  # what follows is padding
    for size in range(
        520 if kind in ("nemo", "nemo-gzip", "tar", "distributed", "keras") else 24,
        used,
        max(1, used // 60),
    ):
        manifest = read(write(tmp_path / "cut", data[:size]), all=True)
        if "states no opset" in message(manifest, "loader-refuses"):
            continue  # cut right after the graph, it is a whole model without one
        lost_members = {"missing-shard"} if kind == "distributed" else set()
        assert codes(manifest, "error") - lost_members == {"truncated"}, (size, manifest.findings)


@pytest.mark.parametrize("kind", ["zip", "legacy", "safetensors", "onnx", "gguf"])
@pytest.mark.parametrize(
    "extra", [bytes(64), b"junk" * 16, b"\xff" * 100_000], ids=["zeros", "text", "long"]
)
def test_trailing_bytes_are_never_called_truncated(tmp_path, specimens, kind, extra):
    manifest = read(write(tmp_path / "long", specimens[kind].read_bytes() + extra))
    assert codes(manifest, "error", "warning") == {"trailing-bytes"}
    assert f"{len(extra):,} trailing bytes" in message(manifest, "trailing-bytes")


@pytest.mark.parametrize("kind", SPECIMENS)
@given(
    st.lists(
        st.tuples(st.floats(0, 1, exclude_max=True), st.binary(min_size=1, max_size=3)),
        min_size=1,
        max_size=3,
    )
)
def test_mutations_give_a_manifest_or_our_own_error(tmp_path, specimens, kind, edits):
    data = bytearray(specimens[kind].read_bytes())
    for place, replacement in edits:
        at = int(place * min(len(data), 4000))
        data[at : at + len(replacement)] = replacement
    path = write(tmp_path / "mutant", bytes(data))
    if read(path, all=True).totals.elements < 10**6:
        json.dumps(ckptscope.check(path).to_json(), allow_nan=False)
        with suppress(ckptscope.CkptscopeError):
            ckptscope.convert(path, tmp_path / "out.safetensors", force=True)


def entry(dtype="F32", shape=(1,), offsets=(0, 4)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    "header",
    [
        {"a": entry(shape=[2])},
        {"a": entry(shape=[1.0])},
        {"a": entry(shape=[True])},
        {"a": entry(shape=[-1])},
        {"a": entry(), "b": entry()},
        {"a": entry("F16", offsets=(2, 4))},
        {"a": entry(), "__metadata__": {"n": 1}},
        {"\ud800": entry()},
        {"a": []},
    ],
)
def test_headers_that_safetensors_refuses_are_malformed(tmp_path, header):
    from safetensors import SafetensorError, safe_open

    path = raw_safetensors(tmp_path / "a.safetensors", header, bytes(4))
    with pytest.raises(SafetensorError):
        safe_open(path, "np")
    assert "malformed" in codes(read(path))


def test_a_safetensors_key_used_twice(tmp_path):
    header = '{"a":%s,"a":%s}' % ((json.dumps(entry()),) * 2)
    assert "twice" in message(read(raw_safetensors(tmp_path / "a", header, bytes(4))), "malformed")


def test_sub_byte_and_unknown_safetensors_dtypes(tmp_path):
    header = {"half": entry("F4", [2, 4]), "new": entry("F3_NEW", [8], (4, 7))}
    manifest = read(raw_safetensors(tmp_path / "a.safetensors", header, bytes(7)))
    assert [(t.dtype, t.bytes) for t in manifest.tensors] == [("float4_e2m1fn", 4), ("F3_NEW", 3)]
    assert codes(manifest) == {"unknown-dtype"}


def test_a_hole_of_10_gb_is_not_read(tmp_path):
    path = raw_safetensors(tmp_path / "a.safetensors", {"w": entry("U8", [10**10], (0, 10**10))})
    os.truncate(path, path.stat().st_size + 10**10)
    manifest = read(path)
    assert manifest.totals.bytes == 10**10
    assert manifest.ok


def test_habits_of_saving(tmp_path):
    sliced = read(torch_file(tmp_path / "a.pt", {"w": torch.ones(250_000)[:10]}))
    assert "40 B of the 976.6 KiB" in message(sliced, "oversized-storage")
    flat = torch.ones(250_000)
    assert not read(torch_file(tmp_path / "b.pt", dict(enumerate(flat.chunk(10))))).findings
    ungathered = read(
        torch_file(tmp_path / "c.pt", {"fc.weight": torch.ones(0), "fc.bias": torch.ones(3)})
    )
    assert "1 of 2 tensors are empty" in message(ungathered, "empty-tensors")
    wrapped = read(
        torch_file(tmp_path / "d.pt", {f"module._orig_mod.{k}": v for k, v in weights().items()})
    )
    assert "`module._orig_mod.`" in message(wrapped, "wrapper-prefix")


def doubling(levels):
    value = [torch.ones(1)]
    for _ in range(levels):
        value = [value, value]
    return value


def nested_graphs(levels):
    graph = b""
    for _ in range(levels):
        graph = delimited(1, delimited(4, b"If") + delimited(5, delimited(6, graph)))
    return b"\x08\x08" + delimited(7, graph)


BOMBS = {
    "deep lists": lambda: b"\x80\x02" + b"]" * 200_000 + b"a" * 199_999 + b".",
    "a deep key": lambda: b"\x80\x02})" + b"\x85" * 500_000 + b"Ns.",
    "a doubling key": lambda: b"\x80\x02})" + b"2\x86" * 60 + b"Ns.",
    "doubling references": lambda: torch_bytes(doubling(60)),
    "doubling plain data": lambda: b"\x80\x02]" + b"2\x86" * 60 + b".",
    "open marks": lambda: b"\x80\x02" + b"(" * 1_000_000,
    "repeated text": lambda: pickle.dumps(["x" * 10_000] * 100_000),
    "a huge integer": lambda: b"\x80\x02\x8b" + struct.pack("<I", 10**6) + b"\1" * 10**6 + b".",
    "a deflated pickle": lambda: zip_bytes(
        {"a/data.pkl": b"\x80\x02" + b"}" * 50_000_000}, zipfile.ZIP_DEFLATED
    ),
    "a gzip bomb": lambda: gzip.compress(tar_bytes({"model_weights.ckpt": bytes(280 << 20)}), 1),
    "yaml aliases": lambda: nemo_bytes(
        {},
        config="a0: &a0 [x]\n"
        + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(50)),
    ),
    "a huge header": lambda: struct.pack("<Q", 2**60) + b'{"a":',
    "deep json": lambda: struct.pack("<Q", 100_005) + b'{"a":' + b"[" * 100_000,
    "many gguf tensors": lambda: b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0),
    "deep gguf arrays": lambda: raw_gguf(
        [], b"", keys=[struct.pack("<Q1sI", 1, b"k", 9) + struct.pack("<IQ", 9, 1) * 5000]
    ),
    "deep graphs": lambda: nested_graphs(1500),
}


@pytest.mark.parametrize("name", BOMBS)
def test_bombs_meet_a_limit(tmp_path, name):
    assert "limit-exceeded" in codes(read(write(tmp_path / "bomb", BOMBS[name]())))


@pytest.mark.parametrize(
    "data",
    [
        b"\x80\x04\x8e" + struct.pack("<Q", 2**60) + b"abc",
        raw_gguf([], b"", keys=[struct.pack("<Q", 2**60)]),
        raw_gguf([], b"", keys=[struct.pack("<Q1sIIQ", 1, b"k", 9, 8, 2**50)]),
    ],
)
def test_huge_declared_lengths_allocate_nothing(tmp_path, data):
    assert codes(read(write(tmp_path / "a", data))) == {"truncated"}


def test_a_cycle_is_noted_and_the_tensors_are_listed(tmp_path):
    state = {"w": torch.ones(1)}
    state["self"] = state
    manifest = read(torch_file(tmp_path / "a.pt", state))
    assert len(manifest.tensors) == 1
    assert "cycles" in message(manifest, "not-checked")


def test_a_tensor_expanded_to_terabytes_is_not_read(tmp_path):
    path = torch_file(tmp_path / "a.pt", {"w": torch.ones(1).expand(10**6, 10**6)})
    assert "expands" in message(ckptscope.stats(path).manifest, "not-checked")


def test_data_that_is_merely_shared_is_no_bomb(tmp_path):
    classes = [f"class {number}" for number in range(1000)]
    state = {"results": [{"classes": classes} for _ in range(400)], "model": weights()}
    manifest = read(torch_file(tmp_path / "a.pt", state))
    assert len(manifest.tensors) == 5
    assert manifest.findings == ()
    assert manifest.metadata["results"][1]["classes"] == classes
    assert manifest.metadata["results"][-1]["classes"] == "<the same as results.0.classes>"


def test_a_header_padded_with_nuls_is_listed(tmp_path):
    manifest = read(
        raw_safetensors(tmp_path / "a.safetensors", json.dumps({"a": entry()}) + "\0\0\0", bytes(4))
    )
    assert len(manifest.tensors) == 1
    assert codes(manifest) == {"loader-refuses"}
    assert "3 NUL bytes" in message(manifest, "loader-refuses")


def test_gguf_shards_that_were_joined_and_pieces_that_were_not(tmp_path):
    shards = sorted((FIXTURES / "pairs/llama/split").iterdir())
    joined = write(tmp_path / "a.gguf", b"".join(shard.read_bytes() for shard in shards))
    assert "llama-gguf-split --merge" in message(read(joined), "malformed")
    data = (FIXTURES / "llm.gguf").read_bytes()
    for number, piece in enumerate((data[:11_000], data[11_000:]), 1):
        manifest = read(write(tmp_path / f"b.gguf.part{number}of2", piece))
        assert "cat b.gguf.part*of* > b.gguf" in manifest.findings[0].hint


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("saved_model.pb", "TensorFlow SavedModel"),
        ("inference.pdiparams", "Paddle"),
        ("a.mlpackage/Data/com.apple.CoreML/model.mlmodel", "Core ML"),
    ],
)
def test_other_frameworks_are_named(tmp_path, run, name, words):
    path = write(tmp_path / "model" / name, b"\x0a\x05\x00\x01\x02\x03" * 9)
    assert words in run(path).out
    assert words in run(tmp_path / "model").err


@pytest.mark.parametrize("kind", ["safetensors", "onnx", "zip", "list"])
def test_too_many_tensors_are_refused_before_they_are_listed(tmp_path, monkeypatch, kind):
    for module in (
        "formats.safetensors.reader",
        "formats.onnx.graph",
        "sources.zip",
        "formats.pytorch.walk",
    ):
        monkeypatch.setattr(f"ckptscope.{module}.MAX_TENSORS", 50)
    monkeypatch.setattr("ckptscope.formats.onnx.graph._MANY_TENSORS", 5)
    many = {f"w{n}": torch.ones(1) for n in range(80)}
    save = {"safetensors": safetensors_file, "onnx": onnx_file}.get(kind, torch_file)
    manifest = read(save(tmp_path / "a", [torch.ones(1)] * 80 if kind == "list" else many))
    assert codes(manifest, "error") == {"limit-exceeded"}
    assert manifest.tensors == ()
