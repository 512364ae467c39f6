"""Makes stand-ins for array data that a reader found and could not read.

Listed among the tensors, such data can't be taken for absent: whatever asks for its values, as
`convert` and `diff` do, is refused with the reason.
"""

from ckptscope.core.dtypes import DTYPES, UNREAD, DType
from ckptscope.core.shapes import Shape
from ckptscope.core.tensors import Derived, Storage, Tensor

_REMEDY = "leave it out with --exclude, or save it as safetensors with the library that wrote it"


def unread_data(what: str, storage: Storage | None = None, shape: Shape = ()) -> Tensor:
    """Return a nameless stand-in for records, raw bytes and the like. `what` describes them."""
    return _stand_in(what, storage, shape, UNREAD)


def unknown_array(type_name: str, storage: Storage, shape: Shape) -> Tensor:
    """Return a nameless stand-in for an array whose element type is not known."""
    dtype = DType(f"unknown ({type_name[:40]})")
    return _stand_in(f"elements of type {type_name[:40]}", storage, shape, dtype)


def is_unread(tensor: Tensor) -> bool:
    """Return whether a stored tensor is a stand-in."""
    if not isinstance(tensor.assembly, Derived):
        return False
    from ckptscope.core.recipes import Unknowable  # which few listings need

    return isinstance(tensor.assembly.recipe, Unknowable)


def _stand_in(what: str, storage: Storage | None, shape: Shape, dtype: DType) -> Tensor:
    from ckptscope.core.recipes import Unknowable

    parts = []
    if storage:
        parts.append(Tensor("bytes", DTYPES["uint8"], (storage.size,), storage))
    recipe = Unknowable(f"it holds {what}, which ckptscope doesn't read", _REMEDY)
    return Tensor("", dtype, shape, assembly=Derived(recipe, tuple(parts)))
