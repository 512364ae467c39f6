"""How a MagpieTTS checkpoint chooses its voice: by a context encoder, or baked in."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ckptscope.core.formatting import plural, shape_text
from ckptscope.core.manifest import Manifest
from ckptscope.core.tensors import Tensor, stored_bytes
from ckptscope.values.scalars import read_scalars
from ckptscope.values.store import Store

_ENCODER = "context_encoder"
_EASY_ENCODER = "speaker_encoder"  # EasyMagpieTTS has this in its place
# Optical flow, retrieval and JEPA models have a context encoder too, but none of these.
_SPEECH = re.compile(r"audio_embeddings|codec_model|local_transformer|final_proj|speaker|vocoder")
_EARLY = "baked_context_embedding"
_TABLE = "baked_context_embedding.weight"
_LENGTHS = "baked_context_embedding_len"
_FRAMES, _WIDTH = "_baked_embedding_T", "_baked_embedding_D"
_BAKED_KEY = rf"(?:^|[./])({_EARLY}|{_TABLE}|{_LENGTHS}|{_FRAMES}|{_WIDTH})$"
_MODEL_TYPES = ("decoder_context_tts", "multi_encoder_context_tts", "decoder_ce")

_MEANINGS = {
    "standard": "As a MagpieTTS model, it clones a voice from context audio.",
    "baked": "As a MagpieTTS model, it always speaks in its baked voices and ignores context "
    "audio.",
    "both": "Unusual for a MagpieTTS model: the baked voices are used, so the context encoder is "
    "dead weight and can be removed.",
    "neither": "It is another kind of model than MagpieTTS, or a faulty export.",
}
_NEITHER_IS_NORMAL = "That is normal for {}, whose decoder reads the context."


class Encoder(NamedTuple):
    tensors: int
    parameters: int
    bytes: int
    first_keys: list[str]


class Baked(NamedTuple):
    key: str
    layout: str  # early or table
    shape: list[int]
    dtype: str
    bytes: int
    frames: int | None
    width: int | None
    lengths: list[int] | None


class Voice(NamedTuple):
    verdict: str
    meaning: str
    speakers: int
    speaker_names: list[str]
    wrapped_in: str | None
    encoder: Encoder | None
    baked: Baked | None
    problems: list[str]
    relevant: bool  # it has a baked key, a Magpie config, or an encoder in a speech model

    def to_json(self) -> dict[str, Any]:
        parts = {
            key: part and part._asdict()
            for key, part in (("encoder", self.encoder), ("baked", self.baked))
        }
        return self._asdict() | parts | {"wrapped": self.wrapped_in is not None}


def diagnose_voice(manifest: Manifest, store: Store, config: Mapping[str, Any]) -> Voice:
    stated = [
        text
        for text in _texts([manifest.metadata, config], 6)
        if text in _MODEL_TYPES or "magpietts" in text.lower().replace("_", "")
    ]
    is_easy = any("easymagpie" in text.lower().replace("_", "") for text in stated)
    names_of_encoder = (_ENCODER, _EASY_ENCODER) if is_easy else (_ENCODER,)
    encoder = [
        tensor
        for word in names_of_encoder
        for tensor in manifest.tensors
        if word in (tensor.label if tensor.graph else tensor.name)
    ]
    keys = {
        found[1]: tensor
        for tensor in manifest.tensors
        if "baked_" in tensor.name and (found := re.search(_BAKED_KEY, tensor.name))
    }
    problems = [f"{name} holds None, so it counts as not baked" for name in _none_keys(manifest)]
    problems += [
        f"{t.name} is an empty tensor, so it counts as not baked"
        for t in keys.values()
        if not t.elements
    ]
    keys = {key: tensor for key, tensor in keys.items() if tensor.elements}

    baked, speakers = None, 0
    if embedding := keys.get(_TABLE) or keys.get(_EARLY):
        baked = _describe(embedding, keys, store)
        speakers = (embedding.shape or (1,))[0] if baked.layout == "table" else 1
        problems += _inconsistencies(baked, speakers, keys)
    elif keys:
        problems.append(f"{', '.join(keys)} without a baked embedding")
    names = _speaker_names(manifest.metadata.get("speakers"))
    if baked and names and len(names) != speakers:
        problems.append(f"{plural(len(names), 'speaker name')} for {plural(speakers, 'speaker')}")

    verdict = ("both" if encoder else "baked") if baked else ("standard" if encoder else "neither")
    meaning = _MEANINGS[verdict]
    if verdict == "neither" and ("decoder_context_tts" in stated or is_easy):
        meaning = _NEITHER_IS_NORMAL.format(
            "EasyMagpieTTS" if is_easy else "model_type decoder_context_tts"
        )
    is_speech = bool(encoder) and any(_SPEECH.search(tensor.label) for tensor in manifest.tensors)
    summary = Encoder(
        len(encoder),
        sum(map(manifest.parameters_of, encoder)),
        stored_bytes(encoder),
        [tensor.label for tensor in encoder[:5]],
    )
    return Voice(
        verdict,
        meaning,
        speakers,
        names,
        manifest.state_key,
        summary if encoder else None,
        baked,
        problems,
        relevant=bool(is_speech or baked or problems or stated),
    )


def _describe(embedding: Tensor, keys: dict[str, Tensor], store: Store) -> Baked:
    def integers(key: str) -> list[int] | None:
        numbers = read_scalars(keys[key], store) if key in keys else None
        try:
            return None if numbers is None else [int(number) for number in numbers]
        except (ValueError, OverflowError):
            return None

    frames: int | None
    width: int | None
    if _TABLE in keys:
        frames, width = (next(iter(integers(key) or ()), None) for key in (_FRAMES, _WIDTH))
    else:
        frames, width = embedding.shape[-2:] if len(embedding.shape) > 1 else (None, None)
    layout = "table" if _TABLE in keys else "early"
    shape = list(embedding.shape)
    return Baked(
        embedding.name,
        layout,
        shape,
        embedding.dtype,
        embedding.bytes,
        frames,
        width,
        integers(_LENGTHS),
    )


def _inconsistencies(baked: Baked, speakers: int, keys: dict[str, Tensor]) -> Iterator[str]:
    frames, width = baked.frames, baked.width
    needed: dict[str, object] = {_LENGTHS: baked.lengths}
    if baked.layout == "table":
        needed |= {_FRAMES: baked.frames, _WIDTH: baked.width}
        if len(baked.shape) != 2:
            yield f"{baked.key} is {shape_text(tuple(baked.shape))}, not speakers × T·D"
        elif frames is not None and width is not None and frames * width != baked.shape[1]:
            product = f"{frames} × {width} = {frames * width:,}"
            yield f"the embedding's width is {baked.shape[1]:,}, but T·D is {product}"
    for key, value in needed.items():
        if value is None:
            yield f"{key} can't be read" if key in keys else f"{key} is missing, and NeMo needs it"
    if baked.lengths is not None:
        if len(baked.lengths) != speakers:
            yield f"{plural(len(baked.lengths), 'stored length')} for {plural(speakers, 'speaker')}"
        outside = [
            n for n in baked.lengths if n < 1 or (baked.frames is not None and n > baked.frames)
        ]
        if outside:
            yield f"a stored length, {outside[0]}, lies outside 1..{baked.frames or 'T'}"


def _none_keys(manifest: Manifest) -> list[str]:
    entry: Any = manifest.metadata
    for key in manifest.state_key.split(".") if manifest.state_key else ():
        entry = entry.get(key) if isinstance(entry, dict) else None
    entries = entry.items() if isinstance(entry, dict) else ()
    return [key for key, value in entries if value is None and re.search(_BAKED_KEY, key)]


def _speaker_names(speakers: object) -> list[str]:
    if not isinstance(speakers, dict):
        return list(map(str, speakers)) if isinstance(speakers, list) else []
    if all(type(number) is int for number in speakers.values()):
        return sorted(speakers, key=speakers.__getitem__)
    return list(map(str, speakers.values()))


def _texts(value: object, depth: int) -> Iterator[str]:
    if isinstance(value, str):
        if len(value) < 200:
            yield value
    elif depth and isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value[:32]:
            yield from _texts(item, depth - 1)
