"""The quantizers of transformers and diffusers whose layers and tensors are known."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from types import NoneType
from typing import ClassVar

from ckptscope.architectures.architecture import Architecture
from ckptscope.checks.loading.quantization.compressed_tensors import CompressedTensors
from ckptscope.checks.loading.quantization.quantizer import (
    FLOATS,
    FUSED_WITH_SCALES,
    GROUP_SIZES,
    Layer,
    Layout,
    Options,
    OptionTypes,
    OptionValues,
    Part,
    Quantizer,
    Treatment,
    Variant,
    texts_in,
)
from ckptscope.core.shapes import Shape
from ckptscope.model.quantization.context import positive
from ckptscope.model.quantization.decoding import ceil_div, packed_words

_WHOLE_ROW = -1
_NEEDS_GPTQMODEL = "gptqmodel picks the kernels for its layers, and which it has is not checked"


class BitsAndBytes(Quantizer):
    """bitsandbytes in transformers, in 4 or 8 bits."""

    method = "bitsandbytes"
    exempting_key = "llm_int8_skip_modules"
    option_types: ClassVar[OptionTypes] = {
        "load_in_4bit": (bool,),
        "load_in_8bit": (bool,),
        "llm_int8_threshold": (float,),
        "llm_int8_skip_modules": (list, NoneType),
        "llm_int8_enable_fp32_cpu_offload": (bool,),
        "llm_int8_has_fp16_weight": (bool,),
        "bnb_4bit_quant_type": (str,),
        "bnb_4bit_use_double_quant": (bool,),
    }

    def treatment(self, layer: Layer) -> Treatment:
        """Replace each `Linear` and `Conv1D`."""
        if layer.kind not in ("Linear", "Conv1D"):
            return Treatment.LEFT
        if self.extends_linear or self.options.get("llm_int8_has_fp16_weight"):
            return Treatment.NOT_KNOWN
        return self.usual_treatment(layer)

    @property
    def refuses_some_floats(self) -> bool:
        """Unless the layers that were kept on the CPU were saved as floats."""
        return not self.options.get("llm_int8_enable_fp32_cpu_offload")

    def layout(self, layer: Layer, shape: Shape) -> Layout | None:
        """Return codes and scales. In 4 bits, each weight's own state says how it is stored."""
        if layer.is_converted:
            return None
        if self.options.get("load_in_8bit"):
            return {
                "weight": Part(shape, ["int8"]),
                "SCB": Part(shape[:1]),
                "weight_format": Part(is_optional=True),
            }
        storage = self.options.get("bnb_4bit_quant_storage") or "uint8"
        state = ["nested_absmax", "nested_quant_map"]
        state += ["quant_state.bitsandbytes__nf4", "quant_state.bitsandbytes__fp4"]
        return {
            "weight": Part(dtypes=[storage]),
            "weight.absmax": Part(),
            "weight.quant_map": Part(),
            **{f"weight.{name}": Part(is_optional=True) for name in state},
        }

    def variants(self) -> Iterator[Variant]:
        """Yield the other width."""
        stated, other = "load_in_4bit", "load_in_8bit"
        if not self.options.get(stated):
            stated, other = other, stated
        yield Variant(other, False, True, {**self.options, stated: False, other: True})

    def doubt(self, layers: Sequence[Layer], stored: Mapping[str, Shape]) -> str:
        """Return a doubt for settings that the loader may refuse."""
        if self.options.get("load_in_4bit") and self.options.get("load_in_8bit"):
            return "its config asks for both 4 and 8 bits"
        if self.options.get("bnb_4bit_compute_dtype") not in (None, *FLOATS):
            return "its bnb_4bit_compute_dtype is none of the usual ones"
        return ""


class BitsAndBytesInDiffusers(BitsAndBytes):
    """bitsandbytes in diffusers, which has no default list, and reads the config's its own way."""

    def treatment(self, layer: Layer) -> Treatment:
        """Replace each `Linear`."""
        if layer.kind != "Linear":
            return Treatment.LEFT
        if self.options.get("llm_int8_has_fp16_weight"):
            return Treatment.NOT_KNOWN
        if self._is_named(layer.module, self.exemptions):
            return Treatment.EXEMPTED
        if self._is_named(layer.module, self.kept_in_float32):
            return Treatment.NOT_KNOWN  # it depends on the dtype that is asked for
        return Treatment.REPLACED

    @staticmethod
    def _is_named(module: str, names: Sequence[str]) -> bool:
        last_level = module.rpartition(".")[2]
        return any(name in (module, last_level) or f"{name}." in module for name in names)


