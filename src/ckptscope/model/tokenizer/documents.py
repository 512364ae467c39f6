"""Makes and reads the parts of a `tokenizer.json`, in which every tokenizer here is described."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

Document = dict[str, Any]  # a whole tokenizer, or one part such as its normalizer
Merge = tuple[str, str]

SPACE_MARK = "▁"  # SentencePiece writes this for a space
FROM_SPACE_MARKS = {"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "}
TO_SPACE_MARKS = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}
MATCHING_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized")  # how an added token is found
TOKEN_OPTIONS = (*MATCHING_OPTIONS, "special")
_LONGEST_PIECE = 1000  # characters; trying every split of a longer one would take too long
_STEPS_KEY = {
    "normalizer": "normalizers",
    "pre_tokenizer": "pretokenizers",
    "post_processor": "processors",
}


class Frame(NamedTuple):
    """The ids that a tokenizer puts around every text, such as a BOS."""

    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()


def added_token(text: str, number: int, **options: bool) -> Document:
    """Return a token that is found in a text before anything else is done to it."""
    flags = dict.fromkeys(TOKEN_OPTIONS, False)
    return {"id": number, "content": text, **flags, **options}


def byte_level(add_prefix_space: bool = False, splits_words: bool = True) -> Document:
    """Return the step that spells each byte as a letter, after splitting words as GPT-2 does."""
    options = {"add_prefix_space": add_prefix_space, "use_regex": splits_words}
    return {"type": "ByteLevel", "trim_offsets": True, **options}


def metaspace(prepend_scheme: str, splits_words: bool = False) -> Document:
    """Return the step that marks spaces, and the start of a text `always`, `first` or `never`."""
    options = {"prepend_scheme": prepend_scheme, "split": splits_words}
    return {"type": "Metaspace", "replacement": SPACE_MARK, **options}


def replace(pattern: str, content: str) -> Document:
    """Return the step that puts a text in the place of each match."""
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def split(pattern: str) -> Document:
    """Return the step that makes a word of each match, and of each gap between matches."""
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def bert_normalizer(lowercase: object, strip_accents: object, splits_cjk: object) -> Document:
    """Return BERT's normalizer. Where `strip_accents` is None, it follows `lowercase`."""
    options = {"lowercase": lowercase, "strip_accents": strip_accents}
    return {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": splits_cjk,
        **options,
    }


def stage(name: str, steps: Sequence[Document]) -> Document:
    """Return a document's entry for its `normalizer` or `pre_tokenizer`, with these steps."""
    return {name: {"type": "Sequence", _STEPS_KEY[name]: list(steps)}}


def steps_of(document: Document, name: str) -> list[Document]:
    """Return the steps of a document's `normalizer`, `pre_tokenizer` or `post_processor`."""

    def flattened(step: Document) -> Iterator[Document]:
        if step.get("type") == "Sequence":
            for inner in tables(step.get(_STEPS_KEY[name])):
                yield from flattened(inner)
        elif step:
            yield step

    return list(flattened(table(document.get(name))))


def post_processor(frame: Frame) -> Document:
    """Return the step that puts these ids around a text."""
    special = {
        side: {"id": side, "ids": list(ids), "tokens": [side] * len(ids)}
        for side, ids in frame._asdict().items()
    }
    before, after = ({"SpecialToken": {"id": side, "type_id": 0}} for side in special)
    single = [before, {"Sequence": {"id": "A", "type_id": 0}}, after]
    return {"type": "TemplateProcessing", "single": single, "pair": [], "special_tokens": special}


def frame_of(document: Document) -> Frame:
    """Return the ids that a document's post-processor puts around a text."""
    before: list[object] = []
    after: list[object] = []
    for step in steps_of(document, "post_processor"):
        if step.get("type") != "TemplateProcessing":  # BERT's and RoBERTa's: a text, then its id
            before[:0] = items(step.get("cls"))[1:]
            after += items(step.get("sep"))[1:]
            continue
        leading: list[object] = []
        side = leading
        for piece in tables(step.get("single")):
            if "Sequence" in piece:
                side = after
            name = str(table(piece.get("SpecialToken")).get("id"))
            side += items(table(table(step.get("special_tokens")).get(name)).get("ids"))
        before[:0] = leading
    return Frame(_whole_numbers(before), _whole_numbers(after))


def merges_by_score(scores: Mapping[str, float]) -> list[Merge]:
    """Return the merges that SentencePiece's pieces imply: any two that make a third, best first.

    Among equals SentencePiece merges leftmost first, so that the piece on the left keeps growing.
    """
    return sorted(_joins(scores), key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0])))


def merges_by_id(ids: Mapping[str, int]) -> list[Merge]:
    """Return the same merges as transformers 5 ranks them, which is by the ids that they make."""
    return sorted(_joins(ids), key=lambda pair: (ids[pair[0] + pair[1]], len(pair[0])))


def _joins(pieces: Collection[str]) -> Iterator[Merge]:
    for piece in pieces:
        for length in range(1, min(len(piece), _LONGEST_PIECE)):
            left, right = piece[:length], piece[length:]
            if left in pieces and right in pieces:
                yield left, right


def merge_of(entry: object) -> Merge:
    """Return a merge that is written as a pair, or as one text with a space between its halves."""
    if isinstance(entry, list | tuple) and len(entry) == 2:
        return str(entry[0]), str(entry[1])
    text = str(entry)
    rest_of_left, _, right = text[1:].partition(" ")  # the left half may be a space itself
    return text[:1] + rest_of_left, right


def table(value: object) -> Document:
    """Return a JSON value if it is an object, and else an empty one."""
    return value if isinstance(value, dict) else {}


def items(value: object) -> list[Any]:
    """Return a JSON value if it is a list, and else an empty one."""
    return value if isinstance(value, list) else []


def tables(value: object) -> list[Document]:
    """Return the objects in a JSON value, if that is a list."""
    return [item for item in items(value) if isinstance(item, dict)]


def _whole_numbers(values: list[object]) -> tuple[int, ...]:
    return tuple(value for value in values if type(value) is int)
