"""The layout of Meta's tensor-parallel files: `consolidated.00.pth`, `consolidated.01.pth`, ..."""

import re
from collections.abc import Iterable

from ckptscope.core.formatting import plural, some_of
from ckptscope.formats.contents import Contents
from ckptscope.layouts.companions import UNREADABLE, Companions
from ckptscope.layouts.files import names_beside
from ckptscope.layouts.layout import Reading
from ckptscope.layouts.ranks.files import (
    files_by_rank,
    mixed_ranks,
    read_ranks,
    record_ranks,
    report_lost,
)
from ckptscope.layouts.ranks.layout import RankLayout, report_one_rank
from ckptscope.layouts.ranks.splits import join_ranks, ranks_needed, report_too_narrow
from ckptscope.sources.location import Location

_NAME = re.compile(r"consolidated\.(?P<rank>\d{2,4})\.(?P<extension>pth?)")
# In each config, the keys of the model's width and of its number of heads.
_SIZES = {"params.json": ("dim", "n_heads"), "config.json": ("hidden_size", "num_attention_heads")}


class Consolidated(RankLayout):
    """The `consolidated.NN` files in one folder."""

    def save_of(self, file: Location) -> Location | None:
        """Return the pattern of their names."""
        name = _NAME.fullmatch(file.name)
        if name is None:
            return None
        return file.parent.child(f"consolidated.*.{name['extension']}")

    def read(self, reading: Reading) -> Contents | None:
        """Read the ranks. A small model has only one, and is a single file like any other."""
        if self.save_of(reading.file) is None or _least_rank_count(reading) == 1:
            return None
        return super().read(reading)

    def report_part(self, reading: Reading) -> None:
        """Say that any of the file's tensors may be a piece."""
        save = f"a tensor-parallel save by {plural(_least_rank_count(reading), 'rank')}"
        names = [tensor.name for tensor in reading.contents.tensors]
        report_one_rank(reading.contents, save, reading.file.parent, names)

    def gather(self, reading: Reading, merged: Contents) -> None:
        """Join the ranks, and check the shapes for a missing rank, using any config."""
        files = _files(reading.file, reading.file.parent.files(recursive=False))
        count = max(files) + 1
        record_ranks(merged, "tensor parallel", count)
        ranks = read_ranks(files, reading, merged)
        report_lost(files, count, merged)
        if len(ranks) < count:
            merged.partial = True
            return

        by_name = [{tensor.name: tensor for tensor in own.tensors} for own in ranks.values()]
        for contents, own in zip(ranks.values(), by_name, strict=True):
            if apart := sorted(own.keys() ^ by_name[0].keys()):
                raise mixed_ranks(ranks[0], contents, f"only one has {some_of(apart)}")
        merged.metadata = ranks[0].metadata
        merged.entries = ranks[0].entries
        join_ranks(by_name, merged)

        widths = _attention_widths(reading.file)
        needed = ranks_needed(merged.tensors, count, widths)
        if needed > count:
            report_too_narrow(merged, needed, "if its heads are narrow, add its params.json")
        is_attention_split = ranks_needed(ranks[0].tensors, 1, widths) > 1
        merged.may_lack_last_rank = not (widths and is_attention_split)


def _files(file: Location, names: Iterable[str]) -> dict[int, Location]:
    _, _, extension = file.name.rpartition(".")
    own = [name for name in (*names, file.name) if name.endswith(extension)]
    return files_by_rank(file.parent, own, _NAME)


def _least_rank_count(reading: Reading) -> int:
    """Return how many ranks there are at least, by the names beside a file or by its shapes."""
    count = max(_files(reading.file, names_beside(reading.file))) + 1
    if count > 1:
        return count
    return ranks_needed(reading.contents.tensors, 1, _attention_widths(reading.file))


def _attention_widths(file: Location) -> dict[int, int]:
    """Return the attention's width by the model's, if a config beside the file gives them."""
    for name, keys in _SIZES.items():
        try:
            config = Companions(file).json(name)
        except UNREADABLE:
            continue  # then the shapes alone must do
        hidden, heads = map(config.get, keys)
        if type(hidden) is int and type(heads) is int:
            head_size = config.get("head_dim")
            return {hidden: heads * head_size if type(head_size) is int else hidden}
    return {}


LAYOUT = Consolidated()
