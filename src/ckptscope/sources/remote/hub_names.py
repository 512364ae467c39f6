"""Parses `hf://owner/repo[@revision][/path]`, and the hub's URLs as a browser shows them."""

import os
import re
from dataclasses import dataclass
from urllib.parse import unquote

from ckptscope.core.errors import UsageError

_KIND = r"(?:(?P<kind>model|dataset|space)s/)?"
_REVISION = r"(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+)"
_PATH = r"(?:/(?P<path>.*))?"
_VIEW = r"/(?:blob|tree|resolve)/"
_HF_URL = re.compile(rf"hf://{_KIND}(?P<repo>[\w.-]+(?:/[\w.-]+)?)(?:@{_REVISION})?{_PATH}")
# A name without an owner is tried first, so that `/gpt2/blob/main/x` is not the repo `gpt2/blob`.
_PAGE = re.compile(rf"/{_KIND}(?P<repo>[\w.-]+(?:/[\w.-]+)??)(?:{_VIEW}{_REVISION}{_PATH}|/?)")
_HUB_HOST = re.compile(r"https?://(?:www\.)?(?:huggingface|hf)\.co(?=/)")


@dataclass(frozen=True)
class HubName:
    """A repository on the hub, or a path in one. `str()` of it is its `hf://` URL."""

    kind: str  # model, dataset or space
    repo: str
    revision: str | None
    path: str

    def __str__(self) -> str:
        repository = self.repo
        if self.kind != "model":
            repository = f"{self.kind}s/{repository}"
        if self.revision:
            repository = f"{repository}@{self.revision}"
        return f"hf://{repository}/{self.path}".rstrip("/")


def parse_hub_name(url: str) -> HubName | None:
    """Return what a URL names on the hub, or None if it is not one of the hub's.

    Raises:
        UsageError: It begins with `hf://`, and names no repository.
    """
    if not url.startswith("hf://"):
        return _parse_page(url)
    match = _HF_URL.fullmatch(url)
    if match is None:
        raise UsageError(f"{url} names no repository", "write hf://owner/repo[@revision][/path]")
    return _name_in(match)


def _parse_page(url: str) -> HubName | None:
    """Parse the URL of a page on the hub, or on the mirror that HF_ENDPOINT names."""
    address = re.split(r"[?#]", url)[0]
    host = _HUB_HOST.match(address)
    mirror = os.environ.get("HF_ENDPOINT", "").rstrip("/")
    match = None
    if host:
        match = _PAGE.fullmatch(address, host.end())
    elif mirror and address.startswith(f"{mirror}/") and re.search(_VIEW, address):
        match = _PAGE.fullmatch(address, len(mirror))
    if match is None:
        return None
    return _name_in(match)


def _name_in(match: re.Match[str]) -> HubName:
    revision = match["revision"]
    if revision is not None:
        revision = unquote(revision)
    path = unquote(match["path"] or "").strip("/")
    return HubName(match["kind"] or "model", match["repo"], revision, path)
