"""Rules on the modules that sentence-transformers puts after an encoder, such as its pooling."""

from collections.abc import Iterator, Mapping
from typing import Any

from ckptscope.checks.loading.choice import folder_has, readable_config
from ckptscope.checks.loading.files import bare_weights
from ckptscope.checks.loading.loaders import Loader
from ckptscope.checks.subject import Subject
from ckptscope.core.errors import DamageError, NotFoundError
from ckptscope.core.formatting import clip, plural, shape_text, some_of
from ckptscope.core.rules import Failed, Passed, Result, Undecided, rule
from ckptscope.core.shapes import Shape
from ckptscope.layouts.companions import Companions
from ckptscope.layouts.files import read_headers
from ckptscope.layouts.names import CONFIG
from ckptscope.model.settings.embedders import (
    ENCODER_CONFIG,
    MODEL_CONFIG,
    MODULES_FILE,
    POOLING_MODES,
    Module,
    pooling_modes,
    read_modules,
)
from ckptscope.sources.location import Location

_WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")
_WIDTH_KEYS = ("embedding_dimension", "word_embedding_dimension")

Config = Mapping[str, Any]


def is_sentence_transformer(subject: Subject) -> bool:
    """Return whether sentence-transformers loads it as an encoder: the base model, with no head."""
    checkpoint = subject.checkpoint
    if not any(folder_has(checkpoint, name) for name in (MODULES_FILE, ENCODER_CONFIG)):
        return False
    # A cross-encoder or a sparse encoder has these files too, and uses a head.
    task = readable_config(checkpoint, ENCODER_CONFIG).get("transformer_task")
    return _has_encoder_type(subject) and task in (None, "feature-extraction")


def _has_encoder_type(subject: Subject) -> bool:
    kind = readable_config(subject.checkpoint, MODEL_CONFIG).get("model_type")
    return kind in (None, "SentenceTransformer")


def _has_modules(subject: Subject) -> bool:
    return subject.loader is Loader.TRANSFORMERS and folder_has(subject.checkpoint, MODULES_FILE)


def _has_model_config(subject: Subject) -> bool:
    if subject.loader is not Loader.TRANSFORMERS or _is_module_folder(subject):
        return False
    return any(folder_has(subject.checkpoint, name) for name in (ENCODER_CONFIG, MODEL_CONFIG))


def _is_module_folder(subject: Subject) -> bool:
    """Return whether the encoder lies below the model's own folder, as in `0_Transformer`."""
    folder = subject.checkpoint.companions.folder
    return folder is not None and "_Transformer" in folder.name


@rule(
    "module-list",
    code="missing-file",
    remedy="copy modules.json from the original model, with the folders that it lists",
    when=_has_model_config,
    needs=bare_weights,
    loading=True,
)
def module_list(subject: Subject) -> Iterator[Result]:
    """A model that sentence-transformers saved must have its `modules.json`."""
    if _has_encoder_type(subject) and not _has_modules(subject):
        yield Failed(
            f"sentence-transformers saved it, and its {MODULES_FILE} is lost, "
            "so that library would pool by mean and leave out any other module"
        )
    yield Passed()


@rule(
    "listed-modules",
    code="missing-file",
    other_codes=("config-mismatch", "invalid-config"),
    when=_has_modules,
    needs=bare_weights,
    loading=True,
)
def listed_modules(subject: Subject) -> Iterator[Result]:
    """Each module in `modules.json` must have its files, and fit the previous module's output."""
    try:
        modules = read_modules(subject.checkpoint.companions)
        subject.checkpoint.companions.json(ENCODER_CONFIG)  # which raises if it is damaged
        yield from _examine_modules(subject, modules)
    except DamageError as error:
        yield error.finding._replace(stops_loading=True)
        return
    if is_sentence_transformer(subject) and all(own.kind != "Pooling" for own in modules):
        yield Undecided(f"{MODULES_FILE} lists no Pooling, so it may give no sentence embedding")
    yield Passed(f"the {plural(len(modules), 'module')} of sentence-transformers")


