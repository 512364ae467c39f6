"""Small checkpoints of every kind, made by the reference libraries wherever one can write them."""

import argparse
import io
import json
import pickle
import shutil
import struct
import tarfile
import warnings
import zipfile
from pathlib import Path

import gguf
import numpy as np
import onnx
import torch
import torch.distributed.checkpoint
from onnx import helper, numpy_helper
from ports import PORTS
from safetensors.torch import save_file
from torch import nn

FIXTURES = Path(__file__).parents[1] / "fixtures"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 4294967296\n" % (
    b"ab" * 32
)


def weights(layers=2, width=4, seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"embed.weight": (10, width)}
    for layer in range(layers):
        shapes |= {f"layers.{layer}.fc.weight": (width, width), f"layers.{layer}.fc.bias": (width,)}
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def torch_bytes(value, legacy=False, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer, _use_new_zipfile_serialization=not legacy, **options)
    return buffer.getvalue()


def torch_file(path, value, **options):
    return write(path, torch_bytes(value, **options))


def safetensors_file(path, tensors, metadata=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: value.contiguous().clone() for name, value in tensors.items()}, path, metadata)
    return path


def raw_safetensors(path, header, data=b""):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    return write(path, struct.pack("<Q", len(text)) + text + data)


def sharded(folder, tensors, count=2, name="model", extension="safetensors"):
    """Gives the index."""
    weight_map = {}
    for number in range(count):
        shard = f"{name}-{number + 1:05}-of-{count:05}.{extension}"
        part = dict(list(tensors.items())[number::count])
        (safetensors_file if extension == "safetensors" else torch_file)(folder / shard, part)
        weight_map |= dict.fromkeys(part, shard)
    size = sum(value.nbytes for value in tensors.values())
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    return write(folder / f"{name}.{extension}.index.json", json.dumps(index))


def onnx_file(path, initializers=(), nodes=(), inputs=(), outputs=(), functions=(), **graph):
    if isinstance(initializers, dict):
        initializers = [numpy_helper.from_array(np.asarray(v), k) for k, v in initializers.items()]
    model = helper.make_model(
        helper.make_graph(nodes, "graph", inputs, outputs, initializers, **graph),
        opset_imports=[helper.make_opsetid("", 21)],
        functions=functions,
    )
    return write(path, model.SerializeToString())


def external_onnx(path, tensors, location):
    model = onnx.load(onnx_file(path, tensors))
    onnx.save(model, path, save_as_external_data=True, location=location, size_threshold=0)
    return path


def declared_external(name, shape, location, **keys):
    tensor = onnx.TensorProto(name=name, dims=shape, data_type=1, data_location=1)
    for key, value in {"location": location, **keys}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def export(module, example, path, dynamo):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module.eval(), (example,), path, dynamo=dynamo, verbose=False)
    return path


