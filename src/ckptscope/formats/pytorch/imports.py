"""Judges what a pickle would import and call. Absence from these lists doesn't prove safety."""

import re
from collections.abc import Iterator

from ckptscope.core.dtypes import DTYPES
from ckptscope.core.findings import finding
from ckptscope.core.formatting import clip, plural, some_of
from ckptscope.formats.contents import Contents
from ckptscope.formats.pytorch.opcodes import Pickle
from ckptscope.formats.pytorch.records import Global, text_of

# What `torch.load(weights_only=True)` accepts without being told to.
_ACCEPTED = re.compile(
    r"collections\.(OrderedDict|Counter)|_codecs\.encode|builtins\.(set|bytearray|complex)"
    r"|torch\.(Size|Tensor|device|per_(tensor|channel)_(affine|symmetric)(_float_qparams)?)"
    r"|torch\.((cuda|sparse|cuda\.sparse)\.)?\w+(Storage|Tensor)|torch\.storage\.(Unt|T)ypedStorage"
    r"|torch\.(u?int[1-7]|nn\.parameter\.Parameter|serialization\._get_layout)"
    r"|torch\._tensor\._rebuild_from_type_v2|torch\._utils\._rebuild_(tensor(_v[23])?|qtensor"
    r"|parameter(_with_state)?|sparse_tensor|meta_tensor_no_storage|nested_tensor"
    r"|wrapper_subclass|device_tensor_from_(numpy|cpu_tensor))"
)
# TorchScript's own classes and helpers, which `torch.jit.load` resolves without importing.
_SCRIPT = re.compile(r"__torch__\b|torch\.jit\._pickle\.")
# What any pickle of NumPy arrays needs.
_ARRAYS = re.compile(
    r"numpy\.(ndarray|dtype|_?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer))"
    r"|builtins\.(tuple|bytes)"
)

_DANGEROUS_MODULES = frozenset({
    # Processes and the operating system
    "os", "posix", "nt", "subprocess", "_posixsubprocess", "_winapi", "commands", "popen2", "pty",
    "sys", "signal", "shutil", "_osx_support", "_aix_support",
    # The network
    "socket", "_socket", "socketserver", "ssl", "asyncio", "http", "httplib", "urllib", "urllib2",
    "urllib3", "requests", "httpx", "aiohttp", "ftplib", "smtplib", "telnetlib", "imaplib",
    "poplib", "xmlrpc", "webbrowser", "paramiko",
    # Running, importing or installing code
    "runpy", "code", "codeop", "importlib", "_frozen_importlib", "_frozen_importlib_external",
    "imp", "_imp", "pkgutil", "zipimport", "pydoc", "pdb", "bdb", "timeit", "profile", "cProfile",
    "trace", "doctest", "idlelib", "lib2to3", "py_compile", "compileall", "pip", "ensurepip",
    "venv", "setuptools", "distutils", "ctypes", "_ctypes", "cffi",
    # Further unpickling, and files
    "pickle", "_pickle", "cPickle", "marshal", "shelve", "dbm", "sqlite3", "_sqlite3", "tempfile",
    "fileinput", "linecache", "mmap", "zipfile", "tarfile", "gzip", "bz2", "lzma",
})  # fmt: skip
_DANGEROUS_NAMES = re.compile(
    r"builtins\.(eval|exec|execfile|compile|open|file|input|apply|breakpoint|__import__|globals"
    r"|locals|vars|__builtins__|__loader__|help)"
    r"|_?io\.(open|open_code|FileIO)|codecs\.open|_?operator\.(attrgetter|methodcaller)"
    r"|types\.(FunctionType|CodeType|LambdaType)|typing\.(get_type_hints|_eval_type)"
    r"|platform\.(popen|_syscmd_\w+)|uuid\._(get_command_stdout|popen)"
    r"|logging\.(FileHandler|config\.\w+|handlers\.\w+)"
    r"|multiprocessing\.(\w+\.)*(Process|Popen|Pool|Client|Listener|spawnv_passfds)"
    r"|dill\.(_dill\.)?(loads?|_create_(function|code|filehandle)|_import_module|_eval_repr)"
    r"|(\w+\.)*cloudpickle(\.\w+)*\.(loads?|_make_function|_builtin_type|subimport|_make_skel_func)"
    r"|joblib\.(\w+\.)*load|yaml\.(unsafe_)?load(_all)?|pandas\.(\w+\.)*(read_\w+|eval)"
    r"|sympy\.(\w+\.)*(sympify|parse_expr|lambdify)"
    r"|numpy\.(\w+\.)*(load|loadtxt|genfromtxt|save\w*|fromfile|memmap|runstring|DataSource)"
    r"|numpy\.(f2py|distutils|ctypeslib)\..*"
    r"|torch\.(\w+\.)*(load|save|load_library|_load|_legacy_load|from_file)"
    r"|torch\.(hub|package|utils\.(collect_env|cpp_extension|bottleneck)|_inductor\.codecache)\..*"
    r"|torch\.fx\.\w+\.(_?reduce_\w*graph_module|_deserialize_graph_module|_forward_from_src)"
    r"|copyreg\.<extension.*"
)
_HARMLESS = re.compile(
    r"os\.(stat_result|terminal_size|PathLike)|urllib\.parse\..*|http\.HTTPStatus|signal\.Signals"
)
# Attributes that turn `getattr`, or a dotted name, into a way to the above.
_DANGEROUS_ATTRIBUTES = re.compile(
    r"__(globals|builtins|subclasses|import|code|loader|getattribute|self|base|bases|mro)__"
    r"|system|popen|Popen|exec|open|unlink|rmdir|chmod|touch|tofile|(read|write)_(text|bytes)"
    r"|(sym|hard)link_to"
)
_ATTRIBUTE_GETTERS = ("builtins.getattr", "dill._dill._get_attr", "dill._dill._getattr")


