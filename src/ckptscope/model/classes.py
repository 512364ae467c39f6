"""Finds a config's class in the architecture tables. Where they don't know, the answer is None.

A listing goes on without the class, whether the tables lack it or it would refuse the config.
`check` is what says which.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from ckptscope.architectures.architecture import Architecture
from ckptscope.architectures.configs import Config
from ckptscope.architectures.errors import NotKnownError, RefusedError
from ckptscope.architectures.lookup import full_config, model_class

_REMEMBERED = 16  # the saves of a run, or the files of a folder, mostly have one config
_configs: dict[str, Config | None] = {}


def class_config(stated: Mapping[str, Any]) -> Config | None:
    """Return a config as the library's class has it. The caller must not change it."""
    key = repr(stated)
    try:
        return _configs[key]
    except KeyError:
        pass
    try:
        config = full_config(stated)
    except (NotKnownError, RefusedError):
        config = None
    if len(_configs) >= _REMEMBERED:
        _configs.clear()
    _configs[key] = config
    return config


@lru_cache(maxsize=_REMEMBERED)
def built(config: Config, class_name: str | None = None) -> Architecture | None:
    """Return the model that a class makes of a config; by default, the class that it names."""
    try:
        return Architecture(config, class_name or model_class(config).name)
    except (NotKnownError, RefusedError):
        return None
