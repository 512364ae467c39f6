"""Lists the files beside a model's weights that its loaders read."""

import posixpath
import re
from collections.abc import Iterable, Iterator

from ckptscope.core.errors import NotFoundError
from ckptscope.formats.jsontext import json_value
from ckptscope.layouts.companions import Companions, refuse_misencoded_json
from ckptscope.sources.location import confined

# Every name that a tokenizer of transformers looks for.
TOKENIZER_FILES = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model",
    "sentencepiece.bpe.model", "spm.model", "tekken.json", "chat_template.jinja",
    "chat_template.json", "bpe.codes", "byte_maps.json", "dict.txt", "emoji.json",
    "entity_vocab.json", "normalizer.json", "prophetnet.tokenizer", "sentencepiece.model",
    "source.spm", "spm_char.model", "target.spm", "target_vocab.json", "tiktoken.model",
    "vocab-src.json", "vocab-tgt.json", "word_pronunciation.json", "word_shape.json",
)  # fmt: skip
VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model", "spiece.model")
QUANTIZER_FILES = (
    "quantize_config.json", "quant_config.json", "hf_quant_config.json", "quantization_config.json",
)  # fmt: skip
ADAPTER_CONFIG = "adapter_config.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_PROCESSOR_CONFIGS = ("preprocessor_config.json", "processor_config.json")
_CONFIGS = (
    "config.json", "generation_config.json", *_PROCESSOR_CONFIGS, "video_preprocessor_config.json",
    "audio_tokenizer_config.json", ADAPTER_CONFIG,
)  # fmt: skip
_SENTENCE_TRANSFORMERS = (
    "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json",
)  # fmt: skip
KNOWN_FILES = (*_CONFIGS, *TOKENIZER_FILES, *QUANTIZER_FILES, *_SENTENCE_TRANSFORMERS)

TEMPLATES_FOLDER = "additional_chat_templates"
_USUAL_TOKENIZER_FOLDERS = ("qformer_tokenizer", "protein_tokenizer", "alignment_tokenizer")
_FILES_OF_A_MODULE = ("config.json", "model.safetensors", "pytorch_model.bin")
_CLASS_REFERENCE = re.compile(r"([\w/-]+)\.\w+")  # one in another repository has `--`
_RELATIVE_IMPORT = re.compile(rb"^[ \t]*from +\.([\w.]*) +import +(\([\w\s,]*\)|.*)", re.M)
_VOCABULARY_TABLE = re.compile(rb"(?i)vocab_files_names\s*=\s*\{([^}]*)\}")
_QUOTED_FILE = re.compile(rb"""["']([\w-]+\.[\w.]+)["']""")


class ModelFiles:
    """A model's config, tokenizer, custom code and the like, read whole.

    Attributes:
        data: The contents of each file, by its path from the model's folder.
        absent_code: The Python files that a config names, and that the folder lacks.

    Raises:
        AccessError: A file can't be fetched.
        DamageError: A file is a pointer or is not valid JSON, or one is named outside the folder.
    """

    def __init__(self, companions: Companions) -> None:
        self._companions = companions
        self.data: dict[str, bytes] = {}
        self.absent_code: list[str] = []
        for name in KNOWN_FILES:
            self._add(name)
        templates = further_templates(companions).values()
        for name in (*templates, *self._further_tokenizers(), *self._module_files()):
            self._add_named(name)
        for name in dict.fromkeys(self._code_files()):
            if not self._add_code(name):
                self.absent_code.append(name)

    def _add(self, name: str) -> bool:
        """Add a file, and return whether it exists."""
        data = self._companions.data(name)
        if data is None:
            return False
        if name.endswith(".json"):  # a broken one must not be passed on
            path = self._companions.path(name)
            json_value(data, path)
            refuse_misencoded_json(data, path)
        self.data[name] = data
        return True

    def _add_named(self, name: str) -> bool:
        """Add a file whose name comes from another file, and so might lead out of the folder."""
        if self._companions.checkpoint:
            self._companions.checkpoint.beside(name)
        return self._add(name)

    def _add_code(self, name: str) -> bool:
        """Add a Python file, the files that it imports, and its tokenizer's vocabulary."""
        if name in self.data:
            return True
        if not self._add_named(name):
            return False
        code = self.data[name]
        folder = posixpath.dirname(name)
        for module in _relative_imports(code):
            path = module.strip(".").replace(".", "/")
            self._add_code(posixpath.join(folder, f"{path}.py"))
        for table in _VOCABULARY_TABLE.findall(code):
            for vocabulary in _QUOTED_FILE.findall(table):
                self._add_named(vocabulary.decode())
        return True

    def _code_files(self) -> Iterator[str]:
        """Yield the Python files that `auto_map` and `custom_pipelines` name."""
        for name in (*_CONFIGS, _TOKENIZER_CONFIG):
            config = self._companions.json(name)
            for reference in _strings_in([config.get("auto_map"), config.get("custom_pipelines")]):
                found = _CLASS_REFERENCE.fullmatch(reference)
                if found and "--" not in reference:
                    yield f"{found[1]}.py"

    def _further_tokenizers(self) -> Iterator[str]:
        """Yield the files of the tokenizer's other versions, and of a processor's other ones."""
        yield from _strings_in(self._companions.json(_TOKENIZER_CONFIG).get("fast_tokenizer_files"))
        for folder in self._tokenizer_folders():
            if self._companions.data(f"{folder}/{_TOKENIZER_CONFIG}") is not None:
                yield from (f"{folder}/{name}" for name in TOKENIZER_FILES)

    def _tokenizer_folders(self) -> Iterable[str]:
        """Return the subfolders in which a processor may have saved a tokenizer."""
        folder = self._companions.folder
        if folder is None or self.data.keys().isdisjoint(_PROCESSOR_CONFIGS):
            return ()
        if not folder.listable:
            return _USUAL_TOKENIZER_FOLDERS
        paths, _ = folder.walk()
        subfolders = {path.partition("/")[0] for path in paths if "/" in path}
        return sorted(name for name in subfolders if "tokenizer" in name)

    def _module_files(self) -> Iterator[str]:
        """Yield the files that sentence-transformers' pooling and dense layers may have."""
        modules = json_value(self.data.get("modules.json", b"[]"), "modules.json")
        if not isinstance(modules, list):
            return
        for module in modules:
            if not isinstance(module, dict):
                continue
            folder = confined(str(module.get("path", "")))
            if folder:
                yield from (f"{folder}/{name}" for name in _FILES_OF_A_MODULE)


def further_templates(companions: Companions) -> dict[str, str]:
    """Return the path of each chat template other than the default one, by its name."""
    folder = companions.folder
    if folder is None or not folder.listable or not companions.has("chat_template.jinja"):
        return {}
    try:
        files = folder.child(TEMPLATES_FOLDER).files(recursive=False)
    except NotFoundError:
        return {}
    templates = (file for file in files if file.endswith(".jinja"))
    return {file.removesuffix(".jinja"): f"{TEMPLATES_FOLDER}/{file}" for file in templates}


def _relative_imports(code: bytes) -> Iterator[str]:
    """Yield the dotted name of each module that Python code imports from its own folder."""
    for module, imported in _RELATIVE_IMPORT.findall(code):
        if module:
            yield module.decode()
        else:  # in `from . import a, b` the imported names are the modules
            yield from (name.decode() for name in re.findall(rb"\w+", imported))


def _strings_in(value: object) -> Iterator[str]:
    """Yield each string in a JSON value, however deep it lies."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _strings_in(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _strings_in(item)
