"""Reads the rows that PEFT's `trainable_token_indices` trains, each of which replaces a token's.

The option is a list of ids for the input embedding, or a table of such lists by layer.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from ckptscope.core.formatting import clip, plural, shape_text, some_of
from ckptscope.core.tensors import Tensor
from ckptscope.model.adapters.adapter import Adapter, Fault, TokenRows
from ckptscope.model.adapters.peft_config import endings
from ckptscope.model.names import is_output_head, is_token_embedding

OPTION = "trainable_token_indices"


def with_token_rows(adapter: Adapter, stored: Mapping[str, Tensor]) -> Adapter:
    """Return a LoRA with the rows that it stores for these modules, and with their faults."""
    option = adapter.config.get(OPTION)
    if adapter.not_applied or (option is None and not stored):
        return adapter
    if not adapter.config:
        reason = "it has trained tokens, and no adapter_config.json to give their ids"
        return adapter._replace(not_applied=reason)
    if option is not None and not _is_well_formed(option):
        fault = Fault(f"its {OPTION} is neither a list of token ids nor a table of such lists")
        return adapter._replace(faults=[*adapter.faults, fault])

    found = []
    for module, rows in stored.items():
        if ids := _ids_for(module, option, is_only_one=len(stored) == 1):
            found.append(TokenRows(module, ids, rows))
    if isinstance(option, list) and stored and len(found) != 1:
        reason = "nothing shows which of its layers with trained tokens is the input embedding"
        return adapter._replace(not_applied=reason)
    adapter = adapter._replace(token_rows=found)
    return adapter._replace(faults=[*adapter.faults, *_faults(adapter, stored)])


def layers_without_rows(adapter: Adapter) -> list[str]:
    """Return the layers that the config lists, and that have no rows. A tied head needs none."""
    option = adapter.config.get(OPTION)
    if not isinstance(option, dict):
        return []
    stored = {ending for trained in adapter.token_rows for ending in endings(trained.module)}
    return [layer for layer in option if layer not in stored]


def _is_well_formed(option: object) -> bool:
    if isinstance(option, dict):
        return all(map(_is_list_of_ids, option.values()))
    return _is_list_of_ids(option)


def _is_list_of_ids(ids: object) -> bool:
    if not isinstance(ids, list) or not ids:
        return False
    return all(type(number) is int and number >= 0 for number in ids)


def _ids_for(module: str, option: Any, is_only_one: bool) -> list[int] | None:
    """Return the ids of a module's rows; None where they can only be a tied head's copy."""
    if isinstance(option, dict):
        return next((ids for layer, ids in option.items() if layer in endings(module)), None)
    if isinstance(option, list) and (is_only_one or _is_embedding(module)):
        return option
    return None


def _is_embedding(module: str) -> bool:
    name = f"{module}.weight"
    return is_token_embedding(name) and not is_output_head(name)


def _faults(adapter: Adapter, stored: Mapping[str, Tensor]) -> Iterator[Fault]:
    for trained in adapter.token_rows:
        shape = trained.rows.shape
        if len(shape) != 2 or shape[0] != len(trained.ids):
            listed = f"its config lists {plural(len(trained.ids), 'token')}"
            message = f"{listed} for {clip(trained.module)}, whose rows are {shape_text(shape)}"
            yield Fault(message, [trained.rows.name])

    used = {trained.module for trained in adapter.token_rows}
    unlisted = [module for module in stored if module not in used]
    if used:
        unlisted = list(filter(_is_embedding, unlisted))
    if unlisted:
        message = f"its config's {OPTION} would have PEFT ignore the rows of {some_of(unlisted)}"
        yield Fault(message, [stored[module].name for module in unlisted])

    option = adapter.config.get(OPTION)
    stored_ids = [trained.ids for trained in adapter.token_rows]
    if isinstance(option, list) and not stored:
        yield Fault(f"it lacks the rows of the tokens in its config's {OPTION}")
    elif isinstance(option, dict):
        layers = layers_without_rows(adapter)
        if lacking := [layer for layer in layers if option[layer] not in stored_ids]:
            yield Fault(f"it lacks the rows of the tokens that it lists for {some_of(lacking)}")
