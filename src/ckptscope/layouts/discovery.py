"""Finds the checkpoints in a folder, and the main one among them."""

import posixpath
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from ckptscope.core.errors import AccessError, DamageError
from ckptscope.core.formatting import natural_order
from ckptscope.formats.declaration import ConventionName
from ckptscope.formats.registry import claimed_by_name, declared
from ckptscope.formats.unread import is_unread
from ckptscope.layouts.files import OpenFiles, stem_and_extension
from ckptscope.layouts.graph_data import data_named_as_weights
from ckptscope.layouts.shards import INDEX_NAME, NUMBERED, read_index
from ckptscope.sources.inputs import not_recording_inputs
from ckptscope.sources.location import Location
from ckptscope.sources.threads import in_parallel

_DISTRIBUTED = re.compile(r"(__\d+)?\.metadata|.*\.distcp")
_ARCHIVED = (".pth.tar", ".ckpt.tar")
_CACHED_REPOSITORY = re.compile(r"(.*/)?(models|datasets|spaces)--[^/]*/")
_WEIGHTS_BIN = re.compile(r"(?!openvino)(.*model|consolidated).*\.bin")
_PLAINLY_NOT = frozenset(
    {".json", ".jsonl", ".txt", ".md", ".rst", ".yml", ".yaml", ".toml", ".cfg", ".ini", ".xml",
     ".html", ".csv", ".tsv", ".log", ".lock", ".pdf", ".py", ".pyc", ".ipynb", ".sh", ".js",
     ".c", ".h", ".cpp", ".so", ".jinja", ".model", ".vocab", ".tiktoken", ".sha256", ".png",
     ".jpg", ".jpeg", ".gif", ".webp", ".svg", ".wav", ".mp3", ".flac", ".ogg", ".mp4",
     ".parquet", ".arrow", ".h5", ".msgpack", ".ot", ".tflite", ".pb", ".ort", ".zip", ".gz",
     ".tgz", ".xz", ".zst", ".onnx_data", ".data", ".distcp", ".incomplete", ".partial"}
)  # fmt: skip
TRAINER_STATE = re.compile(
    r"(optimizer|scheduler|scaler|rng_state|random_states|training_args|sampler|trainer_state)"
    r"([-_.].*)?|.*_optim_states\.pt|.*\.pdopt"
)
_TOKENIZER = re.compile(r".*(tokeni[sz]er|vocab|spiece|sentencepiece).*", re.I)


class Candidate(NamedTuple):
    location: Location
    relative: str
    certain: bool  # its name claims that it is a checkpoint


@not_recording_inputs()  # it looks inside files that prove to be none
def checkpoints_in(folder: Location, unreadable: Callable[[AccessError], None]) -> list[Location]:
    """`unreadable` is told of each subfolder that had to be passed over."""
    candidates = _candidates(folder, unreadable)
    return [found.location for found in _confirmed(candidates, with_unread=True)]


@not_recording_inputs()
def main_checkpoints(folder: Location, unreadable: Callable[[AccessError], None]) -> list[Location]:
    """One checkpoint, unless several have equal claims."""
    candidates = _candidates(folder, unreadable)
    models = [item for item in candidates if not TRAINER_STATE.fullmatch(item.location.name)]
    top_level = [item for item in models if "/" not in item.relative]
    found = _confirmed(top_level) or _confirmed(models) or _confirmed(candidates)
    found = found or _confirmed(candidates, with_unread=True)
    safetensors = {_family(item) for item in found if ".safetensors" in item.location.name}
    safe_folders = {folder for folder, _ in safetensors}

    def is_outranked(item: Candidate) -> bool:
        folder, stem = _family(item)
        if ".safetensors" in item.location.name:
            return False
        is_bin = ".bin" in item.location.name and folder in safe_folders
        return is_bin or (folder, stem) in safetensors or (folder, "model") in safetensors

    return [item.location for item in found if not is_outranked(item)]


def claims_to_be_weights(name: str) -> bool:
    is_bookkeeping = TRAINER_STATE.fullmatch(name) or INDEX_NAME.fullmatch(name)
    return _is_named_as_checkpoint(name) and not is_bookkeeping


def shards_listed(folder: Location, names: Iterable[str]) -> set[str]:
    """The files that the indexes among these names refer to."""
    claimed: set[str] = set()
    for name in filter(INDEX_NAME.fullmatch, names):
        with suppress(AccessError, DamageError):
            shards = set(read_index(folder.child(name)).weight_map.values())
            claimed |= {
                posixpath.normpath(posixpath.join(posixpath.dirname(name), shard))
                for shard in shards
            }
    return claimed


