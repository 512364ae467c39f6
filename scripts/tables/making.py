"""Makes a library's tables: traces each class, proves the drafts, and keeps what holds."""

import copy
import gc
import logging
import multiprocessing
import sys
import warnings
from functools import partial
from pathlib import Path

import torch
import transformers

from ckptscope.architectures import tables
from tables.files import write_entry
from tables.libraries import LIBRARIES
from tables.proof import WHOLE_CONFIG, disproved, wrong_settings


def make_tables(library, names=(), seed=0, jobs=1):
    """Write some of a library's entries, or all, and print what is left out of each."""
    _silence_libraries()
    sys.setrecursionlimit(20_000)  # each traced call takes dozens of the tracer's own
    maker = LIBRARIES[library]
    folder = Path(tables.FOLDER, library)
    folder.mkdir(parents=True, exist_ok=True)
    _write(folder, {"name": tables.COMMON, **maker.common()})

    # A model may include any other, so all the drafts are written before any is proved.
    drafts = _trace(library, names, jobs)
    if not names:
        for file in folder.iterdir():
            if file.name.removesuffix(".json.gz") not in {*drafts, tables.COMMON}:
                file.unlink()
    for draft in drafts.values():
        _write(folder, draft)

    proved = list(_each(partial(_proved, library, seed), list(drafts), jobs))
    for entry in proved:
        _write(folder, entry)
    classes = [model for entry in proved for model in entry.get("classes", {}).values()]
    print(f"{len(proved)} entries; {sum(map(bool, classes))} of {len(classes)} classes hold")


def _silence_libraries():
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)


def _write(folder, entry):
    write_entry(folder, entry)
    tables.entry.cache_clear()


def _each(work, items, jobs):
    """Yield the result of some work on each item."""
    gc.freeze()  # or each collection goes through all of the libraries' objects
    if jobs == 1:
        yield from map(work, items)
        return
    with multiprocessing.get_context("fork").Pool(jobs) as pool:
        yield from pool.imap(work, items)


def _trace(library, names, jobs):
    """Return the draft of each named entry; or of all, with those of the configs that they use."""
    classes = LIBRARIES[library].classes()
    pending = [classes[name] for name in names] or list(classes.values())
    seen, drafts = set(pending), {}
    while pending:
        results = list(_each(LIBRARIES[library].entry, pending, jobs))
        pending = []
        for draft, gaps, used in results:
            drafts[draft["name"]] = draft
            for gap in dict.fromkeys(gaps):
                print(f"{draft['name']}: not traced: {gap}", flush=True)
            if not names:
                pending += used - seen
                seen |= used
    return drafts


def _proved(library, seed, name):
    """Return an entry without what the library disagrees with."""
    draft = tables.entry(library, name)
    entry = copy.deepcopy(draft)
    if library == "transformers":
        for setting, difference in wrong_settings(entry, seed).items():
            print(f"{name}: {setting} is left out: {difference}", flush=True)
            if setting == WHOLE_CONFIG:
                entry["config"]["checks"] = [["unknown", entry["config"]["class"]]]
            else:
                entry["config"]["derived"][setting] = "unknown()"
    for class_name, objection in disproved(library, draft, seed):
        print(f"{name}: {class_name} is left out: {objection}", flush=True)
        entry["classes"][class_name] = None
    return entry
