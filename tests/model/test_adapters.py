"""Adapters that peft and diffusers save, against what those libraries merge."""

import re
import shutil

import gguf
import peft
import pytest
import torch
import transformers
from builders import FIXTURES, gguf_file, safetensors_file, torch_file, weights
from invariants import codes, message
from models import edit_json, edit_tensors, gpt2, llama, resnet, saved, tiny, trained
from safetensors.torch import load_file

import ckptscope

ATTENTION = ["q_proj", "v_proj"]
CASES = {
    "plain": (llama, {"target_modules": "all-linear"}),
    "rslora": (llama, {"target_modules": ATTENTION, "use_rslora": True}),
    "dora": (llama, {"target_modules": ["q_proj", "up_proj"], "use_dora": True}),
    "patterns": (
        llama,
        {
            "target_modules": ATTENTION,
            "rank_pattern": {"layers.1.self_attn.q_proj": 2},
            "alpha_pattern": {"v_proj": 3},
        },
    ),
    "conv1d": (gpt2, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "conv1d-unstated": (gpt2, {"target_modules": ["c_attn", "c_proj"]}),
    "conv1d-dora": (gpt2, {"target_modules": ["c_proj"], "fan_in_fan_out": True, "use_dora": True}),
    "embedding": (llama, {"target_modules": ["embed_tokens", "lm_head"]}),
    "embedding-dora": (llama, {"target_modules": ["embed_tokens"], "use_dora": True}),
    "convolution": (resnet, {"target_modules": ["convolution"]}),
    "convolution-dora": (resnet, {"target_modules": ["convolution"], "use_dora": True}),
    "renamed-on-loading": (
        lambda: tiny("ViTForImageClassification", image_size=8, patch_size=4),
        {"target_modules": "all-linear"},
    ),
    "head-of-another-name": (
        lambda: tiny("GPTNeoXForCausalLM"),
        {"target_modules": ["dense"], "modules_to_save": ["lm_head"]},
    ),
    "conv1d-among-linears": (
        lambda: tiny("DecisionTransformerModel", n_head=4, n_layer=1),
        {"target_modules": ["attn.c_proj", "predict_state"]},
    ),
    "task-head-with-biases": (
        lambda: tiny("BertForSequenceClassification"),
        {"target_modules": ["query"], "bias": "all", "task_type": "SEQ_CLS"},
    ),
    "saved-whole": (llama, {"target_modules": ATTENTION, "modules_to_save": ["lm_head", "norm"]}),
    "untied-by-saving": (
        lambda: llama(tie_word_embeddings=True),
        {"target_modules": ATTENTION, "modules_to_save": ["lm_head"]},
    ),
    "bias": (
        lambda: llama(attention_bias=True),
        {"target_modules": ATTENTION, "lora_bias": True, "bias": "all"},
    ),
}


def fine_tune(folder, build=llama, dtype=torch.float32, **options):
    """The folders of a base, of an adapter for it, and of peft's merge."""
    base = saved(model := build().to(dtype), folder / "base")
    lora = saved(
        model := trained(model, **{"target_modules": ATTENTION} | options), folder / "lora"
    )
    return base, lora, saved(model.merge_and_unload(), folder / "merged")


@pytest.fixture
def tuned(tmp_path):
    return fine_tune(tmp_path)


def findings(target, **options):
    return ckptscope.check(target, **options).checkpoints[0].manifest


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_merges_as_peft_does(tmp_path, case, dtype):
    build, options = CASES[case]
    base, lora, merged = fine_tune(tmp_path, build, dtype, **options)
    assert not codes(findings(lora, base=base), "error", "warning")
    comparison = ckptscope.diff(base, merged, adapter=lora)
    assert comparison.verdict == "equivalent", comparison.adapter
    assert comparison.adapter.applied == pytest.approx(1, abs=0.02)
    ckptscope.convert(base, tmp_path / "ours", adapter=lora, strict=True)
    ours, theirs = (
        type(build()).from_pretrained(folder).state_dict() for folder in (tmp_path / "ours", merged)
    )
    step = {"atol": 1e-6, "rtol": 1e-5} if dtype is torch.float32 else {"atol": 2e-4, "rtol": 2**-6}
    torch.testing.assert_close(ours, theirs, **step)


def test_inspect_describes_it(tmp_path):
    _, lora, _ = fine_tune(tmp_path, rank_pattern={"v_proj": 2}, modules_to_save=["lm_head"])
    described = ckptscope.inspect(lora).to_json()["checkpoints"][0]
    assert described["model"]["kind"] == "adapter"
    adapter = described["adapter"]
    assert adapter["method"] == "LoRA"
    assert adapter["ranks"] == [2, 4]
    assert adapter["alpha"] == 8
    assert adapter["scales"] == [2, 4]
    assert adapter["targets"] == [
        f"model.layers.{n}.self_attn.{name}" for n in (0, 1) for name in ATTENTION
    ]
    assert adapter["saved_whole"] == ["lm_head"]


def rescaled(tuned, multiple, only=""):
    base = load_file(tuned[0] / "model.safetensors")

    def change(merged):
        for name in (name for name in merged if only in name):
            merged[name] = (
                base[name].float() + multiple * (merged[name].float() - base[name].float())
            ).to(base[name].dtype)

    edit_tensors(tuned[2] / "model.safetensors", change)
    return ckptscope.diff(tuned[0], tuned[2], adapter=tuned[1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("multiple", "only", "answer"),
    [
        (0, "", "never merged"),
        (2, "", "2.00 × the adapter, so it was merged twice"),
        (0.5, "", "0.50 × the adapter"),
        (0, "layers.1.", "skipped 2 of 4 targets: model.layers.1."),
    ],
)
def test_a_wrong_merge_is_named(tmp_path, dtype, multiple, only, answer):
    comparison = rescaled(fine_tune(tmp_path, dtype=dtype), multiple, only)
    assert comparison.verdict == "different"
    assert answer in comparison.adapter.answer


def test_a_merge_into_a_base_that_was_cast_on_loading(tmp_path, tuned):
    base, lora, _ = tuned
    narrow = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
    merged = saved(peft.PeftModel.from_pretrained(narrow, lora).merge_and_unload(), tmp_path / "b")
    assert ckptscope.diff(base, merged, adapter=lora).verdict == "equivalent"


def test_a_thousandth_too_much_is_more_than_float32_rounds(tuned):
    assert rescaled(tuned, 1.001).verdict == "different"


def test_an_untargeted_tensor_that_changed(tuned, run):
    base, lora, merged = tuned
    edit_tensors(merged / "model.safetensors", lambda tensors: tensors["model.norm.weight"].zero_())
    outcome = run("diff", base, merged, "--adapter", lora)
    assert outcome.code == 1
    assert (
        "different: 1 tensor that the adapter doesn't target changed: model.norm.weight"
        in outcome.out
    )


def test_an_update_lost_to_rounding(tmp_path):
    base, lora, merged = fine_tune(tmp_path, dtype=torch.bfloat16, lora_alpha=0.002)
    comparison = ckptscope.diff(base, merged, adapter=lora)
    assert comparison.verdict == "different"
    assert "lost to rounding" in comparison.adapter.answer


def test_one_large_update_does_not_hide_the_loss_of_the_others(tmp_path):
    alphas = {"lora_alpha": 0.002, "alpha_pattern": {"layers.0.self_attn.q_proj": 16}}
    base, lora, merged = fine_tune(tmp_path, dtype=torch.bfloat16, **alphas)
    assert "lost to rounding" in ckptscope.diff(base, merged, adapter=lora).adapter.answer
    with pytest.raises(ckptscope.UsageError, match="too small for bfloat16"):
        ckptscope.convert(base, tmp_path / "out", adapter=lora)
    accepted = ckptscope.convert(base, tmp_path / "out", adapter=lora, dtype="bfloat16")
    assert accepted.warning_codes == ["update-lost"]


def test_diff_with_an_adapter_points_to_the_commands(tuned):
    assert "--base" in ckptscope.diff(tuned[0], tuned[1]).causes[0]


def test_an_untrained_adapter(tmp_path):
    lora = saved(peft.get_peft_model(llama(), peft.LoraConfig(target_modules=ATTENTION)), tmp_path)
    assert codes(findings(lora), "error", "warning") == {"untrained-adapter"}


def test_an_empty_adapter(tuned):
    edit_tensors(tuned[1] / "adapter_model.safetensors", dict.clear)
    assert codes(findings(tuned[1]), "error") == {"no-tensors"}


def test_a_half_without_its_partner(tuned):
    edit_tensors(tuned[1] / "adapter_model.safetensors", dict.popitem)
    assert "lacks the other half" in message(findings(tuned[1]), "adapter-mismatch")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"r": 8}, "says rank 8"),
        ({"use_dora": True}, "no magnitude"),
        ({"target_modules": ["q_proj"]}, "ignore"),
    ],
)
def test_a_config_at_odds_with_the_tensors(tuned, changes, words):
    edit_json(tuned[1] / "adapter_config.json", **changes)
    assert words in message(findings(tuned[1], quick=True), "adapter-mismatch")


