"""Builds folders of one quantized layer from the fixtures, and judges what becomes of them."""

import json

import pytest
from builders import FIXTURES, safetensors_file, write
from invariants import codes, message
from safetensors.torch import load_file

import ckptscope

KNOWN = FIXTURES / "quantized"


def checked(target):
    (result,) = ckptscope.check(target).checkpoints
    return result.manifest


def decoded(target, name="fc.weight"):
    with ckptscope.open(target) as checkpoint:
        return checkpoint.read(name, dequantize=True)


def layer(folder, tensors, stated=None, metadata=None):
    """Write one module, `fc`, with a config if anything is `stated`."""
    named = {f"fc.{name}": value for name, value in tensors.items()}
    safetensors_file(folder / "model.safetensors", named, metadata)
    if stated:
        write(folder / "config.json", json.dumps({"quantization_config": stated}))
    return folder


def parts_of(case):
    tensors = load_file(KNOWN / case / "model.safetensors")
    return {name.removeprefix("fc."): value for name, value in tensors.items()}


def stated_in(case):
    (table,) = json.loads((KNOWN / case / "config.json").read_text()).values()
    return table


def assert_named_and_refused(target, words, out):
    manifest = checked(target)
    assert codes(manifest, "error", "warning") == set()
    assert words in message(manifest, "not-checked")
    with pytest.raises(ckptscope.UndecodableError):
        ckptscope.convert(target, out, dequantize=True)
