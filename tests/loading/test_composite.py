"""A pipeline or a folder of graphs is one checkpoint, and each component is as it is alone."""

import json
import shutil
from pathlib import Path

import diffusers
import numpy as np
import onnx
import pytest
import torch
import transformers
from builders import FIXTURES, export, onnx_file, safetensors_file, torch_file, weights, write
from invariants import faults
from models import edit_json, edit_tensors, llama, saved
from onnxruntime.quantization import quantize_dynamic

import ckptscope
from ckptscope.core.errors import ForbiddenError
from ckptscope.loading.opening import open_components
from ckptscope.sources.local import LocalPath

EMBEDDING = "model.embed_tokens.weight"
QUANTIZED = sorted(path.parent.name for path in FIXTURES.glob("quantized/*/model.safetensors"))


def pipeline(folder, *components):
    """Write the index of a pipeline whose components' folders the caller fills."""
    index = {name: ["diffusers", "SomeModel"] for name in components}
    index["scheduler"] = ["diffusers", "SomeScheduler"]
    index["_class_name"] = "SomePipeline"
    write(folder / "scheduler/scheduler_config.json", "{}")
    write(folder / "model_index.json", json.dumps(index))
    return folder


@pytest.fixture
def pipe(tmp_path):
    for seed, name in enumerate(["unet", "vae"]):
        safetensors_file(tmp_path / f"pipe/{name}/model.safetensors", weights(seed=seed))
        write(tmp_path / f"pipe/{name}/config.json", json.dumps({"seed": seed}))
    return pipeline(tmp_path / "pipe", "unet", "vae")


def names_in(target, **options):
    return [tensor.name for tensor in ckptscope.read_manifest(target, **options).tensors]


def assert_decodes_as_alone(whole, component, alone):
    figures = ckptscope.stats(alone, dequantize=True).tensors
    in_whole = ckptscope.stats(whole, dequantize=True, include=f"{component}.*").tensors
    assert in_whole == {f"{component}.{name}": item for name, item in figures.items()}
    parameters = ckptscope.read_manifest(whole, include=f"{component}.*").totals.parameters
    assert parameters == ckptscope.read_manifest(alone).totals.parameters


@pytest.mark.parametrize("scheme", QUANTIZED)
def test_a_quantized_component_decodes_as_it_does_alone(tmp_path, scheme):
    shutil.copytree(FIXTURES / "quantized/gptq-4", tmp_path / "other")
    alone = shutil.copytree(FIXTURES / "quantized" / scheme, tmp_path / "text")
    assert_decodes_as_alone(pipeline(tmp_path, "other", "text"), "text", alone)


def test_a_quantized_graph_decodes_as_it_does_alone(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 4))
    floats = export(model, torch.ones(1, 2, 8), tmp_path / "floats.onnx", dynamo=False)
    quantize_dynamic(floats, tmp_path / "integers.onnx")
    assert_decodes_as_alone(tmp_path, "integers", tmp_path / "integers.onnx")
    with ckptscope.open(tmp_path) as checkpoint:
        decoded = checkpoint.read("integers.0.weight", dequantize=True)
    np.testing.assert_allclose(decoded, model[0].weight.detach(), atol=0.01)


def test_a_component_whose_config_is_broken_is_not_decoded(tmp_path):
    shutil.copytree(FIXTURES / "quantized/gptq-v2", tmp_path / "text")
    write(tmp_path / "text/config.json", "{,}")
    with ckptscope.open(pipeline(tmp_path, "text")) as checkpoint:
        (weight, *_) = checkpoint.quantized
        with pytest.raises(ckptscope.UndecodableError, match=r"text.config\.json"):
            checkpoint.read(weight.name, dequantize=True)


@pytest.mark.parametrize("file", ["vae/config.json", "scheduler/scheduler_config.json"])
def test_a_broken_config_is_noted_once_and_is_not_taken_for_absent(pipe, file):
    write(pipe / file, "{,}")
    assert [item.code for item in ckptscope.read_manifest(pipe).findings] == ["not-checked"]
    with pytest.raises(ckptscope.DamageError):
        ckptscope.meta(pipe, "some.key")


@pytest.mark.parametrize("file", ["vae/config.json", "scheduler/scheduler_config.json"])
def test_a_forbidden_config_that_no_listing_shows_can_be_refused(pipe, forbid, file):
    (pipe / file).unlink()
    forbid(pipe / file)
    with ckptscope.open(pipe) as checkpoint, pytest.raises(ckptscope.AccessError, match="config"):
        checkpoint.companions.refuse_forbidden(file.partition("/")[2])


