"""Finds the checkpoints in a folder, and the main one among them."""

import posixpath
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from ckptscope.core.errors import AccessError
from ckptscope.core.formatting import natural_order
from ckptscope.formats.contents import Contents
from ckptscope.formats.declaration import ConventionName
from ckptscope.formats.orbax.format import UNFINISHED
from ckptscope.formats.registry import claimed_by_name, declared
from ckptscope.formats.unread import is_unread
from ckptscope.layouts.files import REMOTE_READS, read_headers
from ckptscope.layouts.names import INDEX_NAME, NUMBERED, TRAINER_STATE, extension_of
from ckptscope.layouts.pointers import pointers_in
from ckptscope.layouts.registry import layouts, place_of
from ckptscope.sources.inputs import not_recording_inputs
from ckptscope.sources.location import Location
from ckptscope.sources.threads import in_parallel

_ARCHIVED = (".pth.tar", ".ckpt.tar")
_CACHED_REPOSITORY = re.compile(r"(?P<cache>.*/)?(models|datasets|spaces)--[^/]*/")
_WEIGHTS_BIN = re.compile(r"(?!openvino)(.*model|consolidated).*\.bin")
_TOKENIZER = re.compile(r".*(tokeni[sz]er|vocab|spiece|sentencepiece).*", re.I)
_OTHER_EXTENSIONS = frozenset(
    {".json", ".jsonl", ".txt", ".md", ".rst", ".yml", ".yaml", ".toml", ".cfg", ".ini", ".xml",
     ".html", ".csv", ".tsv", ".log", ".lock", ".pdf", ".py", ".pyc", ".ipynb", ".sh", ".js",
     ".c", ".h", ".cpp", ".so", ".jinja", ".model", ".vocab", ".tiktoken", ".sha256", ".png",
     ".jpg", ".jpeg", ".gif", ".webp", ".svg", ".wav", ".mp3", ".flac", ".ogg", ".mp4",
     ".parquet", ".arrow", ".ot", ".pb", ".ort", ".pte", ".zip", ".gz",
     ".tgz", ".xz", ".zst", ".onnx_data", ".data", ".distcp", ".incomplete", ".partial"}
)  # fmt: skip

# Called for each subfolder that is skipped because it can't be read.
OnUnreadable = Callable[[AccessError], None]


class _Suspect(NamedTuple):
    """A file that may stand for a checkpoint."""

    location: Location
    path: str  # from the folder that is searched
    is_named_as_checkpoint: bool


@not_recording_inputs()  # it looks inside files that turn out not to be inputs
def checkpoints_in(folder: Location, on_unreadable: OnUnreadable) -> list[Location]:
    """Return one file of each checkpoint under a folder, in natural order."""
    suspects = _suspects_in(folder, on_unreadable)
    return [found.location for found in _confirm(suspects, with_unread=True)]


@not_recording_inputs()
def main_checkpoints(folder: Location, on_unreadable: OnUnreadable) -> list[Location]:
    """Return one file of a folder's main checkpoint, or of each of several that rank equally."""
    suspects = _suspects_in(folder, on_unreadable)
    finished = [item for item in suspects if UNFINISHED not in item.path]
    models = [item for item in finished if not is_trainer_state(item.location)]
    found = (
        _nearest([item for item in models if not _is_second_choice(item)])
        or _nearest([item for item in models if _is_second_choice(item)])
        or _confirm(suspects)
        or _confirm(suspects, with_unread=True)
    )
    return [item.location for item in _latest(folder, _preferring_safetensors(found))]


def has_several_checkpoints(folder: Location) -> bool:
    """Return whether a folder seems to hold more than one checkpoint, by its files' names."""
    suspects = _suspects_in(folder, lambda error: None)
    return sum(suspect.is_named_as_checkpoint for suspect in suspects) > 1


def _nearest(suspects: list[_Suspect]) -> list[_Suspect]:
    """Return the real checkpoints at a folder's top, or else those in its subfolders."""
    top_level = [item for item in suspects if "/" not in item.path]
    return _confirm(top_level) or _confirm(suspects)


def _is_second_choice(suspect: _Suspect) -> bool:
    claimed = claimed_by_name(suspect.path.removesuffix(".index.json"))
    return claimed is not None and claimed.is_second_choice


def is_trainer_state(file: Location) -> bool:
    """Return whether a checkpoint that a search found is named as an optimizer's, or the like."""
    return TRAINER_STATE.fullmatch(place_of(file).name) is not None


def claims_to_be_weights(name: str) -> bool:
    """Return whether a file's name says that it holds a model's weights."""
    if TRAINER_STATE.fullmatch(name) or INDEX_NAME.fullmatch(name):
        return False
    return _is_named_as_checkpoint(name)


def _suspects_in(folder: Location, on_unreadable: OnUnreadable) -> list[_Suspect]:
    """Return one file of each checkpoint that a folder may hold, judging mostly by names."""
    listed, errors = folder.walk()
    for error in errors:
        on_unreadable(error)
    paths = _without_internal_files(sorted(listed, key=natural_order))
    for layout in layouts(paths):
        secondary = layout.secondary_files(folder, paths)
        if secondary:
            paths = [path for path in paths if path not in secondary]

    suspects = []
    for path in paths:
        name = posixpath.basename(path)
        is_named = _is_named_as_checkpoint(name)
        if is_named or _is_worth_a_look(name, folder.remote):
            suspects.append(_Suspect(folder.child(path), path, is_named))
    return suspects


