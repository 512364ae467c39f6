"""Finds the class that a LoRA's base is loaded as, and how the LoRA's tensors fit that."""

from collections.abc import Mapping
from functools import cached_property

from ckptscope.architectures.architecture import Architecture, Shapes
from ckptscope.architectures.configs import Config
from ckptscope.architectures.errors import NotKnownError, RefusedError
from ckptscope.architectures.fitting import Misshapen, fit
from ckptscope.architectures.lookup import Stated, full_config, model_class
from ckptscope.checks.loading.peft.lora_config import LoraConfig
from ckptscope.checks.loading.peft.peft_model import PeftModel
from ckptscope.core.shapes import Shape
from ckptscope.model.adapters.peft_config import trained_class

_LABEL_SETTINGS = ("num_labels", "id2label", "label2id", "problem_type")


class AdapterFit:
    """How an adapter's tensors fit the model that peft makes of one class of its base.

    Attributes:
        model: That model.
        places: The name that peft looks for, for each stored tensor.
        missing: The tensors that peft needs and doesn't find, by its names.
        misshapen: The stored tensors that it refuses.
        unused: Those that it ignores.
        replaced: The base's tensors that the adapter has its own values for.
        labels: The `num_labels` that the base must be loaded with, where its config has another.

    Raises:
        NotKnownError: peft or the class does something that is not modelled here.
    """

    def __init__(
        self, model: PeftModel, stored: Mapping[str, Shape], base: Shapes, labels: int | None = None
    ) -> None:
        self.model = model
        self.labels = labels
        self._base = base
        self.places = {name: model.destination(name) for name in stored}
        filled = set(self.places.values())
        required = (*model.updates, *model.token_rows, *model.saved_whole)
        self.missing = [name for name in required if name not in filled]
        self.replaced = {own for name, own in model.base_tensors.items() if name in filled}

        self.misshapen: list[Misshapen] = []
        self.unused: list[str] = []
        for name, place in self.places.items():
            needed = self._shape_at(place)
            if needed is None:
                self.unused.append(name)
            elif needed != stored[name]:
                self.misshapen.append(Misshapen(name, stored[name], needed))

    def _shape_at(self, place: str) -> Shape | None:
        name = self.model.base_tensors.get(place) or self.model.twins.get(place)
        if name is None:
            rows = self.model.token_rows.get(place) or self.model.tied_token_rows.get(place)
            return rows or self.model.updates.get(place)
        shape = self.model.architecture.tensors[name].shape
        if shape is None:
            raise NotKnownError(f"the tables don't have the shape of {place}")
        return shape

    @cached_property
    def left_random(self) -> list[str]:
        """The tensors of the class that neither the base nor the adapter has."""
        architecture = self.model.architecture
        lacking = fit(architecture, self._base).faulty - self.replaced
        return [name for name in architecture.tensors if name in lacking]

    @property
    def distance(self) -> tuple[int, int]:
        """How far the adapter is from loading: by its own tensors, and then by the base's."""
        faults = [*self.missing, *self.misshapen, *self.unused, *self.model.refused]
        return len(faults), len(self.left_random)


def best_fit(
    lora: LoraConfig, stored: Mapping[str, Shape], stated: Stated, base: Shapes
) -> AdapterFit:
    """Return how an adapter fits the likeliest of the classes that its base may be loaded as.

    Args:
        lora: The adapter's config.
        stored: The shapes of its tensors.
        stated: The base's config.
        base: The shapes of the base's tensors.

    Raises:
        NotKnownError: It fits no class, and may fit one that the tables don't cover.
        RefusedError: The base's config is refused.
    """
    config = full_config(stated)
    fits = []
    doubt = None
    for class_name in _class_names(lora, config):
        try:
            result = AdapterFit(PeftModel(Architecture(config, class_name), lora), stored, base)
            result = _with_own_labels(result, stored, stated, base)
            if not any(result.distance):
                return result
            fits.append(result)
        except (NotKnownError, RefusedError) as error:
            doubt = doubt or error
    if doubt:
        raise doubt
    return min(fits, key=lambda result: result.distance)


def task_classes(lora: LoraConfig, config: Config) -> list[str]:
    """Return the base's classes for the adapter's task."""
    return lora.task.classes(config) if lora.task else []


def _class_names(lora: LoraConfig, config: Config) -> list[str]:
    """Return the classes that an adapter's config allows for its base, the likeliest first."""
    own = model_class(config).name
    classes = list(config.entry.get("classes", ()))
    if names := task_classes(lora, config):
        return sorted(names, key=lambda name: name != own)
    if lora.task:
        return list(dict.fromkeys([config.auto_class("AutoModel") or own, own]))
    if (recorded := trained_class(lora.stated)) in classes:
        return [str(recorded)]
    return list(dict.fromkeys([own, *classes]))


def _with_own_labels(
    result: AdapterFit, stored: Mapping[str, Shape], stated: Stated, base: Shapes
) -> AdapterFit:
    """Return the fit with as many labels as the adapter's head has, if that fits better.

    No file records that number: whoever loads the base passes it.
    """
    model = result.model
    heads = [own for own in result.misshapen if result.places[own.name] in model.saved_whole]
    if not heads or not heads[0].found:
        return result
    labels = heads[0].found[0]
    others = {key: value for key, value in stated.items() if key not in _LABEL_SETTINGS}
    try:
        config = full_config({**others, "num_labels": labels})
        architecture = Architecture(config, model.architecture.class_name)
    except (NotKnownError, RefusedError):
        return result
    other = AdapterFit(PeftModel(architecture, model.config), stored, base, labels)
    return other if other.distance < result.distance else result
