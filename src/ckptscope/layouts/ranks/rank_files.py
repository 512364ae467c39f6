"""The layout of DTensors or ShardedTensors that each rank saved to a file of its own.

verl saves FSDP's sharded state dicts this way: `model_world_size_8_rank_0.pt`. The
tensors themselves say how they are sharded, so a file's name only leads to the other ranks'.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import ceil

from ckptscope.core.errors import AccessError
from ckptscope.core.formatting import plural, some_of
from ckptscope.core.ranks import Piece
from ckptscope.formats.contents import Contents
from ckptscope.layouts.files import read_headers
from ckptscope.layouts.layout import Reading
from ckptscope.layouts.ranks import joining
from ckptscope.layouts.ranks.files import (
    ByRank,
    files_by_rank,
    mixed_ranks,
    read_ranks,
    record_ranks,
    refuse_mixed,
    report_lost,
    unknown_layout,
)
from ckptscope.layouts.ranks.layout import RankLayout, report_one_rank
from ckptscope.sources.location import Location
from ckptscope.values.scalars import read_scalars
from ckptscope.values.store import Store

# A rank's number follows the word; or else it is the last number, but for one that counts ranks.
_NAMES = (
    re.compile(r"(?P<before>.*rank[-_]?)(?P<rank>\d{1,6})(?P<after>(\D.*)?\.(pth?|bin|ckpt))"),
    re.compile(r"(?P<before>.*?)(?P<rank>\d{1,6})(?P<after>([-_]?of[-_]?\d+)?\D*\.(pth?|ckpt))"),
)
_WORLD_SIZE = re.compile(r"world_size_(\d{1,6})")
_COUNTER = re.compile(r"(.*[._])?(steps?|epochs?|iter(ation)?s?(_num)?|updates)", re.S)
_OWN_TO_A_RANK = re.compile(r"data|sampler|rng", re.I)
_MOST_COUNTERS = 4  # that are read from tensors; an optimizer has one for each parameter
_MOST_LOOKS = 3  # at the files of one series, of which the first may be damaged
_PARALLEL_STAGES = "as pipeline or expert parallelism has them"


class RankFiles(RankLayout):
    """The files whose names differ only in a rank's number, if they hold such tensors."""

    def save_of(self, file: Location) -> Location | None:
        """Return a file's path with `*` for its rank, judging only by its name."""
        name = _parsed(file.name)
        if name is None:
            return None
        return file.parent.child(f"{name['before']}*{name['after']}")

    def place_of(self, file: Location) -> Location | None:
        """Return that path, if the file proves to be a rank's."""
        place = self.save_of(file)
        if place and _first_with_pieces(file.parent, [file.name]):
            return place
        return None

    def secondary_files(self, folder: Location, names: Sequence[str]) -> set[str]:
        """Return all but one file of each series that proves to be of ranks."""
        series = defaultdict(list)
        for name in names:
            if place := self.save_of(folder.child(name)):
                series[place].append(name)
        secondary = set()
        for paths in series.values():
            if len(paths) > 1 and (first := _first_with_pieces(folder, paths)):
                secondary |= set(paths) - {first}
        return secondary

    def read(self, reading: Reading) -> Contents | None:
        """Read a file that holds pieces, and the other ranks'; None for any other file."""
        pieces = reading.contents.pieces.values()
        if all(piece.is_whole and piece.ranks == 1 for piece in pieces):
            return None
        if self.save_of(reading.file) is None:  # nothing leads to the other ranks
            self.report_part(reading)
            return reading.contents
        return super().read(reading)

    def report_part(self, reading: Reading) -> None:
        """Say how many ranks share the file's tensors."""
        pieces = reading.contents.pieces
        save = f"a save of {_kind(pieces.values())}s by {plural(_count(pieces.values()), 'rank')}"
        split = [name for name, piece in pieces.items() if not piece.is_whole]
        report_one_rank(reading.contents, save, reading.file.parent, split)

    def gather(self, reading: Reading, merged: Contents) -> None:
        """Put each tensor together from its pieces. A plain tensor is the same on each rank."""
        files = _series_of(reading.file)
        ranks = read_ranks(files, reading, merged)
        pieces = reading.contents.pieces.values()
        count = max(_count(pieces), _stated_count(reading.file))
        first = _number_of_first_rank(files, ranks)
        record_ranks(merged, f"{_kind(pieces)} files", max(count, len(files)))
        if not ranks:
            return
        _refuse_other_tensors(ranks, merged)
        refuse_mixed([(contents, _facts_of(contents)) for contents in ranks.values()])
        if not any(piece.rank is not None for piece in pieces):
            # An older torch records only a tensor's own mesh, and there may be copies of that.
            meshes = ceil((max(files) - first + 1) / count)
            count *= meshes
        report_lost(files, count, merged, first=first)
        _refuse_misnumbered(ranks, first)
        _add_tensors(ranks, merged)


def _parsed(name: str) -> re.Match[str] | None:
    return next(filter(None, (pattern.fullmatch(name) for pattern in _NAMES)), None)


