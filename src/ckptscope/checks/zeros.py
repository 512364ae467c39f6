"""Zeros where weights should be, as a download that reserved its space leaves them."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from math import prod

from ckptscope.checks.zero_runs import start_of_zeros, zero_runs
from ckptscope.core.findings import Finding, finding
from ckptscope.core.formatting import plural, size_text, some_of
from ckptscope.core.tensors import Address, Encoding, Role, Tensor
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model.conventions.pytorch import Convention
from ckptscope.model.names import is_embedding, is_output_head
from ckptscope.model.roles import is_buffer
from ckptscope.sources.base import Source
from ckptscope.sources.decoded import Decoded

# Matrices that training starts at zero, or that are no weights.
_ZERO_BY_DESIGN = re.compile(
    r"lora[._]?(b|up|embedding_a)\b|zero_conv|controlnet_\w*block|input_hint_block\.14"
    r"|controlnet_cond_embedding\.conv_out|middle_block_out"
    r"|(bias|mask|cache)(_\w+)?$|bias\.weight$|_token$|(^|\.)(q?zeros|[hc]0)$"
    r"|zero_point|token_type_embed|rel_pos_[hw]",
    re.I,
)
_SHORTEST_TAIL = 256
_SHORTEST_ROW = 64  # bytes; the last axes of a convolution are taken together
_TELLING_BYTES = 24  # so many that are not zero are no chance
_LONGEST_FLAT_RUN = 1 << 20
_DOWNLOAD_AGAIN = (
    "a download that reserved the space and didn't fill it leaves this; download it again"
)


def zero_findings(
    label: str, weights: Sequence[Tensor], blank: Container[str], checkpoint: Checkpoint
) -> Iterator[Finding]:
    """`blank` names the tensors that hold nothing but zeros."""
    store, convention = checkpoint.store, checkpoint.model.convention
    if names := [t.name for t in weights if t.name in blank and _is_weight_matrix(t, convention)]:
        what = plural(len(names), "weight matrix is", "weight matrices are")
        yield finding("all-zero", f"{label}: {what} all zero ({some_of(names)})", tensors=names)
    by_address: dict[Address, list[Tensor]] = defaultdict(list)
    for tensor in weights:
        storage = tensor.storage
        if storage and storage.encoding is Encoding.RAW and storage.address.embedded is None:
            by_address[storage.address].append(tensor)
    for address, tensors in by_address.items():
        source = store.open(address)
        if not isinstance(source, Decoded):  # a hole in compressed data would not inflate
            yield from _hole_findings(source, tensors, convention)


def _hole_findings(
    source: Source, tensors: list[Tensor], convention: Convention
) -> Iterator[Finding]:
    tail = source.size if source.address.member else start_of_zeros(source, source.size)
    if names := [tensor.name for tensor in tensors if _loses_to_zeros(tensor, tail, convention)]:
        message = (
            f"{source} ends in {size_text(source.size - tail)} of zeros, from byte {tail:,}, "
            f"which cover all or part of {some_of(names)}"
        )
        yield finding("all-zero", message, _DOWNLOAD_AGAIN, names)
    placed = sorted(
        ((_place(tensor), tensor) for tensor in tensors), key=lambda item: item[0].start
    )
    for run in zero_runs(source, tail if names else source.size):
        last = bisect_left(placed, run.stop, key=lambda item: item[0].start)
        first = max(0, bisect_right(placed, run.start, key=lambda item: item[0].start) - 1)
        touched = [
            (place, tensor) for place, tensor in placed[first:last] if place.stop > run.start
        ]
        if any(_is_cut_by(run, place, tensor, source, convention) for place, tensor in touched):
            covered = [tensor.name for _, tensor in touched]
            message = (
                f"{source} has {size_text(len(run))} of zeros from byte {run.start:,}, "
                f"which cover all or part of {some_of(covered)}"
            )
            yield finding("all-zero", message, _DOWNLOAD_AGAIN, covered)


def _place(tensor: Tensor) -> range:
    offset = tensor.storages[0].offset
    return range(offset + tensor.byte_range[0], offset + tensor.byte_range[1])


def _is_cut_by(
    run: range, place: range, tensor: Tensor, source: Source, convention: Convention
) -> bool:
    """Whether a run of zeros pays no heed to a tensor's layout. Pruning and padding go by rows.

    A hole starts or ends in mid-row, and there it covers columns that the next row has data in.
    """
    if tensor.role is not Role.WEIGHT or is_buffer(tensor) or tensor.strides:
        return False
    rows = (
        tensor.dtype.bytes_for(prod(tensor.shape[axis:]))
        for axis in range(len(tensor.shape) - 1, 0, -1)
    )
    row = next((size for size in rows if size >= _SHORTEST_ROW), None)
    if place.start >= run.start and place.stop <= run.stop:  # floats are reported as all zero
        return not tensor.dtype.holds_reals and _is_weight_matrix(tensor, convention)
    if row is None:  # it is flat, so only the zeros' length can tell
        covered = min(run.stop, place.stop) - max(run.start, place.start)
        return covered >= _LONGEST_FLAT_RUN and not _ZERO_BY_DESIGN.search(tensor.label)
    lead, trail = -(run.start - place.start) % row, (run.stop - place.start) % row
    neighbours = [
        range(run.start - row, run.start - row + lead),
        range(run.stop - trail + row, run.stop + row),
    ]
    data = (
        source.read_at(part.start, len(part))
        for part in neighbours
        if place.start <= part.start and part.stop <= place.stop
    )
    return any(len(part) - part.count(0) >= _TELLING_BYTES for part in data)


def _is_weight_matrix(tensor: Tensor, convention: Convention) -> bool:
    return (
        tensor.role is Role.WEIGHT
        and sum(size > 1 for size in tensor.shape) > 1
        and not convention.may_be_all_zero(tensor)
        and not is_buffer(tensor)
        and not _ZERO_BY_DESIGN.search(tensor.label)
    )


def _loses_to_zeros(tensor: Tensor, zeros_start: int, convention: Convention) -> bool:
    assert tensor.storage
    lost = min(tensor.bytes, tensor.storage.offset + tensor.byte_range[1] - zeros_start)
    if lost < _SHORTEST_TAIL:
        return False
    if not _is_weight_matrix(
        tensor, convention
    ):  # a norm's weights may start as zeros, but never in part
        return tensor.name.endswith(".weight") and len(tensor.shape) == 1 and lost < tensor.bytes
    # A vocabulary is often padded with a few rows of zeros.
    row = max(1, tensor.bytes // tensor.shape[0])
    is_padding = (
        lost % row < 8
        and 20 * lost < tensor.bytes
        and (is_embedding(tensor.name) or is_output_head(tensor.name))
    )
    return not is_padding
