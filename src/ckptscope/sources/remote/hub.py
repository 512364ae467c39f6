"""Reads a repository on the Hugging Face hub as a folder, at one commit."""

import os
import posixpath
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx2
import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers, validate_repo_id  # type: ignore[attr-defined]

from ckptscope.core.errors import AccessError, NotFoundError, UnreachableError, UsageError
from ckptscope.core.formatting import did_you_mean
from ckptscope.sources.base import Source
from ckptscope.sources.local import LocalFile, LocalPath
from ckptscope.sources.location import Location, PathKind, confined
from ckptscope.sources.remote.http import Http, Resource, status_error
from ckptscope.sources.remote.hub_names import HubName

_SIGN_IN = "run `hf auth login` or set HF_TOKEN"
# What reading an answer may raise, if it is not what the hub would send.
_BAD_ANSWER = (ValueError, KeyError, TypeError, AttributeError, httpx2.HTTPError, httpx2.InvalidURL)


@dataclass(frozen=True)
class HubFile:
    """What the hub's listing says of one file."""

    size: int
    sha256: str | None  # of a file in LFS
    blob_id: str

    @property
    def is_masked(self) -> bool:
        """Whether its hash is all asterisks, as a gated repository lists it to strangers."""
        return "*" in (self.sha256 or self.blob_id)


@dataclass(frozen=True)
class Snapshot:
    """A repository's files at one commit, by path."""

    commit: str
    files: dict[str, HubFile]


class Hub:
    """A client of the hub, which lists each repository once and then stays at that commit."""

    def __init__(self, http: Http, notify: Callable[[str], None]) -> None:
        self._http = http
        self._notify = notify
        self._snapshots: dict[HubName, Snapshot] = {}

    def locate(self, name: HubName) -> Location:
        """Return a path on the hub, or its cached copy if the hub is off or can't be reached."""
        if constants.HF_HUB_OFFLINE:
            cached = _cached_copy(name)
            if cached is None:
                message = f"{name} is not in the cache, and HF_HUB_OFFLINE is set"
                raise NotFoundError(message, "unset HF_HUB_OFFLINE, or download it first")
            return cached
        try:
            return HubPath(name, self._snapshot_of(name), self._http)
        except UnreachableError:
            cached = _cached_copy(name)
            if cached is None:
                raise
            self._notify(f"the hub can't be reached; using the cached copy of {name}")
            return cached

    def _snapshot_of(self, name: HubName) -> Snapshot:
        repository = replace(name, path="")
        key = replace(repository, revision=name.revision or "main")
        if key not in self._snapshots:
            self._snapshots[key] = _fetch_snapshot(repository, self._http)
        return self._snapshots[key]


class HubPath(Location):
    """A file or a folder in a snapshot of a repository."""

    remote = True

    def __init__(self, name: HubName, snapshot: Snapshot, http: Http) -> None:
        super().__init__(str(name))
        self.snapshot = snapshot
        self._name = name
        self._http = http

    @property
    def parent(self) -> "HubPath":
        """The folder that holds it."""
        return self._at(posixpath.dirname(self._name.path))

    def child(self, relative: str) -> "HubPath":
        """Return a path under this folder."""
        return self._at(posixpath.join(self._name.path, relative))

    def kind(self) -> PathKind:
        """Return whether the listing has it as a file or as a folder."""
        path = self._name.path
        if path in self.snapshot.files:
            return PathKind.FILE
        if not path or self.published():
            return PathKind.FOLDER
        hint = did_you_mean(path, self.snapshot.files, "files")
        raise NotFoundError(f"{self} was not found in the repository", hint)

    def published(self) -> dict[str, HubFile]:
        """Return the listing's files under this folder, by their paths relative to it."""
        prefix = f"{self._name.path}/".lstrip("/")
        return {
            path.removeprefix(prefix): file
            for path, file in self.snapshot.files.items()
            if path.startswith(prefix)
        }

    def files(self, recursive: bool = True) -> list[str]:
        """List a folder's files, relative to it."""
        return [path for path in self.published() if recursive or "/" not in path]

    def open(self) -> Source:
        """Open the file's copy in the cache if that is whole, and else the one on the hub."""
        name = self._name
        listed = self.snapshot.files.get(name.path)
        if listed is None:
            raise NotFoundError(f"{self} was not found in the repository", "check its name")
        commit = self.snapshot.commit
        cached = huggingface_hub.try_to_load_from_cache(
            name.repo, name.path, revision=commit, repo_type=name.kind
        )
        if isinstance(cached, str) and os.path.getsize(cached) == listed.size:
            return LocalFile(cached, str(self))
        url = huggingface_hub.hf_hub_url(name.repo, name.path, repo_type=name.kind, revision=commit)
        return self._http.open(_hub_resource(url, name))

    def _at(self, path: str) -> "HubPath":
        return HubPath(replace(self._name, path=path), self.snapshot, self._http)