def _examine_modules(subject: Subject, modules: list[Module]) -> Iterator[Result]:
    file = subject.checkpoint.companions.checkpoint
    assert file  # since its folder has modules.json
    width = None  # of a sentence's embedding so far, where that is known
    for module in modules:
        if module.kind == "Normalize" or (module.kind == "Transformer" and not module.folder):
            continue
        if module.kind not in ("Transformer", "Pooling", "Dense"):
            yield Undecided(f"its module {clip(module.kind)} is not one that is checked")
            return

        config_file = file.beside(f"./{module.folder}/{CONFIG}")
        companions = Companions(config_file)
        if not companions.has(CONFIG):
            yield Failed(f"{MODULES_FILE} lists {clip(module.folder)}, which has no {CONFIG}")
            width = None
            continue
        config = companions.json(CONFIG)
        if module.kind == "Pooling":
            yield from _examine_pooling(f"{clip(module.folder)}/{CONFIG}", config)
            width = _pooled_width(subject, config)
        elif module.kind == "Dense":
            yield from _examine_dense(config_file.parent, config, width)
            width = config.get("out_features")


def _examine_pooling(source: str, pooling: Config) -> Iterator[Result]:
    if pooling.keys().isdisjoint(_WIDTH_KEYS):
        yield Failed(f"{source} gives no embedding_dimension", code="invalid-config")
    for mode in pooling_modes(pooling):
        if mode not in POOLING_MODES:
            message = f"{source} has the pooling_mode {clip(mode, 40)}, which is not one"
            yield Failed(f"{message} of {', '.join(POOLING_MODES)}", code="invalid-config")
    usual = (*_WIDTH_KEYS, "include_prompt")
    if others := [key for key in pooling if not key.startswith((*usual, "pooling_mode"))]:
        yield Undecided(f"sentence-transformers may refuse the {some_of(others)} in {source}")


def _pooled_width(subject: Subject, pooling: Config) -> int | None:
    """Return the width of the encoder's output after pooling, which joins what each mode gives."""
    hidden_size = None
    if not subject.model.config_fault:
        hidden_size = subject.model.settings.text.number("hidden_size")
    if not hidden_size:
        return None
    return hidden_size * len(pooling_modes(pooling))


def _examine_dense(folder: Location, config: Config, width: object) -> Iterator[Failed]:
    """Check a Dense module's weights against its config, and that against its input's width."""
    name = clip(folder.name)
    inputs, outputs = config.get("in_features"), config.get("out_features")
    if not (isinstance(inputs, int) and isinstance(outputs, int)):
        message = f"{name}/{CONFIG} gives no in_features or no out_features"
        yield Failed(message, code="invalid-config")
        return
    takes_sentences = config.get("module_input_name") in (None, "sentence_embedding")
    if takes_sentences and isinstance(width, int) and width != inputs:
        message = f"{name} takes embeddings of width {inputs:,}, and is given {width:,}"
        yield Failed(message, code="config-mismatch")

    shapes = _shapes_in(folder)
    if shapes is None:
        yield Failed(f"{MODULES_FILE} lists {name}, which has no weights")
        return
    needed: dict[str, Shape | None] = {"linear.weight": (outputs, inputs), "linear.bias": None}
    if config.get("bias", True):
        needed["linear.bias"] = (outputs,)
    for tensor, shape in needed.items():
        if shapes.get(tensor) != shape:
            held, implied = _in_words(tensor, shapes.get(tensor)), _in_words(tensor, shape)
            message = f"{name} has {held}, and its config implies {implied}"
            yield Failed(message, code="config-mismatch")
            return


def _shapes_in(folder: Location) -> dict[str, Shape] | None:
    """Return the shapes of a module's tensors; None without weights. Raise if those are damaged."""
    for name in _WEIGHTS_FILES:
        try:
            contents = read_headers(folder.child(name))
        except NotFoundError:
            continue
        for item in contents.findings:
            if item.is_damage:
                raise DamageError(item)
        return {tensor.name: tensor.shape for tensor in contents.tensors}
    return None


def _in_words(tensor: str, shape: Shape | None) -> str:
    if shape is None:
        return f"no {tensor}"
    return f"a {tensor} of {shape_text(shape)}"
