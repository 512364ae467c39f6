"""Long runs of zero bytes, found by probing: no run that is long enough can fall between probes."""

from collections.abc import Iterator

from ckptscope.sources.base import Source

_PROBE_BYTES = 256
_SHORTEST_RUN = 32 << 10
_MOST_PROBES = 4096
_WIDEST_STRIDE = 512 << 10
_REMOTE_STRIDE = 4 << 20  # each probe is a request


def zero_runs(source: Source, end: int) -> Iterator[range]:
    """Before `end`: every run of 1 MiB (remotely, 8 MiB), and in smaller files shorter ones too."""
    stride = min(max(end // _MOST_PROBES, _SHORTEST_RUN // 2), _WIDEST_STRIDE)
    stride = _REMOTE_STRIDE if source.remote else stride
    at = stride
    while at + _PROBE_BYTES <= end:
        if source.read_at(at, _PROBE_BYTES).count(0) == _PROBE_BYTES:
            run = range(start_of_zeros(source, at), _end_of_zeros(source, at))
            if len(run) >= _SHORTEST_RUN:
                yield run
            at = run.stop
        at += stride


def start_of_zeros(source: Source, end: int) -> int:
    """Where the zeros that reach up to `end` begin."""
    step = 4096
    while end:
        start = max(0, end - step)
        data = source.read_at(start, end - start)
        if data != bytes(len(data)):
            return start + len(data.rstrip(b"\0"))
        end, step = start, min(4 * step, source.chunk_bytes)
    return 0


def _end_of_zeros(source: Source, start: int) -> int:
    step = 4096
    while data := source.read_some(start, step):
        if data != bytes(len(data)):
            return start + len(data) - len(data.lstrip(b"\0"))
        start, step = start + len(data), min(4 * step, source.chunk_bytes)
    return start
