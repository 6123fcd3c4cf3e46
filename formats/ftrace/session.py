"""From windows of ftrace's hits to every table, whether they came from trace.dat or from text."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, Int64s, as_text, labels, null_if_negative, to_numpy
from tracekit.columns.groups import distinct
from tracekit.columns.rows import Fields, spread, take
from tracekit.columns.strings import Names
from tracekit.formats.binary.interning import Interner, first_rows
from tracekit.formats.binary.on_demand import OnDemand
from tracekit.formats.ftrace import problems
from tracekit.formats.linux.hits import Hits
from tracekit.formats.linux.recording import Gaps, Recording
from tracekit.formats.linux.tracepoints import Tracepoints
from tracekit.formats.symbols.module import KERNEL
from tracekit.model.options import KeptEvents
from tracekit.model.reading import Sink

# ftrace logs a hit's call chain as the next event of its CPU.
KERNEL_STACK = "ftrace:kernel_stack"

_CAUSES = ("lost records", "damaged file")


@dataclass(frozen=True)
class Instances:
    """A trace's instances, and the hits of each tracepoint in each, by its index in `names`."""

    names: Sequence[str]
    counts: Counter[tuple[str, int]]

    def interpreted(self) -> dict[str, int]:
        """Choose each tracepoint's fullest instance, so that no hit is interpreted twice."""
        return {name: instance for (name, instance), _ in reversed(self.counts.most_common())}


def emit_losses(losses: Fields, sink: Sink) -> Gaps:
    """Emit and report rows of start, end, cpu, count and damaged."""
    losses = take(losses, np.argsort(losses["start"], kind="stable"))
    columns = {"raw_ts": "start", "_raw_end": "end", "cpu": "cpu", "count": "count"}
    if len(losses["start"]):
        known = {column: null_if_negative(losses[name]) for column, name in columns.items()}
        sink.emit("losses", known | {"_cause": labels(losses["damaged"], _CAUSES)})
    sink.report(problems.LOST_EVENTS, int(np.count_nonzero(losses["damaged"] == 0)))
    return Gaps(losses["start"], losses["end"], losses["cpu"])


def with_fields(hits: Hits, added: Mapping[str, Callable[[], pa.Array]]) -> Hits:
    """Add fields that are made when they are first read. The kernel's own come first."""
    own = hits.fields
    names = dict.fromkeys([*own, *added])
    return replace(hits, fields=OnDemand(names, lambda n: own[n] if n in own else added[n]()))


class Session:
    """The instances that share one clock. Their hits come with `instance`, but no `stack` yet."""

    def __init__(
        self, recording: Recording, instances: Instances, kept: KeptEvents, first_rank: int = 0
    ) -> None:
        self._recording, self._names = recording, instances.names
        self._interpreted = instances.interpreted()
        self._stacks = _Stacks(recording)
        self._last_time = 0
        self.tracepoints = Tracepoints("ftrace", recording, kept)
        self.tracepoints.hit_count = first_rank

    def prepared(self, window: Sequence[Hits]) -> list[Hits]:
        """Add the fields that every event has. Any thread may call this."""
        return [with_fields(hits, self._common_fields(hits.rows)) for hits in window]

    def add(self, window: Sequence[Hits]) -> None:
        """Take the next window of prepared hits."""
        self._stacks.attach(window)
        for hits in window:
            self._mention(hits.rows)
            self._last_time = int(hits.rows["time"].max(initial=self._last_time))
        self.tracepoints.tabulate(window)
        self.tracepoints.interpret([own for hits in window if len(own := self._chosen(hits))])

    def finish(self) -> None:
        self.tracepoints.finish(self._last_time)

    def _common_fields(self, rows: Fields) -> dict[str, Callable[[], pa.Array]]:
        threads = self._recording.threads
        fields = {"task": lambda: threads.names.column(threads.names_at(rows["tid"], rows["time"]))}
        if any(self._names):
            fields["instance"] = partial(labels, rows["instance"], self._names)
        return fields

    def _mention(self, rows: Fields) -> None:
        """ftrace keeps one name for a thread, so any name in the scheduler's events is better."""
        threads, (_, firsts) = self._recording.threads, distinct(rows["tid"])
        tids = rows["tid"][firsts]
        times = np.zeros(len(tids), np.int64)
        threads.mention(times, rows["pid"][firsts], tids, threads.names_at(tids, times))

    def _chosen(self, hits: Hits) -> Hits:
        chosen = hits.rows["instance"] == self._interpreted.get(hits.tracepoint.name)
        if chosen.all():
            return hits
        fields = OnDemand(hits.fields, lambda name: hits.fields[name].filter(chosen))
        return Hits(hits.tracepoint, take(hits.rows, chosen), fields)


class _Stacks:
    """Numbers the distinct call chains of `kernel_stack` events, and emits each once.

    A chain is the list `caller`, of which `size` entries count. Text gives `caller_name`.
    """

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._chains, self._symbols = Interner(), Names()
        self._first_id = 0

    def attach(self, window: Sequence[Hits]) -> None:
        """Give each hit the stack that follows it on its CPU, if that is of the same thread."""
        stack_hits = [hits for hits in window if hits.tracepoint.name == KERNEL_STACK]
        stacks = np.full(sum(map(len, window)), -1)
        if stack_hits:
            context = np.empty((3, len(stacks)), np.int64)
            for hits in window:
                context[:, hits.rows["rank"]] = [hits.rows[n] for n in ("tid", "cpu", "instance")]
            own = stacks.copy()
            own[stack_hits[0].rows["rank"]] = self._number(stack_hits[0])
            order = np.lexsort(context[1:])
            same = (context[:, order[1:]] == context[:, order[:-1]]).all(axis=0)
            stacks[order[:-1][same]] = own[order[1:][same]]
            stacks = np.where(own >= 0, own, stacks)
        for hits in window:
            hits.rows["stack"] = stacks[hits.rows["rank"]]

    def _number(self, hits: Hits) -> Int64s:
        chains = hits.fields.get("caller", hits.fields.get("caller_name"))
        if chains is None or not pa.types.is_list(chains.type):
            return np.full(len(hits), -1)
        bounds = to_numpy(chains.offsets).astype(np.int64)
        starts, depths, frames = bounds[:-1], np.diff(bounds), chains.values
        if is_named := pa.types.is_string(frames.type):
            keys = self._symbols.encode(frames)
        else:
            keys, stated = to_numpy(frames).astype(np.uint64), hits.integers("size")
            depths = np.where(stated > 0, np.minimum(depths, stated), depths)
        known, width = len(self._chains), keys.itemsize
        stacks: Array = np.full(len(hits), -1)
        rows = np.flatnonzero(depths)
        stacks[rows] = self._chains.intern(
            keys.view(np.uint8), starts[rows] * width, depths[rows] * width
        )
        if len(new := first_rows(stacks, known)):
            self._first_id = self._recording.sink.reserve_stacks(len(new)) - known
            listed, depths = spread(starts[new], depths[new]), depths[new]
            columns = {"stack": np.repeat(stacks[new] + self._first_id, depths)}
            columns["depth"] = spread(np.zeros_like(depths), depths)
            if is_named:
                columns["symbol"] = as_text(frames.take(listed))
            else:
                times = np.repeat(hits.rows["time"][new], depths)
                columns["offset"] = keys[listed]
                columns["symbol"] = self._recording.kernel_symbols(keys[listed], times)
            self._recording.sink.emit("stacks", {"module": KERNEL, **columns})
        return np.where(stacks >= 0, stacks + self._first_id, -1)