def test_a_forbidden_config_that_is_listed_is_unreadable(pipe, forbid):
    forbid(pipe / "vae/config.json")
    with ckptscope.open(pipe) as checkpoint, pytest.raises(ForbiddenError):
        checkpoint.model.refuse_unreadable_config()


@pytest.fixture
def forbid(monkeypatch):
    """Make a local file answer as an object store does that refuses it, and all absent ones."""
    forbidden = []
    read = LocalPath.read

    def read_if_allowed(location):
        path = Path(location.path)
        if path in forbidden or not path.exists():
            raise ForbiddenError(f"access to {location} is unauthorized")
        return read(location)

    monkeypatch.setattr(LocalPath, "read", read_if_allowed)
    return forbidden.append


def test_metadata_and_configs_stay_with_their_components(pipe):
    safetensors_file(pipe / "vae/model.safetensors", weights(), {"maker": "us"})
    write(pipe / "scheduler/scheduler_config.json", '{"steps": 5}')
    assert ckptscope.meta(pipe, "vae.maker").value == "us"
    assert ckptscope.meta(pipe, "vae_config.seed").value == 1
    assert ckptscope.meta(pipe, "scheduler_config.steps").value == 5


def test_graphs_share_their_folders_config(tmp_path):
    for name in ("a", "b"):
        onnx_file(tmp_path / f"{name}.onnx", weights())
    write(tmp_path / "config.json", '{"model_type": "t5"}')
    assert ckptscope.meta(tmp_path).config == {"model_type": "t5"}


def test_an_alias_names_its_component(pipe):
    (pipe / "vae/model.safetensors").unlink()
    tied = torch.ones(3)
    torch_file(pipe / "vae/pytorch_model.bin", {"a": tied, "b": tied})
    tensors = ckptscope.read_manifest(pipe, include="vae.*").tensors
    assert [tensor.alias_of for tensor in tensors] == [None, "vae.a"]


def test_a_components_usual_entry_is_taken(pipe):
    (pipe / "vae/model.safetensors").unlink()
    state = {"state_dict": {"w": torch.ones(3)}, "optimizer": {"w": torch.ones(3)}}
    torch_file(pipe / "vae/pytorch_model.bin", state)
    assert names_in(pipe, include="vae.*") == ["vae.w"]
    everything = ckptscope.read_manifest(pipe, include="vae.*", all=True)
    assert [tensor.name for tensor in everything.tensors] == ["vae.state_dict.w", "vae.optimizer.w"]
    assert everything.totals.parameters == 3


def test_a_finding_names_the_component_of_its_tensors(pipe):
    file = pipe / "vae/model.safetensors"
    file.write_bytes(file.read_bytes()[:-4])
    (alone,) = ckptscope.read_manifest(file).findings
    (in_whole,) = ckptscope.read_manifest(pipe).findings
    assert alone.tensors
    assert in_whole.tensors == tuple(f"vae.{name}" for name in alone.tensors)
    with pytest.raises(ckptscope.DamageError):
        ckptscope.diff(pipe, pipe)
    with pytest.raises(ckptscope.DamageError), open_components(pipe, {}):
        pass


def test_an_absent_component_makes_the_totals_partial(pipe):
    shutil.rmtree(pipe / "vae")
    manifest = ckptscope.read_manifest(pipe)
    assert manifest.totals.partial
    assert "component vae" in manifest.findings[0].message


def test_a_broken_index_is_damage(run, pipe):
    write(pipe / "model_index.json", "{,}")
    outcome = run("tree", pipe)
    assert outcome.code == 1
    assert "model_index.json is malformed" in outcome.out + outcome.err


def test_no_component_is_opened_under_a_broken_index(pipe):
    write(pipe / "model_index.json", "{,}")
    with pytest.raises(ckptscope.DamageError, match="model_index"), open_components(pipe, {}):
        pass


def test_the_file_that_diffusers_loads_is_taken(pipe):
    safetensors_file(pipe / "vae/model.fp16.safetensors", {"half": torch.ones(1)})
    assert "vae.half" not in names_in(pipe)


