"""`report`: one page that works offline."""

import base64
import hashlib
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import ckptscope
from ckptscope.commands.inspect import Overview
from ckptscope.commands.report import Report, gather
from ckptscope.core.arguments import checked_arguments
from ckptscope.core.formatting import clip, count_text, size_text
from ckptscope.loading.options import Options
from ckptscope.sources.inputs import record_input, recording_inputs
from ckptscope.sources.output import claim, write_whole
from ckptscope.sources.session import Target
from ckptscope.views.document import Block, Document, has_graph
from ckptscope.views.html.data import page_data
from ckptscope.views.html.rendering import render, source_of
from ckptscope.views.privacy.folders import FolderCensor
from ckptscope.views.results import show
from ckptscope.views.text.inspect import print_facts
from ckptscope.views.text.meta import value_text

_MOST_ENTRIES = 500
_LONGEST_VALUE = 4000


@checked_arguments
@recording_inputs()
def report(
    target: Target,
    output: Target,
    *,
    against: Target | None = None,
    quick: bool = False,
    force: bool = False,
    **options: Unpack[Options],
) -> Report:
    """Writes the page whole, or not at all. With `quick`, no values are read."""
    path = Path(output)
    for model in filter(None, (target, against)):
        record_input(model)
    claim([path], force)
    found = gather(target, against, quick, options)
    manifests = [
        found.overview.manifest,
        *(item.manifest for item in found.check.checkpoints),
        *([found.comparison.a] if found.comparison else []),
    ]
    inputs = [file.path for manifest in manifests for file in manifest.files]
    paths = [*inputs, *(manifest.path for manifest in manifests)]
    folders = FolderCensor(has_graph(manifests), shortened=paths)
    write_whole(path, _page(found, folders).encode(), force)
    return replace(found, output=str(path))


def _page(found: Report, folders: FolderCensor) -> str:
    def blocks_of(result: object) -> list[Block]:
        show(document := Document(None), result)
        return document.blocks

    overview, manifest = found.overview, found.overview.manifest
    styles, script = (
        source_of("report.css", "blocks.css"),
        source_of("common.js", "treemap.js", "table.js", "charts.js"),
    )
    summary = Document(None)
    censor = Document(folders).censor
    print_facts(summary, overview)
    entries = [
        (key, clip(value_text(value), _LONGEST_VALUE))
        for key, value in summary.shown_entries(found.metadata.entries[: 4 * _MOST_ENTRIES])
    ]
    is_setting = [
        key.startswith(("config.", f"{manifest.details.get('architecture')}."))
        for key, _ in entries
    ]
    return render(
        "report.html",
        censor,
        title=overview.name or manifest.path,
        report=found,
        figures=list(_figures(overview)),
        summary=summary.blocks,
        check=blocks_of(found.check),
        comparison=found.comparison and blocks_of(found.comparison),
        tables={
            title: [
                (key.removeprefix("config."), value)
                for (key, value), own in zip(entries, is_setting, strict=True)
                if own is wanted
            ][:_MOST_ENTRIES]
            for title, wanted in (("Settings", True), ("Metadata", False))
        },
        # No text of a checkpoint can end the element that holds this.
        data=json.dumps(page_data(found, censor), separators=(",", ":")).replace("<", "\\u003c"),
        styles=styles,
        script=script,
        policy=(
            "default-src 'none'; base-uri 'none'; form-action 'none'; img-src data:; style-src "
            f"{_digest(styles)}; script-src {_digest(script)}"
        ),
        version=ckptscope.__version__,
    )


def _figures(overview: Overview) -> Iterator[tuple[str, str]]:
    manifest = overview.manifest
    yield (
        count_text(manifest.totals.parameters),
        "parameters, partial" if manifest.totals.partial else "parameters",
    )
    yield (
        size_text(sum(file.bytes for file in manifest.files)),
        manifest.format or "of no known format",
    )
    yield f"{manifest.totals.tensors:,}", "tensors"
    if overview.bits_per_weight:
        main, *others = overview.bytes_by_dtype
        yield (
            f"{overview.bits_per_weight:.3g}",
            f"bits per weight, {'mostly ' * bool(others)}{main}",
        )


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
