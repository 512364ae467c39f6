"""`diff` of a PyTorch model and its port to Flax, Keras or TFLite, and the map that it writes."""

import re

import numpy as np
import pytest
import torch
from ports import PORTS, arrays_in, assert_equal_arrays, torch_output
from safetensors.numpy import load_file, save_file

import ckptscope

PORTED = [
    ("transformer", "flax/transformer.msgpack"),
    ("transformer", "orbax/transformer"),
    ("transformer", "keras/transformer.keras"),
    ("convnet", "flax/convnet.msgpack"),
    ("convnet", "keras/convnet.keras"),
    ("convnet", "keras/convnet.h5"),
    ("convnet", "tensorflow/saved_model"),
]


def original(model):
    return PORTS / f"torch/{model}.safetensors"


def saved(arrays, path):
    save_file({name: np.array(array, order="C") for name, array in arrays.items()}, path)
    return path


def under_other_names(model, folder):
    """Save a PyTorch model with its modules' names spelled backwards, so that only values pair."""

    def backwards(name):
        return re.sub(r"[a-z_]+(?=.*\.)", lambda word: word[0][::-1], name)

    arrays = {backwards(name): array for name, array in load_file(original(model)).items()}
    return saved(arrays, folder / "renamed.safetensors")


def assert_map_leads(source, target, folder):
    """The two are equivalent, and the map that `diff` writes makes the target of the source."""
    (folder / "found.map").unlink(missing_ok=True)
    found = ckptscope.diff(source, target, by_content=True, write_map=folder / "found.map")
    assert found.verdict == "equivalent"
    output = folder / "converted.safetensors"
    ckptscope.convert(source, output, name_map=folder / "found.map", force=True)
    arrays, wanted = (
        {name: array for name, array in arrays_in(own).items() if "num_batches" not in name}
        for own in (output, target)
    )
    assert_equal_arrays(arrays, wanted)
    return output


@pytest.mark.parametrize("framework", ["flax", "keras"])
@pytest.mark.parametrize("model", ["transformer", "convnet"])
def test_the_ports_compute_what_pytorch_does(model, framework):
    theirs = np.load(PORTS / f"{framework}/{model}-output.npy")
    np.testing.assert_allclose(torch_output(model, original(model)), theirs, atol=1e-5)


@pytest.mark.parametrize(("model", "port"), PORTED)
def test_a_port_with_the_same_layers_pairs_by_convention(model, port):
    for a, b in ((original(model), PORTS / port), (PORTS / port, original(model))):
        assert ckptscope.diff(a, b).verdict == "equivalent"
        assert ckptscope.diff(a, b, structure=True).verdict == "equivalent"


@pytest.mark.parametrize(("model", "port"), PORTED)
def test_the_map_leads_both_ways(model, port, tmp_path):
    assert_map_leads(original(model), PORTS / port, tmp_path)
    output = assert_map_leads(PORTS / port, original(model), tmp_path)
    np.testing.assert_array_equal(torch_output(model, output), torch_output(model, original(model)))


@pytest.mark.parametrize(("model", "port"), PORTED)
def test_a_port_with_other_names_pairs_by_content(model, port, tmp_path):
    renamed = under_other_names(model, tmp_path)
    assert ckptscope.diff(renamed, PORTS / port).verdict == "different"
    assert_map_leads(renamed, PORTS / port, tmp_path)
    assert_map_leads(PORTS / port, renamed, tmp_path)


@pytest.mark.parametrize("port", ["flax/transformer.msgpack", "keras/transformer.keras"])
def test_fresh_biases_and_norms_follow_their_layers(port, tmp_path):
    def fresh(source, path):
        arrays = arrays_in(source)
        for name, array in arrays.items():
            if re.search(r"bias|beta|norm|mron", name):
                arrays[name] = np.full_like(array, not name.endswith(("bias", "beta")))
        return saved(arrays, path)

    a = fresh(under_other_names("transformer", tmp_path), tmp_path / "a.safetensors")
    b = fresh(PORTS / port, tmp_path / "b.safetensors")
    assert_map_leads(a, b, tmp_path)
    assert_map_leads(b, a, tmp_path)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("flax/transformer.msgpack", "keras/transformer.keras"),
        ("flax/convnet.msgpack", "keras/convnet.keras"),
        ("keras/transformer.keras", "tflite/transformer.tflite"),
        ("torch/transformer.safetensors", "tflite/transformer.tflite"),
        ("keras/convnet.keras", "tflite/convnet.tflite"),
        ("tflite/convnet.tflite", "torch/convnet.safetensors"),
    ],
)
def test_any_two_frameworks(a, b):
    assert ckptscope.diff(PORTS / a, PORTS / b).verdict == "equivalent"


def test_a_quantized_tflite_is_near_its_source():
    a, b = PORTS / "keras/convnet.keras", PORTS / "tflite/int8.tflite"
    assert ckptscope.diff(a, b).verdict == "different"
    assert ckptscope.diff(a, b, tolerance=0.01).verdict == "equivalent"


