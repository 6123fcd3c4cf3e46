"""Where packets are seen: the sources, the capture points of pcaps, and the rows of `points`."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, Int64s, Mask, codes_and_names, to_numpy
from tracekit.columns.rows import NEVER, NONE, unique
from tracekit.model.clocks import RelativeErrors
from tracekit.model.tables import Tables
from tracekit.model.topology import XEN_BACKEND, Topology

_LAYERS = {
    "backend": re.compile(XEN_BACKEND.pattern + "|(tap|vnet|macvtap).*"),
    "bridge": re.compile(r"(xenbr|virbr|vmbr|br|docker|cni).*"),
    "veth": re.compile(r"veth.*"),
    "tunnel": re.compile(r"(vxlan|geneve|genev|gre|tun|wg|ipip|sit|flannel).*"),
    "loopback": re.compile(r"lo\d*"),
}


@dataclass(frozen=True)
class Source:
    """Sources on one `clock_group` have clocks that are tied together."""

    name: str
    machine: str
    clock: str
    clock_group: int
    first_ts: int
    last_ts: int


@dataclass(frozen=True)
class CapturePoint:
    """An interface of a pcap, and one direction if the file tells. It sees a packet once.

    The exception is an `undivided` point: a capture on `any` that does not say which interface.
    """

    source: int
    interface: str
    direction: str | None
    undivided: bool


@dataclass(frozen=True)
class Point:
    """A row of `points`."""

    point: str
    machine: str
    interface: str | None
    layer: str
    _captured: bool


def _placed_sources(tables: Tables) -> list[Source]:
    """List the sources that have a place on the timeline."""
    clocks = {row["source"]: row for row in tables.rows("clocks")}
    return [
        Source(
            row["source"],
            row["machine"],
            clock["clock"],
            clock["_group"],
            row["_first_ts"],
            row["_last_ts"],
        )
        for row in tables.rows("sources")
        if (clock := clocks.get(row["source"])) and row["_first_ts"] is not None
    ]


class Points:
    """Rows refer to sources, capture points and points by their positions in these lists."""

    def __init__(
        self, tables: Tables, sources: Sequence[Source], capture_points: Sequence[CapturePoint]
    ) -> None:
        self.sources, self.capture_points = sources, capture_points
        self.all: list[Point] = []
        # The kernel's name for a captured point's interface, where tracepoints tell it.
        self.devices: dict[str, str] = {}
        self._codes: dict[str, int] = {}
        self._topology = Topology(tables)
        self._home = self._home_machine()
        self.source_of = _integers(each.source for each in capture_points)
        self.clock_group_of = _integers(sources[each.source].clock_group for each in capture_points)
        self.is_undivided = np.array([each.undivided for each in capture_points], np.bool_)
        self._captures_of_machine: dict[str, list[int]] = {}
        for code, each in enumerate(capture_points):
            self._captures_of_machine.setdefault(sources[each.source].machine, []).append(code)
        self.point_of = _integers(map(self._captured_point, capture_points))
        # The bound on the error between the clocks of two sources, or -1.
        self.errors = RelativeErrors(tables.rows("clocks")).among([s.clock for s in sources])
        np.fill_diagonal(self.errors, 0)
        self._losses = _losses(tables, sources)

    def slack(self, one: Int64s | int, other: Int64s | int) -> Int64s:
        """Return by how much events of two sources can seem to be out of order."""
        slack: Int64s = np.maximum(self.errors[one, other], 0)
        return slack

    def was_recording(self, capture_points: Int64s, starts: Int64s, ends: Int64s) -> Mask:
        """Tell whether each point recorded from a start to its end, and lost nothing."""
        sources = self.source_of[capture_points]
        recording = np.zeros(len(capture_points), np.bool_)
        for code in unique(sources).tolist():
            rows, source = sources == code, self.sources[code]
            gap_starts, gap_ends = self._losses[code]
            start, end = starts[rows], ends[rows]
            gaps = np.searchsorted(gap_starts, end, "right") - np.searchsorted(gap_ends, start)
            recording[rows] = (source.first_ts <= start) & (end <= source.last_ts) & (gaps == 0)
        return recording

    def captures_in(self, source: int) -> list[int]:
        """List the points on the machine of a source, if their clocks are tied to its own."""
        return self._captures_on(self.sources[source].machine, self.sources[source].clock_group)

    def backend_captures_of(self, source: int) -> list[int]:
        """List the capture points on the host's end of the interfaces of a guest's source."""
        guest, clock_group = self.sources[source].machine, self.sources[source].clock_group
        topology, host = self._topology, self._topology.machine(guest).host or ""
        return [
            code
            for code in self._captures_on(host, clock_group)
            if topology.guest_behind(host, self.capture_points[code].interface)
            == topology.number(guest)
        ]

    def _captures_on(self, machine: str, clock_group: int) -> list[int]:
        codes = self._captures_of_machine.get(machine, ())
        return [code for code in codes if self.clock_group_of[code] == clock_group]

    def point(self, machine: str, interface: str | None) -> int:
        """Return the point of an interface, or with None, that of the machine's sockets."""
        return self._add(self._named(machine, interface or "socket"), machine, interface, False)

    def _captured_point(self, capture_point: CapturePoint) -> int:
        source = self.sources[capture_point.source]
        name = self._named(source.machine, capture_point.interface)
        beside = self._captures_of_machine[source.machine]
        if any(self._are_namesakes(capture_point, self.capture_points[other]) for other in beside):
            name = f"{source.name}:{capture_point.interface}"
        if capture_point.undivided:
            name += f":{capture_point.direction}"
        return self._add(name, source.machine, capture_point.interface, True)

    def _are_namesakes(self, capture_point: CapturePoint, other: CapturePoint) -> bool:
        """Two namespaces can each have an `eth0`. Files that follow one another are one point."""
        mine, theirs = self.sources[capture_point.source], self.sources[other.source]
        return (
            mine is not theirs
            and capture_point.interface == other.interface
            and max(mine.first_ts, theirs.first_ts) < min(mine.last_ts, theirs.last_ts)
        )

    def _add(self, name: str, machine: str, interface: str | None, captured: bool) -> int:
        if name not in self._codes:
            self._codes[name] = len(self.all)
            layer = self._layer(machine, interface)
            self.all.append(Point(name, machine, interface, layer, captured))
        return self._codes[name]

    def _named(self, machine: str, label: str) -> str:
        """A loose pcap gives its name to both its machine and its interface; once is enough."""
        return label if machine == (self._home or label) else f"{machine}/{label}"

    def _home_machine(self) -> str | None:
        """Choose the machine whose points go without its name: the only one, or the only host."""
        machines = {source.machine for source in self.sources}
        if len(machines) > 1:
            machines = {machine for machine in machines if self._topology.is_host(machine)}
        return machines.pop() if len(machines) == 1 else None

    def _layer(self, machine: str, interface: str | None) -> str:
        if interface is None:
            return "socket"
        named = (layer for layer, pattern in _LAYERS.items() if pattern.fullmatch(interface))
        is_guest = self._topology.machine(machine).domain and not self._topology.is_host(machine)
        return next(named, "frontend" if is_guest else "device")


