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
_APOSTROPHE = r"(?<=\w)'(?=\w)"
_USUAL_EXTENSION = (
    r"\.(?:py|sh|ipynb|ya?ml|toml|jsonl?|txt|[ct]sv|log|db|parquet|arrow|tar|gz|zip|pth?|ckpt"
    r"|bin|safetensors|onnx|gguf|pkl|np[yz]|h5|wav|png|jpg)"
)

# A folder's name may have punctuation and spaces: `lr=0.1,bs=4`, `My Drive`, `run (1)`. Only the
# slash after it shows that it is one. It ends before a flag, a setting or another path, and it
# doesn't run on after a file's name.
_PIECE = rf"""(?:(?!{_USUAL_EXTENSION}[\s,:)\]])[^\s"'`;<>|{{}}\\/]|{_APOSTROPHE})++"""
_SPACE_IN_A_NAME = r"(?<!:) (?!--?\w|[~$.]|&&|[\w.-]+=)"
_FOLDER = rf"(?:{_PIECE}(?:{_SPACE_IN_A_NAME}{_PIECE}){{0,5}}(?<![,:(\[])|{_NAME})"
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
_USER = rf"(?:{_FOLDER}(?=[\\/])|{_NAME})"
_HOME = rf"\\{{0,7}}/(?:home|Users){_SLASH}{_USER}"
_POSIX_START = rf"(?:{_FILE_SCHEME}[\w.@:-]*|~[\w.-]*|\$\w+|\$\{{[\w.:]+\}}|\.\.?)(?=\\{{0,7}}/)"
_WINDOWS_START = (
    rf"[A-Za-z]:{_SEPARATOR}Users{_SEPARATOR}{_USER}"
    rf"|(?:[A-Za-z]:|\\\\{_NAME})(?=[\\/])|(?:~|\.\.?|%\w+%)(?=\\+(?![\\/nrt\"']))"
)

_WHOLE_HOME = re.compile(
    rf"(?:(?:[A-Za-z]:)?{_SEPARATOR}(?:home|Users){_SEPARATOR}{_FOLDER}|~[\w.-]+)[\\/]*"
)
_REST_OF_A_PATH = rf"""(?:[^\n"']|{_APOSTROPHE})*+"""
_WHOLE_PATH = re.compile(
    rf"(?:{_POSIX_START}|{_WINDOWS_START}|(?=\\{{0,7}}/[^/\s])){_REST_OF_A_PATH}"
)
_RELATIVE_PATH = re.compile(
    rf"""(?!.*[<>|])[\w.@+-](?:[^\n:"'{{}}\\/]|{_APOSTROPHE})*+[\\/]{_REST_OF_A_PATH}"""
)
_SEVERAL_PARTS = re.compile(r" --?\w|\.(?:py|sh) | [/~.$]|\\n[/~]")  # of a command, or a list
_SETTING = re.compile(r"[\w.@+-]+=")
_FILE_IN_FOLDERS = re.compile(rf"(?:{_FOLDER}{_SEPARATOR})++[^\\/:]*{_USUAL_EXTENSION}")

_PLAIN_NAME = r"[\w.@+*-]+"
_RELATIVE_FILE = (
    rf"{_PLAIN_NAME}(?:\\{{0,7}}/(?>{_FOLDER}(?=\\{{0,7}}/))){{0,24}}"
    rf"\\{{0,7}}/[\w.@+*=,-]+?{_USUAL_EXTENSION}(?![\w/-]|\.\w)"
)
_NEXT_LEVEL = r"[\w.@+*=-]+"
_RELATIVE_WORD = re.compile(
    rf"(?P<url>{_URL})|(?:(?<![\w/\\.@+~$…<-])|(?<=\\[nrt]))(?P<path>{_RELATIVE_FILE}"
    rf"|{_PLAIN_NAME}(?:(?:\\{{0,7}}/{_NEXT_LEVEL})+|(?:\\+{_NEXT_LEVEL})+))"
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
_KEY_OF_PROSE = re.compile(r"note|description|comment|summary|doc|text|prompt", re.IGNORECASE)
_KEY_OF_A_METRIC = re.compile(r"monitor|metric", re.IGNORECASE)
_PROGRAM = re.compile(
    r"\b(?:python|torchrun|deepspeed|bash|srun|sbatch)[\d.]* |\w\.(?:py|sh)[\s\"',\\]"
)
_FILE_NAME = re.compile(r"\S*\.[A-Za-z]\w{0,11}")
_USUAL_FILE = re.compile(rf".*{_USUAL_EXTENSION}")
_THREE_LEVELS = re.compile(r"[\w.@+-]+/[\w.@+=-]+/[\w.@+=,/-]*")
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
    posix = rf"(?:{_NOT_INSIDE_A_PATH}(?:{posix_start})|{_HOME})(?:{_SLASH}(?:{_FOLDER}{_SLASH})*)?"
    windows_folder = rf"""{_FOLDER}{_SEPARATOR}(?![\\"'])"""
    windows = rf"{_NOT_INSIDE_A_PATH}(?:{_WINDOWS_START})(?:{_SEPARATOR}(?:{windows_folder})*)?"
    return re.compile(rf"(?P<url>{_URL})|{posix}|{windows}")


_ANY_ROOTED_FOLDERS = _rooted_folders(_FOLDER)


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
        prefixes = _hidden_prefixes([path for path in shortened if not is_url(path)])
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
    if _SETTING.match(value):  # its path starts after the equals sign
        return False
    if " " in value:
        return _is_file_with_spaces(key, value)
    return _is_file(value) or _is_deep_path(key, value) or _is_argument_path(key, value)


def _is_file_with_spaces(key: str, value: str) -> bool:
    """Return whether a value is like `My Drive/last.ckpt`, and not words that end with a path."""
    if _KEY_OF_PROSE.search(key) or _KEY_OF_AN_ARGUMENT.search(key) or _PROGRAM.search(value):
        return False
    return _FILE_IN_FOLDERS.fullmatch(value) is not None


def _is_deep_path(key: str, value: str) -> bool:
    """Return whether a value has more levels than a name on the hub, as `runs/acme/7` has.

    A metric's name may have as many. So may a key, for which `key` is empty.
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
    if _HUB_NAME.fullmatch(path):  # `ggml-org/llama.cpp` is not a file
        return _USUAL_FILE.fullmatch(path) is not None
    return _FILE_NAME.fullmatch(path) is not None


def _is_path_in_prose(word: str) -> bool:
    """Return whether a word with no key is a path. Its backslashes may be escapes."""
    if _USUAL_FILE.fullmatch(word):
        return _WEB_ADDRESS.fullmatch(word) is None
    return "/" in word and _is_file(word)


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


def _hidden_prefixes(paths: Collection[str]) -> set[str]:
    """Return the folders to hide before these files. What one keeps, those below it keep too."""
    hidden = {path: _hidden_prefix(path) for path in paths}
    folders = {path: os.path.join(os.path.dirname(path), "") for path in paths}
    kept = {folder for path, folder in folders.items() if folder != hidden[path]}
    return set(hidden.values()) - kept - {""}


def _hidden_prefix(path: str) -> str:
    """Return the folders to hide: all but the last, or all if that is a home or a snapshot's."""
    hidden = os.path.dirname(path)
    last_folder = Path(os.path.abspath(hidden))
    if last_folder != Path.home() and last_folder.parent.name != "snapshots":
        hidden = os.path.dirname(hidden)
    if not PurePath(hidden).name:
        return ""
    return os.path.join(hidden, "")
