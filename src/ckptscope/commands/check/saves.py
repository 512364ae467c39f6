"""Groups the verdicts on the files that a trainer wrote at one step."""

from collections.abc import Iterable, Iterator, Mapping

from ckptscope.commands.check.results import Checked, CheckedSave
from ckptscope.core.errors import CkptscopeError
from ckptscope.layouts.discovery import is_trainer_state
from ckptscope.layouts.registry import place_of
from ckptscope.loading.runs import Save, saves_under
from ckptscope.sources.location import Location


def folder_saves(
    folders: Iterable[Location], verdicts: Mapping[Location, Checked]
) -> Iterator[CheckedSave]:
    """Yield each folder that holds a model and a trainer's files, given each file's verdict."""
    if not any(map(is_trainer_state, verdicts)):  # which spares a second search
        return
    for folder in folders:
        for save in _saves_in(folder):
            model = save.weights and verdicts.get(save.weights.location)
            others = {
                place_of(file).name: verdicts[file] for file in save.others if file in verdicts
            }
            is_each_named = len(others) == len(save.others)
            if save.is_folder and model and others and is_each_named:
                yield CheckedSave(str(save.place), model, others)


def _saves_in(folder: Location) -> list[Save]:
    try:
        return saves_under(folder, failures=[])
    except CkptscopeError:  # it is not a single run, and each file stands alone
        return []
