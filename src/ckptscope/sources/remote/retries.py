"""Retries an HTTP request that fails for a transient reason, a bounded number of times."""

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

_TRANSIENT_STATUSES = {408, 429, *range(500, 600)} - {501, 505}  # those two will never change
_TRIES = 5
_FIRST_WAIT_SECONDS = 0.2
_LONGEST_WAIT_SECONDS = 120
_DEFAULT_TIMEOUT_SECONDS = 15.0
_LONGEST_TIMEOUT_SECONDS = 86_400.0  # a socket refuses an infinite one
_NO_REQUESTS_LEFT = re.compile(r"r=0;\s*t=(?P<seconds>\d{1,9})")  # in a RateLimit header


class TransientError(Exception):
    """A failure that another try may not meet. `wait` is the seconds that the server asks for."""

    def __init__(self, cause: str, wait: float = 0) -> None:
        super().__init__(cause)
        self.wait = wait


def raise_if_transient(response: httpx2.Response) -> None:
    """Raise TransientError if a response's status says to try again."""
    if response.status_code in _TRANSIENT_STATUSES:
        cause = f"the server answered HTTP {response.status_code}"
        raise TransientError(cause, _requested_wait(response.headers))


def timeout_seconds() -> float:
    """Return how long to wait for a server, which a positive CKPTSCOPE_TIMEOUT may set."""
    with suppress(KeyError, ValueError):
        seconds = float(os.environ["CKPTSCOPE_TIMEOUT"])
        if seconds > 0:
            return min(seconds, _LONGEST_TIMEOUT_SECONDS)
    return _DEFAULT_TIMEOUT_SECONDS


def retrying(shown: object, attempt: Callable[[], Result]) -> Result:
    """Call `attempt` until it succeeds, waiting twice as long after each transient failure.

    Raises:
        UnreachableError: The last try got no answer from the server of `shown`.
        AccessError: It got a bad one, or the server asks for too long a wait.
    """
    tries = 0
    while True:
        try:
            return attempt()
        except TransientError as error:
            failure = error
            error_type = AccessError
        except httpx2.TransportError as error:
            failure = TransientError(_cause_of(error))
            error_type = UnreachableError
        wait = max(failure.wait, _FIRST_WAIT_SECONDS * 2**tries)
        tries += 1
        message = f"can't read {shown}: {failure}"
        if wait > _LONGEST_WAIT_SECONDS:
            raise AccessError(message, f"the server asks you to wait {wait:.0f} s")
        if tries == _TRIES:
            hint = "check the address and your connection, or try again later"
            raise error_type(f"{message}, in {_TRIES} tries", hint)
        sleep(wait)


def _cause_of(error: httpx2.TransportError) -> str:
    """Describe a failure in our own words: the error's may hold a URL, and so a signature."""
    if isinstance(error, httpx2.TimeoutException):
        return "the server timed out"
    if not isinstance(error, httpx2.ConnectError):
        return "the connection dropped"
    if "CERTIFICATE" in str(error):
        return "its certificate is not trusted"
    return "no connection was made"


def _requested_wait(headers: Mapping[str, str]) -> float:
    """Return the seconds that a server asks us to wait, or zero."""
    limit = _NO_REQUESTS_LEFT.search(headers.get("ratelimit", ""))
    if limit:
        return int(limit["seconds"]) + 1
    retry_after = headers.get("retry-after", "")  # seconds, or a date
    with suppress(ValueError, TypeError):
        if retry_after.isdigit():
            return int(retry_after)
        return parsedate_to_datetime(retry_after).timestamp() - time()
    return 0