def _hub_resource(url: str, name: HubName) -> Resource:
    return Resource(url, str(name), build_hf_headers(), _hub_status_error)


def _fetch_snapshot(name: HubName, http: Http) -> Snapshot:
    """List a repository through our own client, so that our time-outs and retries apply."""
    try:
        validate_repo_id(name.repo)
    except ValueError:
        message = f"{name} is not a valid repository name"
        raise UsageError(message, "write hf://owner/repo") from None
    try:
        commit = _fetch_commit(name, http)
        return Snapshot(commit, _fetch_files(name, commit, http))
    except _BAD_ANSWER:
        message = f"the hub's answer about {name} makes no sense"
        raise AccessError(message, "check HF_ENDPOINT") from None


def _fetch_commit(name: HubName, http: Http) -> str:
    """Ask which commit a revision stands for."""
    route = ""
    if name.revision:
        route = f"/revision/{quote(name.revision, safe='')}"
    info = next(_api_pages(name, route, http))
    return str(info.get("sha") or name.revision or "main")


def _fetch_files(name: HubName, commit: str, http: Http) -> dict[str, HubFile]:
    """Ask for a commit's files, and leave out any whose path could lead elsewhere."""
    files = {}
    for page in _api_pages(name, f"/tree/{quote(commit, safe='')}?recursive=true", http):
        for entry in page:
            if entry["type"] == "file" and confined(entry["path"]) == entry["path"]:
                lfs = entry.get("lfs") or {}
                files[entry["path"]] = HubFile(int(entry["size"]), lfs.get("oid"), entry["oid"])
    return files


def _api_pages(name: HubName, route: str, http: Http) -> Iterator[Any]:
    url = f"{constants.ENDPOINT}/api/{name.kind}s/{name.repo}{route}"
    return http.json_pages(_hub_resource(url, name))


def _hub_status_error(shown: str, status: int, headers: Mapping[str, str]) -> AccessError:
    """Return the error for a request that the hub refused, with the remedy for its reason."""
    code = headers.get("x-error-code")
    if code == "GatedRepo":
        return AccessError(f"{shown} is gated", f"accept its terms on its page, then {_SIGN_IN}")
    if code == "RevisionNotFound":
        hint = "name a branch, tag or commit"
        return NotFoundError(f"{shown}: that revision was not found", hint)
    if code == "RepoNotFound" or status == 404:
        hint = f"check its name; if it is private, {_SIGN_IN}"
        return NotFoundError(f"{shown} was not found", hint)
    if status in (401, 403):
        message = (
            f"access to {shown} is unauthorized (HTTP {status}); it may be private, or not exist"
        )
        return AccessError(message, f"check its name, and {_SIGN_IN} to a token that may read it")
    return status_error(shown, status, headers)


def _cached_copy(name: HubName) -> LocalPath | None:
    """Return where huggingface_hub's cache has a path, if it has."""
    repository = Path(constants.HF_HUB_CACHE, f"{name.kind}s--{name.repo.replace('/', '--')}")
    commit = name.revision or "main"
    reference = repository / "refs" / commit
    if reference.is_file():  # it is a branch or a tag
        commit = reference.read_text().strip()
    path = repository / "snapshots" / commit / name.path
    if not path.exists():
        return None
    return LocalPath(str(path))