@pytest.mark.parametrize(
    ("prefix", "words"),
    [
        ("base_model.model.", "`model.` inserted"),
        ("base_model.model.model.model.", "`model.` removed"),
    ],
)
def test_a_wrong_prefix(tuned, prefix, words):
    base, lora, _ = tuned
    edit_json(lora / "adapter_config.json", task_type="CAUSAL_LM")
    tensors = load_file(lora / "adapter_model.safetensors")
    safetensors_file(
        lora / "adapter_model.safetensors",
        {name.replace("base_model.model.model.", prefix): value for name, value in tensors.items()},
    )
    assert f"no target exists in the base; all would with {words}" in message(
        findings(lora, base=base), "adapter-mismatch"
    )


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"hidden_size": 64}, "another width"),
        ({"num_hidden_layers": 1}, "lacks 2 of 4"),
        ({"num_hidden_layers": 3}, "lacks 2 modules of the base"),
    ],
)
def test_another_base(tuned, tmp_path, changes, words):
    other = saved(llama(**changes), tmp_path / "other")
    assert words in message(findings(tuned[1], base=other), "adapter-mismatch")


def test_a_misfit_is_refused_before_anything_is_written(tuned, tmp_path, out):
    with pytest.raises(ckptscope.DamageError, match="another width"):
        ckptscope.convert(saved(llama(hidden_size=64), tmp_path / "other"), out, adapter=tuned[1])
    assert not out.parent.exists()


