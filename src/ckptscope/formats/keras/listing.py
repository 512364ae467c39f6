"""Lists one dataset of a Keras file, whatever it holds."""

from ckptscope.core.formatting import clip
from ckptscope.core.tensors import Role, Tensor
from ckptscope.formats.contents import Contents
from ckptscope.formats.unread import is_unread


def add_dataset(name: str, tensor: Tensor | None, role: Role | None, contents: Contents) -> None:
    """List a tensor under a name, or report that a dataset of text was skipped."""
    if tensor is None:
        contents.metadata[name] = "<an array of text>"
        contents.report("not-checked", f"{contents.label}: {clip(name)}, which holds text")
    elif is_unread(tensor):
        contents.add_unread(name, tensor)
    else:
        contents.add(tensor._replace(name=name, role=role or tensor.role))
