"""The files beside a checkpoint that describe its model: its config, its tokenizer and the like."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ckptscope.formats.jsontext import json_object
from ckptscope.model.errors import AccessError, DamageError, NotFoundError
from ckptscope.model.findings import Finding, finding
from ckptscope.model.tensors import Address
from ckptscope.model.words import clip
from ckptscope.sources.base import Memory
from ckptscope.sources.location import Location

_CONFIG_KEYS = ("model_type", "architecture", "_class_name", "target")
_METADATA_KEYS = ("modelspec.architecture", "architecture", "arch", "model_type")


class Companions:
    """Reads each file once, on request. One that is there but unusable is among the `faults`."""

    def __init__(self, checkpoint: Location | None) -> None:
        """With no checkpoint, there are no companions."""
        self.checkpoint = checkpoint
        self.folder = checkpoint and checkpoint.parent
        self.faults: dict[str, Finding] = {}
        self._data: dict[str, bytes | None] = {}
        self._documents: dict[str, dict[str, Any]] = {}

    def data(self, name: str) -> bytes | None:
        """None where the file is absent, or is only a pointer to itself."""
        if name not in self._data:
            self._data[name] = self._read(name)
        return self._data[name]

    def json(self, name: str) -> dict[str, Any]:
        """Empty where the file is absent or at fault."""
        if name not in self._documents:
            self._documents[name] = {}
            if (data := self.data(name)) is not None:
                try:
                    self._documents[name] = json_object(data, self.path(name))
                except DamageError as error:
                    self.faults[name] = error.finding
        return self._documents[name]

    def path(self, name: str) -> str:
        return str(self.folder.child(name)) if self.folder else name

    def config(self) -> Mapping[str, Any]:
        """The model's config. Exports keep theirs one level up."""
        if self.checkpoint is None or self.folder is None:
            return {}
        if self.checkpoint.name == "model_weights.ckpt" and (
            data := self.data("model_config.yaml")
        ):
            from ckptscope.formats.pytorch.nemo import yaml_document

            with suppress(DamageError):  # an unpacked .nemo
                document = yaml_document(data, self.folder)
                return document if isinstance(document, dict) else {}
        config = self.json("config.json")
        if not config and self.folder.name == "onnx":
            config = Companions(self.folder).json("config.json")
        return config

    def _read(self, name: str) -> bytes | None:
        if self.folder is None:
            return None
        location = self.folder.child(name)
        try:
            data = location.read()
        except NotFoundError:
            return None
        except AccessError as error:
            if location.listable:  # a server may answer 403 for what it doesn't have
                self.faults[name] = finding("not-checked", error.message, error.hint)
            return None
        except DamageError as error:
            self.faults[name] = error.finding
            return None
        if data.startswith((b"version ", b"# xet", b"/annex", b"<!", b"<html")):
            from ckptscope.formats.lookalikes import stand_in

            if impostor := stand_in(Memory(Address(str(location)), data)):
                self.faults[name] = impostor.error(location).finding
                return None
        return data


def stated_architecture(metadata: Mapping[str, Any], config: Mapping[str, Any]) -> str | None:
    classes = config.get("architectures")
    stated = [*map(metadata.get, _METADATA_KEYS), *map(config.get, _CONFIG_KEYS)]
    stated += classes[:1] if isinstance(classes, list) else []
    return next((clip(name, 60) for name in stated if isinstance(name, str)), None)
