"""The files that Flax, Orbax, Keras and TensorFlow wrote, and the PyTorch models that they port."""

import shutil
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

import ckptscope

PORTS = Path(__file__).parents[1] / "fixtures" / "ports"


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(24, 12)
        layers = (nn.TransformerEncoderLayer(12, 3, 20, batch_first=True) for _ in range(2))
        self.layers = nn.Sequential(*layers)
        self.head = nn.Linear(12, 24)

    def forward(self, ids):
        return self.head(self.layers(self.embed(ids)))


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)
        self.depthwise = nn.Conv2d(4, 8, 3, groups=4)
        self.fc, self.head = nn.Linear(8, 8), nn.Linear(8, 5)

    def forward(self, image):
        features = self.bn(self.conv(image.permute(0, 3, 1, 2))).relu()
        return self.head(self.fc(self.depthwise(features).mean((2, 3))).relu())


def torch_output(model_name, weights):
    """Return what a PyTorch model with a file's weights makes of the input that its ports got."""
    model = {"transformer": Transformer, "convnet": ConvNet}[model_name]().eval()
    model.load_state_dict(load_file(weights))
    with torch.no_grad():
        return model(torch.from_numpy(np.load(PORTS / f"torch/{model_name}-input.npy"))).numpy()


def copy_of(name, folder):
    """Copy a file or a folder. A file's whole folder comes along, for its shards."""
    source = PORTS / name
    if source.is_dir():
        return shutil.copytree(source, folder / source.name)
    return shutil.copytree(source.parent, folder / source.parent.name) / source.name


def expected(name):
    """Return what the framework's loader gave, under the names that ckptscope shows."""
    arrays = np.load(PORTS / f"{name}.npz")
    return {key.removesuffix("/.ATTRIBUTES/VARIABLE_VALUE"): arrays[key] for key in arrays}


def arrays_in(target, dequantize=False):
    with ckptscope.open(target) as checkpoint:
        tensors = checkpoint.manifest.tensors
        names = [own.name for own in tensors if not (dequantize and own.role == "quantization")]
        return {name: checkpoint.read(name, dequantize=dequantize) for name in names}


def assert_equal_arrays(actual, wanted):
    assert actual.keys() == wanted.keys()
    for name, array in wanted.items():
        is_bfloat16 = actual[name].dtype.name == "bfloat16"  # which the .npz has as float32
        np.testing.assert_array_equal(
            actual[name].astype("f4") if is_bfloat16 else actual[name], array, name, strict=True
        )


def fault_codes(target, **options):
    result = ckptscope.check(target, **options)
    assert not result.failures
    findings = [item for own in result.checkpoints for item in own.manifest.findings]
    return {item.code for item in findings if item.severity != "note"}
