"""Rules on whether a loader would find a checkpoint's weights, and could read their file."""

from collections.abc import Iterator

from ckptscope.checks import fixes
from ckptscope.checks.loading.answer import with_refusals
from ckptscope.checks.loading.choice import (
    TORCH_FORMATS,
    entry_name,
    names_in_folder,
    own_names,
    readable_config,
    taken_in_its_place,
    why_for_another_library,
)
from ckptscope.checks.loading.loaders import (
    CONFIG_FILES,
    WEIGHTS_SETTING,
    Loader,
    file_taken,
    is_shard_for,
    names_sought,
    usual_name,
    variant_of,
)
from ckptscope.checks.subject import Subject
from ckptscope.core.errors import DamageError
from ckptscope.core.findings import Finding
from ckptscope.core.formatting import clip
from ckptscope.core.rules import Failed, Passed, Result, Undecided, rule
from ckptscope.layouts.discovery import claims_to_be_weights
from ckptscope.layouts.names import CONFIG, TRAINER_STATE

_EXTENSIONS = {"safetensors": ".safetensors", "pytorch": ".bin"}
_CONTAINERS_OF_TORCH_SAVE = (None, "zip", "legacy stream")
_NEWEST_SAFE_PROTOCOL = 3  # that torch.load(weights_only=True) reads


def config_damage(subject: Subject) -> Finding | None:
    """Return why the loader's own config can't be parsed, if it can't."""
    if subject.loader not in CONFIG_FILES:
        return None
    try:
        subject.checkpoint.companions.json(CONFIG_FILES[subject.loader])
    except DamageError as error:
        return error.finding
    return None


@rule("config-parses", code="invalid-config", when=lambda subject: subject.loader, loading=True)
def config_parses(subject: Subject) -> Iterator[Result]:
    """The loader's config must be a JSON object in plain UTF-8."""
    if damage := config_damage(subject):
        yield as_config_fault(damage, config_parses.id)
    yield Passed()


def as_config_fault(damage: Finding, rule_id: str) -> Finding:
    """Return what a reader found wrong with a config as a fault that stops the loader."""
    if damage.code == "malformed":
        damage = damage._replace(code="invalid-config", rule=rule_id)
    return damage._replace(stops_loading=damage.code != "limit-exceeded")


@rule("loader-format", code="loader-refuses", needs=config_parses, loading=True)
def loader_format(subject: Subject) -> Iterator[Result]:
    """A checkpoint must be of a format that its loader reads, and not packed in an archive."""
    loader, contents = subject.loader, subject.contents
    is_gguf = contents.format == "gguf"
    if not subject.checkpoint.format.has_values:
        yield Undecided("it is a config, without weights")
    elif "ranks" in contents.details:
        message = f"it is a save by several ranks, which {loader} doesn't put together"
        yield Failed(message, remedy="`ckptscope convert` it into a folder, with --config")
    elif member := contents.details.get("member"):
        yield _unpacking_fault(subject, member)
    elif loader is Loader.LLAMA_CPP:
        if not is_gguf:
            message = f"its format is {contents.format}, and llama.cpp reads only GGUF"
            yield Failed(message, remedy="convert it with llama.cpp's convert_hf_to_gguf.py")
    elif is_gguf and loader is not Loader.PEFT:
        yield Undecided(f"{loader} converts a GGUF as it loads it, and that is not checked")
    elif contents.format not in TORCH_FORMATS:
        message = f"its format is {contents.format}, and {loader} reads safetensors and PyTorch"
        yield Failed(message, remedy="`ckptscope convert` writes safetensors")
    elif pickling := _refused_pickling(subject):
        message = f"it is {pickling}, which torch.load(weights_only=True) refuses"
        yield Failed(message, remedy="`ckptscope convert` writes safetensors")
    yield Passed()


def _unpacking_fault(subject: Subject, member: str) -> Result:
    """Return the fault that a checkpoint lies in an archive: the reader's own, if it gave one."""
    for reported in with_refusals(subject.checkpoint.manifest):
        if reported.code == "loader-refuses":
            return reported
    message = f"it is an archive around {clip(member)}, which {subject.loader} doesn't unpack"
    return Failed(message, remedy="unpack it")


def _refused_pickling(subject: Subject) -> str | None:
    """Return what a PyTorch file is, if it is not as `torch.save` writes it by default."""
    contents = subject.contents
    container = contents.details.get("container")
    if container not in _CONTAINERS_OF_TORCH_SAVE:
        return f"saved as {container}"
    if contents.pickle_protocol > _NEWEST_SAFE_PROTOCOL:
        return f"pickled with protocol {contents.pickle_protocol}"
    if container == "zip" and not contents.pickle_protocol:  # these two don't state theirs
        return "pickled with protocol 0 or 1"
    return None


