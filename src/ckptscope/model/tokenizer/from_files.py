"""Reads the tokenizer in a model's folder, as transformers does.

`tokenizer.json` says how a text is split. The configs beside it name the special tokens, and may
add tokens. Without that file, the tokenizer's class says what to make of the vocabulary.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from ckptscope.core.formatting import clip
from ckptscope.layouts.companions import Companions
from ckptscope.layouts.model_files import further_templates
from ckptscope.model.tokenizer import classes, other_readings
from ckptscope.model.tokenizer.added_tokens import AddedTokens, content_of
from ckptscope.model.tokenizer.documents import (
    Document,
    Frame,
    frame_of,
    items,
    merges_by_score,
    post_processor,
    stage,
    steps_of,
    table,
    tables,
)
from ckptscope.model.tokenizer.encoder import NotRebuiltError
from ckptscope.model.tokenizer.sentencepiece import KEPT_WHOLE, Piece, pieces_of
from ckptscope.model.tokenizer.tokenizer import DEFAULT_TEMPLATE, Reading, Tokenizer

FILE = "tokenizer.json"
CONFIG = "tokenizer_config.json"
TEMPLATE_FILE = "chat_template.jinja"
_ROLES = ("bos", "eos", "pad", "unk")
_SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model")
_SLOW_FILES = ("vocab.json", "merges.txt", "vocab.txt", *_SENTENCEPIECE_FILES)
_FLAGS = ("add_bos_token", "add_eos_token")
# Each changes the ids that some class gives, or where it cuts and pads them.
OPTIONS = (
    "add_prefix_space", "do_lower_case", "legacy", "model_max_length", "padding_side",
    "split_special_tokens", "strip_accents", "tokenize_chinese_chars", "truncation_side",
)  # fmt: skip
_NO_LIMIT = 1 << 40  # transformers writes 10 ** 30 for a length that has none


class FolderTokenizer(Tokenizer):
    """The tokenizer in the files beside a model. It has no tokens if there is none.

    Args:
        files: Those files.
        model_type: That of the model's config, which gives the class where none is stated.

    Attributes:
        file: Its `tokenizer.json`, which is empty if it has none.
        config: Its config, with the special tokens that transformers takes from their own file.
        class_name: The class that its config names, or else nothing.
        added: The tokens that its files add to the vocabulary.
        merges: A BPE's merges as its file writes them. None if it has no such list.

    Raises:
        AccessError, DamageError: One of its files is there, and can't be read.
    """

    def __init__(self, files: Companions, model_type: str = "") -> None:
        self._files = files
        self.file = files.json(FILE)
        self.config = _config_with_special_tokens(files)
        self.class_name = classes.plain_name(self.config.get("tokenizer_class"))
        self._class = classes.class_taken(self.class_name, model_type)
        self._options = {**(self._class.defaults if self._class else {}), **self.config}

        vocabulary = self._read_vocabulary()
        self.has_vocabulary = bool(vocabulary)
        # A class that isn't known may put tokens of its own anywhere, so only stated ids are kept.
        self.added = AddedTokens(vocabulary, assigns_ids=not self._why_not_rebuilt())
        self._add_tokens()
        self.whole_tokens = self.added.ids
        self.ids = {**vocabulary, **self.added.ids}
        self.tokens = {number: text for text, number in self.ids.items()}

        self.special_ids = {
            f"{role}_token_id": ids[0] for role in _ROLES if (ids := self._id_of(role))
        }
        self.frame = frame_of(self.file) if self.file else self._frame_of_class()
        self.merges = self._read_merges()
        self.merge_count = None if self.merges is None else len(self.merges)
        self.templates = templates_in(files)

    @property
    def named_tokens(self) -> Mapping[str, str]:
        """The text of each token that its config or its class names, such as `bos_token`."""
        named = {**table(self.config.get("extra_special_tokens")), **self._options}
        texts = {
            name: content_of(token) for name, token in named.items() if name.endswith("_token")
        }
        return {name: text for name, text in texts.items() if text}

    @property
    def settings(self) -> Mapping[str, Any]:
        """Its options. A stated `add_bos_token` stands, as it does in transformers 4."""
        flags = {key: self.config[key] for key in _FLAGS if type(self.config.get(key)) is bool}
        options = {key: self._options[key] for key in OPTIONS if self._options.get(key) is not None}
        length = options.get("model_max_length")
        if isinstance(length, int | float) and length > _NO_LIMIT:
            del options["model_max_length"]
        if self._why_not_rebuilt():
            return flags | options
        before, after = self.frame
        as_framed = {
            "add_bos_token": any(
                before[:1] == own for own in map(self._id_of, ("bos", "cls")) if own
            ),
            "add_eos_token": any(
                after[-1:] == own for own in map(self._id_of, ("eos", "sep")) if own
            ),
        }
        return as_framed | flags | options

    @property
    def source(self) -> object:
        """Its vocabulary's files, and what its configs add to them."""
        names = [FILE] if self.file else _SLOW_FILES
        stored = [self._files.data(name) for name in names]
        return (
            stored,
            self.added.entries,
            self.frame,
            self.steps_of_class,
            self.config.get("auto_map"),
        )

    @property
    def truncation(self) -> int | None:
        """The length at which its `tokenizer.json` cuts every text, if it does."""
        length = table(self.file.get("truncation")).get("max_length")
        return length if type(length) is int else None

    @property
    def padding(self) -> int | None:
        """The length to which its `tokenizer.json` pads every text, if it does."""
        length = table(table(self.file.get("padding")).get("strategy")).get("Fixed")
        return length if type(length) is int else None

    @property
    def was_saved_by_transformers_5(self) -> bool:
        """Whether its config has the key that only that release writes."""
        return "backend" in self.config

    @property
    def was_rewritten_by_class(self) -> bool:
        """Whether its `tokenizer.json` has its class's steps, in place of those that it had."""
        return self.was_saved_by_transformers_5 and self.class_name not in classes.GENERIC

    @property
    def is_as_its_class_builds(self) -> bool:
        """Whether its class is known, and splits texts by the very steps that its file has."""
        own = self.steps_of_class
        return bool(own) and all(steps_of(own, name) == steps_of(self.file, name) for name in own)

    @property
    def is_overridden_by_class(self) -> bool:
        """Whether transformers 5 is known to split texts by other steps than its file has."""
        return bool(self._class and self.file) and not self.is_as_its_class_builds

    @property
    def steps_of_class(self) -> Document:
        """The normalizer and pre-tokenizer that transformers 5 gives it; empty if not known."""
        tokenizer_class = self._class or classes.CLASSES.get(self.class_name)
        if tokenizer_class is None:
            return {}
        normalizer, pre_tokenizer = tokenizer_class.steps(
            {**tokenizer_class.defaults, **self.config}
        )
        return stage("normalizer", normalizer) | stage("pre_tokenizer", pre_tokenizer)

    def frame_of_prompt(self, ids: Sequence[int]) -> Frame:
        """Return nothing, since transformers leaves all special tokens to the template."""
        return Frame()

    def readings_beside(self, other: Tokenizer) -> Iterator[Reading]:
        """Yield what transformers 5 or llama.cpp makes of it, where one of them made `other`."""
        if not isinstance(other, FolderTokenizer):
            yield from other_readings.in_llama_cpp(self.document, self.was_rewritten_by_class)
        elif other.was_rewritten_by_class and not self.was_saved_by_transformers_5:
            yield other_readings.in_transformers_5(
                self.document, self.steps_of_class, other.document
            )

    def _describe(self) -> Document:
        if reason := self._why_not_rebuilt():
            raise NotRebuiltError(reason)
        document = self.file or self._document_of_class()
        model = table(document.get("model"))
        if model.get("dropout"):  # with which BPE leaves out merges at random, as in training
            model = model | {"dropout": None}
        return document | {
            "model": model,
            "added_tokens": self.added.entries,
            "truncation": None,
            "padding": None,
        }

    def _why_not_rebuilt(self) -> str | None:
        if "AutoTokenizer" in str(self.config.get("auto_map")) and not self.file:
            return "its config names code of its own"
        if not self.has_vocabulary:
            return "no vocabulary that we read lies beside it"
        if self.file:
            return None
        is_known = self._class and self._files.has(self._class.vocabulary_file)
        if not is_known or self._has_option_beyond_class():
            named = clip(self.class_name, 60) or "its class"
            return f"it has no {FILE}, and what {named} makes of its vocabulary is not known"
        return None

    def _has_option_beyond_class(self) -> bool:
        assert self._class
        return (
            bool(self.config.get("do_lower_case")) and "do_lower_case" not in self._class.defaults
        )

    def _document_of_class(self) -> Document:
        assert self._class
        model = self._class.model | {"vocab": self.added.vocabulary}
        if model["type"] != "BPE":
            model["unk_token"] = self.named_tokens.get("unk_token")
        elif self._pieces:  # transformers ranks them by their order, and not by their scores
            model["merges"] = merges_by_score(
                {text: -self.ids[text] for text, _, _ in self._pieces}
            )
        elif self.merges is None:
            raise NotRebuiltError("it has vocab.json, and no merges.txt")
        else:
            model["merges"] = self.merges
        return {"model": model, "post_processor": post_processor(self.frame), **self.steps_of_class}

    @property
    def needs_merges_file(self) -> bool:
        """Whether its class is known to be a BPE that is built of `vocab.json` and `merges.txt`."""
        if self.file or self._class is None:
            return False
        return self._class.vocabulary_file == "vocab.json" and self._class.model["type"] == "BPE"

    def _read_vocabulary(self) -> dict[str, int]:
        """Return the id of each token in `tokenizer.json`, or else in a slow tokenizer's file."""
        vocabulary = table(self.file.get("model")).get("vocab")
        if isinstance(vocabulary, list):  # Unigram's pieces, each with its score
            pieces = enumerate(vocabulary)
            return {str(piece[0]): number for number, piece in pieces if items(piece)}
        if ids := _only_ids(table(vocabulary)) or _only_ids(self._files.json("vocab.json")):
            return ids
        if data := self._files.data("vocab.txt"):
            return {text: number for number, text in enumerate(_lines(data))}
        return {piece.text: number for number, piece in enumerate(self._pieces)}

    @cached_property
    def _pieces(self) -> list[Piece]:
        """Those of its SentencePiece model, where that is the vocabulary."""
        if self.file:
            return []
        models = (self._files.data(name) for name in _SENTENCEPIECE_FILES)
        return pieces_of(next(filter(None, models), b""))

    def _read_merges(self) -> Sequence[object] | None:
        if self.file:
            model = table(self.file.get("model"))
            return (
                items(model.get("merges"))
                if "merges" in model or model.get("type") == "BPE"
                else None
            )
        data = self._files.data("merges.txt")
        if data is None:
            return None
        return [line for line in _lines(data) if line and not line.startswith("#version")]

    def _add_tokens(self) -> None:
        """Add each file's tokens, in the order in which transformers does."""
        added = self.added
        added.add_listed(FILE, tables(self.file.get("added_tokens")))
        older_list = _only_ids(self._files.json("added_tokens.json"))
        if "added_tokens_decoder" in self.config:
            added.add_by_id(CONFIG, table(self.config["added_tokens_decoder"]))
        else:
            tokens = {
                str(number): {"content": text, "normalized": True}
                for text, number in older_list.items()
            }
            added.add_by_id("added_tokens.json", tokens)

        if self._class and self._class.is_by_letter:
            for text in added.vocabulary:
                if len(text) > 1:
                    added.add_named({"content": text, "lstrip": True, "rstrip": True})
        for name, text in self.named_tokens.items():
            # A default that the vocabulary lacks gets an id too, but nothing ever gives that id.
            is_default = name not in self.config and name in self._options
            if text in added.vocabulary or not is_default:
                added.add_named(self.config.get(name) or text)
        unnamed = self.config.get("extra_special_tokens") or self.config.get(
            "additional_special_tokens"
        )
        for token in items(unnamed):
            added.add_named(token)
        for piece in self._pieces:
            if piece.type in KEPT_WHOLE:
                added.add_named(piece.text)

    def _id_of(self, role: str) -> tuple[int, ...]:
        """Return the id of the token that has a role, such as `bos`; or none."""
        text = self.named_tokens.get(f"{role}_token")
        return (self.ids[text],) if text and text in self.ids else ()

    def _frame_of_class(self) -> Frame:
        if self._class and self._class.frame:
            return Frame(*map(self._id_of, self._class.frame))
        before = self._id_of("bos") if self.config.get("add_bos_token") else ()
        after = self._id_of("eos") if self.config.get("add_eos_token") else ()
        return Frame(before, after)