def _family(item: Candidate) -> tuple[str, str]:
    """Its folder, and its name without shard numbers and extensions."""
    folder, name = posixpath.split(item.relative)
    if numbered := NUMBERED.fullmatch(name):
        return folder, numbered["stem"]
    return folder, stem_and_extension(name.partition(".index.")[0])[0]


def _candidates(folder: Location, unreadable: Callable[[AccessError], None]) -> list[Candidate]:
    """One file of each checkpoint that there may be."""
    listed, errors = folder.walk()
    for error in errors:
        unreadable(error)
    names = _without_machinery(sorted(listed, key=natural_order))
    claimed = shards_listed(folder, names) | data_named_as_weights(folder, names)
    candidates: dict[object, Candidate] = {}
    for relative in names:
        name = posixpath.basename(relative)
        if relative in claimed or name.startswith("._"):
            continue
        certain = _is_named_as_checkpoint(name)
        if certain or _may_be_checkpoint(name, folder.remote):
            candidates.setdefault(
                _whole_of(relative), Candidate(folder.child(relative), relative, certain)
            )
    return list(candidates.values())


def _without_machinery(names: list[str]) -> list[str]:
    """Leaves out a hub cache's blobs, an unpacked archive's storages, and virtual environments."""
    caches = {name.partition("snapshots/")[0] for name in names if "snapshots/" in name}
    hidden = [cache + part for cache in caches for part in ("blobs/", "refs/", ".no_exist/")]
    hidden += [name.removesuffix("pyvenv.cfg") for name in names if name.endswith("/pyvenv.cfg")]
    roots = {found[1] or "" for found in map(_CACHED_REPOSITORY.fullmatch, caches) if found}
    hidden += [root + part for root in roots for part in ("blobs/", ".locks/")]
    unpacked = [name.removesuffix("data.pkl") for name in names if f"/{name}".endswith("/data.pkl")]
    hidden += [
        folder + "data/" for folder in unpacked if any(folder + "data/" + n in names for n in "01")
    ]
    prefixes = tuple(hidden)
    return [name for name in names if not name.startswith(prefixes)]


def _is_named_as_checkpoint(name: str) -> bool:
    patterns = (_WEIGHTS_BIN, _DISTRIBUTED, INDEX_NAME)
    if claimed := claimed_by_name(name):
        return claimed.found_in_folders
    return name.lower().endswith(_ARCHIVED) or any(pattern.fullmatch(name) for pattern in patterns)


def _may_be_checkpoint(name: str, remote: bool) -> bool:
    """Whether it is worth a look inside, which for a remote file costs a request."""
    extension = stem_and_extension(name)[1]
    if claimed_by_name(name):
        return False  # its format isn't looked for in folders
    return extension == ".bin" or not (remote or extension in _PLAINLY_NOT or name[0] == ".")


def _whole_of(relative: str) -> object:
    """Equal for all the parts of one checkpoint."""
    parent, name = posixpath.split(relative)
    if _DISTRIBUTED.fullmatch(name):
        return f"{parent}/"
    numbered = NUMBERED.fullmatch(relative)
    return numbered.group("stem", "count", "extension") if numbered else relative


def _confirmed(candidates: list[Candidate], with_unread: bool = False) -> list[Candidate]:
    """`with_unread` takes in the files that hold only data that we can't read."""
    jobs = 8 if any(item.location.remote for item in candidates) else 1
    is_confirmed = partial(_holds_checkpoint, with_unread=with_unread)
    return [item for item, holds in in_parallel(is_confirmed, candidates, jobs) if holds]


def _holds_checkpoint(candidate: Candidate, with_unread: bool) -> bool:
    """Where the name says nothing, only the contents can."""
    if candidate.certain:
        return True
    files = OpenFiles()
    try:
        contents = files.read(candidate.location)
    except AccessError:
        return candidate.relative.endswith(".bin")
    finally:
        files.close()
    found = declared(contents.format)
    if not found.found_in_folders:
        return False
    has_read_tensors = not all(map(is_unread, contents.tensors))
    if (
        has_read_tensors
        or contents.has("unsafe-pickle")
        or found.convention is ConventionName.LLAMA_CPP
    ):
        return True
    if contents.tensors:  # a pickled tokenizer holds its own model as raw bytes
        return with_unread and not _TOKENIZER.fullmatch(candidate.location.name)
    stands_in = contents.has("lfs-pointer") or contents.has("html-page")
    is_torch = contents.details.get("container") == "zip" or contents.has("truncated")
    return candidate.relative.endswith(".bin") and (
        stands_in or (is_torch and found.holds_trainer_state)
    )
