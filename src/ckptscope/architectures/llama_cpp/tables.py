"""Reads the tables that `scripts/make_llama_cpp_tables.py` makes, one architecture at a time."""

import tomllib
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

FOLDER = Path(__file__).parent.parent / "tables" / "llama_cpp"
COMMON = "_common"
LAYER = "{i}"  # stands for the layer's number in a tensor's name


class Key(NamedTuple):
    """How the loader reads a key.

    Attributes:
        type: The only one that it accepts.
        array: What it makes of an array in place of a number: `refused`, `ignored`, `per layer`,
            or the length that it must have.
        required: Whether a file without it is refused.
        always_read: If not, whether a wrong type matters depends on other keys.
    """

    type: str
    array: str | int = "refused"
    required: bool = False
    always_read: bool = True


class TensorRule(NamedTuple):
    """When the loader asks for a tensor, and in which shape. All but `types` are formulas.

    Attributes:
        shape: With the outermost dimension first.
        when: Whether it is asked for.
        optional: Whether the model runs without it.
        skipped: Whether the loader skips it, so that its shape and type don't matter.
        types: Those that it was seen to run in, beyond float32. `blocks` is any quantized one.
    """

    shape: Sequence[str]
    when: str = "True"
    optional: str = "False"
    skipped: str = "False"
    types: Sequence[str] = ()


class Entry(NamedTuple):
    """What one architecture needs.

    Attributes:
        keys: All that it reads, by their names without the architecture.
        tensors: All that it may ask for.
        refusals: Formulas that must hold, each with the words for its breach.
        limits: The same, but after a breach it is not known whether the file loads.
    """

    keys: Mapping[str, Key]
    tensors: Mapping[str, TensorRule]
    refusals: Mapping[str, str]
    limits: Mapping[str, str]


class Tokenizer(NamedTuple):
    """What one value of `tokenizer.ggml.model` needs.

    Attributes:
        fewest_tokens: With fewer, a special token's default id may lie outside the vocabulary.
        needs_tokens: If not, the loader reads nothing more of the tokenizer.
        needs_merges: Whether it is a BPE.
        checks_pre_tokenizer: Whether it refuses a name that it doesn't know.
        takes_bytes: Whether it may have tokens that stand for single bytes.
    """

    fewest_tokens: int
    needs_tokens: bool
    needs_merges: bool
    checks_pre_tokenizer: bool
    takes_bytes: bool


class Common(NamedTuple):
    """What holds for every architecture.

    Attributes:
        build: That of llama.cpp, such as `b9222`.
        architectures: All that it knows, whether or not they have an entry.
        definitions: Formulas that the entries' formulas use by name.
        bounds: Like an entry's limits, but checked first, since nothing beyond them was tried.
        keys: Those of the file and the tokenizer.
        block_types: The quantized types that it was seen to run.
        refused_types: The types that it once had, and now refuses.
        tokenizers: Those that were seen to load.
        untried_tokenizers: Those that it knows, but whose needs the tables don't.
        pre_tokenizers: All that it knows.
        pre_tokenizers_without_merges: Those with which a BPE needs no merges.
        tokens_by_name: The tokens that a model needs if `general.name` holds some text.
        later: By architecture, or under `tokenizers` and `pre_tokenizers`: names that only later
            builds know.
    """

    build: str
    architectures: Sequence[str]
    definitions: Mapping[str, str]
    bounds: Mapping[str, str]
    keys: Mapping[str, Key]
    block_types: Sequence[str]
    refused_types: Sequence[str]
    tokenizers: Mapping[str, Tokenizer]
    untried_tokenizers: Sequence[str]
    pre_tokenizers: Sequence[str]
    pre_tokenizers_without_merges: Sequence[str]
    tokens_by_name: Mapping[str, Sequence[str]]
    later: Mapping[str, Sequence[str]]


@cache
def common_table() -> Common:
    """Return what holds for every architecture."""
    table = _read(COMMON)
    table["keys"] = _records(Key, table["keys"])
    table["tokenizers"] = _records(Tokenizer, table["tokenizers"])
    return Common(**table)


def covered_architectures() -> list[str]:
    """Return the architectures that have an entry."""
    return sorted(path.stem for path in FOLDER.glob("*.toml") if path.stem != COMMON)


@cache
def entry_for(architecture: str) -> Entry | None:
    """Return an architecture's entry, if it has one."""
    if architecture not in covered_architectures():  # so that a file's text is never a path
        return None
    table = _read(architecture)
    keys, tensors = _records(Key, table["keys"]), _records(TensorRule, table["tensors"])
    return Entry(keys, tensors, table["refusals"], table["limits"])


def _read(name: str) -> dict[str, Any]:
    return tomllib.loads((FOLDER / f"{name}.toml").read_text(encoding="utf-8"))


def _records(record: Any, table: Mapping[str, Any]) -> dict[str, Any]:
    return {name: record(**fields) for name, fields in table.items()}
