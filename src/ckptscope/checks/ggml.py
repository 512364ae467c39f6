"""The rule on what ggml's own reader refuses in a GGUF that ckptscope can read."""

from collections.abc import Iterator
from itertools import pairwise

from ckptscope.checks.loading.loaders import Loader
from ckptscope.checks.subject import Subject
from ckptscope.core.formatting import plural, some_of
from ckptscope.core.rules import Failed, Passed, Result, rule
from ckptscope.formats.contents import Contents
from ckptscope.formats.gguf.format import FORMAT as GGUF
from ckptscope.formats.gguf.types import ALIGNMENT, DEFAULT_ALIGNMENT

_LONGEST_NAME = 63  # bytes
_MOST_DIMENSIONS = 4


@rule(
    "ggml-limits",
    code="loader-refuses",
    remedy="write it again with llama.cpp's converter; only a fork with other limits loads it",
    when=lambda subject: subject.checkpoint.format is GGUF,
    loading=True,
)
def ggml_limits(subject: Subject) -> Iterator[Result]:
    """A GGUF must stay within ggml's limits on version, name length, dimensions and data layout."""
    for result in _against_limits(subject.contents):
        if isinstance(result, Failed) and subject.loader is not Loader.LLAMA_CPP:
            result.stops_loading = False  # another program may have other limits
        yield result


def _against_limits(contents: Contents) -> Iterator[Result]:
    alignment = contents.metadata.get(ALIGNMENT, DEFAULT_ALIGNMENT)
    has_alignment = type(alignment) is int and alignment > 0  # else the reader has failed it
    if contents.details.get("version") == 1:
        yield Failed("ggml will refuse it: it is of GGUF version 1")
    if has_alignment and alignment.bit_count() != 1:
        yield Failed(f"ggml will refuse it: its alignment, {alignment}, is not a power of two")

    names = [tensor.name for tensor in contents.tensors]
    if too_long := [name for name in names if len(name.encode()) > _LONGEST_NAME]:
        yield _refusal(f"a name of over {_LONGEST_NAME} bytes", too_long)
    too_deep = [tensor.name for tensor in contents.tensors if len(tensor.shape) > _MOST_DIMENSIONS]
    if too_deep:
        yield _refusal(f"more than {_MOST_DIMENSIONS} dimensions", too_deep)

    if not has_alignment or any(item.is_damage for item in contents.findings):
        yield Passed("ggml's limits on names and dimensions")
        return
    if misplaced := list(_misplaced(contents, alignment)):
        yield _refusal("data that doesn't directly follow the tensor before", misplaced)
    yield Passed("ggml's limits on names, dimensions and layout")


def _refusal(fault: str, names: list[str]) -> Failed:
    tensors = f"{plural(len(names), 'tensor')} ({some_of(names)})"
    return Failed(f"ggml will refuse it: {fault} in {tensors}", names)


def _misplaced(contents: Contents, alignment: int) -> Iterator[str]:
    """Yield the tensors that are out of the table's order, or after a gap beyond the padding."""
    if contents.details.get("gap_before_data"):
        yield contents.tensors[0].name
    for before, tensor in pairwise(contents.tensors):
        earlier, storage = before.storages[0], tensor.storages[0]
        end = earlier.offset + earlier.size
        padding = -end % alignment
        if storage.address == earlier.address and storage.offset != end + padding:
            yield tensor.name
