"""Where the tables don't know, the installed library is asked, within bounds."""

import pytest
from models import edit_json, edit_tensors, llama, saved

import ckptscope
from ckptscope.architectures import opinions, second_opinion
from ckptscope.architectures.errors import NotKnownError


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A model that the tables are taken not to cover."""

    def uncovered(stated, without_head):
        raise NotKnownError("the tables don't cover it")

    monkeypatch.setattr(opinions, "TableJudge", uncovered)
    monkeypatch.delenv(second_opinion.SWITCH)
    return saved(llama(), tmp_path)


def checked(folder):
    (result,) = ckptscope.check(folder, quick=True).checkpoints
    return result


def test_the_library_answers(folder):
    assert checked(folder).to_json()["loads_as"] == "LlamaForCausalLM"

    edit_json(folder / "config.json", intermediate_size=64)
    assert [fault.code for fault in checked(folder).faults] == ["config-mismatch"]

    edit_json(folder / "config.json", intermediate_size="48")
    assert [fault.code for fault in checked(folder).faults] == ["invalid-config"]

    def wrap(tensors):
        tensors.update({f"module.{name}": tensors.pop(name) for name in list(tensors)})

    edit_json(folder / "config.json", intermediate_size=48)
    edit_tensors(folder / "model.safetensors", wrap)
    (fault,) = checked(folder).faults
    assert "every name starts with `module.`" in fault.message

    marker = folder / "ran"
    (folder / "own.py").write_text(f"open({str(marker)!r}, 'w')")
    edit_json(folder / "config.json", auto_map={"AutoConfig": "own.Config"})
    assert checked(folder).loads is None
    assert not marker.exists()


@pytest.mark.parametrize(
    ("bound", "reason"), [("MOST_SECONDS", "too long"), ("MOST_BYTES", "too much memory")]
)
def test_it_is_stopped_at_a_bound(folder, monkeypatch, bound, reason):
    monkeypatch.setattr(second_opinion, bound, 0)
    edit_json(folder / "config.json", num_hidden_layers=10**7)
    result = checked(folder)
    assert result.loads is None
    assert reason in result.to_json()["why_not_known"]


def test_a_kernel_from_the_hub_is_never_asked_for(folder):
    edit_json(folder / "config.json", attn_implementation="someone/kernel")
    assert "depends on what is installed" in checked(folder).to_json()["why_not_known"]


def test_without_the_library_the_hint_names_the_extra(folder, monkeypatch):
    monkeypatch.setenv(second_opinion.SWITCH, "0")
    result = checked(folder)
    assert result.loads is None
    assert any("`transformers` extra" in item.hint for item in result.manifest.findings)
