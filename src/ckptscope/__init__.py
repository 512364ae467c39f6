"""See what is in a model checkpoint, whether it is sound, and how it differs from another.

Each name is imported on first use, so that listing a file never pays for NumPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from ckptscope.comparison import diff as diff
    from ckptscope.conversion import convert as convert
    from ckptscope.integrity.hashing import hash as hash
    from ckptscope.integrity.verification import verify as verify
    from ckptscope.loading.checkpoint import Checkpoint as Checkpoint
    from ckptscope.loading.targets import open as open
    from ckptscope.loading.targets import read_manifest as read_manifest
    from ckptscope.model.dtypes import DType as DType
    from ckptscope.model.errors import AccessError as AccessError
    from ckptscope.model.errors import CkptscopeError as CkptscopeError
    from ckptscope.model.errors import DamageError as DamageError
    from ckptscope.model.errors import NotFoundError as NotFoundError
    from ckptscope.model.errors import UndecodableError as UndecodableError
    from ckptscope.model.errors import UsageError as UsageError
    from ckptscope.model.findings import Finding as Finding
    from ckptscope.model.manifest import Manifest as Manifest
    from ckptscope.model.tensors import Tensor as Tensor
    from ckptscope.reports.excerpt import show as show
    from ckptscope.reports.figures import stats as stats
    from ckptscope.reports.hierarchy import tree as tree
    from ckptscope.reports.inspection import inspect as inspect
    from ckptscope.reports.listing import manifest as manifest
    from ckptscope.reports.metadata import meta as meta
    from ckptscope.reports.soundness import check as check
    from ckptscope.runs import verify_run as verify_run
    from ckptscope.sources.session import Session as Session

_NAMES_BY_MODULE = {
    "comparison": "diff",
    "conversion": "convert",
    "integrity.hashing": "hash",
    "integrity.verification": "verify",
    "loading.checkpoint": "Checkpoint",
    "loading.targets": "open read_manifest",
    "model.dtypes": "DType",
    "model.errors": "AccessError CkptscopeError DamageError NotFoundError UndecodableError"
    " UsageError",
    "model.findings": "Finding",
    "model.manifest": "Manifest",
    "model.tensors": "Tensor",
    "reports.excerpt": "show",
    "reports.figures": "stats",
    "reports.hierarchy": "tree",
    "reports.inspection": "inspect",
    "reports.listing": "manifest",
    "reports.metadata": "meta",
    "reports.soundness": "check",
    "runs": "verify_run",
    "sources.session": "Session",
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name):
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)

    def __dir__():
        return [*__all__, "__version__"]
