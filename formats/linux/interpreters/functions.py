"""Calls of kernel functions, from ftrace's `function_graph` tracer."""

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, null_if_negative
from tracekit.columns.rows import Fields
from tracekit.columns.strings import map_to_text, name_values
from tracekit.formats.linux.hits import Hits
from tracekit.formats.linux.interpreters.slices import Slices
from tracekit.formats.linux.recording import IDLE_TID
from tracekit.model.reading import Columns


class FunctionCalls(Slices):
    """A thread has one call at each depth. Every CPU has an idle task, and all have one tid."""

    tracepoints = ("ftrace:funcgraph_entry", "ftrace:funcgraph_exit")
    category = "function"

    def keys(self, hits: Hits) -> Array:
        tids, cpus = hits.rows["tid"].astype(np.int64), hits.rows["cpu"]
        keys: Array = (np.where(tids == IDLE_TID, -1 - cpus, tids) << 32) + hits.integers("depth")
        return keys

    def names(self, entries: Hits) -> pa.DictionaryArray:
        names = self.recording.functions(entries, "func")
        if not names.null_count or "func" not in entries.fields:
            return names
        return map_to_text(lambda name, at: name or f"{at or 0:#x}", names, entries.fields["func"])

    def places(self, entries: Fields) -> Columns:
        idle_cpus = np.where(entries["tid"] == IDLE_TID, entries["cpu"], -1)
        tracks = name_values(
            idle_cpus, lambda cpu: "kernel functions" + (f" of idle CPU {cpu}" if cpu >= 0 else "")
        )
        return {"track": tracks, **{n: null_if_negative(entries[n]) for n in ("pid", "tid")}}
