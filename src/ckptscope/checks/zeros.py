"""Zeros where weights should be, as a download that reserved its space leaves them."""

import re
from collections.abc import Iterator, Sequence

from ckptscope.model.findings import Finding, finding
from ckptscope.model.tensors import Address, Encoding, Role, Tensor
from ckptscope.model.words import plural, size_text, some_of
from ckptscope.semantics.embeddings import is_embedding, is_output_head
from ckptscope.semantics.roles import is_buffer
from ckptscope.sources.base import Source
from ckptscope.values.store import Store

# Matrices that training starts at zero, or that are no weights.
_ZERO_BY_DESIGN = re.compile(
    r"lora[._]?(b|up|embedding_a)\b|zero_conv|controlnet_\w*block|input_hint_block\.14"
    r"|controlnet_cond_embedding\.conv_out|middle_block_out"
    r"|(bias|mask|cache)(_\w+)?$|bias\.weight$|_token$|(^|\.)(q?zeros|[hc]0)$"
    r"|zero_point|token_type_embed|rel_pos_[hw]",
    re.I,
)
_SHORTEST_TAIL = 256


def zero_findings(
    label: str, blank: Sequence[Tensor], weights: Sequence[Tensor], store: Store
) -> Iterator[Finding]:
    if names := [tensor.name for tensor in blank if _is_weight_matrix(tensor)]:
        what = plural(len(names), "weight matrix is", "weight matrices are")
        yield finding("all-zero", f"{label}: {what} all zero ({some_of(names)})", tensors=names)

    by_file: dict[Address, list[Tensor]] = {}
    for tensor in weights:
        storage = tensor.storage
        if storage and storage.encoding is Encoding.RAW and not storage.address.member:
            by_file.setdefault(storage.address, []).append(tensor)
    for address, tensors in by_file.items():
        source = store.open(address)
        start = _start_of_zeros(source)
        names = [tensor.name for tensor in tensors if _loses_to_zeros(tensor, start)]
        if names and address.embedded is None:
            message = (
                f"{source} ends in {size_text(source.size - start)} of zeros, from byte {start:,}, "
                f"which cover all or part of {some_of(names)}"
            )
            hint = "a download that reserved the space and stopped leaves this; download it again"
            yield finding("all-zero", message, hint, names)


def _is_weight_matrix(tensor: Tensor) -> bool:
    graph = tensor.graph
    # A tracer leaves these for an initial state or queries, which then feed a product.
    is_traced = graph and graph.site == "constant" and graph.anonymous and not graph.recovered
    return (
        tensor.role is Role.WEIGHT
        and sum(size > 1 for size in tensor.shape) > 1
        and not is_traced
        and not is_buffer(tensor)
        and not _ZERO_BY_DESIGN.search(tensor.label)
    )


def _start_of_zeros(source: Source) -> int:
    end, step = source.size, 4096
    while end:
        start = max(0, end - step)
        data = source.read_at(start, end - start)
        if data != bytes(len(data)):
            return start + len(data.rstrip(b"\0"))
        end, step = start, source.chunk_bytes
    return 0


def _loses_to_zeros(tensor: Tensor, zeros_start: int) -> bool:
    assert tensor.storage
    lost = min(tensor.bytes, tensor.storage.offset + tensor.byte_range[1] - zeros_start)
    if lost < _SHORTEST_TAIL:
        return False
    if not _is_weight_matrix(tensor):  # a norm's weights may start as zeros, but never in part
        return tensor.name.endswith(".weight") and len(tensor.shape) == 1 and lost < tensor.bytes
    # A vocabulary is often padded with a few rows of zeros.
    row = max(1, tensor.bytes // tensor.shape[0])
    is_padding = (
        lost % row < 8
        and 20 * lost < tensor.bytes
        and (is_embedding(tensor.name) or is_output_head(tensor.name))
    )
    return not is_padding