def _first_with_pieces(folder: Location, paths: Sequence[str]) -> str | None:
    """Return the first readable file of a series, if it holds one rank's pieces."""
    name = _parsed(folder.child(paths[0]).name)
    assert name
    if "rank" not in name["before"] and (folder.remote or int(name["rank"]) > _MOST_LOOKS):
        return None  # such numbers are mostly steps, and each look has its cost
    for path in paths[:_MOST_LOOKS]:
        try:
            contents = read_headers(folder.child(path))
        except AccessError:
            continue  # opening it will say why
        if not contents.partial:
            return path if _count(contents.pieces.values()) > 1 else None
    return None


def _series_of(file: Location) -> dict[int, Location]:
    name = _parsed(file.name)
    assert name
    before, after = re.escape(name["before"]), re.escape(name["after"])
    pattern = re.compile(rf"{before}(?P<rank>\d{{1,6}}){after}")
    return files_by_rank(file.parent, file.parent.files(recursive=False), pattern)


def _kind(pieces: Iterable[Piece]) -> str:
    return next(iter(pieces)).kind


def _count(pieces: Iterable[Piece]) -> int:
    return max((piece.ranks for piece in pieces), default=1)


def _stated_count(file: Location) -> int:
    stated = _WORLD_SIZE.search(file.name)
    return int(stated[1]) if stated else 1


def _recorded_rank(contents: Contents) -> int | None:
    return next((piece.rank for piece in contents.pieces.values()), None)


def _number_of_first_rank(files: Mapping[int, Location], ranks: ByRank) -> int:
    """Return 1 where the names count from 1, and else 0."""
    is_one_ahead = [_recorded_rank(contents) == number - 1 for number, contents in ranks.items()]
    return int(0 not in files and any(is_one_ahead))


def _refuse_misnumbered(ranks: ByRank, first: int) -> None:
    """Raise DamageError if two files are of one rank, as copies and successive saves are."""
    by_recorded: dict[int, Contents] = {}
    for number, contents in ranks.items():
        recorded = _recorded_rank(contents)
        if recorded is None:
            recorded = number - first
        earlier = by_recorded.setdefault(recorded, contents)
        if earlier is not contents:
            raise mixed_ranks(earlier, contents, f"both are of rank {recorded}")


def _refuse_other_tensors(ranks: ByRank, merged: Contents) -> None:
    """Raise DamageError unless all ranks have the same names, and each piece has its place."""
    first, *others = ranks.values()
    names = {tensor.name for tensor in first.tensors}
    for contents in others:
        if apart := sorted(names ^ {tensor.name for tensor in contents.tensors}):
            reason = f"its ranks hold different tensors ({some_of(apart)}), {_PARALLEL_STAGES}"
            raise unknown_layout(merged, f"{reason}, or as those of different runs do")
    for contents in ranks.values():
        for name, piece in contents.pieces.items():
            if piece.doubt:
                raise unknown_layout(merged, f"{name} is a {piece.kind}, and {piece.doubt}")


def _facts_of(contents: Contents) -> dict[str, object]:
    facts: dict[str, object] = dict(_counters(contents))
    for tensor in contents.tensors:
        piece = contents.pieces.get(tensor.name)
        whole = piece or tensor
        facts[f"dtype or shape of {tensor.name}"] = (whole.dtype, whole.shape)
        facts[f"sharding of {tensor.name}"] = piece and (piece.sharding, piece.ranks)
    return facts


def _counters(contents: Contents) -> Iterator[tuple[str, object]]:
    """Yield the steps and epochs that a file records, as numbers or as tensors."""

    def is_counter(path: str) -> bool:
        return bool(_COUNTER.fullmatch(path)) and not _OWN_TO_A_RANK.search(path)

    for key, value in contents.metadata.items():
        inner = value.items() if isinstance(value, dict) else ()
        for path, number in [(key, value), *((f"{key}.{name}", own) for name, own in inner)]:
            if isinstance(number, int | float) and is_counter(path):
                yield path, number
    tensors = [own for own in contents.tensors if own.elements == 1 and is_counter(own.name)]
    for tensor in sorted(tensors, key=lambda own: own.name.count("."))[:_MOST_COUNTERS]:
        for number in read_scalars(tensor, Store(contents.openers)) or ():
            yield tensor.name, number


def _add_tensors(ranks: ByRank, merged: Contents) -> None:
    first, *_ = ranks.values()
    merged.metadata = first.metadata
    merged.entries = first.entries
    by_name = [{tensor.name: tensor for tensor in own.tensors} for own in ranks.values()]
    for name in by_name[0]:
        if piece := first.pieces.get(name):
            tiles = [tile for own in ranks.values() for tile in own.pieces[name].tiles]
            # Each group of ranks with a mesh of its own may hold other experts under one name.
            are_copies = piece.holders >= len(ranks)
            joining.add_tiled(name, piece.dtype, piece.shape, tiles, merged, are_copies)
        else:
            joining.add_replicated(name, [own[name] for own in by_name], merged, is_recorded=False)


LAYOUT = RankFiles()
