"""Reads what `paddle.save` writes: a plain pickle of NumPy arrays, with conventions of its own.

A state dict has a table of its tensors' names. Anywhere else a tensor is a (name, array) pair.
"""

from math import prod
from typing import Any

from ckptscope.core.dtypes import DTYPES
from ckptscope.core.errors import malformed
from ckptscope.core.formatting import clip
from ckptscope.core.recipes import Concatenated, Rearranged
from ckptscope.core.shapes import Shape, reshaping
from ckptscope.core.tensors import Derived, Tensor
from ckptscope.formats.contents import Contents, checked_shape
from ckptscope.formats.paddle import FORMAT
from ckptscope.formats.pytorch.arrays import is_numeric_array
from ckptscope.formats.pytorch.opcodes import Pickle
from ckptscope.formats.pytorch.records import Record, fields_of, pairs_of, text_of

_NAME_TABLE = "StructuredToParameterName@@"
_SLICE_TABLE = "UnpackBigParamInfor@@"  # protocols 2 and 3 cut an array of over 1 GiB in pieces


def is_paddle(pickle: Pickle) -> bool:
    """Return whether a plain pickle is Paddle's.

    Arrays that were saved from a static graph or from NumPy have no mark but the file's name.
    """
    if any(name.startswith(("torch.", "jax.")) for name in pickle.globals):
        return False
    if pickle.source.address.file.lower().endswith(FORMAT.extensions):
        return True
    if fields_of(pickle.root).keys() & {_NAME_TABLE, _SLICE_TABLE}:
        return True
    # Python has opcodes for a tuple; only Paddle's pickler calls `tuple` to make a pair.
    return "builtins.tuple" in pickle.globals and any(map(_makes_pair, pickle.calls))


class PaddleSave:
    """One of Paddle's pickles, whose arrays become the tensors that `paddle.load` would give."""

    def __init__(self, pickle: Pickle) -> None:
        """Take Paddle's two tables out of the pickle, since they are not part of what was saved."""
        self._source = pickle.source
        entries = fields_of(pickle.root)
        self._has_name_table = _NAME_TABLE in entries
        self._tensor_names = set(fields_of(entries.get(_NAME_TABLE)))
        self._sliced = fields_of(entries.get(_SLICE_TABLE))
        if entries:
            _remove_tables(pickle.root)

    def unwrap_pair(self, value: tuple[Any, ...], path: str) -> Any:
        """Return the array of a (name, array) pair, and any other tuple as it is."""
        if not _is_pair(value):
            return value
        self._tensor_names.add(path or "tensor")
        return value[1]

    def finish(self, contents: Contents) -> None:
        """Join the listed slices, and give bfloat16 its name: Paddle stores it as uint16."""
        tensors = {tensor.name: tensor for tensor in contents.tensors}
        for name, description in self._sliced.items():
            fields = fields_of(description)
            shape = checked_shape(fields.get("OriginShape"), self._source)
            slices = self._take_slices(name, fields.get("slices"), shape, tensors)
            slices = [self._retyped(part, name) for part in slices]
            tensors[name] = _joined(name, shape, slices)
        contents.tensors = [self._retyped(tensor, name) for name, tensor in tensors.items()]

    def _retyped(self, tensor: Tensor, name: str) -> Tensor:
        """Return a uint16 array as bfloat16, if the value called `name` was a tensor."""
        # Where the file says which arrays were tensors, the others stay NumPy's.
        says_which = self._has_name_table or bool(self._tensor_names)
        is_tensor = name in self._tensor_names or not says_which
        if is_tensor and tensor.dtype == "uint16":
            return tensor._replace(dtype=DTYPES["bfloat16"])
        return tensor

    def _take_slices(
        self, name: str, slice_names: Any, shape: Shape, tensors: dict[str, Tensor]
    ) -> list[Tensor]:
        """Remove a tensor's slices from `tensors`, and return them. They must fill its shape."""
        misfit = malformed(self._source, f"the slices of {clip(name)} don't match its shape")
        if type(slice_names) is not list:
            raise misfit
        slices = []
        for slice_name in map(text_of, slice_names):
            if slice_name not in tensors or len(tensors[slice_name].shape) != 1:
                raise misfit
            slices.append(tensors.pop(slice_name))
        dtypes = {part.dtype for part in slices}
        if len(dtypes) != 1 or sum(part.elements for part in slices) != prod(shape):
            raise misfit
        return slices


def _remove_tables(root: Record) -> None:
    kept = []
    for key, value in pairs_of(root):
        if text_of(key) not in (_NAME_TABLE, _SLICE_TABLE):
            kept += [key, value]
    root.pairs = kept


def _makes_pair(call: Record) -> bool:
    return call.name == "builtins.tuple" and len(call.args) == 1 and _is_pair(call.args[0])


def _is_pair(value: object) -> bool:
    """Return whether a value is a name and an array."""
    if type(value) is not tuple or len(value) != 2:
        return False
    name, array = value
    return text_of(name) is not None and type(array) is Record and is_numeric_array(array)


def _joined(name: str, shape: Shape, slices: list[Tensor]) -> Tensor:
    dtype = slices[0].dtype
    flat = Tensor(name, dtype, (prod(shape),), assembly=Derived(Concatenated(0), tuple(slices)))
    recipe = Rearranged(reshaping(shape))
    return Tensor(name, dtype, shape, assembly=Derived(recipe, (flat,)))