def _config_with_special_tokens(files: Companions) -> Document:
    config = files.json(CONFIG)
    token_map = files.json("special_tokens_map.json")  # read in any case, so damage is reported
    # The map outranks the config, unless that is of the newer kind, which makes the map obsolete.
    if "added_tokens_decoder" in config:
        return config
    return config | token_map


def templates_in(files: Companions) -> dict[str, str]:
    """Return the chat templates in files of their own, or else those in a config, by name."""
    if (data := files.data(TEMPLATE_FILE)) is not None:
        further = {name: files.data(path) for name, path in further_templates(files).items()}
        return {
            name: _text(own) for name, own in {DEFAULT_TEMPLATE: data, **further}.items() if own
        }
    configs = map(files.json, (CONFIG, "chat_template.json"))
    stated = next(filter(None, (config.get("chat_template") for config in configs)), None)
    by_name = {DEFAULT_TEMPLATE: stated, **table(stated)}
    by_name |= {str(entry.get("name")): entry.get("template") for entry in tables(stated)}
    return {name: text for name, text in by_name.items() if text and isinstance(text, str)}


def _only_ids(ids: Mapping[str, Any]) -> dict[str, int]:
    return {text: number for text, number in ids.items() if type(number) is int}


def _text(data: bytes) -> str:
    return data.decode(errors="replace").replace("\r\n", "\n")


def _lines(data: bytes) -> list[str]:
    return _text(data).removesuffix("\n").split("\n")
