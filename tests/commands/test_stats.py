import numpy as np
import pytest
import torch
from builders import safetensors_file, torch_file, weights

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
    assert stats.nan == np.isnan(wide).sum()
    assert stats.inf == np.isinf(wide).sum()
    assert stats.zeros == (wide == 0).sum()
    assert stats.min == finite.min()
    assert stats.max == finite.max()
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
    assert outcome.code == 0
    assert top["mean"] == 0
    assert top["std"] == pytest.approx(1.7e308)
    assert magnitude["max"] == 5
    assert nothing["mean"] is None
    assert nan["min"] is None
    assert nan["nan"] == 2


def test_groups_and_histograms(tmp_path, run):
    state = weights(layers=3, width=20)
    path = safetensors_file(tmp_path / "a.safetensors", state)
    groups = run("stats", path, "--collapse", "--histogram", "--json").json["checkpoints"][0][
        "groups"
    ]
    (stats,) = (group["stats"] for group in groups if group["pattern"] == "layers.{i}.fc.weight")
    pooled = torch.stack([state[f"layers.{n}.fc.weight"] for n in range(3)]).double().numpy()
    assert stats["mean"] == pytest.approx(pooled.mean())
    assert stats["std"] == pytest.approx(pooled.std())
    assert stats["histogram"] == np.histogram(pooled, 24)[0].tolist()
    assert "█" in run("stats", path, "--histogram").out


def test_the_number_of_threads_changes_nothing(tmp_path):
    path = torch_file(tmp_path / "a.pt", {"w": HARD["ordinary"]})
    one, many = (ckptscope.stats(path, session=ckptscope.Session(jobs=n)).tensors for n in (1, 5))
    assert one == many


def test_a_group_with_an_unread_member_has_no_stats(tmp_path):
    path = safetensors_file(tmp_path / "a.safetensors", {f"l.{n}.w": torch.ones(4) for n in (0, 1)})
    path.write_bytes(path.read_bytes()[:-4])
    ((_, figures),) = ckptscope.stats(path, collapse=True).groups
    assert figures.stats is None


def test_a_tied_tensor_has_the_stats_of_its_first_name():
    tied = torch.arange(4.0)
    assert ckptscope.stats({"a": tied, "b": tied}).tensors["b"].stats.max == 3
