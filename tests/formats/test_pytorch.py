import argparse
import collections
import enum
import gzip
import pickle
import sys
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from builders import (
    Calls,
    ancient_tar,
    distributed_bytes,
    exported_bytes,
    members_of,
    nemo_bytes,
    tar_bytes,
    torch_bytes,
    torch_file,
    weights,
    write,
    zip_bytes,
)
from invariants import assert_holds, codes, message, read, rows, torch_rows
from omegaconf import OmegaConf
from torch import nn

import ckptscope

pytestmark = pytest.mark.filterwarnings("ignore")


def values(path, name, **options):
    with ckptscope.open(path, **options) as checkpoint:
        return checkpoint.read(name)


@pytest.mark.parametrize("protocol", range(6))
def test_plain_pickles_of_tensors_and_arrays(tmp_path, protocol):
    arrays = {
        "small": np.arange(3, dtype=">i2"),
        "fortran": np.asfortranarray(np.random.default_rng(0).random((90, 70))),
        "permuted": np.arange(24).reshape(2, 3, 4).transpose(1, 0, 2),
        "empty": np.zeros((0, 2), np.float32),
    }
    state = weights() | {"big": torch.randn(100, 100)[2:]}
    path = write(
        tmp_path / "a.pkl", pickle.dumps(state | arrays | {"names": np.array(["a"])}, protocol)
    )
    native = {k: torch.from_numpy(v.astype(v.dtype.newbyteorder("="))) for k, v in arrays.items()}
    assert_holds(path, state | native)


def test_python_2_strings_and_ordered_dicts(tmp_path):
    members = members_of(torch_bytes(torch.ones(2)))
    name = next(name for name in members if name.endswith("data.pkl"))
    tensor = members[name][2:-1]
    members[name] = (
        b"\x80\x02ccollections\nOrderedDict\n](]" + b"(U\x02\xc3\xa9" + tensor + b"ee\x85R."
    )
    assert_holds(write(tmp_path / "a.pt", zip_bytes(members)), {"é": torch.ones(2)})


def test_the_ancient_tar(tmp_path):
    matrix = torch.randn(2, 3)
    assert_holds(write(tmp_path / "a.pt", ancient_tar(matrix)), {"w": matrix})


def test_bare_tensors_lists_and_nesting(tmp_path):
    one = torch.ones(2)
    assert_holds(torch_file(tmp_path / "a.pt", one), {"tensor": one})
    nested = {"t3": {"cond": [one, (one + 1,)], 5: one + 2}, "none": None}
    assert_holds(
        torch_file(tmp_path / "b.pt", nested),
        {"t3.cond.0": one, "t3.cond.1.0": one + 1, "t3.5": one + 2},
    )


def test_names_that_collide_are_told_apart(tmp_path):
    path = torch_file(tmp_path / "a.pt", {"a.b": torch.ones(1), "a": {"b": torch.ones(2)}})
    assert [name for name, _, _ in rows(read(path))] == ["a.b", "a.b#2"]


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("protocol", [1, 2, 4])
def test_a_whole_module_whose_class_is_gone(tmp_path, monkeypatch, legacy, protocol):
    package = types.ModuleType("authors_package")
    package.Net = type("Net", (nn.Module,), {"__module__": package.__name__})
    monkeypatch.setitem(sys.modules, package.__name__, package)
    net = package.Net()
    net.model = nn.Sequential(nn.Linear(2, 3, bias=False), nn.BatchNorm1d(3), nn.LSTM(3, 2))
    net.again = net.model[0]
    net.register_buffer("kept", torch.ones(5))
    net.register_buffer("transient", torch.ones(1), persistent=False)
    net.loose = torch.ones(7)
    path = torch_file(tmp_path / "a.pt", net, legacy=legacy, pickle_protocol=protocol)
    monkeypatch.delitem(sys.modules, package.__name__)

    manifest = assert_holds(path, net.state_dict())
    assert manifest.totals.parameters == sum(p.numel() for p in net.parameters())
    assert "whole pickled model of class authors_package.Net" in message(manifest, "foreign-class")


