"""Rebuilds the tokenizer in a GGUF's metadata, so that it gives the ids that llama.cpp gives."""

import base64
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ckptscope.core.formatting import clip
from ckptscope.formats.contents import Contents
from ckptscope.formats.gguf.fields import array_length
from ckptscope.model.settings.gguf import ARCHITECTURE
from ckptscope.model.tokenizer import documents, llama_cpp
from ckptscope.model.tokenizer.documents import SPACE_MARK, Document, Frame, stage
from ckptscope.model.tokenizer.encoder import NotRebuiltError
from ckptscope.model.tokenizer.sentencepiece import KEPT_WHOLE, TokenType
from ckptscope.model.tokenizer.tokenizer import DEFAULT_TEMPLATE, SPECIAL_ROLES, Reading, Tokenizer

_PREFIX = "tokenizer.ggml."
TEMPLATE = "tokenizer.chat_template"
# llama.cpp has three keys for the tokens at which it stops, where a config has a list.
STOP_KEYS = [f"{_PREFIX}{role}_token_id" for role in ("eos", "eot", "eom")]
_ID_KEYS = {
    "bos": "bos_token_id",
    "eos": "eos_token_id",
    "pad": "padding_token_id",
    "unk": "unknown_token_id",
    "sep": "seperator_token_id",  # so llama.cpp spells it
    "eot": "eot_token_id",
    "eom": "eom_token_id",
    "fim_pad": "fim_pad_token_id",
    "fim_rep": "fim_rep_token_id",
    "fim_sep": "fim_sep_token_id",
}
_STOP_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_UNSUPPORTED_KEYS = ("normalizer.", "metaspace")
_BERT_KEYS = ("normalizer.lowercase", "normalizer.strip_accents")
_LONGEST_WORD = 1 << 20
# llama.cpp strips an accent by keeping the first part of a letter, and so keeps a mark that stood
# apart. Such a mark is shielded by a null, which BERT's normalizer then removes.
_LATER_PART = r"[\p{M}\x{1160}-\x{11FF}]"  # a mark, or a Korean vowel or final consonant
_FIRST_OF_EACH_LETTER = (
    {"type": "Prepend", "prepend": "\0"},  # the library can't insert before a text's start
    documents.replace(f"(?={_LATER_PART})", "\0"),
    {"type": "NFD"},
    documents.replace(rf"(?<!\x00){_LATER_PART}", ""),
)


