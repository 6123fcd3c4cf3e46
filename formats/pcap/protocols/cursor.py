"""A place in each of many packets that all have the same header next."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import construct as c
import numpy as np

from tracekit.columns.arrow import Array, Int64s, Mask
from tracekit.formats.binary.layout import size_of
from tracekit.formats.binary.records import Records
from tracekit.formats.pcap.frames import Rows, within
from tracekit.formats.pcap.protocols.numbers import Header

# Where a decoder sends its packets on to.
Steps = Iterator[tuple[Header, "Cursor"]]

# IPv4, TCP, GRE and others count their sizes in these.
WORD_BYTES = 4


@dataclass(frozen=True)
class Cursor:
    """Positions in `data`, one for each of a chunk's `rows`."""

    data: Array
    rows: Rows
    at: Int64s
    # Where the packet ends by its own account, and where its bytes end.
    stated_end: Int64s
    captured_end: Int64s
    # The packets have passed an IP header, so another one is a tunnel's content.
    inside_ip: bool = False
    # That other IP header has been passed too.
    inner: bool = False

    def __len__(self) -> int:
        return len(self.at)

    def read(self, layout: c.Struct, skip: Array | int | None = None) -> Records:
        """Read a header, which is meaningful only where `holds` is true."""
        return Records(layout, self.data, self.at if skip is None else self.at + skip)

    def holds(self, layout: c.Struct) -> Mask:
        return self.captured_end - self.at >= size_of(layout)

    def where(self, wanted: Mask) -> "Cursor":
        """Keep some packets. Keeping all is the common case, and copies nothing."""
        if wanted.all():
            return self
        chosen = wanted.nonzero()[0]
        at, stated, captured = (
            a.take(chosen) for a in (self.at, self.stated_end, self.captured_end)
        )
        rows = within(self.rows, chosen)
        return Cursor(self.data, rows, at, stated, captured, self.inside_ip, self.inner)

    def skip(self, sizes: Array | int) -> "Cursor":
        return replace(self, at=self.at + sizes)

    def past(self, layout: c.Struct) -> "Cursor":
        return self.skip(size_of(layout))

    def ending_at(self, ends: Int64s) -> "Cursor":
        """Take a header's word for where the packet ends. What follows is padding or a trailer."""
        return replace(self, stated_end=ends, captured_end=np.minimum(self.captured_end, ends))

    def branch(self, numbers: Array, headers: Mapping[int, Header]) -> Steps:
        """Send each packet on to the header that its number announces, if that is known."""
        if len(numbers) and (numbers == numbers[0]).all():
            if header := headers.get(int(numbers[0])):
                yield header, self
            return
        left = len(numbers)
        for number, header in headers.items():
            if left and (count := int(np.count_nonzero(chosen := numbers == number))):
                left -= count
                yield header, self.where(chosen)

    def unwrap(self, numbers: Array, headers: Mapping[int, Header]) -> Steps:
        """Branch to the packets inside an encapsulation. Those of unknown kinds are counted."""
        steps = list(self.branch(numbers, headers))
        yield from steps
        if sum(len(cursor) for _, cursor in steps) < len(self):
            yield Header.UNOPENED, self.where(~np.isin(numbers, list(headers)))


def merge(cursors: Sequence[Cursor]) -> Cursor:
    """Join cursors that reached the same header by different paths."""
    if len(cursors) == 1:
        return cursors[0]
    parts = ("rows", "at", "stated_end", "captured_end")
    rows, at, stated_end, captured_end = (
        np.concatenate([getattr(cursor, part) for cursor in cursors]) for part in parts
    )
    return replace(cursors[0], rows=rows, at=at, stated_end=stated_end, captured_end=captured_end)


def kept(values: Array, wanted: Mask) -> Array:
    """Return the values that go with `cursor.where(wanted)`."""
    return values if wanted.all() else values[wanted]
