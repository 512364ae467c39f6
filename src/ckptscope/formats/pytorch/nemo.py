"""NVIDIA NeMo's `.nemo`: a tar of a config, weights and artifacts."""

import re
from typing import Any

import yaml

from ckptscope.core.errors import malformed, over_limit
from ckptscope.formats.contents import Contents
from ckptscope.formats.jsontext import bounded, json_object
from ckptscope.sources.base import Source

_WEIGHTS = re.compile(r"(?:(.*)/)?model_weights(\.ckpt|/\.metadata)")
_LARGEST_CONFIG = 1 << 20  # YAML is slow to parse


def weight_members(members: dict[str, Source]) -> dict[str, str]:
    """Each member that holds weights, and its prefix: its rank, if there are several."""
    found = [match for name in members if (match := _WEIGHTS.fullmatch(name))]
    return {match[0]: (match[1] or "") if len(found) > 1 else "" for match in found}


def read_artifacts(members: dict[str, Source], contents: Contents) -> None:
    contents.details["container"] = "nemo"
    for name, source in members.items():
        with contents.surviving_damage():
            if name.rpartition("/")[2] == "model_config.yaml":
                config = contents.metadata["config"] = yaml_document(source.read_all(), source)
                if isinstance(config, dict) and isinstance(config.get("target"), str):
                    contents.details["architecture"] = config["target"].rpartition(".")[2]
            elif name.endswith("speakers.json"):
                contents.metadata["speakers"] = _speakers(source)


def _speakers(source: Source) -> Any:
    """A list of names, or a map from names to numbers."""
    return bounded(json_object(b'{"":' + source.read_all() + b"}", source)[""], source)


def yaml_document(data: bytes, where: object) -> Any:
    class Inert(yaml.SafeLoader):
        def flatten_mapping(self, node: yaml.MappingNode) -> None:
            """Merges can multiply a document while it loads, so `<<` stays a key."""
            for key, _ in node.value:
                if key.tag.endswith(":merge"):
                    key.tag = "tag:yaml.org,2002:str"

    Inert.add_multi_constructor("", lambda loader, tag, node: f"<{tag}>")
    if len(data) > _LARGEST_CONFIG:
        return f"<{len(data):,} bytes of YAML>"
    try:
        return bounded(yaml.load(data, Inert), where)
    except RecursionError:
        raise over_limit(where, "its YAML nests too deeply") from None
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError, OverflowError):
        raise malformed(where, "its YAML is not valid") from None
