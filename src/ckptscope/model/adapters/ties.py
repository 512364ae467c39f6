"""Names a base's tied output head, and tells whether a merge can keep it tied or untie it.

A LoRA on a tied head or embedding changes only that use of the matrix. The merged model therefore
needs two matrices, and a config that no longer ties them. Whether the base ties them is for
`Model.is_head_tied` to say.
"""

import re
from collections.abc import Container, Mapping
from dataclasses import dataclass

from ckptscope.architectures.architecture import Architecture
from ckptscope.architectures.configs import named_classes
from ckptscope.architectures.errors import NotKnownError, RefusedError
from ckptscope.core.formatting import clip
from ckptscope.core.tensors import Tensor
from ckptscope.model import derive
from ckptscope.model.adapters.adapter import Adapter, AdapterFormat, TokenRows, Update
from ckptscope.model.adapters.peft_config import trained_class
from ckptscope.model.classes import built, class_config
from ckptscope.model.conventions import llama_cpp
from ckptscope.model.conventions.pytorch import TIE_SETTING
from ckptscope.model.model import Model
from ckptscope.model.names import is_output_head, is_surely_token_embedding
from ckptscope.model.settings.config import with_changes
from ckptscope.model.ties import tied_heads, with_head
from ckptscope.values.store import Store

_TASKS_WITH_HEAD = ("CAUSAL_LM", "SEQ_2_SEQ_LM")
_CLASS_WITH_HEAD = re.compile(r"LM|Generation|PreTraining")  # for a model that the tables lack


@dataclass(frozen=True)
class _KnownHead:
    """The head of a class in which `tie_word_embeddings` ties only that and its bias.

    Attributes:
        architecture: The model, with that flag set.
        head: The head's name in it.
        embedding: The embedding's.
        biases: The biases that the flag ties, each with its original.
    """

    architecture: Architecture
    head: str
    embedding: str
    biases: dict[str, str]


@dataclass(frozen=True)
class Tie:
    """An output head that is the token embedding, or that a loader may take to be.

    Attributes:
        head: The head's name. The base need not store it.
        embedding: The embedding's name in the base, or None if it can't be found.
        biases: The biases that the same flag ties, each with its original.
        is_certain: False where both are stored apart and the config leaves the flag to its default.
        obstacle: Why the two can't be untied, or None if they can.
    """

    head: str
    embedding: str | None
    biases: Mapping[str, str]
    is_certain: bool
    obstacle: str | None

    def originals(self, stored: Container[str]) -> dict[str, str]:
        """Return the head and its bias, each with the stored tensor that it is tied to."""
        if self.embedding is None:
            return {}
        biases = {name: original for name, original in self.biases.items() if original in stored}
        return {self.head: self.embedding} | biases


@dataclass(frozen=True)
class Change:
    """What an adapter does to one use of a matrix: replace it, or rows of it, and add an update."""

    replacement: Tensor | None
    token_rows: TokenRows | None
    update: Update | None


def find_tie(adapter: Adapter, base: Mapping[str, Tensor], model: Model) -> Tie | None:
    """Return the tied head of the model that an adapter was trained on, if it has one."""
    if model.is_head_tied is False:
        return None
    known = _known_head(adapter, model)
    head = _head_name(adapter, base, known)
    embedding = _embedding_name(base, known)

    if head in base:
        is_certain = model.is_head_tied or _is_stored_once(base, head, embedding)
        if not is_certain and known is None:
            return None
    else:
        is_certain = True
        if not _was_trained_with_head(adapter, head, model, known):
            return None

    if known:
        return Tie(head, embedding, known.biases, is_certain, obstacle=None)
    is_head_named = head in base or head in _changed_names(adapter)
    return Tie(head, embedding, {}, is_certain, _obstacle(adapter, model, is_head_named))


def names_by_tensor(stored: Mapping[str, Tensor], tie: Tie | None) -> dict[str, list[str]]:
    """Return all the names of each tensor that has several, under each of those names."""
    links = [(name, tensor.alias_of) for name, tensor in stored.items() if tensor.alias_of]
    if tie and tie.is_certain:
        links += tie.originals(stored).items()
    groups: dict[str, list[str]] = {}
    for name, original in links:
        joined = sorted({*groups.get(original, [original]), *groups.get(name, [name])})
        for member in joined:
            groups[member] = joined
    return groups


def are_same_change(head: Change, embedding: Change, store: Store, headers_only: bool) -> bool:
    """Return whether a head and the embedding that it is tied to are equal after their changes."""
    must_be_equal = []
    if head.replacement and embedding.replacement:
        must_be_equal.append((head.replacement, embedding.replacement))
    elif head.replacement or embedding.replacement:
        return False

    if head.token_rows and embedding.token_rows and head.token_rows.ids == embedding.token_rows.ids:
        must_be_equal.append((head.token_rows.rows, embedding.token_rows.rows))
    elif head.token_rows or embedding.token_rows:
        return False

    if head.update and embedding.update:
        is_dora = head.update.magnitude or embedding.update.magnitude
        # DoRA rescales the two along different axes.
        if is_dora or head.update.scale != embedding.update.scale:
            return False
        must_be_equal.append((head.update.down, derive.transposed(embedding.update.up)))
        must_be_equal.append((head.update.up, derive.transposed(embedding.update.down)))
    elif head.update or embedding.update:
        return False

    return headers_only or all(_have_same_bits(*pair, store) for pair in must_be_equal)


