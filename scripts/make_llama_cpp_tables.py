"""Makes the tables of what llama.cpp needs of a GGUF, and proves them against it.

It needs a C++ compiler, and conda-forge's llama.cpp on Linux. See CONTRIBUTING.md.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from llama_cpp_tables.common import CommonMaker
from llama_cpp_tables.entries import EntryMaker
from llama_cpp_tables.exploring import NotProvedError
from llama_cpp_tables.program import Program
from llama_cpp_tables.seeds import SEEDS
from llama_cpp_tables.table_text import table_text

from ckptscope.architectures.llama_cpp.tables import COMMON, FOLDER


def make_tables(program: Program, architectures: Sequence[str], folder: Path) -> list[str]:
    """Write the common table and each entry that is proved. Return the names of the others."""
    common_maker = CommonMaker(program)
    common = common_maker.make()
    unproved = []
    for architecture in dict.fromkeys(["llama", *architectures]):
        path = folder / f"{architecture}.toml"
        maker = EntryMaker(program, architecture, common)
        try:
            entry = maker.make()
        except NotProvedError as error:
            if architecture == "llama":  # the common table's proof rests on it
                raise
            print(f"{architecture}: left out, since {error}", flush=True)
            path.unlink(missing_ok=True)
            unproved.append(architecture)
            continue
        if architecture == "llama":
            common_maker.prove(common, entry)
            (folder / f"{COMMON}.toml").write_text(table_text(common, program.build))
        path.write_text(table_text(entry, program.build))
        tally = maker.tally
        proof = f"{tally[True]} load, {tally[False]} don't, {tally[None]} not known"
        print(f"{architecture}: {len(maker.explorer.samples)} models; proof: {proof}", flush=True)
    return unproved


def main() -> int:
    """Make the tables that the arguments name."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path, help="the conda environment that has llama.cpp")
    parser.add_argument("architectures", nargs="*", default=list(SEEDS["architectures"]))
    parser.add_argument("--output", type=Path, default=FOLDER, help="the folder for the tables")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as scratch:
        program = Program(arguments.prefix, Path(scratch))
        unproved = make_tables(program, arguments.architectures, arguments.output)
    return 1 if unproved else 0


if __name__ == "__main__":
    sys.exit(main())
