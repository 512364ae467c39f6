"""Rules on a chat template: whether it parses, and fits the tokenizer and the stop tokens."""

import re
from collections.abc import Iterator
from itertools import islice

from ckptscope.checks import fixes
from ckptscope.checks.loading.generation import surely_generates
from ckptscope.checks.loading.loaders import Loader
from ckptscope.checks.subject import Subject, shared
from ckptscope.checks.tokenizer import early_renderer, tokenizer_files
from ckptscope.core.formatting import clip, plural, some_of
from ckptscope.core.rules import Failed, Passed, Result, Skipped, rule
from ckptscope.layouts.names import GENERATION_CONFIG
from ckptscope.model.generation import Stops, stops_of
from ckptscope.model.tokenizer import templates
from ckptscope.model.tokenizer.encoder import NotRebuiltError
from ckptscope.model.tokenizer.from_gguf import STOP_KEYS, GgufTokenizer
from ckptscope.model.tokenizer.markers import markers_in
from ckptscope.model.tokenizer.sentencepiece import TokenType
from ckptscope.model.tokenizer.templates import ANSWER, FOLLOW_UP, QUESTION, Conversation
from ckptscope.model.tokenizer.tokenizer import DEFAULT_TEMPLATE, MOST_TEMPLATES, Tokenizer

HEADING = "its chat template"
_NAMES_ASSISTANT = re.compile(r"assistant|model|chatbot|### response", re.IGNORECASE)


def _prompt(subject: Subject, conversation: Conversation) -> str:
    """Return the prompt for a conversation, which is empty if the template gave none."""
    return subject.model.tokenizer.rendered().prompts[conversation].text or ""


@shared
def markers_of(subject: Subject) -> list[str]:
    """Return each marker that the template writes into plain conversations, once."""
    prompts = (_prompt(subject, own) for own in templates.PLAIN)
    return list(dict.fromkeys(markers_in("\n".join(prompts), subject.model.tokenizer)))


@rule(
    "template-syntax",
    code="template-error",
    needs=tokenizer_files,
    when=lambda subject: subject.model.tokenizer.templates,
)
def template_syntax(subject: Subject) -> Iterator[Result]:
    """A chat template must parse in at least one of minijinja and Jinja2."""
    tokenizer = subject.model.tokenizer
    renderer = early_renderer(subject)
    for name in islice(tokenizer.templates, MOST_TEMPLATES):
        if error := tokenizer.rendered(name, renderer).syntax_error:
            which = "" if name == DEFAULT_TEMPLATE else f" {clip(name, 40)!r}"
            yield Failed(f"its chat template{which} doesn't parse ({error})")
        renderer = None  # it may have been stopped, if a template took too long
    yield Passed()


def _can_chat(subject: Subject) -> bool:
    tokenizer = subject.model.tokenizer
    lacks_tokenizer_type = isinstance(tokenizer, GgufTokenizer) and not tokenizer.kind
    return bool(tokenizer.templates) and not lacks_tokenizer_type


@rule("template-renders", needs=template_syntax, when=_can_chat)
def template_renders(subject: Subject) -> Iterator[Result]:
    """A chat template is checked only if minijinja can render it with a user's message."""
    if subject.model.tokenizer.chat_template is None:
        yield Skipped("its chat templates, since none of them is the default")
        return
    prompt = subject.model.tokenizer.rendered().prompts[templates.ASKING]
    if prompt.text is None:
        cause = prompt.failure or f"it refuses a user's turn ({prompt.refusal})"
        yield Skipped(f"its chat template, since {cause}")
    elif not prompt.has(QUESTION):
        yield Skipped("its chat template, since it leaves out the user's text")
    elif not subject.model.tokenizer.has_vocabulary:
        yield Skipped("its chat template's tokens, since its folder has no readable vocabulary")
    else:
        yield Passed()


