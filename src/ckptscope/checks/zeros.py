"""Rules on zeros where weights should be, as an interrupted download leaves them."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from math import prod
from operator import call
from typing import TypeVar

from ckptscope.checks.non_finite import scan_values
from ckptscope.checks.subject import Subject, shared
from ckptscope.core.formatting import plural, size_text, some_of
from ckptscope.core.manifest import RecountKind
from ckptscope.core.rules import Failed, Passed, Result, rule
from ckptscope.core.tensors import Address, Encoding, Role, Tensor
from ckptscope.model.conventions.pytorch import Convention
from ckptscope.model.names import is_embedding, is_output_head
from ckptscope.model.roles import is_buffer
from ckptscope.sources.base import Source
from ckptscope.sources.decoded import Decoded
from ckptscope.sources.threads import in_parallel

Task = TypeVar("Task")
Found = TypeVar("Found")

# Matrices that training starts at zero, or that are not weights.
_ZERO_BY_DESIGN = re.compile(
    r"lora[._]?(b|up|embedding_a)\b|zero_conv|controlnet_\w*block|input_hint_block\.14"
    r"|controlnet_cond_embedding\.conv_out|middle_block_out"
    r"|(bias|mask|cache)(_\w+)?$|bias\.weight$|_token$|(^|\.)(q?zeros|[hc]0)$"
    r"|zero_point|token_type_embed|rel_pos_[hw]",
    re.I,
)

# All of these are in bytes.
_SHORTEST_TAIL = 256
_SHORTEST_ROW = 64  # the last axes of a convolution are taken together
_LEAST_DATA_BYTES = 24  # fewer nonzero bytes than this may be chance
_LONGEST_FLAT_RUN = 1 << 20
_SHORTEST_RUN = 32 << 10
_PROBE_BYTES = 256
_FIRST_STEP = 4096
_WIDEST_STRIDE = 512 << 10
_REMOTE_STRIDE = 4 << 20  # each probe is a request

_MOST_PROBES = 4096


@shared
def _weights(subject: Subject) -> list[Tensor]:
    """Return the tensors in which zeros may mean a loss: floats that were read, and codes."""
    values, model = scan_values(subject), subject.model
    packed = {weight.packed.name for weight in model.quantization.weights}

    def holds_codes(tensor: Tensor) -> bool:
        is_quantized = tensor.name in packed or model.convention.may_hold_codes(tensor)
        return is_quantized and tensor.complete

    weights = []
    for whole in values.tensors:
        for tensor in whole.unwrapped():
            if model.trainer_state.get(tensor.name) is RecountKind.OPTIMIZER:
                continue
            if tensor.name in model.quantization.state:
                tensor = tensor._replace(role=Role.QUANTIZATION)
            if tensor.name in values.counts or holds_codes(tensor):
                weights.append(tensor)
    return weights


@rule("nonzero-weights", code="all-zero", when=lambda subject: scan_values(subject).read)
def nonzero_weights(subject: Subject) -> Iterator[Result]:
    """No weight matrix should be all zeros, unless it is usually initialized that way."""
    values, convention = scan_values(subject), subject.model.convention
    names = [
        tensor.name
        for tensor in _weights(subject)
        if values.is_all_zero(tensor.name) and _is_weight_matrix(tensor, convention)
        if not subject.model.is_known_buffer(tensor.name)
    ]
    if names:
        matrices = plural(len(names), "weight matrix is", "weight matrices are")
        yield Failed(f"{matrices} all zero ({some_of(names)})", names)
    yield Passed("zeroed weights", within=values.extent)


@rule(
    "no-holes",
    code="all-zero",
    remedy="download it again; an interrupted download leaves zeros in the space that it reserved",
    when=_weights,
)
def no_holes(subject: Subject) -> Iterator[Result]:
    """A file should have no long run of zero bytes that overwrites part of its weights."""
    by_address: dict[Address, list[Tensor]] = defaultdict(list)
    for tensor in _weights(subject):
        storage = tensor.storage
        if storage and storage.encoding is Encoding.RAW and storage.address.embedded is None:
            by_address[storage.address].append(tensor)
    store, convention = subject.checkpoint.store, subject.model.convention
    # Only remote reads gain from threads, since each one is a request.
    jobs = subject.session.jobs if store.is_remote else 1

    def on_threads(work: Callable[[Task], Found], tasks: Iterable[Task]) -> list[Found]:
        return [found for _, found in in_parallel(work, tasks, jobs, is_remote=store.is_remote)]

    def start_search(address: Address) -> _HoleSearch | None:
        source = store.open(address)
        if isinstance(source, Decoded):  # a hole in compressed data would not inflate
            return None
        return _HoleSearch(source, by_address[address], convention)

    searches = [search for search in on_threads(start_search, by_address) if search]
    on_threads(call, (probe for search in searches for probe in search.probes()))
    for holes in on_threads(_HoleSearch.holes, searches):
        yield from holes
    yield Passed()


class _HoleSearch:
    """Looks for holes in one file or member: at its end at once, and within it by probes."""

    def __init__(self, source: Source, tensors: Sequence[Tensor], convention: Convention) -> None:
        self._source = source
        self._tensors = tensors
        self._convention = convention
        self._end = source.size  # of what is left to probe
        self._at_end: list[Failed] = []
        self._zero_positions: list[int] = []
        if source.address.member:
            return
        tail = _start_of_zeros(source, source.size)
        if names := [tensor.name for tensor in tensors if _loses_to_tail(tensor, tail, convention)]:
            hole = f"it ends in {size_text(source.size - tail)} of zeros, from byte {tail:,}"
            self._at_end.append(_hole(source, hole, names))
            self._end = tail

    def probes(self) -> Iterator[Callable[[], None]]:
        """Yield reads that are so close together that no long run of zeros fits between two.

        They find every run of 1 MiB (remotely, 8 MiB), and in smaller files shorter ones too.
        """
        stride = min(max(self._end // _MOST_PROBES, _SHORTEST_RUN // 2), _WIDEST_STRIDE)
        if self._source.remote:
            stride = _REMOTE_STRIDE
        for position in range(stride, self._end - _PROBE_BYTES + 1, stride):
            yield partial(self._probe, position)

    def _probe(self, position: int) -> None:
        if self._source.read_at(position, _PROBE_BYTES).count(0) == _PROBE_BYTES:
            self._zero_positions.append(position)

    def holes(self) -> list[Failed]:
        """Return the holes, once all of the probes have run."""
        source, holes = self._source, list(self._at_end)
        in_order = sorted(self._tensors, key=_start)
        for run in _zero_runs(source, sorted(self._zero_positions)):
            touched = _touched_by(run, in_order)
            if any(_is_cut_by(run, tensor, source, self._convention) for tensor in touched):
                hole = f"it has {size_text(len(run))} of zeros from byte {run.start:,}"
                holes.append(_hole(source, hole, [tensor.name for tensor in touched]))
        return holes


def _hole(source: Source, hole: str, names: list[str]) -> Failed:
    return Failed(f"{hole}, which cover all or part of {some_of(names)}", names, file=str(source))


def _extent(tensor: Tensor) -> range:
    """Return the bytes of its source that a tensor lies in."""
    offset = tensor.storages[0].offset
    start, stop = tensor.byte_range
    return range(offset + start, offset + stop)


def _start(tensor: Tensor) -> int:
    return _extent(tensor).start


def _touched_by(run: range, in_order: Sequence[Tensor]) -> list[Tensor]:
    first = max(0, bisect_right(in_order, run.start, key=_start) - 1)
    last = bisect_left(in_order, run.stop, key=_start)
    return [tensor for tensor in in_order[first:last] if _extent(tensor).stop > run.start]


def _is_weight_matrix(tensor: Tensor, convention: Convention) -> bool:
    return (
        tensor.role is Role.WEIGHT
        and sum(size > 1 for size in tensor.shape) > 1
        and not convention.may_be_all_zero(tensor)
        and not is_buffer(tensor)
        and not _ZERO_BY_DESIGN.search(tensor.label)
    )


def _loses_to_tail(tensor: Tensor, tail: int, convention: Convention) -> bool:
    """Return whether the zeros from `tail` to the end of the file have replaced weights."""
    lost = min(tensor.bytes, _extent(tensor).stop - tail)
    if lost < _SHORTEST_TAIL:
        return False
    if not _is_weight_matrix(tensor, convention):
        # A norm's weights may start as zeros, but never in part.
        is_norm = tensor.name.endswith(".weight") and len(tensor.shape) == 1
        return is_norm and lost < tensor.bytes
    if not (is_embedding(tensor.name) or is_output_head(tensor.name)):
        return True
    # A vocabulary is often padded with a few rows of zeros.
    row = max(1, tensor.bytes // tensor.shape[0])
    is_padding = lost % row < 8 and 20 * lost < tensor.bytes
    return not is_padding


def _is_cut_by(run: range, tensor: Tensor, source: Source, convention: Convention) -> bool:
    """Return whether a run of zeros ignores a tensor's rows, which pruning would not do."""
    if tensor.role is not Role.WEIGHT or is_buffer(tensor) or tensor.strides:
        return False
    extent = _extent(tensor)
    if run.start <= extent.start and extent.stop <= run.stop:  # floats are reported as all zero
        return not tensor.dtype.holds_reals and _is_weight_matrix(tensor, convention)
    row = _row_bytes(tensor)
    if row is None:  # it is flat, so only the zeros' length can tell
        covered = min(run.stop, extent.stop) - max(run.start, extent.start)
        return covered >= _LONGEST_FLAT_RUN and not _ZERO_BY_DESIGN.search(tensor.label)

    # A hole starts or ends in mid-row, and there it covers columns that the next row has data in.
    in_first_row = -(run.start - extent.start) % row
    in_last_row = (run.stop - extent.start) % row
    above = range(run.start - row, run.start - row + in_first_row)
    below = range(run.stop + row - in_last_row, run.stop + row)
    return _holds_data(source, above, extent) or _holds_data(source, below, extent)


