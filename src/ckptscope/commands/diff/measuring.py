"""Compares the values of many pairs on threads. Equal bytes need no decoding."""

from collections.abc import Iterator, Sequence

from ckptscope.commands.diff.operands import Match, Operand
from ckptscope.model.errors import UndecodableError
from ckptscope.model.tensors import Encoding
from ckptscope.scan.distance import Distance, distance
from ckptscope.sources.base import Slice, Source
from ckptscope.sources.session import Session
from ckptscope.sources.threads import in_parallel
from ckptscope.values.lazy import Values

_PIECE_BYTES = 8 << 20
_GLANCE_BYTES = 4096


def measure(matches: Sequence[Match], session: Session) -> list[Distance]:
    """The matches must have equal shapes."""
    distances = [Distance()] * len(matches)
    equal = _with_equal_bytes(matches, session)
    decoded = [at for at in range(len(matches)) if at not in equal]
    _expect([matches[at] for at in decoded])

    def tasks() -> Iterator[tuple[int, Values, Values, range]]:
        for at in decoded:
            try:
                a, b = matches[at].a.open(), matches[at].b.open()
            except UndecodableError as error:
                if not _alike(matches[at]):
                    message = f"{matches[at].a.name} can't be compared: {error.message}"
                    raise UndecodableError(
                        message, "--exclude it, or compare with --structure"
                    ) from None
                distances[at] = Distance(
                    1, incomparable=1, roundings=frozenset()
                )  # its bytes differ
                continue
            yield from (
                (at, a, b, piece) for piece in max(a, b, key=lambda side: side.step).pieces()
            )

    def memory(task: tuple[int, Values, Values, range]) -> int:
        _, a, b, piece = task
        count = min(len(piece), max(a.step, b.step))
        return a.bytes_held(count) + b.bytes_held(count)

    with session.progress(
        "comparing values", sum(matches[at].a.tensor.bytes for at in decoded)
    ) as advance:
        for (at, a, _, piece), found in in_parallel(
            lambda task: distance(*task[1:]), tasks(), session.jobs, memory
        ):
            distances[at] = distances[at].merged(found)
            advance(matches[at].a.tensor.bytes * len(piece) // a.size)
    return distances


def _expect(matches: list[Match]) -> None:
    """Each side's operands all come from its one store."""
    if matches:
        matches[0].a.store.expect(match.a.tensor for match in matches)
        matches[0].b.store.expect(match.b.tensor for match in matches)


def _alike(match: Match) -> bool:
    """Whether equal values would be equal bytes."""
    a, b = match.a.tensor, match.b.tensor
    if match.a.steps or match.b.steps or a.assembly or b.assembly or not (a.storage and b.storage):
        return False
    is_raw = a.storage.encoding is b.storage.encoding is Encoding.RAW
    is_plain = not (a.strides or b.strides) and not (
        a.offset % a.dtype.block_elements or b.offset % b.dtype.block_elements
    )
    traits_a, traits_b = ((t.dtype, t.bytes, t.conj, t.neg) for t in (a, b))
    return (
        is_raw
        and is_plain
        and traits_a == traits_b
        and a.storage.big_endian == b.storage.big_endian
    )


def _bytes(operand: Operand) -> Source:
    tensor = operand.tensor
    assert tensor.storage
    return Slice(operand.store.bytes_of(tensor.storage), tensor.byte_range[0], tensor.bytes)


def _with_equal_bytes(matches: Sequence[Match], session: Session) -> set[int]:
    candidates = [at for at, match in enumerate(matches) if _alike(match)]
    equal = set(candidates)
    _expect([matches[at] for at in candidates])

    def tasks() -> Iterator[tuple[int, Source, Source, int]]:
        for at in candidates:
            a, b = _bytes(matches[at].a), _bytes(matches[at].b)
            if a.read_some(0, _GLANCE_BYTES) != b.read_some(0, _GLANCE_BYTES):
                equal.discard(at)
                advance(a.size)
            else:
                yield from ((at, a, b, start) for start in range(0, a.size, _PIECE_BYTES))

    def compare(task: tuple[int, Source, Source, int]) -> None:
        at, a, b, start = task
        step = max(a.chunk_bytes, b.chunk_bytes)
        for offset in range(start, min(start + _PIECE_BYTES, a.size), step):
            if at in equal and a.read_some(offset, step) != b.read_some(offset, step):
                equal.discard(at)

    with session.progress(
        "comparing bytes", sum(matches[at].a.tensor.bytes for at in candidates)
    ) as advance:
        for (_, a, _, start), _ in in_parallel(compare, tasks(), session.jobs):
            advance(min(_PIECE_BYTES, a.size - start))
    return equal
