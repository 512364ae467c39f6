import numpy as np
import pytest
import torch
from builders import (
    FIXTURES,
    gguf_file,
    onnx_file,
    safetensors_file,
    torch_bytes,
    torch_file,
    weights,
    write,
)
from invariants import faults, message, rules

import ckptscope

NAN, INF = float("nan"), float("inf")
NON_FINITE = {("finite-values", "non-finite")}
HOLE = {("no-holes", "all-zero")}


def checked(path, **options):
    (result,) = ckptscope.check(path, **options).checkpoints
    return result


@pytest.mark.parametrize(
    "dtype", ["float16", "bfloat16", "float32", "float64", "float8_e5m2", "complex64"]
)
@pytest.mark.parametrize(
    ("value", "counts"),
    [
        (NAN, "1 NaN and 0 Inf"),
        (-NAN, "1 NaN and 0 Inf"),
        (-INF, "0 NaN and 1 Inf"),
        (INF, "0 NaN and 1 Inf"),
    ],
)
def test_one_bad_value_in_the_optimizer_fails_the_check(tmp_path, dtype, value, counts):
    moment = torch.ones(700_000)
    moment[-1] = value
    state = {"model": weights(), "optimizer": {"exp_avg": moment.to(getattr(torch, dtype))}}
    path = torch_file(tmp_path / "a.pt", state)
    assert f"optimizer.exp_avg has {counts}" in message(checked(path).manifest, "non-finite")
    assert faults(path) == NON_FINITE


def test_quick_says_that_it_read_no_values():
    result = checked(FIXTURES / "broken/nan.safetensors", quick=True)
    assert result.verdict == "pass"
    assert ("values-read", "not-checked") in rules(result.manifest)


def test_a_rule_that_failed_is_not_listed_as_checked():
    assert "NaN" not in " ".join(checked(FIXTURES / "broken/nan.safetensors").checked)


def test_a_finding_has_its_rule_in_json(run):
    (listed,) = run("check", FIXTURES / "broken/nan.safetensors", "--json").json["checkpoints"]
    assert listed["findings"][0]["rule"] == "finite-values"


def test_the_path_is_shown_once(run):
    assert run("check", FIXTURES / "broken/nan.safetensors").out.count("nan.safetensors") == 1


def test_the_rules_on_values_share_one_pass(tmp_path, bytes_read):
    path = torch_file(tmp_path / "a.pt", weights(width=1000))
    checked(path)
    assert sum(bytes_read) < 1.2 * path.stat().st_size


def test_infinities_by_design_pass_and_nan_in_their_place_does_not(tmp_path):
    def state(value):
        best = {"best_model_score": torch.tensor(value), "kth_value": torch.tensor(value)}
        masks = {
            "attn.causal_mask": torch.full((4, 4), -value),
            "attn_mask": torch.full((4, 4), -value),
        }
        return {
            "state_dict": weights() | masks,
            "callbacks": {"ModelCheckpoint{'mode': 'min'}": best},
        }

    assert checked(torch_file(tmp_path / "a.ckpt", state(INF))).verdict == "pass"
    assert checked(torch_file(tmp_path / "a.ckpt", state(NAN))).verdict == "fail"
    assert (
        checked(torch_file(tmp_path / "a.ckpt", {"mask_head.weight": torch.tensor([INF])})).verdict
        == "fail"
    )


def test_a_flipped_bit_is_traced_to_its_tensor(tmp_path):
    data = bytearray(torch_bytes(weights()))
    data[data.index(weights()["layers.1.fc.bias"].numpy().tobytes())] ^= 1
    (found,) = (
        item
        for item in checked(write(tmp_path / "a.pt", bytes(data))).manifest.findings
        if item.severity == "error"
    )
    assert (found.rule, found.code) == ("zip-crcs", "checksum-mismatch")
    assert found.tensors == ("layers.1.fc.bias",)


