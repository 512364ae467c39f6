"""Rebuilds the tokenizer in a model's folder.

`tokenizer.json` says how a text is split. The configs beside it name the special tokens, and may
add tokens. Without that file, the tokenizer's class says what to make of the vocabulary.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ckptscope.core.formatting import clip
from ckptscope.layouts.companions import Companions
from ckptscope.model.tokenizer import documents, other_readings
from ckptscope.model.tokenizer.added_tokens import AddedTokens
from ckptscope.model.tokenizer.config import CONFIG, FILE, TokenizerConfig, templates_in
from ckptscope.model.tokenizer.documents import Document, Frame, steps_of, table, tables
from ckptscope.model.tokenizer.encoder import SPLITS_SPECIAL, NotRebuiltError
from ckptscope.model.tokenizer.sentencepiece import KEPT_WHOLE
from ckptscope.model.tokenizer.tokenizer import SPECIAL_ROLES, Reading, Tokenizer
from ckptscope.model.tokenizer.vocabulary_files import SLOW_FILES, only_ids, read_vocabulary

_OLDER_LIST = "added_tokens.json"


class FolderTokenizer(Tokenizer):
    """The tokenizer in the files beside a model. It has no tokens if there is none.

    Args:
        files: Those files.
        model_type: That of the model's config, which gives the class where none is stated.

    Attributes:
        file: Its `tokenizer.json`, which is empty if it has none.
        config: Its `tokenizer_config.json`.
        vocabulary: The tokens of its model, and its merges.
        added: The tokens that its files add to those.

    Raises:
        AccessError, DamageError: One of its files is there, and can't be read.
    """

    def __init__(self, files: Companions, model_type: str = "") -> None:
        self._files = files
        self.file = files.json(FILE)
        self.config = TokenizerConfig(files, model_type)
        self.templates = templates_in(files)
        self.vocabulary = read_vocabulary(files)
        self.has_vocabulary = bool(self.vocabulary.ids)
        merges = self.vocabulary.merges
        self.merge_count = None if merges is None else len(merges)

        self.added = self._added_tokens()
        self.ids = self.vocabulary.ids | self.added.ids
        self.tokens = {number: text for text, number in self.ids.items()}
        split = self.added.special if self._splits_special else ()
        self.whole_tokens = {text: self.ids[text] for text in self.added.ids if text not in split}
        self.special_ids = {
            f"{role}_token_id": own for role in SPECIAL_ROLES for own in self._id_of(role)
        }
        self.frame = documents.frame_of(self.file) if self.file else self._frame_of_class()

    @property
    def named_tokens(self) -> Mapping[str, str]:
        """The text of each token that its config or its class names, such as `bos_token`."""
        return self.config.named_tokens

    @property
    def settings(self) -> Mapping[str, Any]:
        """Its options, and the tokens that have other roles than those of `special_ids`."""
        named = self.named_tokens
        usual = [f"{role}_token" for role in SPECIAL_ROLES]
        others = {name: text for name, text in named.items() if name not in usual}
        dropout = table(self.file.get("model")).get("dropout") or None
        flags = {
            "add_bos_token": self._adds("bos", "cls", self.frame.before[:1]),
            "add_eos_token": self._adds("eos", "sep", self.frame.after[-1:]),
        }
        return {**flags, **self.config.options, **others, "bpe_dropout": dropout}

    @property
    def source(self) -> object:
        """Its vocabulary's files, and what its configs add to them."""
        stored = [self._files.data(name) for name in ([FILE] if self.file else SLOW_FILES)]
        code = self.config.stated.get("auto_map")
        return stored, self.added.entries, self.frame, self.config.steps_of_class, code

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
    def is_as_its_class_builds(self) -> bool:
        """Whether its class is known, and splits texts by the very steps that its file has."""
        own = self.config.steps_of_class
        return bool(own) and all(steps_of(own, name) == steps_of(self.file, name) for name in own)

    @property
    def is_overridden_by_class(self) -> bool:
        """Whether transformers 5 is known to split texts by other steps than its file has."""
        return bool(self.config.known_class and self.file) and not self.is_as_its_class_builds

    @property
    def lacks_merges_file(self) -> bool:
        """Whether it is known to be a BPE in `vocab.json`, and has no `merges.txt`."""
        known = self.config.known_class
        if self.file or known is None or not self.has_vocabulary:
            return False
        is_bpe = known.vocabulary_file == "vocab.json" and known.model["type"] == "BPE"
        return is_bpe and self.vocabulary.merges is None

    def frame_of_prompt(self, ids: Sequence[int]) -> Frame:
        """Return nothing, since transformers leaves all special tokens to the template."""
        return Frame()

    def readings_beside(self, other: Tokenizer) -> Iterator[Reading]:
        """Yield what transformers 5 or llama.cpp makes of it, where one of them made `other`."""
        config = self.config
        if not isinstance(other, FolderTokenizer):
            is_from_class = config.was_rewritten_by_class or not self.file
            yield from other_readings.in_llama_cpp(self.document, other.document, is_from_class)
        elif other.config.was_rewritten_by_class and not config.was_saved_by_transformers_5:
            steps = config.steps_of_class
            yield other_readings.in_transformers_5(self.document, steps, other.document)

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
            SPLITS_SPECIAL: self._splits_special,
        }

    @property
    def _splits_special(self) -> bool:
        return bool(self.config.options["split_special_tokens"])

    def _why_not_rebuilt(self) -> str | None:
        if self.config.has_own_code and not self.file:
            return "its config names code of its own"
        if not self.has_vocabulary:
            return "its folder has no vocabulary that ckptscope can read"
        if self.lacks_merges_file:
            return "it has vocab.json, and no merges.txt"
        if not (self.file or self._is_built_by_known_class()):
            named = clip(self.config.class_name, 60) or "its class"
            return f"it has no {FILE}, and what {named} makes of its vocabulary is not known"
        return None

    def _is_built_by_known_class(self) -> bool:
        known = self.config.known_class
        if known is None or not self._files.has(known.vocabulary_file):
            return False
        return "do_lower_case" in known.defaults or not self.config.stated.get("do_lower_case")

    def _document_of_class(self) -> Document:
        known = self.config.known_class
        assert known
        ids, merges, pieces = self.vocabulary
        model = known.model | {"vocab": ids}
        decoder = None
        if model["type"] != "BPE":
            model["unk_token"] = self.named_tokens.get("unk_token")
        elif pieces:
            model["merges"], decoder = documents.merges_by_id(ids), documents.FROM_SPACE_MARKS
        else:
            model["merges"], decoder = merges, documents.byte_level()
        framing = documents.post_processor(self.frame)
        parts = {"model": model, "decoder": decoder, "post_processor": framing}
        return parts | self.config.steps_of_class

    def _added_tokens(self) -> AddedTokens:
        """Return each file's tokens, added in the order in which transformers adds them."""
        config, vocabulary = self.config, self.vocabulary
        # A class that isn't known may put tokens of its own anywhere, so only stated ids are kept.
        added = AddedTokens(vocabulary.ids, assigns_ids=not self._why_not_rebuilt())
        added.add_listed(FILE, tables(self.file.get("added_tokens")))
        older_list = only_ids(self._files.json(_OLDER_LIST))  # read in any case, to report damage
        if "added_tokens_decoder" in config.stated:
            added.add_by_id(CONFIG, table(config.stated["added_tokens_decoder"]))
        else:
            by_id = {
                str(older_list[text]): {"content": text, "normalized": True} for text in older_list
            }
            added.add_by_id(_OLDER_LIST, by_id)

        if config.known_class and config.known_class.is_by_letter:
            for text in vocabulary.ids:
                if len(text) > 1:
                    added.add_named({"content": text, "lstrip": True, "rstrip": True})
        for name, text in config.named_tokens.items():
            # A default that the vocabulary lacks gets an id too, but nothing ever gives that id.
            if text in vocabulary.ids or not config.is_default(name):
                added.add_named(config.stated.get(name) or text)
        whole_pieces = [piece.text for piece in vocabulary.pieces if piece.type in KEPT_WHOLE]
        for token in (*config.unnamed_tokens, *whole_pieces):
            added.add_named(token)
        return added

    def _id_of(self, role: str) -> tuple[int, ...]:
        """Return the id of the token that has a role, such as `bos`; or none."""
        text = self.named_tokens.get(f"{role}_token")
        return (self.ids[text],) if text and text in self.ids else ()

    def _frame_of_class(self) -> Frame:
        known, stated = self.config.known_class, self.config.stated
        if known and known.frame:
            return Frame(*map(self._id_of, known.frame))
        before = self._id_of("bos") if stated.get("add_bos_token") else ()
        after = self._id_of("eos") if stated.get("add_eos_token") else ()
        return Frame(before, after)

    def _adds(self, role: str, role_in_bert: str, outermost: tuple[int, ...]) -> bool | None:
        """Return whether it adds a BOS or an EOS. A stated flag stands, as in transformers 4."""
        stated = self.config.stated.get(f"add_{role}_token")
        if type(stated) is bool:
            return stated
        if self._why_not_rebuilt():
            return None
        named = {self._id_of(role), self._id_of(role_in_bert)} - {()}
        return bool(outermost) and (outermost in named or not named)
