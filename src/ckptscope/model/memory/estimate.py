"""Weights plus cache, as each runtime allocates them. Activations are left out."""

from bisect import bisect_right
from typing import Literal, NamedTuple

from ckptscope.core.documents import Json
from ckptscope.core.dtypes import DTYPES, DType, main_float_dtype
from ckptscope.core.manifest import Manifest
from ckptscope.model.memory.layers import LayerCache, UnknownCacheError, layer_caches
from ckptscope.model.settings.gguf import ARCHITECTURE
from ckptscope.model.settings.record import Settings

RuntimeName = Literal["transformers", "llama.cpp"]

_FLOAT32_BYTES = 4
_CELLS_PADDED_TO = 256
_MICRO_BATCH = 512  # llama.cpp's default, which a sliding window's cache must hold too
_LONGEST_CONTEXT = 1 << 31
_CONVERTED_WITHOUT_WINDOW = ("mistral", "mixtral", "phi3")


class MemoryRequest(NamedTuple):
    context: int | None = None  # None is the trained length
    batch: int = 1
    runtime: RuntimeName | None = None
    cache_dtype: DType | None = None
    memory: int | None = None


class MemoryEstimate(NamedTuple):
    runtime: RuntimeName
    context: int | None
    batch: int
    cache_dtype: str
    weights_bytes: int | None
    cache_bytes: int | None
    trained_context: int | None
    unknown: str | None  # why there is no figure
    memory_bytes: int | None = None
    fits: bool | None = None
    max_context: int | None = None  # 0 where nothing fits; with a bounded cache, the trained length

    def to_json(self) -> Json:
        asked = self.memory_bytes is not None
        return {
            key: value
            for key, value in self._asdict().items()
            if asked or key not in self._field_defaults
        }


def estimate(request: MemoryRequest, settings: Settings, manifest: Manifest) -> MemoryEstimate:
    runtime = request.runtime or (
        "llama.cpp" if ARCHITECTURE in settings.values else "transformers"
    )
    dtype = request.cache_dtype or _usual_dtype(runtime, settings, manifest)
    trained = settings.text.number("max_position_embeddings")
    context = request.context or trained
    weights = manifest.totals.bytes if manifest.tensors and manifest.ok else None
    result = MemoryEstimate(
        runtime, context, request.batch, dtype, weights, None, trained, None, request.memory
    )
    try:
        layers = layer_caches(settings)
    except UnknownCacheError as error:
        is_too_small = weights and request.memory is not None and weights > request.memory
        return result._replace(unknown=str(error), fits=False if is_too_small else None)
    if runtime == "llama.cpp" and settings.text.model_type in _CONVERTED_WITHOUT_WINDOW:
        layers = [layer._replace(window=None) for layer in layers]
    layer_bytes = _in_llama_cpp if runtime == "llama.cpp" else _in_transformers

    def cache_bytes(tokens: int) -> int:
        return request.batch * sum(layer_bytes(layer, tokens, dtype) for layer in layers)

    result = result._replace(cache_bytes=cache_bytes(context or 1))
    if request.memory is None or weights is None:
        return result
    room = request.memory - weights
    longest = bisect_right(range(1, _LONGEST_CONTEXT), room, key=cache_bytes)
    is_unbounded = longest == _LONGEST_CONTEXT - 1
    return result._replace(
        fits=cache_bytes(context or 1) <= room,
        max_context=max(trained or 0, context or 0) or None if is_unbounded else longest,
    )


def _usual_dtype(runtime: RuntimeName, settings: Settings, manifest: Manifest) -> DType:
    """transformers keeps the cache in the dtype that it computes in."""
    stated = str(settings.values.get("dtype") or settings.text.values.get("dtype"))
    stored = main_float_dtype((tensor.dtype, tensor.elements) for tensor in manifest.tensors)
    if runtime == "llama.cpp":
        return DTYPES["float16"]
    return DTYPES[stated if stated in ("float16", "bfloat16", "float32") else stored or "float32"]


def _in_transformers(layer: LayerCache, tokens: int, dtype: DType) -> int:
    held = layer.per_token * min(tokens, layer.window or tokens) + layer.channels * layer.kernel
    return dtype.bytes_for(held) + _FLOAT32_BYTES * layer.recurrent


def _in_llama_cpp(layer: LayerCache, tokens: int, dtype: DType) -> int:
    cells = min(tokens, layer.window + _MICRO_BATCH) if layer.window else tokens
    state = layer.channels * (layer.kernel - 1) + layer.recurrent
    return (
        dtype.bytes_for(layer.per_token * (cells + -cells % _CELLS_PADDED_TO))
        + _FLOAT32_BYTES * state
    )
