"""What a user asks of `plan` or `convert`, and reading it as they type it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Literal, NamedTuple

from ..errors import OrcaError
from ..formats.quant import AFFINE, BITS, FLOAT_MODES, GROUP_SIZES
from ..rounding.methods import Rounding
from .inventory import Choices
from .macs import MACS, Mac
from .policy import Policy

OneOrMore = int | str | Iterable[int | str]

MAX_CONTEXT = 100_000_000
_SIZE = re.compile(r"(?P<number>\d{1,18}(\.\d{0,12})?) *((?P<prefix>[KMGT])(?P<binary>I?)B?|B|BYTES)?")
_POWERS = {None: 0, "K": 1, "M": 2, "G": 3, "T": 4}
_CONTEXT = re.compile(r"(?P<number>\d{1,9}) *(?P<prefix>[KM]?)")
_DTYPES: dict[str, Literal["F16", "BF16"]] = {
    "float16": "F16",
    "fp16": "F16",
    "f16": "F16",
    "bfloat16": "BF16",
    "bf16": "BF16",
}


class Size(NamedTuple):
    nbytes: int
    name: str  # Of the build that is made for it.


@dataclass(frozen=True)
class Request:
    """The arguments of `orcasaq.plan`, which explains each. Making one refuses those that can't go together."""

    source: str | Path
    bits: OneOrMore | None = None
    policy: str | Path | Policy | None = None
    rounding: Rounding = Rounding.SEARCH
    mac: OneOrMore | None = None
    target_size: OneOrMore | None = None
    context: int | str | None = None
    group_size: int | None = None
    mode: str | None = None
    dtype: str | None = None
    mtp: bool = True
    family: str | Path | None = None
    revision: str | None = None

    def __post_init__(self) -> None:
        if self.bits is not None and self.is_sized:
            raise OrcaError("give either bits, or a Mac or a target size, not both")
        if self.group_size not in (None, *GROUP_SIZES) and self.mode not in FLOAT_MODES:
            raise OrcaError(f"the group size must be one of {_listed(GROUP_SIZES)}, not {self.group_size}")
        if self.mode not in (None, AFFINE, *FLOAT_MODES):
            raise OrcaError(f"mode must be one of {_listed([AFFINE, *FLOAT_MODES])}, not {self.mode}")
        bases = self.bases()
        if self.mode in FLOAT_MODES:
            self._check_float_mode(self.mode, bases)

    @property
    def is_sized(self) -> bool:
        return self.mac is not None or self.target_size is not None

    def bases(self) -> list[int]:
        """Empty if none were given."""
        if self.bits is None:
            return []
        given = _items(self.bits, separators=", ")
        if not given or not set(given).issubset(map(str, BITS)):
            raise OrcaError(f"bits must be one or more of {_listed(BITS)}, not {self.bits!r}")
        return list(dict.fromkeys(map(int, given)))

    def macs(self) -> list[Mac]:
        if self.mac is None:
            return []
        by_memory = {str(mac.memory_gb): mac for mac in MACS}
        given = _items(" ".join(_items(self.mac, separators=",")).upper().replace("GB", " "), separators=" ")
        if not given or not set(given).issubset(by_memory):
            raise OrcaError(f"a Mac has {_listed(by_memory)} GB, not {self.mac!r}. --target-size takes any size")
        return [by_memory[item] for item in dict.fromkeys(given)]

    def sizes(self) -> list[Size]:
        if self.target_size is None:
            return []
        given = _items(self.target_size, separators=",") or [""]
        if len(given) > 1 and isinstance(self.target_size, str) and any(map(str.isdecimal, given)):
            raise OrcaError(f"{self.target_size!r} is not a list of sizes such as 96GB,1.5TB: give each its unit")
        return list(dict.fromkeys(map(parse_size, given)))

    def context_tokens(self) -> int | None:
        if self.context is None:
            return None
        match = _CONTEXT.fullmatch(str(self.context).strip().upper())
        tokens = int(match["number"]) * 1024 ** _POWERS[match["prefix"] or None] if match else 0
        if not 0 < tokens <= MAX_CONTEXT:
            raise OrcaError(f"the context must be 1 to {MAX_CONTEXT:,} tokens, as 32768 or 32k, not {self.context!r}")
        return tokens

    def choices(self) -> Choices:
        if self.dtype is not None and self.dtype.lower() not in _DTYPES:
            raise OrcaError(f"dtype must be float16 or bfloat16, not {self.dtype}")
        return Choices(_DTYPES[self.dtype.lower()] if self.dtype else None, self.mtp)

    def _check_float_mode(self, mode: str, bases: list[int]) -> None:
        fixed = FLOAT_MODES[mode]
        other_bits = bases not in ([], [fixed.bits])
        if self.is_sized or other_bits or self.group_size not in (None, fixed.group_size):
            raise OrcaError(
                f"{mode} always has {fixed.bits} bits in groups of {fixed.group_size}, "
                "so it takes no other width or group size, and no Mac or target size"
            )


def parse_size(size: str | int) -> Size:
    """From bytes, 96GB, 1.5 TB or 90GiB. GB is decimal, as the Hub and Finder count."""
    match = _SIZE.fullmatch(str(size).strip().upper())
    if not match:
        raise OrcaError(f"{size!r} is not a size such as 96GB or 90GiB")
    number = Decimal(match["number"])
    thousand = 1024 if match["binary"] else 1000
    unit = f"{match['prefix']}{match['binary'].lower()}B" if match["prefix"] else "bytes"
    return Size(int(number * thousand ** _POWERS[match["prefix"]]), f"{number.normalize():f}{unit}")


def _items(given: OneOrMore, separators: str) -> list[str]:
    if isinstance(given, str):
        given = re.split(f"[{separators}]", given)
    elif not isinstance(given, Iterable):
        given = [given]
    items = [str(item).strip() for item in given]
    return list(filter(None, items))


def _listed(values: Iterable[object]) -> str:
    return ", ".join(map(str, values))