def _row_bytes(tensor: Tensor) -> int | None:
    """Return the size of a tensor's shortest rows that are long enough to tell by."""
    for axis in reversed(range(1, len(tensor.shape))):
        size = tensor.dtype.bytes_for(prod(tensor.shape[axis:]))
        if size >= _SHORTEST_ROW:
            return size
    return None


def _holds_data(source: Source, part: range, extent: range) -> bool:
    if part.start < extent.start or part.stop > extent.stop:
        return False
    data = source.read_at(part.start, len(part))
    return len(data) - data.count(0) >= _LEAST_DATA_BYTES


def _zero_runs(source: Source, zero_positions: Iterable[int]) -> Iterator[range]:
    """Yield the long runs of zeros around some ascending positions, each run once."""
    reached = 0
    for position in zero_positions:
        if position >= reached:
            run = range(_start_of_zeros(source, position), _end_of_zeros(source, position))
            if len(run) >= _SHORTEST_RUN:
                yield run
            reached = run.stop


def _start_of_zeros(source: Source, end: int) -> int:
    """Return where the zeros that reach up to `end` begin."""
    step = _FIRST_STEP
    while end:
        start = max(0, end - step)
        data = source.read_at(start, end - start)
        if data != bytes(len(data)):
            return start + len(data.rstrip(b"\0"))
        end = start
        step = min(4 * step, source.chunk_bytes)
    return 0


def _end_of_zeros(source: Source, start: int) -> int:
    """Return where the zeros that begin at `start` end."""
    step = _FIRST_STEP
    while data := source.read_some(start, step):
        if data != bytes(len(data)):
            return start + len(data) - len(data.lstrip(b"\0"))
        start += len(data)
        step = min(4 * step, source.chunk_bytes)
    return start
