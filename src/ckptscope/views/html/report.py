"""Runs `report`, which writes one HTML page about a model that works offline."""

import base64
import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import ckptscope
from ckptscope.commands.check.results import Check
from ckptscope.commands.inspect import Overview
from ckptscope.commands.report import Report, gather
from ckptscope.core.arguments import checked_arguments
from ckptscope.core.findings import Finding
from ckptscope.core.formatting import clip, count_text
from ckptscope.core.manifest import Manifest
from ckptscope.loading.options import Options
from ckptscope.sources.inputs import record_input, recording_inputs
from ckptscope.sources.output import claim, write_whole
from ckptscope.sources.session import Target
from ckptscope.views.document import Block, Document, has_graph
from ckptscope.views.html.data import PageData
from ckptscope.views.html.rendering import render, source_of
from ckptscope.views.privacy.folders import FolderCensor
from ckptscope.views.privacy.metadata import censor_entries
from ckptscope.views.results import print_result
from ckptscope.views.text.cells import dotted, files_size_text
from ckptscope.views.text.check import answer_text
from ckptscope.views.text.inspect_facts import overview_facts
from ckptscope.views.text.meta import value_text
from ckptscope.views.text.tokens import print_prompt

# Each may use those before it as it starts.
_SCRIPTS = (
    "elements.js",
    "tensors.js",
    "findings.js",
    "charts.js",
    "columns.js",
    "table.js",
    "treemap.js",
)
_MOST_ENTRIES_READ = 2000
_MOST_ROWS = 500
_LONGEST_VALUE = 4000


@checked_arguments
@recording_inputs()
def report(
    target: Target,
    output: Target,
    *,
    against: Target | None = None,
    quick: bool = False,
    context: int | None = None,
    force: bool = False,
    **options: Unpack[Options],
) -> Report:
    """Write one HTML page about a model, to open offline or send on.

    The page is written whole or not at all. Secrets and local folders are left out of it.

    Args:
        target: The model: a file, folder, URL or `hf://owner/repo`.
        output: The path of the page.
        against: Another model, from which the page shows how this one differs.
        quick: Read the headers only.
        context: The tokens to estimate memory for. By default it is the trained length.
        force: Replace an existing page. A file that was read is never replaced.
        **options: The keywords that all commands take, such as `state_key` and `include`.

    Returns:
        What the page shows, with its `verdict` and its `output`.

    Raises:
        CkptscopeError: A model can't be opened, or the page exists or can't be written.
    """
    path = Path(output)
    for model in filter(None, (target, against)):
        record_input(model)
    claim([path], force)
    found = gather(target, against, quick, context, options)
    write_whole(path, _page(found, target).encode(), force)
    return replace(found, output=str(path))


def _page(found: Report, target: Target) -> str:
    overview = found.overview
    censor = Document(_folder_censor(found, target)).censor
    comparison = None
    if found.comparison:
        comparison = _blocks_of(found.comparison)
    page_data = PageData(found, censor)
    data = page_data.to_json()
    packed = json.dumps(data, separators=(",", ":"))
    styles = source_of("report.css", "blocks.css", "phone.css")
    script = source_of(*_SCRIPTS)
    return render(
        "report.html",
        censor,
        title=overview.name or overview.manifest.path,
        report=found,
        answer=found.answer and answer_text(found.answer),
        fault=_first_fault(found),
        figures=list(_main_figures(overview)),
        summary=_summary(found),
        prompt=_prompt(found),
        check=_blocks_of(_own_verdict_first(found)),
        number_of=page_data.number_of,
        comparison=comparison,
        tables=_metadata_tables(found),
        data=data,
        packed=packed.replace("<", "\\u003c"),  # so that no text can end its element
        styles=styles,
        script=script,
        policy=_content_security_policy(styles, script),
        version=ckptscope.__version__,
    )


def _first_fault(found: Report) -> Finding | None:
    """Return the gravest error or warning. One that is not the model's own names its file."""
    path = found.overview.manifest.path
    faulty = [checked for checked in found.check.checkpoints if checked.faults]
    if not faulty:
        return None
    worst = max(faulty, key=lambda own: (own.verdict.gravity(), own.manifest.path == path))
    fault = worst.faults[0].summarized()
    if worst.manifest.path == path:
        return fault
    return fault._replace(without_path="")


