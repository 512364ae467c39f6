"""What GGUF says of itself."""

from collections.abc import Iterator

from ckptscope.core.manifest import Manifest
from ckptscope.formats.contents import Contents
from ckptscope.formats.declaration import ConventionName, Format
from ckptscope.formats.probe import Probe


def _read(probe: Probe, contents: Contents) -> None:
    from ckptscope.formats.gguf.reader import read

    read(probe.source, contents)


def _describe(manifest: Manifest) -> Iterator[tuple[str, str]]:
    details = manifest.details
    stated = [
        f"version {details['version']}" if "version" in details else None,
        "big-endian" if details.get("big_endian") else None,
        f"quantization {details['quantization']}" if "quantization" in details else None,
        f"context length {details['context_length']:,}" if "context_length" in details else None,
        f"vocabulary {details['vocabulary_size']:,}" if "vocabulary_size" in details else None,
    ]
    yield "GGUF", " · ".join(filter(None, stated))


FORMAT = Format(
    "gguf",
    (".gguf",),
    lambda probe: probe.head.startswith(b"GGUF"),
    _read,
    describe=_describe,
    look_alikes=(
        (
            rb"lmgg|fmgg|tjgg|algg",
            "a GGML model from before GGUF",
            "convert it to GGUF with llama.cpp",
        ),
    ),
    convention=ConventionName.LLAMA_CPP,
)
