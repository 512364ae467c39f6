"""Compares what a quantizer makes of a model with what a file holds, and names the cause."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from ckptscope.checks.fixes import Fix
from ckptscope.checks.loading.quantization.methods import method_of, quantizer_for
from ckptscope.checks.loading.quantization.placing import (
    KEY,
    Placed,
    Placing,
    placed_matrices,
    unstored_copies,
)
from ckptscope.checks.loading.quantization.quantizer import Options, Quantizer, Treatment
from ckptscope.core.formatting import clip, plural
from ckptscope.core.rules import Failed, Passed, Result, Undecided
from ckptscope.core.tensors import Tensor
from ckptscope.layouts.names import CONFIG
from ckptscope.model.model import Model
from ckptscope.model.name_lists import names_text
from ckptscope.model.quantization import methods
from ckptscope.model.quantization.leftovers import has_codes
from ckptscope.model.quantization.modules import module_of
from ckptscope.model.quantization.statement import Statement


class Agreement:
    """How a file's weights agree with the quantizer that its config asks for.

    Its methods raise DamageError for a pattern in the config that isn't valid.
    """

    def __init__(self, model: Model, placing: Placing, quantizer: Quantizer) -> None:
        self._model = model
        self._quantizer = quantizer
        self._placing = placing
        self._stored: Mapping[str, Tensor] = {item.name: item for item in model.contents.tensors}

        self._placed: dict[Treatment, list[Placed]] = defaultdict(list)
        treatments = {}
        weights = {weight.name: weight for weight in model.weights}
        for placed in placed_matrices(placing, weights):
            if placed.layer not in treatments:
                treatments[placed.layer] = quantizer.treatment(placed.layer)
            self._placed[treatments[placed.layer]].append(placed)

        replaced = self._placed[Treatment.REPLACED]
        self._as_wanted = [placed for placed in replaced if placed.weight.quantized]
        self._floats = [placed for placed in replaced if not placed.weight.quantized]
        self._copies = {layer: quantizer.treatment(layer) for layer in unstored_copies(placing)}

    def results(self, removal: Fix) -> Iterator[Result]:
        """Yield each cause of disagreement; or else why the model is not known to load.

        `removal` is the command that takes the quantizer out of the config.
        """
        faults = [self._stale_fault(removal)] if self._is_stale else list(self._faults())
        yield from faults
        if faults and self._quantizer.dequantizes_without_gpu:
            yield Undecided("it may load only where it is dequantized, as happens without a GPU")
        elif faults:
            return
        elif doubt := self._doubt():
            yield Undecided(doubt)
        else:
            layers = plural(len(self._as_wanted), "quantized weight")
            yield Passed(f"{layers}, against the config's {self._quantizer.method} settings")

    def _faults(self) -> Iterator[Failed]:
        if fault := self._wrong_option():
            yield fault
        if _unknown_option(self._quantizer.options):
            return
        key = self._quantizer.exempting_key
        exempted = [own for own in self._placed[Treatment.EXEMPTED] if own.weight.quantized]
        if names := [own.weight.name for own in exempted if not self._was_renamed(own)]:
            message = f"its {KEY} leaves out {_weights_text(names)} quantized"
            yield self._fault(message, names, f"correct `{key}` there, or the layers' targets")

        matrices = [own for own in self._floats if not own.layer.is_stack_of_experts]
        floats = [own.weight.name for own in matrices if not self._was_renamed(own)]
        floats += [own.tensor for own, done in self._copies.items() if done is Treatment.REPLACED]
        if names := [name for name in floats if not self._may_be_meant_as_floats(name)]:
            message = f"its {KEY} covers {_weights_text(names)} not quantized"
            yield self._fault(message, names, f"list those layers in `{key}` there")

    def _fault(
        self, message: str, names: Sequence[str] = (), remedy: str = "", fix: Fix = None
    ) -> Failed:
        stops_loading = not self._quantizer.dequantizes_without_gpu
        return Failed(message, names, remedy=remedy, stops_loading=stops_loading, fix=fix)

    @property
    def _is_stale(self) -> bool:
        model = self._model
        is_quantized = model.quantization.weights or has_codes(model.contents.tensors)
        is_asked_for_floats = self._quantizer.options.get("dequantize")
        return bool(self._floats) and not (is_quantized or is_asked_for_floats)

    def _stale_fault(self, removal: Fix) -> Failed:
        method = self._quantizer.method
        message = f"{CONFIG} has a {KEY} for {method}, and no weight is quantized"
        remedy = f"remove {KEY}, as after a merge or dequantizing; or save the quantized weights"
        return self._fault(message, remedy=remedy, fix=removal)

    def _wrong_option(self) -> Failed | None:
        """Return the fault that one option is wrong, if another value makes every weight fit."""
        if not self._misfits:
            return None
        for variant in self._quantizer.variants():
            other = quantizer_for(variant.options, self._quantizer.architecture)
            if other is None or not all(self._fits(own, other) for own in self._as_wanted):
                continue
            if variant.key != "quant_method" and _unknown_option(variant.options):
                continue
            stated = clip(json.dumps(variant.stated), 40)
            message = (
                f"the weights fit {variant.key} = {json.dumps(variant.value)}, "
                f"and its {KEY} has {stated}"
            )
            return self._fault(message, [own.weight.name for own in self._as_wanted])
        return None

    @cached_property
    def _misfits(self) -> list[Placed]:
        """The quantized weights whose tensors are not known to be as the quantizer has them."""
        return [own for own in self._as_wanted if not self._fits(own, self._quantizer)]

    def _fits(self, placed: Placed, quantizer: Quantizer) -> bool:
        """Return whether a weight has just the tensors that a quantizer has for it."""
        layout, quantized = quantizer.layout(placed.layer, placed.shape), placed.weight.quantized
        if layout is None or quantized is None:
            return False
        module = module_of(quantized.name)
        if not all(part.allows(self._stored.get(module + name)) for name, part in layout.items()):
            return False
        parts = (quantized.packed, *quantized.weight_companions)
        return all(part.name.removeprefix(module) in layout for part in parts)

    @staticmethod
    def _was_renamed(placed: Placed) -> bool:
        """Return whether the config may have been written for another release's names."""
        return placed.weight.name != placed.layer.tensor

    def _may_be_meant_as_floats(self, name: str) -> bool:
        """Return whether another loader, or an older release, leaves this layer as floats."""
        module = name.rpartition(".")[0]
        is_mentioned = any(listed in module for listed in self._quantizer.exemptions)
        return is_mentioned or not self._quantizer.refuses_some_floats

    def _is_ignored(self, name: str) -> bool:
        """Return whether the class expects a weight that it has no place for."""
        target = self._placing.unplaced.get(name)
        return target is not None and self._placing.architecture.ignores(target)

    def _doubt(self) -> str:
        """Return why it isn't known that the quantizer takes these weights; or else nothing."""
        quantizer = self._quantizer
        if unknown := self._model.quantization.unknown or _unknown_option(quantizer.options):
            return f"ckptscope doesn't know which tensors {unknown} stores"
        if key := quantizer.mistyped_option:
            return f"its {key} has a type that the loader may refuse"
        if quantizer.options.get("dequantize"):
            return f"its {KEY} asks to be dequantized, which is not checked"

        wanted = {own.weight.name for own in self._as_wanted}
        quantized = [weight for weight in self._model.weights if weight.quantized]
        quantized = [weight for weight in quantized if not self._is_ignored(weight.name)]
        undecided = [weight.name for weight in quantized if weight.name not in wanted]
        others = (*self._floats, *self._placed[Treatment.NOT_KNOWN], *self._misfits)
        undecided += [own.weight.name for own in others]
        undecided += [weight.name for weight in quantized if weight.undecodable]
        spared = (Treatment.EXEMPTED, Treatment.LEFT)
        undecided += [own.tensor for own, done in self._copies.items() if done not in spared]
        if undecided:
            names = names_text(dict.fromkeys(undecided), 2)
            return f"ckptscope can't tell what the {quantizer.method} quantizer makes of {names}"
        layers = list(dict.fromkeys(own.layer for own in self._as_wanted))
        return quantizer.doubt(layers, {name: own.shape for name, own in self._stored.items()})


def _unknown_option(options: Options) -> str | None:
    return methods.unknown_in(Statement(str(method_of(options)), options))


def _weights_text(names: Sequence[str]) -> str:
    verb = "is" if len(names) == 1 else "are"
    return f"{plural(len(names), 'weight')} ({names_text(names, 2)}) that {verb}"
