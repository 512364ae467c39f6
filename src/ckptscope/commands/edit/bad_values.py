"""Refuses the values that a loader is certain to refuse, and for which `check` has no error.

`check` sees only a file, which may be meant for a later loader or for other code. An edit also
knows which value has just changed.
"""

import re

from ckptscope.architectures import tables
from ckptscope.architectures.lookup import is_listed
from ckptscope.commands.check.results import Check
from ckptscope.commands.edit.draft import Draft
from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import clip
from ckptscope.layouts.companions import Companions
from ckptscope.layouts.names import CONFIG, PIPELINE_INDEX
from ckptscope.model.settings.gguf import ARCHITECTURE
from ckptscope.sources.overlay import NewFiles, Overlay

_QUERY_WEIGHT = re.compile(r"blk\.\d+\.attn_(q|qkv)\.weight")


def refuse_zero_heads(draft: Draft, after: Check) -> None:
    """Raise UsageError if a GGUF with attention would have no heads. A Mamba rightly has none."""
    zeroed = {change.key for change in draft.changes if change.new == 0}
    for checked in after.checkpoints:
        manifest = checked.manifest
        key = f"{manifest.metadata.get(ARCHITECTURE)}.attention.head_count"
        has_attention = any(_QUERY_WEIGHT.fullmatch(tensor.name) for tensor in manifest.tensors)
        if key in zeroed and has_attention:
            message = f"{key} can't be 0, since {draft.target} has attention weights"
            raise UsageError(message, "give the number of its attention heads")


def refuse_unknown_model_type(draft: Draft, new_files: NewFiles, release: str) -> None:
    """Raise UsageError if a model that loaded in `release` would get a type that it lacks."""
    file = draft.folder.child(CONFIG)
    is_retyped = any(own.file == str(file) and own.key == "model_type" for own in draft.changes)
    if not is_retyped or release != tables.release("transformers"):
        return
    if draft.folder.listable and draft.folder.parent.child(PIPELINE_INDEX).exists():
        return  # diffusers builds the class that the index names, whatever the type
    config = Companions(Overlay(file, draft.folder, new_files)).json(CONFIG)
    model_type = config.get("model_type")
    if not (config.get("auto_map") or is_listed({"model_type": model_type})):
        raise UsageError(
            f"{draft.target} was not edited: {release} has no model_type {clip(str(model_type))}",
            f"check its spelling; for a later release or another loader, edit {CONFIG} by hand",
        )


def refuse_raising_templates(draft: Draft) -> None:
    """Raise UsageError if a new chat template raises whatever the conversation."""
    for change in draft.changes:
        if "chat_template" not in change.key:
            continue
        if any(map(_always_raises, _texts_in(change.new) - _texts_in(change.old))):
            message = "the new chat template calls raise_exception for every conversation"
            raise UsageError(message, "put that call in an {% if %}, or --unset chat_template")


def _texts_in(value: object) -> set[str]:
    """Return the templates in a key's value: one text, or a config's list of named ones."""
    texts = [value]
    if isinstance(value, list):
        texts = [item.get("template") for item in value if isinstance(item, dict)]
    return {text for text in texts if isinstance(text, str)}


def _always_raises(template: str) -> bool:
    """Return whether a template calls `raise_exception` outside any condition, loop or macro.

    Rendering can't prove this: some sound templates take only messages with fields of their own.
    """
    if "raise_exception" not in template:
        return False
    import jinja2
    from jinja2 import nodes

    try:  # parsing evaluates nothing
        tree = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(template)
    except (jinja2.TemplateSyntaxError, RecursionError):
        return False
    for statement in tree.body:
        match statement:
            case nodes.Macro(name="raise_exception"):
                return False  # its own, which need not raise
            case nodes.Output(nodes=printed):
                called = (own.node for own in printed if isinstance(own, nodes.Call))
                if nodes.Name("raise_exception", "load") in called:
                    return True
    return False
