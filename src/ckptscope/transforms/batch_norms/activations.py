"""Tells from a batch norm's running statistics whether an activation comes before it.

A layer treats both signs alike: negating a filter negates its channel's mean, and leaves the
variance as it was. An activation squeezes the negative side. That lifts the means above zero, or,
where the channels lean negative, leaves the lower ones with less variance than the higher ones.

The thresholds come from trained models of both kinds. docs/porting.md has their errors.
"""

from math import sqrt

import numpy as np

from ckptscope.transforms.batch_norms.epsilons import USUAL_EPSILON
from ckptscope.values.numbers import Array

# Straight after a layer, more of the means' total size is negative, unless the channels are few.
_LEAST_NEGATIVE_SHARE = 0.1
_ENOUGH_CHANNELS = 16

# Of the means with the variances' logarithms. Published ResNets reach 0.42 with no activation.
_LEAST_CORRELATION = 0.45
# Hardswish's least output. ReLU, GELU, SiLU and Mish stay above it too. A mean below it leaves only
# ELU, SELU and leaky ReLUs, so it takes a stronger correlation to suggest an activation.
_FLOOR = -0.375
_LEAST_CORRELATION_BELOW_FLOOR = 0.6
_STANDARD_ERRORS = 1.8  # that a correlation must exceed, which matters where the channels are few


def show_activation(means: Array, variances: Array) -> bool:
    """Return whether a norm's running statistics suggest an activation before it.

    False does not prove the opposite: a nearly linear or symmetric activation leaves no trace.
    """
    if means.size == 0:
        return False
    # A norm that was never trained gives NaN in both measures, and so shows nothing.
    with np.errstate(all="ignore"):
        variances = np.abs(variances) + USUAL_EPSILON
        return _are_means_positive(means, variances) or _do_both_rise_together(means, variances)


def _are_means_positive(means: Array, variances: Array) -> bool:
    scores = means / np.sqrt(variances)
    negative_share = -scores[scores < 0].sum() / np.abs(scores).sum()
    if means.size < _ENOUGH_CHANNELS:
        return bool(negative_share == 0)
    return bool(negative_share < _LEAST_NEGATIVE_SHARE)


def _do_both_rise_together(means: Array, variances: Array) -> bool:
    by_chance = _STANDARD_ERRORS / sqrt(means.size)
    if by_chance >= 1:
        return False
    least = _LEAST_CORRELATION_BELOW_FLOOR if means.min() < _FLOOR else _LEAST_CORRELATION
    correlation = np.corrcoef(means, np.log(variances))[0, 1]
    return bool(correlation > max(least, by_chance))
