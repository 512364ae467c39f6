"""The rule on a model's folder that has kept its config, and lost all of its weights."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ckptscope.checks.loading.choice import loader_of_config
from ckptscope.checks.loading.loaders import CONFIG_FILES, Loader, usual_name
from ckptscope.core.findings import Finding
from ckptscope.core.rules import Failed, Passed, Result, rule, run_rules
from ckptscope.formats.lookalikes import known_by_path
from ckptscope.layouts.companions import UNREADABLE, Companions
from ckptscope.layouts.discovery import claims_to_be_weights
from ckptscope.layouts.names import CONFIG, TRAINER_STATE, is_named_as_index
from ckptscope.loading.runs import TRAINER_RECORD
from ckptscope.sources.location import Location

_MODULE_FILE = re.compile(r"\d+_Dense/.*")  # sentence-transformers' layers after the encoder
# What a model in a format that isn't looked for may have, as of MLX, OpenVINO or TensorRT.
_OTHER_WEIGHTS = (
    ".bin", ".npz", ".npy", ".h5", ".msgpack", ".index", ".ot", ".engine", ".metadata",
)  # fmt: skip


@dataclass(frozen=True)
class ModelFolder:
    """A folder with a loader's config.

    Attributes:
        loader: The one that the config is for.
        paths: Those of all its files, from the folder.
    """

    loader: Loader
    paths: Sequence[str]


def lost_weights(target: Location, found: Sequence[str]) -> Iterator[tuple[str, Finding, Loader]]:
    """Yield the path, the finding and the loader of each model under a target that has no weights.

    A config by itself in a subfolder may be there for any reason, so only the target itself and
    a trainer's saves count as models.

    Args:
        target: A folder.
        found: The paths of the checkpoints that were found, a trainer's state aside.
    """
    paths, _ = target.walk()
    saves = [path for path in paths if posixpath.basename(path) == TRAINER_RECORD]
    for parent in dict.fromkeys(["", *map(posixpath.dirname, saves)]):
        folder = target.child(parent) if parent else target
        prefix = posixpath.join(parent, "")
        own = [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]
        own = [path for path in own if not _MODULE_FILE.fullmatch(path)]
        if not {str(folder.child(path)) for path in own}.isdisjoint(found):
            continue
        if loader := _loader_of(folder, own):
            report = run_rules([weights_beside_config], ModelFolder(loader, own), str(folder))
            yield from ((str(folder), item, loader) for item in report.findings)


def _loader_of(folder: Location, paths: Sequence[str]) -> Loader | None:
    for name in (CONFIG_FILES[Loader.PEFT], CONFIG):
        if name not in paths:
            continue
        try:
            return loader_of_config(Companions(folder.child(name)).json(name))
        except UNREADABLE:
            return None
    return None


@rule("weights-beside-config", code="missing-file", remedy="download or save them", loading=True)
def weights_beside_config(folder: ModelFolder) -> Iterator[Result]:
    """A folder with a model's config must have weights."""
    if not (any(map(_may_hold_weights, folder.paths)) or known_by_path(list(folder.paths))):
        config = CONFIG_FILES[folder.loader]
        weights = usual_name(folder.loader, ".safetensors")
        yield Failed(f"it has its {config}, and no weights, such as {weights}")
    yield Passed()


def _may_hold_weights(path: str) -> bool:
    name = posixpath.basename(path)
    folder = posixpath.basename(posixpath.dirname(path))
    if TRAINER_STATE.fullmatch(name) or TRAINER_STATE.fullmatch(folder):
        return False
    is_of_other_format = name.lower().endswith(_OTHER_WEIGHTS)
    return is_of_other_format or claims_to_be_weights(name) or is_named_as_index(name)
