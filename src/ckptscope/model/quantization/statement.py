"""What a config or a file's header states about how the weights are quantized."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckptscope.core.formatting import clip

UNNAMED = "unnamed"
UNKNOWN_SCHEME = "an unknown scheme"

# Older configs name no method, but have an option that only one library writes.
_METHOD_BY_OPTION = {
    "load_in_4bit": "bitsandbytes",
    "load_in_8bit": "bitsandbytes",
    "quant_algo": "modelopt",
    "w_bit": "awq",
    "zero_point": "awq",
    "desc_act": "gptq",
    "checkpoint_format": "gptq",
    "damp_percent": "gptq",
    "config_groups": "compressed-tensors",
}
# MLX's converter may leave the `quantization_config` of its source beside its own table.
_CONVERTED_BY_MLX = (
    UNNAMED, "mlx", "awq", "gptq", "auto-round", "fp8", "mxfp4", "mxfp8", "modelopt",
    "compressed-tensors",
)  # fmt: skip
_SPELLINGS = {"compressed_tensors": "compressed-tensors", "modelopt_fp4": "modelopt"}


class Statement(NamedTuple):
    method: str  # empty where nothing is stated
    options: Mapping[str, Any]

    @property
    def name(self) -> str:
        """The method, for a message."""
        if self.method in ("", UNNAMED):
            return UNKNOWN_SCHEME
        return clip(self.method, 40)


NOTHING_STATED = Statement("", {})


def statement_in(config: Mapping[str, Any]) -> Statement:
    """Return what a config states at its own level, leaving aside its parts' configs."""
    options = table_in(config, "quantization_config") or table_in(config, "compression_config")
    mlx = table_in(config, "quantization")
    method = _method_of(options)
    if mlx.keys() & {"bits", "mode"} and method in _CONVERTED_BY_MLX:
        return Statement("mlx", mlx)
    if not options:
        return NOTHING_STATED
    return Statement(method, options)


def statement_in_header(metadata: Mapping[str, Any]) -> Statement:
    """Return what a single file states in its own metadata, as Nunchaku's do."""
    options = json_table(metadata.get("quantization_config"))
    return statement_in({"quantization_config": options})


def _method_of(options: Mapping[str, Any]) -> str:
    if named := options.get("quant_method") or options.get("method"):
        method = str(named).lower()
        return _SPELLINGS.get(method, method)
    implied = (method for option, method in _METHOD_BY_OPTION.items() if option in options)
    return next(implied, UNNAMED)


def table_in(table: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    found = table.get(key)
    return found if isinstance(found, dict) else {}


def json_table(text: object) -> Mapping[str, Any]:
    """Return the JSON object in some text, or an empty table if it holds none."""
    if not isinstance(text, str | bytes):
        return {}
    try:
        found = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}