@pytest.mark.parametrize("port", ["flax/convnet.msgpack", "keras/convnet.keras"])
def test_a_square_kernel_that_was_not_transposed_differs(port, tmp_path):
    arrays = load_file(original("convnet"))
    arrays["fc.weight"] = arrays["fc.weight"].T
    found = ckptscope.diff(saved(arrays, tmp_path / "a.safetensors"), PORTS / port)
    assert [pair.a for pair in found.pairs if pair.status != "same"] == ["fc.weight"]
    assert any(cause.endswith("check how they were ported") for cause in found.causes)


def test_a_changed_projection_stays_paired_with_the_others(tmp_path):
    arrays = load_file(original("transformer"))
    arrays["layers.1.self_attn.in_proj_weight"][15] += 1
    changed = saved(arrays, tmp_path / "a.safetensors")
    found = ckptscope.diff(changed, PORTS / "flax/transformer.msgpack", by_content=True)
    assert len(found.pairs) == 35
    changed = [pair.b for pair in found.pairs if pair.status != "same"]
    assert changed == ["layers_1.self_attn.key.kernel"]


# Layouts that only values reveal.

HEADS, HEAD_SIZE, WIDTH = 6, 4, 10


def projections(kv_heads):
    torch.manual_seed(0)
    rows = [HEAD_SIZE * heads for heads in (HEADS, kv_heads, kv_heads)]
    return [torch.randn(count, WIDTH).bfloat16().float().numpy() for count in rows]


def fused(parts, groups=1):
    by_group = [part.reshape(groups, -1, *part.shape[1:]) for part in parts]
    return np.concatenate(by_group, 1).reshape(-1, *parts[0].shape[1:])


def attention(layout, kv_heads):
    weights = projections(kv_heads)
    biases = [np.zeros(len(weight), "f4") for weight in weights]
    if layout in ("fused", "interleaved"):
        groups = 1 if layout == "fused" else kv_heads
        return {"qkv.weight": fused(weights, groups), "qkv.bias": fused(biases, groups)}
    if layout == "interleaved kernel":
        return {"in.kernel": fused(weights, kv_heads).T, "in.bias": fused(biases, kv_heads)}
    arrays = {}
    for role, weight, bias in zip("qkv", weights, biases, strict=True):
        if layout == "apart":
            arrays |= {f"{role}_proj.weight": weight, f"{role}_proj.bias": bias}
        else:
            arrays[f"{role}.kernel"] = weight.T.reshape(WIDTH, -1, HEAD_SIZE)
            arrays[f"{role}.bias"] = bias.reshape(-1, HEAD_SIZE)
    return arrays


@pytest.mark.parametrize("kv_heads", [HEADS, 2])
@pytest.mark.parametrize(
    "layouts",
    [
        ("fused", "interleaved"),
        ("fused", "interleaved kernel"),
        ("fused", "by head"),
        ("interleaved", "apart"),
        ("interleaved", "by head"),
        ("interleaved kernel", "apart"),
        ("apart", "by head"),
    ],
    ids=" and ".join,
)
def test_the_layouts_of_attention(layouts, kv_heads, tmp_path):
    a, b = (saved(attention(own, kv_heads), tmp_path / f"{own}.safetensors") for own in layouts)
    assert_map_leads(a, b, tmp_path)
    assert_map_leads(b, a, tmp_path)


def test_a_dense_layer_after_an_image_that_is_flattened_by_channel(tmp_path):
    weight = np.random.default_rng(0).normal(size=(7, 4, 3, 5)).astype("f4")
    a = saved({"fc.weight": weight.reshape(7, -1)}, tmp_path / "a.safetensors")
    kernel = weight.transpose(2, 3, 1, 0).reshape(-1, 7)
    b = saved({"fc.kernel": kernel}, tmp_path / "b.safetensors")
    assert ckptscope.diff(a, b).verdict == "different"
    assert_map_leads(a, b, tmp_path)
    assert_map_leads(b, a, tmp_path)


def test_rows_in_no_regular_order_differ(tmp_path):
    weight = fused(projections(2))
    shuffled = weight[[0, 2, 1, *range(3, len(weight))]]
    a, b = saved({"w": weight}, tmp_path / "a.st"), saved({"w": shuffled}, tmp_path / "b.st")
    assert ckptscope.diff(a, b, by_content=True).verdict == "different"


def test_the_random_keys_of_dropout_are_no_difference(tmp_path):
    port = PORTS / "orbax/nnx"
    arrays = {name: array for name, array in arrays_in(port).items() if "rngs" not in name}
    assert ckptscope.diff(saved(arrays, tmp_path / "a.safetensors"), port).verdict == "identical"
    with ckptscope.open(port, all=True) as checkpoint:
        assert any("rngs" in tensor.name for tensor in checkpoint.manifest.tensors)


def test_keras_3s_private_attribute_is_a_kernel(tmp_path):
    weight = np.arange(4, dtype="f4").reshape(2, 2)
    a = saved({"fc.weight": weight, "head.weight": -weight}, tmp_path / "a.safetensors")
    b = saved({"fc/_kernel": weight.T, "head/kernel": -weight.T}, tmp_path / "b.safetensors")
    assert ckptscope.diff(a, b).verdict == "equivalent"
