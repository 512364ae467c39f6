"""Looks up the full config and the model class for what a `config.json` states."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ckptscope.architectures import tables
from ckptscope.architectures.configs import Config, config_of, entry_for, named_classes
from ckptscope.architectures.errors import NotKnownError
from ckptscope.architectures.overrides import RETYPED
from ckptscope.architectures.tables import Library

Stated = Mapping[str, Any]

CLASS_KEYS = {"transformers": "model_type", "diffusers": "_class_name"}


def library_of(stated: Stated) -> Library | None:
    """Return the library whose classes a config names, if it names any."""
    is_saved_by_transformers = "model_type" in stated and "transformers_version" in stated
    if "_class_name" in stated and not is_saved_by_transformers:
        return "diffusers"
    if "model_type" in stated:
        return "transformers"
    return None


def full_config(stated: Stated) -> Config:
    """Return a config as its loader has it, with every default and derived setting.

    Raises:
        NotKnownError: The tables don't cover it.
        RefusedError: The loader would refuse it.
    """
    library = library_of(stated)
    if library is None:
        raise NotKnownError("its config names no model type and no class")
    if library == "transformers":
        return config_of(model_type_of(stated), stated)

    class_name = str(stated["_class_name"])
    by_norm_type = tables.common(library)["by_norm_type"].get(class_name, {})
    class_name = by_norm_type.get(str(stated.get("norm_type")), class_name)
    defaulted = stated.get("_use_default_values")
    if isinstance(defaulted, list):
        stated = {key: value for key, value in stated.items() if key not in defaulted}
    return config_of(class_name, stated, library)


def is_listed(stated: Stated) -> bool:
    """Return whether the release that the tables were made from has a config's type of model."""
    library = library_of(stated)
    try:
        return bool(library and entry_for(library, stated[CLASS_KEYS[library]]))
    except NotKnownError:
        return False


def model_type_of(stated: Stated) -> str:
    """Return the model type that transformers loads a config as."""
    model_type = str(stated["model_type"])
    retyped = (new for (old, key), new in RETYPED.items() if old == model_type and key in stated)
    return next(retyped, model_type)


class ModelClass(NamedTuple):
    """The class that a config's model is loaded as.

    Attributes:
        name: Such as `LlamaForCausalLM`.
        is_certain: Whether the files say so. If not, weights that don't fit it prove nothing.
    """

    name: str
    is_certain: bool = True


def model_class(config: Config, without_head: bool = False) -> ModelClass:
    """Return the class that a config's model is loaded as. See `chosen_class`."""
    if config.library == "diffusers":
        return ModelClass(config.entry["name"])
    classes = list(config.entry.get("classes", ()))
    named = next(iter(named_classes(config.values)), "")
    return chosen_class(named, classes, config.auto_class("AutoModel"), without_head)


def chosen_class(
    named: str, classes: Sequence[str], base: str | None, without_head: bool = False
) -> ModelClass:
    """Return the class that a config names; or else the one for its task, or its base model.

    Args:
        named: The first of the config's `architectures`, if it has any.
        classes: All that take its model type.
        base: The one that `AutoModel` takes.
        without_head: Whether its loader takes only the base model, as sentence-transformers does.

    Raises:
        NotKnownError: Nothing says which of several classes it is.
    """
    task = _task_of(named)
    if without_head and base and (task or not named):
        return ModelClass(base)
    if named in classes:
        return ModelClass(named)
    if same_task := [name for name in classes if task and _task_of(name) == task]:
        return ModelClass(same_task[0], is_certain=False)
    if base is None and len(classes) != 1:
        raise NotKnownError("its config names none of the classes of its model type")
    return ModelClass(base or classes[0], is_certain=not named)


def _task_of(class_name: str) -> str:
    """Return the end of a class's name that says what its head is for, such as `CausalLM`."""
    if "LMHead" in class_name:
        return "CausalLM"
    _, separator, task = class_name.rpartition("For")
    return task if separator and task[:1].isupper() else ""
