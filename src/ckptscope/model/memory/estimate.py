"""Estimates memory as weights plus cache, as each runtime allocates them, without activations."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from ckptscope.core.documents import Json
from ckptscope.core.dtypes import DTYPES, DType, main_float_dtype
from ckptscope.core.manifest import Manifest, RecountKind
from ckptscope.formats.registry import CONFIG
from ckptscope.model.memory.class_layers import class_layers
from ckptscope.model.memory.records import LayerCache, UnknownCacheError, not_understood
from ckptscope.model.memory.stated_layers import stated_layers, stated_traits
from ckptscope.model.quantization.config_files import QUANTIZATION_KEYS
from ckptscope.model.settings.gguf import ARCHITECTURE
from ckptscope.model.settings.record import Settings

RuntimeName = Literal["transformers", "llama.cpp"]

_FLOAT32_BYTES = 4
_CELLS_PADDED_TO = 256
_MICRO_BATCH = 512  # llama.cpp's default, which a sliding window's cache must hold too
_LONGEST_CONTEXT = 1 << 31
_CONVERTED_WITHOUT_WINDOW = ("llama", "mistral", "mixtral", "phi3")
_TRAINER_STATE = (RecountKind.OPTIMIZER, RecountKind.EMA)  # which no runtime loads


@dataclass(frozen=True)
class MemoryRequest:
    """What to estimate the memory for.

    Attributes:
        context: The tokens in each sequence; by default, the trained length.
        batch: The sequences at once.
        runtime: By default llama.cpp for a GGUF, and transformers for all else.
        cache_dtype: By default, the one that the runtime would take.
        memory: The bytes that it has to fit in, if that is asked.
    """

    context: int | None = None
    batch: int = 1
    runtime: RuntimeName | None = None
    cache_dtype: DType | None = None
    memory: int | None = None


@dataclass(frozen=True)
class MemoryEstimate:
    """The memory that a model's weights and its cache take.

    Attributes:
        runtime: The one whose allocations are counted.
        context: The tokens in each sequence.
        batch: The sequences at once.
        cache_dtype: The type of the cached keys and values.
        weights_bytes: None where the weights are absent or damaged, or only a quantized config.
        cache_bytes: None where the cache is not understood.
        trained_context: The longest context that its settings state.
        unknown: Why there is no figure for the cache.
        memory_bytes: The memory that it was asked to fit in.
        fits: Whether it does; None where that wasn't asked, or can't be told.
        max_context: The longest context that fits: 0 where nothing does, and the trained length
            where the cache stops growing.
    """

    runtime: RuntimeName
    context: int | None
    batch: int
    cache_dtype: str
    weights_bytes: int | None
    cache_bytes: int | None
    trained_context: int | None
    unknown: str | None
    memory_bytes: int | None = None
    fits: bool | None = None
    max_context: int | None = None

    def to_json(self) -> Json:
        """Return it as `inspect --json` gives it. The fields about a fit are there if asked for."""
        fields = dict(vars(self))
        if self.memory_bytes is None:
            del fields["memory_bytes"], fields["fits"], fields["max_context"]
        return fields


def estimate(request: MemoryRequest, settings: Settings, manifest: Manifest) -> MemoryEstimate:
    """Return the memory that a model takes, or else why that is not known."""
    runtime = request.runtime or _usual_runtime(settings)
    dtype = request.cache_dtype or _usual_dtype(runtime, settings, manifest)
    trained_context = settings.text.number("max_position_embeddings")
    result = MemoryEstimate(
        runtime=runtime,
        context=request.context or trained_context,
        batch=request.batch,
        cache_dtype=dtype,
        weights_bytes=_weights_bytes(manifest, settings),
        cache_bytes=None,
        trained_context=trained_context,
        unknown=None,
        memory_bytes=request.memory,
    )
    if manifest.details.get("components"):
        return _without_cache(result, "it is made of several models")
    try:
        layers = _layers_in(runtime, settings)
    except UnknownCacheError as error:
        return _without_cache(result, str(error))

    def cache_bytes(tokens: int) -> int:
        layer_bytes = _LAYER_BYTES[runtime]
        return request.batch * sum(layer_bytes(layer, tokens, dtype) for layer in layers)

    return _with_cache(result, cache_bytes)


def _without_cache(result: MemoryEstimate, reason: str) -> MemoryEstimate:
    """Complete an estimate whose cache is not known. Its weights alone may still be too large."""
    result = replace(result, unknown=reason)
    if result.memory_bytes is None or result.weights_bytes is None:
        return result
    if result.weights_bytes > result.memory_bytes:
        return replace(result, fits=False)
    return result


def _with_cache(result: MemoryEstimate, cache_bytes: Callable[[int], int]) -> MemoryEstimate:
    """Complete an estimate, given the size of its cache for any number of tokens."""
    needed = cache_bytes(result.context or 1)
    result = replace(result, cache_bytes=needed)
    if result.memory_bytes is None or result.weights_bytes is None:
        return result
    room = result.memory_bytes - result.weights_bytes
    contexts = range(1, _LONGEST_CONTEXT)
    longest: int | None = bisect_right(contexts, room, key=cache_bytes)
    if longest == contexts[-1]:  # the cache stops growing
        longest = max(result.trained_context or 0, result.context or 0) or None
    return replace(result, fits=needed <= room, max_context=longest)


def _weights_bytes(manifest: Manifest, settings: Settings) -> int | None:
    is_quantized = any(settings.get(key) or settings.text.get(key) for key in QUANTIZATION_KEYS)
    if is_quantized and manifest.format == CONFIG.name:  # its tensors are listed as floats
        return None
    if not (manifest.tensors and manifest.ok):
        return None
    trainer_state = {
        name for name, recount in manifest.recounts.items() if recount.kind in _TRAINER_STATE
    }
    stored = (tensor for tensor in manifest.tensors if not tensor.alias_of)
    unloaded = sum(tensor.bytes for tensor in stored if tensor.name in trainer_state)
    return manifest.totals.bytes - unloaded or None


def _usual_runtime(settings: Settings) -> RuntimeName:
    if ARCHITECTURE in settings.values:
        return "llama.cpp"
    return "transformers"


def _usual_dtype(runtime: RuntimeName, settings: Settings, manifest: Manifest) -> DType:
    """Return the cache's type by default. transformers takes the one that it computes in."""
    if runtime == "llama.cpp":
        return DTYPES["float16"]
    stated = str(settings.values.get("dtype") or settings.text.values.get("dtype"))
    if stated in ("float16", "bfloat16", "float32"):
        return DTYPES[stated]
    stored = main_float_dtype((tensor.dtype, tensor.elements) for tensor in manifest.tensors)
    return DTYPES[stored or "float32"]