def test_ties_are_equal_views_and_no_others(tmp_path):
    base = torch.randn(100, 8)
    state = {"a": base, "b": base, "transposed": base.T, "half": base[:50]}
    manifest = assert_holds(torch_file(tmp_path / "a.pt", state), state)
    assert [tensor.alias_of for tensor in manifest.tensors] == [None, "a", None, None]
    assert manifest.totals.elements == 2800
    assert manifest.totals.parameters == 2000
    assert manifest.totals.bytes == 3200


def test_conj_and_neg_flags(tmp_path):
    numbers = torch.randn(4, dtype=torch.complex64)
    state = {
        "conj": numbers.conj(),
        "neg": numbers.clone().conj().imag,
        "bf": torch._neg_view(torch.ones(2).bfloat16()),
    }
    assert_holds(torch_file(tmp_path / "a.pt", state), state)


def test_large_transposed_and_deflated_tensors_are_read_in_pieces(tmp_path):
    state = {"w": torch.arange(2300 * 2100, dtype=torch.float32).reshape(2300, 2100).T}
    data = torch_bytes(state)
    assert_holds(write(tmp_path / "a.pt", data), state)
    assert_holds(write(tmp_path / "b.pt", zip_bytes(members_of(data), zipfile.ZIP_DEFLATED)), state)


@pytest.mark.parametrize(
    "dtype", [torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4]
)
def test_quantized_tensors_are_dequantized(tmp_path, dtype):
    state = {"whole": torch.quantize_per_tensor(torch.rand(3, 4), 0.3, 1, dtype)}
    if dtype in (torch.qint8, torch.quint8):
        state["channels"] = torch.quantize_per_channel(
            torch.randn(3, 4, 2), torch.rand(4), torch.arange(4), 1, dtype
        )
    path = torch_file(tmp_path / "a.pt", state)
    assert rows(read(path)) == torch_rows(state)
    for name, tensor in state.items():
        np.testing.assert_allclose(values(path, name), tensor.dequantize(), rtol=1e-6)


def test_dynamic_quantization_counts_its_weights(tmp_path):
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 3)))
    for saved in (model.state_dict(), model):
        assert read(torch_file(tmp_path / "a.pt", saved)).totals.parameters == 15


def test_sparse_layouts(tmp_path):
    dense = torch.randn(4, 6) * (torch.rand(4, 6) > 0.5)
    state = {
        "coo": dense.to_sparse(),
        "hybrid": dense.to_sparse(1),
        "repeated": torch.sparse_coo_tensor([[0, 0, 2]], [1.0, 2.0, 3.0], (4,)),
        "csr": dense.to_sparse_csr(),
        "csc": dense.to_sparse_csc(),
        "bsr": dense.to_sparse_bsr((2, 3)),
        "bsc": dense.to_sparse_bsc((2, 2)),
        "batch": torch.stack([dense, -dense]).to_sparse_csr(),
    }
    path = torch_file(tmp_path / "a.pt", state)
    assert rows(read(path)) == torch_rows(state)
    for name, tensor in state.items():
        np.testing.assert_array_equal(values(path, name), tensor.to_dense(), name)


class Packed(torch.Tensor):
    @staticmethod
    def __new__(cls, qdata, scale):
        self = torch.Tensor._make_wrapper_subclass(cls, qdata.shape, dtype=torch.float32)
        self.qdata, self.scale = qdata, scale
        return self

    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        raise NotImplementedError


def test_tensors_that_are_not_plain(tmp_path):
    tagged = torch.ones(2)
    tagged.note = "hello"
    state = {
        "tagged": tagged,
        "meta": torch.empty(3, 4, device="meta"),
        "packed": Packed(torch.ones(2, 5, dtype=torch.int8), torch.tensor([float("nan")])),
        "pairs": torch.tensor([[0x21]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
    }
    nested = {"nested": torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])}
    path = torch_file(tmp_path / "a.pt", state | nested)
    manifest = read(path)
    assert rows(manifest) == [*torch_rows(state), ("nested", "float32", (5,))]
    assert manifest.tensors[2].bytes == 14
    assert values(path, "pairs").astype(float).tolist() == [[0.5, 1.0]]
    with pytest.raises(ckptscope.UndecodableError, match="no data"):
        values(path, "meta")
    checked = ckptscope.check(path).checkpoints[0]
    assert "packed.scale has 1 NaN" in message(checked.manifest, "non-finite")
    assert any("meta" in text for text in checked.not_checked)


