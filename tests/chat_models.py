"""A tiny chat model with a real byte-level BPE: as a folder, and as a GGUF."""

import io
import json
import shutil

import gguf
import sentencepiece
import tokenizers
import transformers
from models import LLAMA, edit_json, llama, saved
from safetensors.torch import load_file
from sentencepiece import sentencepiece_model_pb2

from ckptscope.model.tokenizer.probes import PROBES

END_OF_TEXT, TURN, TURN_END = SPECIAL = ["<|stop|>", "<|turn|>", "<|turn_end|>"]
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|turn_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
TOKENS = 600
RARE_WORD = "zyzzyva"  # the vocabulary has it, and no probing text does
LIKE_LLAMA_2 = {
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
}


def byte_level_bpe(splits_words=True, tokens=TOKENS, special=SPECIAL, splits_digits=False):
    """Without `splits_words`, merges cross every boundary, so any wrong split changes the ids."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    steps = tokenizers.pre_tokenizers
    core.pre_tokenizer = steps.ByteLevel(False, use_regex=splits_words)
    if splits_digits:
        core.pre_tokenizer = steps.Sequence([steps.Digits(True), core.pre_tokenizer])
    core.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=tokens,
        special_tokens=list(special),
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([*PROBES, *[RARE_WORD] * 9], trainer)
    return core


def chat_tokenizer(**options):
    usual = {"eos_token": TURN_END, "pad_token": END_OF_TEXT, "chat_template": TEMPLATE}
    usual["tokenizer_object"] = byte_level_bpe()
    return transformers.PreTrainedTokenizerFast(**usual | options)


def chat_model(**changes):
    return llama(**{"vocab_size": TOKENS, "bos_token_id": None, "eos_token_id": 2} | changes)


def chat_folder(folder, model=None, tokenizer=None):
    saved(model or chat_model(), folder)
    (tokenizer or chat_tokenizer()).save_pretrained(folder)
    return folder


def copy_of(folder, name="release"):
    return shutil.copytree(folder, folder.with_name(name))


def set_template(folder, template):
    (folder / "chat_template.jinja").write_text(template, "utf-8")
    return folder


def remove_key(path, key):
    path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != key}))


def edit_tokenizer(folder, change):
    """`change` alters the content of tokenizer.json in place."""
    document = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    change(document)
    edit_json(folder / "tokenizer.json", **document)
    return folder


def join_merges(document):
    document["model"]["merges"] = [" ".join(pair) for pair in document["model"]["merges"]]


def add_bos(folder, token):
    core = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    special = [(token, core.token_to_id(token))]
    core.post_processor = tokenizers.processors.TemplateProcessing(
        f"{token} $A", special_tokens=special
    )
    core.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", bos_token=token)
    return folder


def vocabulary_keys(document):
    """Return what llama.cpp's converter writes of a tokenizer.json that is a byte-level BPE."""
    added = {token["content"]: token["id"] for token in document["added_tokens"]}
    ids = document["model"]["vocab"] | added
    tokens = sorted(ids, key=ids.get)
    return {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": tokens,
        "token_type": [3 if token in added else 1 for token in tokens],
        "merges": [" ".join(pair) for pair in document["model"]["merges"]],
    }


def sentencepiece_model(kind, **options):
    stored = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROBES * 3),
        model_writer=stored,
        model_type=kind,
        vocab_size=900,
        hard_vocab_limit=False,
        user_defined_symbols=["<|user|>"],
        minloglevel=2,
        **options,
    )
    return stored.getvalue()


def sentencepiece_keys(stored):
    """Return what llama.cpp's converter writes of a SentencePiece model."""
    model = sentencepiece_model_pb2.ModelProto.FromString(stored)
    return {
        "tokens": [piece.piece for piece in model.pieces],
        "scores": [piece.score for piece in model.pieces],
        "token_type": [piece.type for piece in model.pieces],
        "precompiled_charsmap": model.normalizer_spec.precompiled_charsmap or None,
    }


def write_gguf(path, keys, tensors=None, architecture="llama"):
    """A key without a dot is the tokenizer's. One whose value is None is left out."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in keys.items():
        name = key if "." in key else f"tokenizer.ggml.{key}"
        if type(value) is int:
            writer.add_uint32(name, value)
        elif isinstance(value, bytes):
            writer.add_array(name, value)
        elif value is not None:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (tensors or {}).items():
        writer.add_tensor(name, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def in_llama_cpps_order(name, tensor):
    """Interleave the two halves of each head of Q and K, as the converter does."""
    if "q_proj" not in name and "k_proj" not in name:
        return tensor
    head_size = LLAMA["hidden_size"] // LLAMA["num_attention_heads"]
    halves = tensor.reshape(-1, 2, head_size // 2, *tensor.shape[1:])
    return halves.swapaxes(1, 2).reshape(tensor.shape)


def converted(folder, changes=(), without=(), is_bpe=True):
    """Write a GGUF beside a chat folder, with some keys changed and some tensors left out."""
    keys = {}
    if is_bpe:
        keys = vocabulary_keys(json.loads((folder / "tokenizer.json").read_text("utf-8")))
    config = transformers.AutoConfig.from_pretrained(folder)
    keys |= {
        "llama.block_count": LLAMA["num_hidden_layers"],
        "llama.context_length": LLAMA["max_position_embeddings"],
        "llama.embedding_length": LLAMA["hidden_size"],
        "llama.feed_forward_length": config.intermediate_size,
        "llama.attention.head_count": LLAMA["num_attention_heads"],
        "llama.attention.head_count_kv": LLAMA["num_key_value_heads"],
        "llama.attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "llama.rope.freq_base": float(config.rope_parameters["rope_theta"]),
        "eos_token_id": 2,
        "padding_token_id": 0,
        "tokenizer.chat_template": (folder / "chat_template.jinja").read_text("utf-8"),
    }
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, LLAMA["num_hidden_layers"])
    tensors = {
        names.get_name(name, try_suffixes=(".weight", ".bias")): in_llama_cpps_order(name, tensor)
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    kept = {name: tensor for name, tensor in tensors.items() if name not in without}
    return write_gguf(folder.with_name("model.gguf"), keys | dict(changes), kept)
