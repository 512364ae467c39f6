"""Edits a folder: the settings in its JSON files, its chat template, and the names of its files."""

from codecs import getincrementaldecoder
from functools import cached_property
from typing import Any

from ckptscope.commands.edit.draft import Draft, Templates
from ckptscope.commands.edit.folder_files import ABSENT, FolderFiles, Place
from ckptscope.commands.edit.places import (
    TOKEN_FILES,
    named_place,
    names_file,
    places_needed,
    places_stating,
    usual_value,
)
from ckptscope.commands.edit.templates import with_templates
from ckptscope.commands.edit.values import TEMPLATE_KEYS, as_text, fitted_to, parsed
from ckptscope.compare.settings.model_config import IDS_IN_CONFIG
from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import clip, did_you_mean
from ckptscope.layouts.companions import Companions
from ckptscope.layouts.discovery import claims_to_be_weights
from ckptscope.layouts.names import CONFIG
from ckptscope.model.settings.defaults import with_defaults
from ckptscope.model.tokenizer import config as tokenizer_config
from ckptscope.model.tokenizer.added_tokens import content_of
from ckptscope.model.tokenizer.from_files import FolderTokenizer
from ckptscope.model.tokenizer.tokenizer import DEFAULT_TEMPLATE
from ckptscope.sources.base import Source
from ckptscope.sources.location import Location, confined

_SAMPLE_BYTES = 4096