def test_unrecorded_crcs_are_not_checked(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        result = checked(torch_file(tmp_path / "a.pt", weights()))
    finally:
        torch.serialization.set_crc32_options(True)
    assert result.verdict == "pass"
    assert any("without CRC" in text for text in result.not_checked)
    assert not any("CRC" in text for text in result.checked)


def test_zeros_that_are_normal(tmp_path):
    names = [
        "q.lora_B.weight",
        "q.lora_up.weight",
        "zero_convs.0.0.weight",
        "controlnet_down_blocks.0.weight",
    ]
    state = {name: torch.zeros(32, 32) for name in names}
    state |= {"z.bias": torch.zeros(999), "z.ids": torch.zeros(32, 32, dtype=torch.int8)}
    assert checked(safetensors_file(tmp_path / "a.safetensors", state)).verdict == "pass"
    padded = torch.cat([torch.randn(500, 32), torch.zeros(12, 32)])
    assert (
        checked(safetensors_file(tmp_path / "b.safetensors", {"wte.weight": padded})).verdict
        == "pass"
    )


def test_a_zeroed_matrix_warns_and_strict_fails(tmp_path, run):
    path = safetensors_file(tmp_path / "a.safetensors", weights() | {"a.weight": torch.zeros(4, 4)})
    assert faults(path) == {("nonzero-weights", "all-zero")}
    assert checked(path).manifest.findings[0].tensors == ("a.weight",)
    assert run("check", path).code == 0
    assert run("check", path, "--strict").code == 1


@pytest.mark.parametrize("name", ["model.safetensors", "llm.gguf"])
def test_a_zero_filled_tail(tmp_path, name):
    data = (FIXTURES / name).read_bytes()
    manifest = checked(write(tmp_path / name, data[:-900] + bytes(900))).manifest
    assert rules(manifest, "warning", "error") == HOLE
    assert "of zeros" in message(manifest, "all-zero")


@pytest.mark.parametrize(("zeros", "verdict"), [(1000, "warn"), (4096, "pass")])
def test_a_norm_may_be_all_zeros_but_not_end_in_them(tmp_path, zeros, verdict):
    data = safetensors_file(tmp_path / "a", {"norm.weight": torch.full([1024], 1.1)}).read_bytes()
    assert checked(write(tmp_path / "a", data[:-zeros] + bytes(zeros))).verdict == verdict


def test_check_gives_a_verdict_for_each_file(run):
    outcome = run("check", FIXTURES / "broken", FIXTURES / "model.onnx")
    verdicts = [line.split()[0] for line in outcome.out.splitlines() if line[:4].isupper()]
    assert outcome.code == 1
    assert verdicts == ["FAIL", "FAIL", "PASS"]


@pytest.mark.parametrize(
    ("name", "shape", "verdict"),
    [
        ("message_hub.log_scalars.grad_norm._log_history", [5], "pass"),
        ("min_val_loss", [], "pass"),
        ("attn.mask_matrix", [4, 4], "pass"),
        ("best_models.fc.weight", [4, 4], "fail"),
        ("rel_pos_bias", [2, 4, 4], "fail"),
        ("bn.running_var", [4], "fail"),
        ("mask_token", [4], "fail"),
        ("head.mask_proj", [4, 4], "fail"),
        ("codebook.embed", [8, 4], "fail"),
        ("val_loss_min", [], "pass"),
        ("q_proj.input_max", [], "pass"),
    ],
)
def test_where_an_infinity_belongs(tmp_path, name, shape, verdict):
    assert checked(torch_file(tmp_path / "a.pt", {name: torch.full(shape, INF)})).verdict == verdict


def test_packed_weights_and_their_scales(tmp_path):
    def mxfp4(block, scale):
        tensors = {"z_blocks": torch.full([8, 4, 16], block), "z_scales": torch.full([8, 4], scale)}
        path = safetensors_file(
            tmp_path / "a.safetensors", {k: v.byte() for k, v in tensors.items()}
        )
        return faults(path)

    assert not mxfp4(7, 127)
    assert mxfp4(7, 255) == NON_FINITE
    assert mxfp4(7, 254) == {("finite-scales", "non-finite")}
    assert mxfp4(0, 0) == HOLE | {("nonzero-scales", "all-zero")}


def test_a_zeroed_matrix_in_a_mask_decoder(tmp_path):
    zeroed = {"mask_decoder.fc.weight": torch.zeros(9, 9)}
    assert checked(safetensors_file(tmp_path / "b.safetensors", zeroed)).verdict == "warn"


def with_hole(path, start, length):
    data = bytearray(path.read_bytes())
    data[start : start + length] = bytes(length)
    return write(path, data)


@pytest.mark.parametrize("save", [safetensors_file, onnx_file, gguf_file])
@pytest.mark.parametrize("start", [1 << 20, 1_234_567, 3_900_001])
def test_a_run_of_zeros_in_mid_file(tmp_path, save, start):
    path = with_hole(save(tmp_path / "a", weights(width=1000)), start, 1 << 17)
    (checked,) = ckptscope.check(path).checkpoints
    assert checked.verdict == "warn" or not checked.manifest.ok  # in ONNX it may hit a header
    assert checked.verdict == "fail" or "128.0 KiB of zeros" in message(
        checked.manifest, "all-zero"
    )


def test_a_run_of_zeros_in_packed_integers(tmp_path):
    layer = {
        "fc.qweight": torch.randint(1 << 30, (256, 1024), dtype=torch.int32),
        "fc.qzeros": torch.ones(16, 128, dtype=torch.int32),
        "fc.scales": torch.ones(16, 1024),
    }
    path = with_hole(safetensors_file(tmp_path / "a.safetensors", layer), 300_000, 200_000)
    assert faults(path) == HOLE


def test_scales_that_are_absent(tmp_path):
    codes = {"fc.qweight": torch.ones(8, 8, dtype=torch.int32)}
    zeros = {"fc.qzeros": torch.ones(1, 1, dtype=torch.int32)}
    path = safetensors_file(tmp_path / "a.safetensors", codes | zeros)
    assert faults(path) == {("quantized-parts", "missing-scale")}


def test_scales_that_are_all_zero(tmp_path):
    layer = {
        "fc.weight": torch.ones(8, 8).to(torch.float8_e4m3fn),
        "fc.weight_scale": torch.zeros(()),
    }
    path = safetensors_file(tmp_path / "a.safetensors", layer)
    assert faults(path) == {("nonzero-scales", "all-zero")}


def test_pruned_weights_and_a_padded_vocabulary_have_no_hole(tmp_path):
    generator = torch.Generator().manual_seed(0)
    state = {
        name: torch.randn(1024, 512, generator=generator)
        for name in ("a.embed.weight", "rows.weight", "both.weight", "sparse.weight")
    }
    state["a.embed.weight"][-200:] = 0
    state["rows.weight"][100:700] = 0
    state["both.weight"][:300] = state["both.weight"][:, :200] = state["both.weight"][:, -50:] = 0
    state["sparse.weight"] *= torch.rand(1024, 512, generator=generator) < 0.01
    state["sparse.weight"][500:800] = 0
    assert ckptscope.check(safetensors_file(tmp_path / "a.safetensors", state), strict=True).ok


@pytest.mark.parametrize("wrap", [lambda state: state, lambda state: {"state_dict": state}])
def test_nan_in_a_parameter_called_history(tmp_path, wrap):
    state = weights() | {"encoder.history": torch.full((3,), torch.nan)}
    assert faults(torch_file(tmp_path / "a.pt", wrap(state))) == NON_FINITE


def test_bounds_and_scores_may_be_infinite(tmp_path):
    space = {"low": -np.full(4, np.inf), "high": np.full(4, np.inf)}
    state = {"model": weights(), "val_loss": torch.tensor(torch.inf), "observation_space": space}
    assert ckptscope.check(torch_file(tmp_path / "a.pt", state)).ok


def test_an_overflow_in_float16_is_not_blamed_on_divergence(tmp_path):
    path = torch_file(tmp_path / "a.pt", {"bn.running_var": torch.tensor([1, 3e5]).half()})
    assert "65,504" in message(ckptscope.check(path).checkpoints[0].manifest, "non-finite")