def _losses(tables: Tables, sources: Sequence[Source]) -> list[tuple[Int64s, Int64s]]:
    """Return each source's gaps as sorted starts and sorted ends. An undated gap is anywhere."""
    gaps = []
    for source in sources:
        losses = tables.table("losses", ["ts", "dur"], source.name)
        starts, durations = to_numpy(losses["ts"], -NEVER), to_numpy(losses["dur"])
        gaps.append((np.sort(starts), np.sort(np.where(durations < 0, NEVER, starts + durations))))
    return gaps


def _integers(values: Iterable[int]) -> Int64s:
    return np.fromiter(values, np.int64)


# The first version of Linux's header for `any` is this long, and names no interface.
_UNDIVIDED_LINK_BYTES = 16

CapturePointName = tuple[str, str | None]


@dataclass(frozen=True)
class Captures:
    """A pcap among `sources` runs from its first packet to its last, and saw those `protocols`."""

    sources: list[Source]
    capture_points: list[CapturePoint]
    protocols: list[set[str]]


def list_captures(tables: Tables) -> Captures:
    sources = _placed_sources(tables)
    found = Captures(sources, [], [set() for _ in sources])
    columns = ["ts", "interface", "direction", "protocol", "_link_len"]
    for code, source in enumerate(sources):
        undivided: dict[CapturePointName, bool] = {}
        first, last = NEVER, -NEVER
        for batch in tables.batches("packets", columns, source.name):
            first = min(first, int(to_numpy(batch["ts"], NEVER).min()))
            last = max(last, int(to_numpy(batch["ts"], -NEVER).max()))
            found.protocols[code].update(_used_names(batch["protocol"]))
            for name in capture_names(batch)[1].values():
                undivided[name] = undivided.get(name) or (name[1] is not None and _is_cooked(batch))
        found.capture_points.extend(
            CapturePoint(code, *name, flag) for name, flag in undivided.items()
        )
        if first <= last:
            sources[code] = replace(source, first_ts=first, last_ts=last)
    return found


def _is_cooked(batch: pa.RecordBatch) -> bool:
    return bool((to_numpy(batch["_link_len"]) == _UNDIVIDED_LINK_BYTES).any())


def capture_names(batch: pa.RecordBatch) -> tuple[Array, dict[int, CapturePointName]]:
    """Return a small code for each packet's interface and direction, and what the codes mean.

    The code is `NONE` where the file's description of the interface is lost.
    """
    codes, interfaces = codes_and_names(batch["interface"])
    directions: list[str | None] = [None]
    if batch["direction"].null_count < len(batch):
        ways, named = codes_and_names(batch["direction"])
        directions += named
        codes = np.maximum(codes * len(directions) + ways + 1, NONE)
    names = [(interface, direction) for interface in interfaces for direction in directions]
    return codes, {code: names[code] for code in _used_codes(codes, len(names)).tolist()}


def _used_codes(codes: Array, count: int) -> Int64s:
    """List which of `count` codes occur. A negative one is null."""
    if count == 1 and codes[0] == 0:
        return np.zeros(1, np.int64)
    return np.flatnonzero(np.bincount(codes + 1)[1:])


def _used_names(column: pa.Array) -> Iterator[str]:
    codes, names = codes_and_names(column)
    return (names[code] for code in _used_codes(codes, len(names)).tolist())
