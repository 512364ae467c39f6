"""Reads a Keras model's config: each layer's settings, and the layers that hold code."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from ckptscope.core.formatting import clip, plural, some_of
from ckptscope.formats.contents import Contents
from ckptscope.formats.jsontext import json_value

# What each of these holds, and Keras runs on loading it.
_CODE_BY_CLASS = {
    "Lambda": "Python code",
    "__lambda__": "Python code",
    "TorchModuleWrapper": "a pickle",
}


class ModelConfig:
    """The objects that a config describes, at any depth. With no config, there are none."""

    def __init__(self, data: bytes = b"null", where: object = "") -> None:
        self._document = json_value(data, where)
        self._objects = list(_objects_in(self._document))
        self._by_name: dict[str, list[dict[str, Any]]] = {}
        for item in self._objects:
            self._by_name.setdefault(str(_settings_of(item).get("name")), []).append(item)

    def of_layer(self, name: str) -> tuple[Mapping[str, Any], str]:
        """Return a layer's settings, and its class in snake case; both empty if not known."""
        namesakes = self._by_name.get(name, [])
        if len(namesakes) != 1:
            return {}, ""
        (layer,) = namesakes
        return _settings_of(layer), _snake_case(layer["class_name"])

    def names_by_path(self) -> dict[tuple[str, ...], str]:
        """Return the names in a functional or sequential model, by where each layer is saved.

        That is under its class, numbered from the second on: `layers/dense`, `layers/dense_1`.
        """
        names = {}
        pending: list[tuple[tuple[str, ...], Any]] = [((), self._document)]
        while pending:
            path, model = pending.pop()
            uses: Counter[str] = Counter()
            for layer in _layers_of(model):
                key = kind = _snake_case(layer["class_name"])
                if uses[kind]:
                    key = f"{kind}_{uses[kind]}"
                uses[kind] += 1
                names[*path, "layers", key] = str(_settings_of(layer).get("name", ""))
                pending.append(((*path, "layers", key), layer))
        return names

    def describe(self, contents: Contents) -> None:
        """Record the model's class and quantization modes, and report the layers that run code."""
        if self._objects[:1] == [self._document]:
            contents.details["architecture"] = clip(self._document["class_name"], 80)
        policies = (own for own in self._objects if own["class_name"].endswith("DTypePolicy"))
        stated = (_settings_of(policy).get("mode") for policy in policies)
        if modes := {str(mode) for mode in stated if mode}:
            contents.details["quantization_modes"] = sorted(modes)

        for class_name, code in _CODE_BY_CLASS.items():
            holders = [item for item in self._objects if item["class_name"] == class_name]
            if holders and not contents.has("unsafe-pickle"):
                names = [str(_settings_of(item).get("name", "unnamed")) for item in holders]
                layers = f"{plural(len(names), f'{class_name} layer')} ({some_of(names)})"
                message = f"{contents.label} has {layers} with {code}, which loading it can run"
                contents.report("unsafe-pickle", message)


def _objects_in(document: Any) -> Iterator[dict[str, Any]]:
    """Yield each table that names a class, the outermost first."""
    pending = [document]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            if _is_object(value):
                yield value
            pending += reversed(value.values())
        elif isinstance(value, list):
            pending += reversed(value)


def _layers_of(model: Any) -> list[dict[str, Any]]:
    """Return a model's layers. Only Keras's own classes are sure to save them in this order."""
    if not (isinstance(model, dict) and model.get("class_name") in ("Functional", "Sequential")):
        return []
    layers = _settings_of(model).get("layers")
    return [own for own in layers if _is_object(own)] if isinstance(layers, list) else []


def _is_object(value: object) -> bool:
    return isinstance(value, dict) and isinstance(value.get("class_name"), str)


def _settings_of(item: Mapping[str, Any]) -> Mapping[str, Any]:
    settings = item.get("config")
    return settings if isinstance(settings, dict) else {}


def _snake_case(class_name: str) -> str:
    """Return a class's name as Keras spells it in a path: `Conv2DTranspose`, `conv2d_transpose`."""
    return re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", class_name).lower()
