"""Turns the tables' verdict on a GGUF into a rule's results."""

from collections.abc import Iterator

from ckptscope.architectures.llama_cpp.header import ARCHITECTURE, Fault, Header, Kind, Stored
from ckptscope.architectures.llama_cpp.judging import Judge
from ckptscope.architectures.llama_cpp.later_builds import signs_of_a_later_build
from ckptscope.architectures.llama_cpp.tables import Entry, common_table, entry_for
from ckptscope.architectures.llama_cpp.vocabulary import TOKENS
from ckptscope.checks.loading.gguf_kinds import CONVERT_AGAIN
from ckptscope.core.formatting import clip, plural, some_of
from ckptscope.core.manifest import LongArray
from ckptscope.core.rules import Failed, JudgedBy, Loads, Result, Undecided
from ckptscope.formats.contents import Contents
from ckptscope.model.name_lists import collapsed_names

_CODES = {
    Kind.KEY: "invalid-config",
    Kind.MISSING: "missing-weights",
    Kind.SHAPE: "config-mismatch",
    Kind.VOCABULARY_SIZE: "config-mismatch",
    Kind.UNUSED: "unused-weights",
}
_SPLIT_TYPES = {"split.no": "uint16", "split.tensors.count": "int32"}


def results_for(contents: Contents) -> Iterator[Result]:
    """Yield whether llama.cpp loads a model, given its file's contents or those of its splits."""
    yield JudgedBy(_release())
    yield from _file_faults(contents)
    architecture = contents.metadata.get(ARCHITECTURE)
    if not isinstance(architecture, str):
        yield Failed(f"it has no string under the key {ARCHITECTURE}")
    elif entry := entry_for(architecture):
        yield from _by_the_tables(contents, entry)
    elif architecture in common_table().architectures:
        yield Undecided(f"ckptscope has no table of what llama.cpp needs of {architecture}")
    else:
        name = clip(architecture, 60)
        yield Undecided(f"that build has no architecture {name!r}, though a later one may")


def _release() -> str:
    return f"llama.cpp {common_table().build}"


def _file_faults(contents: Contents) -> Iterator[Result]:
    """Yield what stops llama.cpp before it looks at the architecture."""
    if contents.details.get("big_endian"):
        yield Undecided("it is big-endian, which only a llama.cpp for such a processor reads")
    if contents.metadata.get("split.count", 0) not in (0, 1):
        yield from _split_faults(contents)

    types = contents.metadata_types
    if "" in types:
        yield Failed("one of its keys has an empty name", remedy="remove that key")
    if nested := [key for key in types if types[key] == "array[]"]:
        message = f"llama.cpp reads no array of arrays, such as {some_of(nested)}"
        yield Failed(message, remedy="remove that key")

    refused = common_table().refused_types
    if tensors := [tensor for tensor in contents.tensors if tensor.dtype.name in refused]:
        dtypes = some_of(dict.fromkeys(tensor.dtype.name for tensor in tensors))
        yield Failed(
            f"llama.cpp no longer reads {dtypes}, the type of {plural(len(tensors), 'tensor')}",
            [tensor.name for tensor in tensors],
            code="loader-refuses",
            remedy="quantize the model again, to Q4_0 or IQ4_NL",
        )


def _split_faults(contents: Contents) -> Iterator[Result]:
    stated = contents.metadata["split.count"]
    remedy = "split the model again, with llama-gguf-split"
    if stated != len(contents.files):
        yield Undecided(f"its split.count is not the number of its files, {len(contents.files)}")
    for key, type_name in _SPLIT_TYPES.items():
        if contents.metadata_types.get(key) != type_name:
            yield Failed(f"it is split, and lacks the key {key} as {type_name}", remedy=remedy)
    if contents.has("index-mismatch"):
        message = "llama.cpp refuses splits that are out of order, or that miscount their tensors"
        yield Failed(message, code="loader-refuses", remedy=remedy)


def _by_the_tables(contents: Contents, entry: Entry) -> Iterator[Result]:
    common = common_table()
    header = _header_of(contents)
    judge = Judge(entry, common, collapsed_names)
    verdict = judge.verdict(header, lambda key: contents.long_arrays[key]())
    later = list(signs_of_a_later_build(header, entry, common))
    if verdict.faults and later:
        yield Undecided(f"it has {some_of(later)}, for a later build than that")
        return

    for fault in verdict.faults:
        yield _as_result(fault, header)
    yield from map(Undecided, verdict.doubts)
    if verdict.loads:
        architecture = header.values[ARCHITECTURE]
        what = f"its keys, tokenizer and tensors against what {_release()} needs of {architecture}"
        proviso = "its first file" if len(contents.files) > 1 else ""
        yield Loads(_release(), architecture, what, proviso)


def _as_result(fault: Fault, header: Header) -> Result:
    if fault.kind is Kind.VOCABULARY_SIZE and TOKENS in header.values:
        return Undecided(fault.message)  # the rule `token-list` fails it, in any architecture
    return Failed(
        fault.message,
        fault.tensors,
        remedy=fault.remedy or CONVERT_AGAIN,
        code=_CODES[fault.kind],
        stops_loading=True,
    )


def _header_of(contents: Contents) -> Header:
    """Return a GGUF's header. The architecture's own arrays are read, and no others."""
    values = dict(contents.metadata)
    prefix = f"{values[ARCHITECTURE]}."
    for key, value in values.items():
        if isinstance(value, LongArray) and key.startswith(prefix):
            values[key] = contents.long_arrays[key]()
    tensors = {tensor.name: Stored(tensor.shape, tensor.dtype.name) for tensor in contents.tensors}
    return Header(values, contents.metadata_types, tensors)
