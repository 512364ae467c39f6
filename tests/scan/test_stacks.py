"""Small tensors are measured together, with the results that each has by itself."""

import zipfile

import pytest
import torch
from builders import members_of, safetensors_file, torch_bytes, write, zip_bytes

import ckptscope
from ckptscope.scan import stacks

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn]


def awkward(dtype):
    """Return tensors of two sizes, among them each kind that a kernel treats apart."""
    torch.manual_seed(0)
    tensors = {f"plain.{n}": torch.randn(6, 5 + n % 2) for n in range(9)}
    tensors |= {
        "zeros": torch.zeros(6, 5),
        "constant": torch.full((6, 5), 0.1),
        "offset": 100 + torch.randn(6, 5) / 1000,
        "tiny": torch.randn(6, 5) * 1e-9,
        "large": torch.randn(6, 5) * 1e30,
        "nan": torch.randn(6, 5).fill_diagonal_(torch.nan),
        "inf": torch.randn(6, 5).fill_diagonal_(-torch.inf),
        "scalar": torch.tensor(-0.0),
    }
    return {name: tensor.to(dtype) for name, tensor in tensors.items()}


def nearly(figures):
    return {name: own and pytest.approx(own, rel=1e-10) for name, own in figures.items()}


@pytest.fixture
def both_ways(monkeypatch):
    def both_ways(measure):
        together = measure()
        monkeypatch.setattr(stacks, "_MOST_ELEMENTS", 0)
        return together, measure()

    return both_ways


@pytest.mark.parametrize("dtype", DTYPES)
def test_stats(dtype, tmp_path, both_ways):
    path = safetensors_file(tmp_path / "m.safetensors", awkward(dtype))
    together, apart = both_ways(lambda: ckptscope.stats(path).tensors)
    for name, figures in apart.items():
        assert together[name].stats.to_json() == nearly(figures.stats.to_json())


@pytest.mark.parametrize("dtype", DTYPES)
def test_check(dtype, tmp_path, both_ways):
    path = safetensors_file(tmp_path / "m.safetensors", awkward(dtype))
    together, apart = both_ways(lambda: ckptscope.check(path).to_json())
    assert together == apart
    assert not together["ok"]


@pytest.mark.parametrize("dtype_a", DTYPES[:3])
@pytest.mark.parametrize("dtype_b", DTYPES)
def test_diff(dtype_a, dtype_b, tmp_path, both_ways):
    changed = {name: own.to(dtype_b) for name, own in awkward(dtype_a).items()}
    changed |= {"plain.0": changed["plain.2"].clone(), "plain.4": changed["zeros"].clone()}
    a = safetensors_file(tmp_path / "a.safetensors", awkward(dtype_a))
    b = safetensors_file(tmp_path / "b.safetensors", changed)
    together, apart = both_ways(lambda: ckptscope.diff(a, b))
    assert together.causes == apart.causes
    for own, expected in zip(together.pairs, apart.pairs, strict=True):
        assert (own.a, own.status) == (expected.a, expected.status)
        figures = [expected.rel_l2, expected.cosine, expected.max_abs]
        assert [own.rel_l2, own.cosine, own.max_abs] == pytest.approx(figures)


def test_neighbours_share_a_read(tmp_path, bytes_read):
    tensors = {f"expert.{n}": torch.ones(4, 4) for n in range(500)}
    ckptscope.stats(safetensors_file(tmp_path / "m.safetensors", tensors))
    assert 500 * 64 in bytes_read


def test_a_damaged_tensor_leaves_its_neighbours_their_figures(tmp_path):
    members = members_of(torch_bytes({name: torch.randn(64) for name in "abc"}))
    data = bytearray(zip_bytes(members, zipfile.ZIP_DEFLATED))
    name = next(own for own in members if own.endswith("data/1")).encode()
    data[data.index(name) + len(name)] = 0xFF  # no deflated block starts so
    figures = ckptscope.stats(write(tmp_path / "m.pt", bytes(data))).tensors
    assert [name for name, own in figures.items() if own.stats] == ["a", "c"]
