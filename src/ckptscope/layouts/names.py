"""Recognises shards, indexes and the files that loaders take, by their names."""

import posixpath
import re
from typing import NamedTuple

from ckptscope.formats.declaration import ConventionName
from ckptscope.formats.registry import claimed_by_name
from ckptscope.sources.location import Location

NUMBERED = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5,6})(?P<extension>\.\w+)")
INDEX_NAME = re.compile(r".*\.(safetensors|bin|pt|pth|h5|msgpack)\.index(\.\w+)?\.json")
TRAINER_STATE = re.compile(
    r"(optimizer|scheduler|scaler|rng_state|random_states|training_args|sampler|trainer_state)"
    r"([-_.].*)?|.*_optim_states\.pt|.*\.pdopt|opt_state"
    r"|(common|distrib_optim|train_state)\.pt"  # Megatron's
    r"|(optim|extra_state)_(world_size_\d+_)?rank_?[\d*]+\.pt|data\.pt"  # verl's
)

# What transformers and diffusers look for. A variant, such as `.fp16`, may follow the stem.
_LOADED = re.compile(
    r"(model|pytorch_model|diffusion_pytorch_model|adapter_model|weights)"
    r"(\.[\w-]+?)??(-\d{5}-of-\d{5,6})?\.(safetensors|bin)(\.index(\.\w+)?\.json)?"
)
DIFFUSERS_WEIGHTS = "diffusion_pytorch_model"
PORTED_INDEXES = ("flax_model.msgpack.index.json", "tf_model.h5.index.json")
CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
PIPELINE_INDEX = "model_index.json"

# The order in which a loader looks for each form of one set of weights.
_USUAL_ORDER = ("whole", "index", "shard")
_ORDER_BY_FILE = {(DIFFUSERS_WEIGHTS, "safetensors"): ("index", "whole", "shard")}


class LoaderName(NamedTuple):
    """A file's rank among those that a loader looks for.

    Attributes:
        family: Whether it is an adapter's, and its variant. A loader takes one file of a family.
        rank: Whether it is a `.bin`, and then the place of its form. A loader takes the lowest.
    """

    family: tuple[bool, str]
    rank: tuple[bool, int]

    @property
    def is_bin(self) -> bool:
        """Whether it is torch's format, which a loader takes only if there are no safetensors."""
        return self.rank[0]

    @property
    def variant(self) -> str:
        """Its variant, such as `fp16`, which a loader takes only on request; or else empty."""
        _, variant = self.family
        return variant.removeprefix(".")


_UNLISTED = LoaderName((True, ""), (True, len(_USUAL_ORDER)))


def loader_name(name: str) -> LoaderName | None:
    """Return how loaders rank a file's name, or None if no loader looks for it."""
    found = _LOADED.fullmatch(name)
    if found is None:
        return None
    stem, variant, shard, extension, index, index_variant = found.groups()
    family = (stem == "adapter_model", variant or index_variant or "")
    form = "whole"
    if index:
        form = "index"
    elif shard:
        form = "shard"
    order = _ORDER_BY_FILE.get((stem, extension), _USUAL_ORDER)
    return LoaderName(family, rank=(extension == "bin", order.index(form)))


def loading_order(file: Location) -> LoaderName:
    """Return a key by which the file that a loader takes sorts first, and unknown names last."""
    return loader_name(file.name) or _UNLISTED


def shard_series(name: str) -> tuple[str, str, str] | None:
    """Return what a numbered shard's name shares with its series, or None for another name."""
    numbered = NUMBERED.fullmatch(name)
    if numbered is None:
        return None
    return numbered["stem"], numbered["count"], numbered["extension"]


def without_shard_number(name: str) -> str:
    """Return the name that a numbered shard's weights would have as one file; or else the name."""
    numbered = NUMBERED.fullmatch(name)
    if numbered is None:
        return name
    return numbered["stem"] + numbered["extension"]


def index_names_for(name: str) -> list[str]:
    """Return the names of an index that is saved with a shard, or in a whole file's place.

    A variant has two names: today's `model.safetensors.index.fp16.json`, and then an older one.
    """
    whole = without_shard_number(name)
    known = loader_name(whole)
    if not (known and known.variant):
        return [f"{whole}.index.json"]
    plain = whole.replace(f".{known.variant}.", ".", 1)
    return [f"{plain}.index.{known.variant}.json", f"{whole}.index.json"]


def is_named_as_index(name: str) -> bool:
    """Return whether a file that the user names is meant as an index of shards."""
    return name.endswith(".index.json") or INDEX_NAME.fullmatch(name) is not None


def is_named_as_graph(name: str) -> bool:
    """Return whether a name has the extension of an ONNX graph."""
    claimed = claimed_by_name(name)
    return claimed is not None and claimed.convention is ConventionName.ONNX


def extension_of(name: str) -> str:
    """Return a name's last extension, with its dot and in lower case."""
    return posixpath.splitext(name)[1].lower()
