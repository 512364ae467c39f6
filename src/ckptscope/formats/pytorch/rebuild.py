"""Makes tensors from the calls that torch would make to rebuild them."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ckptscope.core.dtypes import FLOAT32, DType
from ckptscope.core.errors import over_limit
from ckptscope.core.shapes import Shape
from ckptscope.core.tensors import Affine, Sparse, Tensor, Wrapped
from ckptscope.formats.contents import checked_shape
from ckptscope.formats.pytorch.records import (
    STRUCTURE_ERRORS,
    Global,
    Persistent,
    Record,
    Repeat,
    fields_of,
    state_fields,
    text_of,
)
from ckptscope.formats.pytorch.storages import (
    Resolver,
    StorageId,
    TypedStorage,
    checked_count,
    checked_view,
    dimensions_of,
    named_dtype,
    storage_id,
)
from ckptscope.formats.pytorch.unpickling import LOAD_FROM_BYTES, Unpickling
from ckptscope.sources.base import Source

Args = tuple[Any, ...]

_MOST_CALLS = 200  # for one tensor; wrappers nest, but not without end
_COO_PARTS = ("indices", "values")
_COMPRESSED_PARTS = ("compressed_indices", "plain_indices", "values")


class Rebuilder:
    """The maker of one pickle's tensors."""

    def __init__(self, unpickling: Unpickling, source: Source, resolve: Resolver) -> None:
        self._unpickling = unpickling
        self._source = source
        self._resolve = resolve
        self._calls = 0
        self._originals: dict[Record, tuple[Tensor, StorageId]] = {}

    def rebuild(self, value: Record | Repeat | Persistent, name: str) -> Tensor | None:
        """Return the tensor that a value stands for; None if it stands for something else.

        Arguments that make no sense raise one of `STRUCTURE_ERRORS`.
        """
        self._calls = 0
        return self._optional(value, name)

    def _optional(self, value: Any, name: str) -> Tensor | None:
        """Return the tensor of a call, a bare storage or an array; None for any other value."""
        if type(value) is Repeat:
            return self._repeat(value, name)
        if type(value) is Record:
            rebuild = _REBUILD_FUNCTIONS.get(value.name)
            if rebuild:
                self._calls += 1
                if self._calls > _MOST_CALLS:
                    raise over_limit(self._source, "tensors that wrap each other without end")
                return rebuild(self, value.args, name)
        found = self._storage(value)
        if type(found) is TypedStorage:
            count = found.storage.size // found.dtype.block_bytes - found.offset
            return checked_view(name, found, 0, (count,), (1,))
        if type(value) is Record and found is None:
            found = self._unpickling.embedded.array(value, self._source)
        if type(found) is Tensor:
            return found._replace(name=name)
        return None

    def _required(self, value: Any, name: str) -> Tensor:
        tensor = self._optional(value, name)
        if tensor is None:
            raise ValueError("a part that is not a tensor")
        return tensor

    def _repeat(self, repeat: Repeat, name: str) -> Tensor:
        """Return the original's tensor, over the repeat's own storage."""
        if repeat.original not in self._originals:
            self._originals[repeat.original] = self._original(repeat.original)
        original, declared = self._originals[repeat.original]
        storage = self._resolve(StorageId(repeat.key, declared.dtype, declared.size, 0)).storage
        return Tensor(
            name, original.dtype, original.shape, storage, original.offset, original.strides
        )

    def _original(self, call: Record) -> tuple[Tensor, StorageId]:
        tensor = self._required(call, "")
        declared = storage_id(call.args[0].key)
        if declared is None:
            raise ValueError("no storage")
        return tensor, declared

    def _storage(self, value: Any) -> Any:
        """Return the storage that a value refers to, or None. A legacy tar may give a tensor."""
        if type(value) is Persistent:
            return self._resolve(value.key)
        if type(value) is tuple:  # some writers other than torch leave the id unmarked
            return self._resolve(value)
        if type(value) is Record and value.name == LOAD_FROM_BYTES:
            return self._unpickling.nested_storage(value, self._source)
        return None

    def _shape(self, size: Any) -> Shape:
        return checked_shape(dimensions_of(size), self._source)

    def _view(self, args: Args, name: str, dtype: DType | None = None, extras: Args = ()) -> Tensor:
        """Return the tensor of arguments that start with a storage, offset, size and stride.

        The first of the `extras` may say that the view is conjugated or negated.
        """
        base = self._storage(args[0])
        if type(base) is not TypedStorage:
            raise ValueError("no storage")
        tensor = checked_view(name, base, args[1], args[2], args[3], dtype)
        if not extras:
            return tensor
        flags = fields_of(extras[0])
        return tensor._replace(conj=flags.get("conj") is True, neg=flags.get("neg") is True)

    def _v2(self, args: Args, name: str) -> Tensor:
        return self._view(args, name, None, args[6:])

    def _v3(self, args: Args, name: str) -> Tensor:
        return self._view(args, name, named_dtype(args[6]), args[7:])

    def _fastai(self, args: Args, name: str) -> Tensor:
        return self._v2(args[1:], name)

    def _first_argument(self, args: Args, name: str) -> Tensor | None:
        if not args:
            return None
        return self._optional(args[0], name)

    def _uninitialized(self, args: Args, name: str) -> Tensor:
        return Tensor(name, FLOAT32, (0,))

    def _quantized(self, args: Args, name: str) -> Tensor:
        _, scale, zero_point, *per_channel = args[4]
        scale = self._number_or_tensor(scale, "scale")
        zero_point = self._number_or_tensor(zero_point, "zero_point")
        axis = checked_count(per_channel[0]) if per_channel else 0
        return self._view(args, name)._replace(assembly=Affine(scale, zero_point, axis))

    def _number_or_tensor(self, value: Any, name: str) -> float | Tensor:
        if type(value) in (int, float):
            return float(value)
        return self._required(value, name)

    def _sparse(self, args: Args, name: str) -> Tensor:
        layout_name = text_of(args[0].args[0]) or ""
        layout = layout_name.removeprefix("torch.sparse_")
        labels = _COO_PARTS if layout == "coo" else _COMPRESSED_PARTS
        data = args[1]  # the parts, and then the shape
        parts = tuple(self._required(data[at], label) for at, label in enumerate(labels))
        shape = self._shape(data[len(parts)])
        return Tensor(name, parts[-1].dtype, shape, assembly=Sparse(layout, parts))

    def _meta(self, args: Args, name: str) -> Tensor:
        return Tensor(name, named_dtype(args[0]), self._shape(args[1]))

    def _nested(self, args: Args, name: str) -> Tensor:
        """Return the flat buffer, since rows of unequal length have no one shape."""
        return self._required(args[0], name)

    def _jagged(self, args: Args, name: str) -> Tensor:
        return self._required(fields_of(args[0])["values"], name)

    def _wrapper(self, args: Args, name: str) -> Tensor:
        shape = self._shape(args[2])
        class_name = "a tensor subclass"
        if type(args[0]) is Global:
            class_name = args[0].qualified
        return Tensor(name, named_dtype(args[1]), shape, assembly=Wrapped(class_name, ()))

    def _from_type(self, args: Args, name: str) -> Tensor:
        """Return a subclass's tensor. A wrapper owns no bytes: its attributes' tensors do."""
        function, _, inner_args, state = args
        tensor = self._required(Record(function, tuple(inner_args)), name)
        if not isinstance(tensor.assembly, Wrapped):
            return tensor
        if tensor.assembly.class_name.startswith("torch.distributed."):
            with suppress(*STRUCTURE_ERRORS):  # then it is a subclass like any other
                return self._piece_of_rank(tensor, tensor.assembly.class_name, state)
        parts = self._tensors_among(state_fields(state))
        if len(parts) == 1 and parts[0].dtype == tensor.dtype and parts[0].shape == tensor.shape:
            return parts[0]._replace(name=name)
        return tensor._replace(assembly=tensor.assembly._replace(parts=parts))

    def _piece_of_rank(self, whole: Tensor, class_name: str, state: Any) -> Tensor:
        """Return what this rank holds of a sharded tensor, and record where that lies."""
        from ckptscope.formats.pytorch.sharded import PIECE_READERS

        def rebuild(value: Any) -> Tensor:
            part = self._required(value, whole.name)
            if part.assembly:
                raise ValueError("a piece that is not a plain tensor")
            return part

        local, piece = PIECE_READERS[class_name.rpartition(".")[2]](whole, state, rebuild)
        self._unpickling.contents.pieces[whole.name] = piece
        return local._replace(name=whole.name)

    def _tensors_among(self, attributes: dict[str, Any]) -> tuple[Tensor, ...]:
        found = [self._optional(value, key) for key, value in attributes.items()]
        return tuple(tensor for tensor in found if tensor is not None)


