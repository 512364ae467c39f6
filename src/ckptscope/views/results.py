"""Turns any command's result into text, a one-line summary, Markdown or a notebook's HTML.

`core.showing` makes these the results' own methods.
"""

import io
from typing import Any

from ckptscope.commands.check.results import Check
from ckptscope.commands.convert.conversion import Conversion
from ckptscope.commands.diff.comparison import Comparison
from ckptscope.commands.edit.results import Edit
from ckptscope.commands.hash import HashRecord
from ckptscope.commands.history.run import History
from ckptscope.commands.inspect import Inspection
from ckptscope.commands.manifest import Listed, Listing
from ckptscope.commands.meta import Metadata
from ckptscope.commands.report import Report
from ckptscope.commands.show import Excerpt
from ckptscope.commands.stats import Statistics
from ckptscope.commands.tokens import Tokens
from ckptscope.commands.tree import Tree
from ckptscope.commands.verify import Verification
from ckptscope.commands.verify_run.command import Run
from ckptscope.core.formatting import clip, plural, shape_text
from ckptscope.core.manifest import Manifest
from ckptscope.views.document import Block, document_for
from ckptscope.views.markdown import markdown
from ckptscope.views.privacy.secrets import mask_by_look
from ckptscope.views.text.cells import totals_text
from ckptscope.views.text.check import print_check
from ckptscope.views.text.convert import print_conversion
from ckptscope.views.text.diff import print_comparison, tally_words
from ckptscope.views.text.edit import print_edit
from ckptscope.views.text.hash import print_hashes
from ckptscope.views.text.history import print_history
from ckptscope.views.text.inspect import print_inspection
from ckptscope.views.text.manifest import print_listing
from ckptscope.views.text.meta import print_metadata
from ckptscope.views.text.report import print_report
from ckptscope.views.text.screen import Screen, text_of
from ckptscope.views.text.show import print_excerpt
from ckptscope.views.text.stats import print_statistics
from ckptscope.views.text.tokens import print_tokens
from ckptscope.views.text.tree import TreeStyle, print_tree
from ckptscope.views.text.verify import print_verification
from ckptscope.views.text.verify_run import print_run

_LONGEST_SUMMARY = 160


def print_result(screen: Screen, result: object) -> None:
    """Print a result as its command does without flags."""
    match result:
        case Inspection():
            print_inspection(screen, result, show_voice=False)
        case Manifest():
            print_result(screen, Listing([Listed(result, None)], []))
        case Listing():
            print_listing(screen, result, show_plumbing=False)
        case Check():
            print_check(screen, result)
        case Comparison():
            print_comparison(screen, result)
        case Conversion():
            print_conversion(screen, result)
        case Edit():
            print_edit(screen, result)
        case History():
            print_history(screen, result)
        case Statistics():
            print_statistics(screen, result, show_plumbing=False)
        case Run():
            print_run(screen, result)
        case Report():
            print_report(screen, result)
        case _:
            with screen.verbatim():
                _print_verbatim(screen, result)


def _print_verbatim(screen: Screen, result: object) -> None:
    """Print a result whose view lays its own lines out, with spaces that matter."""
    match result:
        case Tree():
            print_tree(screen, result, TreeStyle())
        case Metadata():
            print_metadata(screen, result)
        case Excerpt():
            print_excerpt(screen, result)
        case Tokens():
            print_tokens(screen, result)
        case HashRecord():
            print_hashes(screen, result)
        case Verification():
            print_verification(screen, result)


def as_text(result: object, width: int | None = None) -> str:
    """Return what the result's command prints in a pipe, or in a terminal of this width."""
    text = io.StringIO()
    screen = Screen(text)
    screen.width = width
    print_result(screen, result)
    return text.getvalue().removesuffix("\n")


def as_summary(result: object) -> str:
    """Return the result's `repr`, which is one short line."""
    headline = mask_by_look(text_of(_headline(result)))  # a notebook stores this beside the HTML
    return f"<{type(result).__name__}: {clip(headline, _LONGEST_SUMMARY)}>"


def as_markdown(result: object) -> str:
    """Return the result as GitHub's Markdown, without secrets."""
    return markdown(_blocks_of(result))


def as_html(result: object) -> str:
    """Return the result as HTML for a notebook, without secrets."""
    from ckptscope.views.html.rendering import notebook_html

    return notebook_html(_blocks_of(result))


def _blocks_of(result: object) -> list[Block]:
    document = document_for(result)
    print_result(document, result)
    return document.blocks


def _headline(result: Any) -> str:
    match result:
        case Manifest():
            return f"{totals_text(result)}, in {result.path}"
        case Comparison():
            return f"{result.verdict}, {', '.join(tally_words(result))}"
        case Check():
            return ", ".join(f"{count:,} {verdict}" for verdict, count in result.tally.items())
        case History():
            return f"{plural(len(result.checkpoints), 'checkpoint')}, last good {result.last_good}"
        case Inspection(checkpoints=[only]) | Listing(checkpoints=[only]):
            return _headline(only.manifest)
        case Inspection() | Listing():
            return plural(len(result.checkpoints), "checkpoint")
        case Conversion() | HashRecord():
            return plural(len(result.files), "file")
        case Edit():
            return plural(len(result.changes), "change")
        case Excerpt():
            return f"{result.name}, {shape_text(result.slice_shape)}"
        case Tokens():
            return plural(len(result.ids), "token")
        case Statistics() | Tree() | Metadata():
            return _headline(result.manifest)
    return "ok" if result.ok else "not ok"
