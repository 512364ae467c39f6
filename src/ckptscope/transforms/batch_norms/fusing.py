"""Fuses batch norms into the layers before them, unless the checkpoint gives a reason not to."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np

from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import plural, some_of
from ckptscope.model import derive
from ckptscope.model.name_lists import names_text
from ckptscope.model.weights import Weight
from ckptscope.transforms.batch_norms.epsilons import OTHER_USUAL_EPSILON, USUAL_EPSILON
from ckptscope.transforms.batch_norms.evidence import NormEvidence, Objection, is_named_transposed
from ckptscope.transforms.batch_norms.norms import BatchNorm, Weights, find_batch_norms, namesakes
from ckptscope.transforms.messages import Messages, WarningCode

_HARMLESS_GAP = 0.01  # the relative L2 between a layer's weights under the two usual epsilons

_UNCERTAIN_LAYER = Objection("the layer before is not certain")
_OTHER_CHANNELS = Objection(_UNCERTAIN_LAYER.reason, is_of_order=True)
_TRANSPOSED = Objection("the layer before is a transposed convolution")
_MAYBE_TRANSPOSED = Objection("the layer before may be a transposed convolution")

Replacements = dict[str, list[Weight]]  # by name, what takes each weight's place


def fuse_batch_norms(
    layers: Mapping[BatchNorm, str],
    evidence: NormEvidence,
    given_epsilon: float | None,
    messages: Messages,
) -> Replacements:
    """Return what replaces each of these norms and its layer, among the evidence's weights.

    Raises:
        UsageError: No epsilon is given or recorded, and the choice matters.
    """
    epsilons = _choose_epsilons(layers, evidence, given_epsilon, messages)
    replacements: Replacements = {}
    for norm, layer in layers.items():
        replacements |= _fuse(norm, layer, epsilons[norm], evidence.weights)
    return replacements


def layers_by_name(
    evidence: NormEvidence, paired: Mapping[BatchNorm, str], messages: Messages
) -> dict[BatchNorm, str]:
    """Return the layer of each further norm that can be fused, and warn of the others.

    `paired` has the norms whose layer the user has named.
    """
    settled = {norm.module for norm in paired}
    norms = [norm for norm in find_batch_norms(evidence.weights) if norm.module not in settled]
    outcomes = {norm: _layer_before(norm, evidence) for norm in norms}
    # A pre-activation network has `bn1` before `conv1` throughout, which shows only in places.
    doubted_families = {
        norm.family
        for norm, outcome in outcomes.items()
        if isinstance(outcome, Objection) and outcome.is_of_order
    }

    layers = {}
    kept: dict[str, list[str]] = defaultdict(list)
    for norm, outcome in outcomes.items():
        if norm.family in doubted_families or outcome in paired.values():
            kept[_UNCERTAIN_LAYER.reason].append(norm.module)
        elif isinstance(outcome, Objection):
            kept[outcome.reason].append(norm.module)
        else:
            layers[norm] = outcome
    for reason, modules in kept.items():
        message = f"{_were(len(modules))} kept, since {reason}: {names_text(modules)}"
        if reason == _UNCERTAIN_LAYER.reason:
            message += "; --fold-pair LAYER=NORM names it"
        messages.warn(WarningCode.NORM_KEPT, message)
    return layers


def _layer_before(norm: BatchNorm, evidence: NormEvidence) -> str | Objection:
    """Return the layer that a norm comes straight after, or else why none is certain."""
    candidates = namesakes(norm, evidence.weights)
    if not candidates:
        return _UNCERTAIN_LAYER
    layer = candidates[0]
    if evidence.weights[f"{layer}.weight"].shape[0] != norm.channels:
        return _TRANSPOSED if is_named_transposed(layer) else _OTHER_CHANNELS
    objection = evidence.objection(norm, layer)
    if objection and objection.is_of_order:
        return objection
    if len(candidates) > 1:
        return _UNCERTAIN_LAYER

    axis = evidence.output_axis(norm, layer)
    if axis is None:
        return _MAYBE_TRANSPOSED
    if axis == 1:
        return _TRANSPOSED
    return objection or layer


def _choose_epsilons(
    layers: Mapping[BatchNorm, str], evidence: NormEvidence, given: float | None, messages: Messages
) -> dict[BatchNorm, float]:
    """Return each norm's epsilon, and say where it comes from."""
    epsilons: dict[BatchNorm, float] = {}
    sources: Counter[str] = Counter()
    overridden: set[float] = set()
    for norm, layer in layers.items():
        recorded = evidence.epsilon(norm)
        if given is not None:
            epsilon, source = given, "as given"
        elif recorded is not None:
            epsilon, source = recorded, "as recorded"
        else:
            _refuse_if_epsilon_matters(norm, layer, evidence)
            epsilon = USUAL_EPSILON
            source = f"since none is recorded, and {OTHER_USUAL_EPSILON:g} gives much the same"
        if recorded is not None and recorded != epsilon:
            overridden.add(recorded)
        epsilons[norm] = epsilon
        sources[f"epsilon {epsilon:g}, {source}"] += 1

    for source, count in sources.items():
        messages.note(f"{_were(count)} folded with {source}")
    if overridden:
        values = some_of([f"{epsilon:g}" for epsilon in sorted(overridden)])
        message = f"--epsilon overrides the model's own, which is {values}"
        messages.warn(WarningCode.EPSILON_OVERRIDDEN, message)
    return epsilons


def _refuse_if_epsilon_matters(norm: BatchNorm, layer: str, evidence: NormEvidence) -> None:
    read = evidence.statistics.read
    # A row's length stands for the row, since fusing only multiplies it.
    row_lengths = read(derive.norms(evidence.weights[f"{layer}.weight"].values, 0))
    with np.errstate(all="ignore"):
        usual = row_lengths * read(norm.factors(USUAL_EPSILON))
        other = row_lengths * read(norm.factors(OTHER_USUAL_EPSILON))
        gap = np.linalg.norm(usual - other) / np.linalg.norm(usual)
    if not gap > _HARMLESS_GAP:  # NaN too, which no epsilon changes
        return
    message = (
        f"no epsilon is recorded for {norm.module}, and the usual {USUAL_EPSILON:g} and "
        f"{OTHER_USUAL_EPSILON:g} give weights that are {gap:.1%} apart"
    )
    hint = (
        f"add --epsilon {USUAL_EPSILON:g} for torch's default, or --epsilon "
        f"{OTHER_USUAL_EPSILON:g} for TensorFlow's; the model's code says which it has"
    )
    raise UsageError(message, hint)


def _fuse(norm: BatchNorm, layer: str, epsilon: float, weights: Weights) -> Replacements:
    weight = weights[f"{layer}.weight"]
    bias = weights.get(f"{layer}.bias")
    holder = bias or weight.renamed(f"{layer}.bias")
    replacements: Replacements = {name: [] for name in (holder.name, *norm.names)}
    replacements[weight.name] = [
        norm.fused_weight(weight, epsilon),
        norm.fused_bias(bias, epsilon, holder),
    ]
    return replacements


def _were(count: int) -> str:
    return plural(count, "batch norm was", "batch norms were")
