"""Works out where a folder's chat templates go: into each file that has one, or else its config."""

from typing import Any

from ckptscope.commands.edit.draft import Templates
from ckptscope.commands.edit.folder_files import ABSENT, FolderFiles, Place
from ckptscope.core.errors import UsageError
from ckptscope.layouts.companions import Companions
from ckptscope.layouts.model_files import TEMPLATES_FOLDER, further_templates
from ckptscope.model.tokenizer.config import (
    CONFIG,
    PROCESSOR_FILES,
    PROCESSORS_TEMPLATE_FILE,
    TEMPLATE_FILE,
)
from ckptscope.model.tokenizer.tokenizer import DEFAULT_TEMPLATE

_KEY = ("chat_template",)


def with_templates(
    templates: Templates, files: FolderFiles, companions: Companions
) -> dict[Place, Any]:
    """Return what each place must hold for a folder to have these templates, and no others.

    Raises:
        UsageError: It has no tokenizer to give them to.
    """
    in_config = Place(CONFIG, _KEY)
    has_own_file = files.has(TEMPLATE_FILE)
    default = templates.get(DEFAULT_TEMPLATE, ABSENT)
    wanted: dict[Place, Any] = {}
    # Every release of transformers reads the tokenizer's config, and so do the converters.
    if files.get(in_config) is not ABSENT or not has_own_file:
        if not files.has(CONFIG):
            message = f"{companions.folder} has no {CONFIG} to put a template in"
            raise UsageError(message, "copy the tokenizer's files there first")
        wanted[in_config] = _as_in_config(templates)

    # A processor reads only a file of its own.
    if files.has(PROCESSORS_TEMPLATE_FILE):
        place = Place(PROCESSORS_TEMPLATE_FILE, _KEY if templates else ())
        wanted[place] = default
    elif any(map(files.has, PROCESSOR_FILES)):
        has_own_file = True

    if has_own_file:
        wanted |= {Place(path): ABSENT for path in further_templates(companions).values()}
        for name, text in templates.items():
            if name != DEFAULT_TEMPLATE:
                wanted[Place(f"{TEMPLATES_FOLDER}/{name}.jinja")] = text
        wanted[Place(TEMPLATE_FILE)] = default
    return wanted


def _as_in_config(templates: Templates) -> Any:
    if not templates:
        return ABSENT
    if templates.keys() == {DEFAULT_TEMPLATE}:
        return templates[DEFAULT_TEMPLATE]
    return [{"name": name, "template": text} for name, text in templates.items()]
