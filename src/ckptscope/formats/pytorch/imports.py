"""Judges what a pickle would import and call. A list of dangers proves nothing safe."""

import re

from ckptscope.core.dtypes import DTYPES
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

_DANGEROUS_MODULES = frozenset(
    [
        "os",
        "posix",
        "nt",
        "subprocess",
        "_posixsubprocess",
        "_winapi",
        "commands",
        "popen2",
        "pty",
        "sys",
        "signal",
        "shutil",
        "socket",
        "_socket",
        "socketserver",
        "ssl",
        "asyncio",
        "http",
        "httplib",
        "urllib",
        "urllib2",
        "urllib3",
        "requests",
        "httpx",
        "aiohttp",
        "ftplib",
        "smtplib",
        "telnetlib",
        "imaplib",
        "poplib",
        "xmlrpc",
        "webbrowser",
        "paramiko",
        "runpy",
        "code",
        "codeop",
        "importlib",
        "_frozen_importlib",
        "_frozen_importlib_external",
        "imp",
        "_imp",
        "pkgutil",
        "zipimport",
        "pydoc",
        "pdb",
        "bdb",
        "timeit",
        "profile",
        "cProfile",
        "trace",
        "doctest",
        "idlelib",
        "lib2to3",
        "py_compile",
        "compileall",
        "pip",
        "ensurepip",
        "venv",
        "setuptools",
        "distutils",
        "ctypes",
        "_ctypes",
        "cffi",
        "pickle",
        "_pickle",
        "cPickle",
        "marshal",
        "shelve",
        "dbm",
        "sqlite3",
        "_sqlite3",
        "tempfile",
        "fileinput",
        "linecache",
        "mmap",
        "zipfile",
        "tarfile",
        "gzip",
        "bz2",
        "lzma",
        "_osx_support",
        "_aix_support",
    ]
)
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
    """Gathers over all the pickles of one file."""

    def __init__(self) -> None:
        self._names: dict[str, bool] = {}  # whether each is dangerous
        self.modules: dict[str, None] = {}  # classes of whole pickled models

    def add(self, pickle: Pickle) -> Pickle:
        self._names |= {name: _is_dangerous(named) for name, named in pickle.globals.items()}
        if any(getter in pickle.globals for getter in _ATTRIBUTE_GETTERS):
            for call in pickle.calls:
                if call.name in _ATTRIBUTE_GETTERS and len(call.args) > 1:
                    attribute = text_of(call.args[1]) or "<a computed name>"
                    if attribute[0] == "<" or _DANGEROUS_ATTRIBUTES.fullmatch(attribute):
                        self._names[f"getattr(…, {clip(attribute)})"] = True
        return pickle

    def report(self, contents: Contents) -> None:
        dangerous = [name for name, danger in self._names.items() if danger]
        foreign = [name for name, danger in self._names.items() if not danger and _is_foreign(name)]
        contents.details["imports"] = [clip(name) for name in self._names]
        if dangerous:
            contents.report(
                "unsafe-pickle",
                f"{contents.label} names {some_of(dangerous, 8)}: loading it can run commands or "
                "code, or open files or connections",
            )
        if contents.format != "pytorch":
            _report_classes(contents, [name for name in foreign if not _ARRAYS.fullmatch(name)])
        elif foreign:
            whole = f"is a whole pickled model of class {some_of(self.modules)}, and "
            contents.report(
                "foreign-class",
                f"{contents.label} {whole if self.modules else ''}needs "
                f"{plural(len(foreign), 'import')} that torch.load(weights_only=True) refuses: "
                f"{some_of(foreign, 200)}",
            )


def _report_classes(contents: Contents, names: list[str]) -> None:
    """Report the imports of a pickle that isn't PyTorch's, to which torch's rules don't apply."""
    if names:
        needs = f"needs {plural(len(names), 'import')} besides NumPy's: {some_of(names, 200)}"
        contents.report("foreign-class", f"{contents.label} {needs}")


def _is_foreign(name: str) -> bool:
    is_dtype = name.removeprefix("torch.") in DTYPES
    return not (is_dtype or _ACCEPTED.fullmatch(name) or _SCRIPT.match(name))


def _is_dangerous(named: Global) -> bool:
    qualified = clip(named.qualified, 1000)
    if _HARMLESS.fullmatch(qualified) and "." not in named.name:
        return False
    if named.module.partition(".")[0] in _DANGEROUS_MODULES or _DANGEROUS_NAMES.fullmatch(
        qualified
    ):
        return True
    # From protocol 4 on, a name can step through attributes: torch, "serialization.os.system".
    steps = named.name.split(".")
    return len(steps) > 1 and (
        any(step in _DANGEROUS_MODULES or step == "builtins" for step in steps[:-1])
        or any(_DANGEROUS_ATTRIBUTES.fullmatch(step) for step in steps)
    )
