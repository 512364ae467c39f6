"""Reads the format that ComfyUI states for each layer, in a `comfy_quant` tensor or the header."""

from collections.abc import Mapping
from typing import Any

from ckptscope.core.tensors import Tensor
from ckptscope.model.quantization.context import QuantContext
from ckptscope.model.quantization.statement import Statement, json_table, table_in

METHOD = "ComfyUI"
MARKER = "comfy_quant"
_HEADER_KEY = "_quantization_metadata"


def layers_in_header(metadata: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """Return each layer's options, or None if the header is not ComfyUI's."""
    if _HEADER_KEY not in metadata:
        return None
    return table_in(json_table(metadata[_HEADER_KEY]), "layers")


def wrote_the_file(context: QuantContext) -> bool:
    """Return whether the file has ComfyUI's header, or one of its markers."""
    if context.comfy_layers is not None:
        return True
    return any(name.endswith((MARKER, "scaled_fp8")) for name in context.tensors)


def is_listed(module: str, context: QuantContext) -> bool:
    """Return whether ComfyUI has been told that a module is quantized."""
    return module + MARKER in context.tensors or bool(_header_entry(module, context))


def statement_for(module: str, context: QuantContext) -> Statement | None:
    """Return what is stated for a module, or None if this is not ComfyUI's to say."""
    marker = context.tensors.get(module + MARKER)
    if marker is None and context.comfy_layers is None:
        return None
    options = _header_entry(module, context)
    if marker and not options:
        options = _read_marker(marker, context)
    # With no format, or none that can be read, nothing says that the layout is a known one.
    return Statement(METHOD, {**options, "format": options.get("format") or "unknown"})


def _header_entry(module: str, context: QuantContext) -> Mapping[str, Any]:
    """Return a layer's entry, whose name may lack a prefix such as `model.diffusion_model`."""
    name = module.removesuffix(".")
    while name and context.comfy_layers:
        if entry := context.comfy_layers.get(name):
            return entry if isinstance(entry, dict) else {"format": entry}
        name = name.partition(".")[2]
    return {}


def _read_marker(marker: Tensor, context: QuantContext) -> Mapping[str, Any]:
    if marker.dtype != "uint8":
        return {}
    return json_table(bytes(map(int, context.read(marker) or ())))
