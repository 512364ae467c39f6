"""The names that models go by in a hub cache and in an Ollama store, whose paths are hashes."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from ckptscope.core.errors import AccessError
from ckptscope.layouts.companions import UNREADABLE, Companions
from ckptscope.sources.local import LocalPath
from ckptscope.sources.location import Location

_CACHED = r"(?:^|/)models--(?P<repository>[^/]+)/snapshots/[^/]+/(?P<file>.+)"
_OLLAMA_DEFAULTS = r"^registry\.ollama\.ai/(library/)?"
_MOST_MANIFESTS = 10_000


def real_names(locations: Sequence[Location]) -> dict[str, str]:
    """By path, for the files that lie in such a store."""
    blobs = [item for item in locations if item.name.startswith("sha256-") and not item.remote]
    tags = {
        digest: names
        for folder in {blob.parent for blob in blobs}
        for digest, names in _ollama_tags(folder).items()
    }
    names = {str(blob): ", ".join(tags[blob.name]) for blob in blobs if blob.name in tags}
    for location in (item for item in locations if "models--" in str(item)):
        if cached := re.search(_CACHED, str(location).replace(os.sep, "/")):
            names[str(location)] = f"{cached['repository'].replace('--', '/')}/{cached['file']}"
    return names


def _ollama_tags(blobs: Location) -> dict[str, list[str]]:
    """By a blob's name, the models that use it. Each has a manifest, at `host/owner/name/tag`."""
    folder = LocalPath(os.path.join(os.path.dirname(os.path.abspath(blobs)), "manifests"))
    tags: dict[str, list[str]] = defaultdict(list)
    with suppress(AccessError):
        for path in sorted(folder.walk()[0])[:_MOST_MANIFESTS]:
            model, _, tag = re.sub(_OLLAMA_DEFAULTS, "", path).rpartition("/")
            try:
                layers = Companions(folder.child(path)).json(tag).get("layers")
            except UNREADABLE:
                continue  # its blobs go by their paths
            for layer in layers if isinstance(layers, list) else ():
                if isinstance(layer, dict):
                    tags[str(layer.get("digest")).replace(":", "-")].append(f"{model}:{tag}")
    return tags
