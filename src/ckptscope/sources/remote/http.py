"""Reads files from a web server, by HTTP Range requests."""

import io
import posixpath
import re
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any
from urllib.parse import SplitResult, quote, unquote

import httpx2

from ckptscope.core.errors import (
    AccessError,
    ForbiddenError,
    NotFoundError,
    changed_midway,
    missing_package,
)
from ckptscope.core.formatting import without_secrets
from ckptscope.sources.base import Source
from ckptscope.sources.location import Location, PathKind
from ckptscope.sources.remote.ranged import RangedSource, Traffic
from ckptscope.sources.remote.retries import (
    TransientError,
    raise_if_transient,
    retrying,
    timeout_seconds,
)

_HEAD_BYTES = 64 << 10  # fetched on opening a file
_LONGEST_DRAINED = 64 << 10  # of a body that is read only so that the connection can be used again
_SMALL_FILE_BYTES = 1 << 20  # taken whole from a server that ignores Range
_MOST_REDIRECTS = 10
_CONTENT_RANGE = re.compile(r"bytes (\d{1,19})-(\d{1,19})/(\d{1,19})")

_OK = 200
_PARTIAL_CONTENT = 206
_RANGE_NOT_SATISFIABLE = 416


def status_error(shown: str, status: int, headers: Mapping[str, str]) -> AccessError:
    """Return the error for a request that a server refused for good."""
    if status in (404, 410):
        return NotFoundError(f"{shown} was not found (HTTP {status})", "check the URL")
    if status in (401, 403):
        hint = "use a URL that grants access; a signed one may have expired"
        return ForbiddenError(f"access to {shown} is not authorized (HTTP {status})", hint)
    return AccessError(f"can't read {shown}: the server answered HTTP {status}", "check the URL")


@dataclass(frozen=True, repr=False)  # its URL and headers may hold secrets
class Resource:
    """Something to request.

    Attributes:
        url: Where it is.
        shown: What messages call it.
        secret_headers: Are sent to the URL's own origin, and to no other.
        status_error: Makes the error for a refusal, from `shown`, the status and the headers.
    """

    url: str
    shown: str
    secret_headers: Mapping[str, str] = field(default_factory=dict)
    status_error: Callable[[str, int, Mapping[str, str]], AccessError] = status_error

    def refusal(self, response: httpx2.Response) -> AccessError:
        """Return the error for a response that refuses it."""
        return self.status_error(self.shown, response.status_code, response.headers)


@dataclass(frozen=True)
class _Reply:
    """Some bytes of a file, from the offset that was asked for, and what else the server said."""

    data: bytes
    size: int  # of the whole file
    version: str | None
    url: httpx2.URL  # after redirects


