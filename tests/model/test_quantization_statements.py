"""Every statement of a quantization counts, wherever it stands, and they must agree."""

import json

import numpy as np
import pytest
import torch
from builders import safetensors_file, write
from invariants import message
from quantized import KNOWN, assert_named_and_refused, checked, decoded, layer, parts_of, stated_in

import ckptscope

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
NEW = {"quant_method": "hadamard"}


def folder_with(folder, case, config, files=None, metadata=None):
    layer(folder, parts_of(case), metadata=metadata)
    for name, document in {"config.json": config, **(files or {})}.items():
        write(folder / name, json.dumps(document))
    return folder


def stated_twice(folder, case, in_config, in_file):
    config = {"quantization_config": GPTQ | in_config}
    return folder_with(folder, case, config, {"quantize_config.json": GPTQ | in_file})


def stated_once(folder, case, option, place):
    if place == "config":
        return stated_twice(folder, case, option, {})
    return stated_twice(folder, case, {}, option)


def assert_decodes_as_its_library(folder, case):
    np.testing.assert_allclose(decoded(folder), np.load(KNOWN / case / "expected.npy"), atol=1e-7)


@pytest.mark.parametrize("place", ["config", "file"])
class TestAnOptionInOnlyOnePlace:
    @pytest.mark.parametrize("key", ["checkpoint_format", "format"])
    def test_gives_the_version(self, tmp_path, place, key):
        folder = stated_once(tmp_path, "gptq-v2", {key: "gptq_v2"}, place)
        assert_decodes_as_its_library(folder, "gptq-v2")

    def test_is_refused_if_unknown(self, tmp_path, place, out):
        folder = stated_once(tmp_path / "a", "gptq-4", {"format": "gptq_p"}, place)
        assert_named_and_refused(folder, "gptq_p", out)

    def test_asks_for_group_indexes(self, tmp_path, place):
        folder = stated_once(tmp_path, "gptq-reordered", {"desc_act": True}, place)
        tensors = parts_of("gptq-reordered")
        del tensors["g_idx"]
        assert "g_idx" in message(checked(layer(folder, tensors)), "missing-scale")


@pytest.mark.parametrize(
    ("in_config", "in_file", "words"),
    [
        ({"checkpoint_format": "gptq"}, {"checkpoint_format": "gptq_v2"}, '"gptq_v2"'),
        ({"checkpoint_format": "gptq"}, {"format": "gptq_v2"}, '"gptq_v2"'),
        ({"checkpoint_format": "gptq", "format": "gptq_v2"}, {}, '"gptq_v2"'),
        ({"desc_act": False}, {"desc_act": True}, "desc_act = true"),
        ({}, {"group_size": 64}, "quantize_config.json (group_size = 32 and group_size = 64)"),
        ({"dynamic": {"fc": {"bits": 4}}}, {"dynamic": {"fc": {"bits": 8}}}, "bits = 8"),
        ({}, {"quant_method": "awq"}, "the methods gptq and awq"),
    ],
)
def test_a_conflict_is_refused_by_name(tmp_path, out, in_config, in_file, words):
    folder = stated_twice(tmp_path / "a", "gptq-v2", in_config, in_file)
    assert_named_and_refused(folder, words, out)


@pytest.mark.parametrize(
    ("in_config", "in_file"),
    [
        ({"damp_percent": 0.1}, {"damp_percent": 0.01, "model_file_base_name": "model"}),
        ({"format": "GPTQ"}, {"checkpoint_format": "gptq"}),
        ({"desc_act": None}, {"desc_act": False}),
        ({"desc_act": False}, {"desc_act": None}),
        ({"dynamic": {"a": {"bits": 8}}}, {"dynamic": {"b": {"bits": 2}}}),
    ],
)
def test_a_harmless_difference_is_no_conflict(tmp_path, in_config, in_file):
    assert_decodes_as_its_library(stated_twice(tmp_path, "gptq-4", in_config, in_file), "gptq-4")


def test_autoawq_has_other_names_in_its_own_file(tmp_path):
    own = {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}
    config = {"quantization_config": stated_in("awq")}
    folder = folder_with(tmp_path, "awq", config, {"quant_config.json": own})
    assert_decodes_as_its_library(folder, "awq")


