import torch
from builders import torch_file, weights
from invariants import assert_holds, read, rows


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
