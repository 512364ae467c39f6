"""Finds the weights, the config and the speakers in NVIDIA NeMo's `.nemo`, which is a tar."""

import re
from typing import Any

import yaml

from ckptscope.core.errors import malformed, over_limit
from ckptscope.formats.contents import Contents
from ckptscope.formats.jsontext import bounded, json_value
from ckptscope.formats.pytorch import NEMO_WEIGHTS
from ckptscope.sources.base import Source

_WEIGHTS = re.compile(NEMO_WEIGHTS)
_LARGEST_CONFIG = 1 << 20  # YAML is slow to parse


def weight_members(members: dict[str, Source]) -> dict[str, str]:
    """Return each member that holds weights, with its prefix: its rank, if there are several."""
    prefixes = {}
    for name in members:
        found = _WEIGHTS.fullmatch(name)
        if found:
            prefixes[name] = found[1] or ""
    if len(prefixes) == 1:
        return dict.fromkeys(prefixes, "")
    return prefixes


def read_artifacts(members: dict[str, Source], contents: Contents) -> None:
    """Add the config and the speakers to the metadata."""
    contents.details["container"] = "nemo"
    for name, source in members.items():
        with contents.surviving_damage():
            if name.rpartition("/")[2] == "model_config.yaml":
                _read_config(source, contents)
            elif name.endswith("speakers.json"):
                contents.metadata["speakers"] = _read_speakers(source)


def _read_config(source: Source, contents: Contents) -> None:
    config = yaml_document(source.read_all(), source)
    contents.metadata["config"] = config
    if isinstance(config, dict) and isinstance(config.get("target"), str):
        contents.details["architecture"] = config["target"].rpartition(".")[2]


def _read_speakers(source: Source) -> Any:
    """Return a list of names, or a map from names to numbers."""
    return bounded(json_value(source.read_all(), source), source)


class _InertLoader(yaml.SafeLoader):
    """A loader that shows unknown tags by name, and merges nothing."""

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Keep `<<` as a key, since merges can multiply a document while it loads."""
        for key, _ in node.value:
            if key.tag.endswith(":merge"):
                key.tag = "tag:yaml.org,2002:str"


_InertLoader.add_multi_constructor("", lambda loader, tag, node: f"<{tag}>")


def yaml_document(data: bytes, where: object) -> Any:
    """Parse YAML as plain data, and raise DamageError where it is not valid.

    A very large document is only described.
    """
    if len(data) > _LARGEST_CONFIG:
        return f"<{len(data):,} bytes of YAML>"
    try:
        return bounded(yaml.load(data, _InertLoader), where)
    except RecursionError:
        raise over_limit(where, "its YAML nests too deeply") from None
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError, OverflowError):
        raise malformed(where, "its YAML is not valid") from None