@rule(
    "whole-markers",
    code="template-mismatch",
    remedy="use the model's own template, or add these tokens and train them",
    needs=template_renders,
)
def whole_markers(subject: Subject) -> Iterator[Result]:
    """Each marker that a chat template writes, such as an end of turn, should be a single token."""
    tokenizer = subject.model.tokenizer
    doubtful = [marker for marker in markers_of(subject) if marker not in tokenizer.whole_tokens]
    if absent := [marker for marker in doubtful if marker not in tokenizer.ids]:
        yield Failed(f"its chat template writes {some_of(absent)}, which the vocabulary lacks")
    try:
        split = _split_up([marker for marker in doubtful if marker in tokenizer.ids], tokenizer)
    except NotRebuiltError as error:
        yield Skipped(f"whether its template's markers stay whole, since {error}")
        return
    if split:
        yield Failed(
            f"its chat template writes {some_of(split)}, which the vocabulary has as ordinary "
            "tokens, so that a prompt gets them in pieces",
            remedy="mark them as special tokens; in a GGUF, as control tokens",
            fix=_marking_as_control(split, subject),
        )
    yield Passed("markers", heading=HEADING)


def _marking_as_control(tokens: list[str], subject: Subject) -> fixes.Fix:
    tokenizer = subject.model.tokenizer
    if not (isinstance(tokenizer, GgufTokenizer) and len(tokenizer.types) == len(tokenizer.tokens)):
        return None
    flags = fixes.token_types({tokenizer.ids[token]: TokenType.CONTROL for token in tokens})
    return fixes.edit_settings(subject.checkpoint, *flags)


def _split_up(tokens: list[str], tokenizer: Tokenizer) -> list[str]:
    """Return those of the vocabulary's tokens whose own text doesn't give them."""
    if not tokens:
        return []
    encoded = zip(tokens, tokenizer.encoder.encode(tokens), strict=True)
    return [token for token, ids in encoded if tokenizer.ids[token] not in ids]


@rule(
    "generation-prompt",
    code="template-mismatch",
    remedy="make the template open the assistant's turn when add_generation_prompt is true",
    needs=template_renders,
)
def generation_prompt(subject: Subject) -> Iterator[Result]:
    """A chat template should open the assistant's turn when `add_generation_prompt` is true."""
    asking, answered = _prompt(subject, templates.ASKING), _prompt(subject, templates.ANSWERED)
    if asking == _prompt(subject, templates.ASKED) and answered.startswith(asking):
        opening, has_answer, _ = answered.removeprefix(asking).partition(ANSWER)
        if has_answer and _NAMES_ASSISTANT.search(opening):
            yield Failed(
                f"its chat template has no generation prompt: it leaves out {clip(opening, 60)!r}, "
                "so the model may continue the user's turn"
            )
    yield Passed("generation prompt", heading=HEADING)


@rule(
    "single-bos",
    code="template-mismatch",
    remedy="let either the template or the tokenizer add the BOS, but not both",
    needs=template_renders,
)
def single_bos(subject: Subject) -> Iterator[Result]:
    """A chat prompt should not start with two BOS tokens."""
    tokenizer = subject.model.tokenizer
    bos = tokenizer.named_tokens.get("bos_token")
    prompt = _prompt(subject, templates.ASKING)
    if bos and re.match(rf"\s*({re.escape(bos)}\s*){{2}}", prompt):
        yield Failed(f"its chat template starts a prompt with the BOS, {clip(bos)}, twice")
    elif bos and _adds_bos(tokenizer) and prompt.startswith(bos) and prompt.count(bos) > 1:
        # Where a BOS starts only the prompt, as in Llama 3, the loaders add no second one.
        yield Failed(
            f"its tokenizer adds the BOS {clip(bos)}, with which its chat template opens each "
            "turn, so a prompt that is tokenized as text starts with two"
        )
    yield Passed("BOS", heading=HEADING)


def _adds_bos(tokenizer: Tokenizer) -> bool:
    return bool(tokenizer.frame.before or tokenizer.settings["add_bos_token"])


def _has_known_stops(subject: Subject) -> bool:
    """Return whether it generates text in a loader whose stop tokens are known."""
    model = subject.model
    if isinstance(model.tokenizer, GgufTokenizer):
        return model.tokenizer.has_vocabulary and bool(model.tokenizer.kind)
    is_for_transformers = subject.loader is Loader.TRANSFORMERS and not model.config_fault
    return is_for_transformers and not model.adapter and surely_generates(model.config)


