"""Runs llama.cpp's library on a file, in a forked child, since a refusal is often an abort."""

import ctypes
import json
import os
import subprocess
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from itertools import count, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from llama_cpp_tables.worker import Worker

_LOG_ERROR = 4
_OPTIONAL, _SKIPPED = 1, 4  # among the flags of a request for a tensor
_CONTEXT, _BATCH = 256, 8

_OnLog = CFUNCTYPE(None, c_int, c_char_p, c_void_p)
_OnKey = CFUNCTYPE(None, c_char_p)
_OnTensor = CFUNCTYPE(c_bool, c_char_p, POINTER(c_int64), c_size_t, c_int)


class _ModelParams(ctypes.Structure):
    """`llama_model_params`, all of which keeps its defaults but the flags."""

    _fields_ = (
        ("unchanged", c_int64 * 8),
        *((name, c_bool) for name in ("vocab_only", "use_mmap", "use_direct_io", "use_mlock")),
        *((name, c_bool) for name in ("check_tensors", "use_extra_bufts", "no_host", "no_alloc")),
    )


class _ContextParams(ctypes.Structure):
    """`llama_context_params`, with a name for each field that is set."""

    _fields_ = (
        *((name, c_int) for name in ("n_ctx", "n_batch", "n_ubatch", "n_seq_max", "n_rs_seq")),
        *((name, c_int) for name in ("n_threads", "n_threads_batch")),
        ("unchanged", c_int * 23),
        ("embeddings", c_bool),
        ("rest", c_int64 * 2),
    )


class _Batch(ctypes.Structure):
    _fields_ = (("n_tokens", c_int), ("arrays", c_void_p * 6))


_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "llama_model_default_params": (_ModelParams, []),
    "llama_context_default_params": (_ContextParams, []),
    "llama_model_load_from_file": (c_void_p, [c_char_p, _ModelParams]),
    "llama_init_from_model": (c_void_p, [c_void_p, _ContextParams]),
    "llama_model_has_encoder": (c_bool, [c_void_p]),
    "llama_model_has_decoder": (c_bool, [c_void_p]),
    "llama_batch_get_one": (_Batch, [c_void_p, c_int]),
    "llama_free": (None, [c_void_p]),
    "llama_model_free": (None, [c_void_p]),
    "llama_encode": (c_int, [c_void_p, _Batch]),
    "llama_decode": (c_int, [c_void_p, _Batch]),
}


class Request(NamedTuple):
    """A tensor that the loader asked for. Its shape has the outermost dimension first."""

    shape: tuple[int, ...]
    is_optional: bool
    is_skipped: bool  # it must exist, but in any shape
    is_present: bool


class Trace(NamedTuple):
    """All that the loader asked of a file, and why it gave up, if it did."""

    keys: list[str]
    requests: dict[str, Request]
    error: str


class Program:
    """llama.cpp as conda installed it under `prefix`. Files are made in `scratch`."""

    def __init__(self, prefix: Path, scratch: Path) -> None:
        (record,) = prefix.glob("conda-meta/llama.cpp-*.json")
        self.build = "b" + json.loads(record.read_text())["version"]
        self.library_path = prefix / "lib" / "libllama.so"
        self.scratch = scratch
        os.environ |= {"GGML_NO_BACKTRACE": "1", "OMP_NUM_THREADS": "1", "GGML_DISABLE_VULKAN": "1"}

        listener = scratch / "listener.so"
        source = Path(__file__).with_name("listener.cpp")
        subprocess.run(["c++", "-shared", "-fPIC", "-o", listener, source, "-ldl"], check=True)
        self._listener = ctypes.CDLL(str(listener), ctypes.RTLD_GLOBAL)
        self._library = ctypes.CDLL(str(self.library_path))
        self._listener.pass_calls_to(c_void_p(self._library._handle))
        for name, (result, arguments) in _SIGNATURES.items():
            function = getattr(self._library, name)
            function.restype, function.argtypes = result, arguments
        self._on_log = _OnLog(_log_errors)
        self._library.llama_log_set(self._on_log, None)
        self._library.llama_backend_init()
        self._library.ggml_cpu_init()  # fills tables, which each child would otherwise do again
        self._worker = Worker(self, scratch / "errors.log")

    def architectures(self) -> list[str]:
        """Return the names of all that it knows, which it numbers from 0."""
        name_of = self._library["_Z13llm_arch_name8llm_arch"]
        name_of.restype = c_char_p
        names = (name_of(number).decode() for number in count())
        return sorted(takewhile(lambda name: "unknown" not in name, names))

    def refusal(self, path: Path, embeddings: bool = False) -> str:
        """Return why a file fails to load and to compute two tokens; nothing if it does both."""
        has_run, errors = self._worker.call("_run", path, embeddings)
        return "" if has_run else errors or "it failed"

    def trace(self, path: Path, has_optional: Callable[[str], bool]) -> Trace:
        """Load a file that has no tensors, as if it had all that are required and some others."""
        result, errors = self._worker.call("_listen", path, has_optional)
        keys, requests, has_loaded = result or ([], {}, False)
        return Trace(keys, requests, "" if has_loaded else errors or "it failed")

    def _load(self, path: Path) -> int | None:
        params = self._library.llama_model_default_params()
        params.use_extra_bufts = False  # what is repacked depends on the processor
        model: int | None = self._library.llama_model_load_from_file(bytes(path), params)
        return model

    def _run(self, path: Path, embeddings: bool) -> bool:
        library = self._library
        model = self._load(path)
        if not model:
            return False
        params = library.llama_context_default_params()
        params.n_ctx = _CONTEXT
        params.n_batch = params.n_ubatch = _BATCH
        params.n_threads = params.n_threads_batch = 1
        params.embeddings = embeddings
        context = library.llama_init_from_model(model, params)
        has_run = bool(context) and self._compute(model, context)
        library.llama_free(context)
        library.llama_model_free(model)
        return has_run

    def _compute(self, model: int, context: int) -> bool:
        library = self._library
        tokens = (c_int * 2)(0, 1)
        batch = library.llama_batch_get_one(tokens, len(tokens))
        if library.llama_model_has_encoder(model) and library.llama_encode(context, batch):
            return False
        return not (library.llama_model_has_decoder(model) and library.llama_decode(context, batch))

    def _listen(self, path: Path, has_optional: Callable[[str], bool]) -> tuple[Any, ...]:
        keys: list[str] = []
        requests: dict[str, Request] = {}

        def on_tensor(raw_name: bytes, sizes: Any, rank: int, flags: int) -> bool:
            name = raw_name.decode()
            shape = tuple(sizes[:rank][::-1])
            is_optional, is_skipped = bool(flags & _OPTIONAL), bool(flags & _SKIPPED)
            if name not in requests or (requests[name].is_optional and not is_optional):
                is_present = not is_optional or (min(shape) > 0 and has_optional(name))
                requests[name] = Request(shape, is_optional, is_skipped, is_present)
            return requests[name].is_present and not is_skipped

        callbacks = _OnKey(lambda key: keys.append(key.decode())), _OnTensor(on_tensor)
        self._listener.listen_to_loader(*callbacks)
        model = self._load(path)
        self._listener.listen_to_loader(None, None)
        self._library.llama_model_free(model)
        return list(dict.fromkeys(keys)), requests, bool(model)


def _log_errors(level: int, text: bytes, _: object) -> None:
    if level == _LOG_ERROR:
        os.write(2, text)
