"""Works out why peft doesn't load an adapter on a base, so that each cause is reported once."""

from collections.abc import Iterator

from ckptscope.architectures.fitting import Misshapen
from ckptscope.architectures.overrides import HARMLESS_IF_MISSING
from ckptscope.checks.loading.misfits import is_of_pooler, labels_of, listed
from ckptscope.checks.loading.peft.fitting import AdapterFit
from ckptscope.checks.loading.peft.lora_config import RELEASE
from ckptscope.checks.loading.peft.peft_model import ROOT
from ckptscope.core.formatting import clip, plural, shape_text, some_of
from ckptscope.core.rules import Failed
from ckptscope.model.adapters import misfits
from ckptscope.model.adapters.adapter import Adapter, Update
from ckptscope.model.adapters.target_parameters import unwrapped
from ckptscope.model.name_lists import collapsed_names, names_text
from ckptscope.model.names import layer_of


class Diagnosis:
    """The faults of one adapter on one base, by their causes."""

    def __init__(self, adapter: Adapter, result: AdapterFit) -> None:
        self._adapter = adapter
        self._fit = result
        self._model = result.model
        self._architecture = result.model.architecture
        self._adapted = {*result.model.targets, *result.model.parameter_layers.by_module}
        unused = set(result.unused)
        self._unused_updates = [own for own in adapter.updates if own.down.name in unused]

    def faults(self) -> list[Failed]:
        """Return the one cause that accounts for all else; or else each lesser one."""
        for find in (
            self._no_targets,
            self._refused_targets,
            self._transposed_stacks,
            self._other_vocabulary,
            self._tokens_beyond_base,
            self._other_base,
        ):
            if fault := find():
                return [fault]
        return [*self._not_loaded(), *self._lacking(), *self._misshapen_whole(), *self._left_over()]

    @property
    def harmless_gaps(self) -> list[str]:
        """The tensors that are left random, and that sound models lack too."""
        is_bare = self._architecture.class_name == self._architecture.config.auto_class("AutoModel")
        return [
            name
            for name in self._fit.left_random
            if name.endswith(HARMLESS_IF_MISSING) or (is_bare and is_of_pooler(name))
        ]

    def _module_of(self, update: Update) -> str:
        """Return the module in which peft looks for an update's place."""
        place = self._fit.places[update.down.name]
        return _adapted_module(place) if ".lora_" in place else update.module

    def _no_targets(self) -> Failed | None:
        if self._adapted:
            return None
        option, targets = "target_modules", self._model.config.targets
        if not targets and self._model.config.parameters:
            option, targets = "target_parameters", list(self._model.config.parameters)
        named = clip(targets, 60) if isinstance(targets, str) else some_of(sorted(targets))
        message = f"its {option} ({named}) pick nothing in {self._architecture.class_name}"
        renamed = self._architecture.on_load().renamed
        names = [f"{update.module}.weight" for update in self._adapter.updates]
        old = [name for name in names if name not in self._architecture.tensors]
        if old and all(renamed(name) in self._architecture.tensors for name in old):
            release = self._architecture.release
            message += f": {release} renames those layers, and peft doesn't follow"
            example = clip(renamed(old[0]).removesuffix(".weight"))
            remedy = (
                f"use an older transformers; or rename its tensors and targets, as in {example}"
            )
            return Failed(message, remedy=remedy)
        return Failed(message)

    def _refused_targets(self) -> Failed | None:
        if not self._model.refused:
            return None
        message = (
            f"its target_modules pick what peft refuses to adapt: {names_text(self._model.refused)}"
        )
        return Failed(message)

    def _transposed_stacks(self) -> Failed | None:
        if not self._model.parameter_layers.are_saved_transposed:
            return None
        release = f"peft {clip(str(self._adapter.config['peft_version']), 40)}"
        message = (
            f"{release} saved its updates to stacked experts the other way round than "
            f"{RELEASE} reads them"
        )
        remedy = f"load it with {release}; or merge it, with `ckptscope convert --adapter`"
        return Failed(message, remedy=remedy)

    def _other_vocabulary(self) -> Failed | None:
        """Return a fault if the shapes differ only in the size of the vocabulary."""
        rows = self._architecture.config.text.get("vocab_size")
        misshapen = self._fit.misshapen
        if not misshapen or any(len(own.found) != len(own.needed or ()) for own in misshapen):
            return None
        sizes = [zip(own.found, own.needed or (), strict=True) for own in misshapen]
        differences = {pair for pairs in sizes for pair in pairs if pair[0] != pair[1]}
        is_in_layer = any(layer_of(own.name) for own in misshapen)
        (found, needed), *others = differences
        if others or needed != rows or is_in_layer:
            return None
        message = (
            f"it has {found:,} tokens and the base has {needed:,}, so the base must be resized"
        )
        remedy = (
            f"first call resize_token_embeddings({found}) on the base. AutoPeftModel does that, "
            "if the adapter's tokenizer has as many tokens and they are more than the base's"
        )
        return Failed(message, [own.name for own in misshapen], remedy=remedy)

    def _tokens_beyond_base(self) -> Failed | None:
        too_short = self._model.token_layers.too_short()
        if not too_short:
            return None
        module, rows, needed = too_short[0]
        message = (
            f"it trains token {needed - 1:,} and {clip(module)} has {plural(rows, 'row')}, so the "
            "base must be resized"
        )
        return Failed(message, remedy=f"first call resize_token_embeddings({needed}) on the base")

    def _other_base(self) -> Failed | None:
        """Return the fault that the base lacks updates' modules, or has them in other shapes."""
        modules = self._model.modules
        absent = [own for own in self._unused_updates if self._module_of(own) not in modules]
        by_name = {own.name: own for own in self._fit.misshapen}
        wrong = []
        for update in self._adapter.updates:
            parts = filter(None, (update.down, update.up, update.magnitude, update.bias))
            if misshapen := next((by_name[own.name] for own in parts if own.name in by_name), None):
                part = misshapen.name.rpartition(".lora_")[2].removesuffix(".weight")
                wrong.append((update, f"has lora_{part} as {_shapes_text(misshapen)}"))
        if wrong:
            fault = misfits.shape_fault(self._adapter, wrong, len(absent))
        elif absent:
            fault = misfits.absence_fault(self._adapter, absent, self._architecture.tensors)
        else:
            return None
        return Failed(fault.message, fault.tensors)

    def _not_loaded(self) -> Iterator[Failed]:
        """Yield the faults of updates that have a module in the base, and are not loaded."""
        targets = self._adapted
        left_out = [own for own in self._unused_updates if self._module_of(own) not in targets]
        if left_out:
            modules = names_text(own.module for own in left_out)
            message = f"its config leaves out {plural(len(left_out), 'update')}: {modules}"
            yield Failed(message, [own.down.name for own in left_out])
        targeted = [own for own in self._unused_updates if self._module_of(own) in targets]
        if names := [own.down.name for own in targeted]:
            count = plural(len(names), "update")
            message = f"peft doesn't find {count} under such names as {clip(names[0])}"
            yield Failed(message, names, remedy="save it with peft's save_pretrained")

    def _lacking(self) -> Iterator[Failed]:
        """Yield the faults of tensors that the adapter lacks, or that it and the base both lack."""
        stored = {self._module_of(update) for update in self._adapter.updates}
        missing = [name for name in self._fit.missing if name in self._model.updates]
        modules = dict.fromkeys(_adapted_module(name) for name in missing)
        misnamed = set(map(self._module_of, self._unused_updates))
        if lost := [module for module in modules if module not in stored]:
            count = plural(len(lost), "module")
            yield Failed(f"it lacks {count} of the base that its config names: {names_text(lost)}")
        elif parts := [name for name in missing if _adapted_module(name) not in misnamed]:
            yield Failed(f"it lacks {names_text(parts)}, which its config asks for")

        harmless = self.harmless_gaps
        random = [name for name in self._fit.left_random if name not in harmless]
        if random:
            labels = labels_of(random, self._architecture.tensors.keys() - set(random))
            message = (
                f"{listed(labels)} in neither the adapter nor the base, "
                f"and {self._architecture.class_name} needs that"
            )
            yield Failed(message, remedy="save the adapter with that in modules_to_save")
        told = {*missing, *random}
        if copies := [name for name in self._fit.missing if name not in told]:
            yield Failed(f"it lacks {names_text(copies)}, which peft needs it to have saved whole")

    def _misshapen_whole(self) -> Iterator[Failed]:
        if misshapen := self._fit.misshapen:
            name = clip(misshapen[0].name.removeprefix(ROOT))
            message = f"{name} is saved whole as {_shapes_text(misshapen[0])}"
            if len(misshapen) > 1:
                message += f" ({plural(len(misshapen), 'tensor')} in all)"
            yield Failed(message, [own.name for own in misshapen])

    def _left_over(self) -> Iterator[Failed]:
        """Yield the tensors that peft drops, apart from whole updates."""
        told = {update.module for update in self._unused_updates}
        unused = [
            name
            for name in self._fit.unused
            if _adapted_module(name).removeprefix(ROOT) not in told
        ]
        if not unused or (told and all(".lora_" in name for name in unused)):
            return
        labels = collapsed_names([name.removeprefix(ROOT) for name in unused])
        message = f"{listed(labels)} not used by peft on {self._architecture.class_name}"
        if all(map(self._is_other_head, unused)):
            yield Failed(message, unused, code="unused-weights")
        else:
            yield Failed(message, unused)

    def _is_other_head(self, name: str) -> bool:
        """Return whether a tensor lies outside all of the base's modules, as a value head does."""
        outermost = name.removeprefix(ROOT).partition(".")[0]
        return outermost not in self._model.modules and not layer_of(name) and ".lora_" not in name


def _adapted_module(name: str) -> str:
    """Return the module that a tensor of an update belongs to. Any other name stays whole."""
    return unwrapped(name.partition(".lora_")[0])


def _shapes_text(misshapen: Misshapen) -> str:
    return f"{shape_text(misshapen.found)}, and the base needs {shape_text(misshapen.needed or ())}"
