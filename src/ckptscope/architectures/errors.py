"""The two ways in which a question about an architecture ends without a list of tensors."""


class NotKnownError(Exception):
    """The tables don't cover this model or this config. The message says why, as a clause."""


class RefusedError(Exception):
    """The loader would raise on this config. The message says why, as a clause."""