@rule(
    "loader-config",
    code="missing-file",
    other_codes=("invalid-config", "loader-refuses"),
    needs=loader_format,
    loading=True,
)
def loader_config(subject: Subject) -> Iterator[Result]:
    """With `--for`, a checkpoint must be a model, and have that loader's config in its folder."""
    loader = subject.loader
    if loader is subject.choice.loader or loader not in CONFIG_FILES:
        yield Passed()
        return
    config = CONFIG_FILES[loader]
    companions = subject.checkpoint.companions
    has_config = companions.has(config)
    if TRAINER_STATE.fullmatch(subject.file_name):
        message = "it is a trainer's state, not a model"
        yield Failed(message, code="loader-refuses", remedy="name the model's weights")
    elif subject.model.adapter and loader is not Loader.PEFT:
        yield Undecided("it is an adapter, which is checked with --for peft and --base")
    elif config in companions.forbidden:
        yield Undecided(f"the server refuses access to {config}, if it has one")
    elif loader is Loader.DIFFUSERS and not has_config:
        yield Undecided(f"it has no {config}, and what from_single_file takes is not checked")
    elif not has_config:
        yield Failed(f"its folder has no {config}, and {loader} needs one")
    elif reason := why_for_another_library(subject.checkpoint):
        yield Undecided(reason)
    elif subject.choice.loader and loader is not Loader.PEFT:
        message = f"its {config} is for {subject.choice.loader}, and not for {loader}"
        yield Failed(message, code="invalid-config", remedy=f"load it with {subject.choice.loader}")
    elif taken := taken_in_its_place(subject.checkpoint, loader):
        yield Undecided(f"{loader} takes {taken} from this folder")
    yield Passed()


@rule(
    "weights-name",
    code="missing-file",
    other_codes=("loader-refuses", "invalid-config"),
    needs=loader_config,
    loading=True,
)
def weights_name(subject: Subject) -> Iterator[Result]:
    """The weights must have a name that their loader looks for, and the format that it implies."""
    loader = subject.loader
    if loader not in CONFIG_FILES:
        yield Passed()
        return
    name = entry_name(subject.checkpoint)
    config = readable_config(subject.checkpoint)
    file_format = subject.contents.format or ""
    sought = names_sought(loader, config, variant_of(name))
    right_name = usual_name(loader, _EXTENSIONS[file_format])
    if subject.contents.has_index:
        right_name += ".index.json"
    remedy = f"rename it to {right_name}"

    is_usual = sought == names_sought(loader, {}, variant_of(name))
    if name not in sought and not is_usual:
        stated = f"{CONFIG} names {clip(sought[0])} as the weights ({WEIGHTS_SETTING})"
        yield Failed(f"{stated}, and that file is absent", remedy="correct or remove that key")
    elif not is_usual and ".safetensors" not in name:
        message = (
            f"{CONFIG} names {name} as the weights ({WEIGHTS_SETTING}), which must be safetensors"
        )
        yield Failed(message, code="invalid-config", remedy="remove that key")
    elif name not in sought and not is_shard_for(loader, name):  # `index-present` reports those
        fix = _renaming(subject, name, right_name)
        if "shards" in subject.contents.details and not subject.contents.has_index:
            remedy = "`ckptscope convert` the shards into a new folder"
            fix = fixes.convert_folder(subject.checkpoint)
        message = f"{loader} doesn't look for weights under the name {name}"
        yield Failed(message, remedy=remedy, fix=fix)
    elif (".safetensors" in name) != (file_format == "safetensors"):
        message = f"its format is {file_format}, and {loader} goes by its name"
        fix = _renaming(subject, name, right_name)
        yield Failed(message, code="loader-refuses", remedy=remedy, fix=fix)
    yield Passed()


def _renaming(subject: Subject, name: str, right_name: str) -> fixes.Fix:
    """Return the command that renames the weights, unless other files may be the ones meant."""
    others = names_in_folder(subject.checkpoint) - set(own_names(subject.checkpoint))
    if right_name in others or any(map(claims_to_be_weights, others)):
        return None
    return fixes.edit_settings(subject.checkpoint, "--rename", name, right_name)


@rule("index-usable", code="loader-refuses", needs=weights_name, loading=True)
def index_usable(subject: Subject) -> Iterator[Result]:
    """An index that the loader takes must have a `metadata` entry."""
    if not subject.contents.has_index or subject.loader not in CONFIG_FILES:
        yield Passed()
        return
    index, *shards = own_names(subject.checkpoint)
    config = readable_config(subject.checkpoint)
    taken = file_taken(subject.loader, [index, *shards], config, variant_of(index))
    if taken in shards:
        if len(shards) > 1:
            yield Undecided(f"{subject.loader} takes {taken} alone, and not the other shards")
    elif subject.loader is Loader.DIFFUSERS and ".bin.index" in index:
        yield Undecided("diffusers takes .bin shards only with use_safetensors=False")
    elif not subject.contents.index_has_metadata:
        message = f"{index} has no `metadata` entry, so {subject.loader} raises a KeyError"
        yield Failed(message, remedy='add "metadata": {} to it')
    yield Passed()


@rule(
    "bare-weights",
    code="missing-weights",
    remedy="`ckptscope convert` writes the weights at the top level",
    needs=index_usable,
    loading=True,
)
def bare_weights(subject: Subject) -> Iterator[Result]:
    """The weights must be at the top level of the file, not under a key such as `state_dict`."""
    if entry := subject.model.weights_entry:
        yield Failed(
            f"its weights are nested under `{clip(entry)}`, where {subject.loader} doesn't look"
        )
    yield Passed()
