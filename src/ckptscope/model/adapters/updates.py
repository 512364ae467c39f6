"""Makes a LoRA's updates from its tensors, scales them as its loader does, and finds its faults."""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from math import prod, sqrt

from ckptscope.core.formatting import plural, some_of
from ckptscope.core.tensors import Tensor
from ckptscope.model import derive
from ckptscope.model.adapters.adapter import Adapter, AdapterFormat, Fault, Update
from ckptscope.model.adapters.peft_config import ModuleSettings, as_number
from ckptscope.model.adapters.tensor_names import Piece, Pieces
from ckptscope.model.names import has_row_for_each_token
from ckptscope.values.scalars import read_scalars


def with_updates(
    adapter: Adapter, modules: Mapping[str, Pieces], parameters: Container[str]
) -> Adapter:
    """Return a LoRA with an update for each module whose pieces make one, and with its faults.

    `parameters` are the keys of `modules` that name a parameter.
    """
    settings = ModuleSettings(adapter.config)
    updates = []
    lone_tensors = []
    unfit_halves = []
    for module, pieces in modules.items():
        update = _unscaled_update(module, pieces, adapter.format)
        if update is None:
            lone_tensors += [tensor.name for tensor in pieces.values()]
        elif adapter.format is AdapterFormat.GGUF and len(update.down.shape) == 3:
            continue  # stacked experts, which a merge reports
        elif not _can_multiply(update.up, update.down):
            unfit_halves += [update.down.name, update.up.name]
        else:
            if module in parameters:
                update = _for_parameter(update, settings)
            scale = _scale(update, pieces.get(Piece.ALPHA), adapter, settings)
            updates.append(update._replace(scale=scale))
    if adapter.asks_for_tie:
        updates = _with_tied_heads(updates, settings)

    adapter = adapter._replace(updates=updates)
    if adapter.not_applied:
        return adapter
    faults = [*_faults_of_halves(lone_tensors, unfit_halves), *_faults_of_config(adapter, settings)]
    return adapter._replace(faults=faults)


def _unscaled_update(module: str, pieces: Pieces, adapter_format: AdapterFormat) -> Update | None:
    """Return a module's update, or None if it lacks one of its halves."""
    down = pieces.get(Piece.DOWN) or pieces.get(Piece.EMBEDDING_DOWN)
    up = pieces.get(Piece.UP) or pieces.get(Piece.EMBEDDING_UP)
    if down is None or up is None:
        return None
    is_embedding = Piece.EMBEDDING_DOWN in pieces
    if adapter_format is AdapterFormat.GGUF and module == "token_embd" and len(down.shape) == 2:
        down = derive.transposed(down)
        is_embedding = True
    return Update(
        module=module,
        down=down,
        up=up,
        scale=None,
        is_embedding=is_embedding,
        magnitude=pieces.get(Piece.MAGNITUDE),
        bias=pieces.get(Piece.BIAS),
    )


def _for_parameter(update: Update, settings: ModuleSettings) -> Update:
    """Mark an update as a parameter's. Its halves have the config's rank for each expert."""
    rank = settings.get(update.module, "r")
    experts = 1
    if type(rank) is int and rank > 0 and update.rank % rank == 0:
        experts = update.rank // rank
    return update._replace(is_parameter=True, experts=experts)


def _can_multiply(up: Tensor, down: Tensor) -> bool:
    if len(down.shape) < 2 or not down.elements or not up.elements:
        return False
    has_one_rank = up.shape[1:2] == down.shape[:1]
    # A convolution's kernel is all in the down half.
    return has_one_rank and prod(up.shape[2:]) == 1