class Imports:
    """The names that all the pickles of one file would import."""

    def __init__(self) -> None:
        self._is_dangerous: dict[str, bool] = {}
        self._model_classes: dict[str, None] = {}  # a set that keeps its order
        self._protocol = 0

    def add(self, pickle: Pickle) -> None:
        """Note a pickle's imports, and the dangerous attributes that it would look up."""
        self._protocol = max(self._protocol, pickle.protocol)
        for name, named in pickle.globals.items():
            # Another pickle may split the same name differently, and must not clear it.
            if not self._is_dangerous.get(name):
                self._is_dangerous[name] = _is_dangerous(named)
        if any(getter in pickle.globals for getter in _ATTRIBUTE_GETTERS):
            for attribute in _dangerous_lookups(pickle):
                self._is_dangerous[f"getattr(…, {clip(attribute)})"] = True

    def add_model_class(self, name: str) -> None:
        """Note the class of a model that was pickled whole."""
        self._model_classes[name] = None

    def report(self, contents: Contents) -> None:
        """List the imports among the file's details, and report the dangerous and the foreign."""
        contents.pickle_protocol = self._protocol
        contents.details["imports"] = [clip(name) for name in self._is_dangerous]
        dangerous = []
        foreign = []
        for name, is_dangerous in self._is_dangerous.items():
            if is_dangerous:
                dangerous.append(name)
            elif _is_foreign(name):
                foreign.append(name)
        if dangerous:
            contents.report(
                "unsafe-pickle",
                f"{contents.label} names {some_of(dangerous, 8)}: loading it can run commands or "
                "code, or open files or connections",
            )
        if contents.format == "pytorch":
            self._report_refused_by_torch(contents, foreign)
        else:
            _report_besides_numpy(contents, foreign)

    def _report_refused_by_torch(self, contents: Contents, foreign: list[str]) -> None:
        if not foreign:
            return
        subject = "it"
        if self._model_classes:
            subject += f" is a whole pickled model of class {some_of(self._model_classes)}, and"
        refused = f"{plural(len(foreign), 'import')} that torch.load(weights_only=True) refuses"
        _report_imports(contents, f"{subject} needs {refused}", foreign)


def _report_besides_numpy(contents: Contents, foreign: list[str]) -> None:
    """Report the imports of a pickle that isn't PyTorch's, to which torch's rules don't apply."""
    names = [name for name in foreign if not _ARRAYS.fullmatch(name)]
    if names:
        _report_imports(contents, f"it needs {plural(len(names), 'import')} besides NumPy's", names)


def _report_imports(contents: Contents, lead: str, names: list[str]) -> None:
    """Report imports: each one for JSON, from which they may be allowed, and a few for a reader."""
    found = finding("foreign-class", f"{lead}: {some_of(names, 200)}", path=contents.label)
    contents.findings.append(found._replace(summary=f"{lead}: {some_of(names, 2)}"))


def _dangerous_lookups(pickle: Pickle) -> Iterator[str]:
    """Yield the attributes given to `getattr` that are dangerous, or that can't be known."""
    for call in pickle.calls:
        if call.name in _ATTRIBUTE_GETTERS and len(call.args) > 1:
            attribute = text_of(call.args[1]) or "<a computed name>"
            if attribute.startswith("<") or _DANGEROUS_ATTRIBUTES.fullmatch(attribute):
                yield attribute


def _is_foreign(name: str) -> bool:
    """Return whether torch's restricted loaders refuse a name."""
    is_dtype = name.removeprefix("torch.") in DTYPES
    return not (is_dtype or _ACCEPTED.fullmatch(name) or _SCRIPT.match(name))


def _is_dangerous(named: Global) -> bool:
    qualified = clip(named.qualified, 1000)
    # From protocol 4 on, a name can step through attributes: torch, "serialization.os.system".
    steps = named.name.split(".")
    if len(steps) == 1 and _HARMLESS.fullmatch(qualified):
        return False
    package = named.module.partition(".")[0]
    if package in _DANGEROUS_MODULES or _DANGEROUS_NAMES.fullmatch(qualified):
        return True
    if len(steps) == 1:
        return False
    if any(step in _DANGEROUS_MODULES or step == "builtins" for step in steps[:-1]):
        return True
    return any(_DANGEROUS_ATTRIBUTES.fullmatch(step) for step in steps)
