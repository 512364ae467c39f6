"""A model config as a target: the manifest of the model that it describes."""

import contextlib
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

from ckptscope.core.dtypes import DTYPES, DType
from ckptscope.core.errors import CkptscopeError, DamageError, UsageError, missing_package
from ckptscope.core.formatting import clip
from ckptscope.core.manifest import File
from ckptscope.core.tensors import Address, Encoding, Role, Storage, Tensor
from ckptscope.formats.contents import Contents
from ckptscope.formats.jsontext import bounded, json_object
from ckptscope.formats.registry import CONFIG
from ckptscope.layouts.companions import encoding_findings
from ckptscope.layouts.files import stem_and_extension
from ckptscope.loading.options import Loading
from ckptscope.sources.local import LocalPath
from ckptscope.sources.location import Location

_MM_KEY = re.compile(rb"""^\s*["']?(model|_base_)["']?\s*[:=]|read_base|["']model["']\s*:""", re.M)
# These would have transformers fetch or run something.
_NOT_ARCHITECTURE = re.compile(
    r"auto_map|custom_pipelines|quantization_config|_?attn_implementation\w*|_?experts_implementation\w*"
    r"|trust_remote_code|_name_or_path"
)


_PACKAGES = {
    "transformers": "torch transformers",
    "mmpretrain": "torch torchvision mmpretrain mmengine 'mmcv-lite<2.2'",
}


def read_config(location: Location, options: Loading) -> Contents | None:
    """None where the file is no model config."""
    try:
        data = location.read()
        is_json = stem_and_extension(location.name)[1] == ".json"
        document = bounded(json_object(data, location), location) if is_json else {}
    except DamageError:
        return None
    contents = Contents(str(location))
    contents.format = CONFIG.name
    contents.files.append(File(str(location), len(data)))
    if isinstance(document.get("model_type"), str):
        contents.findings += encoding_findings(data, location)
        contents.metadata |= document
        contents.details["architecture"] = document["model_type"]
        try:
            with _building(location, "transformers"):
                model = _transformers_model(document, location)
                _list_tensors(model, _as_saved(model), contents)
        except UsageError as error:
            if not options.get("settings_suffice"):
                raise
            contents.partial = True
            contents.report("not-checked", f"its tensors are unknown: {error.message}", error.hint)
    elif _MM_KEY.search(data):
        if not isinstance(location, LocalPath):
            raise UsageError(
                f"{location} is an mmpretrain config, which runs code", "download and read it first"
            )
        if not options.get("trust_config"):
            message = f"{location} is an mmpretrain config, and building its model runs its code"
            raise UsageError(message, "pass --trust-config if you trust it")
        with _building(location, "mmpretrain"):
            model = _mmpretrain_model(location.path, contents)
            _list_tensors(model, model.state_dict(keep_vars=True), contents)
    else:
        return None
    contents.config = contents.metadata
    return contents


@contextlib.contextmanager
def _building(location: Location, library: str) -> Iterator[None]:
    """Keeps a library's chatter off stdout, and its failures from being tracebacks."""
    try:
        with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
            yield
    except CkptscopeError:
        raise
    except ModuleNotFoundError as error:
        raise missing_package(f"{location} needs {error.name}", _PACKAGES[library]) from None
    except Exception as error:
        reason = clip(" ".join(f"{type(error).__name__}: {error}".split()), 300)
        hint = f"check the config, and that your {library} knows this model"
        raise UsageError(f"{library} can't build the model of {location}: {reason}", hint) from None


def _transformers_model(document: dict[str, Any], location: Location) -> Any:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    if document["model_type"] not in transformers.CONFIG_MAPPING:
        message = f"{location}: transformers has no {clip(document['model_type'])!r} model"
        raise UsageError(
            message, "remote code is never run; upgrade transformers, or name the weights"
        )
    config = transformers.CONFIG_MAPPING[document["model_type"]].from_dict(
        _architecture_only(document)
    )
    named = (getattr(transformers, str(name), None) for name in document.get("architectures") or ())
    classes = [
        item
        for item in named
        if isinstance(item, type) and issubclass(item, transformers.PreTrainedModel)
    ]
    build: Callable[..., Any] = classes[0] if classes else transformers.AutoModel.from_config
    with torch.device("meta"):
        model = build(config)
    dtype = getattr(config, "dtype", None)  # a model is built as float32, whatever the config says
    return model.to(dtype) if isinstance(dtype, torch.dtype) and dtype.is_floating_point else model


def _as_saved(model: Any) -> Any:
    """transformers 5 stacks experts in memory, and saves them one by one."""
    state = model.state_dict(keep_vars=True)
    if not any(".experts." in name for name in state) or not find_spec(
        "transformers.core_model_loading"
    ):
        return state
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, state)


def _architecture_only(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    kept = {
        key: _architecture_only(item)
        for key, item in value.items()
        if not _NOT_ARCHITECTURE.fullmatch(key)
    }
    return kept | {key: False for key in kept if key == "use_pretrained_backbone"}


def _mmpretrain_model(path: str, contents: Contents) -> Any:
    from mmengine import Config
    from mmpretrain import get_model

    config = Config.fromfile(os.fspath(path))
    parts = {key: config[key] for key in ("model", "data_preprocessor") if key in config}
    if "model" not in parts:
        raise UsageError(f"{path} describes no model", "name a config that has a `model` entry")
    contents.metadata |= bounded(config.to_dict(), path)
    model = get_model(Config(parts), device="cpu")  # the meta device fails
    contents.details["architecture"] = type(getattr(model, "backbone", model)).__name__
    return model


def _list_tensors(model: Any, state: dict[str, Any], contents: Contents) -> None:
    buffers = {id(buffer) for buffer in model.buffers()}
    storages: dict[int, Storage] = {}
    for name, value in state.items():
        if hasattr(value, "shape"):
            dtype_name = str(value.dtype).removeprefix("torch.")
            dtype = DTYPES.get(dtype_name) or DType(dtype_name)
            address = Address(contents.label, embedded=len(storages))
            storage = Storage(address, 0, dtype.bytes_for(value.numel()), encoding=Encoding.ABSENT)
            role = Role.BUFFER if id(value) in buffers else Role.WEIGHT
            contents.add(
                Tensor(
                    name,
                    dtype,
                    tuple(value.shape),
                    storages.setdefault(id(value), storage),
                    role=role,
                )
            )
