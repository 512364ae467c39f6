"""Casts between two dtypes of one width, where only the values show which side was rounded."""

import pytest
import torch

VALUES = torch.linspace(1, 2, 64)


def both_ways(diff, original, dtype):
    """Return the causes with the cast as B, and with the cast as A."""
    wide, narrow = {"w": original}, {"w": original.to(dtype)}
    return " ".join(diff(wide, narrow).causes), " ".join(diff(narrow, wide).causes)


def test_the_rounded_side_is_named(diff):
    as_b, as_a = both_ways(diff, VALUES.half(), torch.bfloat16)
    assert "B equals A rounded to bfloat16" in as_b
    assert "A equals B rounded to bfloat16" in as_a


@pytest.mark.parametrize(
    ("original", "dtype", "words"),
    [
        ((VALUES * 1e-9).bfloat16(), torch.float16, "too small for float16"),
        ((VALUES * 1e9).bfloat16(), torch.float16, "too large for float16"),
    ],
    ids=["underflow", "overflow"],
)
def test_the_dtype_that_lost_values_is_named(diff, original, dtype, words):
    for causes in both_ways(diff, original, dtype):
        assert words in causes


def test_an_overflow_to_nan_names_the_dtype_that_has_no_inf(diff):
    wide = {"w": torch.tensor([1.0, 1024.0]).to(torch.float8_e5m2)}
    narrow = {"w": torch.tensor([1.0, torch.nan]).to(torch.float8_e4m3fn)}
    for a, b in ((wide, narrow), (narrow, wide)):
        assert "too large for float8_e4m3fn" in " ".join(diff(a, b).causes)


@pytest.mark.parametrize("finer", [torch.float32, torch.float16])
def test_a_change_below_the_precision_of_a_is_not_the_same(diff, finer):
    frozen = VALUES.bfloat16()
    trained = (frozen.float() * 1.001).to(finer)
    (expectation,) = diff({"w": frozen}, {"w": trained}, expect_same=["w"]).expectations
    assert expectation.changed == ["w"]
    (expectation,) = diff({"w": trained}, {"w": frozen}, expect_same=["w"]).expectations
    assert not expectation.changed
