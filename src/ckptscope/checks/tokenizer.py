"""Rules on token ids: against the rows of the embedding, and against each other."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ckptscope.architectures.configs import config_of
from ckptscope.architectures.errors import NotKnownError, RefusedError
from ckptscope.checks.companions import config_present, is_loaded_from_folder
from ckptscope.checks.loading.configs import is_component
from ckptscope.checks.loading.loaders import Loader
from ckptscope.checks.subject import Subject, shared
from ckptscope.core.errors import DamageError
from ckptscope.core.formatting import plural, some_of
from ckptscope.core.rules import Caveat, Failed, Passed, Result, Skipped, rule
from ckptscope.formats.gguf.fields import array_length
from ckptscope.model.model import Model
from ckptscope.model.settings.config import from_config
from ckptscope.model.settings.record import Settings
from ckptscope.model.tokenizer.config import templates_in
from ckptscope.model.tokenizer.templates import Renderer

_SPECIAL_IDS = (
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "decoder_start_token_id",
    "forced_bos_token_id",
    "forced_eos_token_id",
)
# A model that takes images or sound puts their features in place of such a token.
_PLACEHOLDER = re.compile(r"<\w+_soft_token>")
_PLACEHOLDER_SETTING = re.compile(r"(image|video|audio)_token_i")
_MASK_TOKENS = ("<mask>", "[MASK]")
_GENERATES = re.compile(r"CausalLM|LMHead")


def _has_own_vocabulary(subject: Subject) -> bool:
    return subject.model.convention.is_self_describing


def _is_gguf_for_llama_cpp(subject: Subject) -> bool:
    is_for_llama_cpp = Loader.LLAMA_CPP in (subject.loader, subject.choice.loader)
    return is_for_llama_cpp and _has_own_vocabulary(subject)


def _embedding_rows(model: Model) -> int:
    """Return how many token ids have a row, which is 0 if no embedding was found."""
    if model.embedding is None:
        return 0
    additional = model.settings.number("additional_vocab_size") or 0
    return model.embedding.shape[0] + additional


def _is_fed_by_own_tokenizer(subject: Subject) -> bool:
    """Return whether any tokenizer in it, or beside it, is the one that its loader takes."""
    model = subject.model
    if _has_own_vocabulary(subject):
        return not subject.contents.partial
    is_described = bool(model.config_if_readable or model.adapter)
    return is_described and bool(subject.contents.tensors) and is_loaded_from_folder(subject)


@shared
def early_renderer(subject: Subject) -> Renderer | None:
    """Return a renderer for a folder's template, which can start while the vocabulary is read."""
    return Renderer() if templates_in(subject.model.companions) else None


@rule("tokenizer-files", when=_is_fed_by_own_tokenizer)
def tokenizer_files(subject: Subject) -> Iterator[Result]:
    """A tokenizer is checked only if its files can be read."""
    try:
        # Reading each of these raises if a file is damaged.
        _ = early_renderer(subject), subject.model.tokenizer, subject.model.generation_config
    except DamageError as error:
        yield error.finding
        yield Skipped("its tokenizer, since one of its files can't be read")
    else:
        yield Passed()


def _takes_tokens(subject: Subject) -> bool:
    model = subject.model
    if _has_own_vocabulary(subject):  # `token-list` checks a GGUF's tokens against its rows
        return False
    return bool(model.tokenizer.tokens or model.stated_settings.text.number("vocab_size"))


@rule("token-embedding", needs=(config_present, tokenizer_files), when=_takes_tokens)
def token_embedding(subject: Subject) -> Iterator[Result]:
    """Token ids are checked only if the token embedding can be identified by its name."""
    if subject.model.embedding is None:
        yield Skipped("token ids, since no token embedding was found")
    else:
        yield Passed()