def _without_internal_files(paths: list[str]) -> list[str]:
    """Leave out the files of hub caches, virtual environments, unpacked archives and macOS."""
    environments = [
        path.removesuffix("pyvenv.cfg") for path in paths if path.endswith("/pyvenv.cfg")
    ]
    hidden = (*environments, *_hub_cache_folders(paths), *_storage_folders(paths))
    visible = [path for path in paths if not path.startswith(hidden)]
    return [path for path in visible if not posixpath.basename(path).startswith("._")]


def _hub_cache_folders(paths: Iterable[str]) -> list[str]:
    """Return the folders in which a hub cache keeps its blobs and its bookkeeping."""
    repositories = {path.partition("snapshots/")[0] for path in paths if "snapshots/" in path}
    folders = []
    for repository in repositories:
        folders += [repository + name for name in ("blobs/", "refs/", ".no_exist/")]
        in_cache = _CACHED_REPOSITORY.fullmatch(repository)
        if in_cache:
            cache = in_cache["cache"] or ""
            folders += [cache + name for name in ("blobs/", ".locks/")]
    return folders


def _storage_folders(paths: Sequence[str]) -> list[str]:
    """Return the folders that hold the storages of a PyTorch archive that was unpacked."""
    folders = []
    for path in paths:
        if path != "data.pkl" and not path.endswith("/data.pkl"):
            continue
        storages = path.removesuffix(".pkl") + "/"
        if storages + "0" in paths or storages + "1" in paths:
            folders.append(storages)
    return folders


def _is_named_as_checkpoint(name: str) -> bool:
    claimed = claimed_by_name(name)
    if claimed:
        return claimed.found_in_folders and claimed.is_named_by(name)
    if name.lower().endswith(_ARCHIVED) or _WEIGHTS_BIN.fullmatch(name):
        return True
    return any(layout.claims_name(name) for layout in layouts([name]))


def _is_worth_a_look(name: str, is_remote: bool) -> bool:
    """Return whether to look inside a file whose name doesn't say that it is a checkpoint."""
    if claimed := claimed_by_name(name):
        return claimed.found_in_folders
    extension = extension_of(name)
    if extension == ".bin":
        return True
    if is_remote:
        return False  # each look costs a request
    return extension not in _OTHER_EXTENSIONS and not name.startswith(".")


def _confirm(suspects: list[_Suspect], with_unread: bool = False) -> list[_Suspect]:
    """Return the real checkpoints. `with_unread` includes those whose data we can't read."""
    jobs = 1
    if any(item.location.remote for item in suspects):
        jobs = REMOTE_READS
    test = partial(_holds_checkpoint, with_unread=with_unread)
    return [item for item, holds in in_parallel(test, suspects, jobs) if holds]


def _holds_checkpoint(suspect: _Suspect, with_unread: bool) -> bool:
    """Return whether a file is a checkpoint, by its name or else by its contents."""
    if suspect.is_named_as_checkpoint:
        return True
    is_bin = suspect.path.endswith(".bin")
    try:
        contents = read_headers(suspect.location)
    except AccessError:
        return is_bin

    file_format = declared(contents.format)
    if not file_format.found_in_folders:
        return False
    if file_format.convention is ConventionName.LLAMA_CPP:  # it may hold only a vocabulary
        return True
    has_read_tensors = not all(map(is_unread, contents.tensors))
    if has_read_tensors or contents.has("unsafe-pickle"):
        return True
    if contents.tensors:  # a pickled tokenizer holds its own model as raw bytes
        return with_unread and not _TOKENIZER.fullmatch(suspect.location.name)
    if file_format is claimed_by_name(suspect.path):  # such as a `.h5` that is cut
        return contents.has("truncated")
    return is_bin and _is_failed_checkpoint(contents)


def _is_failed_checkpoint(contents: Contents) -> bool:
    """Return whether a file with no tensors stands in for a checkpoint, or was meant as one."""
    if contents.has("lfs-pointer") or contents.has("html-page"):
        return True
    is_from_torch = contents.details.get("container") == "zip" or contents.has("truncated")
    return is_from_torch and declared(contents.format).holds_trainer_state


def _preferring_safetensors(found: Sequence[_Suspect]) -> list[_Suspect]:
    """Leave out each checkpoint that is likely a copy, in another format, of a safetensors one."""
    safetensors = {_family(item) for item in found if ".safetensors" in item.location.name}
    folders = {folder for folder, _ in safetensors}

    def is_outranked(item: _Suspect) -> bool:
        name = item.location.name
        if ".safetensors" in name:
            return False
        folder, stem = _family(item)
        if ".bin" in name and folder in folders:
            return True
        return (folder, stem) in safetensors or (folder, "model") in safetensors

    return [item for item in found if not is_outranked(item)]


def _latest(folder: Location, found: Sequence[_Suspect]) -> Sequence[_Suspect]:
    """Return the saves in the subfolder that a trainer's pointer names, or else all of them."""
    if len(found) < 2 or not all("/" in item.path for item in found):
        return found
    for pointer in pointers_in(folder):
        if named := [item for item in found if pointer.leads_to(item.path)]:
            return named
    return found


def _family(item: _Suspect) -> tuple[str, str]:
    """Return a file's folder, and its name without shard numbers and extensions."""
    folder, name = posixpath.split(item.path)
    numbered = NUMBERED.fullmatch(name)
    if numbered:
        return folder, numbered["stem"]
    indexed_name, _, _ = name.partition(".index.")
    stem, _ = posixpath.splitext(indexed_name)
    return folder, stem
