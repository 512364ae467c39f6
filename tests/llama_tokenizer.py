"""llama.cpp's own tokenizer, as the oracle. Run as a script, since a refusal is often an abort."""

import ctypes
import json
import os
import subprocess
import sys
from ctypes import CFUNCTYPE, c_bool, c_char_p, c_int, c_int64, c_void_p
from pathlib import Path

PREFIX = os.environ.get("CKPTSCOPE_LLAMA_CPP")


def ask_llama_cpp(paths, texts):
    """Return, for each GGUF, the `ids` of the texts with special tokens added, and its `stops`."""
    question = json.dumps([list(map(str, paths)), texts])
    process = subprocess.run(
        [sys.executable, __file__], input=question, capture_output=True, text=True, check=True
    )
    return json.loads(process.stdout)


class _ModelParams(ctypes.Structure):
    _fields_ = (("unchanged", c_int64 * 8), ("vocab_only", c_bool), ("other_flags", c_bool * 7))


def _answer(library, path, texts):
    params = library.llama_model_default_params()
    params.vocab_only = True
    model = library.llama_model_load_from_file(path.encode(), params)
    assert model, f"llama.cpp refuses {path}"
    vocabulary = c_void_p(library.llama_model_get_vocab(c_void_p(model)))

    def ids_of(text):
        data = text.encode()
        ids = (c_int * (4 * len(data) + 8))()
        count = library.llama_tokenize(vocabulary, data, len(data), ids, len(ids), True, True)
        return ids[:count]

    tokens = range(library.llama_vocab_n_tokens(vocabulary))
    stops = [number for number in tokens if library.llama_vocab_is_eog(vocabulary, number)]
    return {"ids": list(map(ids_of, texts)), "stops": stops}


def main():
    library = ctypes.CDLL(str(Path(PREFIX, "lib", "libllama.so")))
    library.llama_model_default_params.restype = _ModelParams
    library.llama_model_load_from_file.restype = c_void_p
    library.llama_model_get_vocab.restype = c_void_p
    library.llama_vocab_is_eog.restype = c_bool
    silence = CFUNCTYPE(None, c_int, c_char_p, c_void_p)(lambda *message: None)
    library.llama_log_set(silence, None)
    paths, texts = json.load(sys.stdin)
    json.dump([_answer(library, path, texts) for path in paths], sys.stdout)


if __name__ == "__main__":
    main()
