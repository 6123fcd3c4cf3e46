"""Records of one layout, read in bulk or one at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO
from typing import Any

import construct as c
import numpy as np

from tracekit.columns.arrow import Array, Int64s
from tracekit.formats.binary._gather import gather
from tracekit.formats.binary.layout import Field, fields_of


class MalformedError(Exception):
    """Bytes do not fit a layout. A reader turns this into a diagnostic or an `InputError`."""

    def __init__(self, cause: str, offset: int) -> None:
        super().__init__(cause, offset)
        self.cause = cause
        self.offset = offset


@dataclass(frozen=True)
class Records:
    """The records at `offsets` in `data`. `records["name"]` is that field of each, as a column."""

    layout: c.Struct
    data: Array
    offsets: Int64s

    def __getitem__(self, name: str) -> Array:
        return gather_field(self.data, self.offsets, fields_of(self.layout)[name])

    def __len__(self) -> int:
        return len(self.offsets)

    def columns(self, *names: str) -> list[Array]:
        """Read several fields in one pass over the records, which costs little more than one."""
        fields = fields_of(self.layout)
        return gather_fields(self.data, self.offsets, [fields[name] for name in names])


def gather_field(data: Array, offsets: Int64s, field: Field) -> Array:
    return gather_fields(data, offsets, [field])[0]


def gather_fields(data: Array, offsets: Int64s, fields: Sequence[Field]) -> list[Array]:
    """Read fields at each offset, in native byte order. One outside `data` reads as 0."""
    wanted = [(f.offset, f.size, np.empty(len(offsets) * f.size, np.uint8)) for f in fields]
    gather(data, np.ascontiguousarray(offsets, np.int64), wanted)
    return [
        _values(raw, field, len(offsets)) for field, (*_, raw) in zip(fields, wanted, strict=True)
    ]


def _values(raw: Array, field: Field, rows: int) -> Array:
    stored = field.dtype.base
    values = raw.view(stored).astype(stored.newbyteorder("="), copy=False)
    if field.bits is not None:
        values >>= field.shift
        values &= (1 << field.bits) - 1
    return values.reshape(rows, *field.dtype.shape)


def parse(
    layout: c.Construct, data: bytes | memoryview | BytesIO, what: str, offset: int = 0
) -> Any:
    """Parse one header or rare record. `what` and `offset` name it if it is malformed."""
    try:
        return layout.parse_stream(data) if isinstance(data, BytesIO) else layout.parse(data)
    except c.StreamError as error:
        raise MalformedError(f"{what} is cut short", offset) from error
    except (c.ConstructError, OverflowError, UnicodeError) as error:
        raise MalformedError(f"{what} is malformed", offset) from error
