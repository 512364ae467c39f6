"""Takes the README's pictures: `python scripts/screenshot.py FOLDER`, with SmolLM2-135M-Instruct.

Needs `chromium` on the PATH.
"""

import asyncio
import re
import shutil
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

import ckptscope
from ckptscope.commands.browse import Explorer
from ckptscope.views.browser.app import Browser

DOCS = Path(__file__).resolve().parents[1] / "docs"


async def browser_as_svg(target):
    with ckptscope.open(target) as checkpoint:
        app = Browser(Explorer(checkpoint, target, None, {}))
        async with app.run_test(size=(116, 26)) as pilot:
            for keys in ("", "jjjjjjl", "G", "k"):  # open the attention, and choose the embedding
                await pilot.press(*keys)
                await pilot.pause(0.3)
                while app.background.shares_done:
                    await pilot.pause(0.1)
            svg = re.sub(r"@font-face \{.*?\}", "", app.export_screenshot(), flags=re.S)
            return svg.replace("Fira Code", "DejaVu Sans Mono")


def main(target):
    svg = asyncio.run(browser_as_svg(target))
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as folder:
        chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = chromium.new_page(viewport={"width": 1200, "height": 1180})
        page.set_content(svg)
        page.locator("svg").screenshot(path=DOCS / "browse.png", omit_background=True)
        ckptscope.report(target, report := Path(folder, "report.html"))
        page.goto(report.as_uri())
        page.screenshot(path=DOCS / "report.png")


if __name__ == "__main__":
    main(sys.argv[1])
