"""How each library names an adapter's tensors."""

import re
from enum import StrEnum

from ckptscope.model.adapters.adapter import AdapterFormat

_PEFT_ROOT = re.compile(r"^(.*?\.)??base_model\.(model\.)?")
_NAME = r"(?:\.[\w-]+?)??"  # of the adapter, which a raw state dict still has
_HALF = (
    r"\.lora_{capital}" + _NAME + r"(?:\.weight)?"  # PEFT's
    r"|[._]lora(?:_linear_layer)?[._]{word}\.weight"  # kohya's and diffusers'
    r"|\.weight\.lora_{small}"  # llama.cpp's
)


class Piece(StrEnum):
    DOWN = "A"
    UP = "B"
    EMBEDDING_DOWN = "embedding A"
    EMBEDDING_UP = "embedding B"
    BIAS = "bias"
    MAGNITUDE = "magnitude"
    ALPHA = "alpha"


# The ends of names. What comes before is the module.
_ENDS: dict[Piece | str, str] = {
    Piece.BIAS: rf"\.lora_B{_NAME}\.bias",
    Piece.DOWN: _HALF.format(capital="A", word="down", small="a"),
    Piece.UP: _HALF.format(capital="B", word="up", small="b"),
    Piece.EMBEDDING_DOWN: rf"\.lora_embedding_A{_NAME}",
    Piece.EMBEDDING_UP: rf"\.lora_embedding_B{_NAME}",
    Piece.MAGNITUDE: rf"\.lora_magnitude_vector{_NAME}(?:\.weight)?",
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
_WRAPPED = re.compile(
    r"\.(base_layer|modules_to_save(\.[\w-]+?)??)(?=\.(weight|bias)$)|\.modules_to_save\.default"
)


def parse(name: str) -> tuple[str, Piece | str] | None:
    """The base's module, and the piece of a LoRA or the other method. None for any other tensor."""
    for kind, pattern in _PATTERNS.items():
        if found := pattern.search(name):
            return _module(name[: found.start()]), kind
    return None


def name_in_base(name: str) -> str:
    """Of a tensor that is saved whole."""
    return _WRAPPED.sub("", _PEFT_ROOT.sub("", name))


def convention_of(name: str, has_config: bool) -> AdapterFormat:
    if name.endswith((".weight.lora_a", ".weight.lora_b")):
        return AdapterFormat.GGUF
    if name.startswith(tuple(_KOHYA_ROOTS)):
        return AdapterFormat.KOHYA
    is_diffusers = name.startswith(_DIFFUSERS_ROOTS) or ".processor." in name
    return AdapterFormat.DIFFUSERS if is_diffusers and not has_config else AdapterFormat.PEFT


def _module(stem: str) -> str:
    for root, component in _KOHYA_ROOTS.items():
        if stem.startswith(root):
            return component + stem.removeprefix(root)
    # diffusers once kept its LoRAs in attention processors.
    return re.sub(r"\.to_out$", ".to_out.0", _PEFT_ROOT.sub("", stem).replace(".processor.", "."))
