"""The interfaces of a pcapng file: their names, link types and units of time."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import numpy as np

from tracekit.columns.arrow import Array, Int64s, Mask
from tracekit.formats.binary.interning import gather_text
from tracekit.formats.binary.layout import size_of
from tracekit.formats.pcap import layouts
from tracekit.formats.pcap.frames import NS_PER_SECOND
from tracekit.formats.pcap.limits import MAX_INTERFACES
from tracekit.formats.pcap.ng.blocks import Blocks, Options
from tracekit.formats.pcap.ng.drops import DropLedger
from tracekit.model.reading import Sink

IF_NAME, IF_TSRESOL, IF_TSOFFSET = 2, 9, 14
MICROSECONDS = 6
# What older versions of Wireshark called the interface of a file that they converted.
PLACEHOLDER_NAME = "Unknown/not available in original file format(libpcap)"


@dataclass(frozen=True)
class TimeBase:
    """A tick lasts 10, or 2, to the power of `-exponent` seconds."""

    binary: bool
    exponent: int
    offset_seconds: int

    def to_ns(self, ticks: Array) -> tuple[Int64s, Mask]:
        """Convert uint64 ticks exactly, rounding down. Also tell which results fit int64."""
        per_second = (2 if self.binary else 10) ** self.exponent
        offset_ns = self.offset_seconds * NS_PER_SECOND
        lowest, beyond = (
            -((offset_ns - bound) * per_second // NS_PER_SECOND) for bound in (-(1 << 63), 1 << 63)
        )
        # uint64 arithmetic wraps, which leaves every result that fits correct.
        times = self._scale(ticks) + np.uint64(offset_ns % (1 << 64))
        return times.view(np.int64), (ticks >= lowest) & (ticks < beyond)

    def _scale(self, ticks: Array) -> Array:
        if self.binary:
            # In two parts, because ticks times 10**9 would overflow before the division.
            split = min(self.exponent, 32)
            high, low = ticks >> split, ticks & ((1 << split) - 1)
            scaled: Array = high * NS_PER_SECOND + (low * NS_PER_SECOND >> split)
            return scaled >> (self.exponent - split)
        per_second = 10**self.exponent
        if per_second <= NS_PER_SECOND:
            return ticks * np.uint64(NS_PER_SECOND // per_second)
        per_ns = per_second // NS_PER_SECOND
        return ticks // np.uint64(per_ns) if per_ns < 1 << 64 else np.zeros_like(ticks)


@dataclass(frozen=True)
class Interface:
    name: str
    link_type: int
    # 0 means no limit.
    snap_len: int
    time_base: TimeBase
    drops: DropLedger


class Interfaces:
    """The interfaces of the current section, which packets refer to by their order.

    One that the file does not name is called `default_name`. `ledgers` pass from piece to piece of
    a rotated capture, as dumpcap states the drops of its whole run at the end of the last.
    """

    def __init__(self, default_name: str, sink: Sink, ledgers: dict[str, DropLedger]) -> None:
        self._inherited, self._ledgers = dict(ledgers), ledgers
        self._default_name = default_name
        self._sink = sink
        self._in_file = 0
        self._default_taken = False
        self.start_section()

    def start_section(self) -> None:
        self._known: list[Interface] = []
        self._names: set[str] = set()
        self._closed = False

    def close(self) -> None:
        """Number no more in this section: damage may have hidden one, and shifted the rest."""
        self._closed = True

    def __len__(self) -> int:
        return len(self._known)

    def get(self, number: int) -> Interface | None:
        return self._known[number] if number < len(self._known) else None

    def settings(self) -> Hashable:
        return tuple((i.name, i.link_type, i.snap_len, i.time_base) for i in self._known)

    def describe(self, blocks: Blocks) -> None:
        """Add the interfaces of whole description blocks."""
        if self._closed:
            return
        allowed = blocks[: MAX_INTERFACES - self._in_file]
        for stated, link_type, snap_len, time_base in self._parse(allowed):
            name = self._distinct_name(None if stated == PLACEHOLDER_NAME else stated)
            drops = self._inherited.pop(name, None)
            if drops is None or drops.has_statistics:
                drops = self._ledgers[name] = DropLedger(name, self._sink)
            self._known.append(Interface(name, link_type, snap_len, time_base, drops))
            self._in_file += 1

    def _parse(self, blocks: Blocks) -> Iterator[tuple[str | None, int, int, TimeBase]]:
        header = blocks.read(layouts.INTERFACE_BLOCK)
        options = Options(blocks, blocks.starts + size_of(layouts.INTERFACE_BLOCK), self._sink)
        binary = options.value(IF_TSRESOL, layouts.RESOLUTION_OPTION, "binary").astype(bool)
        exponents = options.value(IF_TSRESOL, layouts.RESOLUTION_OPTION, "exponent", MICROSECONDS)
        offsets = options.value(IF_TSOFFSET, layouts.TIME_OFFSET_OPTION, "seconds")
        time_bases = map(TimeBase, binary.tolist(), exponents.tolist(), offsets.tolist())
        names = gather_text(blocks.data, *options.locate(IF_NAME)).to_pylist()
        link_types, snap_lens = header["link_type"].tolist(), header["snap_len"].tolist()
        return zip(names, link_types, snap_lens, time_bases, strict=True)

    def _distinct_name(self, stated: str | None) -> str:
        """Only a stated name that returns in a later section is taken for the same interface."""
        name = stated or self._default_name
        if name in self._names or (not stated and self._default_taken):
            name = f"{name}#{self._in_file}"
        self._default_taken |= not stated
        self._names.add(name)
        return name
