"""Rules that compare a config's widths, heads and experts with the tensors' shapes."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator

from ckptscope.checks.config.parts import ModelPart, config_rule, shaped
from ckptscope.core.formatting import plural, shape_text, some_of
from ckptscope.core.rules import Failed, Result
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


def _described_stacks(part: ModelPart, rule_id: str) -> list[Stack]:
    """Return the layer stacks that the config's sizes surely apply to, for one rule."""
    if part.is_exempt(rule_id):
        return []
    names = ("num_hidden_layers", "encoder_layers", "decoder_layers")
    counts = {part.settings.number(name) for name in names}
    matching = [stack for stack in part.stacks if len(stack.layers) in counts]
    if not matching and len(part.stacks) == 1:
        return part.stacks
    return matching


@config_rule("whole-matrices")
def whole_matrices(part: ModelPart) -> Iterator[Result]:
    """A weight matrix must not be the flat piece that one FSDP rank holds."""
    matrices = [tensor for stack in part.stacks for tensor in stack.tensors(_MATRIX)]
    matrices += [
        tensor
        for tensor in part.tensors
        if tensor.name.endswith(("embed_tokens.weight", "lm_head.weight"))
    ]
    flat = [tensor.name for tensor in shaped(matrices, rank=1)]
    flat += [tensor.name for tensor in part.tensors if tensor.name.endswith("flat_param")]
    if flat:
        what = (
            f"{plural(len(flat), 'weight matrix is', 'weight matrices are')} flat ({some_of(flat)})"
        )
        yield Failed(f"{what}: that is one rank's FSDP piece; save a full state dict", flat)


def _tensors(stacks: list[Stack], role: re.Pattern[str], rank: int) -> list[Tensor]:
    return shaped((tensor for stack in stacks for tensor in stack.tensors(role)), rank)


def _compare(
    part: ModelPart, topic: str, stated: str, tensors: list[Tensor], fits: Callable[[Shape], bool]
) -> Iterator[Result]:
    """Yield whether the tensors, if any, are as stated. Layers may differ, so one is enough."""
    if any(fits(tensor.shape) for tensor in tensors):
        yield part.passed(topic)
    elif tensors:
        found = f"{tensors[0].name} is {shape_text(tensors[0].shape)}"
        yield Failed(f"{stated}, and {found}", [tensor.name for tensor in tensors])


@config_rule("hidden-size", setting="hidden_size", topic="hidden size")
def hidden_size(part: ModelPart) -> Iterator[Result]:
    """The layers' norms, or else their queries, must be as wide as the config says."""
    stacks = _described_stacks(part, "hidden-size")
    if width := part.settings.number("hidden_size"):
        widths = (width, part.settings.number("embed_dim"))
        evidence = _tensors(stacks, _NORM, 1) or _tensors(stacks, _QUERY, 2)
        stated = part.says("hidden_size", f"a width of {width:,}")
        yield from _compare(
            part, "hidden size", stated, evidence, lambda shape: shape[-1] in widths
        )


@config_rule("feed-forward-size", setting="intermediate_size", topic="feed-forward size")
def feed_forward_size(part: ModelPart) -> Iterator[Result]:
    """The feed-forward matrices must have the inner size that the config says."""
    stacks = _described_stacks(part, "feed-forward-size")
    sides = [  # an encoder and a decoder may each have their own
        (f"{side}_ffn_dim", [stack for stack in stacks if side in stack.words])
        for side in ("encoder", "decoder")
    ]
    stated = [(name, own) for name, own in sides if part.settings.number(name) and own]
    if len(stated) == 2:
        for name, own in stated:
            yield from _inner_size(part, own, name, is_own=True)
    else:
        names = ("intermediate_size", "encoder_ffn_dim", "decoder_ffn_dim")
        yield from _inner_size(part, stacks, next(filter(part.settings.number, names), None))


