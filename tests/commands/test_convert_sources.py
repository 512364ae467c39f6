"""Several sources: averaged, or grafted."""

import json

import pytest
import torch
import transformers
from builders import FIXTURES, safetensors_file, torch_file
from models import assert_same_logits, edit_json, llama, loaded, saved, trained, with_tokenizer
from safetensors.torch import load_file

import ckptscope

CLASSIFIER = transformers.LlamaForSequenceClassification


def files(folder, *state_dicts):
    return [
        safetensors_file(folder / f"{number}.safetensors", tensors)
        for number, tensors in enumerate(state_dicts)
    ]


@pytest.mark.parametrize("weights", [None, [0.2, 0.3, 0.5], "1,1,-1", "1,0,3"])
def test_an_average_has_the_logits_of_one_made_in_torch(tmp_path, weights):
    models = [llama(seed=seed) for seed in range(3)]
    folders = [saved(model, tmp_path / str(seed)) for seed, model in enumerate(models)]
    ckptscope.convert(folders, tmp_path / "soup", average=True, weights=weights, strict=True)

    shares = json.loads(f"[{weights}]") if isinstance(weights, str) else weights or [1, 1, 1]
    pairs = list(zip(shares, (model.state_dict() for model in models), strict=True))
    expected = llama()
    expected.load_state_dict(
        {name: sum(s * own[name] for s, own in pairs) / sum(shares) for name in pairs[0][1]}
    )
    assert_same_logits(loaded(tmp_path / "soup"), expected, tolerance=0)


def test_half_precision_is_summed_in_float32_and_rounded_once(tmp_path, out):
    torch.manual_seed(0)
    values = [(6e4 * torch.rand(600_000)).half() for _ in range(3)]
    ckptscope.convert(files(tmp_path, *({"w": value} for value in values)), out, average=True)
    assert torch.equal(load_file(out)["w"], (sum(value.float() for value in values) / 3).half())


def test_sources_of_different_dtypes_and_formats_give_float32(tmp_path, out):
    first = safetensors_file(tmp_path / "a.safetensors", {"w": torch.ones(2).bfloat16()})
    second = torch_file(tmp_path / "b.pt", {"state_dict": {"w": torch.full((2,), 1.001)}})
    ckptscope.convert([first, second], out, average=True)
    assert torch.equal(load_file(out)["w"], (1 + torch.full((2,), 1.001)) / 2)


def test_what_all_sources_share_stays_exact(tmp_path, out):
    torch.manual_seed(0)
    frozen = {"w": torch.randn(999), "mask": torch.full((2,), torch.finfo().min)}
    ckptscope.convert(files(tmp_path, *[frozen] * 3), out, average=True, strict=True)
    torch.testing.assert_close(load_file(out), frozen, atol=0, rtol=0)


def test_integers_are_the_first_sources(tmp_path, out):
    saves = [
        {"bn.num_batches_tracked": torch.tensor(2**40 + n), "order": torch.tensor([n, 1 - n])}
        for n in (0, 1)
    ]
    conversion = ckptscope.convert(files(tmp_path, *saves), out, average=True)
    torch.testing.assert_close(load_file(out), saves[0], atol=0, rtol=0)
    assert conversion.warning_codes == ["not-averaged"]
    assert "in order;" in conversion.warnings[0]


@pytest.mark.parametrize(("weights", "codes"), [("1,1", ["non-finite"]), ("1,0", [])])
def test_a_diverged_save_is_noticed(tmp_path, out, weights, codes):
    sources = files(tmp_path, {"w": torch.ones(2)}, {"w": torch.full((2,), torch.nan)})
    assert ckptscope.convert(sources, out, average=True, weights=weights).warning_codes == codes


@pytest.mark.parametrize(
    ("other", "options", "words"),
    [
        ({"v": torch.ones(2)}, {}, "lacks w"),
        ({"w": torch.ones(2), "v": torch.ones(2)}, {}, "0.safetensors lacks v"),
        ({"w": torch.ones(1)}, {}, "w is 2 of float32 .* and 1 of"),
        ({"w": torch.ones(2).long()}, {}, "of int64"),
        ({"w": torch.ones(2)}, {"weights": "1"}, "1 number, for 2"),
        ({"w": torch.ones(2)}, {"weights": "1,x"}, "not a list"),
        ({"w": torch.ones(2)}, {"weights": "1,-1"}, "add up to 0"),
        ({"w": torch.ones(2)}, {"weights": "1,nan"}, "add up to nan"),
        ({"w": torch.ones(2)}, {"weights": "1,1", "average": False}, "is for an average"),
        ({"w": torch.ones(2)}, {"average": False}, "both .* give w"),
        ({"w": torch.ones(2)}, {"adapter": "lora"}, "take one source"),
    ],
)
def test_what_cannot_be_combined_is_refused(tmp_path, out, other, options, words):
    sources = files(tmp_path, {"w": torch.ones(2)}, other)
    with pytest.raises(ckptscope.UsageError, match=words):
        ckptscope.convert(sources, out, **{"average": True} | options)
    assert not out.parent.exists()


def test_quantized_sources_need_dequantize(out):
    source = FIXTURES / "quantized/bitsandbytes-nf4"
    with pytest.raises(ckptscope.UsageError, match="quantized"):
        ckptscope.convert([source, source], out, average=True)
    ckptscope.convert([source, source], out, average=True, dequantize=True)
    assert ckptscope.diff(source, out).ok


