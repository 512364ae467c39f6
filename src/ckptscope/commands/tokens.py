"""`tokens`: shows the token ids that a model is fed for a text."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ckptscope.core.arguments import checked_arguments
from ckptscope.core.documents import Json, document
from ckptscope.core.errors import EmptyFolderError, UsageError
from ckptscope.core.formatting import clip
from ckptscope.core.showing import viewable
from ckptscope.layouts.companions import Companions
from ckptscope.layouts.model_files import TOKENIZER_FILES
from ckptscope.loading.opening import open_readable
from ckptscope.loading.targets import locate
from ckptscope.model.tokenizer import templates
from ckptscope.model.tokenizer.documents import Frame
from ckptscope.model.tokenizer.encoder import Encoder, NotRebuiltError
from ckptscope.model.tokenizer.from_files import FolderTokenizer
from ckptscope.model.tokenizer.tokenizer import Tokenizer
from ckptscope.sources.location import PathKind
from ckptscope.sources.session import Session, Target

SAMPLE_TEXT = "Hello, world! It's 2025."


@viewable
@dataclass(frozen=True)
class Tokens:
    """The result of `tokens`.

    Attributes:
        path: The folder or the file that holds the tokenizer.
        text: What was tokenized, after any template.
        ids: Its token ids.
        tokens: The token that each id stands for, as the vocabulary spells it.
        is_chat: Whether the text is a chat prompt.
        added: How many of the ids the tokenizer put before the text, and how many after it.
        ids_in_transformers: The ids that transformers 5 gives, if they are known to differ.
    """

    path: str
    text: str
    ids: list[int]
    tokens: list[str]
    is_chat: bool = False
    added: tuple[int, int] = (0, 0)
    ids_in_transformers: list[int] | None = None

    @property
    def ok(self) -> bool:
        """True, since a text that can't be tokenized raises."""
        return True

    def to_json(self) -> Json:
        """Return what `--json` prints."""
        return document(
            path=self.path,
            text=self.text,
            ids=self.ids,
            tokens=self.tokens,
            ids_in_transformers=self.ids_in_transformers,
        )


@checked_arguments
def tokens(
    target: Target = ".",
    text: str | None = None,
    *,
    chat: bool = False,
    no_special: bool = False,
    session: Session | None = None,
) -> Tokens:
    """Tokenize a text as a model's loader would.

    Args:
        target: A model's folder or any file in it, a folder with only a tokenizer, or a GGUF.
        text: The text to tokenize. By default it is a short sample.
        chat: First put the text in the chat template, as a user's turn with the generation prompt.
        no_special: Don't add BOS or EOS tokens. Those that the chat template writes are kept.
        session: The `Session` whose threads, messages and connections to use.

    Returns:
        The text that was tokenized, its token ids, and the token for each id.

    Raises:
        AccessError: The target or a file of its tokenizer can't be read.
        DamageError: One of those files is damaged.
        UsageError: The target has no tokenizer that ckptscope can run; or with `chat`, no chat
            template that it can fill in.
    """
    text = SAMPLE_TEXT if text is None else text
    _refuse_invalid_text(text)
    with _open_tokenizer(target, session or Session()) as (path, tokenizer):
        if not tokenizer.has_vocabulary:
            hint = "name a GGUF, or a folder with a tokenizer, such as a pipeline's tokenizer/"
            raise UsageError(f"{path} has no tokenizer that ckptscope reads", hint)
        if chat:
            text = chat_prompt(path, tokenizer, text)
        try:
            (ids,) = tokenizer.encoder.encode([text])
            by_class = _ids_by_class(tokenizer, text)
        except NotRebuiltError as error:
            hint = "use its own loader; transformers can save a tokenizer.json for most"
            raise UsageError(f"the tokenizer of {path} can't be rebuilt: {error}", hint) from None

    before, after = tokenizer.frame_of_prompt(ids) if chat else tokenizer.frame
    if no_special:
        before, after = Frame()
    ids_in_transformers = None
    if by_class is not None and by_class != ids:
        ids_in_transformers = [*before, *by_class, *after]
    ids = [*before, *ids, *after]
    pieces = [tokenizer.tokens.get(number, "") for number in ids]
    return Tokens(path, text, ids, pieces, chat, (len(before), len(after)), ids_in_transformers)


def _refuse_invalid_text(text: str) -> None:
    try:
        str.encode(text)
    except (TypeError, UnicodeEncodeError):
        raise UsageError("the text is not valid Unicode", "give it in UTF-8") from None


@contextmanager
def _open_tokenizer(target: Target, session: Session) -> Iterator[tuple[str, Tokenizer]]:
    """Open a target's tokenizer. One in a folder's own files needs no weights beside it."""
    location, kind = locate(target, session)
    if kind is PathKind.FOLDER or location.name in (*TOKENIZER_FILES, "config.json"):
        file = location.child("config.json") if kind is PathKind.FOLDER else location
        files = Companions(file)
        in_folder = FolderTokenizer(files, str(files.config().get("model_type", "")))
        if in_folder.has_vocabulary or kind is PathKind.FILE or not location.listable:
            yield str(location), in_folder
            return
    try:
        checkpoint = open_readable(target, {"session": session, "seek_companions": True})
    except EmptyFolderError:
        raise UsageError(f"{location} holds no tokenizer and no model", "check the path") from None
    with checkpoint:
        if checkpoint.contents.partial and checkpoint.model.convention.is_self_describing:
            checkpoint.refuse_damage()  # its tokenizer's keys may be among what is lost
        yield checkpoint.manifest.path, checkpoint.model.tokenizer


def chat_prompt(path: str, tokenizer: Tokenizer, text: str) -> str:
    """Return a text in a user's turn of the chat template, with the generation prompt.

    Raises:
        UsageError: The model at `path` has no template, or one that can't be filled in here.
    """
    template = tokenizer.chat_template
    if template is None:
        raise UsageError(f"{path} has no chat template", "leave out --chat")
    asking = templates.ASKING._replace(turns=(("user", text),))
    prompt = templates.Renderer().render(template, tokenizer.named_tokens, [asking]).prompts[asking]
    if prompt.text is not None:
        return prompt.text
    cause = prompt.failure or f"it refuses a user's turn ({clip(prompt.refusal or '')})"
    hint = "fill it in with the model's own loader, and pass the prompt with --no-special"
    raise UsageError(f"the chat template of {path} was not filled in: {cause}", hint)


def _ids_by_class(tokenizer: Tokenizer, text: str) -> list[int] | None:
    """Return the ids that transformers 5 gives, where it replaces the steps in the file."""
    if not isinstance(tokenizer, FolderTokenizer) or not tokenizer.is_overridden_by_class:
        return None
    (ids,) = Encoder(tokenizer.document | tokenizer.config.steps_of_class).encode([text])
    return ids
