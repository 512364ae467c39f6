"""Settles the dtype and shape of each tensor of the output, before anything is written."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import lru_cache
from math import prod

from ckptscope.commands.convert.conversion import WrittenTensor, changes_of
from ckptscope.core.dtypes import DTYPES, DType, Kind
from ckptscope.core.errors import UndecodableError
from ckptscope.core.steps import Step, StepKind
from ckptscope.core.tensors import Role
from ckptscope.model import derive
from ckptscope.model.selection import glob_matcher
from ckptscope.model.weights import Weight
from ckptscope.transforms.naming import qualified
from ckptscope.userfiles.option_values import float_dtype
from ckptscope.userfiles.presets import ConvertPreset, listed
from ckptscope.values.decode import open_values
from ckptscope.values.store import Store

# What holds each kind exactly, where the output's format lacks a dtype.
_WIDER = {Kind.FLOAT: "float32", Kind.INT: "int8", Kind.UINT: "uint8", Kind.COMPLEX: "complex64"}


@dataclass(frozen=True)
class Planned:
    """A weight, and the tensor that it is to be written as."""

    weight: Weight
    entry: WrittenTensor


def plan(weight: Weight, rules: ConvertPreset, storable: Container[str], store: Store) -> Planned:
    """Return how a weight is to be written, in a format that has the `storable` dtypes.

    Raises:
        UndecodableError: Its values can't be known.
    """
    computed = _computed_dtype(weight, store)
    if computed == "complex128" and computed not in storable:
        step = Step(StepKind.CAST, "complex128 to float64 pairs")
        weight = weight.with_values(derive.real_pairs(weight.values), step)
        before = dtype = DTYPES["float64"]
    else:
        before = weight.original_dtype or computed
        dtype = wanted_dtype(computed, weight, rules)
        fills_whole_bytes = prod(weight.shape) % dtype.block_elements == 0
        if dtype not in storable or not fills_whole_bytes:
            dtype = DTYPES[_WIDER[dtype.kind]]

    steps = list(weight.steps)
    if dtype != before:
        steps.append(Step(StepKind.CAST, f"{before} to {dtype}"))
    shape = weight.shape
    if not shape and rules.scalars_as_vectors:
        shape = (1,)
    source = weight.stored.name
    if weight.component:
        source = f"{weight.component}: {source}"
    if weight.name == source:  # a map may give a tensor its own name, to reshape it
        steps = [step for step in steps if step.kind is not StepKind.RENAME]
    return Planned(weight, WrittenTensor(weight.name, source, dtype, shape, changes_of(steps)))


def wanted_dtype(computed: DType, weight: Weight, rules: ConvertPreset) -> DType:
    """Return the dtype that a weight should be written as, given the one that it is computed in."""
    dtype = weight.original_dtype or computed
    if any(matches_glob(weight, glob) for glob in listed(rules.keep_dtype)):
        return dtype
    if dtype in rules.dtypes:
        dtype = DTYPES[rules.dtypes[dtype]]
    # A cast would ruin a quantized weight's codes, or the precision of its scales.
    if rules.dtype and dtype.kind is Kind.FLOAT and weight.role is not Role.QUANTIZATION:
        return float_dtype(rules.dtype)
    return dtype


def matches_glob(weight: Weight, glob: str) -> bool:
    """Return whether a glob matches a weight's name or its stored one, with any component's."""
    own = weight.name.removeprefix(f"{weight.component}.")
    names = (own, weight.stored.name)
    return any(
        map(_matcher(glob), (*names, *(qualified(name, weight.component) for name in names)))
    )


@lru_cache(maxsize=256)
def _matcher(glob: str) -> Callable[[str], bool]:
    return glob_matcher([glob])


def origin_of(weight: Weight) -> str:
    """Return the file and the stored name that a weight comes from, for messages."""
    stored = weight.stored
    if not stored.storages:
        return stored.name
    return f"{stored.storages[0].address.file}: {stored.name}"


def _computed_dtype(weight: Weight, store: Store) -> DType:
    try:
        return open_values(weight.values, store).dtype
    except UndecodableError as error:
        message = f"{origin_of(weight)} can't be converted: {error.message}"
        raise UndecodableError(message, error.hint or "leave it out with --exclude") from None
