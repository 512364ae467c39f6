"""The rule that stored position ids still count up by one."""

from collections.abc import Iterator

from ckptscope.checks.subject import Subject, shared
from ckptscope.core.formatting import clip
from ckptscope.core.rules import Failed, Passed, Result, Skipped, rule
from ckptscope.core.tensors import Tensor
from ckptscope.model.position_ids import are_position_ids, broken_ids
from ckptscope.values.scalars import read_scalars


@shared
def _stored_ids(subject: Subject) -> list[Tensor]:
    """Return the position ids to read. For `--quick`, those whose dtype already raises a doubt."""
    if not subject.checkpoint.format.has_values:
        return []
    tensors = list(filter(are_position_ids, subject.contents.tensors))
    if subject.quick:
        return [tensor for tensor in tensors if tensor.dtype.holds_reals]
    return tensors


@rule("position-ids", code="broken-position-ids", when=_stored_ids)
def position_ids(subject: Subject) -> Iterator[Result]:
    """Stored position ids must count up by one, after the loader casts them to integers."""
    for tensor in _stored_ids(subject):
        ids = read_scalars(tensor, subject.checkpoint.store)
        if ids is None:
            yield Skipped(f"the ids in {clip(tensor.name)}, which are too many or can't be read")
        elif broken := broken_ids(tensor, ids):
            yield Failed(broken.description, [tensor.name], remedy=broken.remedy)
        else:
            yield Passed("its position ids")