def test_a_single_file_copy_is_taken_only_without_the_components(pipe):
    safetensors_file(pipe / "all_in_one.safetensors", {"w": torch.ones(1)})
    assert "w" not in names_in(pipe)
    shutil.rmtree(pipe / "unet")
    shutil.rmtree(pipe / "vae")
    assert names_in(pipe) == ["w"]


def test_a_state_key_picks_one_component(pipe):
    assert names_in(pipe, state_key="vae") == names_in(pipe / "vae")
    with open_components(pipe, {"state_key": "vae"}) as (components, _):
        assert list(components) == [""]
        assert components[""].keys() == names_in(pipe / "vae")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"include": "b.x"}, {"a": [], "b": ["x"]}),
        ({"include": "x"}, {"a": ["x"], "b": ["x"]}),
        ({"exclude": "a.*"}, {"a": [], "b": ["x", "y"]}),
    ],
)
def test_a_glob_for_components_may_start_with_their_names(tmp_path, options, expected):
    for name in ("a", "b"):
        onnx_file(tmp_path / f"{name}.onnx", {"x": np.ones(20), "y": np.ones(20)})
    with open_components(tmp_path, options) as (components, _):
        assert {name: checkpoint.keys() for name, checkpoint in components.items()} == expected
        assert components["b" if "include" in options else "a"].unmatched_globs == []


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["onnx/a.onnx", "onnx/b int8.onnx"], ["a", "b.int8"]),
        (["x/text/model.onnx", "x/vision/model.onnx"], ["text.model", "vision.model"]),
        (["编码器.onnx", "解码器.onnx"], ["编码器.onnx", "解码器.onnx"]),
    ],
)
def test_each_graph_gets_a_name_of_its_own(tmp_path, paths, expected):
    for path in paths:
        onnx_file(tmp_path / path, {"w": np.ones(20)})
    assert names_in(tmp_path) == [f"{name}.w" for name in expected]


def test_nodes_of_two_graphs_are_told_apart(tmp_path):
    node = onnx.helper.make_node("Relu", ["w"], ["y"], name="node")
    for name in ("a", "b"):
        onnx_file(tmp_path / f"{name}.onnx", {"w": np.ones(20)}, [node])
    tensors = ckptscope.read_manifest(tmp_path).tensors
    assert [use.node for tensor in tensors for use in tensor.uses] == ["a.node", "b.node"]


def test_a_graph_beside_other_weights_is_no_component(tmp_path):
    onnx_file(tmp_path / "a.onnx", weights())
    torch_file(tmp_path / "b.pt", weights())
    with pytest.raises(ckptscope.UsageError, match="several checkpoints"):
        ckptscope.read_manifest(tmp_path)


def stages_of(run_folder):
    return ckptscope.history(run_folder).to_json()["checkpoints"]


def test_a_pipeline_is_one_save(pipe):
    assert [stage["path"] for stage in stages_of(pipe)] == [str(pipe)]


def test_a_model_beside_a_pipelines_components_is_another_save(pipe):
    other = safetensors_file(pipe / "other.safetensors", weights())
    assert {stage["path"] for stage in stages_of(pipe)} == {str(pipe), str(other)}


def test_history_finds_the_component_that_went_bad(tmp_path):
    for step, value in [(1, 1.0), (2, float("nan"))]:
        save = tmp_path / f"checkpoint-{step}"
        unet = {"w": torch.full((4, 4), value)}
        safetensors_file(save / "unet/diffusion_pytorch_model.safetensors", unet)
        safetensors_file(save / "text_encoder/model.safetensors", {"w": torch.ones(4, 4)})
    good, bad = stages_of(tmp_path)
    assert good["verdict"] == "pass"
    assert bad["verdict"] == "fail"
    assert bad["worst"] == "unet.w"


def test_a_module_of_sentence_transformers_is_no_save_of_the_model(tmp_path):
    safetensors_file(tmp_path / "checkpoint-1/2_Dense/model.safetensors", weights())
    write(tmp_path / "checkpoint-1/config.json", "{}")
    (stage,) = stages_of(tmp_path)
    assert [item["code"] for item in stage["findings"]] == ["missing-file"]


def test_graphs_in_a_folder_of_another_name_are_a_series(tmp_path):
    for seed, name in enumerate(["best", "last"]):
        onnx_file(tmp_path / f"{name}.onnx", weights(seed=seed))
    assert len(stages_of(tmp_path)) == 2


