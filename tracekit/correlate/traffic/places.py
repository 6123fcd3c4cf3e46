"""Where packets are seen: sources, the taps of pcaps, and the named points that users read."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tracekit.columns.arrow import Int64s, Mask, to_numpy
from tracekit.columns.rows import NEVER
from tracekit.model.clocks import RelativeErrors
from tracekit.model.tables import Tables

_LAYERS = {
    "backend": re.compile(r"vif\d+\.\d+|(tap|vnet|macvtap).*"),
    "bridge": re.compile(r"(xenbr|virbr|vmbr|br|docker|cni).*"),
    "veth": re.compile(r"veth.*"),
    "tunnel": re.compile(r"(vxlan|geneve|genev|gre|tun|wg|ipip|sit|flannel).*"),
    "loopback": re.compile(r"lo\d*"),
}


@dataclass(frozen=True)
class Source:
    """Sources on one `island` have clocks that are tied together."""

    name: str
    machine: str
    clock: str
    island: int
    first_ts: int
    last_ts: int


@dataclass(frozen=True)
class Tap:
    """An interface of a pcap, and one direction if the file tells. It sees a packet once.

    The exception is an `undivided` tap: a capture on `any` that does not say which interface.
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


def placed_sources(tables: Tables) -> list[Source]:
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


class Places:
    """Rows refer to sources, taps and points by their positions in these lists."""

    def __init__(self, tables: Tables, sources: Sequence[Source], taps: Sequence[Tap]) -> None:
        self.sources, self.taps = sources, taps
        self.points: list[Point] = []
        self._codes: dict[str, int] = {}
        machines = tables.rows("machines")
        self._domains = {row["machine"]: row["domain"] for row in machines}
        self._hosts = {row["machine"]: row["host"] for row in machines}
        self._home = self._home_machine()
        self.source_of_tap = _integers(tap.source for tap in taps)
        self.island_of_tap = _integers(sources[tap.source].island for tap in taps)
        self.is_undivided = np.array([tap.undivided for tap in taps], np.bool_)
        self._taps_of_machine: dict[str | None, list[int]] = {}
        for code, tap in enumerate(taps):
            self._taps_of_machine.setdefault(sources[tap.source].machine, []).append(code)
        self.point_of_tap = _integers(map(self._tap_point, taps))
        # The bound on the error between the clocks of two sources, or -1.
        self.errors = RelativeErrors(tables.rows("clocks")).among([s.clock for s in sources])
        np.fill_diagonal(self.errors, 0)
        self._losses = _losses(tables, sources)

    def slack(self, one: Int64s | int, other: Int64s | int) -> Int64s:
        """Return by how much events of two sources can seem to be out of order."""
        slack: Int64s = np.maximum(self.errors[one, other], 0)
        return slack

    def was_recording(self, taps: Int64s, starts: Int64s, ends: Int64s) -> Mask:
        """Tell whether each tap recorded all the time from a start to its end, and lost nothing."""
        sources = self.source_of_tap[taps]
        recording = np.zeros(len(taps), np.bool_)
        for code in np.unique(sources).tolist():
            rows, source = sources == code, self.sources[code]
            gap_starts, gap_ends = self._losses[code]
            start, end = starts[rows], ends[rows]
            gaps = np.searchsorted(gap_starts, end, "right") - np.searchsorted(gap_ends, start)
            recording[rows] = (source.first_ts <= start) & (end <= source.last_ts) & (gaps == 0)
        return recording

    def taps_in(self, source: int) -> list[int]:
        """List the taps on the machine of a source, if their clocks are tied to its own."""
        return self._taps_on(self.sources[source].machine, self.sources[source].island)

    def backend_taps_of(self, source: int) -> list[int]:
        """List the taps on the host's end of the interfaces of a source's machine, a Xen guest."""
        machine, island = self.sources[source].machine, self.sources[source].island
        prefix = f"vif{self._domains.get(machine)}."
        on_host = self._taps_on(self._hosts.get(machine), island)
        return [tap for tap in on_host if self.taps[tap].interface.startswith(prefix)]

    def _taps_on(self, machine: str | None, island: int) -> list[int]:
        taps = self._taps_of_machine.get(machine, ())
        return [tap for tap in taps if self.island_of_tap[tap] == island]

    def point(self, machine: str, interface: str | None) -> int:
        """Return the point of an interface, or with None, that of the machine's sockets."""
        return self._add(self._named(machine, interface or "socket"), machine, interface, False)

    def _tap_point(self, tap: Tap) -> int:
        source = self.sources[tap.source]
        name = self._named(source.machine, tap.interface)
        beside = self._taps_of_machine[source.machine]
        if any(self._are_namesakes(tap, self.taps[other]) for other in beside):
            name = f"{source.name}:{tap.interface}"
        if tap.undivided:
            name += f":{tap.direction}"
        return self._add(name, source.machine, tap.interface, True)

    def _are_namesakes(self, tap: Tap, other: Tap) -> bool:
        """Two namespaces can each have an `eth0`. Files that follow one another are one point."""
        mine, theirs = self.sources[tap.source], self.sources[other.source]
        return (
            mine is not theirs
            and tap.interface == other.interface
            and max(mine.first_ts, theirs.first_ts) < min(mine.last_ts, theirs.last_ts)
        )

    def _add(self, name: str, machine: str, interface: str | None, captured: bool) -> int:
        if name not in self._codes:
            self._codes[name] = len(self.points)
            layer = self._layer(machine, interface)
            self.points.append(Point(name, machine, interface, layer, captured))
        return self._codes[name]

    def _named(self, machine: str, label: str) -> str:
        """A loose pcap gives its name to both its machine and its interface; once is enough."""
        return label if machine == (self._home or label) else f"{machine}/{label}"

    def _home_machine(self) -> str | None:
        """Choose the machine whose points go without its name: the only one, or the only dom0."""
        machines = {source.machine for source in self.sources}
        if len(machines) > 1:
            machines = {machine for machine in machines if self._domains.get(machine) == 0}
        return machines.pop() if len(machines) == 1 else None

    def _layer(self, machine: str, interface: str | None) -> str:
        if interface is None:
            return "socket"
        named = (layer for layer, pattern in _LAYERS.items() if pattern.fullmatch(interface))
        return next(named, "frontend" if self._domains.get(machine) else "device")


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
