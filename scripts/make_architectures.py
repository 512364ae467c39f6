"""Makes the tables of what transformers and diffusers need of a checkpoint, and proves them.

Each class's constructor is traced into formulas. Those are then held against the real class on
random configs, and a class that disagrees even once is left out. See CONTRIBUTING.md.
"""

import argparse
import os
import shutil
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="NO")  # before the libraries read these

from tables.files import entry_text
from tables.libraries import LIBRARIES
from tables.making import make_tables

from ckptscope.architectures import tables


def main():
    """Make the entries that the arguments name."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=LIBRARIES)
    parser.add_argument("names", nargs="*", help="model types, or diffusers' classes; or else all")
    parser.add_argument("--output", type=Path, help="work on a copy of the tables, in this folder")
    parser.add_argument("--seed", type=int, default=0, help="for the proof's random configs")
    parser.add_argument("--jobs", type=int, default=1, help="the number of processes")
    parser.add_argument("--show", action="store_true", help="print the entries, and make none")
    arguments = parser.parse_args()

    if arguments.show:
        for name in arguments.names:
            print(entry_text(tables.entry(arguments.library, name)))
        return
    if arguments.output:
        shutil.copytree(tables.FOLDER, arguments.output, dirs_exist_ok=True)
        tables.FOLDER = str(arguments.output)
    make_tables(arguments.library, arguments.names, arguments.seed, arguments.jobs)


if __name__ == "__main__":
    main()
