from .commands.check import check as check
from .commands.convert.command import convert as convert
from .commands.diff.command import diff as diff
from .commands.hash import hash as hash
from .commands.inspect import inspect as inspect
from .commands.manifest import manifest as manifest
from .commands.meta import meta as meta
from .commands.show import show as show
from .commands.stats import stats as stats
from .commands.tree import tree as tree
from .commands.verify import verify as verify
from .commands.verify_run.command import verify_run as verify_run
from .loading.checkpoint import Checkpoint as Checkpoint
from .loading.targets import open as open
from .loading.targets import read_manifest as read_manifest
from .model.dtypes import DType as DType
from .model.errors import AccessError as AccessError
from .model.errors import CkptscopeError as CkptscopeError
from .model.errors import DamageError as DamageError
from .model.errors import NotFoundError as NotFoundError
from .model.errors import UndecodableError as UndecodableError
from .model.errors import UsageError as UsageError
from .model.findings import Finding as Finding
from .model.manifest import Manifest as Manifest
from .model.tensors import Tensor as Tensor
from .sources.session import Session as Session

__version__: str