def test_a_remote_base_gives_only_its_headers(tuned, server):
    shutil.copytree(saved(llama(vocab_size=40_000), tuned[0]), server.root / "base")
    session = ckptscope.Session()
    assert ckptscope.check(
        tuned[1], base=f"{server.url}/base/model.safetensors", session=session
    ).ok
    assert session.traffic[1] < (tuned[0] / "model.safetensors").stat().st_size / 10


def test_a_task_head_and_a_bare_base(tmp_path):
    base = saved(llama(transformers.LlamaModel), tmp_path / "base")
    model = trained(
        transformers.LlamaForSequenceClassification.from_pretrained(base),
        target_modules=ATTENTION,
        task_type="SEQ_CLS",
    )
    lora = saved(model, tmp_path / "lora")
    assert ckptscope.diff(
        base, saved(model.merge_and_unload(), tmp_path / "merged"), adapter=lora
    ).ok


def test_a_grown_vocabulary(tmp_path):
    base = saved(model := llama(tie_word_embeddings=True), tmp_path / "base")
    model.resize_token_embeddings(100, mean_resizing=False)
    lora = saved(
        model := trained(model, target_modules=ATTENTION),
        tmp_path / "lora",
        save_embedding_layers=True,
    )
    ckptscope.convert(base, tmp_path / "ours", adapter=lora)
    torch.testing.assert_close(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours").state_dict(),
        model.merge_and_unload().state_dict(),
    )


def test_no_config_and_no_alpha(tuned, run, out):
    base, lora, merged = tuned
    (lora / "adapter_config.json").unlink()
    assert "scale unknown" in run("inspect", lora).out
    assert "scale" in run("convert", base, "--adapter", lora, "-o", out).err
    assert ckptscope.diff(base, merged, adapter=lora).adapter.applied == pytest.approx(2)
    assert ckptscope.diff(base, merged, adapter=lora, adapter_scale=2).ok


@pytest.mark.parametrize(
    ("method", "options", "name"),
    [
        (peft.IA3Config, {"target_modules": ["k_proj"], "feedforward_modules": []}, "IA3"),
        (peft.LoHaConfig, {"target_modules": ATTENTION}, "LoHa"),
        (peft.LoKrConfig, {"target_modules": ATTENTION}, "LoKr"),
        (
            peft.PromptTuningConfig,
            {"task_type": "CAUSAL_LM", "num_virtual_tokens": 4},
            "prompt tuning",
        ),
    ],
)
def test_other_methods_are_named_and_not_applied(tmp_path, out, method, options, name):
    base, lora = (
        saved(llama(), tmp_path / "base"),
        saved(trained(llama(), method, **options), tmp_path / "lora"),
    )
    assert ckptscope.inspect(lora).checkpoints[0].adapter.method == name
    assert f"can't apply {name}" in message(findings(lora), "not-checked")
    with pytest.raises(ckptscope.UsageError, match=name):
        ckptscope.convert(base, out, adapter=lora)


