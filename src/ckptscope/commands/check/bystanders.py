"""Finds the files in a folder that only accompany a model, and that no flag asks about."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection

from ckptscope.checks.loading.loaders import CONFIG_FILES, Loader, file_taken, variant_of
from ckptscope.layouts.companions import UNREADABLE, Companions
from ckptscope.layouts.indexed_shards import stale_indexes
from ckptscope.layouts.names import PIPELINE_INDEX, extension_of
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.sources.location import Location

# A multimodal projector, or an importance matrix. A model's name may end in `imatrix` too.
_GGUF_COMPANION = re.compile(r"mmproj|^imatrix")


def bystanders_in(folder: Location, *loaders: Loader) -> set[str]:
    """Return the files in or below a model's folder that none of these loaders starts from.

    An optimizer's state, an ONNX export and a pipeline's text encoder are such files.
    """
    paths, _ = folder.walk()
    names_by_parent = defaultdict(set)
    for path in set(paths) - stale_indexes(folder, paths):
        name = posixpath.basename(path)
        names_by_parent[path.removesuffix(name)].add(name)

    model_folders = []
    taken = set()
    for parent, names in names_by_parent.items():
        own = {name for loader in loaders for name in _files_taken(folder, parent, names, loader)}
        if own:
            model_folders.append(parent)
            taken |= {parent + name for name in own}
    accompanying = (path for path in paths if path.startswith(tuple(model_folders)))
    return {str(folder.child(path)) for path in accompanying if path not in taken}


def is_bystander(checkpoint: Checkpoint, bystanders: set[str]) -> bool:
    """Return whether none of a checkpoint's files is one that a loader starts from."""
    manifest = checkpoint.manifest
    return ({file.path for file in manifest.files} or {manifest.path}) <= bystanders


def _files_taken(folder: Location, parent: str, names: Collection[str], loader: Loader) -> set[str]:
    """Return those of one subfolder's files that the loader would start from, in any variant."""
    if loader is Loader.LLAMA_CPP:
        ggufs = (name for name in names if extension_of(name) == ".gguf")
        return {name for name in ggufs if not _GGUF_COMPANION.search(name)}
    if loader is Loader.DIFFUSERS and PIPELINE_INDEX in names:
        return {PIPELINE_INDEX}
    config_name = CONFIG_FILES[loader]
    if config_name not in names:
        return set()
    try:
        config = Companions(folder.child(parent + config_name)).json(config_name)
    except UNREADABLE:
        config = {}  # the rules on its weights say so
    if "in_features" in config:  # a Dense module of sentence-transformers
        return set()
    taken = (file_taken(loader, names, config, variant) for variant in set(map(variant_of, names)))
    return set(filter(None, taken))
