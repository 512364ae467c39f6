"""Takes the folders out of paths, since they name people, clients and machines."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path, PurePath

from ckptscope.sources.session import is_url
from ckptscope.views.privacy.keys import Extent, keyed_values, replace_extents

_GAP = "…/"

_NAME = r"""[^\s"'`,;:<>|()\[\]{}\\/]+"""
_SLASH = r"(?:\\{0,7}/)+"  # JSON may escape it
_SEPARATOR = r"[\\/]+"
_USUAL_ROOTS = (
    "home|Users|root|tmp|mnt|data|work|workspace|scratch|var|opt|srv|private|content|media|Volumes"
)
_FILE_SCHEME = r"(?:file|ssh|sftp|scp|rsync|smb|nfs)://"
_URL = (
    rf"(?<![\w+.-])(?!{_FILE_SCHEME})(?:[A-Za-z][\w+.-]{{1,30}}:(?:\\{{0,7}}/){{2}}|https?:/)"
    r"""(?![\\/])(?:\\{0,7}/|[^\s"',;<>|\\])+"""
)
# A path may follow an escaped line break, a host's colon, or a shell's `>` or `:-`.
_NOT_INSIDE_A_PATH = r"(?:(?<![\w/\\…<-])|(?<=\\[nrt])|(?<=:-))"
# A home's name says whose it is, so it goes in any case.
_HOME = rf"\\{{0,7}}/(?:home|Users){_SLASH}{_NAME}"
_POSIX_START = rf"(?:{_FILE_SCHEME}[\w.@:-]*|~[\w.-]*|\$\w+|\$\{{[\w.:]+\}}|\.\.?)(?=\\{{0,7}}/)"
_WINDOWS_START = (
    rf"[A-Za-z]:{_SEPARATOR}Users{_SEPARATOR}{_NAME}"
    rf"|(?:[A-Za-z]:|\\\\{_NAME})(?=[\\/])|(?:~|\.\.?|%\w+%)(?=\\+(?![\\/nrt\"']))"
)

_WHOLE_HOME = re.compile(
    rf"(?:(?:[A-Za-z]:)?{_SEPARATOR}(?:home|Users){_SEPARATOR}{_NAME}|~[\w.-]+)[\\/]*"
)
_WHOLE_PATH = re.compile(rf"""(?:{_POSIX_START}|{_WINDOWS_START}|(?=\\{{0,7}}/[^/\s]))[^\n,="']*""")
_RELATIVE_PATH = re.compile(r"""(?=.*[\\/])[\w.@+-][^\n,:="'<>|{}]*""")
_SEVERAL_PARTS = re.compile(r" -| [/~.$]|\\n[/~]")  # of a command, or of a list of paths
_RELATIVE_WORD = re.compile(
    rf"(?P<url>{_URL})|(?:(?<![\w/\\.@+~$…<-])|(?<=\\[nrt]))"
    r"(?P<path>[\w.@+*-]+(?:(?:\\{0,7}/[\w.@+*-]+)+|(?:\\+[\w.@+*-]+)+))"
)

_KEY_OF_A_PATH = re.compile(
    r"(?:dir|directory|folder|path|file|filename|root|ckpt|checkpoint)s?$|\b(?:paths|dirs)\.",
    re.IGNORECASE,
)
_KEY_OF_AN_ARGUMENT = re.compile(
    r"(?:^|\.)-[\w-]+$|(?:args|arguments)$|(?:argv|cmd|command|cmdline|overrides)\b", re.IGNORECASE
)
_KEY_OF_A_NAME = re.compile(
    r"(?:name|repo|monitor|metric)[^.]*$|(?:model|dataset|tokenizer|project|id)$", re.IGNORECASE
)
_KEY_OF_A_METRIC = re.compile(r"monitor|metric", re.IGNORECASE)
_PROGRAM = re.compile(
    r"\b(?:python|torchrun|deepspeed|bash|srun|sbatch)[\d.]* |\w\.(?:py|sh)[\s\"',\\]"
)
_FILE_NAME = re.compile(r"\S*\.[A-Za-z]\w{0,11}")
_USUAL_FILE = re.compile(
    r"\S*\.(?:py|sh|ipynb|ya?ml|toml|jsonl?|txt|[ct]sv|log|db|parquet|arrow|tar|gz|zip|pth?|ckpt"
    r"|bin|safetensors|onnx|gguf|pkl|np[yz]|h5|wav|png|jpg)"
)
_THREE_LEVELS = re.compile(r"[\w.@+-]+/[\w.@+-]+/[\w.@+/-]*")
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_WEB_ADDRESS = re.compile(r"[\w.-]+\.(?:com|org|net|co|io|ai)/.*")
_FRACTION = re.compile(r"[\d./-]+")  # or a date


def _rooted_folders(root: str) -> re.Pattern[str]:
    """Return a pattern for the folders of a path whose start shows it to be one.

    A URL matches too, as the group `url`, so that nothing in it is taken for a path.

    Args:
        root: A pattern for the first folder of an absolute path.
    """
    posix_start = rf"(?:{_POSIX_START})?{_HOME}|{_POSIX_START}|{_SLASH}(?:{root})(?={_SLASH})"
    posix = rf"(?:{_NOT_INSIDE_A_PATH}(?:{posix_start})|{_HOME})(?:{_SLASH}(?:{_NAME}{_SLASH})*)?"
    windows_folder = rf"""{_NAME}{_SEPARATOR}(?![\\"'])"""
    windows = rf"{_NOT_INSIDE_A_PATH}(?:{_WINDOWS_START})(?:{_SEPARATOR}(?:{windows_folder})*)?"
    return re.compile(rf"(?P<url>{_URL})|{posix}|{windows}")


_ANY_ROOTED_FOLDERS = _rooted_folders(_NAME)


class FolderCensor:
    """A filter for all the text of a page or a document, such as findings and tensors' names.

    Args:
        has_graph: Whether the text may have a graph's names, which look like absolute paths.
        kept: Paths that stay whole, since the user chose to show them.
        shortened: Files that keep only their last folder, so that two models can be told apart.
    """

    def __init__(
        self, has_graph: bool, kept: Collection[str] = (), shortened: Collection[str] = ()
    ) -> None:
        self._kept = "\0".join(kept)
        self._folders = _ANY_ROOTED_FOLDERS
        if has_graph:
            self._folders = _rooted_folders(_USUAL_ROOTS)
        prefixes = {_hidden_prefix(path) for path in shortened if not is_url(path)} - {""}
        longest_first = sorted(prefixes, key=len, reverse=True)
        any_prefix = "|".join(map(re.escape, longest_first)) or "(?!)"
        self._prefixes = re.compile(rf"(?<![\w./\\…-])(?:{any_prefix})")

    def censor(self, text: str) -> str:
        """Return the text without the folders of the paths in it."""
        if not _has_separator(text):
            return text
        return self._folders.sub(self._replacement, self._prefixes.sub("", text))

    def _replacement(self, folders: re.Match[str]) -> str:
        if folders["url"] or folders[0] in self._kept:
            return folders[0]
        return _GAP


def hide_folders(key: str, text: str) -> str:
    """Return a string from metadata, where a trainer may have left its machine's paths."""
    if not _has_separator(text):
        return text
    if _is_one_path(key, text):
        return _last_part(text)
    return replace_extents(text, _folders_within(key, text), _GAP)


def _has_separator(text: str) -> bool:
    return "/" in text or "\\" in text


def _folders_within(key: str, text: str) -> Iterator[Extent]:
    """Yield where the text has the folders of a path. The extents may overlap."""
    for folders in _ANY_ROOTED_FOLDERS.finditer(text):
        if not folders["url"]:
            yield folders.span()

    if _PROGRAM.search(text):
        key += ".command"
    starts_with_key = set()
    for value in keyed_values(key, text):
        starts_with_key.add(value.start)
        if not value.is_nested and _is_one_path(value.key, text[value.start : value.end]):
            yield _folders_of(text, value.start, value.end)

    for word in _RELATIVE_WORD.finditer(text):
        path = word["path"]
        if path is None:
            continue
        is_positional = word.start() not in starts_with_key and _is_argument_path(key, path)
        if is_positional or _is_path_in_prose(path):
            yield _folders_of(text, *word.span())


def _is_one_path(key: str, value: str) -> bool:
    """Return whether the whole of a value is a path that has folders."""
    if _SEVERAL_PARTS.search(value) or not _has_separator(value.strip("\\/")):
        return _WHOLE_HOME.fullmatch(value) is not None and _has_separator(value)
    if _WHOLE_PATH.fullmatch(value):
        return True
    if not _RELATIVE_PATH.fullmatch(value):
        return False
    # `owner/model` and `train/loss` look like a path too, so the key or a file's name must agree.
    if _KEY_OF_A_PATH.search(key):
        return not _is_name(key, value)
    if _is_file(value) or _is_deep_path(key, value):
        return True
    return " " not in value and _is_argument_path(key, value)


def _is_deep_path(key: str, value: str) -> bool:
    """Return whether a value has more levels than a name on the hub, as `runs/acme/7` has.

    A metric may have as many, and so may a key, which itself stands under none.
    """
    if not key or _KEY_OF_A_METRIC.search(key) or not _THREE_LEVELS.fullmatch(value):
        return False
    return not (_FRACTION.fullmatch(value) or _WEB_ADDRESS.fullmatch(value))


def _is_name(key: str, value: str) -> bool:
    """Return whether a value is a name with a slash in it, such as a model's on the hub."""
    if not _HUB_NAME.fullmatch(value) or _USUAL_FILE.fullmatch(value):
        return False
    return _KEY_OF_A_NAME.search(key) is not None


def _is_file(path: str) -> bool:
    if _WEB_ADDRESS.fullmatch(path):
        return False
    if _HUB_NAME.fullmatch(path):  # as `ggml-org/llama.cpp` is no file
        return _USUAL_FILE.fullmatch(path) is not None
    return _FILE_NAME.fullmatch(path) is not None


def _is_path_in_prose(word: str) -> bool:
    """Return whether a word with no key is a path. Its backslashes may be escapes."""
    return _is_file(word) and ("/" in word or _USUAL_FILE.fullmatch(word) is not None)


def _is_argument_path(key: str, word: str) -> bool:
    """Return whether a word is an argument of a command, where a slash mostly means a path."""
    if "/" not in word or not _KEY_OF_AN_ARGUMENT.search(key):
        return False
    return not (_is_name(key, word) or _FRACTION.fullmatch(word) or _WEB_ADDRESS.fullmatch(word))


def _folders_of(text: str, start: int, end: int) -> Extent:
    """Return where the folders are of the path between these positions."""
    path = text[start:end].rstrip("\\/")
    return start, start + max(path.rfind("/"), path.rfind("\\")) + 1


def _last_part(path: str) -> str:
    if _WHOLE_HOME.fullmatch(path):
        return _GAP
    return _GAP + re.split(_SEPARATOR, path.rstrip("\\/"))[-1]


def _hidden_prefix(path: str) -> str:
    """Return the start of a file's path, up to its last folder, or with it if that tells much."""
    hidden = os.path.dirname(path)
    last_folder = Path(os.path.abspath(hidden))
    if last_folder != Path.home() and last_folder.parent.name != "snapshots":
        hidden = os.path.dirname(hidden)
    if not PurePath(hidden).name:
        return ""
    return os.path.join(hidden, "")
