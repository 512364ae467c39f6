"""The layout of a checkpoint that is one file, with any files that its own header names."""

from ckptscope.formats.contents import Contents
from ckptscope.layouts.layout import Layout, Reading


class SingleFile(Layout):
    """Any file that no other layout takes."""

    def read(self, reading: Reading) -> Contents:
        """Read the file by itself, and report it if it says that it is one of several."""
        report_lone_split(reading.contents)
        return reading.contents


def report_lone_split(contents: Contents) -> None:
    """Report a file that was read alone, though it says that it is one of several parts."""
    count = contents.parts
    if count <= 1:
        return
    contents.partial = True
    message = f"{contents.label} is one of {count} parts, and its name doesn't lead to the others"
    hint = f"name the parts NAME-00001-of-{count:05}.gguf and so on"
    contents.report("missing-shard", message, hint)


LAYOUT = SingleFile()
