"""`--names transformers`: a GGUF's tensors as they were before llama.cpp's converter."""

from collections.abc import Sequence

from ckptscope.commands.convert.outgoing import Change, LeftOut, Outgoing
from ckptscope.commands.convert.remarks import Remarks
from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import clip
from ckptscope.formats.declaration import ConventionName
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model.conventions.from_gguf import has_rules, restore
from ckptscope.model.roles import is_recomputed
from ckptscope.model.settings.gguf import ARCHITECTURE


def restored(
    items: Sequence[Outgoing], checkpoint: Checkpoint, left_out: list[LeftOut], remarks: Remarks
) -> list[Outgoing]:
    """Raises UsageError rather than write a model that is only partly restored."""
    path, metadata = checkpoint.manifest.path, checkpoint.manifest.metadata
    if checkpoint.format.convention is not ConventionName.LLAMA_CPP or checkpoint.model.adapter:
        raise UsageError(
            f"--names transformers is for a GGUF model, and {path} is none", "rename it with --map"
        )
    architecture, hint = (
        clip(str(metadata.get(ARCHITECTURE)), 60),
        "convert it without --names, and undo the converter's changes with --map",
    )
    if not has_rules(architecture):
        raise UsageError(
            f"{path}: there are no rules for how llama.cpp converts {architecture}", hint
        )
    has_gates = any(".ffn_gate." in tensor.name for tensor in checkpoint.contents.tensors)
    results = []
    for item in items:
        if is_recomputed(item.stored):
            left_out.append(LeftOut(item.name, "transformers computes it from the config", False))
            continue
        parts = restore(item.values._replace(name=item.name), metadata, has_gates)
        if parts is None:
            raise UsageError(f"{path}: there is no rule for {item.name} in {architecture}", hint)
        for name, values, undone in parts:
            changed = (
                item.changed(Change.REARRANGED, f"undo: {', '.join(step.kind for step in undone)}")
                if undone
                else item
            )
            results.append(changed.renamed(name, "transformers' name")._replace(values=values))
    remarks.notes.append(
        "a GGUF has no config.json or tokenizer files; put the original model's beside the weights"
    )
    return results
