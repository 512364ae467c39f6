"""Tells how a MagpieTTS checkpoint chooses its voice: by a context encoder, or baked in."""

import re
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ckptscope.core.formatting import plural, shape_text
from ckptscope.core.manifest import Manifest
from ckptscope.core.tensors import Tensor, labels_of, stored_bytes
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
_DEEPEST_SETTING = 6
_MOST_ITEMS = 32  # of a list, that are searched for a model's name
_LONGEST_TEXT = 200

# By whether it has an encoder, and whether it has baked voices.
_VERDICTS = {
    (True, False): "standard",
    (False, True): "baked",
    (True, True): "both",
    (False, False): "neither",
}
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
    """The size of a context encoder, which takes a voice from audio."""

    tensors: int
    parameters: int
    bytes: int
    first_keys: list[str]


class Baked(NamedTuple):
    """An embedding of fixed voices, which stands in for the encoder's output."""

    key: str
    layout: str  # early, for one speaker; or table, with a row for each
    shape: list[int]
    dtype: str
    bytes: int
    frames: int | None  # NeMo's T
    width: int | None  # NeMo's D
    lengths: list[int] | None  # the frames that each speaker uses

    @property
    def speakers(self) -> int:
        """The number of voices in it."""
        if self.layout == "table" and self.shape:
            return self.shape[0]
        return 1


class Voice(NamedTuple):
    """How a checkpoint chooses its voice, and what is wrong with that."""

    verdict: str  # standard, baked, both or neither
    meaning: str
    speakers: int
    speaker_names: list[str]
    wrapped_in: str | None
    encoder: Encoder | None
    baked: Baked | None
    problems: list[str]
    relevant: bool  # it has a baked key, a Magpie config, or an encoder in a speech model

    def to_json(self) -> dict[str, Any]:
        """Return it as `inspect --json` gives it."""
        fields = self._asdict()
        if self.encoder:
            fields["encoder"] = self.encoder._asdict()
        if self.baked:
            fields["baked"] = self.baked._asdict()
        fields["wrapped"] = self.wrapped_in is not None
        return fields


def diagnose_voice(manifest: Manifest, store: Store, config: Mapping[str, Any]) -> Voice:
    """Return whether a checkpoint has a context encoder, baked voices, both or neither."""
    model_names = _magpie_names([manifest.metadata, config])
    is_easy = any("easymagpie" in _squashed(name) for name in model_names)
    encoder_tensors = _tensors_mentioning(_ENCODER, manifest.tensors)
    if is_easy:
        encoder_tensors += _tensors_mentioning(_EASY_ENCODER, manifest.tensors)

    speaker_names = _speaker_names(manifest.metadata.get("speakers"))
    baked, problems = _examine_baked(manifest, store, speaker_names)
    verdict = _VERDICTS[bool(encoder_tensors), bool(baked)]
    is_speech = bool(encoder_tensors) and any(map(_SPEECH.search, labels_of(manifest.tensors)))
    return Voice(
        verdict=verdict,
        meaning=_meaning(verdict, model_names, is_easy),
        speakers=baked.speakers if baked else 0,
        speaker_names=speaker_names,
        wrapped_in=manifest.state_key,
        encoder=_describe_encoder(encoder_tensors, manifest),
        baked=baked,
        problems=problems,
        relevant=bool(is_speech or baked or problems or model_names),
    )


def _meaning(verdict: str, model_names: list[str], is_easy: bool) -> str:
    if verdict == "neither" and is_easy:
        return _NEITHER_IS_NORMAL.format("EasyMagpieTTS")
    if verdict == "neither" and "decoder_context_tts" in model_names:
        return _NEITHER_IS_NORMAL.format("model_type decoder_context_tts")
    return _MEANINGS[verdict]


def _magpie_names(settings: object) -> list[str]:
    """Return the strings, anywhere in some settings, that name a MagpieTTS class or model type."""
    texts = _short_texts(settings, _DEEPEST_SETTING)
    return [text for text in texts if text in _MODEL_TYPES or "magpietts" in _squashed(text)]


def _squashed(name: str) -> str:
    """Return a name in lower case and without underscores, to match classes and modules alike."""
    return name.lower().replace("_", "")


def _short_texts(value: object, depth: int) -> Iterator[str]:
    """Yield the short strings in nested data, down to this depth."""
    if isinstance(value, str) and len(value) < _LONGEST_TEXT:
        yield value
    elif depth and isinstance(value, dict):
        for item in value.values():
            yield from _short_texts(item, depth - 1)
    elif depth and isinstance(value, list):
        for item in value[:_MOST_ITEMS]:
            yield from _short_texts(item, depth - 1)


def _tensors_mentioning(word: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensors[at] for at, label in enumerate(labels_of(tensors)) if word in label]


def _describe_encoder(tensors: list[Tensor], manifest: Manifest) -> Encoder | None:
    if not tensors:
        return None
    return Encoder(
        tensors=len(tensors),
        parameters=sum(map(manifest.parameters_of, tensors)),
        bytes=stored_bytes(tensors),
        first_keys=labels_of(tensors[:5]),
    )


