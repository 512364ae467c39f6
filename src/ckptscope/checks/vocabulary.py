"""Rules on whether a tokenizer is complete, and says the same in all its files."""

import re
from collections import Counter
from collections.abc import Iterator

from ckptscope.checks.loading.choice import folder_has
from ckptscope.checks.loading.loaders import Loader
from ckptscope.checks.subject import Subject
from ckptscope.checks.tokenizer import tokenizer_files
from ckptscope.core.formatting import clip, plural, some_of
from ckptscope.core.rules import Failed, Passed, Result, Skipped, rule
from ckptscope.layouts.model_files import TOKENIZER_FILES
from ckptscope.model.tokenizer import classes, llama_cpp
from ckptscope.model.tokenizer.config import CONFIG, FILE
from ckptscope.model.tokenizer.documents import merge_of, table
from ckptscope.model.tokenizer.encoder import Encoder, NotRebuiltError
from ckptscope.model.tokenizer.from_files import FolderTokenizer
from ckptscope.model.tokenizer.from_gguf import GgufTokenizer
from ckptscope.model.tokenizer.tokenizer import Tokenizer

_WITHOUT_VOCABULARY = re.compile(r"tokenizer_config|special_tokens|added_tokens|chat_|merges")
_VOCABULARY_FILES = [name for name in TOKENIZER_FILES if not _WITHOUT_VOCABULARY.match(name)]
_NO_TOKENS = {"model": {"type": "BPE", "vocab": {}, "merges": []}, "added_tokens": []}
_LONGEST_FIRST_HALF = 64  # characters, of a token that a merge makes
_CLEAR_LEAD = 10  # times as many words with one space mark as with another
_COPY_TOKENIZER = "copy the tokenizer's files from the model that this one came from"


def folder_tokenizer(subject: Subject) -> FolderTokenizer | None:
    """Return a checkpoint's tokenizer, if that is stored in files in its folder."""
    tokenizer = subject.model.tokenizer
    return tokenizer if isinstance(tokenizer, FolderTokenizer) else None


@rule(
    "vocabulary-present",
    code="missing-file",
    remedy=_COPY_TOKENIZER,
    needs=tokenizer_files,
    when=folder_tokenizer,
)
def vocabulary_present(subject: Subject) -> Iterator[Result]:
    """A tokenizer's config must come with a vocabulary file, and a BPE vocabulary with merges."""
    tokenizer = folder_tokenizer(subject)
    assert tokenizer
    if _has_lost_vocabulary(subject, tokenizer):
        yield Failed(
            f"{CONFIG} has no {FILE} or other vocabulary beside it, so transformers raises or "
            "turns every text into no tokens"
        )
    elif tokenizer.lacks_merges_file:
        yield Failed(f"its tokenizer has vocab.json, and neither merges.txt nor {FILE}")
    yield Passed()


def _has_lost_vocabulary(subject: Subject, tokenizer: FolderTokenizer) -> bool:
    checkpoint = subject.checkpoint
    if tokenizer.has_vocabulary or not checkpoint.companions.has(CONFIG):
        return False
    if tokenizer.config.class_name in classes.WITHOUT_VOCABULARY or tokenizer.config.has_own_code:
        return False
    if checkpoint.companions.forbidden:  # the server may be withholding it
        return False
    return not any(folder_has(checkpoint, name) for name in _VOCABULARY_FILES)


@rule(
    "merges-fit",
    code="tokenizer-mismatch",
    remedy=_COPY_TOKENIZER,
    needs=tokenizer_files,
    when=lambda subject: subject.model.tokenizer.has_vocabulary,
)
def merges_fit(subject: Subject) -> Iterator[Result]:
    """A BPE tokenizer must have the merges that produce its tokens."""
    tokenizer = subject.model.tokenizer
    count = tokenizer.merge_count
    if count is not None and 2 * count < len(tokenizer.tokens):
        needed = _made_by_merging(tokenizer)
        if 2 * count < needed:
            yield Failed(
                f"its BPE has {plural(count, 'merge')} for the {plural(needed, 'token')} that "
                "merges must make, so text is split into single letters"
            )
    yield Passed()


def _made_by_merging(tokenizer: Tokenizer) -> int:
    """Return how many ordinary tokens are two others joined."""
    ids = tokenizer.ids

    def is_two_joined(text: str) -> bool:
        splits = range(1, min(len(text), _LONGEST_FIRST_HALF))
        return any(text[:at] in ids and text[at:] in ids for at in splits)

    return sum(is_two_joined(text) for text in ids if text not in tokenizer.whole_tokens)


