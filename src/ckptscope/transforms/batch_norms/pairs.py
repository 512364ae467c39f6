"""Reads `--fold-pair`, which names the layer before a batch norm, and finds what it names."""

from collections.abc import Iterable

from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import clip
from ckptscope.transforms.batch_norms.evidence import NormEvidence
from ckptscope.transforms.batch_norms.norms import BatchNorm, find_batch_norms, find_layers
from ckptscope.userfiles.renames import Renames

_FLAG = "--fold-pair"
_CORRECT_IT = "correct that pair, or put a narrower one before it"


def parse_pairs(texts: Iterable[str]) -> Renames:
    """Return pairs that are written as `LAYER=NORM`, as a map from each layer to its norm."""
    table: dict[str, str] = {}
    for text in texts:
        layer, _, norm = (side.strip() for side in text.partition("="))
        if not (layer and norm) or "=" in norm or "|" in norm:
            message = f"{_FLAG} {clip(text)} is not a layer and a norm"
            raise UsageError(message, "write it as `*.conv_dw=*.bn2`")
        if table.setdefault(layer, norm) != norm:
            raise UsageError(f"{_FLAG} gives {clip(layer)} two norms", "remove one of them")
    return Renames(table, _FLAG)


def paired_layers(pairs: Renames, evidence: NormEvidence) -> dict[BatchNorm, str]:
    """Return the layer that the pairs give each norm.

    The user's word outweighs what names and statistics suggest, but not what is recorded.

    Raises:
        UsageError: A layer and its norm don't fit, or the checkpoint proves them apart.
    """
    norms = {norm.module: norm for norm in find_batch_norms(evidence.weights)}
    layers: dict[BatchNorm, str] = {}
    for layer in find_layers(evidence.weights):
        norm = norms.get(pairs.apply(layer) or "")
        if norm is None:  # a pattern may also match layers that have none
            continue
        if norm in layers:
            message = f"{_FLAG} puts {norm.module} after both {layers[norm]} and {layer}"
            raise UsageError(message, _CORRECT_IT)
        if cause := _cause_against(norm, layer, evidence):
            raise UsageError(f"{norm.module} can't be folded into {layer}: {cause}", _CORRECT_IT)
        layers[norm] = layer
    return layers


def refuse_idle_pairs(pairs: Renames, fused_layers: Iterable[str]) -> None:
    """Raise UsageError for a pair that fused no layer."""
    used = {match.rule.text for layer in fused_layers if (match := pairs.find(layer))}
    for rule in pairs.rules:
        if rule.text not in used:
            message = f"{rule.where}: no such layer has the batch norm that it names"
            raise UsageError(message, "name both modules in full, without `.weight`")


def _cause_against(norm: BatchNorm, layer: str, evidence: NormEvidence) -> str:
    outputs = evidence.weights[f"{layer}.weight"].shape[0]
    if outputs != norm.channels:
        return f"the norm has {norm.channels:,} channels, and the layer's weight {outputs:,} rows"
    if evidence.output_axis(norm, layer) != 0:
        return "the layer may be a transposed convolution"
    objection = evidence.objection(norm, layer)
    if objection and objection.is_proof:
        return objection.reason
    return ""
