"""Rules on what current libraries save in a form that older, widely used releases misread."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ckptscope.checks import fixes
from ckptscope.checks.companions import config_present
from ckptscope.checks.subject import Subject, is_for_transformers
from ckptscope.checks.tokenizer import tokenizer_files
from ckptscope.checks.vocabulary import folder_tokenizer
from ckptscope.core.rules import Failed, Passed, Result, rule
from ckptscope.model.settings.config import from_config
from ckptscope.model.tokenizer.config import CONFIG, FILE, TEMPLATE_FILE

_CODE = "older-loaders"
_USUAL_ROPE_BASE = 10_000
_SCALING = "RoPE's scaling"


@rule(
    "older-rope-keys",
    code=_CODE,
    remedy="also set rope_theta and rope_scaling in config.json",
    needs=config_present,
    when=is_for_transformers,
)
def older_rope_keys(subject: Subject) -> Iterator[Result]:
    """RoPE settings should also be stated under the keys that transformers 4 reads."""
    config = subject.model.config
    parts = [part for part in config.values() if isinstance(part, dict)]
    unseen = dict.fromkeys(what for part in (config, *parts) for what in _only_in_new_key(part))
    if unseen:
        yield Failed(
            f"config.json states {' and '.join(unseen)} only under rope_parameters; transformers 4 "
            "and older converters don't look there, and silently take their default",
            fix=_rope_base_fix(subject, unseen),
        )
    yield Passed()


def _rope_base_fix(subject: Subject, unseen: Collection[str]) -> fixes.Fix:
    """Return the edit that repeats the RoPE base under its older key, if nothing else is unseen."""
    config = subject.model.config
    if len(unseen) > 1 or _SCALING in unseen or not any(_only_in_new_key(config)):
        return None
    base = _rope_parameters(config)["rope_theta"]
    return fixes.edit_settings(subject.checkpoint, *fixes.setting("config.rope_theta", base))


def _rope_parameters(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return from_config({"rope_parameters": config.get("rope_parameters")}).values


def _only_in_new_key(config: Mapping[str, Any]) -> Iterator[str]:
    rope = _rope_parameters(config)
    base, kind = rope.get("rope_theta"), rope.get("rope_type")
    if isinstance(base, int | float) and base != _USUAL_ROPE_BASE and "rope_theta" not in config:
        yield f"the RoPE base {base:,}".removesuffix(".0")
    if kind not in (None, "default") and not config.get("rope_scaling"):
        yield _SCALING


@rule(
    "older-safetensors-metadata",
    code=_CODE,
    remedy='save it again with metadata={"format": "pt"}',
    needs=config_present,
    when=lambda subject: is_for_transformers(subject) and subject.contents.format == "safetensors",
)
def older_safetensors_metadata(subject: Subject) -> Iterator[Result]:
    """A safetensors file should say in its metadata which framework it is for."""
    if "format" not in subject.contents.metadata:
        message = "its metadata has no format entry, on which transformers 4.41 and older raise"
        yield Failed(message, fix=fixes.edit_header(subject.checkpoint, "--set", "format=pt"))
    yield Passed()


@rule(
    "older-tokenizer-files",
    code=_CODE,
    needs=tokenizer_files,
    when=lambda subject: is_for_transformers(subject) and folder_tokenizer(subject),
)
def older_tokenizer_files(subject: Subject) -> Iterator[Result]:
    """A tokenizer and its template should be saved in forms that older releases read."""
    tokenizer = folder_tokenizer(subject)
    assert tokenizer
    config, merges = tokenizer.config.stated, tokenizer.vocabulary.merges
    if merges and isinstance(merges[0], list):
        yield Failed(
            f"{FILE} has its merges as pairs, which tokenizers before 0.20 refuses, and with it "
            "transformers before 4.45"
        )
    if config.get("tokenizer_class") == "TokenizersBackend":
        yield Failed(
            f"{CONFIG} names the class TokenizersBackend, which transformers 4 lacks",
            remedy="name PreTrainedTokenizerFast, which both have",
        )
    if isinstance(config.get("extra_special_tokens"), list):
        yield Failed(
            f"{CONFIG} has extra_special_tokens as a list, which transformers 4.47 to 4.57 refuse",
            remedy="name that key additional_special_tokens, which both take",
        )
    if subject.checkpoint.companions.has(TEMPLATE_FILE) and not config.get("chat_template"):
        yield Failed(
            f"its chat template is only in {TEMPLATE_FILE}, which transformers before 4.47 and "
            "older converters ignore",
            remedy=f"put it in {CONFIG} too, as chat_template",
            fix=_template_fix(subject),
        )
    yield Passed()


def _template_fix(subject: Subject) -> fixes.Fix:
    """Return the edit that repeats the template in the tokenizer's config, if there is just one."""
    companions = subject.checkpoint.companions
    if len(subject.model.tokenizer.templates) > 1 or not companions.has(CONFIG):
        return None
    assignment = f"tokenizer_config.chat_template=@{companions.path(TEMPLATE_FILE)}"
    return fixes.edit_settings(subject.checkpoint, "--set", assignment)