def _needs_stop_token(subject: Subject) -> bool:
    if not _has_known_stops(subject):
        return False
    return bool(subject.model.tokenizer.chat_template or _named_end_tokens(subject))


@rule("has-stop-token", code="never-stops", needs=tokenizer_files, when=_needs_stop_token)
def has_stop_token(subject: Subject) -> Iterator[Result]:
    """A model that names an end token, or has a chat template, should have a stop token."""
    stops = stops_of(subject.model)
    if not (stops.ids or stops.texts):
        message = (
            f"{stops.source} has no stop token as eos_token_id, so only a length limit stops it"
        )
        if stops.source == GENERATION_CONFIG:
            message += "; transformers takes none from config.json or the tokenizer"
        fix = _stopping_at(_named_end_tokens(subject), stops, subject)
        yield Failed(message, remedy=f"set eos_token_id in {stops.source}", fix=fix)
    yield Passed()


def _named_end_tokens(subject: Subject) -> list[int]:
    """Return the end tokens that its config and its tokenizer name."""
    stated, tokenizer = subject.model.stated_settings, subject.model.tokenizer
    ids = stated.ids("eos_token_id") or stated.text.ids("eos_token_id")
    # The tokenizer of a model with several parts may be that of an encoder.
    if "eos_token_id" in tokenizer.special_ids and not stated.parts:
        ids.append(tokenizer.special_ids["eos_token_id"])
    return list(dict.fromkeys(ids))


def _stopping_at(ids: list[int], stops: Stops, subject: Subject) -> fixes.Fix:
    """Return the command that adds stop tokens, and keeps those that the model has."""
    if not ids:
        return None
    if stops.source != "llama.cpp":
        key = f"{stops.source.removesuffix('.json')}.eos_token_id"
        ids = [*sorted(stops.ids), *ids]
        flags = fixes.setting(key, ids if len(ids) > 1 else ids[0])
        return fixes.edit_settings(subject.checkpoint, *flags)
    for key in STOP_KEYS:
        if key not in subject.contents.metadata:
            return fixes.edit_settings(subject.checkpoint, *fixes.setting(key, ids[0]))
    return None


@rule("turn-end-stops", code="never-stops", needs=(template_renders, has_stop_token))
def turn_end_stops(subject: Subject) -> Iterator[Result]:
    """The token with which a chat template ends the assistant's turn should be a stop token."""
    tokenizer, stops = subject.model.tokenizer, stops_of(subject.model)
    _, _, at_end = _prompt(subject, templates.ANSWERED).partition(ANSWER)
    _, _, rest = _prompt(subject, templates.CONTINUED).partition(ANSWER)
    between_turns, _, _ = rest.partition(FOLLOW_UP)
    # Where nothing closes a turn, the model stops by opening the next.
    ends = markers_in(at_end, tokenizer) or markers_in(between_turns, tokenizer)[:1]

    has_stop_text = any(text in at_end + between_turns for text in stops.texts)
    if has_stop_text or any(tokenizer.ids.get(end) in stops.ids for end in ends):
        yield Passed("end of turn", heading=HEADING)
    elif ends:
        yield _never_stops(ends[0], stops, subject)
    else:
        yield Skipped("its end of turn, since its chat template writes no token there")


def _never_stops(end: str, stops: Stops, subject: Subject) -> Failed:
    tokenizer = subject.model.tokenizer

    def described(number: int) -> str:
        return f"{tokenizer.tokens.get(number, 'no token')} (id {number})"

    stop_tokens = some_of([described(number) for number in sorted(stops.ids)])
    only = f"{stops.source} has only {stop_tokens or plural(len(stops.texts), 'stop string')}"
    number = tokenizer.ids.get(end)
    if number is None:
        message = f"its chat template ends a turn with {clip(end)}, which is not a token; {only}"
        return Failed(message, remedy="use the model's own template")

    remedy = f"add {number} to eos_token_id in {stops.source}"
    if stops.source == "llama.cpp":
        remedy = f"set tokenizer.ggml.eos_token_id or eot_token_id to {number}"
    return Failed(
        f"its chat template ends a turn with {described(number)}, which isn't a stop token; {only}",
        remedy=f"{remedy}, unless this is a base model that won't chat",
        fix=_stopping_at([number], stops, subject),
    )
