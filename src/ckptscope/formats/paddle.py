"""Declares the Paddle format. Its files are plain pickles, which PyTorch's reader tells apart."""

from ckptscope.formats.declaration import Format

FORMAT = Format("paddle", (".pdparams", ".pdopt"), holds_trainer_state=True)
