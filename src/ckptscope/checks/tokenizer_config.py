"""Rules on what AutoTokenizer refuses in a tokenizer's config, and in its template's file."""

import json
from collections.abc import Callable, Iterator

from ckptscope.checks.loading.loaders import Loader
from ckptscope.checks.subject import Subject
from ckptscope.checks.tokenizer import tokenizer_files
from ckptscope.core.errors import DamageError
from ckptscope.core.findings import Finding
from ckptscope.core.formatting import clip, some_of
from ckptscope.core.rules import Failed, Passed, Result, rule
from ckptscope.layouts.companions import Companions
from ckptscope.layouts.model_files import ModelFiles
from ckptscope.model.tokenizer.config import CONFIG, TEMPLATE_FILE

_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


def _is_token(value: object) -> bool:
    return isinstance(value, str) or (
        isinstance(value, dict) and value.get("__type") == "AddedToken"
    )


def _is_table_of_tokens(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    return all(key.isdecimal() and isinstance(token, dict) for key, token in value.items())


_SIDE = ('"left" or "right"', lambda value: value in ("left", "right"))
# What each entry must be, where it is not null: in words, and as a test.
_DEMANDS: dict[str, tuple[str, Callable[[object], bool]]] = {
    **{
        f"{role}_token": ("a string, or an object whose __type is AddedToken", _is_token)
        for role in _ROLES
    },
    "padding_side": _SIDE,
    "truncation_side": _SIDE,
    "extra_special_tokens": ("a list or an object", lambda value: isinstance(value, list | dict)),
    "additional_special_tokens": ("a list", lambda value: isinstance(value, list | dict)),
    "added_tokens_decoder": ("an object of tokens by id", _is_table_of_tokens),
}


def _uses_auto_tokenizer(subject: Subject) -> bool:
    return subject.loader in (Loader.TRANSFORMERS, Loader.PEFT)


@rule(
    "tokenizer-config",
    code="invalid-config",
    other_codes=("missing-file",),
    needs=tokenizer_files,
    when=_uses_auto_tokenizer,
)
def tokenizer_config(subject: Subject) -> Iterator[Result]:
    """A tokenizer's config must have values that AutoTokenizer accepts, and name no absent code."""
    files = subject.checkpoint.companions
    config = files.json(CONFIG)
    if "auto_map" in config:  # its own code may take more
        yield from _absent_code(files)
        config = {}
    replaced = {} if "added_tokens_decoder" in config else files.json("special_tokens_map.json")
    for name, (in_words, accepts) in _DEMANDS.items():
        value = config.get(name)
        if value is not None and name not in replaced and not accepts(value):
            stated = f"{CONFIG} sets {name} to {clip(json.dumps(value), 40)}"
            yield Failed(f"{stated} (it must be {in_words}), so AutoTokenizer raises")
    yield Passed()


def _absent_code(files: Companions) -> Iterator[Failed | Finding]:
    if "auto_map" in files.config():  # then `own-code` has looked for all of the model's code
        return
    try:
        absent = ModelFiles(files).absent_code
    except DamageError as error:
        yield error.finding
        return
    if absent:
        message = f"the auto_map of {CONFIG} names code that is absent ({some_of(absent)})"
        yield Failed(message, code="missing-file", remedy="copy it from the base model")


@rule(
    "template-encoding",
    code="template-error",
    remedy="save it as UTF-8",
    needs=tokenizer_files,
    when=_uses_auto_tokenizer,
)
def template_encoding(subject: Subject) -> Iterator[Result]:
    """A chat template's file must be in UTF-8."""
    try:
        (subject.checkpoint.companions.data(TEMPLATE_FILE) or b"").decode()
    except UnicodeDecodeError:
        yield Failed(f"{TEMPLATE_FILE} is not in UTF-8, so AutoTokenizer raises")
    yield Passed()