def _inner_size(
    part: ModelPart, stacks: list[Stack], name: str | None, is_own: bool = False
) -> Iterator[Result]:
    settings = part.settings
    is_derived = "mlp_ratio" in settings.values or settings.values.get("n_inner", 0) is None
    if name is None or is_derived:  # then the model goes by its width, whatever else is stated
        return
    stated = {
        settings.number(key)
        for key in settings.values
        if key == name or (not is_own and re.search(_INNER_SIZES, key))
    }

    tensors = _tensors(stacks, _UP, 2)
    downs = {size for tensor in _tensors(stacks, _DOWN, 2) for size in tensor.shape}

    def fits(shape: Shape) -> bool:
        # Conv1D keeps its matrix the other way round, and a fused gate and up is twice as long.
        inner = shape[0]
        if inner == settings.number("hidden_size"):
            inner = shape[1]
        is_fused = bool(downs) and inner not in downs
        if is_fused and inner // 2 in downs:
            return inner // 2 in stated
        return inner in stated or (is_fused and inner // 2 in stated)

    says = part.says(name, f"a feed-forward size of {settings.number(name):,}")
    yield from _compare(part, "feed-forward size", says, tensors, fits)


@config_rule("query-heads", setting="num_attention_heads", topic="heads")
def query_heads(part: ModelPart) -> Iterator[Result]:
    """The query matrices must have the rows of as many heads as the config says."""
    settings, stacks = part.settings, _described_stacks(part, "query-heads")
    heads, size = settings.number("num_attention_heads"), settings.head_size
    if not (heads and size) or settings.number("kv_lora_rank"):
        return
    # Some models make the queries twice as long, for a gate, and only the output shows that.
    rows = {heads * size}
    if any(tensor.shape[1] == heads * size for tensor in _tensors(stacks, _OUTPUT, 2)):
        rows.add(2 * heads * size)
    stated = part.says("num_attention_heads", f"{plural(heads, 'head')} of {size:,}")
    queries = _tensors(stacks, _QUERY, 2)
    yield from _compare(part, "heads", stated, queries, lambda shape: shape[0] in rows)


@config_rule("key-value-heads")
def key_value_heads(part: ModelPart) -> Iterator[Result]:
    """In attention like Llama's, the key matrices must fit the config's key-value heads."""
    settings, stacks = part.settings, _described_stacks(part, "key-value-heads")
    heads, size = settings.kv_heads, settings.head_size
    # Other kinds of attention may carry the setting, but never use it.
    is_llamas = (
        _tensors(stacks, _OUTPUT, 2) and {"rope_theta", "rms_norm_eps"} & settings.values.keys()
    )
    if not (heads and size and is_llamas and settings.ids("num_key_value_heads")):
        return
    if settings.number("kv_lora_rank"):
        return
    rows = heads * size
    stated = part.says("num_key_value_heads", f"{plural(heads, 'key-value head')} of {size:,}")
    keys = _tensors(stacks, _KEY, 2)
    yield from _compare(part, "key-value heads", stated, keys, lambda shape: shape[0] == rows)


@config_rule("expert-count", setting="num_experts", topic="experts")
def expert_count(part: ModelPart) -> Iterator[Result]:
    """Each layer that has experts must have as many as the config says."""
    count, stacks = part.settings.number("num_experts"), _described_stacks(part, "expert-count")
    if count is None:
        return
    stated = part.says("num_experts", plural(count, "expert"))
    numbers: dict[str, set[str]] = defaultdict(set)
    for stack in stacks:
        for number, layer in stack.layers.items():
            for found in filter(None, map(_EXPERT.fullmatch, layer)):
                numbers[f"{stack.prefix}{number}.{found[1]}.*{found[3]}"].add(found[2])
    for module, found_numbers in numbers.items():
        if len(found_numbers) != count:
            yield Failed(f"{stated}, and {module} has {len(found_numbers):,}")
            return
    if numbers:
        yield part.passed("experts")
    else:
        stacked = _tensors(stacks, _STACKED_EXPERTS, 3)
        yield from _compare(part, "experts", stated, stacked, lambda shape: shape[0] == count)