def _own_verdict_first(found: Report) -> Check:
    """Return the check with the page's model first.

    Saves with the same faults are listed under the first one's, and only this model's have links.
    """
    path = found.overview.manifest.path
    in_order = sorted(found.check.checkpoints, key=lambda checked: checked.manifest.path != path)
    return replace(found.check, checkpoints=in_order)


def _summary(found: Report) -> list[Block]:
    document = Document(None)
    facts = overview_facts(document, found.overview)
    if architecture := _architecture(found):
        facts.insert(0, ("Architecture", architecture))
    document.facts(facts)
    return document.blocks


def _architecture(found: Report) -> str:
    """Return the names that the loader and the format have for the model."""
    if found.overview.model.pipeline_class:  # which has a line of its own
        return ""
    loaded_as = found.answer and found.answer.model_class
    stated = found.overview.manifest.details.get("architecture")
    return dotted(dict.fromkeys(filter(None, [loaded_as, stated])))


def _prompt(found: Report) -> list[Block]:
    document = Document(None)
    if found.chat_prompt:
        with document.verbatim():
            print_prompt(document, clip(found.chat_prompt, _LONGEST_VALUE))
    return document.blocks


def _folder_censor(found: Report, target: Target) -> FolderCensor:
    """Return the filter that leaves each file that was read only its last folder."""
    manifests: list[Manifest] = [found.overview.manifest]
    manifests += [checked.manifest for checked in found.check.checkpoints]
    if found.comparison:
        manifests.append(found.comparison.a)
    paths = [manifest.path for manifest in manifests]
    for manifest in manifests:
        paths += [file.path for file in manifest.files]
    if os.path.isdir(target):  # whose name says more than that of a subfolder such as `onnx`
        paths.append(os.path.join(Path(target), ""))
    return FolderCensor(has_graph(manifests), shortened=paths)


def _blocks_of(result: object) -> list[Block]:
    """Return a result's blocks. The template takes the folders out of them."""
    document = Document(None)
    print_result(document, result)
    return document.blocks


def _metadata_tables(found: Report) -> dict[str, list[tuple[str, str]]]:
    """Return the model's settings and the rest of its metadata, each under its title."""
    architecture = found.overview.manifest.details.get("architecture")
    prefixes_of_settings = ("config.", f"{architecture}.")
    settings = []
    others = []
    for key, value in censor_entries(found.metadata.entries[:_MOST_ENTRIES_READ]):
        text = clip(value_text(value), _LONGEST_VALUE)
        if key.startswith(prefixes_of_settings):
            settings.append((key.removeprefix("config."), text))
        else:
            others.append((key, text))
    return {"Settings": settings[:_MOST_ROWS], "Metadata": others[:_MOST_ROWS]}


def _main_figures(overview: Overview) -> Iterator[tuple[str, str]]:
    """Yield the large figures at the top of the page, each with its caption."""
    manifest = overview.manifest
    totals = manifest.totals
    yield count_text(totals.parameters), "parameters, partial" if totals.partial else "parameters"
    yield files_size_text(manifest), manifest.format or "of no known format"
    yield f"{totals.tensors:,}", "tensors"
    if overview.bits_per_weight:
        dtype, *other_dtypes = overview.bytes_by_dtype
        if other_dtypes:
            dtype = f"mostly {dtype}"
        yield f"{overview.bits_per_weight:.3g}", f"bits per weight, {dtype}"


def _content_security_policy(styles: str, script: str) -> str:
    """Return a policy that allows these styles and this script, and no request."""
    directives = [
        "default-src 'none'",
        "base-uri 'none'",
        "form-action 'none'",
        "img-src data:",
        f"style-src {_hash_source(styles)}",
        f"script-src {_hash_source(script)}",
    ]
    return "; ".join(directives)


def _hash_source(source: str) -> str:
    digest = hashlib.sha256(source.encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"
