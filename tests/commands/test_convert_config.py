"""`convert --config` gives a folder that transformers loads, as the model that was trained."""

import pytest
import torch
import transformers
from models import assert_same_logits, edit_json, llama, saved, trained, with_tokenizer
from runs import edit_save
from safetensors.torch import save_file
from sharded import SHARDED, assert_bit_for_bit, converted, copy_of, truth
from torch import nn

import ckptscope


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values())
    return model


def config_in(folder, **sizes):
    sizes = {"num_hidden_layers": 1, "rms_norm_eps": 1e-5, "tie_word_embeddings": False} | sizes
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"], **sizes).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", ["dtensor_tp", "sharded_tensor", "hf_writer", "titan/step-4"])
def test_transformers_loads_the_output(name, tmp_path, run):
    assert run("convert", SHARDED / name, "--config", SHARDED / "config", "-o", tmp_path).code == 0
    assert_bit_for_bit(load(tmp_path).state_dict(), truth(name))


@pytest.mark.parametrize("change", [{"num_hidden_layers": 2}, {"intermediate_size": 12}])
def test_another_models_config_is_refused(change, tmp_path):
    config = copy_of("config", tmp_path)
    edit_json(config / "config.json", **change)
    with pytest.raises(ckptscope.UsageError, match="would not load"):
        ckptscope.convert(SHARDED / "dtensor_tp", tmp_path / "out", config=config)
    assert not (tmp_path / "out").exists()


def test_the_config_gets_the_dtype_of_the_weights(tmp_path):
    config = copy_of("config", tmp_path)
    edit_json(config / "config.json", dtype="bfloat16")
    ckptscope.convert(SHARDED / "dtensor_tp", tmp_path / "out", config=config)
    assert load(tmp_path / "out").dtype == torch.float32


def test_it_needs_a_config_and_a_folder_to_write_to(tmp_path):
    with pytest.raises(ckptscope.UsageError, match="folder"):
        converted(SHARDED / "dtensor", tmp_path, config=SHARDED / "config")
    with pytest.raises(ckptscope.NotFoundError, match=r"config\.json"):
        ckptscope.convert(SHARDED / "dtensor", tmp_path / "out", config=tmp_path)


def test_a_config_that_ties_a_head_of_its_own_is_refused(tmp_path):
    config = saved(llama(tie_word_embeddings=True), tmp_path / "config")
    source, output = saved(llama(), tmp_path / "untied"), tmp_path / "out"
    with pytest.raises(ckptscope.UsageError, match=r"ties lm_head\.weight to model\.embed_tokens"):
        ckptscope.convert(source, output, config=config)
    assert not output.exists()
    ckptscope.convert(source, output, config=config, exclude="lm_head.*")
    assert ckptscope.check(output).ok


def test_a_tokenizer_with_more_tokens_than_rows_is_a_warning(tmp_path):
    config = with_tokenizer(saved(llama(), tmp_path / "config"), tokens=97)
    conversion = ckptscope.convert(saved(llama(), tmp_path / "a"), tmp_path / "out", config=config)
    assert conversion.warning_codes == ["stale-config"]


def test_a_head_that_equals_the_embedding_may_be_tied(tmp_path):
    model = llama(tie_word_embeddings=True)
    torch.save({name: own.clone() for name, own in model.state_dict().items()}, tmp_path / "a.pt")
    ckptscope.convert(tmp_path / "a.pt", tmp_path / "out", config=saved(model, tmp_path / "config"))
    assert_same_logits(load(tmp_path / "out"), model)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_the_config_follows_an_adapter_that_unties_the_head(tmp_path):
    base = saved(llama(tie_word_embeddings=True), tmp_path / "base")
    model = trained(load(base), target_modules=["q_proj"], modules_to_save=["lm_head"])
    adapter = saved(model, tmp_path / "adapter")
    ckptscope.convert(base, tmp_path / "out", config=base, adapter=adapter)
    assert_same_logits(load(tmp_path / "out"), model)


MEGATRON_SIZES = {
    "vocab_size": 13,
    "hidden_size": 32,
    "intermediate_size": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
}


def test_megatrons_llama_gives_megatrons_logits(tmp_path):
    config = config_in(tmp_path / "config", **MEGATRON_SIZES)
    ckptscope.convert(SHARDED / "megatron_llama", tmp_path / "out", config=config)
    logits = load(tmp_path / "out")(torch.arange(4)[None]).logits[0]
    torch.testing.assert_close(logits, truth("megatron_llama")["logits"], atol=1e-4, rtol=1e-4)


def test_megatrons_other_rotation_is_refused(tmp_path):
    folder = copy_of("megatron_llama", tmp_path)
    for file in folder.rglob("*.pt"):
        edit_save(file, lambda state: state.update(args={"rotary_interleaved": True}))
    config = config_in(tmp_path / "config", **MEGATRON_SIZES)
    with pytest.raises(ckptscope.UsageError, match="rotary_interleaved"):
        ckptscope.convert(folder, tmp_path / "out", config=config)


def test_megatrons_gpt_is_no_llama(tmp_path):
    sizes = {"vocab_size": 24, "hidden_size": 12, "intermediate_size": 12}
    config = config_in(tmp_path / "config", num_attention_heads=3, **sizes)
    with pytest.raises(ckptscope.UsageError, match="not part of such a model"):
        ckptscope.convert(SHARDED / "megatron_dist", tmp_path / "out", config=config)


