"""Opens a target as the kind of draft that it is."""

from ckptscope.checks.loading.choice import entry_name
from ckptscope.commands.edit.draft import Draft
from ckptscope.commands.edit.folder_draft import FolderDraft
from ckptscope.commands.edit.gguf_draft import GgufDraft
from ckptscope.commands.edit.safetensors_draft import SafetensorsDraft
from ckptscope.core.errors import UsageError
from ckptscope.layouts.discovery import main_checkpoints
from ckptscope.layouts.names import extension_of, is_named_as_index
from ckptscope.loading.opening import open_undamaged
from ckptscope.loading.targets import locate
from ckptscope.sources.location import Location, PathKind
from ckptscope.sources.session import Session, Target


def open_draft(target: Target, session: Session) -> Draft:
    """Return a draft of a folder, a JSON file, a GGUF or a safetensors file.

    Raises:
        AccessError: It can't be read.
        DamageError: It is damaged.
        UsageError: It is none of those.
    """
    location, kind = locate(target, session)
    if kind is PathKind.FOLDER and not _holds_only_ggufs(location):
        return FolderDraft(location)
    if location.name.endswith(".json") and not is_named_as_index(location.name):
        return FolderDraft(location.parent, only_file=location.name)

    with open_undamaged(location, {"session": session}) as checkpoint:
        contents, files = checkpoint.contents, checkpoint.files.locations
        entry, index_name = checkpoint.location, entry_name(checkpoint)
    assert entry
    by_path = {str(file): file for file in files}
    shards = [by_path[file.path] for file in contents.files if file.path in by_path]
    if any(shard.parent != entry.parent for shard in shards) or "member" in contents.details:
        raise UsageError(f"{location} is in an archive, or in several folders", "unpack it")
    if contents.format == "gguf":
        return GgufDraft(shards)
    if contents.format == "safetensors":
        if contents.has_index:
            shards.insert(0, entry.parent.child(index_name))
        return SafetensorsDraft(shards)
    message = f"{location} is a {contents.format} file, whose metadata can't be edited"
    raise UsageError(message, "edit takes a GGUF, a safetensors file, or a model's folder")


def _holds_only_ggufs(folder: Location) -> bool:
    """Return whether a folder's model is a GGUF. llama.cpp reads none of its other files."""
    main = main_checkpoints(folder, lambda error: None)
    return bool(main) and all(extension_of(file.name) == ".gguf" for file in main)
