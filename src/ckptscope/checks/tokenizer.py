"""Token ids against the rows of the embedding, and special ids against each other."""

import re
from collections.abc import Iterator

from ckptscope.checks.config.architectures import skips
from ckptscope.core.findings import Finding, Outcome, finding
from ckptscope.core.formatting import plural, some_of
from ckptscope.core.manifest import LongArray
from ckptscope.formats.declaration import ConventionName
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model.settings.config import from_config
from ckptscope.model.settings.record import Settings
from ckptscope.model.settings.tokenizer import Tokenizer

_SPECIAL = (
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "decoder_start_token_id",
    "forced_bos_token_id",
    "forced_eos_token_id",
)
# A model that takes images or sound puts their features in place of such a token.
_PLACEHOLDER = re.compile(r"<\w+_soft_token>")
_GENERATES = re.compile(r"CausalLM|LMHead")


def audit_tokenizer(checkpoint: Checkpoint) -> Outcome:
    label, settings = checkpoint.manifest.path, checkpoint.model.settings
    embedding = checkpoint.model.embedding
    rows = embedding.shape[0] if embedding else 0
    rows += settings.number("additional_vocab_size") or 0 if rows else 0
    if checkpoint.format.convention is ConventionName.LLAMA_CPP:
        return _audit_gguf(label, settings, rows)
    tokenizer = checkpoint.model.tokenizer
    generation = from_config(checkpoint.model.generation_config)
    if not (tokenizer.tokens or settings.text.number("vocab_size")):
        return Outcome([], [])
    if not rows:
        return Outcome(
            [], [finding("not-checked", f"{label}: token ids, since no token embedding was found")]
        )
    findings: list[Finding] = []
    checked = []
    if not skips(settings, "special ids"):
        findings += _ids_out_of_range(label, "config.json", settings.text, rows)
        findings += _ids_out_of_range(label, "generation_config.json", generation, rows)
        checked.append(f"special token ids against the embedding's {plural(rows, 'row')}")
    findings += _tokens_without_rows(label, tokenizer, settings, rows)
    if _GENERATES.search(str(settings.values.get("architectures"))):
        findings += _conflicts(label, tokenizer, settings.text, generation)
    if tokenizer.has_vocabulary:
        checked.append(
            f"the tokenizer's {plural(len(tokenizer.tokens), 'token')} against the embedding"
        )
    else:
        findings.append(
            finding(
                "not-checked",
                f"{label}: its tokenizer, since no vocabulary that we read lies beside it",
            )
        )
    return Outcome(checked, findings)


def _audit_gguf(label: str, settings: Settings, rows: int) -> Outcome:
    tokens = settings.values.get("tokens")
    count = (
        tokens.length
        if isinstance(tokens, LongArray)
        else len(tokens)
        if isinstance(tokens, list)
        else 0
    )
    if not (count and rows):
        return Outcome(
            [],
            [
                finding(
                    "not-checked",
                    f"{label}: its tokens, since it lacks a token list or an embedding",
                )
            ],
        )
    findings = list(_ids_out_of_range(label, "its metadata", settings, min(count, rows)))
    if count != rows:
        message = (
            f"{label}: it lists {plural(count, 'token')} against {plural(rows, 'row')} in the "
            "embedding, so llama.cpp will refuse it"
        )
        findings.append(
            finding(
                "tokenizer-mismatch", message, "convert it again, with the model's own tokenizer"
            )
        )
    return Outcome(
        [f"its {plural(count, 'token')} and special ids against the embedding"], findings
    )


def _ids_out_of_range(label: str, source: str, settings: Settings, rows: int) -> Iterator[Finding]:
    """A negative id is a way of saying that there is none."""
    for name in _SPECIAL:
        if beyond := [str(number) for number in settings.ids(name) if number >= rows]:
            message = (
                f"{label}: {source} gives {some_of(beyond)} as {name}, and the embedding has "
                f"{plural(rows, 'row')}"
            )
            yield finding("tokenizer-mismatch", message, "correct that id")


def _tokens_without_rows(
    label: str, tokenizer: Tokenizer, settings: Settings, rows: int
) -> Iterator[Finding]:
    placeholders = {
        number
        for key in settings.values
        if re.match(r"(image|video|audio)_token_i", key)
        for number in settings.ids(key)
    }
    beyond = {
        number: repr(token)
        for number, token in tokenizer.tokens.items()
        if number >= rows and number not in placeholders and not _PLACEHOLDER.fullmatch(token)
    }
    predicts_masks = "MaskedLM" in str(settings.values.get("architectures"))
    if list(beyond.values()) in (["'<mask>'"], ["'[MASK]'"]) and not predicts_masks:
        message = f"{label}: the mask token has no row, which matters only if a text holds it"
        yield finding("settings-differ", message)
    elif beyond:
        roles = [
            name.partition("_")[0]
            for name, number in tokenizer.special_ids.items()
            if number in beyond
        ]
        among = f", the {' and '.join(roles)} token among them," if roles else ""
        have = "has" if len(beyond) == 1 else "have"
        message = (
            f"{label}: {plural(len(beyond), 'token')}{among} {have} no row in the embedding: "
            f"it has {rows:,}, and ids go up to {max(beyond):,} ({some_of(beyond.values())})"
        )
        yield finding("tokenizer-mismatch", message)


def _conflicts(
    label: str, tokenizer: Tokenizer, config: Settings, generation: Settings
) -> Iterator[Finding]:
    """Only the end token is a warning: with the wrong one, generation never stops."""
    for name, code in (
        ("eos_token_id", "special-token-conflict"),
        ("bos_token_id", "settings-differ"),
        ("pad_token_id", "settings-differ"),
    ):
        source, used = (
            ("generation_config.json", generation.ids(name))
            if generation.ids(name)
            else ("config.json", config.ids(name))
        )
        own = [tokenizer.special_ids[name]] if name in tokenizer.special_ids else []
        rivals = {"the tokenizer": own, "config.json": config.ids(name)}
        for rival, ids in rivals.items():
            if used and ids and min(*used, *ids) >= 0 and set(used).isdisjoint(ids):
                message = (
                    f"{label}: {name} is {some_of(list(map(str, used)))} in {source}, and "
                    f"{some_of(list(map(str, ids)))} in {rival}"
                )
                is_harmless = rival == "config.json" and bool(own)  # the two that are used agree
                yield finding(
                    "settings-differ" if is_harmless else code, message, "make them agree"
                )
                break
