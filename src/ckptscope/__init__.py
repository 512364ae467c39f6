"""See what is in a model checkpoint, whether it is sound, and how it differs from another.

`__init__.pyi` lists the public names. Each is imported on first use, so that listing a file never
pays for NumPy.
"""

import lazy_loader

__version__ = "0.2.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