@rule("special-ids", code="tokenizer-mismatch", needs=token_embedding)
def special_ids(subject: Subject) -> Iterator[Result]:
    """Every special token id in the configs must have a row in the embedding."""
    model = subject.model
    rows = _embedding_rows(model)
    generation = from_config(model.generation_config)
    unused = _unused_defaults(model.stated_settings.text)
    yield from _special_ids_without_rows("config.json", model.stated_settings.text, rows, unused)
    yield from _special_ids_without_rows("generation_config.json", generation, rows, unused)
    yield Passed(f"special token ids against the embedding's {plural(rows, 'row')}")


def _unused_defaults(settings: Settings) -> Mapping[str, Any]:
    """Return the special ids that a config's class has by default, beyond its default vocabulary.

    Such a class, as SigLIP's is, writes those ids into every config and never uses them.
    """
    try:
        defaults = config_of(settings.model_type, {}).values
    except (NotKnownError, RefusedError):
        return {}
    rows = defaults.get("vocab_size") or 0
    ids = {name: defaults.get(name) for name in _SPECIAL_IDS}
    return {name: own for name, own in ids.items() if isinstance(own, int) and own >= rows}


def _special_ids_without_rows(
    source: str, settings: Settings, rows: int, unused: Mapping[str, Any] = {}
) -> Iterator[Failed]:
    for name in _SPECIAL_IDS:
        ids = [number for number in settings.ids(name) if number != unused.get(name)]
        # A negative id is a way of saying that there is none.
        if beyond := [number for number in ids if number >= rows]:
            stated = f"{source} gives {_ids_text(beyond)} as {name}"
            message = f"{stated}, and the embedding has {plural(rows, 'row')}"
            yield Failed(message, remedy="correct that id")


def _ids_text(ids: list[int]) -> str:
    return some_of([str(number) for number in ids])


def tokens_without_rows(
    tokens: Mapping[int, str], model: Model, adapter_rows: int = 0
) -> dict[int, str]:
    """Return the tokens that need a row in a model's embedding and have none.

    Args:
        tokens: Each token's text, by its id.
        model: The model that is given those ids.
        adapter_rows: The rows of an embedding that an adapter has in place of the model's.
    """
    rows = max(_embedding_rows(model), adapter_rows)
    placeholder_ids = set()
    for key in model.stated_settings.values:
        if _PLACEHOLDER_SETTING.match(key):
            placeholder_ids.update(model.stated_settings.ids(key))
    return {
        number: token
        for number, token in tokens.items()
        if number >= rows and number not in placeholder_ids and not _PLACEHOLDER.fullmatch(token)
    }


def is_only_unused_mask(without_rows: Mapping[int, str], model: Model) -> bool:
    """Return whether the one token without a row is a mask, which only pretraining used."""
    tokens = list(without_rows.values())
    predicts_masks = "MaskedLM" in str(model.stated_settings.values.get("architectures"))
    return len(tokens) == 1 and tokens[0] in _MASK_TOKENS and not predicts_masks


@shared
def _own_tokens_without_rows(subject: Subject) -> dict[int, str]:
    return tokens_without_rows(subject.model.tokenizer.tokens, subject.model)


@rule("token-ids", code="tokenizer-mismatch", needs=token_embedding)
def token_ids(subject: Subject) -> Iterator[Result]:
    """Every token of the tokenizer must have a row in the embedding."""
    tokenizer = subject.model.tokenizer
    beyond = _own_tokens_without_rows(subject)
    if beyond and not is_only_unused_mask(beyond, subject.model):
        yield Failed(_describe_tokens_without_rows(beyond, subject.model))
    if tokenizer.has_vocabulary:
        tokens = plural(len(tokenizer.tokens), "token")
        yield Passed(f"the tokenizer's {tokens} against the embedding")
    elif is_component(subject):
        yield Caveat("its tokenizer, which is another component of its pipeline")
    else:
        yield Skipped("its tokenizer, since its folder has no readable vocabulary")


