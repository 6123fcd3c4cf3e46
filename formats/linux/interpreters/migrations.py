"""Threads that move to another CPU."""

from collections.abc import Mapping

from tracekit.columns.arrow import null_if_negative
from tracekit.formats.linux.hits import Hits
from tracekit.formats.linux.recording import Interpreter


class Migrations(Interpreter):
    """Fills `_migrations`."""

    tracepoints = ("sched:sched_migrate_task",)

    def add(self, window: Mapping[str, Hits]) -> None:
        for hits in window.values():
            columns = {
                "raw_ts": hits.rows["time"],
                "tid": hits.integers("pid"),
                "cpu": hits.integers("orig_cpu"),
            }
            self.recording.sink.emit(
                "_migrations", {name: null_if_negative(column) for name, column in columns.items()}
            )