class Http:
    """An HTTP client that retries, counts its traffic, and keeps secrets from other origins."""

    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self._client = _new_client()
        weakref.finalize(self, self._client.close)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle no connections: another process uses a client of its own."""
        return _http_of_this_process, ()

    def json_pages(self, resource: Resource) -> Iterator[Any]:
        """Yield a JSON answer, and each further page that it links to on the same server."""
        home = httpx2.URL(resource.url)
        url = home
        seen = set()
        while url not in seen:
            seen.add(url)
            response = retrying(resource.shown, partial(self._get_page, resource, url))
            yield response.json()
            next_page = response.links.get("next", {}).get("url")
            if next_page:
                url = home.copy_with(raw_path=url.join(next_page).raw_path)

    def _get_page(self, resource: Resource, url: httpx2.URL) -> httpx2.Response:
        # The client drops the Authorization header on a redirect to another origin.
        response = self._client.get(url, headers=resource.secret_headers, follow_redirects=True)
        raise_if_transient(response)
        if response.status_code != _OK:
            raise resource.refusal(response)
        return response

    def open(self, resource: Resource) -> Source:
        """Open a file, which fetches its first bytes."""
        return _HttpFile(self, resource)

    def get_range(
        self, resource: Resource, offset: int, length: int, last_url: httpx2.URL | None = None
    ) -> _Reply:
        """Request a range of a file. The server may send less of it, or a whole small file's rest.

        `last_url` is where an earlier request was redirected to, and is tried first.
        """
        attempt = partial(self._follow_redirects, resource, offset, length, last_url)
        try:
            return retrying(resource.shown, attempt)
        except (httpx2.InvalidURL, UnicodeError):
            message = f"{resource.shown} is or leads to an invalid URL"
            raise AccessError(message, "check it") from None

    def _follow_redirects(
        self, resource: Resource, offset: int, length: int, last_url: httpx2.URL | None
    ) -> _Reply:
        home = httpx2.URL(resource.url)
        url = last_url or home
        may_have_expired = url != home  # as a signed URL that we were sent to does
        for _ in range(_MOST_REDIRECTS):
            if url.scheme not in ("http", "https"):
                break
            headers = {"Range": f"bytes={offset}-{offset + length - 1}"}
            if _origin(url) == _origin(home):
                headers |= resource.secret_headers
            self._traffic.add(requests=1)
            with self._client.stream("GET", url, headers=headers) as response:
                if response.status_code in (_OK, _PARTIAL_CONTENT, _RANGE_NOT_SATISFIABLE):
                    return self._reply_in(response, resource.shown, offset, length)
                self._read_body(response, _LONGEST_DRAINED)
            raise_if_transient(response)
            if response.has_redirect_location:
                url = url.join(response.headers["location"])
            elif may_have_expired:
                url = home
                may_have_expired = False
            else:
                raise resource.refusal(response)
        message = f"{resource.shown} redirects without end, or away from HTTP"
        raise AccessError(message, "check the URL")

    def _reply_in(self, response: httpx2.Response, shown: str, offset: int, length: int) -> _Reply:
        headers = response.headers
        version = headers.get("etag", "").removeprefix("W/") or headers.get("last-modified")
        if response.status_code == _RANGE_NOT_SATISFIABLE:  # the file is empty, or has shrunk
            return _Reply(b"", 0, version, response.url)
        if headers.get("content-encoding", "identity") != "identity":
            raise _serves_no_ranges(shown)
        if response.status_code == _OK:  # the server ignores Range
            whole = self._read_small_file(response, shown)
            return _Reply(whole[offset:], len(whole), version, response.url)

        served = _CONTENT_RANGE.fullmatch(headers.get("content-range", ""))
        if served is None:
            raise _serves_no_ranges(shown)
        first, last, size = map(int, served.groups())
        if first != offset or not offset <= last < offset + length:
            raise _serves_no_ranges(shown)
        data = self._read_body(response, length)
        if len(data) != last + 1 - first:
            raise TransientError("the connection dropped")
        return _Reply(data, size, version, response.url)

    def _read_small_file(self, response: httpx2.Response, shown: str) -> bytes:
        """Read a body that is a whole file, and refuse one that is large."""
        declared = response.headers.get("content-length", "")
        if declared.isdigit() and int(declared) > _SMALL_FILE_BYTES:
            raise _serves_no_ranges(shown)
        data = self._read_body(response, _SMALL_FILE_BYTES)
        if len(data) > _SMALL_FILE_BYTES:
            raise _serves_no_ranges(shown)
        return data

    def _read_body(self, response: httpx2.Response, most: int) -> bytes:
        """Read a body, and stop soon after `most` bytes, however many the server sends."""
        body = io.BytesIO()  # joining a list of parts would hold them twice
        for part in response.iter_raw():
            body.write(part)
            self._traffic.add(fetched=len(part))
            if body.tell() > most:
                break
        return body.getvalue()


def _origin(url: httpx2.URL) -> tuple[str, str, int | None]:
    return url.scheme, url.host, url.port


def _serves_no_ranges(shown: str) -> AccessError:
    message = f"the server of {shown} does not serve byte ranges"
    return AccessError(message, "download the file, and name the copy")


def _new_client() -> httpx2.Client:
    try:
        return httpx2.Client(timeout=timeout_seconds(), headers={"Accept-Encoding": "identity"})
    except ImportError:
        raise missing_package("a SOCKS proxy is set, and needs socksio", "socksio") from None
    except OSError as error:
        message = f"the certificates for HTTPS can't be loaded: {error.strerror or error}"
        raise AccessError(message, "correct or unset SSL_CERT_FILE and SSL_CERT_DIR") from None
    except (ValueError, httpx2.InvalidURL):
        hint = "correct or unset HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and NO_PROXY"
        raise AccessError("the proxy settings are not valid", hint) from None


@cache
def _http_of_this_process() -> Http:
    return Http(Traffic())


class _HttpFile(RangedSource):
    """A file on a web server. Reading raises AccessError once it has changed there."""

    def __init__(self, http: Http, resource: Resource) -> None:
        first = http.get_range(resource, 0, _HEAD_BYTES)
        super().__init__(resource.shown, first.size, first.data)
        self.version = first.version
        self._http = http
        self._resource = resource
        self._last_url = first.url

    def _fetch(self, offset: int, length: int) -> bytes:
        data = b""
        while len(data) < length:  # a server may cap the length of a range
            start = offset + len(data)
            reply = self._http.get_range(self._resource, start, length - len(data), self._last_url)
            if reply.size != self.size or reply.version != self.version:
                raise changed_midway(self)
            data += reply.data
            self._last_url = reply.url
        return data[:length]


class Url(Location):
    """An HTTP or HTTPS URL. Its neighbours keep its query, which may grant access to them too."""

    remote = True
    listable = False

    def __init__(self, parts: SplitResult, http: Http) -> None:
        without_query = parts._replace(query="", fragment="").geturl()
        super().__init__(without_secrets(without_query))
        self._parts = parts
        self._http = http

    @property
    def name(self) -> str:
        """The last part of the path, which is empty after a slash."""
        return unquote(posixpath.basename(self._parts.path))

    @property
    def parent(self) -> "Url":
        """The folder that holds it."""
        return self._at(posixpath.dirname(self._parts.path))

    def child(self, relative: str) -> "Url":
        """Return a URL under this folder."""
        folder = self._parts.path.rstrip("/")
        return self._at(f"{folder}/{quote(relative, errors='replace')}")

    def kind(self) -> PathKind:
        """Take it for a file unless it ends with a slash. The server is not asked."""
        if self.name:
            return PathKind.FILE
        return PathKind.FOLDER

    def open(self) -> Source:
        """Open the file, which fetches its first bytes."""
        return self._http.open(Resource(self._parts.geturl(), str(self)))

    def files(self, recursive: bool = True) -> list[str]:
        """Raise AccessError, since HTTP has no way to list a folder."""
        message = f"{self} is a folder, and HTTP can't list one"
        raise AccessError(message, "name a file or an index in it")

    def _at(self, path: str) -> "Url":
        return Url(self._parts._replace(path=path), self._http)
