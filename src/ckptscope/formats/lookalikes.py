"""Says what a file is, when it is not in a supported format."""

import re
from collections.abc import Callable, Collection, Sequence
from pathlib import PurePath
from typing import NamedTuple

from ckptscope.core.errors import AccessError, DamageError, damage
from ckptscope.core.formatting import clip, plural, size_text, some_of
from ckptscope.formats.contents import PIECE_PATH, joining_hint
from ckptscope.formats.declaration import LookAlike
from ckptscope.formats.probe import HEAD_BYTES, Probe
from ckptscope.formats.wrapped import CHECKPOINT_NAME
from ckptscope.sources.base import Source
from ckptscope.sources.text import decode_text

_FAILED_DOWNLOAD = "the download failed or never finished; check the URL and your access"
_UNWRITTEN_HEADER = 16  # bytes of zeros, which no format starts with
_REFUSAL = re.compile(r"error|denied|not found|invalid|unauthorized|restricted", re.I)
_REFUSAL_REACH = 400  # characters, within which a server's answer says so
_HTML_TAG = re.compile(r"<(!doctype html|html|head|body|title)\b", re.I)
_DOCUMENTS = {"<": "an XML document", "{": "a JSON document"}  # by their first character
_UNPACK = "unpack it, then name the checkpoint inside"

_FROM_SOURCE = "take the weights from the model that it was exported from"


class UnreadFormat(NamedTuple):
    """A format that we don't read, and the way to its weights."""

    what: str
    remedy: str = ""


_OPENVINO = UnreadFormat(
    "an OpenVINO model",
    "read it with `openvino.Core().read_model`, and save each Constant's `get_data()` as .npz",
)
_CORE_ML = UnreadFormat(
    "a Core ML model",
    "list its weights with `coremltools.optimize.coreml.get_weights_metadata`, and save them as "
    f".npz; or {_FROM_SOURCE}",
)
_ORT = UnreadFormat("an ONNX Runtime .ort model", "use the .onnx file that it was made from")
_EXECUTORCH = UnreadFormat(
    "an ExecuTorch program",
    "its backends repack the weights, so save the exported program with `torch.export.save`, "
    "and name that .pt2",
)

_SIGNATURES: tuple[LookAlike, ...] = (
    (rb"\x0c\xdb[\x3a\x20]\x2a|\x0c\xdb\x20\xde", "part of an Orbax checkpoint", "name its folder"),
    (rb"....(ET|FT)\d\d", *_EXECUTORCH),
    (rb"(<\?xml[^>]*>)?\s*<net\s", *_OPENVINO),
    (rb"....ORTM", *_ORT),
    (rb"ftrt|ptrt", "a TensorRT engine", ""),
    (rb"PAR1", "a Parquet table", ""),
    (rb"[\x81-\x8f][\xa1-\xbf]\w{4}", "a MessagePack file with none of Flax's arrays", ""),
    (rb"\x00\x05\x16\x07", "macOS's AppleDouble record of a file", "use the file without `._`"),
    (rb"\x1f\x8b", "a gzip file", _UNPACK),
    (rb"BZh\d", "a bzip2 file", _UNPACK),
    (rb"\xfd7zXZ", "an xz file", _UNPACK),
    (rb"\x28\xb5\x2f\xfd", "a Zstandard file", _UNPACK),
    (rb"7z\xbc\xaf", "a 7-Zip archive", _UNPACK),
    (rb"Rar!", "a RAR archive", _UNPACK),
    (rb"\x7fELF|MZ\x90", "a program", "don't run it"),
)

# A pattern for a pointer, with the real size where it states one; its maker; a remedy.
_POINTERS = (
    (r"version https://\S+/spec/v1(?:.*?\nsize (\d{1,19}))?", "a Git LFS", ""),
    (r"# xet version \d(?:.*?filesize\D+(\d{1,19}))?", "a Xet", "download the file from its hub"),
    (r"(?:[./]*git)?/annex/objects/(?:.*?-s(\d{1,19})-)?", "a git-annex", "run `git annex get`"),
)

