"""Regular expressions that come from a config, and so may be slow on purpose or by mistake."""

from functools import lru_cache
from typing import Any

from ckptscope.core.errors import malformed
from ckptscope.core.formatting import clip

_PATIENCE_SECONDS = 0.2


def pattern_matches(pattern: str, text: str) -> bool:
    """As `re.match`. Raises DamageError for a pattern that is not valid or takes too long."""
    import regex

    try:
        return _compiled(pattern).match(text, timeout=_PATIENCE_SECONDS) is not None
    except (regex.error, TimeoutError, RecursionError, OverflowError):
        raise malformed(
            "the config", f"its pattern {clip(pattern, 60)!r} is not valid, or never ends"
        ) from None


@lru_cache(maxsize=50_000)  # regex's own cache holds 500, and a config may have one for each layer
def _compiled(pattern: str) -> Any:
    import regex

    return regex.compile(pattern)
