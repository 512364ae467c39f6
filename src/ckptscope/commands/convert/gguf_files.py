"""Makes the config and the tokenizer files that transformers needs, from a GGUF's metadata."""

import json
from collections.abc import Sequence
from typing import Any

from ckptscope.architectures.errors import NotKnownError, RefusedError
from ckptscope.architectures.lookup import full_config
from ckptscope.commands.convert.companion_files import as_json
from ckptscope.commands.convert.resizing import MisfitError, refuse_faults
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model.conventions.gguf_config import config_of_gguf
from ckptscope.model.tokenizer import documents
from ckptscope.model.tokenizer.documents import Document
from ckptscope.model.tokenizer.encoder import NotRebuiltError
from ckptscope.model.tokenizer.from_gguf import GgufTokenizer
from ckptscope.model.tokenizer.llama_cpp import splitting_of
from ckptscope.model.tokenizer.sentencepiece import TokenType
from ckptscope.model.tokenizer.tokenizer import DEFAULT_TEMPLATE
from ckptscope.model.weights import Weight
from ckptscope.transforms.messages import Messages, WarningCode

# For these model types, transformers takes the vocabulary from the files and nothing else.
_IMPOSED_PRE_TOKENIZERS = {"qwen2": "qwen2"}
_JOIN_BYTES = ({"type": "ByteFallback"}, {"type": "Fuse"})
_STRIP_FIRST_SPACE = {"type": "Strip", "content": " ", "start": 1, "stop": 0}


def files_of_gguf(
    gguf: Checkpoint, weights: Sequence[Weight], dtype: str | None, messages: Messages
) -> dict[str, bytes]:
    """Return the files with which transformers loads a GGUF's restored weights.

    There are none, and a warning says why, if no config that fits them can be worked out.
    """
    tokenizer = GgufTokenizer(gguf.contents)
    token_ids = _token_ids(tokenizer)
    try:
        config = _with_class(config_of_gguf(gguf.model) | token_ids)
        refuse_faults(config, {weight.name: weight.shape for weight in weights})
    except (NotKnownError, RefusedError, MisfitError) as error:
        messages.warn(
            WarningCode.FILE_NOT_WRITTEN,
            f"no config or tokenizer was made from {gguf.manifest.path}, since {error}; --config "
            "FOLDER takes the original model's",
        )
        return {}

    files = {"config.json": as_json(config | {"dtype": dtype})}
    if tokenizer.stop_ids:
        files["generation_config.json"] = as_json(_generation_config(tokenizer, token_ids))
    try:
        _refuse_overruled(tokenizer, config["model_type"])
        document = _for_transformers(tokenizer)
    except NotRebuiltError as error:
        message = f"no tokenizer was made from {gguf.manifest.path}, since {error}"
        messages.warn(WarningCode.FILE_NOT_WRITTEN, message)
        return files
    files["tokenizer.json"] = json.dumps(document).encode()
    files["tokenizer_config.json"] = as_json(_tokenizer_config(tokenizer))
    return files


def _with_class(config: dict[str, Any]) -> dict[str, Any]:
    class_name = full_config(config).auto_class("AutoModelForCausalLM")
    return {"architectures": [class_name], "model_type": config["model_type"], **config}


def _token_ids(tokenizer: GgufTokenizer) -> dict[str, int | None]:
    """Return a config's token ids. None keeps the class from taking one of its own."""
    ids: dict[str, int | None] = {"pad_token_id": tokenizer.special_ids.get("pad_token_id")}
    for role in ("bos_token", "eos_token"):
        text = tokenizer.named_tokens.get(role)
        ids[f"{role}_id"] = None if text is None else tokenizer.ids[text]
    return ids


def _generation_config(tokenizer: GgufTokenizer, ids: dict[str, int | None]) -> dict[str, Any]:
    """Return the settings that end an answer wherever llama.cpp does."""
    stops = sorted(tokenizer.stop_ids, key=lambda number: (number != ids["eos_token_id"], number))
    return {**ids, "eos_token_id": stops}


def _tokenizer_config(tokenizer: GgufTokenizer) -> dict[str, Any]:
    # A class of the model's own would build its own steps, in place of those in the file.
    config: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast"}
    for key, number in tokenizer.special_ids.items():
        config[key.removesuffix("_id")] = tokenizer.tokens[number]
    config |= tokenizer.named_tokens
    config["model_input_names"] = ["input_ids", "attention_mask"]
    config["clean_up_tokenization_spaces"] = False

    templates = tokenizer.templates
    if list(templates) == [DEFAULT_TEMPLATE]:
        config["chat_template"] = templates[DEFAULT_TEMPLATE]
    elif templates:
        named = templates.items()
        config["chat_template"] = [{"name": name, "template": text} for name, text in named]
    return config


def _refuse_overruled(tokenizer: GgufTokenizer, model_type: str) -> None:
    """Raise NotRebuiltError if transformers would split words otherwise than the GGUF says."""
    imposed = _IMPOSED_PRE_TOKENIZERS.get(model_type)
    if imposed is None or not tokenizer.has_vocabulary or tokenizer.lacks_pre_tokenizer:
        return
    if tokenizer.kind != "gpt2" or splitting_of(tokenizer.pre_tokenizer) != splitting_of(imposed):
        raise NotRebuiltError(f"transformers would split its words as {imposed} does")


def _for_transformers(tokenizer: GgufTokenizer) -> Document:
    """Return a `tokenizer.json` that also decodes, takes pairs, and knows its control tokens."""
    document = dict(tokenizer.document)
    types = enumerate(tokenizer.types)
    ordinary = {number for number, kind in types if kind == TokenType.USER_DEFINED}
    document["added_tokens"] = [
        token | {"special": token["id"] not in ordinary}
        for token in sorted(document["added_tokens"], key=lambda token: token["id"])
    ]
    document["post_processor"] = _post_processor(tokenizer)
    merges = document["model"].get("merges", ())
    if merges and not any(" " in left + right for left, right in merges):
        # tokenizers before 0.20 takes only this form.
        document["model"] = document["model"] | {"merges": list(map(" ".join, merges))}
    if document["model"].get("byte_fallback"):
        steps = [documents.FROM_SPACE_MARKS, *_JOIN_BYTES]
        normalizers = documents.steps_of(document, "normalizer")
        if any(step["type"] == "Prepend" for step in normalizers):
            steps.append(_STRIP_FIRST_SPACE)
        document["decoder"] = {"type": "Sequence", "decoders": steps}
    return {"version": "1.0", **document}


def _post_processor(tokenizer: GgufTokenizer) -> Document:
    """Return the step that puts a BOS and an EOS around each text, where llama.cpp does."""
    before, after = ([tokenizer.tokens[number] for number in side] for side in tokenizer.frame)

    def framed(sequence: str, type_id: int) -> list[Document]:
        first, last = (
            [{"SpecialToken": {"id": text, "type_id": type_id}} for text in side]
            for side in (before, after)
        )
        return [*first, {"Sequence": {"id": sequence, "type_id": type_id}}, *last]

    special = {
        text: {"id": text, "ids": [tokenizer.ids[text]], "tokens": [text]}
        for text in (*before, *after)
    }
    return {
        "type": "TemplateProcessing",
        "single": framed("A", 0),
        "pair": framed("A", 0) + framed("B", 1),
        "special_tokens": special,
    }
