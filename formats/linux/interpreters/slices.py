"""Interrupts, softirqs and system calls, from their entry and exit tracepoints."""

import re
from collections.abc import Mapping
from functools import lru_cache

import numpy as np
import pyarrow as pa

from tracekit.columns._groups import order_by
from tracekit.columns.arrow import Array, Int64s, null_if_negative
from tracekit.columns.groups import distinct
from tracekit.columns.rows import Fields, join, take
from tracekit.columns.strings import Names, name_values
from tracekit.formats.linux.event_formats import value_names
from tracekit.formats.linux.hits import Hits
from tracekit.formats.linux.recording import Interpreter, Recording
from tracekit.model.diagnostics import Problem
from tracekit.model.reading import Columns

UNKNOWN_SYSCALLS = Problem(
    "perf_unknown_syscalls",
    "info",
    "{count} system calls are shown by number: their names on {arch} are not known",
)

# For kernels whose print format holds the names of enumerators in place of their values.
_SOFTIRQS = "HI TIMER NET_TX NET_RX BLOCK IRQ_POLL TASKLET SCHED HRTIMER RCU"
# From what `uname -m` prints to the name of the table, where the two differ.
_SYSCALL_TABLES = {
    r"i\d86": "i386",
    r"aarch64.*": "arm64",
    r"armv.*": "arm",
    r"ppc64.*": "powerpc64",
    r"ppc": "powerpc",
    r"mips": "mipso32",
}


class Slices(Interpreter):
    """Fills `slices` from an entry and an exit tracepoint, if both were recorded.

    An exit ends the last entry that has the same key. A slice has no end if another entry comes
    first, or if records of its CPU were lost meanwhile.
    """

    tracepoints: tuple[str, str]
    category: str

    def __init__(self, recording: Recording) -> None:
        super().__init__(recording)
        if all(name in recording.recorded for name in self.tracepoints):
            self.drawn = self.tracepoints
        self._names = Names()
        self._open: list[Fields] = []

    def keys(self, hits: Hits) -> Array:
        """Return the number that ties each exit to its entry."""
        raise NotImplementedError

    def names(self, entries: Hits) -> pa.DictionaryArray:
        raise NotImplementedError

    def places(self, entries: Fields) -> Columns:
        """Return `track`, and any other columns that say whose the slices are."""
        raise NotImplementedError

    def add(self, window: Mapping[str, Hits]) -> None:
        if not self.drawn:
            return
        edges = join([*self._open, *map(self._edges, window.values())])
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
        if len(self.recording.gaps):
            for rows in (entries, exits):
                unknown |= self.recording.gaps.interrupt(edges["cpu"][rows], starts, ends)
        self._emit(take(edges, entries), np.where(unknown, -1, ends))

    def finish(self, last_time: int) -> None:
        for entries in self._open:
            self._emit(entries, np.full(len(entries["time"]), -1))

    def _edges(self, hits: Hits) -> Fields:
        is_entry = hits.tracepoint.name == self.tracepoints[0]
        edges = {name: hits.rows[name] for name in ("time", "rank", "cpu", "pid", "tid")}
        names = self._names.encode(self.names(hits)) if is_entry else np.full(len(hits), -1, "i4")
        edges["is_entry"] = np.full(len(hits), is_entry)
        return edges | {"key": self.keys(hits), "name": names}

    def _emit(self, entries: Fields, ends: Int64s) -> None:
        if len(ends):
            columns: Columns = {
                "raw_ts": null_if_negative(entries["time"]),
                "_raw_end": null_if_negative(ends),
                "category": self.category,
                "name": self._names.column(entries["name"]),
                "cpu": null_if_negative(entries["cpu"]),
            }
            self.recording.sink.emit("slices", {**columns, **self.places(entries)})


class _Handlers(Slices):
    """Slices on a CPU's `track`, paired by that CPU and the field `number`."""

    number: str
    track: str

    def keys(self, hits: Hits) -> Array:
        keys: Array = hits.integers(self.number) << 32 | hits.rows["cpu"] + 1
        return keys

    def places(self, entries: Fields) -> Columns:
        track, cpus = self.track, entries["cpu"]
        return {"track": name_values(cpus, lambda cpu: f"CPU {cpu} {track}" if cpu >= 0 else track)}


class Interrupts(_Handlers):
    tracepoints = ("irq:irq_handler_entry", "irq:irq_handler_exit")
    category, number, track = "irq", "irq", "IRQ"

    def names(self, entries: Hits) -> pa.DictionaryArray:
        return entries.text("name")


class Softirqs(_Handlers):
    tracepoints = ("irq:softirq_entry", "irq:softirq_exit")
    category, number, track = "softirq", "vec", "softirq"

    def names(self, entries: Hits) -> pa.DictionaryArray:
        names = value_names(entries.tracepoint.print_format, "vec")
        names = names or dict(enumerate(_SOFTIRQS.split()))
        return name_values(entries.integers("vec"), lambda vec: names.get(vec, f"softirq {vec}"))


class SystemCalls(Slices):
    tracepoints = ("raw_syscalls:sys_enter", "raw_syscalls:sys_exit")
    category = "syscall"

    def keys(self, hits: Hits) -> Array:
        return hits.rows["tid"]

    def names(self, entries: Hits) -> pa.DictionaryArray:
        numbers, arch = entries.integers("id"), self.recording.arch
        names = _syscall_names(arch or "")
        unknown = np.count_nonzero(~np.isin(numbers, list(names)))
        self.recording.sink.report(UNKNOWN_SYSCALLS, int(unknown), arch=arch or "its machine")
        return name_values(numbers, lambda number: names.get(number, f"syscall {number}"))

    def places(self, entries: Fields) -> Columns:
        ids = {name: null_if_negative(entries[name]) for name in ("pid", "tid")}
        return {"track": "syscalls", **ids}


@lru_cache(maxsize=16)
def _syscall_names(arch: str) -> dict[int, str]:
    """Return an architecture's system calls by number."""
    import system_calls  # type: ignore[import-untyped]

    tables = system_calls.syscalls()
    arch = next((name for form, name in _SYSCALL_TABLES.items() if re.fullmatch(form, arch)), arch)
    if arch not in tables.archs():
        return {}
    return {number: name for name, number in tables.load_arch_table(arch).items()}