def metas_logits(weights, ids, heads):
    """Run one layer as Meta's code does, which turns each two neighbours as a complex number."""

    def linear(hidden, name):
        return hidden @ weights[f"{name}.weight"].T

    def norm(hidden, name):
        return nn.functional.rms_norm(hidden, hidden.shape[-1:], weights[f"{name}.weight"], 1e-5)

    def turned(vectors):
        size = vectors.shape[-1]
        angles = torch.arange(len(ids))[:, None] / 10_000 ** (torch.arange(0, size, 2) / size)
        pairs = torch.view_as_complex(vectors.unflatten(-1, (-1, 2)).contiguous())
        return torch.view_as_real(pairs * torch.exp(1j * angles)).flatten(-2)

    hidden = weights["tok_embeddings.weight"][ids]
    normed = norm(hidden, "layers.0.attention_norm")
    q, k, v = (
        linear(normed, f"layers.0.attention.w{part}").unflatten(-1, (heads, -1)).transpose(0, 1)
        for part in "qkv"
    )
    mixed = nn.functional.scaled_dot_product_attention(turned(q), turned(k), v, is_causal=True)
    hidden = hidden + linear(mixed.transpose(0, 1).flatten(1), "layers.0.attention.wo")
    normed = norm(hidden, "layers.0.ffn_norm")
    gate, up = (linear(normed, f"layers.0.feed_forward.w{number}") for number in (1, 3))
    hidden = hidden + linear(nn.functional.silu(gate) * up, "layers.0.feed_forward.w2")
    return linear(norm(hidden, "norm"), "output")


@pytest.mark.parametrize("name", ["llama2", "llama3"])
def test_metas_llama_gives_metas_logits(name, tmp_path):
    sizes = {"vocab_size": 24, "hidden_size": 12, "intermediate_size": 12}
    config = config_in(tmp_path / "config", num_attention_heads=3, **sizes)
    ckptscope.convert(SHARDED / name, tmp_path / "out", config=config, dtype="float32")
    weights = {key: value.float() for key, value in truth(name).items()}
    logits = load(tmp_path / "out")(torch.arange(6)[None]).logits[0]
    torch.testing.assert_close(logits, metas_logits(weights, torch.arange(6), heads=3))


class WithAverage(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 4)
        self.shadow = torch.optim.swa_utils.AveragedModel(self.net)


def test_an_averaged_model_among_the_weights_is_neither_counted_nor_converted(tmp_path):
    torch.save({"state_dict": WithAverage().state_dict()}, tmp_path / "a.pt")
    assert ckptscope.read_manifest(tmp_path / "a.pt", all=True).totals.parameters == 20
    assert converted(tmp_path / "a.pt", tmp_path).keys() == {"net.weight", "net.bias"}
    average = converted(tmp_path / "a.pt", tmp_path, state_key="state_dict.shadow.module")
    assert average.keys() == {"weight", "bias"}


def test_an_averaged_model_by_itself_is_the_weights(tmp_path):
    torch.save({"model": WithAverage().shadow.state_dict()}, tmp_path / "a.pt")
    assert "module.weight" in converted(tmp_path / "a.pt", tmp_path)


def test_an_optimizer_beside_several_networks_is_not_converted(tmp_path):
    layer = nn.Linear(4, 4)
    optimizer = torch.optim.Adam(layer.parameters())
    layer(torch.ones(4)).sum().backward()
    optimizer.step()
    state = {"G": layer.state_dict(), "D": layer.state_dict(), "opt": optimizer.state_dict()}
    torch.save(state, tmp_path / "a.pt")
    assert {key.partition(".")[0] for key in converted(tmp_path / "a.pt", tmp_path)} == {"G", "D"}


@pytest.mark.parametrize("key", ["opt_flow", "ema_attention", "swa"])
def test_a_network_with_a_name_like_a_trainers_is_converted(key, tmp_path):
    torch.save(
        {"rgb": nn.Linear(4, 4).state_dict(), key: nn.Linear(4, 4).state_dict()}, tmp_path / "a.pt"
    )
    assert f"{key}.weight" in converted(tmp_path / "a.pt", tmp_path)


def test_what_is_left_out_is_said(tmp_path, run):
    torch.save(WithAverage().state_dict(), tmp_path / "a.pt")
    assert (
        "leaving out 3 tensors" in run("convert", tmp_path / "a.pt", "-o", tmp_path / "a.npz").err
    )


@pytest.mark.parametrize(
    "recorded", [{"n_heads": 6}, {"rope_theta": 5e5}, {"use_scaled_rope": True}]
)
def test_a_config_that_contradicts_metas_own_is_refused(recorded, tmp_path):
    folder = copy_of("llama3", tmp_path)
    edit_json(folder / "params.json", **recorded)
    sizes = {"vocab_size": 24, "hidden_size": 12, "intermediate_size": 12}
    config = config_in(tmp_path / "config", num_attention_heads=3, **sizes)
    with pytest.raises(ckptscope.UsageError, match="was trained with"):
        ckptscope.convert(folder, tmp_path / "out", config=config)


def test_quantized_weights_are_not_decoded_by_another_config(tmp_path):
    source = config_in(tmp_path / "source", quantization_config={"quant_method": "fp8"})
    codes = torch.ones(4, 4).to(torch.float8_e4m3fn)
    tensors = {"fc.weight": codes, "fc.weight_scale": torch.ones(1)}
    save_file(tensors, source / "model.safetensors")
    with pytest.raises(ckptscope.UsageError, match="as its own config says"):
        ckptscope.convert(
            source, tmp_path / "out", dequantize=True, config=config_in(tmp_path / "a")
        )
