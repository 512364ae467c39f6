"""Makes the table of what all architectures share: the tokenizer, and the types of tensors."""

import re
from collections.abc import Iterator
from random import Random

from ckptscope.architectures.llama_cpp.header import ARCHITECTURE, SHARED_PREFIXES, Header, Stored
from ckptscope.architectures.llama_cpp.judging import Judge
from ckptscope.architectures.llama_cpp.tables import Common, Entry, Key, Tokenizer
from ckptscope.architectures.llama_cpp.vocabulary import (
    MERGES,
    MODEL,
    PRE_TOKENIZER,
    SCORES,
    TOKEN_TYPES,
    TOKENS,
)
from ckptscope.formats.gguf.types import DTYPE_BY_ID
from llama_cpp_tables.exploring import NotProvedError, probe_key
from llama_cpp_tables.program import Program
from llama_cpp_tables.sampling import Change, Recipe, Sampler, template_of, type_name
from llama_cpp_tables.seeds import DEFINITIONS, NAMES, SEEDS
from llama_cpp_tables.tensor_types import retyped

# llama.cpp doesn't check the types of these, but reads them as if they had them.
_ARRAYS = {TOKENS: "string[]", MERGES: "string[]", SCORES: "float32[]", TOKEN_TYPES: "int32[]"}
_NO_SUCH_NAME = "no-such-name"
_NORMAL, _BYTE = 1, 6  # among the types of tokens
_LARGEST_BLOCK = 256
_PROOF_SAMPLES = 400


