"""Recordings made inside a PID namespace, as in a container.

perf's own records number a thread as that namespace does, but a tracepoint's fields always number
it as the host does. Each hit has both numbers of its thread, so the fields can be translated.
"""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, Int64s, null_if_negative
from tracekit.columns.groups import distinct
from tracekit.columns.intervals import History
from tracekit.columns.rows import Fields, changes, join, take
from tracekit.formats.binary.on_demand import OnDemand
from tracekit.formats.linux.hits import Hits
from tracekit.formats.perf.constants import EventType
from tracekit.formats.perf.events import EventSet
from tracekit.formats.perf.ordering import BlockIndex
from tracekit.formats.perf.samples import CounterLayouts, decode_samples

# No pid reaches this: it is the kernel's PID_MAX_LIMIT.
_PID_LIMIT = 1 << 22
_ID_FIELD = re.compile(r"(\w+_)?(pid|tid|tgid)")


class PidNamespace:
    """Translates the host's thread ids into the namespace's.

    A thread outside keeps the host's id, plus `_PID_LIMIT` if a thread inside has that id too.
    """

    def __init__(self, pairs: Fields, known_tids: Array) -> None:
        pairs = take(pairs, pairs["tid"] > 0)
        pairs = take(pairs, np.lexsort((pairs["time"], pairs["host_tid"])))
        # A thread is named by others before it first runs.
        times = np.where(changes(pairs["host_tid"]), -1, pairs["time"])
        self._inside = History(pairs["host_tid"], times, pairs["tid"].astype(np.int64))
        self._taken = np.union1d(pairs["tid"], known_tids[known_tids > 0])

    def translated(self, hits: Hits) -> Hits:
        """Return hits whose `tid`, and fields that hold a thread's id, are the namespace's."""

        def field(name: str) -> pa.Array:
            if not (_ID_FIELD.fullmatch(name) and pa.types.is_integer(hits.fields[name].type)):
                return hits.fields[name]
            return null_if_negative(self._ids(hits.integers(name), hits.rows["time"]))

        rows = dict(hits.rows)
        # A thread outside is logged as 0, as the idle task is.
        hidden = (rows["tid"] <= 0) & (rows["host_tid"] > 0)
        rows["tid"] = np.where(hidden, self._ids(rows["host_tid"], rows["time"]), rows["tid"])
        rows["pid"] = np.where(hidden & (rows["pid"] == 0), -1, rows["pid"])
        return Hits(hits.tracepoint, rows, OnDemand(hits.fields, field))

    def _ids(self, host_ids: Array, times: Int64s) -> Array:
        inside = self._inside.at(host_ids, times)
        return np.where(inside > 0, inside, host_ids + _PID_LIMIT * np.isin(host_ids, self._taken))


def find_namespace(
    index: BlockIndex, events: EventSet, counters: CounterLayouts, known_tids: Array
) -> PidNamespace | None:
    """Look at the first hits. Only if most of them have two ids is the whole file read."""
    parts = _pairs(index, events, counters)
    first = next(parts, None)
    if first is None or np.average(first["tid"] == first["host_tid"], weights=first["hits"]) > 0.5:
        return None
    return PidNamespace(join([first, *parts]), known_tids)


def _pairs(index: BlockIndex, events: EventSet, counters: CounterLayouts) -> Iterator[Fields]:
    """Yield the distinct pairs of ids in each stretch of the file that has hits of any thread."""
    is_tracepoint = np.array([event.type == EventType.TRACEPOINT for event in events.events])
    if not (is_tracepoint & events.heads.has("tid")).any():
        return
    for window in index.in_file_order(events):
        samples = decode_samples(window, events, counters)
        rows = {name: samples.rows[name] for name in ("tid", "time", "host_tid")}
        rows = take(
            rows, is_tracepoint[samples.rows["event"]] & (rows["host_tid"] > 0) & (rows["tid"] >= 0)
        )
        groups, firsts = distinct(rows["tid"], rows["host_tid"])
        if len(firsts):
            yield take(rows, firsts) | {"hits": np.bincount(groups)}
