"""What a checkpoint, or a config beside it, says that its model is."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ckptscope.formats.jsontext import json_object
from ckptscope.model.errors import AccessError, DamageError
from ckptscope.model.words import clip
from ckptscope.sources.location import Location

_CONFIG_KEYS = ("model_type", "architecture", "_class_name", "target")
_METADATA_KEYS = ("modelspec.architecture", "architecture", "arch", "model_type")


def config_beside(location: Location) -> Mapping[str, Any]:
    """A checkpoint's config, or nothing. Exports keep theirs one level up."""
    if not location.listable:
        return {}
    folder = location.parent
    if location.name == "model_weights.ckpt":  # an unpacked .nemo
        from ckptscope.formats.pytorch.nemo import yaml_document

        with suppress(AccessError, DamageError):
            config = folder.child("model_config.yaml")
            document = yaml_document(config.read(), config)
            return document if isinstance(document, dict) else {}
    for place in (folder, folder.parent) if folder.name == "onnx" else (folder,):
        config = place.child("config.json")
        with suppress(AccessError, DamageError):
            return json_object(config.read(), config)
    return {}


def stated_architecture(metadata: Mapping[str, Any], config: Mapping[str, Any]) -> str | None:
    classes = config.get("architectures")
    stated = [*map(metadata.get, _METADATA_KEYS), *map(config.get, _CONFIG_KEYS)]
    stated += classes[:1] if isinstance(classes, list) else []
    return next((clip(name, 60) for name in stated if isinstance(name, str)), None)
