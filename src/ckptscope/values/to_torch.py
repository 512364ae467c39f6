"""Reads values into a torch tensor."""

from typing import Any

from ckptscope.core.dtypes import Kind
from ckptscope.core.errors import UndecodableError, missing_package
from ckptscope.values.excerpts import Index, read_index
from ckptscope.values.lazy import Values
from ckptscope.values.numbers import WIDER_TYPES, bits_dtype, is_native


def read_torch(values: Values, index: Index | None, name: str) -> Any:
    """Read a whole tensor or a part of it into a torch tensor.

    Types of under eight bits, which torch can't compute with, are widened exactly.
    """
    try:
        import torch
    except ImportError:
        raise missing_package("read_torch needs torch", "torch") from None
    dtype = values.dtype
    if dtype.kind is Kind.STRING:
        raise UndecodableError("torch has no tensors of strings", "use `read` for a NumPy array")
    array = read_index(values, index, name)
    if dtype.bits < 8:
        return torch.from_numpy(array.astype(WIDER_TYPES[dtype.kind]))
    if dtype == "complex32":
        return torch.from_numpy(array).to(torch.complex32)
    if is_native(dtype):
        return torch.from_numpy(array)
    bits = torch.from_numpy(array.view(bits_dtype(dtype)))
    return bits.view(getattr(torch, dtype))
