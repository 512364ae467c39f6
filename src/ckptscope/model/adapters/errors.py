"""The two ways in which applying an update to a base stops."""


class UnmergeableError(Exception):
    """The adapter may fit, but we can't be sure of the model that it makes."""


class ShapeError(Exception):
    """An update doesn't fit its module. The message follows the module's name."""
