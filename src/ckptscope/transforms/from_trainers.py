"""Gives a Llama that Meta's code or Megatron saved the names and the layout of transformers."""

import re
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import clip, shape_text
from ckptscope.core.shapes import Rearrangement, Window
from ckptscope.core.steps import Step, StepKind
from ckptscope.layouts.companions import Companions
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model import derive
from ckptscope.model.conventions.gguf_converter import interleaving
from ckptscope.model.settings.record import Settings
from ckptscope.model.weights import Weight
from ckptscope.transforms.naming import LeftOut

# The model types that have Llama's modules, and that compute as the trainers' models do.
_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
_LAYER = re.compile(r"(decoder\.)?layers\.(?P<number>\d+)\.(?P<module>.+)")
_OUTER_MODULES = {
    # Meta's
    "tok_embeddings": "model.embed_tokens",
    "norm": "model.norm",
    "output": "lm_head",
    # Megatron's
    "embedding.word_embeddings": "model.embed_tokens",
    "decoder.final_layernorm": "model.norm",
    "output_layer": "lm_head",
}
_LAYER_MODULES = {
    # Meta's
    "attention_norm": "input_layernorm",
    "attention.wq": "self_attn.q_proj",
    "attention.wk": "self_attn.k_proj",
    "attention.wv": "self_attn.v_proj",
    "attention.wo": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
    # Megatron's, with Transformer Engine and without
    "input_layernorm": "input_layernorm",
    "self_attention.linear_qkv.layer_norm": "input_layernorm",
    "self_attention.linear_qkv": "self_attn.{}_proj",
    "self_attention.q_layernorm": "self_attn.q_norm",
    "self_attention.k_layernorm": "self_attn.k_norm",
    "self_attention.linear_proj": "self_attn.o_proj",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "mlp.linear_fc1.layer_norm": "post_attention_layernorm",
    "mlp.linear_fc1": "mlp.{}_proj",
    "mlp.linear_fc2": "mlp.down_proj",
}
_EMBEDDINGS = ("tok_embeddings.weight", "embedding.word_embeddings.weight")
_PADDED = ("embedding.word_embeddings", "output_layer")
_PADDING_FOR_EACH_RANK = 128  # rows, by Megatron's default
_RECOMPUTED = ("rope.freqs",)
# With any of these arguments, Megatron's weights have another meaning than in transformers.
_OTHER_MEANINGS = ("rotary_interleaved", "apply_layernorm_1p", "layernorm_zero_centered_gamma")
# What a run records, and no shape shows, with transformers' name for it.
_SETTINGS_OF_A_RUN = {
    **dict.fromkeys(("n_heads", "num_attention_heads"), "num_attention_heads"),
    **dict.fromkeys(("n_kv_heads", "num_query_groups"), "num_key_value_heads"),
    **dict.fromkeys(("rope_theta", "rotary_base"), "rope_theta"),
    **dict.fromkeys(("norm_eps", "norm_epsilon", "layernorm_epsilon"), "rms_norm_eps"),
}
_USE_A_MAP = "give the config of this run; or convert it without --config, or with --map"


class _Heads(NamedTuple):
    """How many heads a model's attention has."""

    queries: int
    keys: int


def has_trainers_names(weights: Sequence[Weight]) -> bool:
    """Return whether these weights are named as Meta's code or Megatron names them."""
    return any(weight.name in _EMBEDDINGS for weight in weights)


def in_transformers_layout(
    weights: Sequence[Weight], source: Checkpoint
) -> tuple[list[Weight], list[LeftOut]]:
    """Return the weights as the class of the source's config has them, and those it has no use for.

    Raises:
        UsageError: The config is of another kind of model, or a weight has no rule.
    """
    translator = _Translator(source)
    translated: list[Weight] = []
    left_out = []
    for weight in weights:
        if weight.name in _RECOMPUTED:
            left_out.append(LeftOut.as_recomputed(weight.name))
        else:
            translated += translator.translate(weight)
    return translated, left_out


def _settings_of_run(source: Checkpoint) -> Mapping[str, Any]:
    """Return what a save records of its model: Megatron's arguments, or Meta's `params.json`."""
    arguments = source.manifest.metadata.get("args")
    if not isinstance(arguments, dict):
        return Companions(source.location).json("params.json")
    if arguments.get("group_query_attention") is False:  # then their number is an unused default
        return arguments | {"num_query_groups": arguments.get("num_attention_heads")}
    return arguments


