"""File names that a loader looks for."""

import re
from typing import NamedTuple

# transformers' and diffusers', in the order that they try them. A variant may follow the stem.
_LOADED = re.compile(
    r"(model|pytorch_model|diffusion_pytorch_model|adapter_model|weights)(\.[\w-]+?)??(-\d{5}-of-\d{5,6})?"
    r"\.(safetensors|bin)(\.index(\.\w+)?\.json)?"
)


class LoaderName(NamedTuple):
    family: tuple[bool, str]  # equal for files of which a loader takes only one
    rank: tuple[bool, bool]  # the lowest is taken


def loader_name(name: str) -> LoaderName | None:
    """None for a file that no loader would pick from its folder."""
    found = _LOADED.fullmatch(name)
    if found is None:
        return None
    stem, variant, shard, extension, index, index_variant = found.groups()
    return LoaderName(
        (stem == "adapter_model", variant or index_variant or ""),
        (extension == "bin", bool(shard or index)),
    )


UNLISTED = LoaderName((True, ""), (True, True))  # sorts after every name that a loader knows