def test_a_tensor_subclass_is_not_dequantized(tmp_path, out):
    packed = Packed(torch.ones(2, 5, dtype=torch.int8), torch.ones(1))
    path = torch_file(tmp_path / "a.pt", {"packed": packed})
    with pytest.raises(ckptscope.UndecodableError, match="Packed knows how its parts make"):
        ckptscope.convert(path, out, dequantize=True)


def test_big_endian(tmp_path):
    state = {
        "w": torch.randn(5),
        "h": torch.randn(5).bfloat16(),
        "c": torch.randn(2, dtype=torch.complex64),
    }
    members = members_of(torch_bytes(state))
    for key, width in enumerate((4, 2, 4)):
        members[f"archive/data/{key}"] = (
            np.frombuffer(members[f"archive/data/{key}"], f"u{width}").byteswap().tobytes()
        )
    path = write(tmp_path / "a.pt", zip_bytes(members | {"archive/byteorder": b"big"}))
    assert_holds(path, torch.load(path))


def test_rezipped_and_zip64_archives(tmp_path, monkeypatch):
    members = dict(reversed(members_of(torch_bytes(weights())).items()))
    strays = {"__MACOSX/archive/._data.pkl": b"junk", "archive/": b""}
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    assert_holds(
        write(tmp_path / "a.pt", zip_bytes(strays | members, zipfile.ZIP_DEFLATED)), weights()
    )


def test_a_location_is_where_the_bytes_are(tmp_path, run):
    path = torch_file(tmp_path / "a.pt", {"w": torch.arange(10.0)[3:5]})
    location = run("manifest", path, "--json").json["checkpoints"][0]["tensors"][0]["location"]
    data = members_of(path.read_bytes())[location["member"]]
    assert np.frombuffer(data, np.float32, 2, location["offset"]).tolist() == [3, 4]


def small_net():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)).eval()


def test_torchscript(tmp_path):
    net = small_net()
    torch.jit.save(torch.jit.script(net), tmp_path / "a.pt")
    assert assert_holds(tmp_path / "a.pt", net.state_dict()).totals.parameters == 24
    torch.jit.save(torch.jit.freeze(torch.jit.script(net[0])), tmp_path / "frozen.pt")
    assert read(tmp_path / "frozen.pt").totals.parameters == 16


def test_pt2(tmp_path):
    net = small_net()
    torch.export.save(torch.export.export(net, (torch.ones(2, 3),)), tmp_path / "a.pt2")
    assert assert_holds(tmp_path / "a.pt2", net.state_dict()).totals.parameters == 24
    older = {"m/archive_format": b"pt2", "m/data/weights/model.pt": torch_bytes(weights())}
    assert_holds(write(tmp_path / "older.pt2", zip_bytes(older)), weights())


def test_a_distributed_checkpoint(tmp_path):
    state = weights() | {"turned": torch.randn(3, 2).T}
    dcp.save({"model": state, "step": 3}, checkpoint_id=tmp_path)
    (data_file,) = tmp_path.glob("*.distcp")
    for target in (tmp_path, tmp_path / ".metadata", data_file):
        assert assert_holds(target, state).metadata == {"step": 3}

    data = bytearray(data_file.read_bytes())
    data[data.index(state["embed.weight"].numpy().tobytes())] ^= 1
    data_file.write_bytes(data)
    assert "embed.weight" in message(
        ckptscope.check(tmp_path).checkpoints[0].manifest, "checksum-mismatch"
    )
    data_file.write_bytes(data[:3000])
    assert "truncated" in codes(read(tmp_path))
    data_file.unlink()
    assert "missing-shard" in codes(read(tmp_path))