class _Translator:
    """Renames one checkpoint's weights, and reorders their rows."""

    def __init__(self, source: Checkpoint) -> None:
        self._path = source.manifest.path
        self._config = source.model.config
        self._ranks = source.manifest.details.get("ranks", 1)
        model_type = self._config.get("model_type")
        if model_type not in _MODEL_TYPES:
            raise self._refusal(f"there are no rules to name its tensors as {model_type} does")
        queries = self._size("num_attention_heads")
        self._heads = _Heads(queries, self._size("num_key_value_heads", queries))
        self._refuse_other_meaning(_settings_of_run(source), source.model.settings)

    def translate(self, weight: Weight) -> Iterator[Weight]:
        """Yield what a weight is in transformers, which for a fused one is several."""
        module, _, leaf = weight.name.replace(".layer_norm_", ".layer_norm.").rpartition(".")
        name = _OUTER_MODULES.get(module)
        if (layer := _LAYER.fullmatch(module)) and layer["module"] in _LAYER_MODULES:
            name = f"model.layers.{layer['number']}.{_LAYER_MODULES[layer['module']]}"
        if name is None or not weight.shape:
            raise self._refusal(f"its {clip(weight.name)} is not part of such a model")

        parts = {"": weight}
        if module.endswith(".wq"):
            parts = {"": self._in_rotary_halves(weight, self._heads.queries)}
        elif module.endswith(".wk"):
            parts = {"": self._in_rotary_halves(weight, self._heads.keys)}
        elif module.endswith(".linear_qkv"):
            parts = self._ungrouped(weight)
        elif module.endswith(".linear_fc1"):
            parts = self._gate_and_up(weight)
        elif module in _PADDED:
            parts = {"": self._without_padding(weight)}
        for part, own in parts.items():
            yield own.renamed(f"{name.format(part)}.{leaf}", "transformers' name")

    def _in_rotary_halves(self, weight: Weight, heads: int) -> Weight:
        """Reorder rows for RoPE: Meta's code pairs neighbours, and transformers a head's halves."""
        step = interleaving(weight.shape, heads)
        if step is None:
            raise self._misfit(weight)
        values = derive.undone(weight.values, step, weight.shape)
        return weight.with_values(values, Step(StepKind.PERMUTE_QK))

    def _ungrouped(self, weight: Weight) -> dict[str, Weight]:
        """Split Megatron's fused QKV, which has each KV head's queries, key and value in turn."""
        queries, keys = self._heads
        rows, *rest = weight.shape
        if queries % keys or rows % (queries + 2 * keys):
            raise self._misfit(weight)
        head_rows = rows // (queries + 2 * keys)
        head = head_rows * prod(rest)
        group = (queries // keys + 2) * head
        parts = {}
        offset = 0
        for part, heads in (("q", queries), ("k", keys), ("v", keys)):
            length = heads // keys * head
            window = Window((keys, length), (group, 1), offset)
            rearrangement = Rearrangement((heads * head_rows, *rest), (window,))
            values = derive.rearranged(weight.values, rearrangement)
            parts[part] = weight.with_values(values, Step(StepKind.GROUP_QKV))
            offset += length
        return parts

    def _gate_and_up(self, weight: Weight) -> dict[str, Weight]:
        rows = self._size("intermediate_size")
        if weight.shape[0] != 2 * rows:
            raise self._misfit(weight)
        step = Step(StepKind.SPLIT_GATE_UP)
        return {
            "gate": weight.with_values(derive.narrowed(weight.values, 0, 0, rows), step),
            "up": weight.with_values(derive.narrowed(weight.values, 0, rows, rows), step),
        }

    def _without_padding(self, weight: Weight) -> Weight:
        """Drop the rows that Megatron adds so that the ranks share the vocabulary evenly."""
        rows = self._size("vocab_size")
        if not 0 < weight.shape[0] - rows < _PADDING_FOR_EACH_RANK * self._ranks:
            return weight
        step = Step(StepKind.TRIM_ROWS, f"from {weight.shape[0]:,} to {rows:,}")
        return weight.with_values(derive.narrowed(weight.values, 0, 0, rows), step)

    def _refuse_other_meaning(self, of_run: Mapping[str, Any], settings: Settings) -> None:
        for argument in _OTHER_MEANINGS:
            if of_run.get(argument):
                raise self._refusal(f"it was trained with {argument}, which transformers lacks")
        for key, setting in _SETTINGS_OF_A_RUN.items():
            trained, stated = of_run.get(key), settings.get(setting)
            are_numbers = isinstance(trained, int | float) and isinstance(stated, int | float)
            if are_numbers and trained != stated:
                cause = f"it was trained with {key} = {trained}, and {setting} is {stated}"
                raise self._refusal(cause)
        is_scaled = bool(of_run.get("use_scaled_rope") or of_run.get("use_rope_scaling"))
        if is_scaled and settings.get("rope_type") in (None, "default"):
            raise self._refusal("it was trained with a scaled RoPE, and the config has none")

    def _size(self, key: str, default: int | None = None) -> int:
        size = self._config.get(key) or default
        if type(size) is not int or size < 1:
            raise self._refusal(f"the config states no {key}")
        return size

    def _misfit(self, weight: Weight) -> UsageError:
        return self._refusal(f"its {weight.name} is {shape_text(weight.shape)}, which doesn't fit")

    def _refusal(self, cause: str) -> UsageError:
        return UsageError(f"{self._path} can't be converted for that config: {cause}", _USE_A_MAP)