_REBUILD_FUNCTIONS: dict[str, Callable[[Rebuilder, Args, str], Tensor | None]] = {
    "torch._utils._rebuild_tensor": Rebuilder._v2,
    "torch._utils._rebuild_tensor_v2": Rebuilder._v2,
    "torch._utils._rebuild_tensor_v3": Rebuilder._v3,
    "torch._utils._rebuild_qtensor": Rebuilder._quantized,
    "torch._utils._rebuild_sparse_tensor": Rebuilder._sparse,
    "torch._utils._rebuild_sparse_csr_tensor": Rebuilder._sparse,
    "torch._utils._rebuild_nested_tensor": Rebuilder._nested,
    "torch._utils._rebuild_meta_tensor_no_storage": Rebuilder._meta,
    "torch._utils._rebuild_wrapper_subclass": Rebuilder._wrapper,
    "torch._utils._rebuild_parameter": Rebuilder._first_argument,
    "torch._utils._rebuild_parameter_with_state": Rebuilder._first_argument,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": Rebuilder._first_argument,
    "torch._utils._rebuild_device_tensor_from_numpy": Rebuilder._first_argument,
    "torch._utils._rebuild_xla_tensor": Rebuilder._first_argument,
    "torch._tensor._rebuild_from_type": Rebuilder._from_type,
    "torch._tensor._rebuild_from_type_v2": Rebuilder._from_type,
    "torch.tensor._rebuild_from_type": Rebuilder._from_type,
    "torch.nested._internal.nested_tensor._rebuild_njt": Rebuilder._jagged,
    "torch.nn.parameter.Parameter": Rebuilder._first_argument,
    "torch.nn.parameter.UninitializedParameter": Rebuilder._uninitialized,
    "torch.nn.parameter.UninitializedBuffer": Rebuilder._uninitialized,
    "fastai.torch_core._fa_rebuild_tensor": Rebuilder._fastai,
}
