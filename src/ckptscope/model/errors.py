"""Every error that ckptscope raises. Each names a cause and a remedy."""

import re
from collections.abc import Iterable

from ckptscope.model.findings import Finding, finding


class CkptscopeError(Exception):
    def __init__(self, message: str, hint: str = "") -> None:
        # A URL may turn up where a path was expected, with its password or signature.
        self.message = re.sub(r"(?<=://)[^\s/]*:[^\s/]*@|(?<=\w)\?\w[\w-]*=\S*", "", message)
        super().__init__(self.message)
        self.hint = hint

    def to_json(self) -> dict[str, str]:
        return {"message": self.message, "hint": self.hint}


class UsageError(CkptscopeError):
    """The request can't be met as it was made."""


class AccessError(CkptscopeError):
    """A file can't be read or written: permissions, a full disk, the network."""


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


def damage(code: str, message: str, hint: str = "", tensors: Iterable[str] = ()) -> DamageError:
    return DamageError(finding(code, message, hint, tensors))


def malformed(where: object, why: str) -> DamageError:
    return damage("malformed", f"{where} is malformed: {why}")


def over_limit(where: object, what: str) -> DamageError:
    return damage("limit-exceeded", f"{where} passes a limit: {what}")


def truncated(where: object, needed: int, found: int) -> DamageError:
    return damage(
        "truncated",
        f"{where} is truncated: expected at least {needed:,} bytes, found {found:,} "
        f"({needed - found:,} or more are missing)",
    )


def from_os_error(error: OSError, path: object, verb: str = "read") -> AccessError:
    if verb == "read" and isinstance(error, FileNotFoundError | NotADirectoryError):
        return NotFoundError(f"{path} does not exist", "check the path")
    return AccessError(
        f"can't {verb} {path}: {error.strerror or error}",
        "check the path, its permissions" + (" and the free space" if verb == "write" else ""),
    )


def missing_package(need: str, package: str) -> UsageError:
    return UsageError(f"{need}, which is not installed", f"run `pip install {package}`")
