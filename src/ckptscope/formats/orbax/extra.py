"""Imports the libraries of the extra `orbax`."""

from importlib import import_module
from types import ModuleType

from ckptscope.core.errors import missing_package


def import_extra(library: str, checkpoint: object) -> ModuleType:
    """Return `tensorstore` or `zstandard`, or raise UsageError with the way to install them."""
    try:
        return import_module(library)
    except ImportError:
        need = f"{checkpoint} is an Orbax checkpoint, so it needs {library} (the extra `orbax`)"
        raise missing_package(need, "tensorstore zstandard") from None
