import json
import sys
import types
from importlib.machinery import ModuleSpec
from pathlib import Path

import pytest
from builders import FIXTURES, write
from invariants import read, rows, torch_rows

import ckptscope


def test_a_transformers_config(tmp_path):
    import transformers

    config = transformers.GPT2Config(n_layer=2, n_embd=8, n_head=2, vocab_size=20, n_positions=6)
    model = transformers.GPT2LMHeadModel(config).bfloat16()
    model.save_pretrained(tmp_path)
    manifest = read(tmp_path / "config.json")
    assert manifest.format == "config"
    assert rows(manifest) == torch_rows(model.state_dict())
    assert manifest.totals.parameters == model.num_parameters() == read(tmp_path).totals.parameters
    comparison = ckptscope.diff(tmp_path / "config.json", tmp_path)
    assert comparison.verdict == "equivalent"
    assert comparison.values_compared is False


def test_remote_code_is_never_run(tmp_path, run):
    write(tmp_path / "custom.py", f"open({str(tmp_path / 'witness')!r}, 'w')")
    auto_map = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    outcome = run(
        "tree",
        write(tmp_path / "config.json", json.dumps({"model_type": "custom", "auto_map": auto_map})),
    )
    assert outcome.code == 2
    assert "remote code" in outcome.err
    assert not (tmp_path / "witness").exists()


def test_a_missing_package_names_its_extra(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert (
        "pip install torch transformers" in run("tree", FIXTURES / "pairs/llama/hf/config.json").err
    )


def test_an_mmpretrain_config_needs_trust(tmp_path, run):
    path = write(tmp_path / "net.py", f"open({str(tmp_path / 'witness')!r}, 'w')\nmodel = dict()\n")
    outcome = run("tree", path)
    assert outcome.code == 2
    assert "--trust-config" in outcome.err
    assert not (tmp_path / "witness").exists()


@pytest.mark.filterwarnings("ignore")
def test_mmpretrain_configs(tmp_path, monkeypatch):
    # mmpretrain imports torchvision, which has no build that goes with the CPU torch of the tests.
    for suffix in (
        "",
        ".ops",
        ".ops.boxes",
        ".transforms",
        ".transforms.functional",
        ".transforms.transforms",
    ):
        module = types.ModuleType(f"torchvision{suffix}")
        module.__spec__, module.InterpolationMode = ModuleSpec(module.__name__, None), object
        monkeypatch.setitem(sys.modules, module.__name__, module)
    import mmengine
    import mmpretrain

    source = Path(mmpretrain.__file__).parent / ".mim/configs/resnet/resnet18_8xb16_cifar10.py"
    paths = [source, tmp_path / "net.json", tmp_path / "net.yml"]
    for path in paths[1:]:
        mmengine.Config.fromfile(source).dump(path)
    for path in paths:
        totals = read(path, trust_config=True).totals
        assert totals.tensors == 122
        assert totals.parameters == 11_173_962
