"""Looking at the spans of a trace."""

import gzip
import json

import pyarrow.parquet as pq

from tests.support.pcaps import START_NS, US, Tap


def spans_of(trace, kind="client"):
    """Return the spans of one kind in time order, with their attributes parsed."""
    rows = trace.sql(f"from spans where kind = '{kind}' order by ts, name").to_pylist()
    return [row | {"attributes": json.loads(row["attributes"])} for row in rows]


def rows_of(trace, table):
    """Return the rows of a private table in time order."""
    rows = [row for batch in trace._tables.batches(table) for row in batch.to_pylist()]
    return sorted(rows, key=lambda row: (row["raw_ts"], row.get("identity", 0)))


def written_bytes(trace, folder):
    """Write every output that must hold no payload, and return the content of each."""
    names = ["a.pftrace", "a.json", "a.otlp", "a.otlp.json", "a.json.gz"]
    for name in [*names, "a.tracekit"]:
        trace.write(folder / name, all_events=True)
    *plain, packed = [(folder / name).read_bytes() for name in names]
    stored = [pq.read_table(file).to_pylist() for file in folder.glob("a.tracekit/*.parquet")]
    return [*plain, gzip.decompress(packed), str(stored).encode()]


def outcomes(trace):
    return [(s["name"], s["attributes"].get("http.response.status_code")) for s in spans_of(trace)]


def last_packet(span):
    """Return the index of the packet at which a span ends."""
    return (span["ts"] + span["dur"] - START_NS) // (Tap.STEP_US * US)


def problems(trace):
    return {row["code"]: row["count"] for row in trace.table("diagnostics").to_pylist()}


def warnings(trace):
    return trace.sql("select message from diagnostics where severity != 'info'").to_pylist()
