"""stats, show and check."""

import ml_dtypes
import numpy as np
import pytest
import torch
from builders import (
    FIXTURES,
    raw_safetensors,
    safetensors_file,
    torch_bytes,
    torch_file,
    weights,
    write,
)
from hypothesis import given
from hypothesis import strategies as st
from invariants import codes, message

import ckptscope

NAN, INF = float("nan"), float("inf")
NOISE = torch.randn(2_500_000, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
HARD = {
    "ordinary": NOISE.float(),
    "a large mean": (1e6 + NOISE).float(),
    "a huge mean": 1e12 + NOISE * 1e-2,
    "near float32's top": (NOISE * 5e37).float(),
    "near float32's bottom": (NOISE * 1e-42).float(),
    "a drifting mean": torch.linspace(0, 1e4, len(NOISE)),
    "bfloat16": NOISE.bfloat16(),
    "float16": NOISE.half(),
    "float8": NOISE.to(torch.float8_e4m3fn),
    "integers": (NOISE * 1e15).long(),
    "bool": NOISE > 1,
    "transposed": NOISE.float().reshape(2500, 1000).T[::2],
    "non-finite": torch.tensor([NAN, INF, -INF, 0.0, -0.0, 3.0]),
}


@pytest.mark.parametrize("name", HARD)
def test_stats_agree_with_float64(tmp_path, name):
    stats = ckptscope.stats(torch_file(tmp_path / "a.pt", {"w": HARD[name]})).tensors["w"].stats
    wide = HARD[name].double().numpy()
    finite = wide[np.isfinite(wide)]
    assert (stats.nan, stats.inf, stats.zeros) == (
        np.isnan(wide).sum(),
        np.isinf(wide).sum(),
        (wide == 0).sum(),
    )
    assert (stats.min, stats.max) == (finite.min(), finite.max())
    assert stats.mean == pytest.approx(finite.mean(), rel=1e-11, abs=0)
    assert stats.std == pytest.approx(
        finite.std(), rel=1e-3 if name == "a huge mean" else 1e-10, abs=0
    )


def test_stats_at_the_edges(tmp_path, run):
    state = {
        "top": torch.tensor([1.7e308, -1.7e308], dtype=torch.float64),
        "complex": torch.tensor([3 + 4j]),
        "nothing": torch.ones(2, 0),
        "all nan": torch.full([2], NAN),
    }
    outcome = run("stats", torch_file(tmp_path / "a.pt", state), "--json", "--histogram")
    top, magnitude, nothing, nan = (t["stats"] for t in outcome.json["checkpoints"][0]["tensors"])
    assert (outcome.code, top["mean"], top["std"], magnitude["max"]) == (
        0,
        0,
        pytest.approx(1.7e308),
        5,
    )
    assert (nothing["mean"], nan["min"], nan["nan"]) == (None, None, 2)


def test_groups_and_histograms(tmp_path, run):
    state = weights(layers=3, width=20)
    path = safetensors_file(tmp_path / "a.safetensors", state)
    groups = run("stats", path, "--collapse", "--histogram", "--json").json["checkpoints"][0][
        "groups"
    ]
    (stats,) = (group["stats"] for group in groups if group["pattern"] == "layers.{i}.fc.weight")
    pooled = torch.stack([state[f"layers.{n}.fc.weight"] for n in range(3)]).double().numpy()
    assert (stats["mean"], stats["std"]) == pytest.approx((pooled.mean(), pooled.std()))
    assert stats["histogram"] == np.histogram(pooled, 24)[0].tolist()
    assert "█" in run("stats", path, "--histogram").out


def test_sub_byte_safetensors(tmp_path):
    header = {
        "four": {"dtype": "F4", "shape": [2], "data_offsets": [0, 1]},
        "six": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [1, 4]},
    }
    six = sum(code << 6 * place for place, code in enumerate([1, 8, 31, 40])).to_bytes(3, "little")
    with ckptscope.open(
        raw_safetensors(tmp_path / "a.safetensors", header, b"\xf1" + six)
    ) as checkpoint:
        assert checkpoint.read("four").dtype == ml_dtypes.float4_e2m1fn
        assert checkpoint.read("four").astype(float).tolist() == [0.5, -6]
        assert checkpoint.read("six").astype(float).tolist() == [0.125, 1, 7.5, -1]


