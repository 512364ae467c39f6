"""Reads what a folder says of its tokenizer: the class, options, special tokens and templates."""

from collections.abc import Mapping
from typing import Any

from ckptscope.layouts.companions import Companions
from ckptscope.layouts.model_files import further_templates
from ckptscope.model.tokenizer import classes
from ckptscope.model.tokenizer.added_tokens import content_of
from ckptscope.model.tokenizer.documents import Document, items, stage, steps_of, table, tables
from ckptscope.model.tokenizer.tokenizer import DEFAULT_TEMPLATE

FILE = "tokenizer.json"
CONFIG = "tokenizer_config.json"
TEMPLATE_FILE = "chat_template.jinja"
PROCESSORS_TEMPLATE_FILE = "chat_template.json"
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
# Some classes build their steps by these, and others ignore them.
CLASS_OPTIONS = (
    "add_prefix_space", "do_lower_case", "legacy", "strip_accents", "tokenize_chinese_chars",
)  # fmt: skip
_COMMON_DEFAULTS = {"split_special_tokens": False, "truncation_side": "right"}
_NO_LIMIT = 1 << 40  # transformers writes 10 ** 30 for a length that has none


class TokenizerConfig:
    """A `tokenizer_config.json`, as transformers takes it.

    Args:
        files: The files beside a model.
        model_type: That of the model's config, which gives the class where none is stated.

    Attributes:
        stated: Its entries, with the special tokens that transformers takes from their own file.
        class_name: The class that it names, or else nothing.
        known_class: The one that AutoTokenizer takes, where that is known.

    Raises:
        AccessError, DamageError: One of the files is there, and can't be read.
    """

    def __init__(self, files: Companions, model_type: str) -> None:
        self.stated = files.json(CONFIG)
        token_map = files.json("special_tokens_map.json")  # read in any case, to report damage
        # The map outranks the config, unless that is of the newer kind.
        if "added_tokens_decoder" not in self.stated:
            self.stated = self.stated | token_map

        self.class_name = classes.plain_name(self.stated.get("tokenizer_class"))
        if self.class_name == "LlamaTokenizer" and _is_byte_level(files.json(FILE)):
            self.class_name = classes.GENERIC[0]  # as transformers fixes that common mistake
        self.known_class = classes.auto_tokenizer_class(self.class_name, model_type)

    @property
    def options(self) -> Mapping[str, Any]:
        """The options that affect its ids, truncation or padding, with any known defaults."""
        defaults = dict(_COMMON_DEFAULTS)
        if self.known_class or self.class_name in classes.GENERIC:
            defaults["padding_side"] = "right"
        values = defaults | self._with_defaults
        names = (*CLASS_OPTIONS, *_COMMON_DEFAULTS, "padding_side", "model_max_length")
        options = {name: values[name] for name in names if values.get(name) is not None}
        length = options.get("model_max_length")
        if isinstance(length, int | float) and length > _NO_LIMIT:
            del options["model_max_length"]
        return options

    @property
    def named_tokens(self) -> Mapping[str, str]:
        """The text of each token that it or its class names, such as `bos_token`."""
        entries = table(self.stated.get("extra_special_tokens")) | self._with_defaults
        texts = {name: content_of(entries[name]) for name in entries if name.endswith("_token")}
        return {name: text for name, text in texts.items() if text}

    @property
    def unnamed_tokens(self) -> list[Any]:
        """The special tokens that it lists without a role."""
        listed = self.stated.get("extra_special_tokens")
        return items(listed or self.stated.get("additional_special_tokens"))

    @property
    def has_own_code(self) -> bool:
        """Whether it names a class in the model's own code."""
        return "auto_map" in self.stated

    @property
    def was_saved_by_transformers_5(self) -> bool:
        """Whether it has the key that only that release writes."""
        return "backend" in self.stated

    @property
    def was_rewritten_by_class(self) -> bool:
        """Whether its `tokenizer.json` has its class's steps, in place of those that it had."""
        return self.was_saved_by_transformers_5 and self.class_name not in classes.GENERIC

    @property
    def steps_of_class(self) -> Document:
        """The normalizer and pre-tokenizer that transformers 5 gives it; empty if not known."""
        tokenizer_class = self.known_class or classes.CLASSES.get(self.class_name)
        if tokenizer_class is None:
            return {}
        options = {**tokenizer_class.defaults, **self.stated}
        normalizer, pre_tokenizer = tokenizer_class.steps(options)
        return stage("normalizer", normalizer) | stage("pre_tokenizer", pre_tokenizer)

    def is_default(self, name: str) -> bool:
        """Return whether an entry is only its class's default."""
        return name in self._with_defaults and name not in self.stated

    @property
    def _with_defaults(self) -> dict[str, Any]:
        defaults = self.known_class.defaults if self.known_class else {}
        return {**defaults, **self.stated}


def _is_byte_level(file: Document) -> bool:
    return any(step.get("type") == "ByteLevel" for step in steps_of(file, "pre_tokenizer"))


def templates_in(files: Companions) -> dict[str, str]:
    """Return the chat templates by name: those in files of their own, or else in a config.

    Where a model has a processor, it is that which fills the template in.
    """
    if (data := files.data(TEMPLATE_FILE)) is not None:
        stored = {name: files.data(path) for name, path in further_templates(files).items()}
        stored = {DEFAULT_TEMPLATE: data, **stored}
        return {name: text_of(data) for name, data in stored.items() if data}
    stated = processors_template(files) or files.json(CONFIG).get("chat_template")
    by_name = {DEFAULT_TEMPLATE: stated, **table(stated)}
    by_name |= {str(entry.get("name")): entry.get("template") for entry in tables(stated)}
    return {name: text for name, text in by_name.items() if text and isinstance(text, str)}


def processors_template(files: Companions) -> object:
    """Return the template in a processor's older file, which a tokenizer by itself never reads."""
    template = files.json(PROCESSORS_TEMPLATE_FILE).get("chat_template")
    return template if template and any(map(files.has, PROCESSOR_FILES)) else None


def text_of(data: bytes) -> str:
    """Return a file's text, as Python reads it on any system."""
    return data.decode(errors="replace").replace("\r\n", "\n")
