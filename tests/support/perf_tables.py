"""Looking at what a perf.data file was read as."""

from collections import defaultdict


def tuples(trace, query):
    return list(zip(*(column.to_pylist() for column in trace.sql(query).columns), strict=True))


def columns(trace, table, *names):
    """List a public table's rows in the reader's order."""
    whole = trace.table(table)
    return list(zip(*(whole[name].to_pylist() for name in names), strict=True))


def stacks_of(trace, *names):
    """Return the frames of each stack, leaf first."""
    frames = defaultdict(list)
    for stack, _, *frame in sorted(columns(trace, "stacks", "stack", "depth", *names)):
        frames[stack].append(tuple(frame))
    return frames


def problems_of(trace):
    """Return the reader's own diagnostics by code."""
    rows = trace.table("diagnostics").to_pylist()
    return {row["code"]: row for row in rows if row["code"].startswith("perf_")}