bounds = st.none() | st.integers(-7, 7)
axes = st.integers(-3, 2) | st.builds(slice, bounds, bounds, st.sampled_from([None, 2, -1, -3]))


@given(st.lists(axes, min_size=1, max_size=3))
def test_slices_are_numpys(tmp_path, index):
    tensor = torch.arange(90.0).reshape(5, 6, 3).permute(2, 0, 1)
    text = ",".join(str(i) if isinstance(i, int) else f"{i.start}:{i.stop}:{i.step}" for i in index)
    excerpt = ckptscope.show(
        torch_file(tmp_path / "a.pt", {"w": tensor}), "w", slice=text.replace("None", "")
    )
    np.testing.assert_array_equal(excerpt.values, tensor.numpy()[tuple(index)], strict=True)


def test_show_abridges_as_numpy_does(tmp_path, run):
    tensor = torch.randn(40, 5, 30)
    path = safetensors_file(tmp_path / "a.safetensors", {"w": tensor, "scalar": torch.tensor(NAN)})
    assert (
        run("show", path, "w").out.partition("\n")[2] == np.array2string(tensor.numpy(), 100) + "\n"
    )
    assert run("show", path, "scalar", "--json").json["values"] == "NaN"
    for mistake in (
        ["ww"],
        ["w", "--slice", "40"],
        ["w", "--slice", "a:b"],
        ["w", "--slice", "0,0,0,0"],
    ):
        assert run("show", path, *mistake).code == 2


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
    assert (checked(path).verdict, checked(path, quick=True).verdict) == ("fail", "pass")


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
    assert (found.code, found.tensors) == ("checksum-mismatch", ("layers.1.fc.bias",))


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
    assert checked(path).manifest.findings[0][::4] == ("all-zero", ("a.weight",))
    assert (run("check", path).code, run("check", path, "--strict").code) == (0, 1)


@pytest.mark.parametrize("name", ["model.safetensors", "llm.gguf"])
def test_a_zero_filled_tail(tmp_path, name):
    data = (FIXTURES / name).read_bytes()
    manifest = checked(write(tmp_path / name, data[:-900] + bytes(900))).manifest
    assert codes(manifest, "warning", "error") == {"all-zero"}
    assert "of zeros" in message(manifest, "all-zero")


@pytest.mark.parametrize(("zeros", "verdict"), [(1000, "warn"), (4096, "pass")])
def test_a_norm_may_be_all_zeros_but_not_end_in_them(tmp_path, zeros, verdict):
    data = safetensors_file(tmp_path / "a", {"norm.weight": torch.full([1024], 1.1)}).read_bytes()
    assert checked(write(tmp_path / "a", data[:-zeros] + bytes(zeros))).verdict == verdict


def test_check_gives_a_verdict_for_each_file(run):
    outcome = run("check", FIXTURES / "broken", FIXTURES / "model.onnx")
    verdicts = [line.split()[0] for line in outcome.out.splitlines() if line[:1].isupper()]
    assert (outcome.code, verdicts) == (1, ["FAIL", "FAIL", "PASS"])
    assert "not checked" in outcome.out


def test_the_number_of_threads_changes_nothing(tmp_path):
    path = torch_file(tmp_path / "a.pt", {"w": HARD["ordinary"]})
    one, many = (ckptscope.stats(path, session=ckptscope.Session(jobs=n)).tensors for n in (1, 5))
    assert one == many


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
        return codes(checked(path).manifest, "warning", "error")

    assert (mxfp4(7, 127), mxfp4(7, 255), mxfp4(0, 0)) == (set(), {"non-finite"}, {"all-zero"})
    zeroed = {"mask_decoder.fc.weight": torch.zeros(9, 9)}
    assert checked(safetensors_file(tmp_path / "b.safetensors", zeroed)).verdict == "warn"
