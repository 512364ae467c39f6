"""Regular expressions that come from a config, and so may be slow on purpose or by mistake."""

from ckptscope.model.errors import malformed
from ckptscope.model.words import clip

_PATIENCE_SECONDS = 0.2


def pattern_matches(pattern: str, text: str) -> bool:
    """As `re.match`. Raises DamageError for a pattern that is not valid or takes too long."""
    import regex

    try:
        return regex.match(pattern, text, timeout=_PATIENCE_SECONDS) is not None
    except (regex.error, TimeoutError, RecursionError, OverflowError):
        raise malformed(
            "the config", f"its pattern {clip(pattern, 60)!r} is not valid, or never ends"
        ) from None
