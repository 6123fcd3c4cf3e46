"""Interrupts, softirqs and system calls, from their entry and exit tracepoints."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tracekit.columns._groups import order_by
from tracekit.columns.arrow import Int64s, null_if_negative
from tracekit.columns.groups import distinct
from tracekit.columns.rows import Fields, join, take
from tracekit.columns.strings import Names, name_values
from tracekit.formats.perf.losses import Gaps
from tracekit.formats.perf.print_format import value_names
from tracekit.formats.perf.syscalls import SyscallNames
from tracekit.formats.perf.tracepoints import Hits
from tracekit.model.reading import Sink, Values

# For kernels whose print format holds the names of enumerators in place of their values.
_SOFTIRQS = (
    "HI",
    "TIMER",
    "NET_TX",
    "NET_RX",
    "BLOCK",
    "IRQ_POLL",
    "TASKLET",
    "SCHED",
    "HRTIMER",
    "RCU",
)


@dataclass(frozen=True)
class SliceKind:
    """An exit ends the last entry of the same CPU and `number_field`, or else the same thread."""

    category: str
    entry: str
    exit: str
    names: Callable[[Hits], pa.DictionaryArray]
    number_field: str | None = None
    track: str = "syscalls"


def slice_kinds(syscalls: SyscallNames) -> list[SliceKind]:
    return [
        SliceKind(
            "irq",
            "irq:irq_handler_entry",
            "irq:irq_handler_exit",
            lambda hits: hits.text("name"),
            "irq",
            "IRQ",
        ),
        SliceKind(
            "softirq", "irq:softirq_entry", "irq:softirq_exit", _softirq_names, "vec", "softirq"
        ),
        SliceKind(
            "syscall",
            "raw_syscalls:sys_enter",
            "raw_syscalls:sys_exit",
            lambda hits: syscalls.column(hits.integers("id")),
        ),
    ]


def _softirq_names(hits: Hits) -> pa.DictionaryArray:
    names = value_names(hits.tracepoint.print_format, "vec") or dict(enumerate(_SOFTIRQS))
    return name_values(hits.integers("vec"), lambda vec: names.get(vec, f"softirq {vec}"))


class Slices:
    """Pairs the hits of one kind, window after window."""

    def __init__(self, kind: SliceKind, gaps: Gaps, sink: Sink) -> None:
        self.drawn = {kind.entry, kind.exit}
        self._kind, self._gaps, self._sink = kind, gaps, sink
        self._names = Names()
        self._open: list[Fields] = []

    def add(self, hits: Mapping[str, Hits]) -> None:
        parts = [
            self._edges(hits[name]) for name in (self._kind.entry, self._kind.exit) if name in hits
        ]
        if not parts:
            return
        edges = join([*self._open, *parts])
        order = np.argsort(edges["rank"], kind="stable")
        keys = distinct(edges["key"])[0][order]
        grouped = order_by(keys)
        # The row that comes next with the same key, or -1.
        following = np.full(len(order), -1)
        same = keys[grouped[1:]] == keys[grouped[:-1]]
        following[order[grouped[:-1][same]]] = order[grouped[1:][same]]

        entries = order[edges["is_entry"][order]]
        still_open = take(edges, entries[following[entries] < 0])
        still_open["rank"][:] = -1
        self._open = [still_open]
        entries = entries[following[entries] >= 0]
        exits = following[entries]
        starts, ends = edges["time"][entries], edges["time"][exits]
        unknown = edges["is_entry"][exits]
        if len(self._gaps):
            for rows in (entries, exits):
                unknown |= self._gaps.interrupt(edges["cpu"][rows], starts, ends)
        self._emit(take(edges, entries), np.where(unknown, -1, ends))

    def finish(self) -> None:
        for entries in self._open:
            self._emit(entries, np.full(len(entries["time"]), -1))

    def _edges(self, hits: Hits) -> Fields:
        is_entry = hits.tracepoint.name == self._kind.entry
        edges = dict(hits.rows, is_entry=np.full(len(hits), is_entry))
        if self._kind.number_field:
            edges["key"] = hits.integers(self._kind.number_field) << 32 | hits.rows["cpu"] + 1
        else:
            edges["key"] = hits.rows["tid"]
        if is_entry:
            edges["name"] = self._names.encode(self._kind.names(hits))
        else:
            edges["name"] = np.full(len(hits), -1, np.int32)
        return edges

    def _emit(self, entries: Fields, ends: Int64s) -> None:
        if not len(ends):
            return
        track = self._kind.track
        columns: dict[str, Values] = {
            "raw_ts": null_if_negative(entries["time"]),
            "_raw_end": null_if_negative(ends),
            "category": self._kind.category,
            "name": self._names.column(entries["name"]),
            "cpu": null_if_negative(entries["cpu"]),
        }
        if self._kind.number_field:
            columns["track"] = name_values(
                entries["cpu"], lambda cpu: f"CPU {cpu} {track}" if cpu >= 0 else track
            )
        else:
            columns |= {
                "track": track,
                "pid": null_if_negative(entries["pid"]),
                "tid": null_if_negative(entries["tid"]),
            }
        self._sink.emit("slices", columns)
