"""The errors raised when the tables don't cover a config, or its loader would refuse it."""


class NotKnownError(Exception):
    """The tables don't cover this model or this config. The message says why, as a clause."""


class RefusedError(Exception):
    """The loader would raise on this config. The message says why, as a clause."""


class FormulaError(RefusedError):
    """A formula failed, as the loader's own arithmetic would.

    Attributes:
        rests_on_undeclared: Whether it read a key that the class takes without declaring it.
    """

    def __init__(self, message: str, rests_on_undeclared: bool) -> None:
        super().__init__(message)
        self.rests_on_undeclared = rests_on_undeclared
