"""The quick kernels against float64, also where float32 sums would fail."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ckptscope

DTYPES = [
    np.float32,
    np.float16,
    ml_dtypes.bfloat16,
    ml_dtypes.float8_e4m3fn,
    ml_dtypes.float8_e5m2,
]
SHAPES = {
    "normal": lambda rng, n: rng.normal(size=n),
    "far from zero": lambda rng, n: 1 + rng.normal(size=n) / 300,
    "one magnitude": lambda rng, n: rng.choice([-1.0078125, 1.0078125], n),
    "an outlier": lambda rng, n: np.r_[1, rng.normal(size=n - 1) / 5000],
    "zeros of both signs": lambda rng, n: rng.choice([0.0, -0.0, 1, -1], n),
    "not finite": lambda rng, n: np.r_[np.nan, rng.normal(size=n - 2), -np.inf],
}


def values(seed, dtype, shape, size, extreme):
    limits = ml_dtypes.finfo(dtype)
    scale = {
        "small": 4 * float(limits.smallest_subnormal),
        "usual": 1,
        "large": float(limits.max) / 8,
    }[extreme]
    with np.errstate(all="ignore"):
        return (scale * SHAPES[shape](np.random.default_rng(seed), size)).astype(dtype)


CASES = (
    st.integers(0, 99),
    st.sampled_from(DTYPES),
    st.sampled_from(list(SHAPES)),
    st.sampled_from([3, 1001, 300_000]),
    st.sampled_from(["small", "usual", "large"]),
)


@settings(max_examples=150)
@given(*CASES)
def test_statistics(seed, dtype, shape, size, extreme):
    array = values(seed, dtype, shape, size, extreme)
    wide = array.astype(np.float64)
    finite = wide[np.isfinite(wide)]
    figures = ckptscope.stats({"w": array}, histogram=True).tensors["w"]
    stats = figures.stats
    assert stats.finite == len(finite)
    assert stats.nan == np.isnan(wide).sum()
    assert stats.zeros == (wide == 0).sum()
    assert stats.min == finite.min()
    assert stats.max == finite.max()
    assert stats.std == pytest.approx(finite.std(), rel=1e-6, abs=0)
    assert stats.mean == pytest.approx(finite.mean(), rel=1e-6, abs=1e-12 * finite.std())
    assert sum(figures.histogram) == len(finite)


@settings(max_examples=150)
@given(*CASES)
def test_distances(seed, dtype, shape, size, extreme):
    a, b = (
        values(seed + n, dtype, "normal" if shape == "not finite" else shape, size, extreme)
        for n in (0, 1)
    )
    x, y = a.astype(np.float64), b.astype(np.float64)
    (pair,) = ckptscope.diff({"w": a}, {"w": b}).pairs
    assert pair.distance.differing == (x != y).sum()
    assert pair.max_abs == pytest.approx(abs(x - y).max(), rel=1e-6, abs=0)
    assert pair.distance.lengths.apart == pytest.approx(np.linalg.norm(x - y), rel=1e-6, abs=0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_without_numkong(monkeypatch, dtype):
    tensors = {"w": values(0, dtype, "normal", 5000, "usual")}
    expected = ckptscope.stats(tensors).tensors["w"].stats
    monkeypatch.setattr("ckptscope.values.simd.numkong", None)
    stats = ckptscope.stats(tensors).tensors["w"].stats
    assert stats.to_json() == pytest.approx(expected.to_json(), rel=1e-9)
