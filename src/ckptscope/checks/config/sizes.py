"""Widths, heads and experts, each against the tensors whose role gives it away."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator

from ckptscope.checks.config.subject import Judgement, Subject, shaped
from ckptscope.core.formatting import plural, shape_text, some_of
from ckptscope.core.shapes import Shape
from ckptscope.core.tensors import Tensor
from ckptscope.model.stacks import Stack


def _parts(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"({pattern})\.weight")


_NORM = _parts(
    r"input_layernorm|post_attention_layernorm|ln_[12]|attn_norm|ffn_norm|norm[12]?|layer_norm[12]?|final_layer_norm"
    r"|self_attn_layer_norm|layernorm_(before|after)|(attention\.)?output\.LayerNorm|layer\.\d\.layer_norm|output_layer_norm"
)
_ATTENTION = r"(self_attn|attn|attention(\.self|\.attention)?|layer\.0\.SelfAttention)"
_QUERY = _parts(rf"{_ATTENTION}\.(q_proj|query|q_lin|q)|attn_q")
_KEY = _parts(rf"{_ATTENTION}\.(k_proj|key|k_lin|k)|attn_k")
_OUTPUT = _parts(rf"{_ATTENTION}\.o_proj|attn_output")
_UP = _parts(
    r"((mlp|feed_forward)\.)?(up_proj|gate_proj|gate_up_proj|fc1|c_fc|fc_in|dense_h_to_4h)|intermediate\.dense"
    r"|ffn_(up|gate)|layer\.\d\.DenseReluDense\.wi(_[01])?"
)
_DOWN = _parts(
    r"((mlp|feed_forward)\.)?(down_proj|fc2|dense_4h_to_h)|mlp\.c_proj|output\.dense|ffn_down"
)
_MATRIX = _parts(
    r".*\b([qkvo]_proj|(up|down|gate|out)_proj|fc[12]|c_(attn|proj|fc)|query|key|value|dense)"
)
_INNER_SIZES = "intermediate|ffn|ff_dim|d_ff|n_inner|feed_forward|out_hidden"
_EXPERT = re.compile(r"(.*\bexperts)\.(\d+)(\..*)")
_STACKED_EXPERTS = re.compile(
    r".*\bexperts\.(gate_up|gate|up|down)_proj(\.weight)?|ffn_(gate|up|down)_exps\.weight"
)


def sizes(subject: Subject) -> Iterator[tuple[str, Judgement]]:
    """Only a stack with as many layers as are stated is surely the one that the sizes are for."""
    counts = {
        subject.settings.number(name)
        for name in ("num_hidden_layers", "encoder_layers", "decoder_layers")
    }
    stacks = [stack for stack in subject.stacks if len(stack.layers) in counts] or subject.stacks[
        :1
    ] * (len(subject.stacks) == 1)
    rules = {
        "hidden size": _width,
        "feed-forward size": _feed_forward,
        "heads": _query_heads,
        "key-value heads": _key_heads,
        "experts": _experts,
    }
    for name, rule in rules.items():
        if not subject.is_exempt(name) and (judgement := rule(subject, stacks)):
            yield name, judgement


def flat_pieces(subject: Subject) -> Iterator[tuple[str, Judgement]]:
    matrices = [tensor for stack in subject.stacks for tensor in stack.tensors(_MATRIX)]
    matrices += [
        tensor
        for tensor in subject.tensors
        if tensor.name.endswith(("embed_tokens.weight", "lm_head.weight"))
    ]
    flat = [tensor.name for tensor in shaped(matrices, rank=1)]
    flat += [tensor.name for tensor in subject.tensors if tensor.name.endswith("flat_param")]
    if flat:
        what = (
            f"{plural(len(flat), 'weight matrix is', 'weight matrices are')} flat ({some_of(flat)})"
        )
        yield (
            "shapes",
            Judgement(
                mismatch=f"{what}: that is one rank's FSDP piece; save a full state dict",
                tensors=flat,
            ),
        )


def _tensors(stacks: list[Stack], part: re.Pattern[str], rank: int) -> list[Tensor]:
    return shaped((tensor for stack in stacks for tensor in stack.tensors(part)), rank)


def _compare(
    subject: Subject, name: str, what: str, tensors: list[Tensor], fits: Callable[[Shape], bool]
) -> Judgement | None:
    """Layers may differ, so one tensor that fits is enough."""
    if not tensors:
        return None
    if any(fits(tensor.shape) for tensor in tensors):
        return Judgement(matched=True)
    found = f"{tensors[0].name} is {shape_text(tensors[0].shape)}"
    return Judgement(
        mismatch=f"{subject.says(name, what)}, and {found}",
        tensors=[tensor.name for tensor in tensors],
    )


def _width(subject: Subject, stacks: list[Stack]) -> Judgement | None:
    width, other = map(subject.settings.number, ("hidden_size", "embed_dim"))
    evidence = _tensors(stacks, _NORM, 1) or _tensors(stacks, _QUERY, 2)
    return (
        _compare(
            subject,
            "hidden_size",
            f"a width of {width:,}",
            evidence,
            lambda shape: shape[-1] in (width, other),
        )
        if width
        else None
    )


def _feed_forward(subject: Subject, stacks: list[Stack]) -> Judgement | None:
    """An encoder and a decoder may each have their own."""
    sides = [
        (f"{side}_ffn_dim", [stack for stack in stacks if side in stack.words])
        for side in ("encoder", "decoder")
    ]
    stated = [(name, own) for name, own in sides if subject.settings.number(name) and own]
    if len(stated) < 2:
        names = ("intermediate_size", "encoder_ffn_dim", "decoder_ffn_dim")
        return _inner_size(subject, stacks, next(filter(subject.settings.number, names), None))
    found = filter(None, (_inner_size(subject, own, name, is_own=True) for name, own in stated))
    return min(found, key=lambda item: item.matched, default=None)


def _inner_size(
    subject: Subject, stacks: list[Stack], name: str | None, is_own: bool = False
) -> Judgement | None:
    settings = subject.settings
    is_derived = "mlp_ratio" in settings.values or settings.values.get("n_inner", 0) is None
    if name is None or is_derived:  # then the model goes by its width, whatever else is stated
        return None
    stated = {
        settings.number(key)
        for key in settings.values
        if key == name or (not is_own and re.search(_INNER_SIZES, key))
    }

    tensors = _tensors(stacks, _UP, 2)
    downs = {size for tensor in _tensors(stacks, _DOWN, 2) for size in tensor.shape}

    def fits(shape: Shape) -> bool:
        """Conv1D keeps its matrix the other way round, and a fused gate and up is twice as long."""
        inner = shape[1] if shape[0] == settings.number("hidden_size") else shape[0]
        is_fused = bool(downs) and inner not in downs
        if is_fused and inner // 2 in downs:
            return inner // 2 in stated
        return inner in stated or (is_fused and inner // 2 in stated)

    return _compare(
        subject, name, f"a feed-forward size of {settings.number(name):,}", tensors, fits
    )


def _query_heads(subject: Subject, stacks: list[Stack]) -> Judgement | None:
    settings = subject.settings
    heads, size = settings.number("num_attention_heads"), settings.head_size
    if not (heads and size) or settings.number("kv_lora_rank"):
        return None
    # Some models make the queries twice as long, for a gate, and only the output shows that.
    is_gated = any(tensor.shape[1] == heads * size for tensor in _tensors(stacks, _OUTPUT, 2))
    rows = (heads * size, 2 * heads * size) if is_gated else (heads * size,)
    what = f"{plural(heads, 'head')} of {size:,}"
    return _compare(
        subject,
        "num_attention_heads",
        what,
        _tensors(stacks, _QUERY, 2),
        lambda shape: shape[0] in rows,
    )


def _key_heads(subject: Subject, stacks: list[Stack]) -> Judgement | None:
    """Only for Llama's kind of attention. Others may carry the setting, but never use it."""
    settings = subject.settings
    heads, size = settings.kv_heads, settings.head_size
    is_llamas = (
        _tensors(stacks, _OUTPUT, 2) and {"rope_theta", "rms_norm_eps"} & settings.values.keys()
    )
    if not (
        heads and size and is_llamas and settings.ids("num_key_value_heads")
    ) or settings.number("kv_lora_rank"):
        return None
    what = f"{plural(heads, 'key-value head')} of {size:,}"
    return _compare(
        subject,
        "num_key_value_heads",
        what,
        _tensors(stacks, _KEY, 2),
        lambda shape: shape[0] == heads * size,
    )


def _experts(subject: Subject, stacks: list[Stack]) -> Judgement | None:
    stated = subject.settings.number("num_experts")
    if stated is None:
        return None
    what = plural(stated, "expert")
    numbers: dict[str, set[str]] = defaultdict(set)
    for stack in stacks:
        for number, layer in stack.layers.items():
            for found in filter(None, map(_EXPERT.fullmatch, layer)):
                numbers[f"{stack.prefix}{number}.{found[1]}.*{found[3]}"].add(found[2])
    for module, found_numbers in numbers.items():
        if len(found_numbers) != stated:
            return Judgement(
                mismatch=(
                    f"{subject.says('num_experts', what)}, and {module} has {len(found_numbers):,}"
                )
            )
    stacked = _tensors(stacks, _STACKED_EXPERTS, 3)
    return (
        Judgement(matched=True)
        if numbers
        else _compare(subject, "num_experts", what, stacked, lambda shape: shape[0] == stated)
    )