def test_a_tensor_that_two_ranks_saved_in_halves(tmp_path):
    whole = torch.randn(4, 6)
    dcp.save({"left": whole[:, :2].clone(), "right": whole[:, 2:].clone()}, checkpoint_id=tmp_path)
    index = pickle.loads((tmp_path / ".metadata").read_bytes())
    left, right = index.state_dict_metadata.values()
    left.size, right.chunks[0].offsets = whole.shape, torch.Size([0, 2])
    left.chunks += right.chunks
    index.state_dict_metadata = {"w": left}
    places = {key.fqn: place for key, place in index.storage_data.items()}
    key = dcp.metadata.MetadataIndex
    index.storage_data = {key("w", (0, 0)): places["left"], key("w", (0, 2)): places["right"]}
    write(tmp_path / ".metadata", pickle.dumps(index))
    assert_holds(tmp_path, {"w": whole})
    np.testing.assert_array_equal(
        ckptscope.show(tmp_path, "w", slice="1:3,1:4").values, whole[1:3, 1:4]
    )

    left.properties.dtype = torch.bits8
    write(tmp_path / ".metadata", pickle.dumps(index))
    assert "can't be put together" in message(ckptscope.stats(tmp_path).manifest, "not-checked")


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_nemo(tmp_path, mode):
    path = write(tmp_path / "a.nemo", nemo_bytes(weights(), mode, speakers={"Ada": 0}))
    manifest = assert_holds(path, weights())
    assert manifest.details["architecture"] == "MagpieTTSModel"
    assert manifest.metadata["speakers"] == {"Ada": 0}


def test_nemo_with_ranks_or_a_distributed_folder(tmp_path):
    one = {"w": torch.ones(2)}
    ranks = {f"mp_rank_0{n}/model_weights.ckpt": torch_bytes(one) for n in (0, 1)}
    assert_holds(
        write(tmp_path / "a.nemo", tar_bytes(ranks)), {f"mp_rank_0{n}.w": one["w"] for n in (0, 1)}
    )
    assert_holds(write(tmp_path / "b.nemo", distributed_bytes(one, tmp_path / "d")), one)


class Mode(enum.Enum):
    MIN = "min"


def test_metadata_of_every_usual_kind(tmp_path):
    extras = {
        "cfg": OmegaConf.create({"model": {"layers": [1, 2]}, "name": None}),
        "args": argparse.Namespace(lr=0.1, out=Path("/runs/a")),
        "score": np.float64(0.25),
        "counts": collections.defaultdict(list, a=[1]),
        "mode": Mode.MIN,
        "text": "é" * 30_000,
    }
    manifest = read(torch_file(tmp_path / "a.ckpt", {"state_dict": weights(), **extras}))
    assert manifest.metadata == {
        "cfg": {"model": {"layers": [1, 2]}, "name": None},
        "args": {"__class__": "argparse.Namespace", "lr": 0.1, "out": "/runs/a"},
        "score": 0.25,
        "counts": {"a": [1]},
        "mode": f"{__name__}.Mode('min')",
        "text": "é" * 30_000,
    }
    assert codes(manifest) == {"foreign-class"}


def test_foreign_classes_are_those_that_torch_refuses(tmp_path):
    state = {
        "w": torch.eye(2).to_sparse(),
        "a": argparse.Namespace(),
        "n": np.ones(1),
        "s": {1},
        "d": torch.float16,
    }
    path = torch_file(tmp_path / "a.pt", state)
    listed = read(path).findings[0].message.rpartition(": ")[2].split(", ")
    assert sorted(listed) == sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))


@pytest.mark.parametrize("protocol", range(6))
def test_a_pickle_that_would_write_a_file_writes_none(tmp_path, run, protocol):
    witness = tmp_path / "witness"
    state = {"w": torch.ones(2), "bomb": Calls(open, str(witness), "w")}
    path = write(tmp_path / "a.pkl", pickle.dumps(state, protocol))
    for command in ("inspect", "manifest", "tree", "meta", "stats", "check"):
        assert run(command, path).code == 1
    assert run("convert", path, "-o", tmp_path / "safe.safetensors").code == 0
    assert "unsafe-pickle" in codes(read(path))
    assert not witness.exists()
    pickle.loads(path.read_bytes())["bomb"].close()
    assert witness.exists()