def _layers_in(runtime: RuntimeName, settings: Settings) -> list[LayerCache]:
    config = settings.text.config
    if settings.values.get("is_encoder_decoder"):
        raise not_understood(settings.model_type)
    if runtime == "llama.cpp":
        stated_traits(settings)  # what it allocates for other models has not been measured
    layers = class_layers(config) if config else stated_layers(settings)
    if runtime == "llama.cpp" and settings.text.model_type in _CONVERTED_WITHOUT_WINDOW:
        return [replace(layer, window=None) for layer in layers]
    return layers


def _bytes_in_transformers(layer: LayerCache, tokens: int, dtype: DType) -> int:
    if layer.window:
        tokens = min(tokens, layer.window)
    elements = layer.per_token * tokens + layer.channels * layer.kernel
    return dtype.bytes_for(elements) + _FLOAT32_BYTES * layer.recurrent


def _bytes_in_llama_cpp(layer: LayerCache, tokens: int, dtype: DType) -> int:
    if layer.window:
        tokens = min(tokens, layer.window + _MICRO_BATCH)
    padding = -tokens % _CELLS_PADDED_TO
    state = layer.channels * (layer.kernel - 1) + layer.recurrent
    return dtype.bytes_for(layer.per_token * (tokens + padding)) + _FLOAT32_BYTES * state


_LAYER_BYTES = {"transformers": _bytes_in_transformers, "llama.cpp": _bytes_in_llama_cpp}
