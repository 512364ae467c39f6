"""What transformers' common tokenizer classes build of a vocabulary.

A folder without `tokenizer.json` has nothing else that says how to split a text. And transformers 5
builds these steps anew whatever that file says, and writes them into it on saving.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ckptscope.model.tokenizer.documents import (
    TO_SPACE_MARKS,
    Document,
    bert_normalizer,
    byte_level,
    metaspace,
    replace,
    split,
)

Options = Mapping[str, Any]  # a tokenizer's config, with its class's defaults
Steps = tuple[list[Document], list[Document]]  # of the normalizer, and of the pre-tokenizer

# These take `tokenizer.json` as it stands.
GENERIC = ("TokenizersBackend", "PreTrainedTokenizer", "PythonBackend")
WITHOUT_VOCABULARY = ("ByT5Tokenizer", "CanineTokenizer", "DiaTokenizer", "PerceiverTokenizer")
_ALIASES = {
    "BartTokenizer": "RobertaTokenizer",
    "DistilBertTokenizer": "BertTokenizer",
    "ElectraTokenizer": "BertTokenizer",
}
# transformers has no class for these, and so uses whichever a tokenizer's config names.
_TYPES_WITHOUT_CLASS = ("", "llama", "vision-encoder-decoder")
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class TokenizerClass(NamedTuple):
    """One of transformers' classes.

    Attributes:
        vocabulary_file: What it reads where there is no `tokenizer.json`.
        model: Its model's type and options, without the vocabulary.
        steps: Gives its normalizer and pre-tokenizer.
        defaults: Of its options and its special tokens.
        model_types: Some of those that get this class.
        frame: The roles of the tokens that it always puts before and after a text.
        is_by_letter: Whether it splits a text into letters, keeping only longer tokens whole.
    """

    vocabulary_file: str
    model: Document
    steps: Callable[[Options], Steps]
    defaults: Options
    model_types: tuple[str, ...] = ()
    frame: tuple[str, str] | None = None
    is_by_letter: bool = False


def _gpt2_steps(options: Options) -> Steps:
    return [], [byte_level(bool(options["add_prefix_space"]))]


def _qwen_steps(options: Options) -> Steps:
    as_bytes = byte_level(bool(options["add_prefix_space"]), splits_words=False)
    return [{"type": "NFC"}], [split(_QWEN_WORDS), as_bytes]


def _bert_steps(options: Options) -> Steps:
    normalizer = bert_normalizer(
        options["do_lower_case"], options["strip_accents"], options["tokenize_chinese_chars"]
    )
    return [normalizer], [{"type": "BertPreTokenizer"}]


def _llama_steps(options: Options) -> Steps:
    if options["add_prefix_space"] is False:
        return [], [metaspace("never")]
    return [], [metaspace("always" if options["legacy"] else "first")]


def _gemma_steps(options: Options) -> Steps:
    return [TO_SPACE_MARKS], []


def _ctc_steps(options: Options) -> Steps:
    return [replace(" ", options["word_delimiter_token"])], [split(r"[\s\S]")]


def _tokens(**by_role: str) -> dict[str, Any]:
    return {f"{role}_token": text for role, text in by_role.items()}


_END = "<|endoftext|>"
_PADS_LEFT = {"padding_side": "left"}
_BPE = {"type": "BPE"}
_BPE_WITH_BYTES = {"type": "BPE", "byte_fallback": True, "fuse_unk": True}
CLASSES = {
    "GPT2Tokenizer": TokenizerClass(
        "vocab.json",
        _BPE,
        _gpt2_steps,
        _tokens(bos=_END, eos=_END, unk=_END) | {"add_prefix_space": False},
        ("codegen", "gpt2", "gpt_neo", "gptj", "opt", "phi", "starcoder2"),
    ),
    "RobertaTokenizer": TokenizerClass(
        "vocab.json",
        _BPE,
        _gpt2_steps,
        _tokens(
            bos="<s>", eos="</s>", unk="<unk>", pad="<pad>", cls="<s>", sep="</s>", mask="<mask>"
        )
        | {"add_prefix_space": False},
        ("bart", "longformer", "roberta"),
        frame=("cls", "sep"),
    ),
    "Qwen2Tokenizer": TokenizerClass(
        "vocab.json",
        _BPE,
        _qwen_steps,
        _tokens(eos=_END, unk=_END, pad=_END) | {"add_prefix_space": False},
        ("qwen2", "qwen2_5_vl", "qwen2_moe", "qwen2_vl", "qwen3", "qwen3_moe", "qwen3_vl"),
    ),
    "BertTokenizer": TokenizerClass(
        "vocab.txt",
        {"type": "WordPiece", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100},
        _bert_steps,
        _tokens(unk="[UNK]", pad="[PAD]", cls="[CLS]", sep="[SEP]", mask="[MASK]")
        | {"do_lower_case": True, "strip_accents": None, "tokenize_chinese_chars": True},
        ("bert", "convbert", "distilbert", "electra", "ernie", "layoutlm", "megatron-bert"),
        frame=("cls", "sep"),
    ),
    "LlamaTokenizer": TokenizerClass(
        "tokenizer.model",
        _BPE_WITH_BYTES,
        _llama_steps,
        _tokens(bos="<s>", eos="</s>", unk="<unk>")
        | {"add_prefix_space": True, "legacy": False}
        | _PADS_LEFT,
    ),
    "GemmaTokenizer": TokenizerClass(
        "tokenizer.json",
        _BPE_WITH_BYTES,
        _gemma_steps,
        _tokens(bos="<bos>", eos="<eos>", unk="<unk>", pad="<pad>", mask="<mask>") | _PADS_LEFT,
        ("gemma", "gemma2", "gemma3", "gemma3_text"),
    ),
    "Wav2Vec2CTCTokenizer": TokenizerClass(
        "vocab.json",
        {"type": "WordLevel"},
        _ctc_steps,
        _tokens(bos="<s>", eos="</s>", unk="<unk>", pad="<pad>", word_delimiter="|"),
        ("hubert", "wav2vec2", "wav2vec2-bert", "wav2vec2-conformer"),
        is_by_letter=True,
    ),
}


def plain_name(stated: object) -> str:
    """Return the name that transformers 5 has for a stated class; nothing, if none is stated."""
    name = stated.removesuffix("Fast") if isinstance(stated, str) else ""
    return _ALIASES.get(name, name)


def auto_tokenizer_class(stated: str, model_type: str) -> TokenizerClass | None:
    """Return the class that AutoTokenizer takes, where that is one of these and leaves no doubt."""
    if model_type in _TYPES_WITHOUT_CLASS:
        return CLASSES.get(stated)
    for name, tokenizer_class in CLASSES.items():
        if model_type in tokenizer_class.model_types and stated in ("", name):
            return tokenizer_class
    return None
