"""`hf://owner/repo[@revision][/path]`, and the hub's URLs as a browser shows them."""

import os
import re
from typing import NamedTuple
from urllib.parse import unquote

from ckptscope.core.errors import UsageError

_REPOSITORY = r"(?:(?P<kind>model|dataset|space)s/)?(?P<repo>[\w.-]+(?:/[\w.-]+)??)"
_REVISION = r"(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+)"
_PATH = r"(?:/(?P<path>.*))?"
_SHORT = re.compile(rf"hf://{_REPOSITORY.replace('??', '?')}(?:@{_REVISION})?{_PATH}")
_IN_BROWSER = re.compile(rf"/{_REPOSITORY}(?:/(?:blob|tree|resolve)/{_REVISION}{_PATH}|/?)")
_HUB_HOST = re.compile(r"https?://(?:www\.)?(?:huggingface|hf)\.co(?=/)")


class HubName(NamedTuple):
    kind: str  # model, dataset or space
    repo: str
    revision: str | None
    path: str

    def __str__(self) -> str:
        kind = "" if self.kind == "model" else f"{self.kind}s/"
        revision = f"@{self.revision}" if self.revision else ""
        return f"hf://{kind}{self.repo}{revision}/{self.path}".rstrip("/")


def parse_hub_name(url: str) -> HubName | None:
    if url.startswith("hf://"):
        found = _SHORT.fullmatch(url)
        if found is None:
            raise UsageError(
                f"{url} names no repository", "write hf://owner/repo[@revision][/path]"
            )
    else:
        address = re.split(r"[?#]", url)[0]
        mirror = os.environ.get("HF_ENDPOINT", "").rstrip("/")
        if host := _HUB_HOST.match(address):
            found = _IN_BROWSER.fullmatch(address, host.end())
        elif (
            mirror
            and address.startswith(mirror + "/")
            and re.search("/(blob|tree|resolve)/", address)
        ):
            found = _IN_BROWSER.fullmatch(address, len(mirror))
        else:
            found = None
        if found is None:
            return None
    revision = found["revision"] and unquote(found["revision"])
    return HubName(
        found["kind"] or "model", found["repo"], revision, unquote(found["path"] or "").strip("/")
    )
