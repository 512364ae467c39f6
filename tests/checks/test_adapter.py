"""Each rule on an adapter, by its id."""

import shutil

import pytest
import torch
from builders import FIXTURES, safetensors_file
from invariants import faults, rules
from models import edit_json, edit_tensors

import ckptscope

BASE = FIXTURES / "tuning/base"


@pytest.fixture
def lora(tmp_path):
    return shutil.copytree(FIXTURES / "tuning/lora", tmp_path / "lora")


def rewrite(lora, change):
    """Replace each tensor with the name and values that `change` gives, or with nothing."""

    def change_all(tensors):
        changed = [change(name, tensor) for name, tensor in tensors.items()]
        tensors.clear()
        tensors.update(filter(None, changed))

    edit_tensors(lora / "adapter_model.safetensors", change_all)


def checked(lora, **options):
    (result,) = ckptscope.check(lora, **options).checkpoints
    return result


def test_a_sound_adapter_fits_its_base(lora):
    assert not faults(lora, base=BASE)
    assert "4 targets, against the shapes" in " ".join(checked(lora, base=BASE).checked)


def test_its_fit_is_not_checked_without_a_base(lora):
    assert ("adapter-fits-base", "not-checked") in rules(checked(lora).manifest)


def test_an_adapter_without_tensors(lora):
    edit_tensors(lora / "adapter_model.safetensors", dict.clear)
    assert faults(lora) == {("weights-present", "no-tensors")}


def test_an_adapter_with_tensors_but_no_updates(lora):
    norm = {"base_model.model.model.norm.weight": torch.ones(32)}
    safetensors_file(lora / "adapter_model.safetensors", norm)
    assert faults(lora) == {("adapter-targets", "no-tensors")}


def test_another_rank_in_its_config(lora):
    edit_json(lora / "adapter_config.json", r=64)
    assert faults(lora) == {("adapter-halves", "adapter-mismatch")}


def test_names_without_pefts_root(lora):
    rewrite(lora, lambda name, tensor: (name.removeprefix("base_model.model."), tensor))
    assert faults(lora) == {("peft-root", "loader-refuses")}


def test_names_with_a_prefix(lora):
    rewrite(lora, lambda name, tensor: (f"module.{name}", tensor))
    assert faults(lora) == {("peft-prefix", "adapter-mismatch")}


def test_a_layer_of_the_base_that_it_lacks(lora):
    rewrite(lora, lambda name, tensor: None if "layers.1." in name else (name, tensor))
    assert faults(lora, base=BASE) == {("adapter-fits-base", "adapter-mismatch")}
    edit_json(lora / "adapter_config.json", layers_to_transform=[0])
    assert not faults(lora, base=BASE)


@pytest.mark.parametrize("command", [ckptscope.convert, ckptscope.diff])
def test_an_adapter_for_a_deeper_base_is_not_applied(lora, out, command):
    rewrite(lora, lambda name, tensor: (name.replace("layers.1.", "layers.9."), tensor))
    merged = out if command is ckptscope.convert else BASE
    with pytest.raises(ckptscope.DamageError) as refusal:
        command(BASE, merged, adapter=lora)
    found = refusal.value.finding
    assert (found.rule, found.code) == ("adapter-applies", "adapter-mismatch")


def test_updates_of_zero(lora):
    rewrite(lora, lambda name, tensor: (name, tensor * ("lora_A" in name)))
    assert faults(lora) == {("adapter-trained", "untrained-adapter")}
    assert not faults(lora, quick=True)


def test_updates_that_cannot_be_read_are_not_called_trained(lora):
    path = lora / "adapter_model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    assert ("adapter-trained", "not-checked") in rules(checked(lora).manifest)


def test_an_unknown_scale_is_not_checked(lora):
    (lora / "adapter_config.json").unlink()
    assert ("adapter-scale", "not-checked") in rules(checked(lora).manifest)


def test_a_method_that_cannot_be_applied_is_not_checked(lora):
    edit_json(lora / "adapter_config.json", peft_type="NOVEL")
    assert ("adapter-method", "not-checked") in rules(checked(lora).manifest)
    assert "halves" not in " ".join(checked(lora).checked)
