"""A cause of what differs between two models, with a code that programs can test for."""

from dataclasses import dataclass
from enum import StrEnum


class CauseCode(StrEnum):
    """The kinds of cause. docs/comparing.md says what each means."""

    # Names and shapes show these.
    ADAPTER_AGAINST_MODEL = "adapter-against-model"
    COMPONENTS = "components"
    PREFIX = "prefix"
    TRANSPOSED = "transposed"
    RESIZED = "resized"
    TIE = "tie"
    EXTRA_LAYERS = "extra-layers"
    RENAMED = "renamed"
    PACKING = "packing"

    # The values show these.
    AXIS_ORDER = "axis-order"
    ROW_ORDER = "row-order"
    CAST = "cast"
    UNDERFLOW = "underflow"
    OVERFLOW = "overflow"
    NON_FINITE = "non-finite"
    FEW_ELEMENTS = "few-elements"
    MOVED = "moved"
    QUANTIZATION_ERROR = "quantization-error"
    BROKEN_POSITION_IDS = "broken-position-ids"

    # An exporter, a converter or a merge is behind these.
    FUSED_NORMS = "fused-norms"
    WRONG_FUSION = "wrong-fusion"
    UNVERIFIED_FUSION = "unverified-fusion"
    FOLDED_CONSTANTS = "folded-constants"
    MISSING_PERMUTATION = "missing-permutation"
    UNKNOWN_ARCHITECTURE = "unknown-architecture"
    MERGE = "merge"
    UNKNOWN_SCALE = "unknown-scale"

    NOT_CHECKED = "not-checked"


@dataclass(frozen=True)
class Cause:
    """One reason why two models differ, or one thing that their comparison assumed."""

    code: CauseCode
    message: str