def test_an_unknown_quantization_is_not_averaged(tmp_path, out):
    source = saved(llama(), tmp_path / "a")
    edit_json(source / "config.json", quantization_config={"quant_method": "unheard-of"})
    with pytest.raises(ckptscope.UsageError, match="is quantized"):
        ckptscope.convert([source, source], out, average=True)


def test_no_source_is_overwritten(tmp_path):
    sources = files(tmp_path, {"w": torch.ones(2)}, {"w": torch.zeros(2)})
    with pytest.raises(ckptscope.UsageError, match="is an input"):
        ckptscope.convert(sources, sources[1], average=True, force=True)


def test_configs_that_disagree_need_a_choice(tmp_path):
    folders = [saved(llama(seed=seed), tmp_path / str(seed)) for seed in range(2)]
    edit_json(folders[1] / "config.json", rms_norm_eps=0.1, attention_dropout=0.5)
    with pytest.raises(ckptscope.UsageError, match=r"differ in rms_norm_eps$"):
        ckptscope.convert(folders, tmp_path / "soup", average=True)
    ckptscope.convert(folders, tmp_path / "soup", average=True, config=folders[1])
    assert loaded(tmp_path / "soup").config.rms_norm_eps == 0.1


@pytest.mark.parametrize(
    ("other", "words"),
    [({"tokens": 95, "added": ["<new>"]}, "tokens"), ({"chat_template": "{{ 1 }}"}, "chat")],
)
def test_tokenizers_that_disagree_need_a_choice(tmp_path, other, words):
    a = with_tokenizer(saved(llama(), tmp_path / "a"))
    b = with_tokenizer(saved(llama(seed=1), tmp_path / "b"), **other)
    with pytest.raises(ckptscope.UsageError, match=f"different {words}"):
        ckptscope.convert([a, b], tmp_path / "soup", average=True)
    assert ckptscope.convert([a, b], tmp_path / "soup", average=True, config=b).warnings == []


def test_adapters_of_different_scales_or_targets_are_not_combined(tmp_path, out):
    def adapter(name, **options):
        return saved(trained(llama(), **{"target_modules": ["q_proj"]} | options), tmp_path / name)

    first = adapter("first")
    assert ckptscope.convert([first, adapter("alike")], out, average=True).summary["averaged"] == 4
    with pytest.raises(ckptscope.UsageError, match="different targets or scales"):
        ckptscope.convert([first, adapter("strong", lora_alpha=32)], out, average=True)
    with pytest.raises(ckptscope.UsageError, match="different targets or scales"):
        ckptscope.convert([first, adapter("other", target_modules=["v_proj"])], tmp_path / "both")


def test_a_graft_gets_the_config_of_its_head_and_the_tokenizer_of_its_embedding(tmp_path, run):
    body = llama(pad_token_id=0)
    head = llama(CLASSIFIER, seed=1, pad_token_id=0, id2label={0: "a", 1: "b", 2: "c"})
    a = with_tokenizer(saved(body, tmp_path / "a"))
    b = with_tokenizer(saved(head, tmp_path / "b"), tokens=50)
    output = tmp_path / "grafted"
    outcome = run("convert", f"{a}::model.*", f"{b}::score.*", "-o", output, "--strict", "--json")

    assert outcome.json["sources"] == [str(a), str(b)]
    assert [item["name"] for item in outcome.json["left_out"]] == ["lm_head.weight"]
    head.model = body.model
    assert_same_logits(loaded(output, transformers.AutoModelForSequenceClassification), head)
    assert len(transformers.AutoTokenizer.from_pretrained(output)) == 96


def test_a_grafted_head_is_untied(tmp_path):
    body, head = llama(tie_word_embeddings=True), llama(seed=1)
    sources = [saved(body, tmp_path / "a"), f"{saved(head, tmp_path / 'b')}::lm_head.*"]
    ckptscope.convert(sources, tmp_path / "grafted")
    head.model = body.model
    model = loaded(tmp_path / "grafted")
    assert not model.config.tie_word_embeddings
    assert_same_logits(model, head)


def test_a_graft_that_no_config_fits_gets_none(tmp_path):
    a, b = saved(llama(), tmp_path / "a"), saved(llama(hidden_size=16), tmp_path / "b")
    conversion = ckptscope.convert([f"{a}::model.*", f"{b}::lm_head.*"], tmp_path / "grafted")
    assert conversion.warning_codes == ["file-not-written"]
    assert conversion.companions == []


def test_a_glob_that_selects_nothing_is_an_error(tmp_path, out):
    first, second = files(tmp_path, {"w": torch.ones(2)}, {"v": torch.ones(2)})
    with pytest.raises(ckptscope.UsageError, match=r"no tensor of .*1\.safetensors"):
        ckptscope.convert([first, f"{second}::head.*"], out)


def test_a_path_or_a_glob_may_hold_two_colons(tmp_path, out):
    odd = safetensors_file(tmp_path / "a::b.safetensors", {"w": torch.ones(2)})
    (other,) = files(tmp_path, {"onnx::v": torch.ones(2), "u": torch.ones(2)})
    ckptscope.convert([odd, f"{other}::onnx::*"], out)
    assert set(load_file(out)) == {"w", "onnx::v"}
