"""Works out why a model's tensors don't fit its class, so that each cause is reported once."""

from collections.abc import Iterator
from functools import cached_property

from ckptscope.architectures.architecture import Architecture, Shapes
from ckptscope.architectures.configs import named_classes
from ckptscope.architectures.culprits import Culprit, culprits, fitting_class
from ckptscope.architectures.fitting import Fit, fit
from ckptscope.architectures.opinions import Judge, TableJudge
from ckptscope.architectures.overrides import HARMLESS_IF_MISSING, IGNORING_POOLERS
from ckptscope.checks.loading import misfits
from ckptscope.checks.loading.renames import with_names_fixed
from ckptscope.core.formatting import clip, some_of
from ckptscope.core.rules import Failed, Result, Undecided
from ckptscope.layouts.names import CONFIG
from ckptscope.model.model import Model
from ckptscope.model.roles import is_recomputed

_FSDP_REMEDY = "save a full state dict"
_SETTING_REMEDY = (
    f"correct {CONFIG}, if the model was trained that way; or else save the weights again"
)


class Diagnosis:
    """The faults of one file's tensors, by their causes.

    Attributes:
        class_name: The class that they are checked against.
        renamings: The causes that lie in their names alone. All else is judged without these.
    """

    def __init__(self, model: Model, judge: Judge, stored: Shapes, result: Fit) -> None:
        self.class_name = judge.model_class.name
        self._model = model
        self._architecture = judge.architecture if isinstance(judge, TableJudge) else None
        renamed = with_names_fixed(judge, stored, result)
        self.renamings, self._stored, self._fit, self._prefixes = renamed
        self._is_for_other_code = result.is_faulty and not judge.model_class.is_certain
        if self._is_for_other_code:
            self.renamings = []

        # Where the config names no class, the tensors may.
        if self._fit.is_faulty and not named_classes(model.config) and self._other_class:
            self._architecture = self._other_class
            self.class_name = self._other_class.class_name
            self._fit = fit(self._other_class, self._stored)

    @property
    def only_prefixes(self) -> tuple[str, ...]:
        """The prefixes without which the tensors fit, if they have no other fault."""
        if self._fit.misshapen or self._missing or not all(self._prefixes):
            return ()
        return self._prefixes

    def results(self) -> Iterator[Result]:
        """Yield each other cause, and a note on the tensors that are left over."""
        if self._is_for_other_code:
            named = clip(named_classes(self._model.config)[0], 60)
            yield Undecided(f"the library has no class {named} for this type of model")
            return
        if self._fit.misshapen or self._missing:
            yield from self._faults()
        elif self._fit.missing:
            labels = misfits.labels_of(self._fit.missing, self._stored)
            yield Undecided(f"it lacks {some_of(labels)}, which most uses never read")
        if self._unused:
            yield self._left_over()

    @cached_property
    def _missing(self) -> list[str]:
        """The missing tensors, without those that sound models lack too."""
        missing = [name for name in self._fit.missing if not name.endswith(HARMLESS_IF_MISSING)]
        if self._does_without_pooler():
            return [name for name in missing if not misfits.is_of_pooler(name)]
        return missing

    def _does_without_pooler(self) -> bool:
        """Return whether it was saved with no pooler at all, and has no head that needs one."""
        if self._architecture is None or any(map(misfits.is_of_pooler, self._stored)):
            return False
        base = self._architecture.config.auto_class("AutoModel")
        return self.class_name in (base, *IGNORING_POOLERS)

    @cached_property
    def _unused(self) -> list[str]:
        """The unused tensors, without the masks and the like that older releases stored."""
        unused = set(self._fit.unused)
        tensors = (weight.tensor for weight in self._model.weights if weight.name in unused)
        recomputed = {tensor.name for tensor in tensors if is_recomputed(tensor)}
        return [name for name in self._fit.unused if name not in recomputed]

    @cached_property
    def _culprits(self) -> list[Culprit]:
        if self._architecture is None:
            return []
        return culprits(self._architecture, self._model.config, self._stored, self._fit)

    @cached_property
    def _other_class(self) -> Architecture | None:
        return self._architecture and fitting_class(self._architecture, self._stored)

    def _faults(self) -> Iterator[Failed]:
        misshapen, missing = self._fit.misshapen, self._missing
        wrong = [own.name for own in misshapen]
        if flat := [name for name in self._fit.unused if name.endswith("flat_param")]:
            message = f"it holds one rank's FSDP pieces ({some_of(flat)}), and no whole tensors"
            yield Failed(message, flat, remedy=_FSDP_REMEDY)
        elif misfits.are_flat(misshapen):
            message = f"it holds one rank's flat FSDP pieces: {self._misshapen_text}"
            yield Failed(message, wrong, code="config-mismatch", remedy=_FSDP_REMEDY)
        elif self._culprits:
            symptom = self._misshapen_text if misshapen else self._missing_text
            message = f"{misfits.culprits_text(self._culprits, CONFIG)}: {symptom}"
            code = "config-mismatch" if misshapen else "missing-weights"
            yield Failed(message, [*wrong, *missing], code=code, remedy=_SETTING_REMEDY)
        else:
            if missing:
                yield self._missing_fault()
            if misshapen:
                cause = ": transposed" if misfits.are_transposed(misshapen) else ""
                yield Failed(self._misshapen_text + cause, wrong, code="config-mismatch")

    def _missing_fault(self) -> Failed:
        if not self._other_class:
            return Failed(self._missing_text, self._missing)
        other = self._other_class.class_name
        message = (
            f"{self._missing_text}: the weights fit {other}, and {CONFIG} names {self.class_name}"
        )
        remedy = f"save the model with all its parts, or name {other} in `architectures`"
        return Failed(message, self._missing, remedy=remedy)

    @property
    def _missing_text(self) -> str:
        labels = misfits.labels_of(self._missing, self._stored)
        return f"{misfits.listed(labels)} missing, and would be left random"

    @property
    def _misshapen_text(self) -> str:
        return misfits.misshapen_text(self._fit.misshapen, CONFIG)

    def _left_over(self) -> Failed:
        used = self._stored.keys() - self._fit.unused
        labels = misfits.labels_of(self._unused, used)
        message = f"{misfits.listed(labels)} not used by {self.class_name}"
        if self._fit.is_faulty or not self._culprits:
            return Failed(message, self._unused, code="unused-weights")

        message = f"{misfits.culprits_text(self._culprits, CONFIG)}: {message}"
        if self._has_layers_beyond_count(self._culprits[0]):
            # It loads, but only as a part of the model that was saved.
            return Failed(
                message,
                self._unused,
                code="config-mismatch",
                remedy=_SETTING_REMEDY,
                stops_loading=False,
            )
        return Failed(message, self._unused, code="unused-weights", remedy=_SETTING_REMEDY)

    def _has_layers_beyond_count(self, culprit: Culprit) -> bool:
        """Return whether a count leaves out more layers than those that predict further tokens."""
        predicting = self._model.settings.text.number("num_nextn_predict_layers") or 0
        return type(culprit.value) is int and abs(culprit.fitting - culprit.value) > predicting
