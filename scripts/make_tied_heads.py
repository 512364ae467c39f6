"""Writes the table of output heads that transformers ties to the token embedding.

    python scripts/make_tied_heads.py

A model type is listed only if `tie_word_embeddings` does nothing but tie one head, and perhaps its
bias. Merging a LoRA into such a head may then safely set it to false.
"""

import inspect
import json
import re
from collections import defaultdict
from pathlib import Path

import transformers
from transformers.models.auto import modeling_auto

TABLE = Path(__file__).parents[1] / "src/ckptscope/model/adapters/tied_heads.json"
PLAIN_NAME = re.compile(r"[\w.]+")  # as against a pattern
EMBEDDING = re.compile(r"emb|wte|\.w\.")
BRANCH_ON_THE_FLAG = re.compile(r"if .*config\.tie_word_embeddings")


def classes_by_model_type():
    names = defaultdict(set)
    for title, mapping in vars(modeling_auto).items():
        if title.startswith("MODEL_") and title.endswith("_MAPPING_NAMES"):
            for model_type, listed in mapping.items():
                names[model_type].update([listed] if isinstance(listed, str) else listed)
    return names


def ties_of(class_names):
    """Return every tie of these classes as (copy, original), or None if they can't be trusted."""
    ties = set()
    for name in class_names:
        try:
            model_class = getattr(transformers, name)
            tied = model_class._tied_weights_keys or {}
        except (AttributeError, ImportError):
            return None
        source = inspect.getsource(inspect.getmodule(model_class))
        if not isinstance(tied, dict) or BRANCH_ON_THE_FLAG.search(source):
            return None
        ties.update(tied.items())
    return ties


def entry_for(ties):
    """Return (head, embedding, biases) where the ties are those of one head, else None."""
    if not all(PLAIN_NAME.fullmatch(name) for tie in ties for name in tie):
        return None
    biases = sorted(tie for tie in ties if tie[0].endswith(".bias"))
    weights = ties.difference(biases)
    heads = {head for head, _ in weights}
    if len(heads) != 1:
        return None
    (head,) = heads
    embeddings = sorted(embedding for _, embedding in weights)
    if EMBEDDING.search(head.removeprefix("embed_out")) or not all(
        map(EMBEDDING.search, embeddings)
    ):
        return None
    return head, tuple(embeddings), tuple(biases)


def table():
    model_types, with_head = defaultdict(list), defaultdict(set)
    for model_type, class_names in sorted(classes_by_model_type().items()):
        ties = ties_of(class_names)
        if ties and (entry := entry_for(ties)):
            model_types[entry].append(model_type)
            with_head[entry].update(name for name in class_names if ties_of([name]))
    rows = []
    for entry in sorted(model_types):
        head, embeddings, biases = entry
        rows.append(
            {
                "head": head,
                "embeddings": list(embeddings),
                "biases": dict(biases),
                "model_types": model_types[entry],
                "classes": sorted(with_head[entry]),
            }
        )
    return rows


if __name__ == "__main__":
    rows = ",\n".join(map(json.dumps, table()))
    TABLE.write_text(f"[\n{rows}\n]\n")