def _scale(
    update: Update, alpha_tensor: Tensor | None, adapter: Adapter, settings: ModuleSettings
) -> float | None:
    """Return what the loader multiplies an update by, or None if that isn't known."""
    stored = None
    if alpha_tensor and alpha_tensor.elements == 1:
        stored = read_scalars(alpha_tensor, adapter.store)
    alpha = as_number(settings.get(update.module, "lora_alpha"))
    if stored:
        alpha = as_number(stored[0])

    if adapter.format is AdapterFormat.GGUF and not alpha:
        return 1.0  # llama.cpp's rule, for an alpha that is 0 or absent
    if alpha is None or stored == [0]:  # kohya takes a stored 0 for the rank, and ComfyUI for 0
        return None
    return alpha / _divisor(update.module, update.rank, settings)


def _divisor(module: str, rank: int, settings: ModuleSettings) -> float:
    if settings.get(module, "use_rslora") is True:
        return sqrt(rank)
    return rank


def _with_tied_heads(updates: Sequence[Update], settings: ModuleSettings) -> list[Update]:
    """Mark each update whose halves have the shapes of an embedding's, transposed.

    PEFT gives the embedding's halves to a tied head, though that is not among the targets. It
    scales them by the rank that the config gives the head, whichever rank they have.
    """
    embeddings = {(update.sides, update.rank) for update in updates if update.is_embedding}
    marked = []
    for update in updates:
        is_mirrored = not update.is_embedding and (update.sides[::-1], update.rank) in embeddings
        rank = settings.get(update.module, "r")
        alpha = as_number(settings.get(update.module, "lora_alpha"))
        if is_mirrored and alpha is not None and type(rank) is int and rank > 0:
            scale = alpha / _divisor(update.module, rank, settings)
            update = update._replace(scale=scale, is_tied_head=True)
        marked.append(update)
    return marked


def _faults_of_halves(lone: Sequence[str], unfit: Sequence[str]) -> Iterator[Fault]:
    if lone:
        subject = plural(len(lone), "tensor lacks", "tensors lack")
        yield Fault(f"{subject} the other half of the update: {some_of(lone)}", lone)
    if unfit:
        subject = f"the A and B matrices of {plural(len(unfit) // 2, 'update')}"
        yield Fault(f"{subject} are empty or differ in rank: {some_of(unfit, 2)}", unfit)


def _faults_of_config(adapter: Adapter, settings: ModuleSettings) -> Iterator[Fault]:
    """Yield each disagreement with the config once, however many updates have it."""
    names_by_problem: dict[str, list[str]] = defaultdict(list)
    for update in adapter.updates:
        for problem in _disagreements(update, adapter, settings):
            names_by_problem[problem].append(update.down.name)
    for problem, names in names_by_problem.items():
        yield Fault(f"{problem}, in {plural(len(names), 'module')}: {some_of(names, 2)}", names)


def _disagreements(update: Update, adapter: Adapter, settings: ModuleSettings) -> Iterator[str]:
    rank = settings.get(update.module, "r")
    if type(rank) is int and rank != update.rank and not update.is_tied_head:
        yield f"its config says rank {rank}, and the tensors have {update.rank}"

    use_dora = adapter.config.get("use_dora")
    if use_dora is True and update.magnitude is None:
        yield "its config says DoRA, and there is no magnitude"
    if use_dora is False and update.magnitude:
        yield "there is a DoRA magnitude, which its config doesn't ask for"

    if update.is_parameter and (update.magnitude or update.bias):
        yield "PEFT takes no DoRA magnitude and no bias for its target_parameters"
    if _is_left_out_of_targets(update, adapter):
        yield "its config's target_modules would have PEFT ignore the tensors"


def _is_left_out_of_targets(update: Update, adapter: Adapter) -> bool:
    targets = adapter.config.get("target_modules")
    if not isinstance(targets, list) or not any(isinstance(target, str) for target in targets):
        return False
    if update.is_parameter or adapter.names("target_modules", update.module):
        return False
    # PEFT takes one of two tied modules off the list.
    return not update.is_tied_head and not has_row_for_each_token(f"{update.module}.weight")
