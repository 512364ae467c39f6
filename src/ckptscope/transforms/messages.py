"""What a conversion has to tell its user: warnings, each with a code, and notes."""

from dataclasses import dataclass, field
from enum import StrEnum


class WarningCode(StrEnum):
    """The kinds of warning. docs/converting.md says what each means."""

    # Of the source
    FINDING = "finding"
    ENTRY_PASSED_OVER = "entry-passed-over"
    TENSOR_SUBCLASS = "tensor-subclass"

    # Of names
    UNMATCHED = "unmatched"
    LEFT_OUT = "left-out"
    NAME_COLLISION = "name-collision"
    UNCERTAIN_NAMES = "uncertain-names"
    GGUF_LAYOUT = "gguf-layout"

    # Of values
    STILL_QUANTIZED = "still-quantized"
    UNDERFLOW = "underflow"
    NORM_KEPT = "norm-kept"
    EPSILON_OVERRIDDEN = "epsilon-overridden"
    NOT_MERGED = "not-merged"
    NOT_AVERAGED = "not-averaged"
    UPDATE_LOST = "update-lost"
    NON_FINITE = "non-finite"

    # Of the files beside the weights
    STALE_CONFIG = "stale-config"
    FILE_NOT_WRITTEN = "file-not-written"


@dataclass(frozen=True)
class ConversionWarning:
    """One way in which the output may not be what its user expects."""

    code: WarningCode
    message: str


@dataclass
class Messages:
    """Collects warnings, which stop a strict conversion, and notes, which don't."""

    warnings: list[ConversionWarning] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def warn(self, code: WarningCode, message: str) -> None:
        """Add a warning."""
        self.warnings.append(ConversionWarning(code, message))

    def note(self, message: str) -> None:
        """Add a note."""
        self.notes.append(message)
