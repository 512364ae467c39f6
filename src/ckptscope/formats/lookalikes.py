"""Says what a file is, when it is none of our formats."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ckptscope.core.errors import DamageError, damage
from ckptscope.core.formatting import clip, plural, size_text, some_of
from ckptscope.formats.contents import joining_hint
from ckptscope.formats.probe import HEAD_BYTES, Probe
from ckptscope.formats.wrapped import CHECKPOINT_NAME
from ckptscope.sources.base import Source
from ckptscope.sources.text import decode_text

_FAILED_DOWNLOAD = "the download failed or never finished; check the URL and your access"
_UNWRITTEN_HEADER = 16  # bytes of zeros, which no format starts with
_REFUSAL = re.compile(r"error|denied|not found|invalid|unauthorized|restricted", re.I)
_UNPACK = "unpack it, then name the checkpoint inside"

LookAlike = tuple[bytes, str, str]  # a pattern for the first bytes, what the file is, a remedy

_SIGNATURES: tuple[LookAlike, ...] = (
    (rb"\x0c\xdb[\x3a\x20]\x2a|\x0c\xdb\x20\xde", "part of an Orbax checkpoint, as JAX writes", ""),
    (rb"....TFL3", "a TensorFlow Lite model", ""),
    (rb"\x89HDF\r\n", "an HDF5 file, as Keras writes", ""),
    (rb"ftrt|ptrt", "a TensorRT engine", ""),
    (rb"PAR1", "a Parquet table", ""),
    (rb"[\x81-\x8f][\xa1-\xbf]\w{4}", "a MessagePack file, as Flax writes", ""),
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
_KNOWN_PATHS = (
    (r".*\.weights\.h5|.*\.keras", "a Keras model"),
    (r"(.*/)?saved_model\.pb", "a TensorFlow SavedModel"),
    (r".*\.data-\d{5}-of-\d{5}|.*(ckpt(-\d+)?|variables)\.(index|meta)", "a TensorFlow checkpoint"),
    (
        r"(.*/)?(_(CHECKPOINT_)?METADATA|manifest\.ocdbt|\.zarray)",
        "an Orbax checkpoint, as JAX writes",
    ),
    (r".*\.(pdmodel|pdiparams|pdparams|pdopt)|(.*/)?__model__", "a Paddle model"),
    (r".*\.mlmodel|.*\.(mlpackage|mlmodelc)/.*|(.*/)?coremldata\.bin", "a Core ML model"),
    (r".*\.joblib", "a compressed joblib file"),
    (r".*\.pb", "a TensorFlow graph or another protobuf message"),
)
_TENSORFLOW_TABLE = bytes.fromhex("57fb808b247547db")  # ends the index of a checkpoint


def explain(probe: Probe, relatives: Sequence[LookAlike]) -> DamageError:
    """The error for a file that no format recognises. `relatives` are the formats' look-alikes."""
    source, head = probe.source, probe.head
    if not head:
        return _unknown(source, "empty", _FAILED_DOWNLOAD)
    if probe.is_zip:
        return _explain_archive(source, "zip" if probe.zip[1] else "truncated zip", probe.zip_names)
    if probe.tar:
        return _explain_archive(source, "tar", probe.tar.members)
    if piece := re.fullmatch(r"(?:.*[/\\])?(.*)\.part(\d+)of(\d+)", source.address.file):
        return _unknown(source, f"piece {piece[2]} of {piece[3]} of a file", joining_hint(piece[1]))
    if not head[:_UNWRITTEN_HEADER].strip(b"\0") and head[_UNWRITTEN_HEADER:].strip(b"\0"):
        what = "an unfinished write or raw data: it has zeros where a header would be"
        hint = "write or download it again; or, if it is an ONNX model's data, name that model"
        return _unknown(source, what, hint)
    if not head.strip(b"\0"):
        what = (
            f"{size_text(source.size)} that start with nothing but zeros, as an unfinished "
            "write does"
        )
        return _unknown(source, what, _FAILED_DOWNLOAD)
    for signature, what, hint in (*relatives, *_SIGNATURES):
        if re.match(signature, head, re.S):
            return _unknown(source, what, hint)
    if text := _as_text(head):
        return _explain_text(text, source)
    if source.read_some(max(0, source.size - 8), 8) == _TENSORFLOW_TABLE:
        return _unknown(source, "the index of a TensorFlow checkpoint")
    if known := known_by_path([source.address.file.replace("\\", "/")]):
        return _unknown(source, known)
    return _unknown(source, f"in no format that we know (it starts with {head[:8].hex(' ')})")