# Formats without a magic number go by a path: the file's own, or one in an archive or a folder.
_KNOWN_PATHS = {
    r"(.*/)?saved_model\.pb": UnreadFormat(
        "a TensorFlow SavedModel with no variables",
        "copy its folder `variables` too; constants in a graph aren't read",
    ),
    r".*(ckpt(-\d+)?|variables)\.index": UnreadFormat(
        "a truncated index of a TensorFlow checkpoint", _FAILED_DOWNLOAD
    ),
    r"(.*/)?(_CHECKPOINT_METADATA|\.zarray)": UnreadFormat(
        "part of an Orbax checkpoint or a Zarr store", "name the folder that has a _METADATA file"
    ),
    r".*\.(pdmodel|pdiparams|pdparams|pdopt)|(.*/)?__model__": UnreadFormat("a Paddle model"),
    r".*\.mlmodel|.*\.(mlpackage|mlmodelc)/.*|(.*/)?coremldata\.bin": _CORE_ML,
    r"(.*/)?openvino[^/]*\.(xml|bin)": _OPENVINO,
    r".*\.pt[ed]": _EXECUTORCH,
    r".*\.ort": _ORT,
    r".*\.joblib": UnreadFormat("a compressed joblib file"),
    r".*\.pb": UnreadFormat("a TensorFlow graph or another protobuf message"),
}


class StandIn(NamedTuple):
    """A pointer or a web page, which a failed download may leave in place of any file."""

    code: str
    what: str
    hint: str = ""

    def error(self, where: object) -> DamageError:
        """Return the error that says so of the file at `where`."""
        return damage(self.code, f"{where} is {self.what}", self.hint)


def explain(
    probe: Probe, relatives: Sequence[LookAlike], open_sibling: Callable[[str], Source]
) -> DamageError:
    """Return the error for a file that no format recognises, which says what it is instead.

    Args:
        probe: The file.
        relatives: The look-alikes that the formats declare.
        open_sibling: Opens a file in the same folder.
    """
    source, head = probe.source, probe.head
    if not head:
        return _unknown(source, "empty", _FAILED_DOWNLOAD)
    if probe.is_zip:
        _, is_whole = probe.zip
        kind = "zip" if is_whole else "truncated zip"
        return _explain_archive(source, kind, probe.zip_names)
    if probe.tar:
        return _explain_archive(source, "tar", probe.tar.members)
    if piece := re.fullmatch(PIECE_PATH, source.address.file):
        what = f"piece {piece['number']} of {piece['count']} of a file"
        return _unknown(source, what, joining_hint(piece["whole"]))
    if _is_data_of_openvino(source, open_sibling):
        return _unknown(source, f"the data of {_OPENVINO.what}", _OPENVINO.remedy)
    if _is_all_zeros(head[:_UNWRITTEN_HEADER]):
        return _explain_zeros(source, head)
    for signature, what, hint in (*relatives, *_SIGNATURES):
        if re.match(signature, head, re.S):
            return _unknown(source, what, hint)
    if text := _as_text(head):
        return _explain_text(source, text)
    if known := known_by_path([source.address.file.replace("\\", "/")]):
        return _unknown(source, *known)
    return _unknown(source, f"in no format that we know (it starts with {head[:8].hex(' ')})")


def stand_in(source: Source) -> StandIn | None:
    """Return the pointer or the web page that a file is; None for any other file."""
    text = _as_text(source.read_some(0, HEAD_BYTES))
    return _pointer(text) or _web_page(text)


def is_failed_download(head: bytes) -> bool:
    """Return whether a file starts with nothing, with zeros, or with a server's refusal."""
    return _is_all_zeros(head) or _is_refusal(_as_text(head))


