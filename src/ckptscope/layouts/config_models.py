"""Lists the tensors of a config's model: from the tables, or else as its library builds it."""

import contextlib
import re
import sys
import warnings
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from ckptscope.architectures import tables
from ckptscope.architectures.configs import named_classes, with_floats
from ckptscope.architectures.errors import NotKnownError, RefusedError
from ckptscope.architectures.lookup import is_listed, library_of
from ckptscope.core.dtypes import DTYPES, DType
from ckptscope.core.errors import CkptscopeError, UsageError, missing_package
from ckptscope.core.formatting import clip
from ckptscope.core.tensors import Address, Encoding, Role, Storage, Tensor
from ckptscope.formats.contents import Contents
from ckptscope.formats.jsontext import bounded
from ckptscope.layouts.config_tables import tensors_from_tables

# These would have transformers fetch or run something.
_NOT_ARCHITECTURE = re.compile(
    r"auto_map|custom_pipelines|quantization_config|trust_remote_code|_name_or_path"
    r"|_?attn_implementation\w*|_?experts_implementation\w*"
)
_PACKAGES = {
    "transformers": "torch transformers",
    "diffusers": "torch diffusers",
    "mmpretrain": "torch torchvision mmpretrain mmengine 'mmcv-lite<2.2'",
}


def list_model(document: dict[str, Any], contents: Contents) -> None:
    """Add the tensors of the model that a `config.json` describes. No remote code is run.

    Raises:
        UsageError: Its library refuses it; or the tables don't cover it, and nor does the library.
    """
    label = contents.label
    library = library_of(document)
    assert library
    stated = _architecture_only(document)
    try:
        tensors = tensors_from_tables(stated, label)
    except RefusedError as error:
        message = f"{tables.release(library)} can't build the model of {label}: {error}"
        raise UsageError(message, "correct the config") from None
    except NotKnownError as error:
        if "auto_map" in document and not (is_listed(stated) or find_spec(library)):
            hint = "remote code is never run; name the weights"
            raise UsageError(f"{label} names code of its own, and {error}", hint) from None
        with _building(label, library, f"{label}: {error}, so listing it"):
            _list_by_library(library, stated, contents)
        return
    for tensor in tensors:
        contents.add(tensor)


def _list_by_library(library: str, stated: dict[str, Any], contents: Contents) -> None:
    if library == "diffusers":
        model = _build_diffusers_model(stated, contents.label)
        _add_tensors(model, model.state_dict(keep_vars=True), contents)
    else:
        model = _build_transformers_model(stated, contents.label)
        _add_tensors(model, _state_as_saved(model), contents)


def list_mmpretrain_model(path: str, contents: Contents) -> None:
    """Run an mmpretrain config, and add its settings and its model's tensors.

    Raises:
        UsageError: mmpretrain is not installed, or can't build the model.
    """
    with _building(contents.label, "mmpretrain", contents.label):
        from mmengine import Config
        from mmpretrain import get_model

        config = Config.fromfile(path)
        parts = {key: config[key] for key in ("model", "data_preprocessor") if key in config}
        if "model" not in parts:
            raise UsageError(f"{path} describes no model", "name a config that has a `model` entry")
        contents.metadata |= bounded(config.to_dict(), path)
        model = get_model(Config(parts), device="cpu")  # the meta device fails
        backbone = getattr(model, "backbone", model)
        contents.details["architecture"] = type(backbone).__name__
        _add_tensors(model, model.state_dict(keep_vars=True), contents)


@contextlib.contextmanager
def _building(label: str, library: str, what_needs_it: str) -> Iterator[None]:
    """Keep a library's chatter off stdout, and its failures from being tracebacks.

    `what_needs_it` starts the message for a package that is not installed.
    """
    try:
        with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
            yield
    except CkptscopeError:
        raise
    except ModuleNotFoundError as error:
        raise missing_package(f"{what_needs_it} needs {error.name}", _PACKAGES[library]) from None
    except Exception as error:
        words = f"{type(error).__name__}: {error}".split()
        reason = clip(" ".join(words), 300)
        hint = f"check the config, and that your {library} knows this model"
        raise UsageError(f"{library} can't build the model of {label}: {reason}", hint) from None


def _build_transformers_model(document: dict[str, Any], label: str) -> Any:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    model_type = document["model_type"]
    if model_type not in transformers.CONFIG_MAPPING:
        message = f"{label}: transformers has no {clip(model_type)!r} model"
        hint = "remote code is never run; upgrade transformers, or name the weights"
        raise UsageError(message, hint)
    config = transformers.CONFIG_MAPPING[model_type].from_dict(with_floats(document))
    build = _model_class(document)
    with torch.device("meta"):
        model = build(config)

    dtype = getattr(config, "dtype", None)  # a model is built as float32, whatever the config says
    if isinstance(dtype, torch.dtype) and dtype.is_floating_point:
        return model.to(dtype)
    return model


def _model_class(document: dict[str, Any]) -> Any:
    """Return the first of a config's classes that transformers has, or else its bare model's."""
    import transformers

    for name in named_classes(document):
        named = getattr(transformers, name, None)
        if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
            return named
    return transformers.AutoModel.from_config


def _build_diffusers_model(document: dict[str, Any], label: str) -> Any:
    import diffusers

    from ckptscope.architectures import meta_device

    diffusers.logging.set_verbosity_error()
    name = str(document["_class_name"])
    named = getattr(diffusers, name, None)
    if not (isinstance(named, type) and issubclass(named, diffusers.ModelMixin)):
        hint = "remote code is never run; upgrade diffusers, or name the weights"
        raise UsageError(f"{label}: diffusers has no model {clip(name)!r}", hint)
    return meta_device.build("diffusers", document, name)


def _architecture_only(config: dict[str, Any]) -> dict[str, Any]:
    """Return a config without the settings that would have transformers fetch or run something."""
    kept: dict[str, Any] = {}
    for key, value in config.items():
        if _NOT_ARCHITECTURE.fullmatch(key):
            continue
        if key == "use_pretrained_backbone":
            kept[key] = False
        elif isinstance(value, dict):
            kept[key] = _architecture_only(value)
        else:
            kept[key] = value
    return kept


def _state_as_saved(model: Any) -> Any:
    """Return a model's state dict as it is saved: transformers 5 renames and fuses as it loads."""
    state = model.state_dict(keep_vars=True)
    if not find_spec("transformers.core_model_loading"):
        return state
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, state)


def _add_tensors(model: Any, state: dict[str, Any], contents: Contents) -> None:
    """List a state dict's tensors, with storages that hold nothing and that tied ones share."""
    buffers = {id(buffer) for buffer in model.buffers()}
    storages: dict[int, Storage] = {}
    for name, value in state.items():
        if not hasattr(value, "shape"):
            continue
        dtype_name = str(value.dtype).removeprefix("torch.")
        dtype = DTYPES.get(dtype_name) or DType(dtype_name)
        if id(value) not in storages:
            address = Address(contents.label, embedded=len(storages))
            size = dtype.bytes_for(value.numel())
            storages[id(value)] = Storage(address, 0, size, encoding=Encoding.ABSENT)
        role = Role.BUFFER if id(value) in buffers else Role.WEIGHT
        contents.add(Tensor(name, dtype, tuple(value.shape), storages[id(value)], role=role))
