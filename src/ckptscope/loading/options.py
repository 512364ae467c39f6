"""Declares the keywords that every function which reads tensors accepts."""

from collections.abc import Sequence
from typing import TypedDict, cast

from ckptscope.sources.location import Location
from ckptscope.sources.session import Session


class Options(TypedDict, total=False):
    """Which of a checkpoint's tensors to take, and how to reach it.

    Attributes:
        state_key: The entry that holds the weights. A dotted path is allowed.
        all: Take every tensor, under its path from the file's root.
        include: Globs for the names to take.
        exclude: Globs for the names to leave out.
        trust_config: Let an mmpretrain config run its code.
        session: The threads, messages and connections to use.
    """

    state_key: str | None
    all: bool
    include: Sequence[str]
    exclude: Sequence[str]
    trust_config: bool
    session: Session


class Loading(Options, total=False):
    """The user's options, with what a command may add to them.

    Attributes:
        dequantize: List each quantized weight as floats, without its scales.
        seek_companions: Look for the config and the like over HTTP too, at a request each.
        weights_entry: Take this entry for the model's weights, while all tensors stay listed.
        settings_suffice: Open a config whose model can't be built, with no tensors.
        config_file: The config to take, with the files beside that, in place of its own.
        component: Its name in a larger model, with which a glob may start.
    """

    dequantize: bool
    seek_companions: bool
    weights_entry: str | None
    settings_suffice: bool
    config_file: Location
    component: str


def session_of(options: Options) -> Session:
    """Return the options' session. If they have none, give them a new one."""
    return options.setdefault("session", Session())


def globs_of(value: Sequence[str] | None) -> list[str]:
    """Return an option's globs or names as a list, though it may be one string or None."""
    if isinstance(value, str):
        return [value]
    return list(value or ())


def loading(
    options: Options, *, dequantize: bool = False, seek_companions: bool = False
) -> Loading:
    """Return a copy of the user's options, with a command's own. The two share their session."""
    session_of(options)
    copied = cast(Loading, dict(options))
    copied["dequantize"] = dequantize
    copied["seek_companions"] = seek_companions or dequantize  # the config says how to decode
    return copied


def for_component(options: Loading, name: str) -> Loading:
    """Return the options for one component of a model, with their entries relative to it."""
    own = options.copy()
    own["component"] = name
    own["state_key"] = _entry_within(name, options.get("state_key"))
    own["weights_entry"] = _entry_within(name, options.get("weights_entry"))
    return own


def _entry_within(component: str, entry: str | None) -> str | None:
    if entry is None or entry == component:
        return None
    return entry.removeprefix(f"{component}.") or None
