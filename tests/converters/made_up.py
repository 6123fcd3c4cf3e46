"""Tables written by hand, for what no capture shows."""

import pyarrow as pa

from tracekit.model.catalog import TABLES
from tracekit.model.schema import TEXT
from tracekit.model.tables import Tables


class MadeUpTables(Tables):
    """Rows of one source, `m/file`, served `batch_rows` at a time.

    An event table is given as its rows and the types of its own fields.
    """

    def __init__(self, events=None, batch_rows=1000, first_ts=0, **rows):
        self._batch_rows = batch_rows
        self._schemas = {name: table.schema for name, table in TABLES.items()}
        self._rows = {"sources": [{"_first_ts": first_ts}], **rows}
        for name, (records, fields) in (events or {}).items():
            self._schemas[name] = pa.schema([*TABLES["events"].schema, *pa.schema(fields)])
            self._rows[name] = records

    def event_tables(self):
        return sorted(set(self._schemas) - set(TABLES))

    def schema(self, name):
        return self._schemas[name]

    def batches(self, name, columns=None, source=None):
        rows = [{"source": "m/file", "machine": "m", **row} for row in self._rows.get(name, [])]
        fields = [self.schema(name).field(column) for column in columns or self.schema(name).names]
        for start in range(0, len(rows), self._batch_rows):
            part = rows[start : start + self._batch_rows]
            yield pa.record_batch({f.name: _column(part, f) for f in fields})

    def sql_batches(self, query, **relations):
        raise NotImplementedError("converters use no SQL")


def _column(rows, field):
    values = [row.get(field.name) for row in rows]
    if field.type != TEXT:
        return pa.array(values, field.type)
    # By way of bytes, so that a name can be invalid UTF-8.
    return pa.array(values, pa.binary()).view(pa.string()).dictionary_encode()


class RecordedOutput:
    def __init__(self):
        self.data = bytearray()
        self.reports = {}

    def write(self, data):
        self.data += data

    def report(self, problem, count=1, **details):
        problem.template.format(count=count, **details)
        if count:
            self.reports[problem.code] = self.reports.get(problem.code, 0) + count