def _examine_baked(
    manifest: Manifest, store: Store, speaker_names: list[str]
) -> tuple[Baked | None, list[str]]:
    """Return the baked embedding if there is one, and the problems with the baked keys."""
    problems = [f"{key} holds None, so it counts as not baked" for key in _keys_of_none(manifest)]
    tensors = {}
    for key, tensor in _baked_tensors(manifest.tensors).items():
        if tensor.elements:
            tensors[key] = tensor
        else:
            problems.append(f"{tensor.name} is an empty tensor, so it counts as not baked")

    baked = _describe_baked(tensors, store)
    if baked is None:
        if tensors:
            problems.append(f"{', '.join(tensors)} without a baked embedding")
        return None, problems

    if baked.layout == "table":
        problems += _table_shape_problems(baked)
    problems += _missing_values(baked, tensors)
    problems += _length_problems(baked)
    if speaker_names and len(speaker_names) != baked.speakers:
        named = plural(len(speaker_names), "speaker name")
        problems.append(f"{named} for {plural(baked.speakers, 'speaker')}")
    return baked, problems


def _baked_tensors(tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    """Return the tensors of baked voices, by NeMo's key without any prefix."""
    by_key = {}
    for tensor in tensors:
        if "baked_" not in tensor.name:  # far quicker than the pattern
            continue
        if found := re.search(_BAKED_KEY, tensor.name):
            by_key[found[1]] = tensor
    return by_key


def _keys_of_none(manifest: Manifest) -> list[str]:
    """Return the baked keys of the state dict that hold None."""
    entry: Any = manifest.metadata
    if manifest.state_key:
        for key in manifest.state_key.split("."):
            entry = entry.get(key)
            if not isinstance(entry, dict):
                return []
    return [key for key, value in entry.items() if value is None and re.search(_BAKED_KEY, key)]


def _describe_baked(tensors: Mapping[str, Tensor], store: Store) -> Baked | None:
    frames = width = None
    if _TABLE in tensors:
        layout = "table"
        embedding = tensors[_TABLE]
        frames = _read_integer(tensors.get(_FRAMES), store)
        width = _read_integer(tensors.get(_WIDTH), store)
    elif _EARLY in tensors:
        layout = "early"
        embedding = tensors[_EARLY]
        if len(embedding.shape) > 1:
            frames, width = embedding.shape[-2:]
    else:
        return None
    return Baked(
        key=embedding.name,
        layout=layout,
        shape=list(embedding.shape),
        dtype=embedding.dtype,
        bytes=embedding.bytes,
        frames=frames,
        width=width,
        lengths=_read_integers(tensors.get(_LENGTHS), store),
    )


def _read_integers(tensor: Tensor | None, store: Store) -> list[int] | None:
    """Return a small tensor's values; None if it is absent, unreadable or not finite."""
    if tensor is None:
        return None
    numbers = read_scalars(tensor, store)
    if numbers is None:
        return None
    try:
        return [int(number) for number in numbers]
    except (ValueError, OverflowError):
        return None


def _read_integer(tensor: Tensor | None, store: Store) -> int | None:
    if integers := _read_integers(tensor, store):
        return integers[0]
    return None


def _table_shape_problems(table: Baked) -> Iterator[str]:
    if len(table.shape) != 2:
        yield f"{table.key} is {shape_text(tuple(table.shape))}, not speakers × T·D"
    elif table.frames is not None and table.width is not None:
        columns = table.frames * table.width
        if columns != table.shape[1]:
            product = f"{table.frames} × {table.width} = {columns:,}"
            yield f"the embedding's width is {table.shape[1]:,}, but T·D is {product}"


def _missing_values(baked: Baked, stored: Container[str]) -> Iterator[str]:
    needed: dict[str, object] = {_LENGTHS: baked.lengths}
    if baked.layout == "table":
        needed |= {_FRAMES: baked.frames, _WIDTH: baked.width}
    for key, value in needed.items():
        if value is not None:
            continue
        if key in stored:
            yield f"{key} can't be read"
        else:
            yield f"{key} is missing, and NeMo needs it"


def _length_problems(baked: Baked) -> Iterator[str]:
    if baked.lengths is None:
        return
    if len(baked.lengths) != baked.speakers:
        stored = plural(len(baked.lengths), "stored length")
        yield f"{stored} for {plural(baked.speakers, 'speaker')}"
    for length in baked.lengths:
        is_too_long = baked.frames is not None and length > baked.frames
        if length < 1 or is_too_long:
            yield f"a stored length, {length}, is outside 1..{baked.frames or 'T'}"
            return


def _speaker_names(speakers: object) -> list[str]:
    """Return the names in a list, or in a table from names to numbers or the other way."""
    if isinstance(speakers, list):
        return list(map(str, speakers))
    if not isinstance(speakers, dict):
        return []
    if all(type(number) is int for number in speakers.values()):
        return sorted(speakers, key=speakers.__getitem__)
    return list(map(str, speakers.values()))
