"""What a conversion is to do, from a preset and from flags."""

import re
from pathlib import Path
from typing import NamedTuple

from ckptscope.model.dtypes import DTYPES, DType, Kind
from ckptscope.model.errors import UsageError
from ckptscope.sources.session import Target
from ckptscope.userfiles.name_maps import Renames
from ckptscope.userfiles.presets import read_preset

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


class Rules(NamedTuple):
    names: Renames
    file: str = ""  # the preset that they came from
    source: str = ""
    output_dir: str = ""
    output_name: str = "model.safetensors"
    graphs: tuple[str, ...] = ()  # required files of a folder, in order
    initializers_only: bool = False
    recover_names: bool = True
    anonymous: tuple[str, ...] = ()  # a name with one of these needs an entry in `names`
    layout: str = "torch"
    scalars_as_vectors: bool = False
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    strip_prefix: tuple[str, ...] = ()
    dtype: DType | None = None
    dtypes: dict[str, DType] = {}  # noqa: RUF012
    metadata: dict[str, str] = {}  # noqa: RUF012


def read_rules(preset: Target | None) -> Rules:
    if preset is None:
        return Rules(Renames())
    table = read_preset(preset, Path(__file__).parent / "built_in/convert")
    layout, dtype = table.take("layout", str, "torch"), table.take("dtype", str, "")
    if layout not in ("torch", "stored"):
        raise table.mistake("layout", f"is {layout!r}", "make it torch or stored")
    dtypes = table.text_table("dtypes")
    for old, new in dtypes.items():
        if not _can_become(old, new):
            hint = "map a float type to a float type, or an integer or bool to a whole-byte integer"
            raise table.mistake(f"dtypes.{old}", f"can't become {new}", hint)
    rules = Rules(
        names=Renames(table.table("names").values, table.file),
        file=table.file,
        source=table.take("source", str, ""),
        output_dir=table.take("output_dir", str, ""),
        output_name=table.take("output_name", str, "model.safetensors"),
        graphs=tuple(table.texts("graphs")),
        initializers_only=table.take("initializers_only", bool, False),
        recover_names=table.take("recover_names", bool, True),
        anonymous=tuple(text.lower() for text in table.texts("anonymous")),
        layout=layout,
        scalars_as_vectors=table.take("scalars_as_vectors", bool, False),
        include=tuple(table.texts("include")),
        exclude=tuple(table.texts("exclude")),
        strip_prefix=tuple(table.texts("strip_prefix")),
        dtype=float_dtype(dtype) if dtype else None,
        dtypes={old: DTYPES[new] for old, new in dtypes.items()},
        metadata=table.text_table("metadata"),
    )
    table.finish()
    return rules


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


def parse_size(size: int | str) -> int:
    found = re.fullmatch(r"(\d+\.?\d*)\s*(?:([kmgt])(i)?)?b?", str(size).strip().lower())
    count = found and int(
        float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")
    )
    if not count:
        raise UsageError(f"{size} is not a size", "write it as 2GB, 500MiB or a number of bytes")
    return count