def test_a_graph_among_other_components_keeps_its_recovered_names(pipe):
    (pipe / "vae/model.safetensors").unlink()
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 4))
    export(model, torch.ones(1, 2, 8), pipe / "vae/model.onnx", dynamo=False)
    with ckptscope.open(pipe) as checkpoint:
        np.testing.assert_array_equal(checkpoint["vae.0.weight"], model[0].weight.detach())


def test_convert_says_that_a_pipeline_in_one_file_wont_load(pipe, tmp_path):
    conversion = ckptscope.convert(pipe, tmp_path / "out", name_map={"vae.*": "autoencoder.*"})
    assert conversion.warning_codes == ["file-not-written"]


def test_convert_refuses_an_adapter_that_fits_no_component(pipe, out):
    with pytest.raises(ckptscope.DamageError, match="no target exists"):
        ckptscope.convert(pipe, out, adapter=FIXTURES / "tuning/lora")


def test_convert_warns_of_a_component_without_weights(pipe, out):
    shutil.rmtree(pipe / "vae")
    assert ckptscope.convert(pipe, out).warning_codes == ["left-out"]


def test_convert_restores_the_names_of_one_component_only(pipe, out):
    with pytest.raises(ckptscope.UsageError, match="several components"):
        ckptscope.convert(pipe, out, names="transformers")


def test_the_index_is_no_target(pipe):
    with pytest.raises(ckptscope.UsageError, match="only the index"):
        ckptscope.tree(pipe / "model_index.json")


def test_a_components_folder_opens_without_its_variants(pipe):
    safetensors_file(pipe / "vae/model.fp16.safetensors", {"half": torch.ones(1)})
    assert names_in(pipe / "vae") == names_in(pipe / "vae/model.safetensors")


def test_a_variant_that_was_taken_is_named(run, pipe):
    (pipe / "vae/model.safetensors").rename(pipe / "vae/model.fp16.safetensors")
    assert "unet, vae (fp16)" in run("tree", pipe).err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "unet: 5 equal · vae: 1 differ"),
        ({"exclude": "vae.*"}, "unet: 5 equal · vae: not compared"),
        ({"structure": True}, "unet: 5 of equal shape · vae: 5 of equal shape"),
    ],
)
def test_diff_says_of_each_component_only_what_it_compared(pipe, tmp_path, options, cause):
    other = shutil.copytree(pipe, tmp_path / "other")
    edit_tensors(other / "vae/model.safetensors", lambda state: state["layers.0.fc.bias"].add_(1))
    assert cause in ckptscope.diff(pipe, other, **options).causes


def pipeline_with_text_model(folder, is_tied, has_head):
    """Return a pipeline of two equal Llamas. Only the one called `text` may have its head."""
    model = llama(tie_word_embeddings=True)
    for name in ("other", "text"):
        saved(model, folder / name)
    edit_json(folder / "text/config.json", tie_word_embeddings=is_tied)
    edit_tensors(folder / "other/model.safetensors", lambda state: state[EMBEDDING].add_(1))
    if has_head:
        file = folder / "text/model.safetensors"
        edit_tensors(file, lambda state: state.update({"lm_head.weight": state[EMBEDDING] + 0}))
    return pipeline(folder, "other", "text")


@pytest.mark.parametrize(("is_tied", "verdict"), [(True, "equivalent"), (False, "different")])
def test_a_components_own_config_ties_its_head(tmp_path, is_tied, verdict):
    with_head = pipeline_with_text_model(tmp_path / "a", is_tied, has_head=True)
    headless = pipeline_with_text_model(tmp_path / "b", is_tied, has_head=False)
    assert ckptscope.diff(with_head, headless).verdict == verdict


