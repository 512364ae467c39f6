"""Chooses the client that a URL needs: the hub's, plain HTTP, or an object store's."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from ckptscope.core.errors import UsageError
from ckptscope.sources.location import Location
from ckptscope.sources.remote.ranged import Traffic

if TYPE_CHECKING:
    from ckptscope.sources.remote.http import Http
    from ckptscope.sources.remote.hub import Hub


class Network:
    """One job's connections. Each client library is imported only when its scheme is used."""

    def __init__(self, notify: Callable[[str], None]) -> None:
        self._notify = notify
        self.traffic = Traffic()

    def locate(self, url: str) -> Location:
        """Return the location that a URL names.

        Raises:
            UsageError: The URL is not valid.
            AccessError: It names a hub repository that can't be listed.
        """
        from ckptscope.sources.remote.hub_names import parse_hub_name

        try:
            parts = urlsplit(url)
            parts.port  # noqa: B018 - raises if it is not a number
        except ValueError:
            raise UsageError("that URL is not valid", "check its host and port") from None
        hub_name = parse_hub_name(url)
        if hub_name is not None:
            return self._hub.locate(hub_name)
        if parts.scheme in ("http", "https"):
            from ckptscope.sources.remote.http import Url

            return Url(parts, self._http)
        from ckptscope.sources.remote.stores import locate_in_store

        return locate_in_store(url, self.traffic)

    @cached_property
    def _http(self) -> "Http":
        from ckptscope.sources.remote.http import Http

        return Http(self.traffic)

    @cached_property
    def _hub(self) -> "Hub":
        from ckptscope.sources.remote.hub import Hub

        return Hub(self._http, self._notify)
