"""A file that can't be read is never taken for an absent one."""

import json
import shutil
from pathlib import Path

import pytest
from builders import FIXTURES, LFS_POINTER, sharded, weights, write
from models import edit_json, with_tokenizer

import ckptscope
from ckptscope.sources.remote import retries

SERVER_FAULTS = [(429, {}), (503, {}), (401, {}), (403, {}), "drop"]
BROKEN_JSON = {
    "stray comma": '{"model_type": "llama",}',
    "empty": "",
    "pointer": LFS_POINTER,
    "web page": "<!DOCTYPE html><html>Sign in</html>",
    "nested 500 deep": '{"a":' * 500 + "1" + "}" * 500,
}
broken_json = pytest.mark.parametrize("text", BROKEN_JSON.values(), ids=BROKEN_JSON)
server_fault = pytest.mark.parametrize("fault", SERVER_FAULTS, ids=str)


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(retries, "sleep", lambda seconds: None)


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(FIXTURES / "tuning/base", tmp_path / "model")


@pytest.fixture
def gptq(tmp_path):
    return shutil.copytree(FIXTURES / "quantized/gptq-v2", tmp_path / "gptq")


def serve(server, folder):
    shutil.copytree(folder, server.root)
    return f"{server.url}/model.safetensors"


def withhold(server, name, status=403):
    """Answer for a file as an object store does, which refuses absent files too."""
    server.faults_by_name[name] = (status, {})
    server.status_if_absent = status


@server_fault
def test_check_gives_no_verdict_without_the_config(run, server, model, fault):
    edit_json(model / "config.json", num_hidden_layers=3)
    url = serve(server, model)
    assert run("check", url).code == 1
    server.faults_by_name["config.json"] = fault
    outcome = run("check", url)
    assert outcome.code == 2
    assert "config.json" in outcome.err
    assert "PASS" not in outcome.out


@pytest.mark.parametrize("name", ["tokenizer.json", "generation_config.json"])
def test_check_gives_no_verdict_without_another_companion(run, server, model, name):
    url = serve(server, with_tokenizer(model))
    server.faults_by_name[name] = (503, {})
    assert run("check", url).code == 2


def test_a_shard_whose_index_cant_be_fetched_is_not_said_to_lack_it(run, server):
    sharded(server.root, weights())
    server.faults_by_name["model.safetensors.index.json"] = (503, {})
    assert run("check", f"{server.url}/model-00001-of-00002.safetensors").code == 2


def test_a_server_that_hides_what_it_has_is_named_as_the_cause(server, model):
    url = serve(server, model)
    withhold(server, "config.json")
    (checked,) = ckptscope.check(url).checkpoints
    assert any("refuses access to config.json" in text for text in checked.not_checked)


@pytest.mark.parametrize("status", [401, 403])
def test_a_caller_can_refuse_a_forbidden_file(server, model, status):
    url = serve(server, model)
    withhold(server, "generation_config.json", status)
    with ckptscope.open(url) as checkpoint:
        companions = checkpoint.companions
        with pytest.raises(ckptscope.AccessError, match=f"generation_config.*HTTP {status}"):
            companions.refuse_forbidden("generation_config.json")
        companions.refuse_forbidden("config.json")


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
def test_settings_are_not_called_the_same_when_a_file_of_them_is_withheld(run, server, model, name):
    url = serve(server, with_tokenizer(model))
    assert run("diff", model, url, "--expect-same-settings").code == 0
    withhold(server, name)
    outcome = run("diff", model, url, "--expect-same-settings")
    assert outcome.code == 2
    assert name in outcome.err


def test_a_withheld_file_that_the_other_side_lacks_counts_as_absent(run, server, model):
    url = serve(server, model)
    withhold(server, "tokenizer.json")
    assert run("diff", model, url, "--expect-same-settings").code == 0


def test_an_adapter_is_not_written_without_its_withheld_config(run, server, tmp_path):
    shutil.copytree(FIXTURES / "tuning/lora", server.root)
    withhold(server, "adapter_config.json")
    outcome = run("convert", f"{server.url}/adapter_model.safetensors", "-o", tmp_path / "out")
    assert outcome.code == 2
    assert "adapter_config.json" in outcome.err
    assert not (tmp_path / "out").exists()


