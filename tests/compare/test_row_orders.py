"""Weights that hold the same rows in another order, in `diff` and in `check --like`."""

import pytest
import torch
from builders import safetensors_file
from invariants import faults, message, rules
from models import edit_tensors, llama, saved

import ckptscope

FAULT = {("like-row-order", "differs-from-base")}
ROWS = torch.arange(96)
ORDERS = {
    "by group": torch.cat([part.view(2, -1) for part in ROWS.split([48, 24, 24])], 1).flatten(),
    "gate and up interleaved": ROWS.view(2, -1).T.flatten(),
    "rotary": ROWS.view(4, 2, -1).transpose(1, 2).flatten(),
    "halves swapped": ROWS.roll(48),
    "shuffled": torch.randperm(96, generator=torch.Generator().manual_seed(0)),
    "two rows swapped": torch.tensor([1, 0, *range(2, 96)]),
}


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def row_causes(comparison):
    causes = zip(comparison.cause_codes, comparison.causes, strict=True)
    return [cause for code, cause in causes if code == "row-order"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("order", ORDERS)
def test_any_order_of_rows_with_their_bias(diff, order, dtype):
    a = {"qkv.weight": noise(96, 32), "qkv.bias": noise(96)}
    b = {name: value[ORDERS[order]].to(dtype) for name, value in a.items()}
    (cause,) = row_causes(diff(a, b))
    assert "qkv.weight holds the same rows in another order" in cause
    assert "qkv.bias holds the same values in another order" in cause
    assert cause.endswith("nothing was trained")


@pytest.mark.parametrize(
    ("shape", "what"), [((32, 96), "the same columns"), ((3, 96, 8), "the same slices of axis 1")]
)
def test_another_axis(diff, shape, what):
    a = noise(*shape)
    (cause,) = row_causes(diff({"w": a}, {"w": a[:, ORDERS["rotary"]]}))
    assert what in cause


def test_rows_that_span_the_pieces_of_a_scan(diff):
    a = noise(96, 30_001)
    (cause,) = row_causes(diff({"w": a}, {"w": a[ORDERS["two rows swapped"]]}))
    assert "the same rows" in cause


def test_it_does_not_deny_that_other_weights_were_trained(diff):
    a = {"w": noise(96, 32), "v": noise(8)}
    (cause,) = row_causes(diff(a, {"w": a["w"][ORDERS["rotary"]], "v": a["v"] + 1}))
    assert cause.endswith("nothing was trained there")


def test_rows_that_were_trained_too(diff):
    a = noise(96, 32)
    b = (a + 0.05 * noise(96, 32, seed=1))[ORDERS["by group"]]
    (cause,) = row_causes(diff({"w": a}, {"w": b}))
    assert "nearly the same rows" in cause
    assert "nothing was trained" not in cause


CHANGES = {
    "trained": lambda a: a + 0.2 * noise(96, 96, seed=1),
    "unrelated": lambda a: noise(96, 96, seed=1),
    "negated": lambda a: -a,
    "transposed": lambda a: a.T.contiguous(),
    "each row in its own order": lambda a: a.sort(dim=1).values,
    "half of the rows repeated": lambda a: a[:48].repeat(2, 1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_other_changes_are_no_reordering(diff, change):
    a = noise(96, 96)
    assert not row_causes(diff({"w": a}, {"w": CHANGES[change](a)}))


@pytest.fixture
def folders(tmp_path):
    return saved(llama(), tmp_path / "release"), saved(llama(), tmp_path / "base")


def change_queries(folder, change):
    def edit(tensors):
        for name in [name for name in tensors if "q_proj" in name]:
            tensors[name] = change(tensors[name])

    edit_tensors(folder / "model.safetensors", edit)


def test_the_gate_fails_a_reordering(folders):
    release, base = folders
    change_queries(release, lambda weight: weight.flip(0))
    assert faults(release, like=base) == FAULT
    (result,) = ckptscope.check(release, like=base).checkpoints
    said = message(result.manifest, "differs-from-base")
    assert "q_proj.weight holds the same rows in another order; nothing was trained" in said
    assert not faults(release, like=base, allow=["like-row-order"])
    assert not faults(release, like=base, quick=True)


def test_the_gate_passes_training(folders):
    release, base = folders
    change_queries(release, lambda weight: weight + 0.01 * noise(*weight.shape))
    assert not faults(release, like=base)


def test_the_gate_finds_a_large_weight_by_a_sample(tmp_path):
    a = noise(96, 4096)
    base = safetensors_file(tmp_path / "a.safetensors", {"w.weight": a})
    release = safetensors_file(tmp_path / "b.safetensors", {"w.weight": a[ORDERS["by group"]]})
    assert faults(release, like=base) == FAULT


def test_the_gate_fetches_no_values_of_a_remote_base(tmp_path, server):
    release = saved(llama(), tmp_path / "release")
    saved(llama(), tmp_path / "served/base")
    (result,) = ckptscope.check(release, like=f"{server.url}/base/model.safetensors").checkpoints
    assert ("like-row-order", "not-checked") in rules(result.manifest)


def test_a_reordered_expert_is_found_among_many_unrelated_ones(diff, bytes_read):
    def experts(count, seed):
        return {f"experts.{n}.w": noise(96, 32, seed=seed + n) for n in range(count)}

    def reads_for(count):
        a, b = experts(count, seed=0), experts(count, seed=1000)
        b["experts.7.w"] = a["experts.7.w"][ORDERS["two rows swapped"]]
        bytes_read.clear()
        (cause,) = row_causes(diff(a, b))
        assert "experts.7.w holds the same rows" in cause
        return len(bytes_read)

    assert reads_for(400) < 1.5 * reads_for(200)  # since the search ends, and the rest is read once


def test_a_search_that_ends_early_says_so_and_the_gate_never_does(tmp_path):
    a = {f"experts.{n}.w": noise(96, 32, seed=n) for n in range(140)}
    b = {f"experts.{n}.w": noise(96, 32, seed=1000 + n).bfloat16() for n in range(140)}
    b["experts.7.w"] = a["experts.7.w"][ORDERS["two rows swapped"]].bfloat16()
    base = safetensors_file(tmp_path / "a.safetensors", a)
    release = safetensors_file(tmp_path / "b.safetensors", b)
    assert "not sought in 12 tensors" in " ".join(ckptscope.diff(base, release).causes)
    assert faults(release, like=base) >= FAULT