class FineGrainedFp8(Quantizer):
    """FP8 with a scale for each block. Without a recent GPU, transformers dequantizes it."""

    method = "fp8"
    dequantizes_without_gpu = True
    option_types: ClassVar[OptionTypes] = {
        "modules_to_not_convert": (list, NoneType),
        "activation_scheme": (str,),
    }
    other_values: ClassVar[OptionValues] = {
        "weight_block_size": [None, *([size, size] for size in GROUP_SIZES)]
    }
    defaults: ClassVar[Options] = {"weight_block_size": [128, 128], "activation_scheme": "dynamic"}

    @property
    def own_list(self) -> object:
        """The config's list, under either of its names."""
        listed = self.options.get(self.exempting_key)
        return self.options.get("ignored_layers") if listed is None else listed

    @cached_property
    def exemptions(self) -> list[str]:
        """What the config lists, renamed as the tensors are."""
        renamed = self.architecture.on_load().renamed
        return [renamed(f"{name}.").removesuffix(".") for name in texts_in(self.own_list)]

    @property
    def refuses_some_floats(self) -> bool:
        """No: where transformers dequantizes, it takes floats as they are."""
        return False

    def treatment(self, layer: Layer) -> Treatment:
        """Replace each `Linear`, and each module that is named `experts`."""
        if layer.is_stack_of_experts:
            return self.usual_treatment(layer)
        if ".experts." in layer.tensor:
            return Treatment.NOT_KNOWN
        if layer.kind != "Linear":
            return Treatment.LEFT
        if self.extends_linear:
            return Treatment.NOT_KNOWN
        return self.usual_treatment(layer)

    def layout(self, layer: Layer, shape: Shape) -> Layout | None:
        """Return the codes and a grid of scales."""
        if len(shape) != 2 or layer.is_converted != layer.is_stack_of_experts:
            return None
        grid: Shape = ()
        if (block := self.option("weight_block_size")) is not None:
            if not (isinstance(block, list) and len(block) == 2 and all(map(positive, block))):
                return None
            grid = (ceil_div(shape[0], block[0]), ceil_div(shape[1], block[1]))
        layout = {"weight": Part(shape, ["float8_e4m3fn"]), "weight_scale_inv": Part(grid)}
        if self.option("activation_scheme") == "static":
            layout["activation_scale"] = Part(())
        return layout

    def doubt(self, layers: Sequence[Layer], stored: Mapping[str, Shape]) -> str:
        """Return a doubt unless it loads both with and without a GPU."""
        if self.option("activation_scheme") not in ("dynamic", "static"):
            return "its activation_scheme is neither dynamic nor static"
        if self.options.get("modules_to_convert") or self.options.get("expert_dtype") == "fp4":
            return "it has FP8 embeddings or FP4 experts, whose loading is not checked"
        if self.has_fused_layers:
            return FUSED_WITH_SCALES
        block = self.option("weight_block_size")
        for layer in layers:
            if block is None and layer.is_stack_of_experts:
                return "its experts have one scale each, whose loading is not checked"
            sides = zip(layer.shape[-2:], block or (), strict=False)
            if any(size % ceil_div(size, side) for size, side in sides if size):
                return "its last blocks are partial, so it loads only on a GPU that computes in FP8"
        return ""