@server_fault
def test_no_dequantizing_without_the_config(run, server, gptq, out, fault):
    url = serve(server, gptq)
    server.faults_by_name["config.json"] = fault
    outcome = run("convert", url, "--dequantize", "-o", out)
    assert outcome.code == 2
    assert "config.json" in outcome.err
    assert not out.exists()


def test_python_reads_a_remote_weight_by_its_config(server, gptq):
    with ckptscope.open(gptq) as local, ckptscope.open(serve(server, gptq)) as remote:
        name = local.quantized[0].name
        assert (remote.read(name, dequantize=True) == local.read(name, dequantize=True)).all()


@broken_json
def test_no_dequantizing_with_a_broken_config(run, gptq, out, text):
    write(gptq / "config.json", text)
    assert run("convert", gptq, "--dequantize", "-o", out).code == 2
    assert not out.exists()
    assert run("diff", gptq, FIXTURES / "quantized/gptq-4").code == 2
    with ckptscope.open(gptq) as checkpoint:
        name = checkpoint.quantized[0].name
        with pytest.raises(ckptscope.UndecodableError, match=r"config\.json"):
            checkpoint.read(name, dequantize=True)


@broken_json
@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer.json"])
def test_settings_that_cant_be_read_are_not_the_same(run, tmp_path, model, name, text):
    other = shutil.copytree(with_tokenizer(model), tmp_path / "other")
    write(other / name, text)
    outcome = run("diff", model, other, "--expect-same-settings")
    assert outcome.code == 2
    assert name in outcome.err


def test_tensors_are_still_compared_beside_a_broken_config(tmp_path, model):
    other = shutil.copytree(model, tmp_path / "other")
    write(other / "config.json", "{,}")
    comparison = ckptscope.diff(model, other)
    assert comparison.verdict == "identical"
    assert "some settings were not compared" in comparison.causes[0]


@broken_json
@pytest.mark.parametrize("command", ["inspect", "manifest", "tree", "meta", "stats"])
def test_a_listing_says_that_it_went_without_the_config(run, model, command, text):
    write(model / "config.json", text)
    outcome = run(command, model, "--json")
    assert outcome.code == 0
    assert "what its config says" in outcome.out


@broken_json
def test_check_fails_a_broken_config(model, text):
    write(model / "config.json", text)
    (checked,) = ckptscope.check(model).checkpoints
    assert checked.verdict == "fail"
    assert "config.json" in checked.manifest.findings[0].message


def test_no_memory_estimate_from_a_broken_config(run, model):
    write(model / "config.json", "{,}")
    assert run("inspect", model, "--context", "128").code == 2


def test_no_merge_with_a_broken_adapter_config(run, tmp_path, model, out):
    lora = shutil.copytree(FIXTURES / "tuning/lora", tmp_path / "lora")
    write(lora / "adapter_config.json", "{,}")
    outcome = run("convert", model, "--adapter", lora, "--adapter-scale", "2", "-o", out)
    assert outcome.code == 2
    assert "adapter_config.json" in outcome.err


def test_a_config_may_nest_up_to_the_limit(run, model):
    nested = json.loads('{"a":' * 98 + "1" + "}" * 98)
    edit_json(model / "config.json", extra=nested)
    assert run("meta", model, "--json").json["config"]["extra"] == nested


def test_a_keras_file_that_is_numbered_by_its_epoch_opens_at_a_url(server):
    server.root.mkdir()
    shutil.copy(FIXTURES / "ports/keras/convnet.weights.h5", server.root / "run_00010.weights.h5")
    assert ckptscope.read_manifest(f"{server.url}/run_00010.weights.h5").ok


def test_tensorflows_data_without_its_index_is_reported_at_a_url(server):
    server.root.mkdir()
    data = shutil.copy(FIXTURES / "ports/tensorflow/run/ckpt-1.data-00000-of-00001", server.root)
    with pytest.raises(ckptscope.DamageError, match=r"ckpt-1\.index is missing"):
        ckptscope.read_manifest(f"{server.url}/{Path(data).name}")
