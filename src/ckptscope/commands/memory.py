"""Turns `inspect`'s memory options into a request for an estimate."""

from collections.abc import Callable

from ckptscope.core.dtypes import DType, Kind
from ckptscope.core.errors import UsageError
from ckptscope.formats.gguf.types import DTYPE_BY_ID
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model.memory.estimate import MemoryEstimate, MemoryRequest, RuntimeName, estimate
from ckptscope.userfiles.option_values import float_dtype, parse_size

_BLOCK_TYPES = {dtype.lower(): dtype for dtype in DTYPE_BY_ID.values() if dtype.kind is Kind.BLOCK}


def estimator(
    context: int | None,
    batch: int,
    runtime: RuntimeName | None,
    cache_dtype: str | None,
    memory: int | str | None,
) -> Callable[[Checkpoint], MemoryEstimate]:
    """Return a function that estimates a checkpoint's memory, given `inspect`'s keywords.

    Raises:
        UsageError: One of them is not valid. This is raised before any file is opened.
    """
    if context == 0 or batch == 0:
        raise UsageError("the context and the batch must be at least 1", "give a larger number")
    dtype = None
    if cache_dtype:
        dtype = _parse_cache_dtype(cache_dtype)
    available_bytes = None
    if memory is not None:
        available_bytes = parse_size(memory)
    request = MemoryRequest(context, batch, runtime, dtype, available_bytes)

    def estimate_for(checkpoint: Checkpoint) -> MemoryEstimate:
        return estimate(request, checkpoint.model.settings, checkpoint.manifest)

    return estimate_for


def _parse_cache_dtype(text: str) -> DType:
    """Return a float type, or one of the block types in which llama.cpp can keep its cache."""
    name = text.lower().replace("fp8", "float8_e4m3fn")
    return _BLOCK_TYPES.get(name) or float_dtype(name)
