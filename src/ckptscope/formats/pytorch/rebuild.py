"""Reads the calls that torch would make to rebuild its tensors."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from ckptscope.core.dtypes import FLOAT32, DType
from ckptscope.core.errors import over_limit
from ckptscope.core.shapes import Shape, is_row_major, span
from ckptscope.core.tensors import Affine, Sparse, Tensor, Wrapped
from ckptscope.formats.contents import checked_shape
from ckptscope.formats.pytorch.arrays import payload
from ckptscope.formats.pytorch.frameworks import array_of
from ckptscope.formats.pytorch.records import (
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
    named_dtype,
    natural,
    storage_id,
)
from ckptscope.formats.pytorch.unpickling import Unpickling
from ckptscope.sources.base import Source

Args = tuple[Any, ...]
_MOST_CALLS = 200  # for one tensor; wrappers nest, but not without end


@lru_cache(maxsize=1024)
def _layout(shape: Shape, strides: Shape) -> tuple[Shape | None, int]:
    """The strides unless they are row-major, and the span. Most tensors share a few layouts."""
    return None if is_row_major(shape, strides) else strides, span(shape, strides)


def view(
    name: str, base: TypedStorage, offset: Any, size: Any, stride: Any, dtype: DType | None = None
) -> Tensor:
    """A tensor over a storage, proven to lie within it."""
    storage, dtype = base.storage, dtype or base.dtype
    shape = checked_shape(_dimensions(size), storage.address)
    steps = _dimensions(stride)
    if len(steps) != len(shape):
        raise ValueError("strides that don't match the shape")
    strides, reach = _layout(shape, tuple(map(natural, steps)))
    offset = base.offset + natural(offset)
    if reach and dtype.bytes_for(offset + reach) > storage.size:
        raise ValueError("a view that reaches past its storage")
    return Tensor(name, dtype, shape, storage, offset if reach else 0, strides)


def _dimensions(value: Any) -> Any:
    return value.args[0] if type(value) is Record and value.name == "torch.Size" else value


class Rebuilder:
    """Turns records into tensors. Arguments that make no sense raise ValueError and its kin."""

    def __init__(self, unpickling: Unpickling, source: Source, resolve: Resolver) -> None:
        self._unpickling = unpickling
        self._source = source
        self._resolve = resolve
        self._calls = 0
        self._models: dict[Record, tuple[Tensor, StorageId | None]] = {}

    def tensor(self, value: Record | Repeat | Persistent, name: str) -> Tensor | None:
        """The tensor that a value stands for, if it stands for one."""
        self._calls = 0
        return self._rebuild(value, name)

    def _repeat(self, repeat: Repeat, name: str) -> Tensor:
        if repeat.model not in self._models:
            self._models[repeat.model] = (
                self._required(repeat.model, ""),
                storage_id(repeat.model.args[0].key),
            )
        model, declared = self._models[repeat.model]
        if declared is None:
            raise ValueError("no storage")
        storage = self._resolve(StorageId(repeat.key, declared.dtype, declared.size, 0)).storage
        return Tensor(name, model.dtype, model.shape, storage, model.offset, model.strides)

    def _rebuild(self, value: Any, name: str) -> Tensor | None:
        if type(value) is Repeat:
            return self._repeat(value, name)
        if type(value) is Record and (rule := _RULES.get(value.name)):
            self._calls += 1
            if self._calls > _MOST_CALLS:
                raise over_limit(self._source, "tensors that wrap each other without end")
            return rule(self, value.args, name)
        found = self._storage(value)
        if type(found) is TypedStorage:
            count = found.storage.size // found.dtype.block_bytes - found.offset
            return view(name, found, 0, (count,), (1,))
        if type(value) is Record and found is None:
            found = array_of(value, self._unpickling.embedded, self._source)
        return found._replace(name=name) if type(found) is Tensor else None

    def _required(self, value: Any, name: str) -> Tensor:
        tensor = self._rebuild(value, name)
        if tensor is None:
            raise ValueError("a part that is no tensor")
        return tensor

    def _storage(self, value: Any) -> Any:
        if type(value) is Persistent:
            return self._resolve(value.key)
        if type(value) is tuple:  # some writers other than torch leave the id unmarked
            return self._resolve(value)
        if type(value) is Record and value.name == "torch.storage._load_from_bytes":
            return self._unpickling.nested_storage(value, payload(value.args[0]), self._source)
        return None

    def _view(self, args: Args, name: str, dtype: DType | None = None, flags: Args = ()) -> Tensor:
        base = self._storage(args[0])
        if type(base) is not TypedStorage:
            raise ValueError("no storage")
        tensor = view(name, base, args[1], args[2], args[3], dtype)
        if flags and (fields := fields_of(flags[0])):
            return tensor._replace(conj=fields.get("conj") is True, neg=fields.get("neg") is True)
        return tensor

    def _v2(self, args: Args, name: str) -> Tensor:
        return self._view(args, name, None, args[6:])

    def _v3(self, args: Args, name: str) -> Tensor:
        return self._view(args, name, named_dtype(args[6]), args[7:])

    def _fastai(self, args: Args, name: str) -> Tensor:
        return self._v2(args[1:], name)

    def _first_argument(self, args: Args, name: str) -> Tensor | None:
        return self._rebuild(args[0], name) if args else None

    def _uninitialized(self, args: Args, name: str) -> Tensor:
        return Tensor(name, FLOAT32, (0,))

    def _quantized(self, args: Args, name: str) -> Tensor:
        _, scale, zero_point, *axis = args[4]
        numbers = [
            float(number) if type(number) in (int, float) else self._required(number, label)
            for label, number in (("scale", scale), ("zero_point", zero_point))
        ]
        affine = Affine(numbers[0], numbers[1], natural(axis[0]) if axis else 0)
        return self._view(args, name)._replace(assembly=affine)

    def _sparse(self, args: Args, name: str) -> Tensor:
        layout = (text_of(args[0].args[0]) or "").removeprefix("torch.sparse_")
        labels = ["indices"] if layout == "coo" else ["compressed_indices", "plain_indices"]
        labels.append("values")
        parts = tuple(self._required(args[1][at], label) for at, label in enumerate(labels))
        shape = checked_shape(_dimensions(args[1][len(parts)]), self._source)
        return Tensor(name, parts[-1].dtype, shape, assembly=Sparse(layout, parts))

    def _meta(self, args: Args, name: str) -> Tensor:
        return Tensor(name, named_dtype(args[0]), checked_shape(_dimensions(args[1]), self._source))

    def _nested(self, args: Args, name: str) -> Tensor:
        """Rows of unequal length have no one shape, so they are listed as their flat buffer."""
        return self._required(args[0], name)

    def _jagged(self, args: Args, name: str) -> Tensor:
        return self._required(fields_of(args[0])["values"], name)

    def _wrapper(self, args: Args, name: str) -> Tensor:
        shape = checked_shape(_dimensions(args[2]), self._source)
        class_name = args[0].qualified if type(args[0]) is Global else "a tensor subclass"
        return Tensor(name, named_dtype(args[1]), shape, assembly=Wrapped(class_name, ()))

    def _from_type(self, args: Args, name: str) -> Tensor:
        function, _, inner_args, state = args
        tensor = self._required(Record(function, tuple(inner_args)), name)
        return self._with_parts(tensor, state_fields(state))

    def _with_parts(self, tensor: Tensor, attributes: dict[str, Any]) -> Tensor:
        """A wrapper owns no bytes: the tensors among its attributes do."""
        if not isinstance(tensor.assembly, Wrapped):
            return tensor
        parts = tuple(filter(None, (self._rebuild(item, key) for key, item in attributes.items())))
        alike = len(parts) == 1 and (parts[0].dtype, parts[0].shape) == (tensor.dtype, tensor.shape)
        if alike:
            return parts[0]._replace(name=tensor.name)
        return tensor._replace(assembly=tensor.assembly._replace(parts=parts))


_RULES: dict[str, Callable[[Rebuilder, Args, str], Tensor | None]] = {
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
