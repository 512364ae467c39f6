"""Says what a file is, when it is none of our formats."""

import re
from collections.abc import Collection

from ckptscope.model.errors import DamageError, damage
from ckptscope.model.words import clip, plural, size_text, some_of
from ckptscope.sources.base import Source

FAILED_DOWNLOAD = "the download failed or never finished; check the URL and your access"
_UNPACK = "unpack it, then name the checkpoint inside"

# A pattern for the first bytes, what the file then is, and a remedy.
_SIGNATURES = (
    (rb"lmgg|fmgg|tjgg|algg", "a GGML model from before GGUF", "convert it to GGUF with llama.cpp"),
    (rb"....ORTM", "an ONNX Runtime .ort model", "use the .onnx file that it was made from"),
    (rb"....TFL3", "a TensorFlow Lite model", ""),
    (rb"....ET\d\d", "an ExecuTorch program", ""),
    (rb"\x89HDF\r\n", "an HDF5 file, as Keras writes", ""),
    (rb"\x93NUMPY", "a NumPy .npy array", "read it with numpy.load"),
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

# A member's name, and what an archive that has it is.
_ARCHIVES = (
    (r".*\.weights\.h5", "a Keras model"),
    (r"(.*/)?saved_model\.pb", "a TensorFlow SavedModel"),
    (r".*\.npy", "a NumPy .npz archive"),
)
_CHECKPOINT_NAME = re.compile(r".*\.(safetensors|gguf|onnx|pt|pth|ckpt|bin|nemo|pt2)", re.I)


def explain(head: bytes, source: Source) -> DamageError:
    if not head:
        return _unknown(source, "empty", FAILED_DOWNLOAD)
    if not head.strip(b"\0"):
        return _unknown(
            source, f"{size_text(source.size)} that start with nothing but zeros", FAILED_DOWNLOAD
        )
    for signature, what, hint in _SIGNATURES:
        if re.match(signature, head, re.S):
            return _unknown(source, what, hint)
    wide = head.startswith((b"\xff\xfe", b"\xfe\xff"))
    text = head.decode("utf-16" if wide else "utf-8-sig", "replace").strip()
    if text and re.search(r"[\0-\b\ufffd]", text[:-1]) is None:
        return _explain_text(text, source)
    return _unknown(source, f"in no format that we know (it starts with {head[:8].hex(' ')})")


def stand_in(source: Source) -> DamageError | None:
    """The error for a pointer or a web page, which may lie in place of any file."""
    error = explain(source.read_some(0, 4096), source)
    return error if error.finding.code in ("lfs-pointer", "html-page") else None


def explain_archive(source: Source, kind: str, members: Collection[str]) -> DamageError:
    if wrapped := [name for name in members if _CHECKPOINT_NAME.fullmatch(name)]:
        return _unknown(source, f"a {kind} archive that wraps {some_of(wrapped)}", _UNPACK)
    for pattern, what in _ARCHIVES:
        if any(re.fullmatch(pattern, name) for name in members):
            return _unknown(source, what)
    held = f"{plural(len(members), 'file')} ({some_of(members)})" if members else "no files"
    return _unknown(source, f"a {kind} archive of {held}, with no checkpoint among them")


def _explain_text(text: str, source: Source) -> DamageError:
    for pattern, maker, hint in _POINTERS:
        if pointer := re.match(pattern, text, re.S):
            real = "the file it stands for"
            if pointer[1]:
                size = int(pointer[1])
                real = f"the {size_text(size)} file it stands for ({size:,} bytes)"
            return damage("lfs-pointer", f"{source} is {maker} pointer, not {real}", hint)
    if text.startswith("<") and re.search(r"<(!doctype html|html|head|body|title)\b", text, re.I):
        import html

        title = re.search(r"<title[^>]*>([^<]*)", text, re.I)
        titled = f' titled "{_one_line(html.unescape(title[1]))}"' if title else ""
        return damage("html-page", f"{source} is an HTML page{titled}, not a checkpoint")
    what = {"<": "an XML document", "{": "a JSON document"}.get(text[0], "text")
    failed = re.search(r"error|denied|not found|invalid|unauthorized|restricted", text[:400], re.I)
    return _unknown(source, f"{what}: {_one_line(text)}", FAILED_DOWNLOAD if failed else "")


def _one_line(text: str) -> str:
    return clip(" ".join(text.split()), 120)


def _unknown(source: Source, what: str, hint: str = "") -> DamageError:
    return damage("unknown-format", f"{source} is {what}", hint)
