"""A bounded number of tries, for faults that pass."""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from time import sleep, time
from typing import TypeVar

import httpx2

from ckptscope.core.errors import AccessError, UnreachableError

Result = TypeVar("Result")

PASSING_STATUSES = {408, 429, *range(500, 600)} - {501, 505}  # those two will never change
_TRIES = 5
_FIRST_WAIT_SECONDS = 0.2
_LONGEST_WAIT_SECONDS = 120


class PassingFault(Exception):
    def __init__(self, what: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(what)
        self.wait = _asked_wait(headers or {})


def timeout_seconds() -> float:
    with suppress(KeyError, ValueError):
        return float(os.environ["CKPTSCOPE_TIMEOUT"])
    return 15.0


def retrying(shown: object, attempt: Callable[[], Result]) -> Result:
    tries = 0
    while True:
        try:
            return attempt()
        except PassingFault as error:
            fault, kind = error, AccessError
        except httpx2.TransportError as error:
            fault, kind = PassingFault(_in_words(error)), UnreachableError
        tries += 1
        wait = max(fault.wait, _FIRST_WAIT_SECONDS * 2 ** (tries - 1))
        if wait > _LONGEST_WAIT_SECONDS:
            raise AccessError(
                f"can't read {shown}: {fault}", f"the server asks you to wait {wait:.0f} s"
            )
        if tries == _TRIES:
            message = f"can't read {shown}: {fault}, in {_TRIES} tries"
            raise kind(message, "check the address and your connection, or try again later")
        sleep(wait)


def _in_words(error: httpx2.TransportError) -> str:
    """The error's own text may hold a URL, and so a signature."""
    if isinstance(error, httpx2.TimeoutException):
        return "the server timed out"
    if isinstance(error, httpx2.ConnectError):
        return (
            "its certificate is not trusted"
            if "CERTIFICATE" in str(error)
            else "no connection was made"
        )
    return "the connection dropped"


def _asked_wait(headers: Mapping[str, str]) -> float:
    if limit := re.search(r"r=0;\s*t=(\d{1,9})", headers.get("ratelimit", "")):
        return int(limit[1]) + 1
    after = headers.get("retry-after", "")
    with suppress(ValueError, TypeError):
        return int(after) if after.isdigit() else parsedate_to_datetime(after).timestamp() - time()
    return 0