def test_a_model_with_its_lora_layers_is_no_adapter():
    assert (
        ckptscope.inspect(trained(llama(), target_modules=ATTENTION).state_dict())
        .checkpoints[0]
        .adapter
        is None
    )


def test_a_quantized_base(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        saved(llama(hidden_size=64, intermediate_size=64), tmp_path / "float"),
        quantization_config=transformers.BitsAndBytesConfig(load_in_4bit=True),
        device_map="cpu",
    )
    base = saved(model, tmp_path / "base")
    lora = saved(trained(model, target_modules=ATTENTION), tmp_path / "lora")
    with pytest.raises(ckptscope.UsageError, match="quantized"):
        ckptscope.convert(base, tmp_path / "ours", adapter=lora)
    ckptscope.convert(base, tmp_path / "ours", adapter=lora, dequantize=True)
    ckptscope.convert(base, tmp_path / "plain", dequantize=True)
    theirs = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain"), lora
    ).merge_and_unload()
    torch.testing.assert_close(load_file(tmp_path / "ours/model.safetensors"), theirs.state_dict())


def as_gguf(lora, path, alpha):
    """As llama.cpp's convert_lora_to_gguf.py writes it."""
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2), {}
    for name, value in load_file(lora / "adapter_model.safetensors").items():
        module, half = re.fullmatch(r"base_model\.model\.(.*)\.lora_([AB])\.weight", name).groups()
        if half == "B" and (heads := {"q_proj": 4, "k_proj": 2}.get(module[-6:])):
            value = value.reshape(heads, 2, -1, value.shape[1]).swapaxes(1, 2).reshape(value.shape)
        tensors[f"{names.get_name(module)}.weight.lora_{half.lower()}"] = value.half()
    return gguf_file(
        path,
        tensors,
        fields={"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": alpha},
    )


def test_pairs_with_its_gguf(tmp_path):
    _, lora, _ = fine_tune(tmp_path, target_modules="all-linear")
    comparison = ckptscope.diff(lora, as_gguf(lora, tmp_path / "lora.gguf", 8.0))
    assert comparison.verdict == "equivalent"
    assert comparison.settings == []
    assert "lora_alpha" in [
        row.name
        for row in ckptscope.diff(as_gguf(lora, tmp_path / "other.gguf", 4.0), lora).settings
    ]


def test_diffusers_and_kohya(tmp_path):
    import diffusers
    from diffusers.utils import convert_state_dict_to_diffusers, convert_state_dict_to_kohya

    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(8, 8),
        norm_num_groups=4,
        layers_per_block=1,
        cross_attention_dim=8,
        attention_head_dim=2,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    )
    base = saved(unet, tmp_path / "base")
    config = peft.LoraConfig(
        r=2, lora_alpha=2, target_modules=["to_q", "to_out.0", "conv1"], init_lora_weights=False
    )
    unet.add_adapter(config)
    state = peft.get_peft_model_state_dict(unet)
    diffusers.StableDiffusionPipeline.save_lora_weights(
        tmp_path / "diffusers",
        convert_state_dict_to_diffusers(state),
        unet_lora_adapter_metadata=config.to_dict(),
    )
    kohya = safetensors_file(
        tmp_path / "kohya.safetensors",
        convert_state_dict_to_kohya({f"unet.{name}": value for name, value in state.items()}),
        {"ss_steps": "1200", "ss_base_model_version": "sd_v1"},
    )
    unet.fuse_lora()
    unet.unload_lora()
    for lora in (tmp_path / "diffusers", kohya):
        assert not codes(findings(lora, base=base), "error", "warning")
        assert ckptscope.diff(base, unet.state_dict(), adapter=lora).ok
    assert ckptscope.diff(tmp_path / "diffusers", kohya).ok
    summary = ckptscope.inspect(kohya).checkpoints[0].adapter
    assert summary.convention == "kohya"
    assert summary.base == "sd_v1"
    assert summary.training == {"steps": "1200"}


