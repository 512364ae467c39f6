"""Tiny models that transformers builds and saves."""

import json

import peft
import torch
import transformers
from builders import safetensors_file
from safetensors.torch import load_file
from torch import nn

LLAMA = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}


def llama(head=transformers.LlamaForCausalLM, seed=0, **changes):
    torch.manual_seed(seed)
    return head(transformers.LlamaConfig(**LLAMA | changes))


def gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=96,
        n_embd=32,
        n_layer=2,
        n_head=4,
        n_positions=64,
        bos_token_id=1,
        eos_token_id=2,
    )
    return transformers.GPT2LMHeadModel(config)


def resnet():
    torch.manual_seed(0)
    return transformers.ResNetModel(
        transformers.ResNetConfig(
            embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], layer_type="basic"
        )
    )


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    return folder


def with_tokenizer(folder, tokens=96, added=(), **special):
    from tokenizers import Tokenizer, models

    names = ["<unk>", "<s>", "</s>", *(f"t{number}" for number in range(3, tokens))]
    core = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, []))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, **{"bos_token": "<s>", "eos_token": "</s>"} | special
    )
    tokenizer.add_tokens(list(added))
    tokenizer.save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def remove_settings(folder, *keys):
    """Remove keys from a model's config, in each of its parts too."""

    def without(table):
        return {key: value for key, value in table.items() if key not in keys}

    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text(), object_hook=without)))
    return folder


def edit_tensors(path, change):
    """`change` alters the dictionary of tensors in place."""
    tensors = {name: value.clone() for name, value in load_file(path).items()}
    change(tensors)
    safetensors_file(path, tensors, {"format": "pt"})


def tiny(name, **changes):
    torch.manual_seed(0)
    model = getattr(transformers, name)
    return model(model.config_class(**LLAMA | changes))


def trained(model, method=peft.LoraConfig, **options):
    model = peft.get_peft_model(
        model, method(**({"r": 4, "lora_alpha": 8} if method is peft.LoraConfig else {}) | options)
    )
    with torch.no_grad():
        for parameter in (item for item in model.parameters() if item.requires_grad):
            parameter += 0.05 * torch.randn_like(parameter)
    return model


def loaded(folder, auto=transformers.AutoModelForCausalLM):
    """Load a folder in float32, and fail if any tensor is missing, unused or misshapen."""
    model, report = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return model


def assert_same_logits(ours, theirs, tolerance=1e-5):
    tokens = torch.arange(3, 15).unsqueeze(0)
    with torch.no_grad():
        logits = [model.eval()(tokens, use_cache=False).logits for model in (ours, theirs)]
    torch.testing.assert_close(*logits, atol=tolerance, rtol=0)


class Predictor(nn.Module):
    """Is entered by a method other than `forward`, so the legacy exporter leaves it out."""

    def __init__(self):
        super().__init__()
        self.shared, self.proj = nn.LSTM(8, 8, batch_first=True), nn.Linear(8, 8)

    def predict(self, x):
        return self.proj(self.shared(x)[0])


class Speaker(nn.Module):
    def __init__(self):
        super().__init__()
        self.predictor = Predictor()

    def forward(self, x):
        return self.predictor.predict(x)
