"""Fills in chat templates with minijinja, within bounds on work, time, memory and output."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ckptscope.model.tokenizer import worker_tasks
from ckptscope.sources.worker import Worker, WorkerError

_MOST_BYTES = 1 << 30
_MOST_SECONDS = 1.0  # a real template takes a few milliseconds
_VARIABLE = re.compile(r"[A-Za-z]\w*", re.ASCII)

# These are found again in the prompts, so no template's own words may hold them.
RULES = "Answer in one brief line."
QUESTION = "Which river runs through Kyoto?"
ANSWER = "The Kamo does."
FOLLOW_UP = "And through Prague?"


class Conversation(NamedTuple):
    """Plain text in turns.

    Attributes:
        label: What it is, for messages.
        turns: Each one's role and text.
        wants_answer: Whether the template is to add its generation prompt.
        extra: What is given besides: `tools`, an `image`, or nothing.
    """

    label: str
    turns: tuple[tuple[str, str], ...]
    wants_answer: bool = True
    extra: str = ""


_EXCHANGE = (("user", QUESTION), ("assistant", ANSWER))
ASKING = Conversation("a user's turn", (("user", QUESTION),))
ASKED = Conversation("a user's turn with no generation prompt", ASKING.turns, False)
ANSWERED = Conversation("a finished exchange", _EXCHANGE, False)
CONTINUED = Conversation("a second question", (*_EXCHANGE, ("user", FOLLOW_UP)))
_INSTRUCTED = Conversation("a system prompt", (("system", RULES), *ASKING.turns))
PLAIN = (ASKING, ANSWERED, CONTINUED, ASKED, _INSTRUCTED)  # whose texts hold no marker
CONVERSATIONS = (
    *PLAIN,
    Conversation("a system prompt and two questions", (("system", RULES), *CONTINUED.turns)),
    Conversation("a long conversation", (*_EXCHANGE * 8, ("user", " ".join([FOLLOW_UP] * 300)))),
    Conversation(
        "texts with white space around them",
        tuple((role, f" {text}\n") for role, text in CONTINUED.turns),
    ),
    Conversation(
        "an earlier answer with its reasoning",
        (
            *ASKING.turns,
            ("assistant", f"<think>\nIn Japan.\n</think>\n\n{ANSWER}"),
            ("user", FOLLOW_UP),
        ),
    ),
)
# Two templates are also compared on these, if either has the word for what they add.
WITH_EXTRAS = (
    Conversation("a turn with a tool on offer", ASKING.turns, extra="tools"),
    Conversation("a turn with an image", ASKING.turns, extra="image"),
)
_TOOL = {
    "type": "function",
    "function": {
        "name": "find_river",
        "description": "Name the river in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "Its name."}},
            "required": ["city"],
        },
    },
}


class Prompt(NamedTuple):
    """What a template makes of a conversation. One of the three is set.

    Attributes:
        text: The prompt.
        refusal: The template's own words, where it doesn't take such a conversation.
        failure: Why minijinja gave neither, as a clause. That shows no fault in the template.
    """

    text: str | None = None
    refusal: str | None = None
    failure: str | None = None

    def has(self, turn: str) -> bool:
        """Return whether a turn's text is in the prompt."""
        return self.text is not None and turn.strip() in self.text


class Rendered(NamedTuple):
    """A template's prompts, by conversation; and its syntax error, where Jinja2 sees one too."""

    prompts: Mapping[Conversation, Prompt]
    syntax_error: str | None = None


class Renderer:
    """Fills in templates as transformers would.

    Its process takes a moment to start, so it pays to make one before it is needed.
    """

    def __init__(self) -> None:
        self._worker = Worker(worker_tasks.__file__, "Rendering", _MOST_BYTES)

    def render(
        self,
        template: str,
        named_tokens: Mapping[str, str],
        conversations: Sequence[Conversation] = CONVERSATIONS,
    ) -> Rendered:
        """Fill in a template for each conversation.

        Args:
            template: Its Jinja text.
            named_tokens: The text of each special token, such as `bos_token`.
            conversations: Those to fill it in with.
        """
        tokens = {name: text for name, text in named_tokens.items() if _VARIABLE.fullmatch(name)}
        prompts = {}
        try:
            if error := self._ask("syntax_error", template):
                unparsed = Prompt(failure=f"it doesn't parse ({error})")
                return Rendered(dict.fromkeys(conversations, unparsed), error)
            for conversation in conversations:
                prompts[conversation] = self._prompt(template, tokens, conversation)
        except WorkerError as error:
            # It exceeded a bound, so the other conversations are not tried.
            stopped = Prompt(failure=f"minijinja {error}")
            return Rendered(dict.fromkeys(conversations, stopped) | prompts)
        return Rendered(prompts)

    def _prompt(
        self, template: str, tokens: Mapping[str, str], conversation: Conversation
    ) -> Prompt:
        variables: dict[str, object] = {**tokens, "tools": None, "documents": None}
        variables["add_generation_prompt"] = conversation.wants_answer
        if conversation.extra == "tools":
            variables["tools"] = [_TOOL]

        def filled_with(content_of: Callable[[str], object]) -> Prompt:
            turns = [
                {"role": role, "content": content_of(text)} for role, text in conversation.turns
            ]
            return Prompt(**self._ask("render", template, variables | {"messages": turns}))

        if conversation.extra == "image":
            return filled_with(lambda text: [{"type": "image"}, {"type": "text", "text": text}])
        _, last_text = conversation.turns[-1]
        prompt = filled_with(str)
        if not prompt.has(last_text):  # a vision model's template may take only a list of parts
            in_parts = filled_with(lambda text: [{"type": "text", "text": text}])
            if in_parts.has(last_text):
                return in_parts
        return prompt

    def _ask(self, task: str, *arguments: object) -> Any:
        return self._worker.ask(task, *arguments, most_seconds=_MOST_SECONDS)