@rule(
    "tokenizer-builds",
    code="invalid-config",
    other_codes=("tokenizer-mismatch",),
    remedy=_COPY_TOKENIZER,
    needs=vocabulary_present,
    when=lambda subject: _is_worth_building(subject) and not subject.quick,
)
def tokenizer_builds(subject: Subject) -> Iterator[Result]:
    """The tokenizers library must be able to build the tokenizer. `--quick` skips this."""
    tokenizer = folder_tokenizer(subject)
    assert tokenizer
    try:
        tokenizer.encoder.encode(["a"])
    except NotRebuiltError as error:
        if stray := _merges_without_tokens(tokenizer):
            message = (
                f"its merges make tokens that its vocabulary lacks, such as {some_of(stray, 2)}"
            )
            yield Failed(message, code="tokenizer-mismatch")
        elif error.is_refusal and _refusal_stops_loader(subject, tokenizer):
            yield Failed(f"{FILE} can't be used: {error}")
        else:
            yield Skipped(f"whether its tokenizer can be built, since {error}")
    yield Passed()


def _is_worth_building(subject: Subject) -> bool:
    tokenizer = folder_tokenizer(subject)
    return tokenizer is not None and bool(tokenizer.has_vocabulary or tokenizer.file)


def _refusal_stops_loader(subject: Subject, tokenizer: FolderTokenizer) -> bool:
    """Return whether transformers hands the library the part of the file that it refuses."""
    if subject.loader is not Loader.TRANSFORMERS or not tokenizer.file:
        return False
    if tokenizer.config.class_name in classes.GENERIC:
        return True
    if tokenizer.config.known_class is None:
        return False
    try:  # a model's own class reads the tokens itself, and leaves the rest to the library
        Encoder(tokenizer.file | _NO_TOKENS)
    except NotRebuiltError as error:
        return error.is_refusal
    return False


def _merges_without_tokens(tokenizer: FolderTokenizer) -> list[str]:
    if not tokenizer.file or table(tokenizer.file.get("model")).get("continuing_subword_prefix"):
        return []
    made = ("".join(merge_of(entry)) for entry in tokenizer.vocabulary.merges or ())
    return [repr(text) for text in made if text not in tokenizer.ids]


@rule(
    "added-token-ids",
    code="special-token-conflict",
    remedy="save the tokenizer again from the one that the model was trained with",
    needs=tokenizer_files,
    when=folder_tokenizer,
)
def added_token_ids(subject: Subject) -> Iterator[Result]:
    """An added token should get the id that the tokenizer's files state for it."""
    tokenizer = folder_tokenizer(subject)
    assert tokenizer
    if misnumbered := tokenizer.added.misnumbered:
        first = misnumbered[0]
        message = (
            f"{first.file} gives {clip(first.text, 60)} the id {first.stated}, and on loading it "
            f"gets {first.actual}"
        )
        if others := len({token.text for token in misnumbered}) - 1:
            message += f". The same goes for {plural(others, 'more token')}"
        yield Failed(message)
    yield Passed()


@rule(
    "no-truncation",
    code="settings-differ",
    remedy="unless you want that, call no_truncation() and no_padding() on its backend_tokenizer, "
    "and save it again",
    needs=tokenizer_files,
    when=folder_tokenizer,
)
def no_truncation(subject: Subject) -> Iterator[Result]:
    """A `tokenizer.json` should not keep the truncation or padding settings of a training run."""
    tokenizer = folder_tokenizer(subject)
    assert tokenizer
    actions = []
    if tokenizer.truncation:
        actions.append(f"cuts every text at {plural(tokenizer.truncation, 'token')}")
    if tokenizer.padding:
        actions.append(f"pads every text to {plural(tokenizer.padding, 'token')}")
    if actions:
        yield Failed(f"{FILE} {' and '.join(actions)}, in programs that read that file themselves")
    yield Passed()


@rule(
    "pre-tokenizer-named",
    code="tokenizer-guessed",
    needs=tokenizer_files,
    when=lambda subject: subject.loader is Loader.LLAMA_CPP,
)
def pre_tokenizer_named(subject: Subject) -> Iterator[Result]:
    """A GGUF with a BPE tokenizer should name its pre-tokenizer."""
    tokenizer = subject.model.tokenizer
    if isinstance(tokenizer, GgufTokenizer) and tokenizer.lacks_pre_tokenizer:
        yield Failed(
            "it lacks the key tokenizer.ggml.pre, so llama.cpp guesses how to split words, and "
            "warns of worse output"
        )
    yield Passed()


@rule(
    "tokens-fit-kind",
    code="tokenizer-mismatch",
    remedy="convert the model again, with a converter that knows its tokenizer",
    needs=tokenizer_files,
    when=lambda subject: subject.loader is Loader.LLAMA_CPP,
)
def tokens_fit_kind(subject: Subject) -> Iterator[Result]:
    """A GGUF's tokens must write a space as its kind of tokenizer does."""
    tokenizer = subject.model.tokenizer
    if isinstance(tokenizer, GgufTokenizer) and (expected := tokenizer.space_mark):
        words = Counter(text[0] for text in tokenizer.ids if text[1:2].isalpha())
        found = max(llama_cpp.space_marks().values(), key=lambda mark: words[mark])
        if words[found] > _CLEAR_LEAD * max(words[expected], 1):
            yield Failed(
                f"its tokens write a space as {found!r}, but tokenizer.ggml.model is "
                f"{tokenizer.kind}, which looks for {expected!r}, so llama.cpp misreads a prompt "
                "or stops at it"
            )
    yield Passed()
