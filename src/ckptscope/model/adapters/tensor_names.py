"""Parses the names of an adapter's tensors, as PEFT, diffusers, kohya and llama.cpp write them."""

import re
from collections import defaultdict
from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

from ckptscope.core.tensors import Tensor
from ckptscope.model.adapters.adapter import AdapterFormat

_PEFT_ROOT = re.compile(r"^(.*?\.)??base_model\.(model\.)?")
_ADAPTER_NAME = r"(?:\.[\w-]+?)??"  # which a raw state dict still has
_HALF = (
    r"\.lora_{capital}" + _ADAPTER_NAME + r"(?:\.weight)?"  # PEFT's
    r"|[._]lora(?:_linear_layer)?[._]{word}\.weight"  # kohya's and diffusers'
    r"|\.weight\.lora_{small}"  # llama.cpp's
)


class Piece(StrEnum):
    """One of the tensors that a LoRA has for a module."""

    DOWN = "A"
    UP = "B"
    EMBEDDING_DOWN = "embedding A"
    EMBEDDING_UP = "embedding B"
    BIAS = "bias"
    MAGNITUDE = "magnitude"
    ALPHA = "alpha"


# The ends of names. What comes before is the module.
_ENDS: dict[Piece | str, str] = {
    Piece.BIAS: rf"\.lora_B{_ADAPTER_NAME}\.bias",
    Piece.DOWN: _HALF.format(capital="A", word="down", small="a"),
    Piece.UP: _HALF.format(capital="B", word="up", small="b"),
    Piece.EMBEDDING_DOWN: rf"\.lora_embedding_A{_ADAPTER_NAME}",
    Piece.EMBEDDING_UP: rf"\.lora_embedding_B{_ADAPTER_NAME}",
    Piece.MAGNITUDE: rf"\.lora_magnitude_vector{_ADAPTER_NAME}(?:\.weight)?",
    Piece.ALPHA: r"\.alpha",
    # Methods that we name, and can't apply.
    "LoHa": r"\.hada_.*",
    "LoKr": r"\.lokr_.*",
    "IA3": r"\.ia3_l.*",
    "OFT": r"\.b?oft_.*",
    "VeRA": r"\.vera_.*",
    "AdaLoRA": r"\.lora_E.*",
    "LyCORIS": r"\.(?:dora_scale|lora_mid\.weight|diff|diff_b)",
    "MLX LoRA": r"\.lora_[ab]",
    "prompt tuning": r"\.?prompt_embeddings",
}
_PATTERNS = {kind: re.compile(f"(?:{end})$") for kind, end in _ENDS.items()}
_KOHYA_ROOTS = {
    "lora_unet_": "unet.", "lora_transformer_": "transformer.", "lora_te_": "text_encoder.",
    "lora_te1_": "text_encoder.", "lora_te2_": "text_encoder_2.", "lora_te3_": "text_encoder_3.",
}  # fmt: skip
_DIFFUSERS_ROOTS = ("unet.", "transformer.", "diffusion_model.", "text_encoder")
_PEFT_WRAPPERS = re.compile(
    r"\.(base_layer|modules_to_save(\.[\w-]+?)??)(?=\.(weight|bias)$)|\.modules_to_save\.default"
    r"|(\.base_layer)?\.token_adapter(?=\.base_layer\.)"
)
_TOKEN_ROWS = re.compile(r"(\.base_layer)?\.token_adapter\.trainable_tokens_delta(\.[\w-]+)?$")


# A module's tensors: by their place in a LoRA, or by the name of another method.
Pieces = dict[Piece | str, Tensor]


class AdapterTensors(NamedTuple):
    """A checkpoint's tensors, by what they would be in an adapter.

    Attributes:
        modules: The pieces for each of the base's modules.
        whole: The tensors that would replace the base's, by their names there.
        token_rows: The rows of the trained tokens, for each module that has some.
        repeated: The names of second pieces of one kind for one module.
    """

    modules: dict[str, Pieces]
    whole: dict[str, Tensor]
    token_rows: dict[str, Tensor]
    repeated: list[str]


def group_by_module(tensors: Iterable[Tensor]) -> AdapterTensors:
    """Sort a checkpoint's tensors into the pieces of updates, and all the others."""
    modules: dict[str, Pieces] = defaultdict(dict)
    whole = {}
    token_rows = {}
    repeated = []
    for tensor in tensors:
        if parsed := _parse(tensor.name):
            module, piece = parsed
            if isinstance(piece, Piece) and piece in modules[module]:
                repeated.append(tensor.name)
            modules[module][piece] = tensor
        elif found := _TOKEN_ROWS.search(tensor.name):
            token_rows[_module_in_base(tensor.name[: found.start()])] = tensor
        elif ".original_module." not in tensor.name:  # the untrained twin of one saved whole
            whole[_name_in_base(tensor.name)] = tensor
    # Many a model has an `alpha` of its own.
    adapted = {name: pieces for name, pieces in modules.items() if set(pieces) != {Piece.ALPHA}}
    return AdapterTensors(adapted, whole, token_rows, repeated)


def format_of(grouped: AdapterTensors, has_config: bool) -> AdapterFormat:
    """Return the format that the name of an adapter's first piece shows."""
    names = (tensor.name for pieces in grouped.modules.values() for tensor in pieces.values())
    name = next(names, "")
    if name.endswith((".weight.lora_a", ".weight.lora_b")):
        return AdapterFormat.GGUF
    if name.startswith(tuple(_KOHYA_ROOTS)):
        return AdapterFormat.KOHYA
    is_named_like_diffusers = name.startswith(_DIFFUSERS_ROOTS) or ".processor." in name
    if is_named_like_diffusers and not has_config:
        return AdapterFormat.DIFFUSERS
    return AdapterFormat.PEFT


def _parse(name: str) -> tuple[str, Piece | str] | None:
    """Return the base's module, and the piece or the other method; None for any other tensor."""
    for kind, pattern in _PATTERNS.items():
        if found := pattern.search(name):
            return _module_in_base(name[: found.start()]), kind
    return None


def _name_in_base(name: str) -> str:
    without_root = _PEFT_ROOT.sub("", name)
    return _PEFT_WRAPPERS.sub("", without_root)


def _module_in_base(stem: str) -> str:
    for root, component in _KOHYA_ROOTS.items():
        if stem.startswith(root):
            return component + stem.removeprefix(root)
    module = _PEFT_ROOT.sub("", stem)
    # diffusers once kept its LoRAs in attention processors.
    module = module.replace(".processor.", ".")
    return re.sub(r"\.to_out$", ".to_out.0", module)
