"""The rule that a graph's data files hold little besides the data that is referred to."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator

from ckptscope.checks.subject import Subject
from ckptscope.core.errors import AccessError
from ckptscope.core.formatting import clip, size_text
from ckptscope.core.rules import Failed, Passed, Result, Skipped, rule
from ckptscope.core.tensors import storages_of
from ckptscope.formats.contents import Contents
from ckptscope.formats.onnx.format import FORMAT as ONNX
from ckptscope.layouts.files import read_headers
from ckptscope.layouts.names import is_named_as_graph
from ckptscope.sources.location import Location

_WIDEST_ALIGNMENT = 2 << 20  # a huge page
# Unused data that is below either of these gets no warning.
_LEAST_BYTES = 1024
_LEAST_SHARE = 0.01

Span = tuple[int, int]  # a start and an end


def _has_data_files(subject: Subject) -> bool:
    contents = subject.contents
    is_whole = not (contents.partial or any(item.is_damage for item in contents.findings))
    return subject.checkpoint.format is ONNX and is_whole and len(contents.files) > 1


@rule("data-file-used", code="unused-data", when=_has_data_files)
def data_file_used(subject: Subject) -> Iterator[Result]:
    """An external data file should hold only data that some graph in its folder refers to."""
    graph, *data_files = subject.contents.files
    spans = _spans_by_file([subject.contents])
    wasteful = [file for file in data_files if _is_wasteful(spans, file.path, file.bytes)]
    if wasteful:  # only then are the other graphs worth reading
        others = _other_graphs(subject.checkpoint.files.locations[0])
        if others is None:
            yield Skipped(
                f"why {_name(wasteful[0].path, graph.path)} has data that this graph doesn't use, "
                "since the graphs beside it can't all be read"
            )
            return
        spans = _spans_by_file([subject.contents, *others])
    for path, size in wasteful:
        if _is_wasteful(spans, path, size):
            unused = _unused_bytes(spans[os.path.normpath(path)], size)
            yield Failed(
                f"nothing refers to {size_text(unused)} of the {size_text(size)} in "
                f"{_name(path, graph.path)} ({unused / size:.0%}); onnx.save appends to a data "
                "file that is already there"
            )
    yield Passed("that its external data is all in use")


def _name(data_file: str, graph: str) -> str:
    """Return a data file's path from the graph's folder."""
    return clip(data_file.removeprefix(graph.removesuffix(os.path.basename(graph))))


def _other_graphs(graph: Location) -> list[Contents] | None:
    """Read the other graphs in a graph's folder and below it. Return None if any may be unread."""
    if not graph.listable:
        return None
    try:
        names = filter(is_named_as_graph, graph.parent.files())
        others = [read_headers(graph.parent.child(name)) for name in names if name != graph.name]
    except AccessError:
        return None
    if any(other.partial for other in others):
        return None
    return others


def _spans_by_file(graphs: Iterable[Contents]) -> dict[str, list[Span]]:
    spans = defaultdict(list)
    for graph in graphs:
        for storage in (*storages_of(graph.tensors), *graph.prepacked):
            path = os.path.normpath(storage.address.file)
            spans[path].append((storage.offset, storage.offset + storage.size))
    return spans


def _is_wasteful(spans: dict[str, list[Span]], path: str, size: int) -> bool:
    unused = _unused_bytes(spans[os.path.normpath(path)], size)
    return unused >= max(_LEAST_BYTES, _LEAST_SHARE * size)


def _unused_bytes(spans: Iterable[Span], size: int) -> int:
    """Return the bytes of a file that lie in no span, and are not padding."""
    unused = reached = 0
    for start, end in (*sorted(spans), (size, size)):
        gap = min(start, size) - reached
        alignment = min(start & -start, _WIDEST_ALIGNMENT)  # the highest power of two that divides
        if gap >= alignment:  # padding is always shorter than what it aligns to
            unused += gap
        reached = max(reached, end)
    return unused