def test_a_bare_component_is_the_one_whose_shapes_fit(tmp_path, out):
    matrices = {"fc1.weight": torch.zeros(8, 4), "fc2.weight": torch.zeros(8, 4)}
    base = safetensors_file(tmp_path / "base.safetensors", matrices)
    halves = {}
    for module, outputs in (("lora_te2_fc1", 16), ("lora_te2_fc2", 16), ("lora_te1_fc1", 8)):
        halves[f"{module}.lora_down.weight"] = torch.ones(1, 4)
        halves[f"{module}.lora_up.weight"] = torch.ones(outputs, 1)
        halves[f"{module}.alpha"] = torch.tensor(1.0)
    ckptscope.convert(base, out, adapter=safetensors_file(tmp_path / "lora.safetensors", halves))
    assert load_file(out)["fc1.weight"].equal(torch.ones(8, 4))


def test_a_model_with_a_prompt_of_its_own_is_no_adapter():
    assert (
        ckptscope.inspect(weights() | {"prompt_embeddings": torch.ones(2, 4)})
        .checkpoints[0]
        .adapter
        is None
    )


@pytest.mark.parametrize(
    ("prefix", "code"), [("", "loader-refuses"), ("module.base_model.model.", "adapter-mismatch")]
)
def test_names_that_peft_would_pass_over(tuned, prefix, code):
    tensors = load_file(path := tuned[1] / "adapter_model.safetensors")
    safetensors_file(
        path, {name.replace("base_model.model.", prefix): value for name, value in tensors.items()}
    )
    assert codes(findings(tuned[1]), "error", "warning") == {code}


@pytest.mark.parametrize("lost", ["v_proj", "layers.0.", "lm_head"])
def test_an_adapter_that_lacks_what_its_config_names(tmp_path, lost):
    base, lora, _ = fine_tune(
        tmp_path, target_modules=r".*\.[qv]_proj", modules_to_save=["lm_head"]
    )
    edit_tensors(
        lora / "adapter_model.safetensors",
        lambda tensors: [tensors.pop(name) for name in list(tensors) if lost in name],
    )
    assert lost in message(findings(lora, base=base), "adapter-mismatch")


@pytest.mark.parametrize(
    ("name", "shape"),
    [("model.norm.weight", (64,)), ("lm_head.weight", (80, 32)), ("model.layers.7.x.weight", (2,))],
)
def test_a_tensor_saved_whole_that_does_not_fit(tuned, name, shape):
    edit_tensors(
        tuned[1] / "adapter_model.safetensors",
        lambda tensors: tensors.update({f"base_model.model.{name}": torch.ones(shape)}),
    )
    assert codes(findings(tuned[1], base=tuned[0]), "error") == {"adapter-mismatch"}


def test_merging_nan_is_a_warning(tuned, out):
    edit_tensors(
        tuned[1] / "adapter_model.safetensors",
        lambda tensors: next(iter(tensors.values())).fill_(torch.nan),
    )
    assert "NaN" in ckptscope.convert(tuned[0], out, adapter=tuned[1]).warnings[0]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda tensors, name: tensors[name][0].fill_(torch.nan), "not finite"),
        (dict.pop, "B lacks"),
    ],
)
def test_a_target_that_cannot_be_compared(tuned, change, words):
    edit_tensors(
        tuned[2] / "model.safetensors",
        lambda tensors: change(tensors, "model.layers.0.self_attn.q_proj.weight"),
    )
    assert words in ckptscope.diff(tuned[0], tuned[2], adapter=tuned[1]).adapter.answer


def test_the_sides_swapped(tuned):
    assert (
        "A is the merged one" in ckptscope.diff(tuned[2], tuned[0], adapter=tuned[1]).adapter.answer
    )


@pytest.mark.parametrize("selection", [{"all": True}, {"state_key": "state_dict.model"}], ids=str)
def test_an_unmerged_model_does_not_pass_under_other_names(tmp_path, out, selection):
    state = load_file(FIXTURES / "tuning/base/model.safetensors")
    base = torch_file(tmp_path / "base.pt", {"state_dict": state})
    with pytest.raises(ckptscope.UsageError, match="the model's own names"):
        ckptscope.diff(base, base, adapter=FIXTURES / "tuning/lora", **selection)
    with pytest.raises(ckptscope.UsageError, match="the model's own names"):
        ckptscope.convert(base, out, adapter=FIXTURES / "tuning/lora", **selection)