class GgufTokenizer(Tokenizer):
    """The tokenizer in a GGUF. It has no tokens if there is none.

    Attributes:
        kind: Its `tokenizer.ggml.model`, such as `gpt2`.
        pre_tokenizer: The name of the way in which a BPE splits words, or else nothing.
        types: Each token's `TokenType`, by its id; none if the file states none.
        stop_ids: The tokens at which llama.cpp ends an answer.
    """

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self.kind = str(self._value("model", ""))
        self.pre_tokenizer = str(self._value("pre", ""))
        self._defaults = llama_cpp.defaults_of(self.kind, self.pre_tokenizer)

        self.tokens = dict(enumerate(self._array("tokens", str)))
        self.has_vocabulary = bool(self.tokens)
        stated = {role: self._stated_id(role) for role in SPECIAL_ROLES}
        self.special_ids = {f"{role}_token_id": ids[0] for role, ids in stated.items() if ids}
        self.frame = self._frame()
        merges = self._value("merges")
        self.merge_count = None if merges is None or self.kind != "gpt2" else array_length(merges)
        self.templates = templates_in(contents.metadata)

        self.types = self._array("token_type", int)
        by_text = llama_cpp.tokens_known_by_text(self.ids)
        whole = (*self._marked_as_whole(), *by_text.whole)
        self.whole_tokens = {
            text: self.ids[text] for text in whole if text and text not in by_text.plain
        }
        self.stop_ids = {number for role in _STOP_ROLES for number in self._id_of(role)}
        self.stop_ids |= {self.ids[text] for text in by_text.stops}
        self.stop_ids -= {self.ids[text] for text in by_text.no_stops}

    @property
    def lacks_pre_tokenizer(self) -> bool:
        """Whether it is of the kind that needs one, and names none."""
        return self.kind == "gpt2" and not self.pre_tokenizer

    @property
    def space_mark(self) -> str | None:
        """What llama.cpp writes before a word, for the space; None if that isn't known."""
        if self.kind == "gpt2" and not llama_cpp.splitting_of(self.pre_tokenizer):
            return None  # a few pre-tokenizers have another mark than their kind
        return llama_cpp.space_marks().get(self.kind)

    @property
    def named_tokens(self) -> Mapping[str, str]:
        """The two tokens that llama.cpp lets a template name."""
        ids = {f"{role}_token": self._id_of(role) for role in ("bos", "eos")}
        return {name: self.tokens[own[0]] for name, own in ids.items() if own}

    @property
    def settings(self) -> Mapping[str, Any]:
        """Whether llama.cpp adds a BOS and an EOS, as stated or by default."""
        return {"add_bos_token": bool(self.frame.before), "add_eos_token": bool(self.frame.after)}

    @property
    def source(self) -> object:
        """Its keys, and the tokens that llama.cpp keeps whole."""
        keys = [key for key in self._contents.metadata if key.startswith(_PREFIX)]
        return {key: self._full_value(key) for key in keys}, self._added_tokens()

    def frame_of_prompt(self, ids: Sequence[int]) -> Frame:
        """Return its frame, without a BOS or an EOS that the template has written already."""
        before, after = self.frame
        if tuple(ids[:1]) == before:
            before = ()
        if tuple(ids[-1:]) == after:
            after = ()
        return Frame(before, after)

    def readings_beside(self, other: Tokenizer) -> Iterator[Reading]:
        """Yield it with the steps that llama.cpp's own stand for, where those differ."""
        if isinstance(other, GgufTokenizer):
            return
        patterns = llama_cpp.splitting_of(self.pre_tokenizer).get("stands_for")
        if self.kind == "bert":
            reason = "llama.cpp strips accents differently from BERT"
            yield Reading(self.document | {"normalizer": self._bert_normalizer()}, reason)
        elif self.kind == "gpt2" and patterns:
            reason = f"llama.cpp only approximates the pattern of {self.pre_tokenizer}"
            yield Reading(self.document | _words_as_bytes(patterns), reason)

    def _describe(self) -> Document:
        describers = {
            "gpt2": self._byte_level_bpe,
            "gemma4": self._marked_bpe,
            "llama": self._sentencepiece_bpe,
            "bert": self._wordpiece,
            "t5": self._unigram,
        }
        if not self.has_vocabulary:
            raise NotRebuiltError("it holds no vocabulary")
        if self.kind not in describers:
            raise NotRebuiltError(f"its kind, {clip(self.kind, 60)!r}, is not supported")
        self._refuse_unsupported_keys()
        return describers[self.kind]() | {
            "added_tokens": self._added_tokens(),
            "post_processor": documents.post_processor(self.frame),
        }

    def _marked_as_whole(self) -> list[str]:
        typed = zip(self.tokens.values(), self.types, strict=False)
        return [text for text, kind in typed if kind in KEPT_WHOLE]

    def _added_tokens(self) -> list[Document]:
        name = str(self._contents.metadata.get("general.name", ""))
        architecture = str(self._contents.metadata.get(ARCHITECTURE, ""))
        stripping = llama_cpp.Stripping(name, architecture, self.pre_tokenizer)
        return [
            documents.added_token(text, number, **stripping.options_for(text))
            for text, number in self.whole_tokens.items()
        ]

    def _refuse_unsupported_keys(self) -> None:
        for key in self._contents.metadata:
            name = key.removeprefix(_PREFIX)
            is_followed = self.kind == "bert" and name in _BERT_KEYS
            if name != key and name.startswith(_UNSUPPORTED_KEYS) and not is_followed:
                raise NotRebuiltError(f"what {clip(key, 60)} does is not known")

    def _byte_level_bpe(self) -> Document:
        splitting = llama_cpp.splitting_of(self.pre_tokenizer)
        if not splitting:
            name = clip(self.pre_tokenizer, 60)
            raise NotRebuiltError(f"how its pre-tokenizer, {name!r}, splits words is not known")
        model = self._bpe() | {"ignore_merges": splitting.get("takes_whole_words", False)}
        return {
            "model": model,
            "decoder": documents.byte_level(),
            **_words_as_bytes(splitting["patterns"]),
        }

    def _marked_bpe(self) -> Document:
        return {
            "model": self._bpe() | {"byte_fallback": True},
            "normalizer": documents.TO_SPACE_MARKS,
            "pre_tokenizer": documents.split(r"\n+"),
            "decoder": documents.FROM_SPACE_MARKS,
        }

    def _bpe(self) -> Document:
        ids = self.ids
        # Of two equal merges, llama.cpp keeps the first.
        merges = dict.fromkeys(map(documents.merge_of, self._array("merges", str)))
        usable = [
            (left, right)
            for left, right in merges
            if left in ids and right in ids and left + right in ids
        ]
        return {"type": "BPE", "vocab": ids, "merges": usable}

    def _sentencepiece_bpe(self) -> Document:
        scores = self._scores()
        most_alike = max(Counter(scores.values()).values(), default=0)
        if most_alike > len(scores) / 2:
            reason = "most of its tokens have one score, which gives no order to merge in"
            raise NotRebuiltError(reason)
        merges = documents.merges_by_score(scores)
        steps = [documents.TO_SPACE_MARKS]
        if self._value("add_space_prefix", True):
            steps.append({"type": "Prepend", "prepend": SPACE_MARK})
        model = {"type": "BPE", "vocab": self.ids, "merges": merges, "byte_fallback": True}
        return {"model": model, "decoder": documents.FROM_SPACE_MARKS, **stage("normalizer", steps)}

    def _wordpiece(self) -> Document:
        """Return BERT's tokenizer. In a GGUF, it is a word's first piece that is marked."""
        model = {
            "type": "WordPiece",
            "vocab": self.ids,
            "unk_token": "".join(self.tokens[number] for number in self._id_of("unk")),
            "continuing_subword_prefix": "",
            "max_input_chars_per_word": _LONGEST_WORD,
        }
        normalizer = self._bert_normalizer()
        steps = list(_FIRST_OF_EACH_LETTER) if normalizer["strip_accents"] else []
        steps.append(normalizer | {"strip_accents": False})
        words = [{"type": "BertPreTokenizer"}, documents.metaspace("always")]
        return {"model": model, **stage("normalizer", steps), **stage("pre_tokenizer", words)}

    def _bert_normalizer(self) -> Document:
        lowercase = self._value("normalizer.lowercase", True)
        strip_accents = self._value("normalizer.strip_accents", lowercase)
        return documents.bert_normalizer(lowercase, strip_accents, splits_cjk=True)

    def _unigram(self) -> Document:
        steps: list[Document] = []
        if character_map := self._array("precompiled_charsmap", int):
            encoded = base64.b64encode(bytes(byte % 256 for byte in character_map)).decode()
            steps.append({"type": "Precompiled", "precompiled_charsmap": encoded})
        merges_spaces = self._value("remove_extra_whitespaces", False)
        if merges_spaces:
            steps.append(documents.replace(r"\A +| +\z|(?<= ) +", ""))
        if merges_spaces or self._value("add_space_prefix", False):
            steps.append({"type": "Prepend", "prepend": SPACE_MARK})
        steps.append(documents.TO_SPACE_MARKS)
        unknown, *_ = self._id_of("unk") or (0,)
        scores = self._scores()
        pieces = [(text, scores.get(text, 0.0)) for text in self.tokens.values()]
        return {
            "model": {"type": "Unigram", "vocab": pieces, "unk_id": unknown},
            **stage("normalizer", steps),
        }

    def _scores(self) -> dict[str, float]:
        """Return the score of each token that may come of merging, by its text."""
        scores = self._array("scores", float)
        types = dict(enumerate(self.types))
        if len(scores) < len(self.tokens):
            raise NotRebuiltError("its tokens have no scores")
        return {
            text: scores[number]
            for number, text in self.tokens.items()
            if types.get(number) != TokenType.BYTE
        }

    def _frame(self) -> Frame:
        if self.kind == "bert":
            return Frame(self._id_of("bos"), self._id_of("sep"))
        adds_bos = self._value("add_bos_token", self._defaults.get("adds_bos"))
        if self.kind == "gemma4":  # for which llama.cpp ignores the key
            adds_bos = True
        adds_eos = self._value("add_eos_token", self._defaults.get("adds_eos"))
        return Frame(self._id_of("bos") if adds_bos else (), self._id_of("eos") if adds_eos else ())

    def _id_of(self, role: str) -> tuple[int, ...]:
        """Return the id that llama.cpp takes for a role, such as `bos`; or none."""
        default: int = self._defaults.get(role, -1)
        return self._stated_id(role) or ((default,) if default in self.tokens else ())

    def _stated_id(self, role: str) -> tuple[int, ...]:
        number = self._value(_ID_KEYS[role])
        return (number,) if type(number) is int and number in self.tokens else ()

    def _value(self, name: str, default: Any = None) -> Any:
        return self._contents.metadata.get(_PREFIX + name, default)

    def _array(self, name: str, item_type: type) -> list[Any]:
        """Return a whole array; an empty one if it is absent, or has items of another type."""
        array = documents.items(self._full_value(_PREFIX + name))
        return array if array and isinstance(array[0], item_type) else []

    def _full_value(self, key: str) -> Any:
        read = self._contents.long_arrays.get(key)
        return read() if read else self._contents.metadata.get(key)


def _words_as_bytes(patterns: Sequence[str]) -> Document:
    steps = [*map(documents.split, patterns), documents.byte_level(splits_words=False)]
    return stage("pre_tokenizer", steps)


def templates_in(metadata: Mapping[str, Any]) -> dict[str, str]:
    """Return the chat templates in a GGUF's metadata, by name."""
    prefix = f"{TEMPLATE}."
    keys = {DEFAULT_TEMPLATE: TEMPLATE}
    keys |= {key.removeprefix(prefix): key for key in metadata if key.startswith(prefix)}
    texts = {name: metadata.get(key) for name, key in keys.items()}
    return {name: text for name, text in texts.items() if text and isinstance(text, str)}
