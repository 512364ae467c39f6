"""Gives a GGUF's weights the names and values that they had before llama.cpp's converter."""

from collections.abc import Sequence

from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import clip
from ckptscope.core.steps import Step, StepKind
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model.conventions.from_gguf import Restored, has_rules, restore
from ckptscope.model.roles import is_recomputed
from ckptscope.model.settings.gguf import ARCHITECTURE
from ckptscope.model.weights import Weight
from ckptscope.transforms.naming import LeftOut

_USE_A_MAP = "convert it without --names, and undo the converter's changes with --map"


def restore_transformers(
    weights: Sequence[Weight], checkpoint: Checkpoint
) -> tuple[list[Weight], list[LeftOut]]:
    """Return a GGUF's weights as transformers has them, and those that it has no use for.

    Raises:
        UsageError: The checkpoint is not a GGUF model, or only a part of it could be restored.
    """
    path, metadata = checkpoint.manifest.path, checkpoint.manifest.metadata
    if not checkpoint.model.convention.is_converted or checkpoint.model.adapter:
        message = f"--names transformers is for a GGUF model, and {path} is not one"
        raise UsageError(message, "rename it with --map")
    architecture = clip(str(metadata.get(ARCHITECTURE)), 60)
    if not has_rules(architecture):
        message = f"{path}: there are no rules for how llama.cpp converts {architecture}"
        raise UsageError(message, _USE_A_MAP)

    has_gates = any(".ffn_gate." in tensor.name for tensor in checkpoint.contents.tensors)
    restored, left_out = [], []
    for weight in weights:
        if is_recomputed(weight.stored):
            left_out.append(LeftOut.as_recomputed(weight.name))
            continue
        parts = restore(weight.tensor, metadata, has_gates)
        if parts is None:
            message = f"{path}: there is no rule for {weight.name} in {architecture}"
            raise UsageError(message, _USE_A_MAP)
        restored += [_as_restored(weight, part) for part in parts]
    return restored, left_out


def _as_restored(weight: Weight, part: Restored) -> Weight:
    steps = []
    if part.undone:
        undone = ", ".join(step.kind for step in part.undone)
        steps.append(Step(StepKind.REARRANGE, f"undo: {undone}"))
    return weight.with_values(part.values, *steps).renamed(part.name, "transformers' name")
