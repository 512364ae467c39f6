"""Files that other people made: a corpus from public projects, and published models."""

import json
from collections import Counter

import gguf
import onnx
import pytest
import torch
from builders import FIXTURES
from invariants import assert_holds, codes, read, rows
from safetensors.torch import load_file

import ckptscope

KOKORO = ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
PIPER = ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
MINILM_ONNX = ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
FAULTY_IN_CORPUS = {
    "special_values.pt": {"non-finite"},
    "model_with_external_initializer_come_from_user.onnx": {"missing-external-data"},
}


def test_the_corpus_agrees_with_its_expected_rows(corpus):
    for name, expected in json.loads((corpus / "expected.json").read_text()).items():
        manifest = read(corpus / name, all=True)
        assert manifest.format == expected["format"], name
        wanted = [
            (name, dtype, tuple(shape)) for name, dtype, shape in expected.get("tensors") or ()
        ]
        assert {row for row in wanted if row[0] is not None} <= set(rows(manifest)), name
        wanted_kinds = Counter((dtype, shape) for _, dtype, shape in wanted)
        found_kinds = Counter((dtype, shape) for _, dtype, shape in rows(manifest))
        assert wanted_kinds <= found_kinds, name

        errors = FAULTY_IN_CORPUS.get(name.partition("/")[2], set())
        if not manifest.format:
            errors = {"unknown-format"}
        [checked] = ckptscope.check(corpus / name).checkpoints
        assert codes(checked.manifest, "error") == errors, name


@pytest.mark.parametrize(
    "path",
    sorted(FIXTURES.glob("pairs/*/*.gguf")),
    ids=lambda path: f"{path.parent.name}/{path.name}",
)
def test_llama_cpps_files_agree_with_gguf(path):
    spelled = {"F32": "float32", "BF16": "bfloat16"}
    expected = [
        (t.name, spelled.get(t.tensor_type.name, t.tensor_type.name), tuple(t.shape[::-1]))
        for t in gguf.GGUFReader(path).tensors
    ]
    assert rows(read(path)) == expected
    assert ckptscope.check(path, strict=True).ok


@pytest.mark.hub
def test_smollm2(published):
    path = published("HuggingFaceTB/SmolLM2-135M-Instruct")
    totals = assert_holds(path, load_file(path)).totals
    assert totals.tensors == 272
    assert totals.parameters == 134_515_008
    assert len(ckptscope.inspect(path).checkpoints[0].groups) == 11


@pytest.mark.hub
@pytest.mark.parametrize(
    ("repo", "elements", "parameters"),
    [
        ("openai-community/gpt2", 137_022_720, 124_439_808),
        ("timm/resnet18.a1_in1k", 11_699_132, 11_689_512),
    ],
)
def test_true_counts(published, repo, elements, parameters):
    totals = read(published(repo)).totals
    assert totals.elements == elements
    assert totals.parameters == parameters
    assert ckptscope.check(published(repo), strict=True).ok


@pytest.mark.hub
@pytest.mark.parametrize("model", [KOKORO, PIPER, MINILM_ONNX], ids=lambda model: model[0])
def test_published_graphs_agree_with_onnx_pass_and_lose_no_weight(tmp_path, published, model):
    path = published(*model)
    stored = {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}
    assert {(name, value.dtype.name, value.shape) for name, value in stored.items()} <= set(
        rows(read(path))
    )
    assert ckptscope.check(path, strict=True).ok

    conversion = ckptscope.convert(path, tmp_path / "a.safetensors", layout="stored")
    converted = load_file(tmp_path / "a.safetensors")
    kept = {entry.source: converted[entry.name].numpy().tobytes() for entry in conversion.tensors}
    for name, value in stored.items():
        if value.size > 16 or (
            name.startswith("onnx::") and value.dtype.kind == "f" and value.size > 1
        ):
            assert kept[name] == value.tobytes()


@pytest.mark.hub
def test_minilm_from_onnx(tmp_path, published):
    original, graph = published("sentence-transformers/all-MiniLM-L6-v2"), published(*MINILM_ONNX)
    ckptscope.convert(graph, tmp_path / "a.safetensors")
    converted, expected = load_file(tmp_path / "a.safetensors"), load_file(original)
    assert [torch.equal(value, expected[name]) for name, value in converted.items()] == [True] * 102

    comparison = ckptscope.diff(original, graph)
    assert [pair.status for pair in comparison.pairs] == ["same"] * 102
    assert sorted(comparison.only_in_a) == ["pooler.dense.bias", "pooler.dense.weight"]
    assert comparison.only_in_b == []


@pytest.mark.parametrize(
    "name", ["vecnormalize.pkl", "bidi_lstm.onnx", "reshape.onnx", "best_model.zip", "test.npz"]
)
def test_sound_files_raise_no_alarm(faults, name):
    assert ckptscope.check(faults / name, strict=True).ok


def test_a_whole_file_without_an_opset_is_not_called_truncated(faults):
    assert codes(read(faults / "mul_1.noopset.onnx")) == {"loader-refuses"}


@pytest.mark.parametrize(
    ("name", "parameters"), [("version-slim-320.onnx", 260_188), ("lr_mnist_scikit.onnx", 7_810)]
)
def test_parameters_of_graphs(faults, name, parameters):
    assert read(faults / name).totals.parameters == parameters


def test_every_real_file_is_equivalent_to_its_conversion(corpus, faults, out):
    verdicts = {}
    for path in sorted([*corpus.glob("*/**/*"), *faults.iterdir()]):
        try:
            conversion = ckptscope.convert(path, out, force=True)
        except ckptscope.CkptscopeError:  # damaged, no checkpoint, or without tensors
            continue
        if not any(item.is_weight for item in conversion.left_out):
            verdicts[path.name] = ckptscope.diff(path, out).verdict
    assert len(verdicts) > 50
    assert [name for name, verdict in verdicts.items() if verdict == "different"] == []
