"""Looking at the spans of a trace."""

import json

from tests.support.pcaps import START_NS, US, Tap


def spans_of(trace, kind="client"):
    """Return the spans of one kind in time order, with their attributes parsed."""
    rows = trace.sql(f"from spans where kind = '{kind}' order by ts, name").to_pylist()
    return [row | {"attributes": json.loads(row["attributes"])} for row in rows]


def outcomes(trace):
    return [(s["name"], s["attributes"].get("http.response.status_code")) for s in spans_of(trace)]


def last_packet(span):
    """Return the index of the packet at which a span ends."""
    return (span["ts"] + span["dur"] - START_NS) // (Tap.STEP_US * US)


def problems(trace):
    return {row["code"]: row["count"] for row in trace.table("diagnostics").to_pylist()}


def warnings(trace):
    return trace.sql("select message from diagnostics where severity != 'info'").to_pylist()
