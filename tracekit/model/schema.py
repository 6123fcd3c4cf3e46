"""How a table is declared: its columns, their types and their meaning."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cached_property

import pyarrow as pa

from tracekit.columns.arrow import TEXT as TEXT
from tracekit.errors import TracekitError

BOOL = pa.bool_()
INT8 = pa.int8()
INT16 = pa.int16()
INT32 = pa.int32()
INT64 = pa.int64()
UINT64 = pa.uint64()
FLOAT = pa.float64()


def is_public(name: str) -> bool:
    """Tell whether a table or column is part of the contract in `docs/tables.md`."""
    return not name.startswith("_")


def is_event_table(name: str) -> bool:
    """Tell whether a table holds one kind of raw record, as `xen.sched_switch` does."""
    return "." in name


@dataclass(frozen=True)
class Column:
    """`values` maps each value of an enumerated column to its meaning."""

    name: str
    type: pa.DataType
    meaning: str
    values: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Table:
    """`row` says what one row is. A time window cuts the rows of a `clipped` table at its edges."""

    name: str
    row: str
    columns: tuple[Column, ...]
    clipped: bool = False

    @cached_property
    def schema(self) -> pa.Schema:
        return pa.schema([(column.name, column.type) for column in self.columns])


SOURCE = Column("source", TEXT, "The capture's path inside its input, such as `web/eth0.pcap`")
MACHINE = Column("machine", TEXT, "The machine that recorded it, such as `web`")
ORIGIN = (SOURCE, MACHINE)

TS = Column("ts", INT64, "Time on the trace's timeline, in ns")
DUR = Column("dur", INT64, "Duration in ns")
RAW_TS = Column("raw_ts", INT64, "The time that the file held: cycles for xentrace, otherwise ns")
RAW_END = Column("_raw_end", INT64, "The end, on the clock of `raw_ts`")

# Readers fill in the raw columns only. `ts` and `dur` follow from them once clocks are solved.
INSTANT = (TS, RAW_TS)
INTERVAL = (TS, DUR, RAW_TS, RAW_END)


def unknown_table(name: str, known: Sequence[str]) -> TracekitError:
    public = [table for table in known if is_public(table)]
    nearest = get_close_matches(name, public)
    advice = f"did you mean {' or '.join(nearest)}?" if nearest else "`tracekit info` lists them"
    return TracekitError(f"there is no table {name}; {advice}")
