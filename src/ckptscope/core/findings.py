"""What is wrong with a checkpoint, or worth knowing about it."""

from collections.abc import Collection, Iterable
from enum import StrEnum
from typing import Any, NamedTuple


class Severity(StrEnum):
    ERROR = "error"
    WARNING = "warning"
    NOTE = "note"


class Verdict(StrEnum):
    PASS = "pass"
    WARN = "warn"
    FAIL = "fail"


_AGAIN = "download or save the file again"
_ONE_MODEL = "take the weights and the files beside them from one model"

# Each code's severity, and its remedy where a finding names no better one.
CODES: dict[str, tuple[Severity, str]] = {
    "lfs-pointer": (Severity.ERROR, "run `git lfs pull` in that repository"),
    "html-page": (Severity.ERROR, "the download failed; fetch the file's raw URL, signed in"),
    "unknown-format": (
        Severity.ERROR,
        "ckptscope reads PyTorch, safetensors, ONNX, GGUF, NumPy and Paddle",
    ),
    "malformed": (Severity.ERROR, _AGAIN),
    "truncated": (Severity.ERROR, f"the download or save stopped early; {_AGAIN}"),
    "missing-shard": (Severity.ERROR, "put every shard in the same folder"),
    "missing-external-data": (Severity.ERROR, "put that file beside the model"),
    "missing-file": (Severity.ERROR, "download it, or check its name"),
    "unsafe-path": (Severity.ERROR, "it was not opened; keep a model's files inside its folder"),
    "limit-exceeded": (Severity.ERROR, "no real checkpoint needs this; distrust the file"),
    "unsafe-pickle": (Severity.ERROR, "don't load it; `ckptscope convert` gets the weights out"),
    "checksum-mismatch": (Severity.ERROR, _AGAIN),
    "non-finite": (Severity.ERROR, "go back to a checkpoint from before the values diverged"),
    "config-mismatch": (Severity.ERROR, _ONE_MODEL),
    "tokenizer-mismatch": (Severity.ERROR, f"resize the embedding, or {_ONE_MODEL}"),
    "missing-scale": (Severity.ERROR, "get the whole quantized model, or quantize it again"),
    "no-tensors": (Severity.ERROR, "save it again; a sharded model must be gathered first"),
    "adapter-mismatch": (Severity.ERROR, "use the base and the config that it was trained with"),
    "trailing-bytes": (Severity.WARNING, f"if a loader refuses it, {_AGAIN}"),
    "unknown-dtype": (Severity.WARNING, "a fork or a newer release may have written it"),
    "empty-tensors": (Severity.WARNING, "gather the parameters before saving"),
    "all-zero": (Severity.WARNING, "unless the model is untrained there, download it again"),
    "index-mismatch": (Severity.WARNING, "take the index and the shards from one revision"),
    "invalid-graph": (Severity.WARNING, "export the model again, or undo the edit that broke it"),
    "duplicate-key": (Severity.WARNING, "llama.cpp refuses such a file; convert the model again"),
    "loader-refuses": (Severity.WARNING, "`ckptscope convert` writes a clean copy"),
    "conflicting-weights": (Severity.WARNING, "remove the set that is out of date"),
    "special-token-conflict": (Severity.WARNING, "make them agree"),
    "untrained-adapter": (Severity.WARNING, "save it after training, from the trained model"),
    "sudden-change": (Severity.WARNING, "resume from the checkpoint before it"),
    "misleading-extension": (Severity.NOTE, "rename it, for loaders that trust the name"),
    "foreign-class": (Severity.NOTE, "none was imported; load it only if you trust its source"),
    "wrapper-prefix": (Severity.NOTE, "`ckptscope convert --strip-prefix` removes it"),
    "oversized-storage": (Severity.NOTE, "clone slices before saving, or `ckptscope convert` it"),
    "nonstandard-graph": (
        Severity.NOTE,
        "ONNX Runtime is not known to refuse this; a stricter runtime may",
    ),
    "settings-differ": (Severity.NOTE, ""),
    "not-checked": (Severity.NOTE, ""),
}

# With these errors every tensor can still be read, and people convert or compare to mend them.
_NO_DAMAGE = (
    "unsafe-pickle", "non-finite", "config-mismatch", "tokenizer-mismatch", "missing-scale",
    "no-tensors", "adapter-mismatch",
)  # fmt: skip


class Finding(NamedTuple):
    code: str
    severity: Severity
    message: str
    hint: str
    tensors: tuple[str, ...] = ()

    @property
    def is_damage(self) -> bool:
        """Whether tensors are lost or unreadable, as against unsafe to load or ill in value."""
        return self.severity is Severity.ERROR and self.code not in _NO_DAMAGE

    def to_json(self) -> dict[str, Any]:
        return {**self._asdict(), "severity": self.severity.value, "tensors": list(self.tensors)}


def finding(code: str, message: str, hint: str = "", tensors: Iterable[str] = ()) -> Finding:
    severity, remedy = CODES[code]
    return Finding(code, severity, message, hint or remedy, tuple(tensors))


def has(severity: Severity, findings: Iterable[Finding]) -> bool:
    return any(item.severity is severity for item in findings)


def verdict_of(findings: Collection[Finding], strict: bool = False) -> Verdict:
    """`strict` fails on warnings too."""
    if has(Severity.ERROR, findings):
        return Verdict.FAIL
    if has(Severity.WARNING, findings):
        return Verdict.FAIL if strict else Verdict.WARN
    return Verdict.PASS


def worst_first(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    order = list(Severity)
    return tuple(sorted(dict.fromkeys(findings), key=lambda item: order.index(item.severity)))


class Outcome(NamedTuple):
    """What one of `check`'s examinations gives."""

    checked: list[str]  # what was examined, in words
    findings: list[Finding]
