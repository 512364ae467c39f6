"""Rules on the settings for generation, of which transformers refuses some values.

It tests a few as it loads the model, and the others at the first call of `generate`.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeGuard

from ckptscope.architectures import tables
from ckptscope.checks.loading.configs import ready_to_load
from ckptscope.checks.loading.loaders import Loader
from ckptscope.checks.loading.sentence_transformers import is_sentence_transformer
from ckptscope.checks.subject import Subject
from ckptscope.core.errors import DamageError
from ckptscope.core.formatting import clip
from ckptscope.core.rules import Failed, Passed, Result, Undecided, rule
from ckptscope.layouts.names import CONFIG, GENERATION_CONFIG

_GENERATING_CLASS = re.compile(
    r".*(CausalLM|ConditionalGeneration|LMHeadModel|EncoderDecoderModel|MarianMTModel)"
)
_CACHES = (
    "dynamic", "static", "offloaded", "offloaded_static", "quantized", "paged", "sliding_window",
    "hybrid", "hybrid_chunked", "offloaded_hybrid", "offloaded_hybrid_chunked",
)  # fmt: skip
_ARGUMENTS_OF_GENERATE = (
    "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "synced_gpus",
    "assistant_model", "streamer", "negative_prompt_ids", "negative_prompt_attention_mask",
)  # fmt: skip

Settings = Mapping[str, Any]


class _Demand(NamedTuple):
    """What a setting must be, where it is not null."""

    in_words: str
    accepts: Callable[[Any], bool]


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float)


def _number(in_words: str, accepts: Callable[[float], bool]) -> _Demand:
    return _Demand(in_words, lambda value: _is_number(value) and accepts(value))


def _are_token_ids(value: object) -> bool:
    return all(map(_is_number, _as_list(value)))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


_POSITIVE = _number("above 0", lambda value: value > 0)
_POSITIVE_FLOAT = _number(
    "above 0, and written with a decimal point",
    lambda value: value == 1 or (isinstance(value, float) and value > 0),
)
_ON_LOAD = {
    "max_new_tokens": _POSITIVE,
    "early_stopping": _Demand('true, false or "never"', (True, False, "never").__contains__),
    "assistant_ensemble_weight": _number("between 0 and 1", lambda value: 0 < value < 1),
    "num_return_sequences": _Demand("a number", _is_number),
    "pad_token_id": _Demand("one token id", _is_number),
    "cache_implementation": _Demand("a cache that transformers has", _CACHES.__contains__),
    "compile_config": _Demand("left out", lambda value: False),
}
_ON_GENERATE = {
    "repetition_penalty": _POSITIVE_FLOAT,
    "num_beams": _POSITIVE,
    "eos_token_id": _Demand("a token id, or a list of them", _are_token_ids),
}
_ON_SAMPLING = {
    "temperature": _POSITIVE_FLOAT,
    "top_k": _number(
        "a whole number, 0 or more",
        lambda value: value == 0 or (isinstance(value, int) and value > 0),
    ),
    "top_p": _number("0 or more", lambda value: value >= 0),
    "min_p": _number("from 0 to 1", lambda value: 0 <= value <= 1),
    "typical_p": _POSITIVE,
    "top_h": _number("above 0, and at most 1", lambda value: 0 < value <= 1),
}


def _may_generate(subject: Subject) -> bool:
    return subject.loader is Loader.TRANSFORMERS and not is_sentence_transformer(subject)


@rule(
    "generation-settings",
    code="invalid-config",
    remedy="correct or remove that setting",
    when=_may_generate,
    needs=ready_to_load,
    loading=True,
)
def generation_settings(subject: Subject) -> Iterator[Result]:
    """A model that generates must have settings that `from_pretrained` and `generate` accept."""
    try:
        source, settings = _stated_settings(subject)
    except DamageError:
        yield Passed()  # `companion-files` reports it
        return

    refused_on_load = [f"{source} {fault}" for fault in _refused_on_load(settings)]
    if source != CONFIG:  # the model is first built with those settings that its config keeps
        dropped = tables.common("transformers")["dropped"]
        kept = {key: value for key, value in subject.model.config.items() if key not in dropped}
        refused_on_load += [f"{CONFIG} {fault}" for fault in _unmet(_ON_LOAD, kept)]
    if surely_generates(subject.model.config):
        for fault in refused_on_load:
            yield Failed(f"{fault}, so from_pretrained raises")
        for fault in _refused_on_generate(settings):
            yield Failed(f"{source} {fault}, so the first generate() raises", stops_loading=False)
    elif refused_on_load:
        yield Undecided(f"{refused_on_load[0]}, which stops a class that generates")
    yield Passed()


def _stated_settings(subject: Subject) -> tuple[str, Settings]:
    """Return the file that transformers takes the settings from, and what that holds."""
    if subject.checkpoint.companions.has(GENERATION_CONFIG):
        return GENERATION_CONFIG, subject.model.generation_config
    return CONFIG, subject.model.config


def surely_generates(config: Settings) -> bool:
    """Return whether a config names a class that has `generate`."""
    classes = _as_list(config.get("architectures"))
    return any(_GENERATING_CLASS.fullmatch(str(name)) for name in classes)


def _refused_on_load(settings: Settings) -> Iterator[str]:
    yield from _unmet(_ON_LOAD, settings)
    for name in _ARGUMENTS_OF_GENERATE:
        if name in settings:
            yield f"sets {name}, which may only be passed to generate()"

    sequences = settings.get("num_return_sequences")
    beams = settings.get("num_beams") or 1
    if _is_number(sequences) and _is_number(beams) and sequences > beams:
        is_sampled = beams == 1 and settings.get("do_sample")
        if not is_sampled:
            yield f"asks for {sequences} sequences (num_return_sequences) with num_beams {beams}"

    suppressed = _as_list(settings.get("suppress_tokens") or [])
    for name in ("forced_bos_token_id", "forced_eos_token_id"):
        forced = _as_list(settings.get(name))
        if forced and all(token in suppressed for token in forced):
            yield f"both forces a token ({name}) and suppresses it (suppress_tokens)"


def _refused_on_generate(settings: Settings) -> Iterator[str]:
    yield from _unmet(_ON_GENERATE, settings)
    if settings.get("do_sample"):
        yield from (f"samples, and {fault}" for fault in _unmet(_ON_SAMPLING, settings))


def _unmet(demands: Mapping[str, _Demand], settings: Settings) -> Iterator[str]:
    for name, demand in demands.items():
        value = settings.get(name)
        if value is not None and not demand.accepts(value):
            yield f"sets {name} to {clip(json.dumps(value), 40)} (it must be {demand.in_words})"
