"""Has transformers or diffusers build a model on the meta device, where tensors take no memory.

This imports torch. It gives the second opinion, and is the oracle that the tables are proved by.
"""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ckptscope.architectures.configs import named_classes
from ckptscope.architectures.errors import NotKnownError
from ckptscope.architectures.lookup import ModelClass, chosen_class
from ckptscope.architectures.tables import Library
from ckptscope.core.formatting import clip
from ckptscope.core.shapes import Shape


class LoadReport(NamedTuple):
    """What a loader says of some tensors, under the names of the model's modules."""

    missing: list[str]
    misshapen: list[tuple[str, Shape, Shape]]  # the name, the shape found and the one needed
    unused: list[str]


def build(library: Library, stated: Mapping[str, Any], class_name: str) -> Any:
    """Return the model that one of a library's own classes makes of what a config states."""
    stated = copy.deepcopy(dict(stated))
    if library == "diffusers":
        import diffusers

        with torch.device("meta"):
            return getattr(diffusers, class_name).from_config(stated)

    import transformers

    cls = getattr(transformers, class_name)
    config = transformers_config(stated)
    if type(getattr(config, "text_config", None)) is cls.config_class:
        config = config.text_config
    with torch.device("meta"):
        return cls(config)


def model_class(library: Library, stated: Mapping[str, Any], without_head: bool) -> ModelClass:
    """Return the class that a library loads a config's model as.

    Raises:
        NotKnownError: It has no such model.
    """
    if library == "diffusers":
        import diffusers

        name = str(stated["_class_name"])
        if not _is_subclass(getattr(diffusers, name, None), diffusers.ModelMixin):
            raise NotKnownError(f"diffusers {diffusers.__version__} has no {clip(name, 60)}")
        return ModelClass(name)

    import transformers
    from transformers.models.auto import modeling_auto

    model_type = str(stated["model_type"])
    if model_type not in transformers.CONFIG_MAPPING:
        raise NotKnownError(
            f"transformers {transformers.__version__} has no {clip(model_type, 60)}"
        )
    mappings = [own for name, own in vars(modeling_auto).items() if name.endswith("MAPPING_NAMES")]
    names = [name for mapping in mappings for name in _listed(mapping.get(model_type))]
    named = next(iter(named_classes(stated)), "")
    classes = [
        name
        for name in dict.fromkeys([*names, named])
        if _is_subclass(getattr(transformers, name, None), transformers.PreTrainedModel)
    ]
    if named in classes and named not in names:
        config_class = transformers.CONFIG_MAPPING[model_type]
        if getattr(transformers, named).config_class is not config_class:
            classes.remove(named)
    bases = _listed(modeling_auto.MODEL_MAPPING_NAMES.get(model_type))
    return chosen_class(named, classes, next(iter(bases), None), without_head)


def _is_subclass(value: object, ancestor: type) -> bool:
    return isinstance(value, type) and issubclass(value, ancestor)


def _listed(names: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())


def transformers_config(stated: Mapping[str, Any]) -> Any:
    """Return the config that transformers makes of a file's contents."""
    import transformers

    config_class = transformers.CONFIG_MAPPING[stated["model_type"]]
    return config_class.from_dict(config_class._decode_special_floats(copy.deepcopy(dict(stated))))


def load(library: Library, model: Any, stored: Mapping[str, Shape]) -> LoadReport:
    """Return what a library says when it loads tensors of these shapes into a model like this."""
    state = {name: torch.empty(shape, device="meta") for name, shape in stored.items()}
    if library == "diffusers":
        return _load_in_diffusers(model, state)
    _, report = type(model).from_pretrained(
        None,
        config=model.config,
        state_dict=state,
        device_map="meta",
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    misshapen = [(name, tuple(found), tuple(own)) for name, found, own in report["mismatched_keys"]]
    return LoadReport(
        sorted(report["missing_keys"]), sorted(misshapen), sorted(report["unexpected_keys"])
    )


def _load_in_diffusers(model: Any, state: dict[str, Any]) -> LoadReport:
    """Compare names and shapes, which is all that diffusers does. It can only load from a file."""
    model._fix_state_dict_keys_on_load(state)
    own = model.state_dict()
    misshapen = [
        (name, tuple(tensor.shape), tuple(own[name].shape))
        for name, tensor in state.items()
        if name in own and tensor.shape != own[name].shape
    ]
    return LoadReport(sorted(own.keys() - state), misshapen, sorted(state.keys() - own))
