"""Where a reader sends its hits: to a table for each tracepoint, and through the interpreters."""

import re
from collections.abc import Sequence

from tracekit.columns.arrow import null_if_negative
from tracekit.formats.linux.hits import Hits
from tracekit.formats.linux.interpreters import INTERPRETERS
from tracekit.formats.linux.recording import Recording
from tracekit.model.catalog.records import EVENTS
from tracekit.model.options import KeptEvents
from tracekit.model.reading import Values

_RESERVED = {column.name for column in EVENTS.columns} | {"trace", "dur", "_raw_end"}
# A table's name is also its file's in a store, and file systems allow 255 bytes.
_LONGEST_NAME = 200


class Tracepoints:
    """Takes the hits of one recording, window after window, on one thread."""

    def __init__(self, schema: str, recording: Recording, kept: KeptEvents) -> None:
        """Raw hits go to the tables `SCHEMA.system__event`."""
        self._schema, self._recording, self._kept = schema, recording, kept
        self._interpreters = [interpreter(recording) for interpreter in INTERPRETERS]
        self._drawn = {name for interpreter in self._interpreters for name in interpreter.drawn}
        self._tables: dict[tuple[str, int | None], str] = {}
        self._taken: set[str] = set()
        self.hit_count = 0

    def decode_fields(self, window: Sequence[Hits]) -> None:
        """Decode the fields that will go to tables, ahead of time. Any thread may call this."""
        for hits in filter(self.is_kept, window):
            list(hits.fields.values())

    def is_kept(self, hits: Hits) -> bool:
        return self._kept.includes(hits.tracepoint.name in self._drawn)

    def tabulate(self, window: Sequence[Hits]) -> None:
        """Add a window's hits to their tables, and so to `events`."""
        for hits in window:
            columns: dict[str, Values] = {
                "raw_ts": null_if_negative(hits.rows["time"]),
                "_drawn": hits.tracepoint.name in self._drawn,
            }
            if self.is_kept(hits):
                columns |= self._columns(hits)
            self._recording.sink.emit(self._table(hits), columns)
        self.hit_count += sum(map(len, window))

    def interpret(self, window: Sequence[Hits]) -> None:
        for interpreter in self._interpreters:
            wanted = interpreter.tracepoints
            if own := {h.tracepoint.name: h for h in window if h.tracepoint.name in wanted}:
                interpreter.add(own)
        self._recording.ended_states.clear()

    def finish(self, last_time: int) -> None:
        for interpreter in self._interpreters:
            interpreter.finish(last_time)
        self._recording.threads.finish(self._recording.sink, self._recording.cgroups)

    def _table(self, hits: Hits) -> str:
        key = hits.tracepoint.name, hits.tracepoint.code
        if key not in self._tables:
            name = re.sub(r"\W", "_", key[0].replace(":", "__"), flags=re.ASCII)[:_LONGEST_NAME]
            self._tables[key] = _unique(f"{self._schema}.{name}", self._taken)
        return self._tables[key]

    def _columns(self, hits: Hits) -> dict[str, Values]:
        columns: dict[str, Values] = {
            "name": hits.tracepoint.name,
            "code": hits.tracepoint.code,
            "_order": hits.rows["rank"] + self.hit_count,
        }
        columns |= {name: null_if_negative(hits.rows[name]) for name in ("cpu", "pid", "tid")}
        taken = set(_RESERVED)
        for name, column in hits.fields.items():
            columns[_unique(f"arg_{name}" if name.lower() in _RESERVED else name, taken)] = column
        return columns


def _unique(name: str, taken: set[str]) -> str:
    """Lengthen a name until it differs from those taken in more than case, as SQL requires."""
    while name.lower() in taken:
        name += "_"
    taken.add(name.lower())
    return name
