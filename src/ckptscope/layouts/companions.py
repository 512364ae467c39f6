"""Reads the files beside a checkpoint that describe its model, such as its config and tokenizer."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from ckptscope.core.errors import AccessError, DamageError, ForbiddenError, NotFoundError, damage
from ckptscope.core.findings import Finding, finding
from ckptscope.core.formatting import clip
from ckptscope.core.tensors import Address
from ckptscope.formats.jsontext import json_object, refuse_deep_nesting
from ckptscope.layouts.files import names_beside
from ckptscope.sources.base import Memory
from ckptscope.sources.location import Location

# Why a file that is there can't be used: it could not be fetched, or it is damaged.
Unreadable = AccessError | DamageError
UNREADABLE = (AccessError, DamageError)

_CONFIG_KEYS = ("model_type", "architecture", "_class_name", "target")
_METADATA_KEYS = ("modelspec.architecture", "architecture", "arch", "model_type")
_STARTS_OF_STAND_INS = (b"version ", b"# xet", b"/annex", b"<!", b"<html")
_NO_SUCH_FILE = "ckptscope-expects-no-such-file.json"
_NEMO_CONFIG = "model_config.yaml"
_DOWNLOAD_IT = "use a URL that grants access to the whole folder, or download the model first"
_SAVE_AS_UTF_8 = "save it as UTF-8, without a byte order mark"


class Companions:
    """Reads the files beside a checkpoint, each once and on request.

    An unreadable file is never taken for an absent one: asking for it raises.

    Attributes:
        checkpoint: The checkpoint's own file. With None, there are no companions.
        folder: The folder that holds it.
        file_name: The name of the checkpoint's own file.
        forbidden: The error for each unlisted file that a server denied, where the server also
            denies files that it doesn't have. These read as absent. Code that must be sure of
            that calls `refuse_forbidden`.
    """

    def __init__(self, checkpoint: Location | None) -> None:
        self.checkpoint = checkpoint
        self.folder: Location | None = None
        self.file_name = ""
        if checkpoint:
            self.folder = checkpoint.parent
            self.file_name = checkpoint.name
        self.forbidden: dict[str, ForbiddenError] = {}
        self._data: dict[str, bytes | Unreadable | None] = {}
        self._documents: dict[str, dict[str, Any]] = {}

    def data(self, name: str) -> bytes | None:
        """Return a file's bytes, or None if it is absent.

        Raises:
            AccessError: It can't be fetched.
            DamageError: It is a pointer, a web page or a broken link.
        """
        if name not in self._data:
            try:
                self._data[name] = self._read(name)
            except UNREADABLE as error:
                self._data[name] = error  # so that a failing server is asked only once
        found = self._data[name]
        if isinstance(found, UNREADABLE):
            raise found
        return found

    @cached_property
    def names(self) -> frozenset[str]:
        """The names of the files in the folder; none where it can't be listed."""
        if self.checkpoint is None:
            return frozenset()
        return frozenset(names_beside(self.checkpoint))

    def has(self, name: str) -> bool:
        """Return whether a file exists, even damaged. Raise AccessError if that is not known."""
        try:
            return self.data(name) is not None
        except DamageError:
            return True

    def json(self, name: str) -> dict[str, Any]:
        """Return a JSON file's object, which is empty if the file is absent.

        Raises:
            AccessError: It can't be fetched.
            DamageError: It is not a JSON object in plain UTF-8, or is nested too deeply.
        """
        if name not in self._documents:
            self._documents[name] = self._parse(name)
        return self._documents[name]

    def refuse_forbidden(self, name: str) -> None:
        """Raise ForbiddenError if a server denied access to this file, which may still exist."""
        self.data(name)
        if error := self.forbidden.get(name):
            message = f"{error.message}, so whether there is such a file is not known"
            raise ForbiddenError(message, _DOWNLOAD_IT)

    def path(self, name: str) -> str:
        """Return a file's path, for messages."""
        if self.folder is None:
            return name
        return str(self.folder.child(name))

    def config(self) -> Mapping[str, Any]:
        """Return the model's config, which is empty if there is none. Raise as `json` does."""
        if self.folder is None:
            return {}
        is_unpacked_nemo = self.file_name == "model_weights.ckpt"
        if is_unpacked_nemo and self.data(_NEMO_CONFIG):
            return self._nemo_config()
        return self.of_whole_model().json("config.json")

    def of_whole_model(self) -> "Companions":
        """Return the files in the model's own folder, which is above an export's `onnx/`."""
        if self.folder and self.folder.name == "onnx" and not self.json("config.json"):
            return self._companions_above
        return self

    @cached_property
    def _companions_above(self) -> "Companions":
        above = Companions(self.folder)
        above.forbidden = self.forbidden
        return above

    @cached_property
    def _server_reports_absence(self) -> bool:
        """Whether the server says so when it lacks a file. Then a refusal means that it has it."""
        assert self.folder
        try:
            self.folder.child(_NO_SUCH_FILE).read()
        except (NotFoundError, ForbiddenError) as error:
            return isinstance(error, NotFoundError)
        return False

    def _nemo_config(self) -> Mapping[str, Any]:
        from ckptscope.formats.pytorch.nemo import yaml_document

        document = yaml_document(self.data(_NEMO_CONFIG) or b"", self.path(_NEMO_CONFIG))
        if not isinstance(document, dict):
            return {}
        return document

    def _parse(self, name: str) -> dict[str, Any]:
        data = self.data(name)
        if data is None:
            return {}
        path = self.path(name)
        document = json_object(data, path)
        refuse_misencoded_json(data, path)
        refuse_deep_nesting(document, path)
        return document

    def _read(self, name: str) -> bytes | None:
        if self.folder is None:
            return None
        location = self.folder.child(name)
        try:
            data = location.read()
        except NotFoundError:
            return None
        except ForbiddenError as error:
            if location.name in names_beside(location) or self._server_reports_absence:
                raise
            self.forbidden.setdefault(name, error)
            return None
        if data.startswith(_STARTS_OF_STAND_INS):
            refuse_stand_in(data, location)
        return data


