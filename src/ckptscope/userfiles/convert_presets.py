"""The presets of `convert`, and the dtypes that a preset or a flag may cast to."""

from pathlib import Path
from typing import Any, Literal

from ckptscope.core.dtypes import DTYPES, DType, Kind
from ckptscope.core.errors import UsageError
from ckptscope.sources.session import Target
from ckptscope.sources.text import read_text
from ckptscope.userfiles.name_maps import EntryLines
from ckptscope.userfiles.presets import Table, Texts, find_preset, parse_preset
from ckptscope.userfiles.renames import Renames

_BUILT_IN = Path(__file__).parent / "built_in/convert"

_FLOAT_TARGETS = (
    "float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2",
    "float8_e5m2fnuz",
)  # fmt: skip
_NICKNAMES = {
    **dict.fromkeys(("fp64", "f64", "double"), "float64"),
    **dict.fromkeys(("fp32", "f32", "float"), "float32"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    "bf16": "bfloat16",
}


class ConvertPreset(Table, kw_only=True, frozen=True):
    """The settings of a conversion. docs/files.md describes them."""

    source: str = ""
    output_dir: str = ""
    output_name: str = "model.safetensors"
    graphs: Texts = []  # required files of a folder, in order
    initializers_only: bool = False
    recover_names: bool = True
    anonymous: Texts = []  # a name with one of these needs an entry in `names`
    layout: Literal["torch", "stored"] = "torch"
    scalars_as_vectors: bool = False
    include: Texts = []
    exclude: Texts = []
    strip_prefix: Texts = []
    dtype: str = ""
    dtypes: dict[str, str] = {}
    names: dict[str, Any] = {}
    metadata: dict[str, str] = {}

    def __post_init__(self) -> None:
        for old, new in self.dtypes.items():
            if not _can_cast(old, new):
                raise ValueError(
                    f"dtypes.{old} can't become {new}: a float type becomes a float type, "
                    "and an integer or bool a whole-byte integer"
                )


def read_convert_preset(name: Target | None) -> tuple[ConvertPreset, Renames]:
    """Read a preset's settings and its name map. With no name, return the defaults."""
    if name is None:
        return ConvertPreset(), Renames()
    location = find_preset(name, _BUILT_IN)
    text = read_text(location).text
    preset = parse_preset(text, ConvertPreset, location)
    return preset, Renames(preset.names, location, EntryLines(text).line_of)


def float_dtype(name: str) -> DType:
    """Return the float type that a user means by a name such as `bf16` or `torch.half`."""
    spelled = name.lower().removeprefix("torch.")
    spelled = _NICKNAMES.get(spelled, spelled)
    if spelled not in _FLOAT_TARGETS:
        raise UsageError(f"can't cast to {name}", f"choose among {', '.join(_FLOAT_TARGETS)}")
    return DTYPES[spelled]


def _can_cast(old: str, new: str) -> bool:
    if old not in DTYPES or new not in DTYPES:
        return False
    if DTYPES[old].kind is Kind.FLOAT:
        return new in _FLOAT_TARGETS
    if DTYPES[old].kind in (Kind.INT, Kind.UINT, Kind.BOOL):
        return DTYPES[new].kind in (Kind.INT, Kind.UINT) and DTYPES[new].bits >= 8
    return False