def known_by_path(paths: Collection[str]) -> UnreadFormat | None:
    """Return what another framework's file, folder or archive is, going by these paths."""
    for pattern, known in _KNOWN_PATHS.items():
        if any(re.fullmatch(pattern, path) for path in paths):
            return known
    graphs = {path.removesuffix(".xml") for path in paths if path.endswith(".xml")}
    if any(path.endswith(".bin") and path.removesuffix(".bin") in graphs for path in paths):
        return _OPENVINO
    return None


def _is_data_of_openvino(source: Source, open_sibling: Callable[[str], Source]) -> bool:
    """Return whether a `.bin` is OpenVINO's headerless data, going by the `.xml` of its name."""
    file = PurePath(source.address.file)
    if file.suffix != ".bin" or source.address.member or stand_in(source):
        return False
    try:
        return b"<net " in open_sibling(f"{file.stem}.xml").read_some(0, HEAD_BYTES)
    except (AccessError, DamageError):
        return False


def _explain_archive(source: Source, kind: str, members: Collection[str]) -> DamageError:
    if known := known_by_path(members):
        return _unknown(source, *known)
    if wrapped := list(filter(CHECKPOINT_NAME.fullmatch, members)):
        return _unknown(source, f"a {kind} archive that wraps {some_of(wrapped)}", _UNPACK)
    held = "no files"
    if members:
        held = f"{plural(len(members), 'file')} ({some_of(members)})"
    return _unknown(source, f"a {kind} archive of {held}, with no checkpoint among them")


def _explain_zeros(source: Source, head: bytes) -> DamageError:
    """Return the error for a file that has zeros where a header would be."""
    if _is_all_zeros(head):
        size = size_text(source.size)
        what = f"{size} that start with nothing but zeros, as an unfinished write does"
        return _unknown(source, what, _FAILED_DOWNLOAD)
    what = "an unfinished write or raw data: it has zeros where a header would be"
    hint = "write or download it again; or, if it is an ONNX model's data, name that model"
    return _unknown(source, what, hint)


def _explain_text(source: Source, text: str) -> DamageError:
    if found := _pointer(text) or _web_page(text):
        return found.error(source)
    what = f"{_DOCUMENTS.get(text[0], 'text')}: {_one_line(text)}"
    if _is_refusal(text):
        return _unknown(source, what, _FAILED_DOWNLOAD)
    return _unknown(source, what)


def _pointer(text: str) -> StandIn | None:
    for pattern, maker, hint in _POINTERS:
        if pointer := re.match(pattern, text, re.S):
            real = "the file it stands for"
            if pointer[1]:
                size = int(pointer[1])
                real = f"the {size_text(size)} file it stands for ({size:,} bytes)"
            return StandIn("lfs-pointer", f"{maker} pointer, not {real}", hint)
    return None


def _web_page(text: str) -> StandIn | None:
    if not text.startswith("<") or not _HTML_TAG.search(text):
        return None
    import html

    page = "an HTML page"
    if title := re.search(r"<title[^>]*>([^<]*)", text, re.I):
        page += f' titled "{_one_line(html.unescape(title[1]))}"'
    return StandIn("html-page", f"{page}, not the file itself")


def _as_text(head: bytes) -> str:
    """Return a file's first bytes as text, which is empty if they are not text."""
    decoded = decode_text(head)
    if decoded is None:
        return ""
    text = decoded.text.strip()
    # Almost any bytes decode in some encoding, but few of them to mostly ASCII.
    is_mostly_ascii = 2 * len(text.encode("ascii", "ignore")) > len(text)
    has_control_characters = re.search(r"[\0-\b]", text) is not None
    if is_mostly_ascii and not has_control_characters:
        return text
    return ""


def _is_all_zeros(data: bytes) -> bool:
    return not data.strip(b"\0")


def _is_refusal(text: str) -> bool:
    return _REFUSAL.search(text[:_REFUSAL_REACH]) is not None


def _one_line(text: str) -> str:
    return clip(" ".join(text.split()), 120)


def _unknown(source: Source, what: str, hint: str = "") -> DamageError:
    return damage("unknown-format", f"{source} is {what}", hint)