def refuse_stand_in(data: bytes, location: Location) -> None:
    """Raise DamageError if a file's bytes are a pointer or a web page that stands in for it."""
    from ckptscope.formats.lookalikes import stand_in

    impostor = stand_in(Memory(Address(str(location)), data))
    if impostor:
        raise impostor.error(location) from None


def refuse_misencoded_json(data: bytes, where: object) -> None:
    """Raise DamageError for JSON that is valid, but not in the plain UTF-8 that loaders take."""
    for fault in encoding_findings(data, where):
        raise damage("malformed", fault.message, fault.hint)


def encoding_findings(data: bytes, where: object) -> list[Finding]:
    """Return a finding for valid JSON that is not in plain UTF-8, as Windows' tools may save it.

    transformers, tokenizers, peft and diffusers all refuse such a file. The one exception is
    worse: transformers silently ignores such a `generation_config.json`.
    """
    encoding = json.detect_encoding(data)
    if encoding == "utf-8":
        return []
    cause = f"is in {encoding.upper()}"
    if encoding == "utf-8-sig":
        cause = "starts with a byte order mark"
    message = f"{where} {cause}, so Hugging Face's libraries can't read it"
    return [finding("loader-refuses", message, _SAVE_AS_UTF_8)]


def stated_architecture(metadata: Mapping[str, Any], config: Mapping[str, Any]) -> str | None:
    """Return the architecture that a checkpoint's metadata names, or else that its config does."""
    stated = [metadata.get(key) for key in _METADATA_KEYS]
    stated += [config.get(key) for key in _CONFIG_KEYS]
    classes = config.get("architectures")
    if isinstance(classes, list):
        stated += classes[:1]
    for name in stated:
        if isinstance(name, str):
            return clip(name, 60)
    return None