def _have_same_bits(first: Tensor, second: Tensor, store: Store) -> bool:
    from ckptscope.values.decode import open_values  # imports NumPy

    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    a = open_values(first, store)
    b = open_values(second, store)
    for start in range(0, a.size, a.step):
        stop = min(start + a.step, a.size)
        if (a.read(start, stop) != b.read(start, stop)).any():
            return False
    return True


def _is_stored_once(base: Mapping[str, Tensor], head: str, embedding: str | None) -> bool:
    """Return whether the file has the two names for the very same tensor."""
    if embedding is None:
        return False
    return (base[head].alias_of or head) == (base[embedding].alias_of or embedding)


def _known_head(adapter: Adapter, model: Model) -> _KnownHead | None:
    """Return the head of the class that was trained, if a config can untie it and nothing else."""
    stated = model.config
    tied_config = class_config(with_changes(stated, {TIE_SETTING: True}))
    untied_config = class_config(with_changes(stated, {TIE_SETTING: False}))
    if not (tied_config and untied_config):
        return None
    trained = built(tied_config, trained_class(adapter.config)) or built(tied_config)
    tied = trained and with_head(trained)
    untied = tied and built(untied_config, tied.class_name)
    if not (tied and untied) or untied.ties or untied.tensors != tied.tensors:
        return None

    biases = {name: original for name, original in tied.ties.items() if name.endswith(".bias")}
    heads = list(tied_heads(tied))
    if len(heads) != 1 or tied.ties.keys() - biases.keys() != {heads[0].head}:
        return None
    return _KnownHead(tied, heads[0].head, heads[0].embedding, biases)


def _stored_name(name: str, base: Mapping[str, Tensor], known: _KnownHead) -> str | None:
    """Return the name of the base's tensor that the loader puts in one of the model's."""
    matrices = {own: tensor.shape for own, tensor in base.items() if len(tensor.shape) == 2}
    try:
        arrived, _ = known.architecture.arrivals(matrices)
    except (NotKnownError, RefusedError):
        return None
    return arrived[name].stored[0] if name in arrived else None


def _head_name(adapter: Adapter, base: Mapping[str, Tensor], known: _KnownHead | None) -> str:
    """Return the name that the head is stored under, or would be once it is untied."""
    if known and (loaded := _stored_name(known.head, base, known)):
        return loaded
    if stored := next(filter(is_output_head, base), None):
        return stored
    if known:
        return known.head
    if adapter.format is AdapterFormat.GGUF:
        return llama_cpp.HEAD
    return next(filter(is_output_head, _changed_names(adapter)), "lm_head.weight")


def _embedding_name(base: Mapping[str, Tensor], known: _KnownHead | None) -> str | None:
    """Return the embedding that transformers ties the head to, or else the base's only one."""
    if known and (loaded := _stored_name(known.embedding, base, known)):
        return loaded
    found = [name for name in base if is_surely_token_embedding(name) and not base[name].alias_of]
    if len(found) == 1:
        return found[0]
    return None


def _was_trained_with_head(
    adapter: Adapter, head: str, model: Model, known: _KnownHead | None
) -> bool:
    """Return whether the trained model had a head. A classifier on the same base has none."""
    if head in _changed_names(adapter) or adapter.format is AdapterFormat.GGUF:
        return True
    if task := adapter.config.get("task_type"):
        return task in _TASKS_WITH_HEAD

    class_name = trained_class(adapter.config) or next(iter(named_classes(model.config)), None)
    if class_name is None:
        return known is not None or model.is_head_tied is True
    if known and model.architecture and (trained := built(known.architecture.config, class_name)):
        return any(tied_heads(trained))
    return _CLASS_WITH_HEAD.search(class_name) is not None


def _obstacle(adapter: Adapter, model: Model, is_head_named: bool) -> str | None:
    """Return why a head whose class is not known can't be untied, or None if it can."""
    if adapter.format is AdapterFormat.GGUF:  # llama.cpp uses a head wherever the file has one
        return None
    if model_type := model.config.get("model_type"):
        return f"ckptscope doesn't know how to do that in a {clip(str(model_type), 60)} model"
    if not is_head_named:
        return "the base has no config.json to give the head's name"
    return None


def _changed_names(adapter: Adapter) -> list[str]:
    modules = [*adapter.targets, *(trained.module for trained in adapter.token_rows)]
    parameters = [update.module for update in adapter.updates if update.is_parameter]
    return [*(f"{module}.weight" for module in modules), *parameters, *adapter.whole]
