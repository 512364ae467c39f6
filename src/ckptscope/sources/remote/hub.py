"""The Hugging Face hub. A repository is a folder, at one commit."""

import os
import posixpath
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import httpx2
import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers, validate_repo_id  # type: ignore[attr-defined]

from ckptscope.core.errors import AccessError, NotFoundError, UnreachableError, UsageError
from ckptscope.core.formatting import did_you_mean
from ckptscope.sources.base import Source
from ckptscope.sources.local import LocalFile, LocalPath
from ckptscope.sources.location import Entity, Location, confined
from ckptscope.sources.remote.http import Http, Resource, refusal
from ckptscope.sources.remote.hub_names import HubName

_SIGN_IN = "run `hf auth login` or set HF_TOKEN"


class HubFile(NamedTuple):
    size: int
    sha256: str | None  # of a file in LFS
    blob_id: str

    @property
    def is_masked(self) -> bool:
        """A gated repository lists its files to anyone, with asterisks in place of the hashes."""
        return "*" in (self.sha256 or self.blob_id)


class Snapshot(NamedTuple):
    commit: str
    files: dict[str, HubFile]


class Hub:
    def __init__(self, http: Http, notify: Callable[[str], None]) -> None:
        self._http, self._notify = http, notify
        self._snapshots: dict[HubName, Snapshot] = {}

    def locate(self, name: HubName) -> Location:
        """Where the hub is off or can't be reached, the copy in the cache."""
        if constants.HF_HUB_OFFLINE:
            if cached := _in_cache(name):
                return cached
            message = f"{name} is not in the cache, and HF_HUB_OFFLINE is set"
            raise NotFoundError(message, "unset HF_HUB_OFFLINE, or download it first")
        repository = name._replace(path="", revision=name.revision or "main")
        try:
            if repository not in self._snapshots:
                self._snapshots[repository] = _snapshot(name._replace(path=""), self._http)
        except UnreachableError:
            if not (cached := _in_cache(name)):
                raise
            self._notify(f"the hub can't be reached; using the cached copy of {name}")
            return cached
        return HubPath(name, self._snapshots[repository], self._http)


class HubPath(Location):
    remote = True

    def __init__(self, name: HubName, snapshot: Snapshot, http: Http) -> None:
        super().__init__(str(name))
        self._name, self.snapshot, self._http = name, snapshot, http

    @property
    def parent(self) -> "HubPath":
        return self._at(posixpath.dirname(self._name.path))

    def child(self, relative: str) -> "HubPath":
        return self._at(posixpath.join(self._name.path, relative))

    def entity(self) -> Entity:
        path, files = self._name.path, self.snapshot.files
        if path in files:
            return Entity.FILE
        if not path or self.published():
            return Entity.FOLDER
        raise NotFoundError(
            f"{self} was not found in the repository", did_you_mean(path, files, "files")
        )

    def published(self) -> dict[str, HubFile]:
        """The files under this folder, relative to it."""
        prefix = f"{self._name.path}/".lstrip("/")
        return {
            path[len(prefix) :]: file
            for path, file in self.snapshot.files.items()
            if path.startswith(prefix)
        }

    def files(self, recursive: bool = True) -> list[str]:
        return [path for path in self.published() if recursive or "/" not in path]

    def open(self) -> Source:
        kind, repo, _, path = self._name
        if path not in self.snapshot.files:
            raise NotFoundError(f"{self} was not found in the repository", "check its name")
        commit = self.snapshot.commit
        cached = huggingface_hub.try_to_load_from_cache(repo, path, revision=commit, repo_type=kind)
        if isinstance(cached, str) and os.path.getsize(cached) == self.snapshot.files[path].size:
            return LocalFile(cached, str(self))
        url = huggingface_hub.hf_hub_url(repo, path, repo_type=kind, revision=commit)
        return self._http.open(Resource(url, str(self), build_hf_headers(), _refusal))

    def _at(self, path: str) -> "HubPath":
        return HubPath(self._name._replace(path=path), self.snapshot, self._http)


def _snapshot(name: HubName, http: Http) -> Snapshot:
    """Asked through our own client, so that our time-outs and retries apply."""

    def pages(question: str) -> Iterator[Any]:
        url = f"{constants.ENDPOINT}/api/{name.kind}s/{name.repo}{question}"
        return http.json_pages(Resource(url, str(name), build_hf_headers(), _refusal))

    try:
        validate_repo_id(name.repo)
    except ValueError:
        raise UsageError(
            f"{name} is not a valid repository name", "write hf://owner/repo"
        ) from None
    try:
        info = next(pages(f"/revision/{quote(name.revision, safe='')}" if name.revision else ""))
        commit = str(info.get("sha") or name.revision or "main")
        entries = chain.from_iterable(pages(f"/tree/{quote(commit, safe='')}?recursive=true"))
        files = {
            entry["path"]: HubFile(
                int(entry["size"]), (entry.get("lfs") or {}).get("oid"), entry["oid"]
            )
            for entry in entries
            if entry["type"] == "file" and confined(entry["path"]) == entry["path"]
        }
    except (ValueError, KeyError, TypeError, AttributeError, httpx2.HTTPError, httpx2.InvalidURL):
        raise AccessError(
            f"the hub's answer about {name} makes no sense", "check HF_ENDPOINT"
        ) from None
    return Snapshot(commit, files)


def _refusal(shown: str, status: int, headers: Mapping[str, str]) -> AccessError:
    code = headers.get("x-error-code")
    if code == "GatedRepo":
        return AccessError(f"{shown} is gated", f"accept its terms on its page, then {_SIGN_IN}")
    if code == "RevisionNotFound":
        return NotFoundError(
            f"{shown}: that revision was not found", "name a branch, tag or commit"
        )
    if code == "RepoNotFound" or status == 404:
        return NotFoundError(
            f"{shown} was not found", f"check its name; if it is private, {_SIGN_IN}"
        )
    if status in (401, 403):
        message = (
            f"access to {shown} is unauthorized (HTTP {status}); it may be private, or not exist"
        )
        return AccessError(message, f"check its name, and {_SIGN_IN} to a token that may read it")
    return refusal(shown, status, headers)


def _in_cache(name: HubName) -> LocalPath | None:
    repository = Path(constants.HF_HUB_CACHE, f"{name.kind}s--{name.repo.replace('/', '--')}")
    revision = name.revision or "main"
    reference = repository / "refs" / revision
    commit = reference.read_text().strip() if reference.is_file() else revision
    path = repository / "snapshots" / commit / name.path
    return LocalPath(str(path)) if path.exists() else None
