"""The manual lists every code of `diff`'s causes and of `convert`'s warnings, and no other."""

import re
from pathlib import Path

import pytest

from ckptscope.compare.causes.cause import CauseCode
from ckptscope.transforms.messages import WarningCode

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(
    ("page", "heading", "codes"),
    [("comparing.md", "## Causes", CauseCode), ("converting.md", "## Warnings", WarningCode)],
)
def test_the_manual_lists_the_codes(page, heading, codes):
    _, _, section = (DOCS / page).read_text(encoding="utf-8").partition(heading)
    assert re.findall(r"^\| `([\w-]+)` \|", section, re.MULTILINE) == list(codes)
