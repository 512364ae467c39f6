"""Casts that turn values to zero, as torch makes them."""

import pytest
import torch
from builders import torch_file

import ckptscope


def beside_an_outlier(small, count=1000):
    """Return `count` values of the size `small`, and one that makes up nearly all the length."""
    return torch.cat([torch.tensor([400.0]), torch.full((count,), small)])


@pytest.mark.parametrize(
    ("dtype", "small"),
    [(torch.float8_e4m3fn, 5e-4), (torch.float8_e5m2, -5e-6), (torch.float16, 1e-8)],
    ids=str,
)
def test_a_cast_that_leaves_only_an_outlier_is_a_change(diff, dtype, small):
    before = beside_an_outlier(small)
    after = before.to(dtype)
    assert after.float().count_nonzero() == 1
    assert diff({"w": before}, {"w": after}).verdict == "different"
    assert diff({"w": after}, {"w": before}).verdict == "different"


def test_convert_warns_of_a_cast_that_leaves_only_an_outlier(tmp_path, out):
    source = torch_file(tmp_path / "a.pt", {"w": beside_an_outlier(5e-4)})
    (warning,) = ckptscope.convert(source, out, dtype="float8_e4m3fn").warnings
    assert "of the values of w are too small" in warning


@pytest.mark.parametrize(("flushed", "verdict"), [(100, "equivalent"), (101, "different")])
def test_negligible_values_are_excused_up_to_half(diff, flushed, verdict):
    before = torch.cat([torch.full((100,), 400.0), torch.full((flushed,), 5e-4), torch.zeros(500)])
    assert diff({"w": before}, {"w": before.to(torch.float8_e4m3fn)}).verdict == verdict


def test_dead_values_do_not_hide_the_loss_of_the_live_ones(diff):
    before = torch.cat([beside_an_outlier(5e-4), torch.full((5000,), 1e-20)])
    assert diff({"w": before}, {"w": before.to(torch.float8_e4m3fn)}).verdict == "different"


def test_flushed_values_are_counted_over_all_chunks(diff):
    before = torch.cat([torch.full((300_000,), 1e-8), torch.full((200_000,), 1.0)])
    assert diff({"w": before}, {"w": before.half()}).verdict == "different"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_batch_norm_of_mostly_dead_channels_survives_a_cast(diff, dtype):
    variances = torch.cat([torch.linspace(0.1, 600, 10), torch.full((54,), 5.6e-45)])
    comparison = diff({"running_var": variances}, {"running_var": variances.to(dtype)})
    assert comparison.verdict == "equivalent"


def test_a_cast_into_the_coarse_subnormal_numbers_is_a_change(diff):
    before = torch.full((1000,), 1.4 * 2**-9)
    after = before.to(torch.float8_e4m3fn)
    assert after.float().eq(2**-9).all()
    assert diff({"w": before}, {"w": after}).verdict == "different"
