"""Where each field of a fixed-size `construct` layout lies, and how NumPy reads it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import construct as c
import numpy as np
from construct.lib import bytes2bits, swapbytes


@dataclass(frozen=True)
class Field:
    """A value of `dtype` at `offset`. A bit field is `bits` wide, `shift` from its low end."""

    offset: int
    dtype: np.dtype[Any]
    shift: int = 0
    bits: int | None = None

    @property
    def size(self) -> int:
        return self.dtype.itemsize


@lru_cache(maxsize=1024)
def fields_of(layout: c.Struct) -> dict[str, Field]:
    """Locate every named field. Members of nested structs are listed under their own names.

    Understands integers, floats, `Bytes`, `Array`, `Padding`, adapters such as `Enum` (which give
    the raw number), and `BitStruct` of 1, 2, 4 or 8 bytes, also inside `ByteSwapped`.
    """
    return dict(_locate(layout, 0))


def offset_of(layout: c.Struct, name: str) -> int:
    return fields_of(layout)[name].offset


@lru_cache(maxsize=1024)
def size_of(layout: c.Construct) -> int:
    return int(layout.sizeof())


@lru_cache(maxsize=1024)
def in_byte_order(layout: c.Construct, big_endian: bool) -> c.Construct:
    """Return a layout written with little-endian numbers, as a file of either order holds it."""
    if not big_endian:
        return layout
    if isinstance(layout, c.FormatField):
        return c.FormatField(">", layout.fmtstr[1])
    if isinstance(layout, c.Transformed) and layout.decodefunc is swapbytes:
        return layout.subcon
    # `copy.copy` would share the name index of a Struct's members with the original.
    if isinstance(layout, c.Struct):
        return c.Struct(*(in_byte_order(member, True) for member in layout.subcons))
    swapped = object.__new__(type(layout))
    for name, part in vars(layout).items():
        vars(swapped)[name] = in_byte_order(part, True) if isinstance(part, c.Construct) else part
    return swapped


def _locate(layout: c.Construct, offset: int, name: str = "") -> Iterator[tuple[str, Field]]:
    if isinstance(layout, c.Renamed):
        yield from _locate(layout.subcon, offset, layout.name or name)
    elif isinstance(layout, c.Struct):
        for member in layout.subcons:
            yield from _locate(member, offset)
            offset += member.sizeof()
    elif isinstance(layout, c.Transformed) and layout.decodefunc is swapbytes:
        yield from _locate_bits(layout.subcon, offset, "<")
    elif isinstance(layout, c.Transformed) and layout.decodefunc is bytes2bits:
        yield from _locate_bits(layout, offset, ">")
    elif name:
        yield name, Field(offset, _dtype(layout))


def _locate_bits(layout: c.Transformed, offset: int, order: str) -> Iterator[tuple[str, Field]]:
    word = np.dtype(f"{order}u{layout.sizeof()}")
    shift = 8 * word.itemsize
    for member in layout.subcon.subcons:
        shift -= member.sizeof()
        if member.name:
            yield member.name, Field(offset, word, shift, member.sizeof())


def _dtype(layout: c.Construct) -> np.dtype[Any]:
    if isinstance(layout, c.FormatField):
        order, code = layout.fmtstr
        kind = "f" if code in "efd" else "i" if code.islower() else "u"
        return np.dtype(f"{order}{kind}{layout.length}")
    if isinstance(layout, c.Array):
        return np.dtype((_dtype(layout.subcon), (layout.count,)))
    if isinstance(layout, c.Adapter | c.Const | c.Renamed):
        return _dtype(layout.subcon)
    return np.dtype((np.uint8, (layout.sizeof(),)))
