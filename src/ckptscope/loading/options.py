"""The keywords that every function which reads tensors accepts."""

from collections.abc import Sequence
from typing import TypedDict, cast

from ckptscope.sources.session import Session


class Options(TypedDict, total=False):
    state_key: str | None  # the entry that holds the weights; a dotted path is allowed
    all: bool  # every tensor, under its path from the file's root
    include: Sequence[str]  # globs
    exclude: Sequence[str]
    trust_config: bool  # lets an mmpretrain config run its code
    session: Session


class Loading(Options, total=False):
    """What a command may add to the user's options."""

    dequantize: bool  # each quantized weight is listed as floats, without its scales
    seek_companions: bool  # also over HTTP, where each look costs a request
    weights_entry: str | None  # in place of the usual one, while all tensors stay listed
    settings_suffice: bool  # a config whose model can't be built still opens, with no tensors


def session_of(options: Options) -> Session:
    return options.setdefault("session", Session())


def globs_of(value: Sequence[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else list(value or ())


def loading(
    options: Options, *, dequantize: bool = False, seek_companions: bool = False
) -> Loading:
    session_of(options)  # so that the copy has the same one
    own: Loading = {"dequantize": dequantize, "seek_companions": seek_companions or dequantize}
    return cast(Loading, {**options, **own})
