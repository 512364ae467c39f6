"""Draws the README's picture from real output: `python scripts/screenshot.py`."""

import io
import os
import re
import subprocess
import sys
from pathlib import Path

from rich.console import Console
from rich.text import Text

ROOT = Path(__file__).resolve().parents[1]
ARGUMENTS = ["fixtures/llm.gguf"]

settings = os.environ | {"FORCE_COLOR": "1", "NO_COLOR": "", "PYTHONIOENCODING": "utf-8"}
output = subprocess.check_output(
    [sys.executable, "-m", "ckptscope", *ARGUMENTS], cwd=ROOT, env=settings
)
console = Console(record=True, width=84, file=io.StringIO())
console.print(Text(f"$ ckptscope {' '.join(ARGUMENTS)}", "green"))
console.print(Text.from_ansi(output.decode().rstrip()), end="\n\n")  # the last line is clipped
picture = console.export_svg(title="ckptscope", unique_id="ckptscope")
without_web_fonts = re.sub(r"@font-face \{.*?\}", "", picture, flags=re.S)
with_spaces = without_web_fonts.replace("<svg ", '<svg xml:space="preserve" ', 1)
(ROOT / "docs/inspect.svg").write_text(with_spaces, "utf-8")
