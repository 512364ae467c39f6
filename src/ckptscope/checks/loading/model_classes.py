"""Rules that check a config and its tensors against the class that its library builds."""

from collections.abc import Iterator, Sequence

from ckptscope.architectures.architecture import Shapes
from ckptscope.architectures.lookup import library_of
from ckptscope.architectures.opinions import Opinion, opinion_on
from ckptscope.checks import fixes
from ckptscope.checks.loading.choice import entry_name
from ckptscope.checks.loading.configs import OWN_CODE, class_in_index, ready_to_load
from ckptscope.checks.loading.diagnosis import Diagnosis
from ckptscope.checks.loading.loaders import LIBRARIES, proviso_for, variant_of
from ckptscope.checks.loading.quantization.placing import in_float_layout
from ckptscope.checks.loading.sentence_transformers import is_sentence_transformer
from ckptscope.checks.subject import Subject, shared
from ckptscope.core.rules import Failed, JudgedBy, Loads, Passed, Result, Skipped, Undecided, rule
from ckptscope.layouts.names import CONFIG
from ckptscope.model.settings.config import names_library_class


def _has_class(subject: Subject) -> bool:
    return subject.loader in LIBRARIES


@shared
def stored_shapes(subject: Subject) -> Shapes:
    """Return each weight's shape. A quantized one has the name and the shape of its floats."""
    return in_float_layout(subject, subject.model.weight_shapes)


@shared
def opinion_of(subject: Subject) -> Opinion:
    """Return what the loader makes of a model's config and tensors."""
    config = subject.model.config
    library = library_of(config)
    if library is None or library != subject.loader:
        return Opinion("", doubt=f"its {CONFIG} names no class of {subject.loader}")
    opinion = opinion_on(library, config, stored_shapes(subject), is_sentence_transformer(subject))
    if _fits(opinion):
        return opinion
    if not names_library_class(config):  # then it was not made for the library's own class
        return Opinion("", doubt=OWN_CODE)
    if named := class_in_index(subject):  # which diffusers builds, whatever the config names
        renamed = {"_class_name": named} if library == "diffusers" else {"architectures": [named]}
        other = opinion_on(library, {**config, **renamed}, stored_shapes(subject), False)
        if _fits(other):
            return other
    return opinion


def _fits(opinion: Opinion) -> bool:
    return opinion.fit is not None and not opinion.fit.is_faulty


@rule("config-accepted", code="invalid-config", when=_has_class, needs=ready_to_load, loading=True)
def config_accepted(subject: Subject) -> Iterator[Result]:
    """The loader must be able to build a model from the config."""
    opinion = opinion_of(subject)
    if opinion.judge is None and opinion.refusal:
        yield Failed(f"{CONFIG} is refused: {opinion.refusal}")
    elif opinion.judge is None:
        yield from _doubts(opinion, subject)
    yield JudgedBy(opinion.release)


@shared
def _diagnosis_of(subject: Subject) -> Diagnosis | None:
    """Return the faults of a model's tensors, if those could be checked against its class."""
    opinion = opinion_of(subject)
    if not (opinion.judge and opinion.fit) or opinion.doubt or subject.model.quantization.unknown:
        return None
    return Diagnosis(subject.model, opinion.judge, stored_shapes(subject), opinion.fit)


@rule("own-names", code="missing-weights", needs=config_accepted, loading=True)
def own_names(subject: Subject) -> Iterator[Result]:
    """Tensor names must have no prefix or wrapper that keeps the loader from finding them."""
    if diagnosis := _diagnosis_of(subject):
        for fault in diagnosis.renamings:
            fault.fix = _without_prefixes(diagnosis.only_prefixes, subject)
            yield fault
    yield Passed()


def _without_prefixes(prefixes: Sequence[str], subject: Subject) -> fixes.Fix:
    folder = subject.checkpoint.companions.folder
    if not (prefixes and folder):
        return None
    flags = [flag for prefix in prefixes for flag in ("--strip-prefix", prefix)]
    # Where only some names lose a prefix, the config comes along only on request.
    if not all(name.startswith(prefixes[0]) for name in subject.model.weight_shapes):
        flags += ["--config", fixes.as_argument(folder)]
    return fixes.convert_folder(subject.checkpoint, *flags)


@rule(
    "tensors-fit",
    code="missing-weights",
    other_codes=("config-mismatch", "unused-weights"),
    needs=config_accepted,
    loading=True,
)
def tensors_fit(subject: Subject) -> Iterator[Result]:
    """The weights must include every tensor that the config's class needs, in the right shape."""
    opinion = opinion_of(subject)
    if diagnosis := _diagnosis_of(subject):
        yield from diagnosis.results()
        what = f"the name and shape of each tensor, against {diagnosis.class_name}"
        proviso = proviso_for(variant_of(entry_name(subject.checkpoint)))
        evidence = "" if diagnosis.renamings else what
        yield Loads(opinion.release, diagnosis.class_name, evidence, proviso)
    elif unknown := subject.model.quantization.unknown:
        yield Undecided(f"ckptscope doesn't know which tensors {unknown} stores")
    elif opinion.refusal:
        yield Failed(opinion.refusal, code="config-mismatch")
    else:
        yield from _doubts(opinion, subject)


def has_accepted_config(subject: Subject) -> bool:
    """Return whether the loader is known to build a model of the config."""
    is_readable = not (subject.model.config_fault or subject.contents.partial)
    return _has_class(subject) and is_readable and opinion_of(subject).judge is not None


def is_checked_against_class(subject: Subject) -> bool:
    """Return whether the rules here can judge a model's tensors."""
    return has_accepted_config(subject) and _diagnosis_of(subject) is not None


def _doubts(opinion: Opinion, subject: Subject) -> Iterator[Skipped]:
    yield Undecided(opinion.doubt)
    if opinion.could_ask:
        remedy = f"with the `{subject.loader}` extra installed, that library is asked"
        yield Skipped("its tensors against its class, which the tables don't cover", remedy=remedy)