class TestTheSettingsOfAPipeline:
    @pytest.fixture
    def other(self, pipe, tmp_path):
        edit_json(
            pipe / "model_index.json",
            _class_name="SomePipeline",
            tokenizer_2=["transformers", "CLIPTokenizer"],
            prior_scheduler=["diffusers", "DDPMScheduler"],
        )
        self.save_tokenizer(pipe, "a</w>", "b</w>")
        diffusers.DDPMScheduler().save_pretrained(pipe / "prior_scheduler")
        return shutil.copytree(pipe, tmp_path / "other")

    def save_tokenizer(self, folder, *words):
        tokens = ["<|startoftext|>", "<|endoftext|>", *words]
        vocabulary = {token: number for number, token in enumerate(tokens)}
        transformers.CLIPTokenizer(vocabulary, []).save_pretrained(folder / "tokenizer_2")

    def differing(self, pipe, other):
        return [setting.name for setting in ckptscope.diff(pipe, other).settings]

    def test_are_the_same_in_a_copy(self, pipe, other):
        assert ckptscope.diff(pipe, other, expect_same_settings=True).ok

    def test_include_its_tokenizers(self, pipe, other):
        self.save_tokenizer(other, "b</w>", "a</w>")
        (setting,) = ckptscope.diff(pipe, other).settings
        assert setting.name == "tokenizer_2.tokens"
        assert setting.lines[0] == "2 ids differ"

    def test_include_its_class(self, pipe, other):
        edit_json(other / "model_index.json", _class_name="InpaintPipeline")
        assert self.differing(pipe, other) == ["pipeline_config._class_name"]

    def test_include_every_scheduler(self, pipe, other):
        diffusers.DDPMScheduler(beta_end=0.1).save_pretrained(other / "prior_scheduler")
        assert self.differing(pipe, other) == ["prior_scheduler_config.beta_end"]

    def test_mention_a_tokenizer_that_one_side_lacks(self, pipe, other):
        shutil.rmtree(other / "tokenizer_2")
        assert ckptscope.diff(other, pipe).settings_not_compared == ["tokenizer_2.tokens"]
        assert [row.name for row in ckptscope.diff(pipe, other).settings] == [
            "tokenizer_2.tokenizer"
        ]

    def test_are_not_the_same_with_a_tokenizer_that_cannot_be_read(self, pipe, other):
        write(other / "tokenizer_2/tokenizer.json", "{,}")
        with pytest.raises(ckptscope.DamageError, match=r"tokenizer\.json"):
            ckptscope.diff(pipe, other, expect_same_settings=True)


def lose_weights(pipe):
    (pipe / "text/model.safetensors").unlink()


def spoil_a_variant(pipe):
    safetensors_file(pipe / "text/model.fp16.safetensors", {"w": torch.full((2,), torch.nan)})


PIPELINE_FAULTS = {
    "none": lambda pipe: None,
    "a component without weights": lose_weights,
    "a wrong config": lambda pipe: edit_json(pipe / "text/config.json", num_hidden_layers=9),
    "a broken config": lambda pipe: write(pipe / "text/config.json", "{,}"),
    "a broken index": lambda pipe: write(pipe / "model_index.json", "{,}"),
    "NaN in a variant": spoil_a_variant,
}


@pytest.mark.parametrize("fault", PIPELINE_FAULTS)
def test_history_finds_in_a_pipeline_what_check_does(tmp_path, fault):
    pipe = pipeline_with_text_model(tmp_path, is_tied=True, has_head=False)
    PIPELINE_FAULTS[fault](pipe)
    (stage,) = ckptscope.history(pipe).checkpoints
    assert {(item.rule, item.code) for item in stage.faults} == faults(pipe)
    assert (stage.verdict == "pass") == (fault == "none")


def test_history_follows_the_component_that_a_state_key_names(pipe, tmp_path):
    for step in (1, 2):
        shutil.copytree(pipe, tmp_path / f"run/checkpoint-{step}")
    safetensors_file(tmp_path / "run/checkpoint-2/unet/model.safetensors", weights(seed=7))
    assert ckptscope.history(tmp_path / "run", state_key="vae").checkpoints[1].drift == 0
    assert ckptscope.history(tmp_path / "run", state_key="unet").checkpoints[1].drift > 0
    assert not ckptscope.history(tmp_path / "run", state_key="absent").ok


def test_an_encoder_is_no_later_save_of_a_decoder(tmp_path):
    for name, inputs, outputs in [("encoder", 8, 4), ("decoder", 4, 8)]:
        layer = torch.nn.Linear(inputs, outputs)
        export(layer, torch.ones(1, inputs), tmp_path / f"{name}.onnx", dynamo=False)
    assert [stage["path"] for stage in stages_of(tmp_path)] == [str(tmp_path)]


def test_a_report_marks_the_faulty_tensor_of_a_component(pipe):
    safetensors_file(pipe / "vae/model.safetensors", {"w": torch.full((2,), torch.nan)})
    marked = ckptscope.check(pipe).findings_by_tensor(ckptscope.read_manifest(pipe))
    assert list(marked) == ["vae.w"]
