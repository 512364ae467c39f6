import pytest
import torch
from builders import FIXTURES, torch_file, weights
from invariants import assert_holds, read, rows

import ckptscope


def test_the_choice_of_tensors(tmp_path, run):
    path = torch_file(tmp_path / "a.pt", {"model": weights(1), "ema": {"shadow": weights(0)}})

    def names(**options):
        return [name for name, _, _ in rows(read(path, **options))]

    assert names() == list(weights(1))
    assert names(state_key="ema.shadow") == ["embed.weight"]
    assert names(all=True, include=["*embed*"]) == ["model.embed.weight", "ema.shadow.embed.weight"]
    assert names(include=["layers.*"], exclude=["*.bias"]) == ["layers.0.fc.weight"]
    assert "the nearest keys: ema" in run("tree", path, "--state-key", "emaa").err
    assert run("stats", path, "--include", "nothing").code == 2


def test_a_prefix_of_flat_names_is_no_wrapper(tmp_path):
    state = {"model.w": torch.ones(1), "lm_head.weight": torch.ones(1)}
    assert_holds(torch_file(tmp_path / "a.bin", state), state)


@pytest.mark.parametrize(
    ("glob", "layers"),
    [
        ("layers.{0..2}.fc.weight", "012"),
        ("layers.{0,3}.fc.weight", "03"),
        ("*.{i}.fc.weight", "0123"),
    ],
)
def test_a_printed_pattern_selects_what_it_stands_for(tmp_path, glob, layers):
    manifest = ckptscope.read_manifest(torch_file(tmp_path / "a.pt", weights(4)), include=glob)
    assert [tensor.name for tensor in manifest.tensors] == [f"layers.{n}.fc.weight" for n in layers]


@pytest.mark.parametrize("command", ["inspect", "manifest", "stats", "tree"])
def test_a_glob_that_matches_nothing_is_mentioned(run, command):
    assert (
        "*.bais matches no tensor"
        in run(command, FIXTURES / "model.safetensors", "--exclude", "*.bais").err
    )