@pytest.mark.parametrize(
    "data",
    [
        b"cos\nsystem\n(S'true'\ntR.",
        b"(S'true'\nios\npopen\n.",
        b"\x80\x02c__builtin__\neval\n0N.",
        b"\x80\x04\x8c\x05torch\x8c\x17serialization.os.system\x93.",
        b"\x80\x04\x8c\x05torch\x8c\x17serialization.os.remove\x93.",  # through a module
        b"\x80\x04\x8c\x07pathlib\x8c\x0bPath.unlink\x93.",  # through a method
        b"\x80\x04\x8c\x0curllib.parse\x8c\x08sys.exit\x93.",  # out of a harmless module
        pickle.dumps(Calls(getattr, Path("x"), Calls(str, "unlink"))),  # a computed attribute
        b"\x80\x02csocket\nsocket\n)R\xff",
        b"\x80\x02\x82\x01.",
        b"\x80\x02N.\x80\x02csubprocess\nrun\n.",
        pickle.dumps(torch.fx.symbolic_trace(nn.ReLU())),
        pickle.dumps(Calls(getattr, Path("x"), "write_text")),
        pickle.dumps(Calls(torch.storage._load_from_bytes, b"cos\nsystem\n(S'true'\ntR.")),
    ],
)
def test_dangers_are_found_however_they_are_spelled(tmp_path, data):
    assert "unsafe-pickle" in codes(read(write(tmp_path / "a.pt", data)))


DOTTED_DANGER = b"\x80\x04\x8c\x05torch\x8c\x17serialization.os.system\x93"
SAME_NAME_SPLIT_ELSEWHERE = b"\x80\x02ctorch.serialization.os\nsystem\n"


def test_a_later_pickle_cannot_clear_a_danger(tmp_path):
    data = DOTTED_DANGER + b"." + SAME_NAME_SPLIT_ELSEWHERE + b"."
    assert "unsafe-pickle" in codes(read(write(tmp_path / "a.pt", data)))


def test_a_pickle_inside_joblibs_cannot_clear_a_danger(tmp_path):
    state = pickle.dumps({"dtype": np.dtype(object)}, 2).removesuffix(b".")
    wrapper = b"cjoblib.numpy_pickle\nNumpyArrayWrapper\n)\x81" + state + b"b"
    inner = SAME_NAME_SPLIT_ELSEWHERE + b")R."
    data = DOTTED_DANGER + wrapper + inner + b"."
    assert "unsafe-pickle" in codes(read(write(tmp_path / "a.pt", data)))


def test_ordinary_imports_are_no_danger_and_no_proof_of_safety(tmp_path, run):
    state = {"w": torch.ones(1), "path": Path("x"), "method": Calls(getattr, nn.Linear, "forward")}
    outcome = run("check", torch_file(tmp_path / "a.pt", state), "--json")
    assert outcome.code == 0
    assert any("safe to load" in text for text in outcome.json["checkpoints"][0]["not_checked"])


def test_two_members_of_one_name_are_refused(tmp_path):
    members = [*members_of(torch_bytes(weights())).items(), ("archive/DATA.pkl", b"N.")]
    assert "two members" in message(read(write(tmp_path / "a.pt", zip_bytes(members))), "malformed")


def test_a_view_past_its_storage_is_malformed(tmp_path):
    members = members_of(torch_bytes({"w": torch.ones(7), "fine": torch.ones(1)}))
    members["archive/data.pkl"] = members["archive/data.pkl"].replace(b"K\x07\x85", b"K\x09\x85")
    manifest = read(write(tmp_path / "a.pt", zip_bytes(members)))
    assert "past its storage" in message(manifest, "malformed")
    assert rows(manifest) == [("fine", "float32", (1,))]


def test_hundreds_of_like_tensors_with_ties_and_late_dtypes(tmp_path):
    shapes = [(), (3,), (2, 300), (1, 2, 1, 2)]
    state = {
        f"w{n}": torch.randn(shapes[n % 4]).to(torch.float16 if n > 200 else torch.float32)
        for n in range(300)
    }
    state |= {
        "tied": state["w150"],
        "view": state["w102"][1],
        "parameter": nn.Parameter(torch.randn(3)),
    }
    manifest = assert_holds(torch_file(tmp_path / "a.pt", state), state)
    assert [(t.name, t.alias_of) for t in manifest.tensors if t.alias_of] == [("tied", "w150")]


