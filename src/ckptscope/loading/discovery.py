"""Finds the checkpoints in a folder, and the main one among them."""

import posixpath
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from ckptscope.formats import FORMATS
from ckptscope.loading.files import OpenFiles, stem_and_extension
from ckptscope.loading.shards import INDEX_NAME, NUMBERED, read_index
from ckptscope.model.errors import AccessError, DamageError
from ckptscope.model.words import natural_order
from ckptscope.sources.location import Location
from ckptscope.sources.parallel import in_parallel

_DISTRIBUTED = re.compile(r"(__\d+)?\.metadata|.*\.distcp")
_CERTAIN = (*(ending for item in FORMATS for ending in item.extensions), ".pth.tar", ".ckpt.tar")
_WEIGHTS_BIN = re.compile(r"(?!openvino)(.*model|consolidated).*\.bin")
_PLAINLY_NOT = frozenset(
    [
        ".json",
        ".jsonl",
        ".txt",
        ".md",
        ".rst",
        ".yml",
        ".yaml",
        ".toml",
        ".cfg",
        ".ini",
        ".xml",
        ".html",
        ".csv",
        ".tsv",
        ".log",
        ".lock",
        ".pdf",
        ".py",
        ".pyc",
        ".ipynb",
        ".sh",
        ".js",
        ".c",
        ".h",
        ".cpp",
        ".so",
        ".jinja",
        ".model",
        ".vocab",
        ".tiktoken",
        ".sha256",
        ".png",
        ".jpg",
        ".jpeg",
        ".gif",
        ".webp",
        ".svg",
        ".wav",
        ".mp3",
        ".flac",
        ".ogg",
        ".mp4",
        ".npy",
        ".npz",
        ".parquet",
        ".arrow",
        ".h5",
        ".msgpack",
        ".ot",
        ".tflite",
        ".pb",
        ".ort",
        ".zip",
        ".gz",
        ".tgz",
        ".xz",
        ".zst",
        ".onnx_data",
        ".data",
        ".distcp",
        ".incomplete",
        ".partial",
    ]
)
_TRAINER_STATE = re.compile(
    r"(optimizer|scheduler|scaler|rng_state|random_states|training_args|sampler|trainer_state)"
    r"([-_.].*)?|.*_optim_states\.pt"
)


class Candidate(NamedTuple):
    location: Location
    relative: str
    certain: bool  # its name claims that it is a checkpoint


def checkpoints_in(folder: Location) -> list[Location]:
    return [found.location for found in _confirmed(_candidates(folder))]


def main_checkpoints(folder: Location) -> list[Location]:
    """One checkpoint, unless several have equal claims."""
    candidates = _candidates(folder)
    models = [item for item in candidates if not _TRAINER_STATE.fullmatch(item.location.name)]
    top_level = [item for item in models if "/" not in item.relative]
    found = _confirmed(top_level) or _confirmed(models) or _confirmed(candidates)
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
    is_named_so = name.lower().endswith(_CERTAIN) or _WEIGHTS_BIN.fullmatch(name) is not None
    return is_named_so and not _TRAINER_STATE.fullmatch(name)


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
    folder, name = posixpath.split(item.relative)
    numbered = NUMBERED.fullmatch(name)
    return folder, numbered["stem"] if numbered else stem_and_extension(
        name.partition(".index.")[0]
    )[0]


def _candidates(folder: Location) -> list[Candidate]:
    names = sorted(folder.files(), key=natural_order)
    # In a Hugging Face cache, the snapshots name the blobs. A virtual environment has .pth files.
    caches = {name.partition("snapshots/")[0] for name in names if "snapshots/" in name}
    hidden = tuple(cache + part for cache in caches for part in ("blobs/", "refs/", ".no_exist/"))
    hidden += tuple(
        name.removesuffix("pyvenv.cfg") for name in names if name.endswith("/pyvenv.cfg")
    )
    names = [name for name in names if not name.startswith(hidden)]

    claimed = shards_listed(folder, names)
    candidates, families = [], set()
    for relative in names:
        parent, name = posixpath.split(relative)
        numbered = NUMBERED.fullmatch(relative)
        is_distributed = _DISTRIBUTED.fullmatch(name)
        family = (
            (numbered["stem"], numbered["count"], numbered["extension"]) if numbered else relative
        )
        family = f"{parent}/" if is_distributed else family
        certain = bool(
            name.lower().endswith(_CERTAIN)
            or is_distributed
            or INDEX_NAME.fullmatch(name)
            or _WEIGHTS_BIN.fullmatch(name)
        )
        extension = stem_and_extension(name)[1]
        possible = extension == ".bin" or not (
            folder.remote or extension in _PLAINLY_NOT or name[0] == "."
        )
        if (
            (certain or possible)
            and relative not in claimed
            and family not in families
            and name[:2] != "._"
        ):
            families.add(family)
            candidates.append(Candidate(folder.child(relative), relative, certain))
    return candidates


def _confirmed(candidates: list[Candidate]) -> list[Candidate]:
    jobs = 8 if any(item.location.remote for item in candidates) else 1
    return [item for item, holds in in_parallel(_holds_checkpoint, candidates, jobs) if holds]


def _holds_checkpoint(candidate: Candidate) -> bool:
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
    if contents.tensors or contents.has("unsafe-pickle") or contents.format == "gguf":
        return True
    stands_in = contents.has("lfs-pointer") or contents.has("html-page")
    is_torch = contents.details.get("container") == "zip" or contents.has("truncated")
    return candidate.relative.endswith(".bin") and (
        stands_in or (is_torch and contents.format == "pytorch")
    )
