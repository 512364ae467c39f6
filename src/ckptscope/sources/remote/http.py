"""HTTP by Range requests."""

import posixpath
import re
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple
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
from ckptscope.sources.location import Entity, Location
from ckptscope.sources.remote.ranged import Ranged, Traffic
from ckptscope.sources.remote.retries import (
    PASSING_STATUSES,
    PassingFault,
    retrying,
    timeout_seconds,
)

_HEAD_BYTES = 64 << 10
_SMALL_FILE_BYTES = 1 << 20  # taken whole from a server that ignores Range
_MOST_REDIRECTS = 10

Refusal = Callable[[str, int, Mapping[str, str]], AccessError]


def refusal(shown: str, status: int, headers: Mapping[str, str]) -> AccessError:
    if status in (404, 410):
        return NotFoundError(f"{shown} was not found (HTTP {status})", "check the URL")
    if status in (401, 403):
        hint = "use a URL that grants access; a signed one may have expired"
        return ForbiddenError(f"access to {shown} is not authorized (HTTP {status})", hint)
    return AccessError(f"can't read {shown}: the server answered HTTP {status}", "check the URL")


class Resource(NamedTuple):
    url: str
    shown: str
    secret_headers: Mapping[str, str] = {}  # sent to the URL's own origin, and to no other
    refusal: Refusal = refusal


class _Reply(NamedTuple):
    data: bytes
    size: int  # of the whole file
    version: str | None
    url: httpx2.URL  # after redirects


class Http:
    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self._client = _new_client()
        weakref.finalize(self, self._client.close)

    def __reduce__(self) -> tuple[Any, ...]:
        return _http_of_this_process, ()

    def json_pages(self, resource: Resource) -> Iterator[Any]:
        """A JSON answer, and each further page that it links to on the same server."""
        home = httpx2.URL(resource.url)

        def attempt() -> httpx2.Response:
            # The client drops the Authorization header on a redirect to another origin.
            response = self._client.get(url, headers=resource.secret_headers, follow_redirects=True)
            if response.status_code in PASSING_STATUSES:
                raise PassingFault(
                    f"the server answered HTTP {response.status_code}", response.headers
                )
            return response

        url, seen = home, set()
        while url not in seen:
            seen.add(url)
            response = retrying(resource.shown, attempt)
            if response.status_code != 200:
                raise resource.refusal(resource.shown, response.status_code, response.headers)
            yield response.json()
            if following := response.links.get("next", {}).get("url"):
                url = home.copy_with(raw_path=url.join(following).raw_path)

    def open(self, resource: Resource) -> Source:
        return _HttpFile(self, resource)

    def get(
        self, resource: Resource, offset: int, length: int, url: httpx2.URL | None = None
    ) -> _Reply:
        try:
            return retrying(resource.shown, lambda: self._follow(resource, url, offset, length))
        except (httpx2.InvalidURL, UnicodeError):
            raise AccessError(
                f"{resource.shown} is or leads to an invalid URL", "check it"
            ) from None

    def _follow(
        self, resource: Resource, known: httpx2.URL | None, offset: int, length: int
    ) -> _Reply:
        home = httpx2.URL(resource.url)
        url = known or home
        for _ in range(_MOST_REDIRECTS):
            if url.scheme not in ("http", "https"):
                break
            headers = {"Range": f"bytes={offset}-{offset + length - 1}"}
            if (url.scheme, url.host, url.port) == (home.scheme, home.host, home.port):
                headers |= resource.secret_headers
            self._traffic.add(1, 0)
            with self._client.stream("GET", url, headers=headers) as response:
                status = response.status_code
                if status in (200, 206, 416):
                    return self._reply(response, resource.shown, offset, length)
                self._body(response, _HEAD_BYTES)  # so that the connection can be used again
            if response.has_redirect_location:
                url = url.join(response.headers["location"])
            elif status in PASSING_STATUSES:
                raise PassingFault(f"the server answered HTTP {status}", response.headers)
            elif known and known != home:  # the signed URL that we were sent to has expired
                url, known = home, None
            else:
                raise resource.refusal(resource.shown, status, response.headers)
        raise AccessError(
            f"{resource.shown} redirects without end, or away from HTTP", "check the URL"
        )

    def _reply(self, response: httpx2.Response, shown: str, offset: int, length: int) -> _Reply:
        headers = response.headers
        version = headers.get("etag", "").removeprefix("W/") or headers.get("last-modified")
        if response.status_code == 416:  # the file is empty, or has shrunk
            return _Reply(b"", 0, version, response.url)
        unusable = AccessError(
            f"the server of {shown} does not serve byte ranges",
            "download the file, and name the copy",
        )
        if headers.get("content-encoding", "identity") != "identity":
            raise unusable
        if response.status_code == 200:
            declared = headers.get("content-length", "")
            if declared.isdigit() and int(declared) > _SMALL_FILE_BYTES:
                raise unusable
            data = self._body(response, _SMALL_FILE_BYTES)
            if len(data) > _SMALL_FILE_BYTES:
                raise unusable
            return _Reply(data[offset:], len(data), version, response.url)
        served = re.fullmatch(
            r"bytes (\d{1,19})-(\d{1,19})/(\d{1,19})", headers.get("content-range", "")
        )
        if not served or int(served[1]) != offset or not offset <= int(served[2]) < offset + length:
            raise unusable
        data = self._body(response, length)
        if len(data) != int(served[2]) + 1 - offset:
            raise PassingFault("the connection dropped")
        return _Reply(data, int(served[3]), version, response.url)

    def _body(self, response: httpx2.Response, most: int) -> bytes:
        """Stops soon after `most` bytes, however many the server sends."""
        parts, size = [], 0
        for part in response.iter_raw():
            parts.append(part)
            size += len(part)
            self._traffic.add(0, len(part))
            if size > most:
                break
        return b"".join(parts)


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


class _HttpFile(Ranged):
    def __init__(self, http: Http, resource: Resource) -> None:
        first = http.get(resource, 0, _HEAD_BYTES)
        super().__init__(resource.shown, first.size, first.data)
        self._http, self._resource = http, resource
        self.version, self._url = first.version, first.url

    def _fetch(self, offset: int, length: int) -> bytes:
        data = b""
        while len(data) < length:  # a server may cap the length of a range
            reply = self._http.get(
                self._resource, offset + len(data), length - len(data), self._url
            )
            if (reply.size, reply.version) != (self.size, self.version):
                raise changed_midway(self)
            data, self._url = data + reply.data, reply.url
        return data[:length]


class Url(Location):
    remote = True
    listable = False

    def __init__(self, parts: SplitResult, http: Http) -> None:
        super().__init__(without_secrets(parts._replace(query="", fragment="").geturl()))
        self._parts, self._http = parts, http

    @property
    def name(self) -> str:
        return unquote(posixpath.basename(self._parts.path))

    @property
    def parent(self) -> "Url":
        return Url(self._parts._replace(path=posixpath.dirname(self._parts.path)), self._http)

    def child(self, relative: str) -> "Url":
        path = f"{self._parts.path.rstrip('/')}/{quote(relative, errors='replace')}"
        return Url(self._parts._replace(path=path), self._http)

    def entity(self) -> Entity:
        return Entity.FILE if self.name else Entity.FOLDER

    def open(self) -> Source:
        return self._http.open(Resource(self._parts.geturl(), str(self)))

    def files(self, recursive: bool = True) -> list[str]:
        raise AccessError(
            f"{self} is a folder, and HTTP can't list one", "name a file or an index in it"
        )
