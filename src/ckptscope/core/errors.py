"""Every error that ckptscope raises. Each names a cause and a remedy."""

from collections.abc import Iterable
from typing import Any

from ckptscope.core.findings import Finding, finding
from ckptscope.core.formatting import without_secrets
from ckptscope.core.limits import MAX_DEPTH, MAX_TENSORS


class CkptscopeError(Exception):
    """The base of every error that ckptscope raises.

    Attributes:
        message: What went wrong, and with which file.
        hint: The remedy, if there is one.
    """

    def __init__(self, message: str, hint: str = "") -> None:
        self.message = without_secrets(message)  # a URL may turn up where a path was expected
        super().__init__(self.message)
        self.hint = hint

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.message, self.hint)

    def to_json(self) -> dict[str, str]:
        """Return it as JSON."""
        return {"message": self.message, "hint": self.hint}


class UsageError(CkptscopeError):
    """The request can't be met as it was made."""


class UnknownTensorError(UsageError, KeyError):
    """No tensor has that name. It is a KeyError too, as a mapping would raise."""

    __str__ = Exception.__str__  # KeyError's would put the message in quotes


class AccessError(CkptscopeError):
    """A file can't be read or written: permissions, a full disk, the network."""


class UnreachableError(AccessError):
    """A server gave no answer at all."""


class ForbiddenError(AccessError):
    """A server refused access. Many give the same answer for a file that they don't have."""


class NotFoundError(AccessError):
    """No such file, folder or repository."""


class EmptyFolderError(NotFoundError):
    """A folder holds no checkpoint."""


class UndecodableError(CkptscopeError):
    """A tensor's values can't be known from the file."""


class DamageError(CkptscopeError):
    """The file isn't a sound checkpoint; `finding` says why."""

    def __init__(self, cause: Finding) -> None:
        super().__init__(cause.message, cause.hint)
        self.finding = cause

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.finding,)


def damage(code: str, message: str, hint: str = "", tensors: Iterable[str] = ()) -> DamageError:
    """Return the error that stops a reader, with a finding of this code."""
    return DamageError(finding(code, message, hint, tensors))


def malformed(where: object, why: str) -> DamageError:
    """Return the error for a file that contradicts its format."""
    return damage("malformed", f"{where} is malformed: {why}")


def over_limit(where: object, what: str) -> DamageError:
    """Return the error for a file that exceeds one of `core.limits`."""
    return damage("limit-exceeded", f"{where} exceeds a limit: {what}")


def too_many_tensors(where: object) -> DamageError:
    """Return the error for a file that exceeds the limit on tensors."""
    return over_limit(where, f"more than {MAX_TENSORS:,} tensors")


def nested_too_deep(where: object, what: str) -> DamageError:
    """Return the error for a file whose `what`, such as `arrays`, exceed the limit on depth."""
    return over_limit(where, f"{what} nested more than {MAX_DEPTH} deep")


def expands_too_far() -> UndecodableError:
    """Return the error for values that exceed the limit on expansion."""
    return UndecodableError("it expands a few stored bytes to gigabytes")


def truncated(where: object, needed: int, found: int) -> DamageError:
    """Return the error for a file of `found` bytes that should have `needed` or more."""
    return damage(
        "truncated",
        f"{where} is truncated: expected at least {needed:,} bytes, found {found:,} "
        f"({needed - found:,} or more are missing)",
    )


def from_os_error(error: OSError, path: object, verb: str = "read") -> AccessError:
    """Return the error for a path that the system could not read or write."""
    if verb == "read" and isinstance(error, FileNotFoundError | NotADirectoryError):
        return NotFoundError(f"{path} does not exist", "check the path")
    hint = "check the path and its permissions"
    if verb == "write":
        hint = "check the path, its permissions and the free space"
    return AccessError(f"can't {verb} {path}: {error.strerror or error}", hint)


def changed_midway(path: object) -> AccessError:
    """Return the error for a file that was replaced or written to during a read."""
    hint = "try again once it is saved, or pin a revision"
    return AccessError(f"{path} changed while it was being read", hint)


def missing_package(need: str, package: str) -> UsageError:
    """Return the error for an optional package. `need` says what needs it, and ends in its name."""
    return UsageError(f"{need}, which is not installed", f"run `pip install {package}`")


def both_given(first: str, second: str) -> UsageError:
    """Return the error for two arguments that rule each other out."""
    return UsageError(f"both {first} and {second} were given", "give one of them")
