"""What a conversion is to do, from a preset and from flags."""

from pathlib import Path
from typing import Any, Literal

from ckptscope.core.dtypes import DTYPES, DType, Kind
from ckptscope.core.errors import UsageError
from ckptscope.sources.local import LocalPath
from ckptscope.sources.session import Target
from ckptscope.sources.text import read_text
from ckptscope.userfiles.entry_lines import EntryLines
from ckptscope.userfiles.presets import Table, Texts, read_preset
from ckptscope.userfiles.renames import Renames

_CASTS = (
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
            if not _can_become(old, new):
                raise ValueError(
                    f"dtypes.{old} can't become {new}: a float type becomes a float type, "
                    "and an integer or bool a whole-byte integer"
                )


def read_convert_preset(preset: Target | None) -> tuple[ConvertPreset, Renames]:
    """The rules, and their `names` as a map."""
    if preset is None:
        return ConvertPreset(), Renames()
    rules, file = read_preset(preset, ConvertPreset, Path(__file__).parent / "built_in/convert")
    lines = EntryLines(read_text(LocalPath(file)).text)
    return rules, Renames(rules.names, file, lines.line_of)


def _can_become(old: str, new: str) -> bool:
    if old not in DTYPES or new not in DTYPES:
        return False
    if DTYPES[old].kind is Kind.FLOAT:
        return new in _CASTS
    integers = (Kind.INT, Kind.UINT)
    return (
        DTYPES[old].kind in (*integers, Kind.BOOL)
        and DTYPES[new].kind in integers
        and DTYPES[new].bits >= 8
    )


def float_dtype(name: str) -> DType:
    spelled = name.lower().removeprefix("torch.")
    spelled = _NICKNAMES.get(spelled, spelled)
    if spelled not in _CASTS:
        raise UsageError(f"can't cast to {name}", f"choose among {', '.join(_CASTS)}")
    return DTYPES[spelled]