def test_a_reference_into_a_tensor_that_was_matched_whole(tmp_path):
    members = members_of(torch_bytes([torch.ones(3, 2) for _ in range(100)]))
    data = members["archive/data.pkl"]
    slot = data.rindex(b"K\x03K\x02\x86r") + 6
    members["archive/data.pkl"] = data[:-1] + b"j" + data[slot : slot + 4] + b"a."
    manifest = read(write(tmp_path / "a.pt", zip_bytes(members)))
    assert len(manifest.tensors) == 100
    assert manifest.metadata == {"value": [[3, 2]]}
    assert manifest.ok


class Stateful:
    def __getstate__(self):
        return {"k": 1}, torch.ones(2)


class Table(dict):
    pass


def test_tensors_in_odd_places_are_listed(tmp_path):
    model, table = nn.ReLU(), Table(a=1)
    model.norm, table.extra = argparse.Namespace(mean=torch.ones(2)), torch.ones(2)
    state = {"model": model, "norm": model.norm, "stateful": Stateful(), "table": table}
    listed = rows(read(torch_file(tmp_path / "a.pt", state), all=True))
    assert [name for name, _, _ in listed] == ["norm.mean", "stateful.1", "table.extra"]


def test_a_gzip_of_several_members(tmp_path):
    data = nemo_bytes(weights())
    path = write(tmp_path / "a.nemo", gzip.compress(data[:2000]) + gzip.compress(data[2000:]))
    assert_holds(path, weights())


def test_a_pt2_with_meta_weights(tmp_path):
    with torch.device("meta"):
        data = exported_bytes(nn.Linear(2, 3), torch.ones(2))
    manifest = read(write(tmp_path / "a.pt2", data))
    assert manifest.ok
    assert manifest.totals.parameters == 9


@pytest.mark.filterwarnings("ignore")
def test_a_distributed_checkpoint_in_safetensors_form(tmp_path):
    from torch.distributed.checkpoint import FileSystemWriter, filesystem, save

    writer = FileSystemWriter(
        tmp_path, serialization_format=filesystem.SerializationFormat.SAFETENSORS
    )
    save({"model": weights(), "step": 3}, storage_writer=writer)
    assert_holds(tmp_path, weights())
    write(tmp_path / "__0_0.distcp", (tmp_path / "__0_0.distcp").read_bytes()[:-9])
    assert codes(read(tmp_path), "error") == {"truncated"}


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_pickled_ml_dtypes_arrays(tmp_path, protocol):
    import ml_dtypes

    arrays = {
        name: np.arange(4).astype(getattr(ml_dtypes, name)) for name in ("bfloat16", "float8_e5m2")
    }
    path = write(tmp_path / "a.pkl", pickle.dumps(arrays, protocol))
    assert_holds(path, {name: torch.arange(4).to(getattr(torch, name)) for name in arrays})


def test_an_offset_that_pushes_a_view_past_its_storage_is_malformed(tmp_path):
    storage = torch.ones(4).storage()
    view = Calls(torch._utils._rebuild_tensor_v2, storage, 1, (4,), (1,), False, {})
    manifest = read(torch_file(tmp_path / "a.pt", {"w": view}))
    assert "reaches past its storage" in message(manifest, "malformed")


def test_a_pickled_array_with_more_data_than_its_shape_is_malformed(tmp_path):
    data = pickle.dumps({"w": np.ones(7)}, 4).replace(b"K\x07\x85", b"K\x06\x85")
    manifest = read(write(tmp_path / "a.pkl", data))
    assert "shape disagrees with its data" in message(manifest, "malformed")


def test_a_bad_entry_in_a_distributed_checkpoints_safetensors_is_malformed(tmp_path):
    form = dcp.filesystem.SerializationFormat.SAFETENSORS
    writer = dcp.FileSystemWriter(tmp_path, serialization_format=form)
    dcp.save({"w": torch.ones(7)}, storage_writer=writer)
    path = tmp_path / "__0_0.distcp"
    write(path, path.read_bytes().replace(b'"shape":[7]', b'"shape":[6]'))
    assert "disagrees with the data's size" in message(read(tmp_path), "malformed")