class Mxfp4(Quantizer):
    """gpt-oss's MXFP4, which is for its experts alone."""

    method = "mxfp4"
    dequantizes_without_gpu = True
    option_types: ClassVar[OptionTypes] = {"modules_to_not_convert": (list, NoneType)}
    _GROUP, _GROUP_BYTES = 32, 16

    def treatment(self, layer: Layer) -> Treatment:
        """Replace the experts' matrices."""
        if layer.kind == "GptOssExperts" and layer.is_stack_of_experts:
            return self.usual_treatment(layer)
        if layer.is_stack_of_experts:
            return Treatment.NOT_KNOWN
        return Treatment.LEFT

    def layout(self, layer: Layer, shape: Shape) -> Layout | None:
        """Return blocks and scales, which have their outputs first."""
        if len(shape) != 3:
            return None
        experts, inputs, outputs = shape
        groups = (experts, outputs, inputs // self._GROUP)
        name = layer.tensor.rpartition(".")[2]
        return {
            f"{name}_blocks": Part((*groups, self._GROUP_BYTES), ["uint8"]),
            f"{name}_scales": Part(groups, ["uint8"]),
        }


class _PackedInWords(Quantizer):
    """GPTQ or AWQ, whose layers come from gptqmodel."""

    defaults: ClassVar[Options] = {"bits": 4, "group_size": 128}
    other_values: ClassVar[OptionValues] = {
        "bits": (2, 3, 4, 8),
        "group_size": (_WHOLE_ROW, *GROUP_SIZES),
        "quant_method": ("gptq", "awq"),
    }

    def codes(self, outputs: int, inputs: int, bits: int) -> Layout:
        """Return the tensors in which the two methods differ."""
        raise NotImplementedError

    def layout(self, layer: Layer, shape: Shape) -> Layout | None:
        """Return the codes, with a scale and a zero point for each group of inputs."""
        outputs, inputs = shape[0], shape[-1]
        bits, group_size = positive(self.option("bits")), self.option("group_size")
        if group_size == _WHOLE_ROW:
            group_size = inputs
        has_layer_settings = self.options.get("dynamic") or self.options.get("extra_config")
        if layer.is_converted or has_layer_settings or not (bits and positive(group_size)):
            return None
        groups = ceil_div(inputs, group_size)
        return {
            **self.codes(outputs, inputs, bits),
            "qzeros": Part((groups, packed_words(outputs, bits)), ["int32"]),
            "scales": Part((groups, outputs), FLOATS),
        }

    def doubt(self, layers: Sequence[Layer], stored: Mapping[str, Shape]) -> str:
        """Return that the rest depends on another library."""
        return _NEEDS_GPTQMODEL


class Gptq(_PackedInWords):
    """GPTQ. Its loaders find the layers in different ways, unless the config lists them."""

    method = "gptq"
    exempting_key = "modules_in_block_to_quantize"

    @cached_property
    def _chosen(self) -> tuple[str, ...]:
        groups = self.options.get(self.exempting_key)
        if not isinstance(groups, list):
            return ()
        return tuple(name for group in groups for name in texts_in(group))

    @property
    def refuses_some_floats(self) -> bool:
        """No: most of its loaders go by the tensors that they find."""
        return False

    def treatment(self, layer: Layer) -> Treatment:
        """Replace the `Linear` and `Conv1D` layers in the model's blocks."""
        if layer.kind not in ("Linear", "Conv1D") or not layer.is_in_block:
            return Treatment.LEFT
        if self._chosen and not layer.module.endswith(self._chosen):
            return Treatment.EXEMPTED
        return Treatment.REPLACED

    def codes(self, outputs: int, inputs: int, bits: int) -> Layout:
        """Return codes that are packed along the inputs, and the group of each input."""
        return {
            "qweight": Part((packed_words(inputs, bits), outputs), ["int32"]),
            "g_idx": Part((inputs,), is_optional=True),
        }


class Awq(_PackedInWords):
    """AWQ, in its GEMM layout."""

    method = "awq"

    def treatment(self, layer: Layer) -> Treatment:
        """Replace each `Linear` but the head."""
        if layer.kind != "Linear":
            return Treatment.LEFT
        if self.extends_linear or self.options.get("dynamic"):
            return Treatment.NOT_KNOWN
        return self.usual_treatment(layer, always_spares_head=True)

    @property
    def refuses_some_floats(self) -> bool:
        """Unless gptqmodel or AutoRound wrote it, which don't list every layer that they leave."""
        return not {"meta", "autoround_version"} & self.options.keys()

    def codes(self, outputs: int, inputs: int, bits: int) -> Layout:
        """Return codes that are packed along the outputs."""
        return {"qweight": Part((inputs, packed_words(outputs, bits)), ["int32"])}


_QUANTIZERS: dict[str, list[type[Quantizer]]] = {
    "transformers": [BitsAndBytes, FineGrainedFp8, Mxfp4, Gptq, Awq, CompressedTensors],
    "diffusers": [BitsAndBytesInDiffusers],
}


def method_of(options: Options) -> object:
    """Return the method that a loader takes a `quantization_config` for; None if it names none."""
    if _asks_for_4_or_8_bits(options):
        return BitsAndBytes.method
    return options.get("quant_method")


def _asks_for_4_or_8_bits(options: Options) -> bool:
    return bool(options.get("load_in_4bit") or options.get("load_in_8bit"))


def quantizer_for(options: Options, architecture: Architecture) -> Quantizer | None:
    """Return the quantizer that a loader makes of a `quantization_config`, if it is a known one."""
    method = method_of(options)
    if method == BitsAndBytes.method and not _asks_for_4_or_8_bits(options):
        return None
    for known in _QUANTIZERS[architecture.config.library]:
        if known.method == method:
            return known(options, architecture)
    return None
