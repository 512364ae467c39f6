"""A recovered name is right, or it is marked as uncertain."""

import pytest
import torch
from builders import export, write
from models import Predictor, Speaker
from safetensors.torch import load_file
from torch import nn

import ckptscope
from ckptscope.core.errors import UsageError


class Linear(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = nn.Parameter(torch.randn(8, 8))

    def forward(self, x):
        return nn.functional.linear(x, self.kernel)


class Affine(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix, self.bias = nn.Parameter(torch.randn(8, 8)), nn.Parameter(torch.randn(8))

    def forward(self, x):
        return x @ self.matrix.T + self.bias


class Misleading(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Predictor(), Predictor()
        self.heads = nn.ModuleDict({"bare": nn.Linear(8, 8, bias=False), "full": nn.Linear(8, 8)})
        self.own, self.affine = Linear(), Affine()

    def forward(self, x):
        x = self.second.predict(self.first.predict(x))
        return self.affine(self.own(self.heads["full"](self.heads["bare"](x))))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 8), nn.Linear(8, 20, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.embed(tokens))


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    path = tmp_path_factory.mktemp("speaker") / "a.onnx"
    return export(Speaker(), torch.ones(1, 3, 8), path, dynamo=False)


def proved_names(path):
    """Return the parameters' names that are recovered, and not marked as uncertain."""
    return {
        parameter.name
        for tensor in ckptscope.read_manifest(path).tensors
        for found in tensor.graph.recovered
        for parameter in found.parameters
        if not found.doubt
    }


@pytest.mark.parametrize(
    ("dynamo", "least"),
    [
        (False, {"first.proj.weight", "second.proj.weight", "heads.full.weight"}),
        (True, {"second.shared.weight_hh_l0", "heads.bare.weight", "own.kernel"}),
    ],
)
def test_no_certain_name_is_wrong(tmp_path, dynamo, least):
    model = Misleading()
    path = export(model, torch.ones(1, 3, 8), tmp_path / "a.onnx", dynamo)
    ckptscope.convert(path, tmp_path / "a.safetensors")
    converted, state = load_file(tmp_path / "a.safetensors"), model.state_dict()
    proved = proved_names(path)
    assert least <= proved
    assert proved <= set(state)
    assert [name for name in proved if not torch.equal(converted[name], state[name])] == []


def test_convert_warns_of_uncertain_names_and_says_where_they_may_belong(speaker, out):
    (warning,) = ckptscope.convert(speaker, out).warnings
    assert "4 names are uncertain (shared.*)" in warning
    assert "may belong in predictor" in warning


def test_converts_json_lists_uncertain_names(speaker, out):
    uncertain = ckptscope.convert(speaker, out).to_json()["uncertain_names"]
    assert set(uncertain) == set(load_file(out)) - set(Speaker().state_dict())


def test_strict_stops_at_an_uncertain_name(speaker, out):
    with pytest.raises(UsageError, match="uncertain"):
        ckptscope.convert(speaker, out, strict=True)
    assert not out.exists()


def test_a_map_that_names_the_module_settles_it(speaker, tmp_path, out):
    names = write(tmp_path / "map.txt", b"shared.* -> predictor.shared.*\n")
    ckptscope.convert(speaker, out, name_map=names, strict=True)
    assert set(load_file(out)) == set(Speaker().state_dict())


def test_a_map_of_everything_settles_nothing(speaker, tmp_path, out):
    names = write(tmp_path / "map.txt", b"* -> model.*\n")
    (warning,) = ckptscope.convert(speaker, out, name_map=names).warnings
    assert "(model.shared.*)" in warning


def test_a_name_that_is_not_written_is_no_warning(speaker, out):
    assert ckptscope.convert(speaker, out, include=["predictor.*"]).warnings == []


def test_the_manifest_marks_uncertain_names(speaker, run):
    rows = run("manifest", speaker, "--json").json["checkpoints"][0]["tensors"]
    uncertain = {row["recovered_name"] for row in rows if row["name_doubt"]}
    assert uncertain == {"shared.weight_ih_l0", "shared.weight_hh_l0", "shared.bias_l0"}
    assert "predictor.proj.weight *" in run("manifest", speaker).out


@pytest.mark.parametrize(
    "command",
    [["inspect"], ["manifest"], ["manifest", "--collapse"], ["stats", "--collapse"], ["tree"]],
)
def test_tables_mark_uncertain_names(speaker, run, command):
    text = run(*command, speaker).out
    assert "weight_ih_l0 ?" in text
    assert "? uncertain name" in text


@pytest.mark.parametrize("dynamo", [False, True])
def test_inspect_says_when_a_tied_head_may_count_twice(tmp_path, run, dynamo):
    path = export(Tied(), torch.ones(1, 3, dtype=torch.long), tmp_path / "a.onnx", dynamo)
    counts_twice = ckptscope.read_manifest(path).totals.parameters == 2 * 160
    text = " ".join(run("inspect", path).out.split())
    assert ("160 parameters count twice" in text) == counts_twice


@pytest.mark.hub
def test_kokoros_shared_lstm_is_uncertain(published):
    path = published("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    warnings = ckptscope.convert(path, dry_run=True).warnings
    (warning,) = (text for text in warnings if "may belong in encoder.predictor" in text)
    assert "8 names are uncertain (encoder.shared.*)" in warning


@pytest.mark.hub
def test_minilms_names_are_all_proved(published):
    path = published("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    assert ckptscope.convert(path, dry_run=True).warnings == []