class CommonMaker:
    """Asks its questions of a small Llama."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._random = Random("common")
        self._sampler = Sampler(program, "llama", self._random)
        self._usual = self._sampler.sample(Recipe("", has_optional=False)).header

    def make(self) -> Common:
        """Return the table. `prove` needs Llama's entry, and so comes later."""
        tokenizers = {name: self._tokenizer(name) for name in NAMES["tokenizers"]}
        later_tokenizers = [name for name in tokenizers if self._is_unknown_tokenizer(name)]
        covered = {name: needs for name, needs in tokenizers.items() if needs}
        pre_tokenizers = self._pre_tokenizers()
        later = {
            "tokenizers": later_tokenizers,
            "pre_tokenizers": [it for it in NAMES["pre_tokenizers"] if it not in pre_tokenizers],
        }
        block_types, refused_types = self._block_types()
        return Common(
            build=self._program.build,
            architectures=self._program.architectures(),
            definitions=DEFINITIONS,
            bounds=SEEDS["bounds"],
            keys=self._keys(),
            block_types=block_types,
            refused_types=refused_types,
            tokenizers=covered,
            untried_tokenizers=[it for it in tokenizers if it not in (*covered, *later_tokenizers)],
            pre_tokenizers=pre_tokenizers,
            pre_tokenizers_without_merges=[
                name for name in pre_tokenizers if not self._error(self._bpe(name), MERGES)
            ],
            tokens_by_name={
                text: [token for token in tokens if self._needs_token(text, token)]
                for text, tokens in NAMES["tokens_by_name"].items()
            },
            later=later | NAMES["later"],
        )

    def prove(self, common: Common, llama: Entry) -> None:
        """Hold the verdicts on random tokenizers to llama.cpp's."""
        judge = Judge(llama, common)
        for _ in range(_PROOF_SAMPLES):
            header = self._random_tokenizer(common)
            verdict = judge.verdict(header, header.values.__getitem__)
            error = self._sampler.refusal(header)
            if verdict.loads not in (not error, None):
                raise NotProvedError(f"{error or 'it runs'}, against {verdict}: {header.values}")

    def _with_tokenizer(self, model: str, tokens: list[str] | None = None) -> Header:
        """Return the usual keys, and no tensors, with a tokenizer that has all that any needs."""
        if tokens is None:
            tokens = [f"t{number}" for number in range(max(NAMES["tokenizers"].get(model, 0), 3))]
        header = self._usual._replace(tensors={})
        values = {MODEL: model, TOKENS: tokens, MERGES: ["t 1"], "vocab_size": len(tokens)}
        for key, value in values.items():
            header = header.with_key(key, value, type_name(value))
        return header

    def _bpe(self, pre_tokenizer: str) -> Header:
        return self._with_tokenizer("gpt2").with_key(PRE_TOKENIZER, pre_tokenizer, "string")

    def _error(self, header: Header, *without: str) -> str:
        for key in without:
            header = header.without_key(key)
        return self._sampler.trace(header).error

    def _is_unknown_tokenizer(self, model: str) -> bool:
        return "unknown tokenizer" in self._error(self._with_tokenizer(model))

    def _tokenizer(self, model: str) -> Tokenizer | None:
        """Return what a tokenizer needs, or None if it takes more than any list of tokens."""
        header = self._with_tokenizer(model)
        if self._error(header):
            return None
        tokens = ["<0x41>", *header.values[TOKENS]]
        token_types = [_BYTE] + [_NORMAL] * (len(tokens) - 1)
        with_byte = self._with_tokenizer(model, tokens).with_key(
            TOKEN_TYPES, token_types, "int32[]"
        )
        return Tokenizer(
            takes_bytes=not self._error(with_byte),
            fewest_tokens=NAMES["tokenizers"][model],
            needs_tokens=bool(self._error(header, TOKENS)),
            needs_merges=bool(self._error(header, MERGES)),
            checks_pre_tokenizer=bool(
                self._error(header.with_key(PRE_TOKENIZER, _NO_SUCH_NAME, "string"))
            ),
        )

    def _pre_tokenizers(self) -> list[str]:
        """Return those of the seeds' names, and of the library's own texts, that it accepts."""
        library = self._program.library_path.read_bytes()
        # A function's texts lie together, so the others are near this one.
        middle = library.index(b"\0deepseek-llm\0")
        nearby = library[max(middle - 3000, 0) : middle + 3000]
        texts = [text.decode() for text in re.findall(rb"(?<=\0)[\w.-]{2,40}(?=\0)", nearby)]
        names = sorted({*NAMES["pre_tokenizers"], *texts})
        return [name for name in names if not self._error(self._bpe(name))]

    def _needs_token(self, text: str, token: str) -> bool:
        others = [other for other in NAMES["tokens_by_name"][text] if other != token]
        header = self._with_tokenizer("llama", others).with_key("general.name", text, "string")
        return bool(self._error(header))

    def _keys(self) -> dict[str, Key]:
        header = self._bpe("default")
        keys = {}
        for name in self._sampler.trace(header).keys:
            if name in _ARRAYS:
                keys[name] = Key(_ARRAYS[name])
            elif name == "general.alignment":
                keys[name] = Key("uint32")  # ggml reads it, and aborts with no word on its type
            elif name.startswith(SHARED_PREFIXES) and name != ARCHITECTURE:
                if key := probe_key(self._sampler, header, name):
                    keys[name] = key
                else:
                    raise NotProvedError(f"the type of {name} is not known")
        return keys

    def _block_types(self) -> tuple[list[str], list[str]]:
        """Return the quantized types in which every matrix runs, and those that were withdrawn."""
        sizes = {"attention.head_count": "1", "block_count": "1", "feed_forward_length": "unit()"}
        changes = tuple(Change(key, formula) for key, formula in sizes.items())
        header = self._sampler.sample(Recipe("", False, changes), unit=_LARGEST_BLOCK).header
        matrices = [template_of(name) for name, it in header.tensors.items() if len(it.shape) > 1]
        # A head that is tied to the embedding is a case of its own: see the bounds.
        head = {"output.weight": header.tensors["token_embd.weight"]}
        header = header._replace(tensors={**header.tensors, **head})
        matrices += head

        errors = {
            type_id: self._sampler.refusal(retyped(header, matrices, dtype.name))
            for type_id, dtype in sorted(DTYPE_BY_ID.items())
            if dtype.block_elements > 1
        }
        running = [type_id for type_id, error in errors.items() if not error]
        withdrawn = [it for it in errors if it < max(running) and "gguf_init" in errors[it]]
        return [DTYPE_BY_ID[it].name for it in running], [DTYPE_BY_ID[it].name for it in withdrawn]

    def _random_tokenizer(self, common: Common) -> Header:
        random = self._random
        model = random.choice([*common.tokenizers, "llama", "gpt2", "gpt2", _NO_SUCH_NAME])
        tokens = [f"t{number}" for number in range(random.choice((12, 40, 104, 130)))]
        tokens[3] = "<0x0A>"
        tokens[-4:] = random.choice([tokens[-4:], NAMES["tokens_by_name"]["phi3"]])
        tokens[5:7] = random.choice([tokens[5:7]] * 8 + [["", ""], ["a", "a"], ["a", "a\0b"]])
        header = self._with_tokenizer(model, tokens)
        tensors = dict(self._usual.tensors)
        _, width = tensors["token_embd.weight"].shape
        tensors["token_embd.weight"] = Stored((len(tokens), width))
        header = header._replace(tensors=tensors)
        for key, value, stored_type in self._random_keys(common, len(tokens)):
            header = header.with_key(key, value, stored_type)
        if random.random() < 0.25:
            header = header.without_key(random.choice([MODEL, TOKENS, MERGES, "vocab_size"]))
        return header

    def _random_keys(self, common: Common, count: int) -> Iterator[tuple[str, object, str]]:
        random = self._random
        names = ["", "kimi-k2", _NO_SUCH_NAME, *random.sample(common.pre_tokenizers, 4)]
        lengths = (count, count, count, count - 1, count + 1)
        numbers = [name for name, key in common.keys.items() if name.endswith("_id")]
        flags = [name for name, key in common.keys.items() if key.type == "bool"]
        token_types = [random.randint(0, 5) for _ in range(random.choice(lengths))]
        token_types[random.choice((3, 3, 4))] = random.choice((_NORMAL, _BYTE))
        choices = [
            (PRE_TOKENIZER, random.choice(names), "string"),
            ("general.name", random.choice(["Phi-3 mini", "A model", "a-PHI3"]), "string"),
            (SCORES, [0.0] * random.choice(lengths), "float32[]"),
            (TOKEN_TYPES, token_types, "int32[]"),
            (
                random.choice(numbers),
                random.randint(0, 150),
                random.choice(["uint32"] * 5 + ["int32"]),
            ),
            (random.choice(flags), random.randint(0, 1), random.choice(["bool"] * 5 + ["uint32"])),
        ]
        return (choice for choice in choices if random.random() < 0.5)
