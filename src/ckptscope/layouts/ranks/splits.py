"""Joins the ranks of a tensor-parallel save, which records nothing of how it is split.

A module's name gives the axis that it would be split along. A few of its values on each rank show
whether it is split or replicated, and its shape must agree. What is left in doubt is
refused. `check` and `convert` compare the replicas in full.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby, pairwise
from math import dist, hypot, isfinite
from typing import NamedTuple

from ckptscope.core.formatting import plural, shape_text
from ckptscope.core.ranks import Replica, Tile
from ckptscope.core.tensors import Tensor
from ckptscope.formats.contents import Contents
from ckptscope.layouts.ranks import joining
from ckptscope.layouts.ranks.files import unknown_layout
from ckptscope.values.scalars import read_scalars
from ckptscope.values.store import Store

_ROWS, _COLUMNS = 0, 1
# Megatron and Meta's code always split these modules.
_ALWAYS_SPLIT = {
    **dict.fromkeys(("word_embeddings", "output_layer", "linear_qkv", "linear_fc1"), _ROWS),
    **dict.fromkeys(("tok_embeddings", "output", "wq", "wk", "wv", "w1", "w3"), _ROWS),
    **dict.fromkeys(("linear_proj", "linear_fc2", "wo", "w2"), _COLUMNS),
}
# A plan for a model of transformers may split any of these, or leave them whole.
_MAY_BE_SPLIT = {
    **dict.fromkeys(("embed_tokens", "lm_head", "q_proj", "k_proj", "v_proj"), _ROWS),
    **dict.fromkeys(("gate_proj", "up_proj"), _ROWS),
    **dict.fromkeys(("o_proj", "down_proj"), _COLUMNS),
}
_AXES = _ALWAYS_SPLIT | _MAY_BE_SPLIT
_EMBEDDINGS = ("word_embeddings", "tok_embeddings", "embed_tokens")
_HEADS = ("output_layer", "output", "lm_head")
_ATTENTION_OUTPUTS = ("linear_proj", "wo", "o_proj")
# A module that holds a gate and then its input on each rank, if it is twice as wide as the next.
_MAY_BE_GATED = {"linear_fc1": "linear_fc2"}
# Norms of queries and keys may be split with the heads, so only their values can tell.
_NEVER_SPLIT = re.compile(
    r"(.*\.)?((?![qk]_)\w*norm\.\w+|layer_norm_\w+|(position_embeddings|router)\.\w+|rope\.freqs)"
)

_SAMPLED_COLUMNS = 64
_MOST_DRIFT = 0.2  # of a sample's length; two different pieces lie 1.4 times that apart
_MERGE_IT = "merge the ranks with the code that saved them"

Pieces = Sequence[Tensor]  # one tensor, on each rank


class _Split(NamedTuple):
    """How the ranks share a tensor.

    Attributes:
        axis: Along which they hold pieces of it; None if each holds all of it.
        repeats: How many ranks in a row hold each piece, as when they outnumber the KV heads.
        is_gated: Whether each piece is a half of the gate, and then a half of its input.
    """

    axis: int | None
    repeats: int = 1
    is_gated: bool = False


_REPLICATED = _Split(None)


def join_ranks(ranks: Sequence[Mapping[str, Tensor]], merged: Contents) -> None:
    """Add the whole tensors to `merged`, given each rank's by name.

    Raises:
        DamageError: It is in doubt how one of them is split.
    """
    pieces = {name: [own[name] for own in ranks] for name in ranks[0]}
    splits = dict.fromkeys(pieces, _REPLICATED)
    if len(ranks) > 1:
        splits = _SplitFinder(pieces, merged).splits()
    for name, split in splits.items():
        if split.axis is None:
            is_known = _NEVER_SPLIT.fullmatch(name) or _module(name) in _AXES
            joining.add_replicated(name, pieces[name], merged, is_recorded=bool(is_known))
        else:
            _add_joined(name, pieces[name], split.axis, split, merged)
    _refuse_mismatched_vocabularies(merged)


class _SplitFinder:
    """Finds out how each tensor is split, from a few layers of each kind."""

    def __init__(self, pieces: Mapping[str, Pieces], merged: Contents) -> None:
        self._pieces = pieces
        self._merged = merged
        self._store = Store(merged.openers)
        self._widths = norm_widths(own[0] for own in pieces.values())

    def splits(self) -> dict[str, _Split]:
        families = defaultdict(list)
        for name in self._pieces:
            families[re.sub(r"\.\d+\.", ".*.", name)].append(name)

        splits: dict[str, _Split] = {}
        for names in families.values():
            if not self._weight_of_bias(names[0]):
                repeats = self._repeats(names)
                splits |= {name: self._split(name, repeats) for name in names}
        for name in self._pieces.keys() - splits.keys():
            of_weight = splits[self._weight_of_bias(name) or name]
            splits[name] = of_weight if of_weight.axis == _ROWS else _REPLICATED

        if all(split.axis is None for split in splits.values()):
            reason = "its ranks hold the same values, as copies of one file do"
            raise unknown_layout(self._merged, reason, "give each rank its own file")
        for name, split in splits.items():
            self._refuse_misfit(name, split)
        return {name: splits[name] for name in self._pieces}

    def _weight_of_bias(self, name: str) -> str | None:
        """Return the weight that a bias is split with. Its own values may be all zero."""
        weight = name.removesuffix(".bias") + ".weight"
        if name.endswith(".bias") and _module(name) in _AXES and weight in self._pieces:
            return weight
        return None

    def _repeats(self, names: Sequence[str]) -> int:
        """Return how many ranks in a row hold the same values of a family's tensors."""
        name = names[0]
        count = len(self._pieces[name])
        if _NEVER_SPLIT.fullmatch(name) or not self._pieces[name][0].elements:
            return count
        sampled = dict.fromkeys((name, names[len(names) // 2], names[-1]))
        samples = [list(map(self._sample, self._pieces[member])) for member in sampled]
        distinctive = [own for own in samples if all(map(_is_distinctive, own))]
        if distinctive:
            # Pieces are never alike by chance, whereas a replica may be damaged.
            return max(self._run_length(name, own) for own in distinctive)
        if _module(name) in _ALWAYS_SPLIT:
            return 1
        is_constant = all(sample == own[0] for own in samples for sample in own)
        if is_constant and _module(name) not in _AXES:
            return count
        raise self._doubt(name, "its values don't show whether it is split or replicated")

    def _run_length(self, name: str, samples: Sequence[Sequence[float]]) -> int:
        """Return the length of each run of ranks whose samples are alike."""
        lengths = [1]
        for previous, sample in pairwise(samples):
            if _are_alike(previous, sample):
                lengths[-1] += 1
            else:
                lengths.append(1)
        if len(set(lengths)) > 1:
            raise self._doubt(name, "some ranks hold the same piece of it, and others don't")
        return lengths[0]

    def _sample(self, tensor: Tensor) -> list[float]:
        """Read the start of a tensor's first row, and of its middle one."""
        if tensor.assembly or not tensor.elements or not tensor.shape:
            return read_scalars(tensor, self._store) or []
        *outer, columns = tensor.shape
        numbers = []
        for corner in dict.fromkeys([(0,) * len(outer), tuple(size // 2 for size in outer)]):
            row = tensor.narrowed(len(outer), 0, min(columns, _SAMPLED_COLUMNS))
            for axis, index in enumerate(corner):
                row = row.narrowed(axis, index, 1)
            numbers += read_scalars(row, self._store) or []
        return numbers

    def _split(self, name: str, repeats: int) -> _Split:
        pieces = self._pieces[name]
        if repeats == len(pieces):
            return _REPLICATED
        module, shape = _module(name), pieces[0].shape
        if module not in _AXES or not name.endswith(".weight") or len(shape) != 2:
            raise self._doubt(name, "it differs between the ranks, and its name gives no axis")
        axis = _AXES[module]
        if module in _EMBEDDINGS and shape[1] < max(self._widths, default=0):
            axis = _COLUMNS  # as in Llama 1 and 2
        elif self._widths and shape[1 - axis] not in self._widths:
            raise self._doubt(name, f"its shape, {shape_text(shape)}, is not of a usual split")
        return _Split(axis, repeats, self._is_gated(name))

    def _is_gated(self, name: str) -> bool:
        module = _module(name)
        if module not in _MAY_BE_GATED:
            return False
        following = self._pieces.get(name.replace(module, _MAY_BE_GATED[module]))
        rows = self._pieces[name][0].shape[:1]
        inputs = following[0].shape[1:] if following else ()
        if not inputs or rows not in (inputs, (2 * inputs[0],)):
            raise self._doubt(name, "the shapes don't show whether it holds a gate")
        return rows != inputs

    def _refuse_misfit(self, name: str, split: _Split) -> None:
        """Raise DamageError unless the pieces differ only in their length along the axis."""
        kinds = set()
        for piece in self._pieces[name]:
            kept = [size for axis, size in enumerate(piece.shape) if axis != split.axis]
            kinds.add((piece.dtype, len(piece.shape), *kept))
            if split.axis is not None and (piece.assembly or split.axis >= len(piece.shape)):
                raise self._doubt(name, "its pieces are not plain tensors with that axis")
        if len(kinds) > 1:
            raise self._doubt(name, "its shape or its dtype differs between the ranks")

    def _doubt(self, name: str, reason: str) -> Exception:
        doubt = f"nothing records how {name} is split, and {reason}"
        return unknown_layout(self._merged, doubt, _MERGE_IT)


def _is_distinctive(sample: Sequence[float]) -> bool:
    return len(set(sample)) > 2 and all(map(isfinite, sample))


def _are_alike(one: Sequence[float], other: Sequence[float]) -> bool:
    """Return whether two samples are of one replica, though its ranks may have drifted apart."""
    if len(one) != len(other):
        return False
    one, other = _centred(one), _centred(other)
    return dist(one, other) <= _MOST_DRIFT * hypot(*one)


def _centred(sample: Sequence[float]) -> list[float]:
    mean = sum(sample) / len(sample)
    return [value - mean for value in sample]


def _add_joined(name: str, pieces: Pieces, axis: int, split: _Split, merged: Contents) -> None:
    distinct = []
    for _, run in groupby(enumerate(pieces), key=lambda item: item[0] // split.repeats):
        original, *copies = (piece for _, piece in run)
        distinct.append(original)
        merged.replicas += [Replica(name, joining.file_of(own), original, own) for own in copies]
    if split.is_gated:
        gates = [piece.narrowed(0, 0, piece.shape[0] // 2) for piece in distinct]
        inputs = [own.narrowed(0, own.shape[0] // 2, own.shape[0] // 2) for own in distinct]
        distinct = gates + inputs

    corner = [0] * len(pieces[0].shape)
    tiles = []
    for piece in distinct:
        if piece.elements:
            tiles.append(Tile(tuple(corner), piece))
        corner[axis] += piece.shape[axis]
    shape = list(pieces[0].shape)
    shape[axis] = corner[axis]
    joining.add_tiled(name, pieces[0].dtype, tuple(shape), tiles, merged)


def _refuse_mismatched_vocabularies(merged: Contents) -> None:
    """Raise DamageError if the embedding and the head were joined to different vocabularies."""
    embeddings = list(filter(is_embedding, merged.tensors))
    heads = _matrices(merged.tensors, _HEADS)
    if len(embeddings) != 1 or len(heads) != 1:
        return
    rows = sorted((embeddings[0].shape[0], heads[0].shape[0]))
    if merged.details["ranks"] > 1 and rows[1] == rows[0] * merged.details["ranks"]:
        reason = f"of {embeddings[0].name} and {heads[0].name}, only one is the same on each rank"
        raise unknown_layout(merged, reason, _MERGE_IT)


def ranks_needed(tensors: Iterable[Tensor], ranks: int, widths: Mapping[int, int]) -> int:
    """Return how many ranks it takes to fill the attention, of which `ranks` gave these tensors.

    Args:
        tensors: The model's, as far as they were joined.
        ranks: How many ranks they were joined from.
        widths: The attention's width by hidden size, from a config. Else the two are equal.
    """
    for output in _matrices(tensors, _ATTENTION_OUTPUTS):
        hidden, found = output.shape
        needed, remainder = divmod(ranks * widths.get(hidden, hidden), found)
        if needed > ranks and not remainder:
            return needed
    return ranks


def report_too_narrow(merged: Contents, needed: int, unless: str) -> None:
    """Report that the shapes call for more ranks than there are files."""
    found = plural(merged.details["ranks"], "rank")
    message = f"{merged.label} has {found}, and its attention's shapes are those of {needed:,}"
    merged.report("missing-shard", message, f"copy every rank's file into one folder; {unless}")
    merged.details["ranks"] = needed
    merged.partial = True


def norm_widths(tensors: Iterable[Tensor]) -> set[int]:
    """Return the lengths of a model's norms, one of which is its hidden size."""
    norms = (tensor for tensor in tensors if "norm" in tensor.name and len(tensor.shape) == 1)
    return {norm.elements for norm in norms}


def is_embedding(tensor: Tensor) -> bool:
    """Return whether a tensor is a token embedding, by its name."""
    return bool(_matrices([tensor], _EMBEDDINGS))


def _matrices(tensors: Iterable[Tensor], modules: Sequence[str]) -> list[Tensor]:
    weights = (tensor for tensor in tensors if tensor.name.endswith(".weight") and tensor.elements)
    return [own for own in weights if len(own.shape) == 2 and _module(own.name) in modules]


def _module(name: str) -> str:
    """Return the last part of the path of a tensor's module."""
    path, _, _ = name.rpartition(".")
    return path.rpartition(".")[2]
