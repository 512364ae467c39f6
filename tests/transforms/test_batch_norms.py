"""Fused batch norms, against torch's own fusion and the model's outputs."""

import copy
import re
import tomllib
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers
from builders import export, torch_file
from models import saved
from safetensors.torch import load_file, save_file
from torch import nn

import ckptscope
from ckptscope.transforms.batch_norms import epsilons, statistics
from ckptscope.transforms.batch_norms.activations import show_activation

IMAGES = torch.randn(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))
EPSILONS = tomllib.loads(Path(epsilons.__file__).with_suffix(".toml").read_text())


class Block(nn.Module):
    def __init__(self, epsilon=1e-5, between=None):
        super().__init__()
        torch.manual_seed(0)
        self.conv1, self.bn1 = nn.Conv2d(3, 16, 3, bias=False), nn.BatchNorm2d(16, epsilon)
        self.tail = nn.Sequential(nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16, epsilon))
        self.between = between or nn.Identity()

    def forward(self, x):
        return self.tail(self.bn1(self.between(self.conv1(x))).relu())


def calibrated(model, scale=1.0):
    """With the statistics of real activations. A small `scale` makes the variances small."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = None
            nn.init.uniform_(norm.weight, 0.5, 1.5)
            nn.init.normal_(norm.bias)
    model.train()(IMAGES * scale)
    return model.eval()


def fused_by_torch(model, epsilon=None):
    state = {}
    for name, layer, norm in (("conv1", model.conv1, model.bn1), ("tail.0", *model.tail)):
        norm = copy.deepcopy(norm)
        norm.eps = epsilon or norm.eps
        state |= nn.utils.fuse_conv_bn_eval(layer, norm).state_dict(prefix=f"{name}.")
    return state


def fold(source, out, **options):
    return ckptscope.convert(source, out, fold=["batch-norm"], **options)


@pytest.fixture
def state_file(tmp_path):
    return lambda model: torch_file(tmp_path / "model.pt", model.state_dict())


def test_where_the_epsilon_hardly_matters(state_file, out):
    model = calibrated(Block())
    conversion = fold(state_file(model), out, strict=True)
    torch.testing.assert_close(load_file(out), fused_by_torch(model))
    assert "epsilon 1e-05, since none is recorded" in conversion.notes[0]


def test_an_epsilon_that_matters_is_asked_for(run, state_file, out):
    source = state_file(calibrated(Block(1e-3), scale=0.1))
    outcome = run("convert", source, "--fold", "batch-norm", "-o", out)
    assert outcome.code == 2
    assert "--epsilon" in outcome.err
    assert not out.exists()


def test_a_given_epsilon(state_file, out):
    model = calibrated(Block(1e-3), scale=0.1)
    fold(state_file(model), out, epsilon=1e-3, strict=True)
    torch.testing.assert_close(load_file(out), fused_by_torch(model))


@pytest.mark.parametrize("entry", [None, "model"])
def test_the_epsilons_of_a_pickled_module(tmp_path, out, entry):
    model = calibrated(Block(1e-3), scale=0.1)
    model.tail[1].eps = 0.02
    fold(torch_file(tmp_path / "model.pt", {entry: model} if entry else model), out, strict=True)
    torch.testing.assert_close(load_file(out), fused_by_torch(model))


def scripted(model, path):
    torch.jit.script(model).save(path)


def traced(model, path):
    torch.jit.trace(model, IMAGES).save(path)


def exported(model, path):
    torch.export.save(torch.export.export(model, (IMAGES,)), path)


def decomposed(model, path):
    torch.export.save(torch.export.export(model, (IMAGES,)).run_decompositions(), path)


@pytest.mark.parametrize("save", [scripted, traced, exported, decomposed])
def test_the_epsilons_of_a_program(tmp_path, out, save):
    model = calibrated(Block(1e-5), scale=0.1)
    model.tail[1].eps = 1e-3
    source = tmp_path / "model.pt2"
    save(model, source)
    fold(source, out, strict=True)
    torch.testing.assert_close(load_file(out), fused_by_torch(model))
    for epsilon in (1e-5, 1e-3):  # each is wrong for one of the two norms
        assert "wrong-fusion" in ckptscope.diff(source, fused_by_torch(model, epsilon)).cause_codes


def test_overriding_a_recorded_epsilon_is_a_warning(tmp_path, out):
    source = torch_file(tmp_path / "model.pt", calibrated(Block(1e-3)))
    assert "model's own, which is 0.001" in fold(source, out, epsilon=1e-5).warnings[0]


def unfused_graph(model, path):
    torch.onnx.export(model, (IMAGES,), path, dynamo=False, do_constant_folding=False)
    return path


def test_the_epsilon_of_a_graph(tmp_path, out):
    model = calibrated(Block(1e-3), scale=0.1)
    fold(unfused_graph(model, tmp_path / "model.onnx"), out, strict=True)
    torch.testing.assert_close(load_file(out), fused_by_torch(model))


def test_the_epsilon_of_a_config(tmp_path, out):
    config = transformers.MobileNetV2Config(depth_multiplier=0.25, image_size=32)
    model = calibrated(transformers.MobileNetV2ForImageClassification(config))
    expected = model(IMAGES).logits
    fold(saved(model, tmp_path / "model"), out, strict=True)
    for module in model.modules():
        if getattr(module, "normalization", None):
            module.convolution.bias = nn.Parameter(torch.empty_like(module.normalization.bias))
            module.normalization = None
    model.load_state_dict(load_file(out))
    torch.testing.assert_close(model(IMAGES).logits, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("is_stated", [True, False])
@pytest.mark.parametrize("model_type", EPSILONS)
def test_the_table_of_epsilons_is_what_transformers_builds(model_type, is_stated):
    key = EPSILONS[model_type].get("key")
    stated = {key: 0.0123} if key and is_stated else {}
    config = transformers.CONFIG_MAPPING[model_type](architectures=[], **stated)
    heads = [transformers.AutoModelForImageClassification]
    if type(config) in transformers.MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING:
        heads.append(transformers.AutoModelForSemanticSegmentation)
    with torch.device("meta"):
        models = [head.from_config(config) for head in heads]
    built = {
        name: module.eps
        for model in models
        for name, module in model.named_modules()
        if isinstance(module, nn.modules.batchnorm._BatchNorm)
    }
    assert built
    document = {"model_type": model_type} | stated
    assert {name: epsilons.epsilon_in(document, name) for name in built} == built


@pytest.mark.parametrize("activation", [nn.ReLU, nn.GELU, nn.SiLU, nn.LeakyReLU, nn.Mish])
def test_a_norm_after_an_activation_is_kept(state_file, out, activation):
    model = calibrated(Block(between=activation()))
    conversion = fold(state_file(model), out, epsilon=1e-5)
    assert re.search(r"after an activation: bn1$", conversion.warnings[0])
    assert torch.equal(load_file(out)["conv1.weight"], model.conv1.weight)


def trained(activation, seed, is_between):
    """A classifier whose `bn2` comes after its activation, or else before it."""
    torch.manual_seed(seed)
    middle = [("activation", activation()), ("bn2", nn.BatchNorm1d(32))]
    if not is_between:
        middle.reverse()
    model = nn.Sequential()
    for name, module in (
        ("fc1", nn.Linear(24, 32)), ("bn1", nn.BatchNorm1d(32)), ("relu", nn.ReLU()),
        ("fc2", nn.Linear(32, 32)), *middle, ("head", nn.Linear(32, 5)),
    ):  # fmt: skip
        model.add_module(name, module)
    nn.init.normal_(model.fc2.bias, -0.5, 0.3)  # channels lean negative, as after longer training
    centres = torch.randn(5, 24)
    optimizer = torch.optim.AdamW(model.parameters())
    for labels in torch.randint(5, (80, 32)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(centres[labels] + torch.randn(32, 24)), labels).backward()
        optimizer.step()
    return model.eval()


def with_bn2_fused(model):
    state = {name: tensor for name, tensor in model.state_dict().items() if "bn2" not in name}
    return state | nn.utils.fuse_linear_bn_eval(model.fc2, model.bn2).state_dict(prefix="fc2.")


SIGNED_ACTIVATIONS = [nn.GELU, nn.SiLU, nn.Hardswish, nn.Mish, nn.ELU, partial(nn.LeakyReLU, 0.2)]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("activation", SIGNED_ACTIVATIONS)
def test_negative_means_do_not_hide_an_activation(state_file, out, activation, seed):
    model = trained(activation, seed, is_between=True)
    assert (model.bn2.running_mean < 0).sum() > 8
    conversion = fold(state_file(model), out, epsilon=1e-5)
    assert conversion.warning_codes == ["norm-kept"]
    assert conversion.warnings[0].endswith("like those after an activation: bn2")
    comparison = ckptscope.diff(model.state_dict(), with_bn2_fused(model))
    assert comparison.cause_codes[0] == "unverified-fusion"


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("activation", SIGNED_ACTIVATIONS)
def test_a_trained_norm_before_its_activation_is_fused(state_file, out, activation, seed):
    model = trained(activation, seed, is_between=False)
    assert fold(state_file(model), out, epsilon=1e-5).warnings == []
    assert ckptscope.diff(model.state_dict(), with_bn2_fused(model)).verdict == "equivalent"


@pytest.mark.parametrize(
    ("channels", "least_mean", "correlation", "is_shown"),
    [
        (64, -0.3, 0.4, False),
        (64, -0.3, 0.5, True),
        (64, -0.5, 0.5, False),  # below the floor of most activations
        (64, -0.5, 0.7, True),
        (8, -0.3, 0.5, False),  # within chance
        (8, -0.3, 0.7, True),
        (2, -0.3, 1.0, False),
    ],
)
def test_the_correlation_that_shows_an_activation(channels, least_mean, correlation, is_shown):
    ramp = np.linspace(-1, 1, channels)
    unrelated = np.cos(2 * np.pi * np.arange(0.5, channels) / channels)
    logarithms = correlation * ramp / ramp.std() + np.sqrt(2 - 2 * correlation**2) * unrelated
    assert show_activation(-least_mean * ramp, np.exp(logarithms)) == is_shown


@pytest.mark.parametrize("channels", [0, 1, 32])
def test_a_fresh_norm_shows_no_activation(channels):
    assert not show_activation(np.zeros(channels), np.ones(channels))


@pytest.mark.parametrize(("second", "is_fused"), [(nn.ReLU, False), (nn.Identity, True)])
def test_a_norm_is_doubted_where_most_others_follow_activations(state_file, out, second, is_fused):
    torch.manual_seed(0)
    model = after_features(
        conv1=nn.Conv2d(64, 64, 1), between1=nn.Tanh(), bn1=nn.BatchNorm2d(64),
        conv2=nn.Conv2d(64, 64, 1), between2=second(), bn2=nn.BatchNorm2d(64),
        conv3=nn.Conv2d(64, 64, 1), between3=nn.ReLU(), bn3=nn.BatchNorm2d(64),
    )  # fmt: skip
    fold(state_file(model), out, epsilon=1e-5)
    assert ("bn1.running_mean" not in load_file(out)) == is_fused
    fused = with_fusion(model.state_dict(), model.conv1, model.bn1)
    assert ckptscope.diff(model.state_dict(), fused).ok == is_fused


def test_a_graph_shows_an_activation_that_the_means_do_not(tmp_path, out):
    model = calibrated(Block(between=nn.Tanh()))
    conversion = fold(unfused_graph(model, tmp_path / "model.onnx"), out)
    assert conversion.warnings[0].endswith("the layer's output goes elsewhere: bn1")
    assert torch.equal(load_file(out)["conv1.weight"], model.conv1.weight)


def test_positive_means_are_no_sign_in_a_pickled_sequential(tmp_path, out):
    model = calibrated(Block())
    model.tail[1].running_mean.abs_()
    fold(torch_file(tmp_path / "model.pt", model), out, strict=True)
    torch.testing.assert_close(load_file(out), fused_by_torch(model))


def test_a_norm_after_a_transposed_convolution_is_kept(tmp_path, out):
    model = calibrated(nn.Sequential(nn.ConvTranspose2d(3, 3, 2), nn.BatchNorm2d(3)))
    conversion = fold(torch_file(tmp_path / "model.pt", model), out)
    assert "transposed convolution" in conversion.warnings[0]


def test_a_norm_before_its_namesake_is_kept(state_file, out):
    model = nn.ModuleDict({"bn1": nn.BatchNorm2d(4), "conv1": nn.Conv2d(4, 4, 1)})
    conversion = fold(state_file(model), out)
    assert "1 batch norm was kept" in conversion.warnings[0]
    assert load_file(out).keys() == model.state_dict().keys()


@pytest.mark.parametrize("epsilon", [1e-5, 1e-3])
@pytest.mark.parametrize("dynamo", [False, True])
def test_diff_verifies_what_an_exporter_fused(tmp_path, dynamo, epsilon):
    model = calibrated(Block(epsilon))
    model.bn1.running_mean.abs_()  # the exporter saw that no activation lies between
    graph = export(model, IMAGES, tmp_path / "model.onnx", dynamo)
    comparison = ckptscope.diff(model.state_dict(), graph)
    assert comparison.verdict == "equivalent", comparison.causes
    assert f"assuming epsilon {epsilon:g}" in comparison.causes[0]
    model.bn1.running_mean[0] += 0.01
    assert ckptscope.diff(graph, model.state_dict()).verdict == "different"


@pytest.mark.parametrize("dynamo", [False, True])
def test_diff_verifies_fresh_norms_after_layers_without_biases(tmp_path, dynamo):
    """Their fused biases are all zero, so one exporter shares them and the other drops them."""
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic", return_dict=False
    )
    model = transformers.ResNetModel(config).eval()
    graph = export(model, IMAGES, tmp_path / "model.onnx", dynamo)
    assert ckptscope.diff(model.state_dict(), graph).verdict == "equivalent"
    nn.init.ones_(model.embedder.embedder.normalization.bias)
    assert ckptscope.diff(model.state_dict(), graph).verdict == "different"


def test_diff_verifies_fused_weights_that_have_no_names(tmp_path):
    model = calibrated(Block())
    graph = onnx.load(export(model, IMAGES, tmp_path / "model.onnx", dynamo=False))
    for number, node in enumerate(graph.graph.node):
        node.name = f"{node.op_type}_{number}"  # as older releases of torch wrote them
    onnx.save(graph, tmp_path / "model.onnx")
    assert ckptscope.diff(model.state_dict(), tmp_path / "model.onnx").verdict == "equivalent"


def test_diff_holds_a_fusion_to_the_recorded_epsilon(tmp_path):
    model = calibrated(Block(1e-3))
    source = torch_file(tmp_path / "model.pt", model)
    assert ckptscope.diff(source, fused_by_torch(model)).verdict == "equivalent"
    wrong = ckptscope.diff(source, fused_by_torch(model, epsilon=1e-5))
    assert wrong.verdict == "different"
    assert wrong.cause_codes[0] == "wrong-fusion"
    assert "with epsilon 1e-05, where the model has 0.001" in wrong.causes[0]


def test_diff_refuses_a_fusion_across_an_activation():
    model = calibrated(Block(between=nn.ReLU()))
    comparison = ckptscope.diff(model.state_dict(), fused_by_torch(model))
    assert comparison.verdict == "different"
    assert comparison.cause_codes[0] == "unverified-fusion"
    assert "after an activation" in comparison.causes[0]


def test_diff_refuses_a_fusion_along_the_inputs():
    model = calibrated(nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)))
    wrong = nn.utils.fuse_conv_bn_eval(*model, transpose=True).state_dict(prefix="0.")
    assert ckptscope.diff(model.state_dict(), wrong).verdict == "different"


def test_diff_refuses_to_fuse_a_norm_into_the_layer_after_it(state_file):
    model = nn.Sequential()
    model.bn1, model.conv1 = nn.BatchNorm2d(3), nn.Conv2d(3, 3, 1)
    calibrated(model)
    wrong = nn.utils.fuse_conv_bn_eval(model.conv1, model.bn1).state_dict(prefix="conv1.")
    assert "pre-activation" in ckptscope.diff(state_file(model), wrong).causes[0]


def after_features(**modules):
    """A calibrated model whose last modules, of 64 channels, see features and not pixels."""
    torch.manual_seed(0)
    model = nn.Sequential()
    for name, module in {"stem": nn.Conv2d(3, 64, 3), "relu": nn.ReLU(), **modules}.items():
        model.add_module(name, module)
    return calibrated(model)


def with_square(layer_class, kernel=3):
    torch.manual_seed(0)
    return after_features(conv1=layer_class(64, 64, kernel), bn1=nn.BatchNorm2d(64))


def with_fusion(state, layer, norm, transpose=False):
    """The state after torch has fused `bn1` into `conv1`."""
    fused = nn.utils.fuse_conv_bn_eval(layer, norm, transpose=transpose)
    kept = {name: tensor for name, tensor in state.items() if not name.startswith("bn1.")}
    return kept | fused.state_dict(prefix="conv1.")


def test_the_statistics_show_a_square_transposed_convolution(state_file, out):
    model = with_square(nn.ConvTranspose2d)
    conversion = fold(state_file(model), out, epsilon=1e-5)
    assert conversion.warning_codes[0] == "norm-kept"
    assert "is a transposed convolution" in conversion.warnings[0]
    torch.testing.assert_close(load_file(out), model.state_dict())


@pytest.mark.parametrize("kernel", [2, 3])
def test_the_statistics_show_a_square_plain_convolution(state_file, out, kernel):
    model = with_square(nn.Conv2d, kernel)
    fold(state_file(model), out, epsilon=1e-5, strict=True)
    expected = with_fusion(model.state_dict(), model.conv1, model.bn1)
    torch.testing.assert_close(load_file(out), expected)


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("layer_class", [nn.Conv2d, nn.ConvTranspose2d])
def test_diff_holds_a_square_fusion_to_the_output_axis(layer_class, transpose):
    model = with_square(layer_class)
    fused = with_fusion(model.state_dict(), model.conv1, model.bn1, transpose)
    is_right = transpose == (layer_class is nn.ConvTranspose2d)
    assert ckptscope.diff(model.state_dict(), fused).ok == is_right


@pytest.mark.parametrize("forgotten", ["running_mean", "running_var"])
def test_either_statistic_shows_the_output_axis(state_file, out, monkeypatch, forgotten):
    monkeypatch.setattr(statistics, "_CHUNK_ELEMENTS", 1)  # a row at a time
    model = with_square(nn.ConvTranspose2d)
    with torch.no_grad():
        model.conv1.weight *= torch.logspace(-0.5, 0.5, 64).reshape(1, 64, 1, 1)
        model.conv1.weight[-1] = 0.01
        model.conv1.bias.normal_(std=100)
    model.bn1.reset_running_stats()
    getattr(calibrated(model).bn1, forgotten).fill_(1)
    conversion = fold(state_file(model), out, epsilon=1e-5)
    assert "is a transposed convolution" in conversion.warnings[0]


def test_a_name_leaves_doubt_where_the_statistics_show_nothing(state_file, out):
    model = nn.ModuleDict({"deconv": nn.Conv2d(4, 4, 3), "deconv_bn": nn.BatchNorm2d(4)})
    assert "may be a transposed convolution" in fold(state_file(model), out).warnings[0]


def test_a_norm_with_two_namesakes_is_kept(state_file, out):
    layers = {"conv1": nn.Conv2d(3, 4, 1), "fc1": nn.Linear(3, 4), "bn1": nn.BatchNorm2d(4)}
    warning = fold(state_file(nn.ModuleDict(layers)), out).warnings[0]
    assert "not certain" in warning
    assert "--fold-pair" in warning


def test_a_layer_that_fits_is_not_doubted_for_one_that_fits_better(state_file, out):
    model = with_square(nn.Conv2d)
    model.twin = copy.deepcopy(model.conv1)
    with torch.no_grad():
        model.twin.bias.copy_(model.bn1.running_mean - model.twin.weight.sum((1, 2, 3)))
    assert fold(state_file(model), out, epsilon=1e-5).warnings == []


def test_a_layer_is_not_doubted_for_one_that_explains_nothing(state_file, out):
    torch.manual_seed(0)
    model = after_features(conv1=nn.Conv2d(64, 96, 3, bias=False), bn1=nn.BatchNorm2d(96))
    model.bn1.running_mean.neg_()  # against the filters' sums, as where the inputs lean negative
    model.unrelated = nn.Conv2d(64, 96, 3)
    assert fold(state_file(model), out, epsilon=1e-5).warnings == []


def test_an_even_kernel_leaves_doubt_where_the_statistics_show_nothing(state_file, out):
    model = with_square(nn.ConvTranspose2d, kernel=2)
    model.bn1.reset_running_stats()
    conversion = fold(state_file(model), out, epsilon=1e-5)
    assert "may be a transposed convolution" in conversion.warnings[0]
    by_habit = with_fusion(model.state_dict(), model.conv1, model.bn1)
    assert ckptscope.diff(model.state_dict(), by_habit).cause_codes[0] == "unverified-fusion"


@pytest.fixture
def pre_activation():
    torch.manual_seed(0)
    return after_features(
        bn1=nn.BatchNorm2d(64), relu1=nn.ReLU(), conv1=nn.Conv2d(64, 64, 3),
        bn2=nn.BatchNorm2d(64), relu2=nn.ReLU(), conv2=nn.Conv2d(64, 64, 3),
    )  # fmt: skip


def test_the_statistics_show_a_pre_activation_block_of_one_width(tmp_path, out, pre_activation):
    pre_activation.bn1.running_mean.normal_()  # as after a residual sum
    save_file(pre_activation.state_dict(), tmp_path / "sorted.safetensors")
    conversion = fold(tmp_path / "sorted.safetensors", out, epsilon=1e-5)
    assert "2 batch norms were kept" in conversion.warnings[0]
    torch.testing.assert_close(load_file(out), pre_activation.state_dict())


def test_a_sign_of_an_activation_does_not_hide_the_order(tmp_path, out, pre_activation):
    pre_activation.bn1.running_mean.normal_()
    pre_activation.bn2.running_mean += 10
    save_file(pre_activation.state_dict(), tmp_path / "sorted.safetensors")
    fold(tmp_path / "sorted.safetensors", out, epsilon=1e-5)
    torch.testing.assert_close(load_file(out), pre_activation.state_dict())


def test_a_block_of_one_layer_shows_that_it_follows_the_stem(tmp_path, out):
    torch.manual_seed(0)
    block = nn.Sequential()
    block.add_module("bn1", nn.BatchNorm2d(64))
    block.add_module("conv1", nn.Conv2d(64, 64, 3))
    model = calibrated(nn.Sequential(nn.Conv2d(3, 64, 3), block))
    save_file(model.state_dict(), tmp_path / "sorted.safetensors")
    fold(tmp_path / "sorted.safetensors", out, epsilon=1e-5)
    torch.testing.assert_close(load_file(out), model.state_dict())


def test_diff_doubts_the_fusion_of_a_pre_activation_block(pre_activation):
    state = pre_activation.state_dict()
    fused = nn.utils.fuse_conv_bn_eval(pre_activation.conv2, pre_activation.bn2)
    wrong = {name: tensor for name, tensor in state.items() if not name.startswith("bn2.")}
    comparison = ckptscope.diff(state, wrong | fused.state_dict(prefix="conv2."))
    assert comparison.verdict == "different"
    assert "follow another layer" in comparison.causes[0]


@pytest.mark.parametrize(
    ("between", "is_fused"), [(nn.Tanh, False), (nn.Dropout, True), (nn.Identity, True)]
)
@pytest.mark.parametrize("is_sequential", [True, False])
def test_what_a_pickled_module_has_between_the_two(tmp_path, out, is_sequential, between, is_fused):
    model = after_features(conv1=nn.Conv2d(64, 64, 3), between=between(), bn1=nn.BatchNorm2d(64))
    if not is_sequential:
        model = nn.ModuleDict(dict(model.named_children()))
    conversion = fold(torch_file(tmp_path / "model.pt", model), out)
    assert bool(conversion.summary["folded"]) == is_fused
