"""The layout of a model's config by itself: the tensors that it describes, with no values."""

import re
from typing import Any

from ckptscope.core.errors import DamageError, UsageError
from ckptscope.core.manifest import File
from ckptscope.formats.contents import Contents
from ckptscope.formats.jsontext import bounded, json_object
from ckptscope.formats.registry import CONFIG
from ckptscope.layouts.companions import encoding_findings
from ckptscope.layouts.layout import Layout, Reading
from ckptscope.layouts.names import extension_of, is_named_as_index
from ckptscope.sources.local import LocalPath

_EXTENSIONS = (".json", ".py", ".yml", ".yaml")
_SIGNS_OF_MMPRETRAIN = rb"""^\s*["']?(model|_base_)["']?\s*[:=]|read_base|["']model["']\s*:"""


class Config(Layout):
    """A config of transformers, diffusers or mmpretrain."""

    def read(self, reading: Reading) -> Contents | None:
        """List the tensors of the model that a config describes; None for any other file."""
        file = reading.file
        extension = extension_of(file.name)
        if extension not in _EXTENSIONS or is_named_as_index(file.name):
            return None
        document = {}
        try:
            data = file.read()
            if extension == ".json":
                document = bounded(json_object(data, file), file)
        except DamageError:
            return None  # reading it as any other file says what it is

        contents = Contents(str(file))
        contents.format = CONFIG.name
        contents.files.append(File(str(file), len(data)))
        if _describes_model(document, file.name):
            contents.findings += encoding_findings(data, file)
            _read_model(document, reading, contents)
        elif re.search(_SIGNS_OF_MMPRETRAIN, data, re.MULTILINE):
            _read_mmpretrain(reading, contents)
        else:
            return None
        contents.config = contents.metadata
        return contents


def _describes_model(document: dict[str, Any], file_name: str) -> bool:
    """Return whether a document is a model's config. Pipelines and schedulers name a class too."""
    if isinstance(document.get("model_type"), str):
        return True
    if not isinstance(document.get("_class_name"), str):
        return False
    from ckptscope.architectures.lookup import is_listed

    return file_name == "config.json" or is_listed(document)


def _read_model(document: dict[str, Any], reading: Reading, contents: Contents) -> None:
    from ckptscope.layouts.config_models import list_model

    contents.metadata |= document
    contents.details["architecture"] = document.get("model_type") or document.get("_class_name")
    try:
        list_model(document, contents)
    except UsageError as error:
        if not reading.settings_suffice:
            raise
        contents.partial = True
        contents.report("not-checked", f"its tensors are unknown: {error.message}", error.hint)


def _read_mmpretrain(reading: Reading, contents: Contents) -> None:
    from ckptscope.layouts.config_models import list_mmpretrain_model

    file = reading.file
    if not isinstance(file, LocalPath):
        message = f"{file} is an mmpretrain config, which runs code"
        raise UsageError(message, "download and read it first")
    if not reading.trust_config:
        message = f"{file} is an mmpretrain config, and building its model runs its code"
        raise UsageError(message, "pass --trust-config if you trust it")
    list_mmpretrain_model(file.path, contents)


LAYOUT = Config()
