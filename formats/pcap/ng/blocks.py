"""pcapng blocks of one type, and their options, a column at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Self

import construct as c
import numpy as np

from tracekit.columns.arrow import Array, Int64s, Mask
from tracekit.formats.binary.layout import in_byte_order, size_of
from tracekit.formats.binary.records import Records
from tracekit.formats.pcap import layouts, limits, problems
from tracekit.formats.pcap.frames import Rows
from tracekit.formats.pcap.magic import SECTION_MAGIC
from tracekit.model.diagnostics import Problem
from tracekit.model.reading import Sink

ALIGNMENT = 4
END_OF_OPTIONS = 0


class BlockType(IntEnum):
    INTERFACE = 1
    OBSOLETE_PACKET = 2
    SIMPLE_PACKET = 3
    STATISTICS = 5
    ENHANCED_PACKET = 6
    # It reads the same in either byte order.
    SECTION = int.from_bytes(SECTION_MAGIC)


def padded(sizes: Array) -> Int64s:
    return (sizes.astype(np.int64) + (ALIGNMENT - 1)) & -ALIGNMENT


@dataclass(frozen=True)
class Blocks:
    """Blocks of one section. `data` lies at `offset` in the file; `ends` leave out the trailer."""

    data: Array
    offset: int
    starts: Int64s
    ends: Int64s
    big_endian: bool

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: Rows | Mask) -> Self:
        return replace(self, starts=self.starts[rows], ends=self.ends[rows])

    def read(self, layout: c.Struct, at: Int64s | None = None) -> Records:
        """Read a layout at the start of each block, or at other places in `data`."""
        offsets = self.starts if at is None else at
        return Records(in_byte_order(layout, self.big_endian), self.data, offsets)

    def report(self, problem: Problem, flawed: Mask, sink: Sink) -> None:
        """Count the `flawed` blocks, with the file offset of the first."""
        if flawed.any():
            offset = self.offset + int(self.starts[flawed.argmax()])
            sink.report(problem, int(flawed.sum()), offset=offset)


class Options:
    """The options of `blocks`, which begin at `starts`. Of a repeated option the last counts."""

    def __init__(self, blocks: Blocks, starts: Int64s, sink: Sink) -> None:
        self._blocks = blocks
        self._rounds = list(self._walk(starts, sink))

    def __bool__(self) -> bool:
        return bool(self._rounds)

    def locate(self, code: int) -> tuple[Int64s, Int64s]:
        """Return where each block's value starts and its size, which is -1 if it has none."""
        starts, sizes = np.full((2, len(self._blocks)), -1, np.int64)
        for rows, codes, value_starts, value_sizes in self._rounds:
            found = codes == code
            starts[rows[found]] = value_starts[found]
            sizes[rows[found]] = value_sizes[found]
        return starts, sizes

    def value(self, code: int, layout: c.Struct, field: str, default: int = 0) -> Array:
        """Read a field of an option, or `default` where it is absent or of the wrong size."""
        starts, sizes = self.locate(code)
        return np.where(sizes == size_of(layout), self._blocks.read(layout, starts)[field], default)

    def _walk(self, at: Int64s, sink: Sink) -> Iterator[tuple[Int64s, Array, Int64s, Array]]:
        """Yield every block's first option, then every block's second, and so on."""
        blocks, header_size = self._blocks, size_of(layouts.OPTION)
        rows = np.flatnonzero(at < blocks.ends)
        at = at[rows]
        for number in range(limits.MAX_OPTIONS + 1):
            header = blocks.read(layouts.OPTION, at)
            codes, sizes, values = header["code"], header["size"], at + header_size
            whole = (codes != END_OF_OPTIONS) & (values + sizes <= blocks.ends[rows])
            rows, at = rows[whole], (values + padded(sizes))[whole]
            if not len(rows) or number == limits.MAX_OPTIONS:
                break
            yield rows, codes[whole], values[whole], sizes[whole]
        sink.report(problems.TOO_MANY_OPTIONS, len(rows))