def test_a_file_implies_its_method(tmp_path):
    files = {"quantize_config.json": {"bits": 4, "group_size": 32}}
    assert_decodes_as_its_library(folder_with(tmp_path, "gptq-4", {}, files), "gptq-4")


def test_a_file_that_cannot_be_read_stops_dequantizing(tmp_path, out):
    folder = stated_twice(tmp_path / "a", "gptq-v2", {}, {})
    write(folder / "quantize_config.json", '{"format": "gptq_v2",}')
    with pytest.raises(ckptscope.CkptscopeError, match=r"quantize_config\.json"):
        ckptscope.convert(folder, out, dequantize=True)


PLACES = {
    "header": {"metadata": {"quantization_config": json.dumps(NEW)}},
    "header-as-a-word": {"metadata": {"quant_method": "hadamard"}},
    "header-cut-short": {"metadata": {"quantization_config": '{"hadamard'}},
    "file": {"files": {"quantization_config.json": NEW}},
    "key-of-mlx": {"config": {"quantization": NEW | {"bits": 4, "group_size": 32}}},
    "key-of-mlx-as-a-word": {"config": {"quantization": "hadamard"}},
    "key-of-mlx-as-an-option": {"config": {"quantization": {"rotation": "hadamard"}}},
    "older-key": {"config": {"compression_config": NEW}},
    "two-levels-down": {"config": {"a_config": {"text_config": {"quantization_config": NEW}}}},
    "part-of-any-name": {"config": {"decoder": {"quantization_config": NEW}}},
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("case", ["gptq-4", "fp8-blocks", "mlx-4"])
@pytest.mark.parametrize("has_known_statement", [True, False])
def test_an_unknown_method_is_refused_anywhere(tmp_path, out, place, case, has_known_statement):
    config = {}
    if has_known_statement:
        config = json.loads((KNOWN / case / "config.json").read_text())
    where = dict(PLACES[place])
    folder = folder_with(tmp_path / "a", case, config | where.pop("config", {}), **where)
    assert_named_and_refused(folder, "hadamard", out)


def test_mlx_may_leave_the_statement_of_its_source(tmp_path):
    source = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    config = {"quantization": stated_in("mlx-4"), "text_config": source}
    assert_decodes_as_its_library(folder_with(tmp_path, "mlx-4", config), "mlx-4")


def test_each_part_has_its_own_statement(tmp_path):
    cases = {"a": "gptq-v2", "b": "fp8-blocks"}
    tensors, parts = {}, {}
    for part, case in cases.items():
        tensors |= {f"outer.{part}.fc.{name}": value for name, value in parts_of(case).items()}
        parts[f"{part}_config"] = {"quantization_config": stated_in(case)}
    safetensors_file(tmp_path / "model.safetensors", tensors)
    write(tmp_path / "config.json", json.dumps({"outer_config": parts}))
    for part, case in cases.items():
        values = decoded(tmp_path, f"outer.{part}.fc.weight")
        np.testing.assert_array_equal(values, decoded(KNOWN / case))


def test_a_part_also_has_the_statement_around_it(tmp_path):
    config = {
        "quantization_config": {"checkpoint_format": "gptq_v2"},
        "fc_config": {"quantization_config": GPTQ},
    }
    assert_decodes_as_its_library(folder_with(tmp_path, "gptq-v2", config), "gptq-v2")


def test_a_model_of_floats_may_quantize_something_else(tmp_path):
    layer(tmp_path, {"weight": torch.randn(8, 8), "scale": torch.ones(8)})
    write(tmp_path / "config.json", json.dumps({"quantization": {"codebooks": 4}}))
    assert "decode" not in message(checked(tmp_path), "not-checked")


def test_equal_bytes_under_conflicts_that_differ_are_not_called_equal(tmp_path):
    a = stated_twice(tmp_path / "a", "gptq-4", {}, {"bits": 2})
    b = stated_twice(tmp_path / "b", "gptq-4", {}, {"bits": 8})
    assert [pair.status for pair in ckptscope.diff(a, b).pairs] == ["not-checked"]
