"""Declares the GGUF format. Its reader is imported when it is needed."""

from collections.abc import Iterator

from ckptscope.core.manifest import Manifest
from ckptscope.formats.contents import Contents
from ckptscope.formats.declaration import ConventionName, Format
from ckptscope.formats.gguf import MAGIC
from ckptscope.formats.probe import Probe


def _read(probe: Probe, contents: Contents) -> None:
    from ckptscope.formats.gguf.reader import read

    read(probe.source, contents)


def _describe(manifest: Manifest) -> Iterator[tuple[str, str]]:
    details = manifest.details
    facts = []
    if "version" in details:
        facts.append(f"version {details['version']}")
    if details.get("big_endian"):
        facts.append("big-endian")
    if "quantization" in details:
        facts.append(f"quantization {details['quantization']}")
    if "context_length" in details:
        facts.append(f"context length {details['context_length']:,}")
    if "vocabulary_size" in details:
        facts.append(f"vocabulary {details['vocabulary_size']:,}")
    yield "GGUF", " · ".join(facts)


FORMAT = Format(
    "gguf",
    extensions=(".gguf",),
    recognises=lambda probe: probe.head.startswith(MAGIC),
    read=_read,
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
