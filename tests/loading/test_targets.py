from pathlib import Path

from builders import (
    FIXTURES,
    LFS_POINTER,
    external_onnx,
    gguf_file,
    onnx_file,
    safetensors_file,
    sharded,
    torch_file,
    weights,
    write,
)
from invariants import assert_holds, read

import ckptscope


def test_a_hub_cache_works_as_it_lies(tmp_path):
    repository = tmp_path / "models--org--name"
    snapshot = repository / "snapshots/abc"
    sharded(snapshot, weights())
    external_onnx(snapshot / "onnx/model.onnx", weights(), "model.onnx_data")
    (repository / "blobs").mkdir()
    for number, path in enumerate([path for path in snapshot.rglob("*") if path.is_file()]):
        path.symlink_to(path.rename(repository / f"blobs/{number}"))
    assert_holds(snapshot / "onnx/model.onnx", weights())
    for target in (snapshot, repository):
        assert [item.verdict for item in ckptscope.check(target).checkpoints] == ["pass", "pass"]


def test_a_folder_is_listed_in_natural_order_past_bad_and_foreign_files(tmp_path, run):
    for name in ("step10.pt", "step2.pt", "sub/weights.dat"):
        torch_file(tmp_path / name, weights())
    write(tmp_path / "step5.pt", LFS_POINTER)
    for name in (
        "README.md",
        "config.json",
        "voice.bin",
        "._step2.pt",
        ".git/objects/a.pt",
        "env/pyvenv.cfg",
        "env/lib/site.pth",
        "notes",
    ):
        write(tmp_path / name, b"\1\2 no checkpoint")
    outcome = run("manifest", tmp_path, "--json", "--expect", "step2.pt", "--expect", "conds.pt")
    found = [(Path(item["path"]).name, item["format"]) for item in outcome.json["checkpoints"]]
    assert found == [
        ("step2.pt", "pytorch"),
        ("step5.pt", None),
        ("step10.pt", "pytorch"),
        ("weights.dat", "pytorch"),
        ("conds.pt", None),
    ]
    assert outcome.json["checkpoints"][-1]["findings"][0]["code"] == "missing-file"
    assert outcome.code == 1
    assert outcome.json["totals"]["parameters"] == 240


def test_the_main_checkpoint_of_a_folder(tmp_path, run):
    def chosen():
        return Path(ckptscope.read_manifest(tmp_path).path).name

    torch_file(tmp_path / "optimizer.pt", weights())
    assert chosen() == "optimizer.pt"
    onnx_file(tmp_path / "onnx/model.onnx", weights())
    assert chosen() == "model.onnx"
    torch_file(tmp_path / "pytorch_model.bin", weights())
    assert chosen() == "pytorch_model.bin"
    safetensors_file(tmp_path / "t3.safetensors", weights())
    assert "t3.safetensors" in run("tree", tmp_path).out

    gguf_file(tmp_path / "ve.gguf", weights())
    refusal = run("tree", tmp_path)
    assert refusal.code == 2
    assert "ve.gguf" in refusal.err
    assert "t3.safetensors" in refusal.err
    assert len(run("inspect", tmp_path, "--json").json["checkpoints"]) == 2
    assert len(run("inspect", tmp_path).out.splitlines()) == 5


def test_the_chosen_checkpoint_is_mentioned_only_if_there_was_a_choice(tmp_path, run):
    chosen = safetensors_file(tmp_path / "model.safetensors", weights())
    assert run("meta", tmp_path).err == ""
    torch_file(tmp_path / "pytorch_model.bin", weights())
    assert run("meta", tmp_path).err == f"using {chosen}\n"


def test_targets_that_are_not_there(tmp_path, run):
    assert run("inspect", tmp_path).code == 2
    assert "hf://owner/repo" in run("inspect", "owner/repo").err
    outcome = run("manifest", tmp_path / "nope.pt", FIXTURES / "model.safetensors")
    assert outcome.code == 2
    assert "nope.pt does not exist" in outcome.err
    assert "head.bias" in outcome.out


def test_the_architecture_that_a_file_or_its_config_states(tmp_path):
    write(tmp_path / "config.json", '{"model_type": "bert"}')
    paths = [
        onnx_file(tmp_path / "onnx/a.onnx", weights()),
        torch_file(tmp_path / "a.pt", {"arch": "vgg", "model": weights()}),
    ]
    assert [read(path).details["architecture"] for path in paths] == ["bert", "vgg"]


def test_the_shared_blobs_of_a_hub_cache_are_not_read_twice(tmp_path):
    snapshot = tmp_path / "models--org--name/snapshots/abc"
    for number, file in enumerate(sorted(sharded(snapshot, weights()).parent.iterdir())):
        blob = write(tmp_path / f"blobs/0{number}/file{number}", file.read_bytes())
        file.unlink()
        file.symlink_to(blob)
    assert [item.verdict for item in ckptscope.check(tmp_path).checkpoints] == ["pass"]


def test_wildcards_are_expanded_where_the_shell_did_not(tmp_path):
    for name in ("a.safetensors", "b.safetensors", "c.sft"):
        safetensors_file(tmp_path / name, weights())
    assert len(ckptscope.check(tmp_path / "*.safetensors").checkpoints) == 2
