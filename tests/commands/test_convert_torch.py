"""A `.pt` output, which torch's safe loader must take; and `--keep-dtype`."""

import zipfile

import pytest
import torch
from builders import safetensors_file, torch_file
from models import assert_same_logits, llama, loaded, saved
from safetensors.torch import load_file

import ckptscope
from ckptscope.commands.convert.torch_archive import TORCH_DTYPES


def as_bytes(tensor):
    return tensor.dtype, tensor.shape, tensor.flatten().contiguous().view(torch.uint8).tolist()


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("is_zip64", [False, True])
def test_every_dtype_and_shape_comes_back(tmp_path, monkeypatch, mmap, is_zip64):
    values = torch.arange(1.0, 7.0).reshape(2, 3)
    tensors = {"empty": torch.ones(0, 1 << 32), "scalar": torch.tensor(3), "türned": values.T}
    tensors |= {name: values.clone().to(getattr(torch, name)) for name in sorted(TORCH_DTYPES)}
    tensors["last"] = torch.ones(0)
    source = torch_file(tmp_path / "a.pt", tensors)
    if is_zip64:
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    ckptscope.convert(source, tmp_path / "b.pt")

    ours = torch.load(tmp_path / "b.pt", weights_only=True, mmap=mmap)
    assert list(ours) == list(tensors)
    assert list(map(as_bytes, ours.values())) == list(map(as_bytes, tensors.values()))
    assert {tensor.data_ptr() % 64 for tensor in ours.values()} == {0}


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"average": True}])
def test_a_tie_stays_a_tie(tmp_path, options):
    source = torch_file(tmp_path / "a.pt", llama(tie_word_embeddings=True).state_dict())
    sources = [source] * (2 if "average" in options else 1)
    ckptscope.convert(sources, tmp_path / "b.pt", **options)
    ours = torch.load(tmp_path / "b.pt", weights_only=True)
    assert ours["lm_head.weight"].data_ptr() == ours["model.embed_tokens.weight"].data_ptr()
    assert len({tensor.data_ptr() for tensor in ours.values()}) == len(ours) - 1


def test_a_maps_copies_are_not_tied(tmp_path):
    source = safetensors_file(tmp_path / "a.safetensors", {"w": torch.ones(2)})
    ckptscope.convert(source, tmp_path / "b.pt", name_map={"w": "{x,y} | copy"})
    ours = torch.load(tmp_path / "b.pt", weights_only=True)
    assert ours["x"].data_ptr() != ours["y"].data_ptr()


def test_transformers_and_check_take_it(tmp_path):
    model = llama()
    folder = saved(model, tmp_path / "a")
    ckptscope.convert(folder, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert_same_logits(loaded(folder), model, tolerance=0)
    assert ckptscope.check(folder).ok


def test_a_failure_midway_leaves_the_older_file(tmp_path):
    tensors = {"a": torch.ones(2), "b": torch.full((2,), 1e9)}
    source = safetensors_file(tmp_path / "a.safetensors", tensors)
    (tmp_path / "b.pt").write_text("older")
    with pytest.raises(ckptscope.UsageError, match="overflow"):
        ckptscope.convert(source, tmp_path / "b.pt", dtype="float16", force=True)
    assert (tmp_path / "b.pt").read_text() == "older"
    assert len(list(tmp_path.iterdir())) == 2


def test_keep_dtype_goes_by_either_name(tmp_path, out, run):
    tensors = {name: torch.full((2,), 1.001) for name in ("m.a", "m.b", "m.c")}
    source = safetensors_file(tmp_path / "a.safetensors", tensors)
    flags = ["--keep-dtype", "m.a", "--keep-dtype", "b", "--keep-dtype", "d", "--json"]
    outcome = run("convert", source, "-o", out, "--dtype", "bf16", "--strip-prefix", "m.", *flags)
    dtypes = {name: tensor.dtype for name, tensor in load_file(out).items()}
    assert dtypes == {"a": torch.float32, "b": torch.float32, "c": torch.bfloat16}
    assert outcome.json["warning_codes"] == ["unmatched"]