def gguf_file(path, tensors, architecture="llama", fields=None, big_endian=False):
    """A tensor is an array, or a pair of its raw bytes and its ggml type."""
    path.parent.mkdir(parents=True, exist_ok=True)
    order = gguf.GGUFEndian.BIG if big_endian else gguf.GGUFEndian.LITTLE
    writer = gguf.GGUFWriter(path, architecture, endianess=order)
    for key, value in (fields or {}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, value in tensors.items():
        data, kind = value if isinstance(value, tuple) else (value, None)
        writer.add_tensor(name, np.array(np.asarray(data), order="C"), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def raw_gguf(rows, data, version=3, keys=()):
    """A row is a name, the stored dimensions, a type id and an offset. A key is encoded already."""
    count = "I" if version == 1 else "Q"
    header = b"GGUF" + struct.pack(f"<I2{count}", version, len(rows), len(keys)) + b"".join(keys)
    for name, dims, kind, offset in rows:
        header += struct.pack(f"<{count}", len(name)) + name.encode()
        header += struct.pack(f"<I{len(dims)}{count}IQ", len(dims), *dims, kind, offset)
    return header + bytes(-len(header) % 32) + data


def zip_bytes(members, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some tests want a name twice
        for name, data in members.items() if isinstance(members, dict) else members:
            archive.writestr(name, data)
    return buffer.getvalue()


def members_of(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def tar_bytes(members, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def nemo_bytes(tensors, mode="w", config="target: nemo.tts.MagpieTTSModel\n", speakers=None):
    members = {"./model_config.yaml": config.encode(), "./model_weights.ckpt": torch_bytes(tensors)}
    if speakers:
        members[f"./{'0' * 32}_speakers.json"] = json.dumps(speakers).encode()
    return tar_bytes(members, mode)


def ancient_tar(values):
    """What torch 0.1 wrote for `{"w": values}`, a float32 matrix."""
    rows, columns = values.shape

    def pickles(*items):
        return b"".join(pickle.dumps(item, 2) for item in items)

    storages = pickles(1, (7, "cpu", torch.FloatStorage)) + struct.pack("<q", values.numel())
    storages += values.numpy().tobytes() + pickles([])
    tensors = pickles(1, (9, 7, torch.FloatTensor))
    tensors += struct.pack("<i4x5q", 2, rows, columns, columns, 1, 0)
    root = b"\x80\x02}U\x01wU\x019Qs."
    return tar_bytes(
        {"sys_info": pickles({}), "pickle": root, "tensors": tensors, "storages": storages}
    )


class Calls:
    """Pickles as a call of `function`."""

    def __init__(self, function, *args):
        self.call = (function, args)

    def __reduce__(self):
        return self.call


def exported_bytes(module, example):
    """A .pt2 of only the members that hold weights."""
    torch.export.save(torch.export.export(module, (example,)), buffer := io.BytesIO())
    members = members_of(buffer.getvalue()).items()
    return zip_bytes({k: v for k, v in members if "/weights/" in k or k.endswith("archive_format")})


def distributed_bytes(state, folder):
    """A distributed checkpoint as one file, in the tar that NeMo puts around it."""
    with warnings.catch_warnings(action="ignore"):
        torch.distributed.checkpoint.save(state, checkpoint_id=folder)
    return tar_bytes(
        {f"./model_weights/{path.name}": path.read_bytes() for path in sorted(folder.iterdir())}
    )


def specimens(folder):
    """One small file of each container, by name."""
    tensors = weights()
    mixed = {
        "state_dict": tensors | {"view": tensors["embed.weight"].T[1:]},
        "args": argparse.Namespace(lr=0.1, path=Path("runs")),
        "array": np.arange(6.0).reshape(2, 3),
        "score": np.float32(1.5),
        "sparse": torch.eye(3).to_sparse(),
        "half": torch.ones(2, dtype=torch.float8_e5m2),
    }
    module = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    with warnings.catch_warnings(action="ignore"):
        quantized = torch.quantize_per_channel(
            torch.ones(2, 2), torch.ones(2), torch.zeros(2), 0, torch.qint8
        )
        torch.jit.save(torch.jit.script(nn.Linear(2, 2)), script := io.BytesIO())
    packed = gguf.quantize(np.ones((1, 32), np.float32), gguf.GGMLQuantizationType.Q8_0)
    graph = [
        helper.make_node("MatMul", ["x", "onnx::MatMul_1"], ["y"], "/fc/MatMul"),
        helper.make_node("Add", ["fc.bias", "y"], ["z"], "/fc/Add"),
        helper.make_node("LSTM", ["z", "onnx::LSTM_2"], ["h"], "/lstm/LSTM"),
        helper.make_node("Constant", [], ["/c"], value_ints=[1, 2]),
    ]
    initializers = [
        numpy_helper.from_array(np.ones((2, 3), np.float32), "onnx::MatMul_1"),
        numpy_helper.from_array(np.ones((1, 4, 3), np.float32), "onnx::LSTM_2"),
        helper.make_tensor("fc.bias", onnx.TensorProto.FLOAT16, [3], [1, 2, 3]),
    ]
    port = helper.make_tensor_value_info("x", 1, ["batch", 2])
    np.save(folder / "array.npy", np.asfortranarray(np.arange(60.0).reshape(6, 10)))
    np.savez(folder / "arrays.npz", **tensors)
    return {
        "flax": Path(shutil.copy(PORTS / "flax/train_state.msgpack", folder)),
        "keras": Path(shutil.copy(PORTS / "keras/convnet.keras", folder)),
        "tflite": Path(shutil.copy(PORTS / "tflite/offsets.tflite", folder)),
        "npy": folder / "array.npy",
        "npz": folder / "arrays.npz",
        "zip": torch_file(folder / "zip.pt", mixed | {"quantized": quantized}),
        "module": torch_file(folder / "module.pt", module),
        "deflated": write(folder / "deflated.pt", zip_bytes(members_of(torch_bytes(tensors)), 8)),
        "script": write(folder / "script.pt", script.getvalue()),
        "legacy": torch_file(folder / "legacy.pt", mixed, legacy=True),
        "pickle": write(folder / "plain.pkl", pickle.dumps({"w": torch.ones(2), "a": np.ones(40)})),
        "tar": write(folder / "ancient.pt", ancient_tar(tensors["embed.weight"])),
        "nemo": write(folder / "model.nemo", nemo_bytes(tensors, speakers={"a": 0})),
        "nemo-gzip": write(folder / "old.nemo", nemo_bytes(tensors, "w:gz")),
        "pt2": write(folder / "model.pt2", exported_bytes(nn.Linear(2, 2), torch.ones(2))),
        "distributed": write(
            folder / "large.nemo",
            distributed_bytes({"model": {"w": torch.ones(2)}, "step": 3}, folder / "parts"),
        ),
        "safetensors": safetensors_file(folder / "model.safetensors", tensors, {"format": "pt"}),
        "onnx": onnx_file(folder / "model.onnx", initializers, graph, [port]),
        "gguf": gguf_file(
            folder / "model.gguf",
            tensors | {"packed": (packed, gguf.GGMLQuantizationType.Q8_0)},
            fields={"tokenizer.ggml.tokens": [f"t{n}" for n in range(40)], "nested": [[1], [2]]},
        ),
    }
