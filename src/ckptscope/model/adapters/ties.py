"""Finds a base's tied output head, which a merge may have to untie.

A LoRA on a tied head or embedding changes only that use of the matrix. The merged model therefore
needs two matrices, and a config that no longer ties them.
"""

import json
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ckptscope.core.formatting import clip
from ckptscope.core.tensors import Tensor
from ckptscope.model import derive
from ckptscope.model.adapters.adapter import Adapter, AdapterFormat, Update
from ckptscope.model.adapters.placing import respelled
from ckptscope.model.conventions.pytorch import TIE_SETTING
from ckptscope.model.model import Model
from ckptscope.model.names import is_output_head, is_surely_token_embedding
from ckptscope.model.quantization.weight import table_in
from ckptscope.values.store import Store

_TASKS_WITH_HEAD = ("CAUSAL_LM", "SEQ_2_SEQ_LM")
_CLASS_WITH_HEAD = re.compile(r"LM|Generation|PreTraining")  # for a model that the table lacks


class KnownHead(NamedTuple):
    """A row of `tied_heads.json`, which `scripts/make_tied_heads.py` writes from transformers."""

    head: str
    embeddings: list[str]  # the name differs from class to class
    biases: dict[str, str]
    model_types: list[str]
    classes: list[str]  # those of these model types that have the head


class Tie(NamedTuple):
    """An output head that is the token embedding, or that a loader may take to be.

    Attributes:
        head: The head's name. The base need not store it.
        embedding: The embedding's name in the base, or None if it can't be found.
        biases: The biases that the same flag ties, each with its original.
        is_certain: False where both are stored and the config leaves the flag to its default.
        obstacle: Why the two can't be untied, or None if they can.
    """

    head: str
    embedding: str | None
    biases: Mapping[str, str]
    is_certain: bool
    obstacle: str | None


def find_tie(adapter: Adapter, base: Mapping[str, Tensor], model: Model) -> Tie | None:
    """Return the tied head of the model that an adapter was trained on, if it has one."""
    config = model.config
    flag = model.is_head_tied
    known = _known_heads().get(str(config.get("model_type")))
    head, embedding = _head_in(base, known, adapter), _embedding_in(base, known)
    if head not in base:
        is_tied = flag is not False and _has_head(adapter, head, config, known)
        is_certain = True
    else:
        is_certain = flag is True or _are_one_tensor(base, head, embedding)
        is_tied = flag is not False and (is_certain or known is not None)
    if not is_tied:
        return None
    if known:
        return Tie(head, embedding, known.biases, is_certain, None)
    is_head_named = head in base or head in _changed_names(adapter)
    return Tie(head, embedding, {}, is_certain, _obstacle(adapter, config, is_head_named))


def mirrored_halves(head: Update | None, embedding: Update | None) -> list[tuple[Tensor, Tensor]]:
    """Return the halves that must be equal for two updates to be one; none if they can't be."""
    if head is None or embedding is None or head.scale != embedding.scale:
        return []
    if head.magnitude or embedding.magnitude:  # DoRA rescales the two along different axes
        return []
    return [
        (head.down, derive.transposed(embedding.up)),
        (head.up, derive.transposed(embedding.down)),
    ]


def are_equal(first: Tensor, second: Tensor, store: Store) -> bool:
    """Read two of an adapter's tensors as far as it takes to tell whether they are equal."""
    from ckptscope.values.decode import open_values

    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    a, b = open_values(first, store), open_values(second, store)
    for start in range(0, a.size, a.step):
        stop = min(start + a.step, a.size)
        if (a.read(start, stop) != b.read(start, stop)).any():
            return False
    return True


def _are_one_tensor(base: Mapping[str, Tensor], first: str, second: str | None) -> bool:
    """Return whether the base stores two names as the very same tensor."""
    if second is None or first not in base or second not in base:
        return False
    return (base[first].alias_of or first) == (base[second].alias_of or second)


@cache
def _known_heads() -> dict[str, KnownHead]:
    rows = json.loads(Path(__file__).with_name("tied_heads.json").read_text())
    return {model_type: KnownHead(**row) for row in rows for model_type in row["model_types"]}


def _head_in(base: Mapping[str, Tensor], known: KnownHead | None, adapter: Adapter) -> str:
    if known and known.head in base:
        return known.head
    if stored := next(filter(is_output_head, base), None):
        return stored
    if known:
        return known.head
    if adapter.convention is AdapterFormat.GGUF:
        return "output.weight"
    return next(filter(is_output_head, _changed_names(adapter)), "lm_head.weight")


def _embedding_in(base: Mapping[str, Tensor], known: KnownHead | None) -> str | None:
    for name in known.embeddings if known else ():
        without_outer_level = name.partition(".")[2]  # as a model without a head saves it
        for spelling in (*respelled(name), without_outer_level):
            if spelling in base:
                return spelling
    found = [name for name in base if is_surely_token_embedding(name) and not base[name].alias_of]
    return found[0] if len(found) == 1 else None


def _has_head(
    adapter: Adapter, head: str, config: Mapping[str, Any], known: KnownHead | None
) -> bool:
    """Return whether the trained model had a head. A classifier on the same base has none."""
    if head in _changed_names(adapter) or adapter.convention is AdapterFormat.GGUF:
        return True
    if task := adapter.config.get("task_type"):
        return task in _TASKS_WITH_HEAD
    trained_as = table_in(adapter.config, "auto_mapping").get("base_model_class")
    classes = [trained_as] if trained_as else config.get("architectures")
    if not isinstance(classes, list) or not classes:
        return known is not None or config.get(TIE_SETTING) is True
    if known and "auto_map" not in config:
        return classes[0] in known.classes
    return _CLASS_WITH_HEAD.search(str(classes[0])) is not None


def _obstacle(adapter: Adapter, config: Mapping[str, Any], is_head_named: bool) -> str | None:
    """Return why a head that the table lacks can't be untied, or None if it can."""
    if adapter.convention is AdapterFormat.GGUF:  # llama.cpp uses a head wherever the file has one
        return None
    if model_type := config.get("model_type"):
        return f"ckptscope doesn't know how to untie that of a {clip(str(model_type), 60)} model"
    return None if is_head_named else "the base has no config.json to give the head's name"


def _changed_names(adapter: Adapter) -> list[str]:
    return [*(f"{module}.weight" for module in adapter.targets), *adapter.whole]