class StandIn(NamedTuple):
    """A pointer or a web page, which may lie in place of any file."""

    code: str
    what: str
    hint: str = ""

    def error(self, where: object) -> DamageError:
        return damage(self.code, f"{where} is {self.what}", self.hint)


def stand_in(source: Source) -> StandIn | None:
    return _stand_in(_as_text(source.read_some(0, HEAD_BYTES)))


def is_failed_download(head: bytes) -> bool:
    """Whether a file starts with nothing, with zeros, or with a server's refusal."""
    return not head.strip(b"\0") or _REFUSAL.search(_as_text(head)[:400]) is not None


def known_by_path(paths: Collection[str]) -> str | None:
    """What another framework's file, folder or archive is, going by these paths."""
    found = (
        what for pattern, what in _KNOWN_PATHS for path in paths if re.fullmatch(pattern, path)
    )
    return next(found, None)


def _as_text(head: bytes) -> str:
    """The head if it is text, else nothing. Almost any bytes decode, but few to mostly ASCII."""
    decoded = decode_text(head)
    text = decoded.text.strip() if decoded else ""
    is_text = 2 * len(text.encode("ascii", "ignore")) > len(text) and not re.search(
        r"[\0-\b]", text
    )
    return text if is_text else ""


def _explain_archive(source: Source, kind: str, members: Collection[str]) -> DamageError:
    if known := known_by_path(members):
        return _unknown(source, known)
    if wrapped := list(filter(CHECKPOINT_NAME.fullmatch, members)):
        return _unknown(source, f"a {kind} archive that wraps {some_of(wrapped)}", _UNPACK)
    held = f"{plural(len(members), 'file')} ({some_of(members)})" if members else "no files"
    return _unknown(source, f"a {kind} archive of {held}, with no checkpoint among them")


def _stand_in(text: str) -> StandIn | None:
    for pattern, maker, hint in _POINTERS:
        if pointer := re.match(pattern, text, re.S):
            real = "the file it stands for"
            if pointer[1]:
                size = int(pointer[1])
                real = f"the {size_text(size)} file it stands for ({size:,} bytes)"
            return StandIn("lfs-pointer", f"{maker} pointer, not {real}", hint)
    if text.startswith("<") and re.search(r"<(!doctype html|html|head|body|title)\b", text, re.I):
        import html

        title = re.search(r"<title[^>]*>([^<]*)", text, re.I)
        titled = f' titled "{_one_line(html.unescape(title[1]))}"' if title else ""
        return StandIn("html-page", f"an HTML page{titled}, not the file itself")
    return None


def _explain_text(text: str, source: Source) -> DamageError:
    if impostor := _stand_in(text):
        return impostor.error(source)
    what = {"<": "an XML document", "{": "a JSON document"}.get(text[0], "text")
    failed = _REFUSAL.search(text[:400])
    return _unknown(source, f"{what}: {_one_line(text)}", _FAILED_DOWNLOAD if failed else "")


def _one_line(text: str) -> str:
    return clip(" ".join(text.split()), 120)


def _unknown(source: Source, what: str, hint: str = "") -> DamageError:
    return damage("unknown-format", f"{source} is {what}", hint)