class FolderDraft(Draft):
    """A folder, or one JSON file in it.

    Args:
        target: The folder.
        only_file: The name of the one file that every key is in, if a file was named.
    """

    def __init__(self, target: Location, only_file: str = "") -> None:
        members = [only_file] if only_file else target.files()
        super().__init__(target, target, members)
        self.is_whole_folder = not only_file
        self._only_file = only_file
        self._files = FolderFiles(target)
        self._removed: list[str] = []

    def get(self, key: str) -> Any:
        """Return a setting as a loader takes it, which may be its class's default."""
        if self._is_template(key) and self._templates:
            return self._templates
        for place in self._places_stating(key):
            if (value := self._files.get(place)) is not None:
                return value
        if (value := self._default(key)) is not None:
            return value
        raise self._no_such_setting(key)

    def set(self, key: str, value: Any) -> None:
        """Give a setting a value in each place that states it, or else where it belongs."""
        if self._is_template(key):
            if not isinstance(value, Templates):
                value = Templates(self._templates | {DEFAULT_TEMPLATE: as_text(key, value)})
            self._set_templates(value)
            return
        for place in self._places_to_set(key):
            self._put(place, self._fitted(key, place, value))
        if key in IDS_IN_CONFIG and not self._only_file:
            self._update_token_text(key.removesuffix("_id"), parsed(value))

    def unset(self, key: str) -> None:
        """Remove a setting from each place that states it."""
        if self._is_template(key) and self._templates:
            self._set_templates(Templates())
            return
        places = self._places_stating(key)
        if not places:
            raise self._no_such_setting(key)
        for place in places:
            self._put(place, ABSENT)

    def rename(self, old: str, new: str) -> None:
        """Give one of its files another name in the same folder."""
        self._refuse_absent(old)
        if confined(new) != new or new.rpartition("/")[0] != old.rpartition("/")[0]:
            raise UsageError(
                f"{clip(new)!r} is not in the folder of {old}", "a file keeps its folder"
            )
        if new in self.members or new in self.renamed:
            raise UsageError(f"{self.folder.child(new)} exists already", "choose another name")
        self.renamed[new] = old
        self.record(old, "", old, new)

    def remove(self, path: str) -> None:
        """Remove one of its files, unless that may hold weights."""
        self._refuse_absent(path)
        if claims_to_be_weights(path.rpartition("/")[2]) or not _is_text(self.open(path)):
            message = f"{self.folder.child(path)} may hold weights, which edit never removes"
            raise UsageError(message, "remove it yourself")
        self._removed.append(path)
        self.record(path, "", path, None)

    def new_files(self) -> dict[str, Source | None]:
        """Return the files that were edited, renamed or removed."""
        files = self._files.changed()
        moves: list[tuple[str, Source | None]] = [(path, None) for path in self._removed]
        for new, old in self.renamed.items():
            moves += [(old, None), (new, self.open(old))]
        for path, content in moves:
            if path in files:
                message = f"{self.folder.child(path)} is renamed or removed, and changed as well"
                raise UsageError(message, "do one after the other")
            files[path] = content
        return files

    def _refuse_absent(self, path: str) -> None:
        if path not in self.members or path in self.renamed.values():
            hint = did_you_mean(path, self.members, "files")
            raise UsageError(f"{self.folder} has no file {clip(path)}", hint)

    def _refuse_stray(self, key: str, place: Place) -> None:
        """Raise UsageError for a dotted key that is more likely a typo than a new setting."""
        if not self._files.has(place.file):
            raise UsageError(f"{self.folder} has no {clip(place.file)}", "check its name")
        if not all(place.keys) or key.endswith("]"):
            raise UsageError(f"{clip(key)} is not a path of keys", "set a list as a whole")
        has_table = self._files.get(Place(place.file, place.keys[:1])) is not ABSENT
        if not (self._only_file or names_file(key) or has_table):
            raise self._no_such_setting(key)

    def _is_template(self, key: str) -> bool:
        return key in TEMPLATE_KEYS and not self._only_file

    def _named_place(self, key: str) -> Place | None:
        if self._only_file:
            return Place(self._only_file, tuple(key.split(".")))
        return named_place(key)

    def _places_stating(self, key: str) -> list[Place]:
        if self._only_file == CONFIG and "." not in key:
            return [own for own in places_stating(key, self._files) if own.file == CONFIG]
        if place := self._named_place(key):
            return [place] if self._files.get(place) is not ABSENT else []
        return places_stating(key, self._files)

    def _places_to_set(self, key: str) -> list[Place]:
        stating = self._places_stating(key)
        if place := self._named_place(key):
            if not stating:
                self._refuse_stray(key, place)
            return stating or [place]
        is_known = key in IDS_IN_CONFIG or (not stating and self._default(key) is not None)
        places = [*stating, *places_needed(key, bool(stating), is_known, self._files)]
        if not places:
            raise self._no_such_setting(key)
        return list(dict.fromkeys(places))

    def _fitted(self, key: str, place: Place, value: Any) -> Any:
        """Return a value in the type that a place has, or else usually has."""
        old = self._files.get(place)
        if old is ABSENT or old is None:
            old = usual_value(place)
        return fitted_to(old, key, value)

    def _put(self, place: Place, value: Any) -> None:
        old = self._files.get(place)
        if repr(old) != repr(value):
            self._files.put(place, value)
            old, value = (None if own is ABSENT else own for own in (old, value))
            self.record(place.file, ".".join(place.keys) or "chat_template", old, value)

    def _update_token_text(self, role: str, ids: Any) -> None:
        """Update the tokenizer's files, which give a special token as text, to its new id."""
        ids = ids if isinstance(ids, list) else [ids]
        model_type = self._files.get(Place(CONFIG, ("model_type",)))
        tokenizer = FolderTokenizer(self._companions, str(model_type))
        if not ids or type(ids[0]) is not int or ids[0] not in tokenizer.tokens:
            return
        for place in (Place(file, (role,)) for file in TOKEN_FILES):
            stated = self._files.get(place)
            if stated is not ABSENT and tokenizer.ids.get(content_of(stated) or "") not in ids:
                self._put(place, tokenizer.tokens[ids[0]])

    @cached_property
    def _templates(self) -> Templates:
        """Its chat templates, with the changes so far."""
        return Templates(tokenizer_config.templates_in(self._companions))

    def _set_templates(self, templates: Templates) -> None:
        for place, value in with_templates(templates, self._files, self._companions).items():
            self._put(place, value)
        self._templates = templates

    @cached_property
    def _companions(self) -> Companions:
        return Companions(self.folder.child(CONFIG))

    def _default(self, name: str) -> Any:
        """Return a setting as the model's class has it, if that is known."""
        config = self._files.get(Place(CONFIG))
        if config is ABSENT:
            return None
        return with_defaults(config).text.get(name)

    def _no_such_setting(self, key: str) -> UsageError:
        documents = [self._files.get(Place(self._only_file or CONFIG))]
        known = [name for own in documents if isinstance(own, dict) for name in own]
        error = self.no_such_key(key, known)
        if not (self._only_file or names_file(key)):
            error.hint += f"; to add it, name its file, as in config.{clip(key, 40)}"
        return error


def _is_text(file: Source) -> bool:
    """Return whether a file starts as UTF-8 text does. Weights go under too many names to list."""
    start = file.read_some(0, _SAMPLE_BYTES)
    try:
        getincrementaldecoder("utf-8")().decode(start)  # the last character may be cut short
    except UnicodeDecodeError:
        return False
    return b"\0" not in start
