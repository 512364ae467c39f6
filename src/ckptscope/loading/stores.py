"""Finds the names that models go by in a hub cache or an Ollama store, whose paths are hashes."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence

from ckptscope.core.errors import AccessError
from ckptscope.layouts.companions import UNREADABLE, Companions
from ckptscope.sources.local import LocalPath
from ckptscope.sources.location import Location

# These are compiled on first use, since few listings need them.
_IN_HUB_CACHE = r"(?:^|/)models--(?P<repository>[^/]+)/snapshots/[^/]+/(?P<file>.+)"
_OLLAMA_DEFAULTS = r"^registry\.ollama\.ai/(library/)?"
_MOST_MANIFESTS = 10_000


def real_names(files: Sequence[Location]) -> dict[str, str]:
    """Return, by path, the name of each of these files that is in such a store."""
    return _ollama_names(files) | _hub_cache_names(files)


def _hub_cache_names(files: Sequence[Location]) -> dict[str, str]:
    """Name each file of a hub cache as `owner/repository/file`."""
    names = {}
    for path in map(str, files):
        if "models--" not in path:
            continue
        cached = re.search(_IN_HUB_CACHE, path.replace(os.sep, "/"))
        if cached:
            repository = cached["repository"].replace("--", "/")
            names[path] = f"{repository}/{cached['file']}"
    return names


def _ollama_names(files: Sequence[Location]) -> dict[str, str]:
    """Name each of Ollama's blobs after the models that use it."""
    blobs = [file for file in files if file.name.startswith("sha256-") and not file.remote]
    models: dict[str, list[str]] = {}
    for folder in {blob.parent for blob in blobs}:
        models |= _models_by_blob(folder)
    return {str(blob): ", ".join(models[blob.name]) for blob in blobs if blob.name in models}


def _models_by_blob(blobs_folder: Location) -> dict[str, list[str]]:
    """Return the models that use each blob. A model's manifest is at `host/owner/name/tag`."""
    store = os.path.dirname(os.path.abspath(blobs_folder))
    manifests = LocalPath(os.path.join(store, "manifests"))
    try:
        paths, _ = manifests.walk()
    except AccessError:
        return {}
    models = defaultdict(list)
    for path in sorted(paths)[:_MOST_MANIFESTS]:
        model, _, tag = re.sub(_OLLAMA_DEFAULTS, "", path).rpartition("/")
        for blob in _blobs_in(manifests.child(path)):
            models[blob].append(f"{model}:{tag}")
    return models


def _blobs_in(manifest: Location) -> list[str]:
    """Return the file names of the layers that one of Ollama's manifests lists."""
    try:
        layers = Companions(manifest).json(manifest.name).get("layers")
    except UNREADABLE:
        return []  # its blobs go by their paths
    if not isinstance(layers, list):
        return []
    digests = [str(layer.get("digest")) for layer in layers if isinstance(layer, dict)]
    return [digest.replace(":", "-") for digest in digests]
