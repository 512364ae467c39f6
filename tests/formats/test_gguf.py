import struct

import gguf
import numpy as np
import pytest
import torch
from builders import gguf_file, raw_gguf, write
from invariants import assert_holds, codes, message, read, rows

import ckptscope


@pytest.mark.parametrize("version", [1, 2, 3])
def test_versions(tmp_path, version):
    path = write(
        tmp_path / "a.gguf",
        raw_gguf([("w", [3, 2], 0, 0)], np.arange(6, dtype="f4").tobytes(), version),
    )
    with ckptscope.open(path) as checkpoint:
        assert checkpoint.read("w").tolist() == [[0, 1, 2], [3, 4, 5]]
    assert not read(path).findings


def test_types_that_the_gguf_package_gets_wrong_or_lacks(tmp_path):
    path = write(
        tmp_path / "a.gguf", raw_gguf([("a", [32], 9, 0), ("b", [64], 42, 64)], bytes(64 + 18))
    )
    assert [(tensor.dtype, tensor.bytes) for tensor in read(path).tensors] == [
        ("Q8_1", 36),
        ("Q2_0", 18),
    ]


def test_an_unknown_type_is_listed_and_not_called_corrupt(tmp_path):
    manifest = read(
        write(tmp_path / "a.gguf", raw_gguf([("odd", [64], 156, 0), ("w", [2], 0, 96)], bytes(104)))
    )
    assert rows(manifest) == [("odd", "unknown type 156", (64,)), ("w", "float32", (2,))]
    assert manifest.tensors[0].bytes == 96
    assert codes(manifest) == {"unknown-dtype"}
    assert manifest.ok


def test_a_vocabulary_stays_in_the_file_until_it_is_asked_for(tmp_path, run):
    tokens = [f"token{number}" for number in range(50_000)]
    fields = {
        "tokenizer.ggml.tokens": tokens,
        "nested": [[1, 2], [3]],
        "eps": 1e-5,
        "llama.context_length": 8,
    }
    path = gguf_file(tmp_path / "a.gguf", {}, fields=fields)
    (listed,) = run("inspect", path, "--json").json["checkpoints"]
    assert listed["metadata"]["tokenizer.ggml.tokens"] == {
        "type": "string",
        "length": 50_000,
        "first": tokens[:8],
    }
    assert listed["metadata"]["nested"] == [[1, 2], [3]]
    assert listed["metadata"]["eps"] == 1e-5
    assert listed["details"]["vocabulary_size"] == 50_000
    assert listed["details"]["context_length"] == 8
    assert not listed["findings"]
    assert run("meta", path, "tokenizer.ggml.tokens").json == tokens


def test_big_endian_blocks(tmp_path):
    kind = gguf.GGMLQuantizationType.Q8_0
    blocks = gguf.quantize(np.linspace(-1, 1, 32, dtype="f4")[None], kind)
    swapped = blocks[:, [1, 0, *range(2, 34)]]
    with ckptscope.open(
        gguf_file(tmp_path / "a.gguf", {"w": (swapped, kind)}, big_endian=True)
    ) as checkpoint:
        np.testing.assert_array_equal(checkpoint.read("w"), gguf.dequantize(blocks, kind))


@pytest.mark.parametrize(
    ("tensors", "problem"),
    [
        ([("a", [16], 0, 0), ("b", [8], 0, 32)], "overlapping"),
        ([("a", [2], 0, 4)], "not aligned"),
        ([("a", [5], 8, 0)], "not whole blocks"),
        ([("a", [1], 0, 0), ("a", [1], 0, 32)], "used twice"),
    ],
)
def test_tables_that_ggml_refuses(tmp_path, tensors, problem):
    assert problem in message(
        read(write(tmp_path / "a.gguf", raw_gguf(tensors, bytes(64)))), "malformed"
    )


def test_a_repeated_key(tmp_path):
    one, two = (struct.pack("<Q1sII", 1, b"k", 4, value) for value in (1, 2))
    assert codes(read(write(tmp_path / "a.gguf", raw_gguf([], b"", keys=[one, one])))) == {
        "duplicate-key"
    }
    assert codes(read(write(tmp_path / "a.gguf", raw_gguf([], b"", keys=[one, two])))) == {
        "malformed"
    }


def test_float8(tmp_path):
    values = torch.tensor([0.5, -2, 448]).to(torch.float8_e4m3fn)
    data = values.view(torch.uint8).numpy().tobytes()
    assert_holds(write(tmp_path / "a.gguf", raw_gguf([("w", [3], 43, 0)], data)), {"w": values})


@pytest.mark.parametrize(
    ("rows", "alignment", "words"),
    [
        ([("w" * 64, [8], 0, 0)], 32, "over 63 bytes"),
        ([("w", [1, 1, 1, 1, 8], 0, 0)], 32, "more than 4 dimensions"),
        ([("a", [8], 0, 0), ("b", [8], 0, 64)], 32, "doesn't directly follow"),
        ([("a", [8], 0, 32), ("b", [8], 0, 0)], 32, "doesn't directly follow"),
        ([("w", [8], 0, 0)], 24, "not a power of two"),
    ],
)
def test_what_ggml_refuses_and_we_can_read(tmp_path, rows, alignment, words):
    key = struct.pack("<Q", 17) + b"general.alignment" + struct.pack("<II", 4, alignment)
    path = write(
        tmp_path / "a.gguf", raw_gguf(rows, b"\1" * (max(row[3] for row in rows) + 32), keys=[key])
    )
    assert words in message(
        ckptscope.check(path, quick=True).checkpoints[0].manifest, "loader-refuses"
    )