def _describe_tokens_without_rows(beyond: dict[int, str], model: Model) -> str:
    which = plural(len(beyond), "token")
    special = model.tokenizer.special_ids
    if roles := [name.partition("_")[0] for name in special if special[name] in beyond]:
        which += f", the {' and '.join(roles)} token among them,"
    verb = "has" if len(beyond) == 1 else "have"
    examples = some_of([repr(token) for token in beyond.values()])
    return (
        f"{which} {verb} no row in the embedding: it has {_embedding_rows(model):,}, and ids go up "
        f"to {max(beyond):,} ({examples})"
    )


@rule("mask-token", code="settings-differ", needs=token_embedding)
def mask_token(subject: Subject) -> Iterator[Result]:
    """A mask token should have a row, even in a model that predicts no masks."""
    if is_only_unused_mask(_own_tokens_without_rows(subject), subject.model):
        yield Failed("the mask token has no row, which matters only if a text holds it")
    yield Passed()


@dataclass(frozen=True)
class _Conflict:
    """Two files that give one special token different ids."""

    message: str
    is_harmless: bool  # the tokenizer agrees with the id that is used


def _conflict_over(name: str, model: Model) -> _Conflict | None:
    """Return how the id that generation uses for a special token differs from another file's."""
    in_config = model.stated_settings.text.ids(name)
    in_tokenizer = []
    if name in model.tokenizer.special_ids:
        in_tokenizer.append(model.tokenizer.special_ids[name])
    source, used = "generation_config.json", from_config(model.generation_config).ids(name)
    if not used:
        source, used = "config.json", in_config

    stated = f"{name} is {_ids_text(used)} in {source}"
    if _are_at_odds(used, in_tokenizer):
        return _Conflict(f"{stated}, and {_ids_text(in_tokenizer)} in the tokenizer", False)
    if _are_at_odds(used, in_config):
        return _Conflict(f"{stated}, and {_ids_text(in_config)} in config.json", bool(in_tokenizer))
    return None


def _are_at_odds(ids: list[int], others: list[int]) -> bool:
    if not ids or not others or min(*ids, *others) < 0:
        return False
    return set(ids).isdisjoint(others)


def _generates(subject: Subject) -> bool:
    return bool(_GENERATES.search(str(subject.model.stated_settings.values.get("architectures"))))


@rule("end-token", code="special-token-conflict", needs=token_embedding, when=_generates)
def end_token(subject: Subject) -> Iterator[Result]:
    """The tokenizer and the configs must agree on the end token, or generation never stops."""
    conflict = _conflict_over("eos_token_id", subject.model)
    if conflict and not conflict.is_harmless:
        yield Failed(conflict.message)
    yield Passed()


@rule(
    "special-tokens",
    code="settings-differ",
    remedy="make them agree",
    needs=token_embedding,
    when=_generates,
)
def special_tokens(subject: Subject) -> Iterator[Result]:
    """The tokenizer and the configs should agree on the BOS, EOS and padding token ids."""
    end = _conflict_over("eos_token_id", subject.model)
    if end and end.is_harmless:
        yield Failed(end.message)
    for name in ("bos_token_id", "pad_token_id"):
        if conflict := _conflict_over(name, subject.model):
            yield Failed(conflict.message)
    yield Passed()


@rule(
    "token-list",
    code="tokenizer-mismatch",
    remedy="convert it again, with the model's own tokenizer",
    needs=config_present,
    when=_is_gguf_for_llama_cpp,
)
def token_list(subject: Subject) -> Iterator[Result]:
    """A GGUF must have one token for each embedding row, and its special ids must be in range."""
    settings = subject.model.stated_settings
    count = array_length(settings.values.get("tokens"))
    rows = _embedding_rows(subject.model)
    if not (count and rows):
        yield Skipped("its tokens, since it lacks a token list or an embedding")
        return
    yield from _special_ids_without_rows("its metadata", settings, min(count, rows))
    tokens = plural(count, "token")
    if count != rows:
        counts = f"{tokens} against {plural(rows, 'row')} in the embedding"
        message = f"it lists {counts}, so llama.cpp will refuse it"
        yield Failed(message, stops_loading=subject.loader is Loader.LLAMA_CPP)
    yield Passed(f"its {tokens} and special ids against the embedding")
