"""See what is in a model checkpoint, whether it is sound, and how it differs from another.

`__init__.pyi` lists the public names. Each is imported on first use, so that listing a file never
pays for NumPy.
"""

from functools import cache

__version__ = "0.3.0"


@cache
def _attached():
    import lazy_loader  # which a bare `ckptscope TARGET` has no time for

    return lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name):
    get, _, names = _attached()
    return names if name == "__all__" else get(name)


def __dir__():
    _, list_names, _ = _attached()
    return list_names()
