"""What limits the trust in a diagnosis: what was left out, clock errors, lost records."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from tracekit.analysis.latency.exchanges import unused_connections
from tracekit.analysis.latency.steps import Step
from tracekit.columns.arrow import filtered, is_in, to_numpy
from tracekit.columns.intervals import key_of
from tracekit.columns.rows import NO_ROWS
from tracekit.columns.strings import Names
from tracekit.model.tables import Tables
from tracekit.text import counted, format_latency

# A misconfigured client tries a port or two.
_FEWEST_SCANNED_PORTS = 20


def caveats(tables: Tables, steps: Sequence[Step]) -> list[str]:
    return [*left_out(tables), *_scan(tables), *_clocks(tables, steps), _losses(tables)]


def left_out(tables: Tables) -> list[str]:
    """Count the traffic that is in no exchange, and say why."""
    unused = unused_connections(tables)
    counts: Counter[str] = Counter()
    columns = ["connection", "protocol", "application", "client_bytes", "server_bytes"]
    for batch in tables.batches("connections", columns):
        rows = filtered(batch, unused.contains(to_numpy(batch[0])))
        ways = np.sign(to_numpy(rows["client_bytes"])) + np.sign(to_numpy(rows["server_bytes"]))
        is_quic = is_in(rows["application"], "QUIC")
        counts["QUIC, whose requests are encrypted"] += int(is_quic.sum())
        counts["data one way only"] += int((~is_quic & (ways == 1)).sum())
        counts["data both ways, but no exchange"] += int((~is_quic & (ways == 2)).sum())
    notes = [f"{counted(count, 'connection')} with {what}" for what, count in (+counts).items()]
    if unpaired := sum(row["requests"] for row in tables.rows("_unpaired")):
        notes.append(f"{counted(unpaired, 'request')} whose replies cannot be told apart")
    return [f"Left out: {'; '.join(notes)}."] if notes else []


def _scan(tables: Tables) -> list[str]:
    """Each port of a scan is a service that refuses, which is no fault of its own."""
    names, ports = Names(), NO_ROWS
    for batch in tables.batches("connections", ["dst", "dst_port", "outcome"]):
        rows = filtered(batch, is_in(batch["outcome"], "refused", "unanswered"))
        ports = np.union1d(ports, key_of(names.encode(rows["dst"]), to_numpy(rows["dst_port"])))
    counts = np.bincount(ports >> 32, minlength=1)
    if counts.max() < _FEWEST_SCANNED_PORTS:
        return []
    host = names[int(counts.argmax())]
    return [f"{counts.max():,} ports of {host} were tried in vain, as a port scan does."]


def _clocks(tables: Tables, steps: Sequence[Step]) -> list[str]:
    errors = [step.error_ns for step in steps]
    notes = []
    if None in errors:
        notes.append("Steps marked ±? cross clocks that are not aligned; round trips are exact.")
    elif worst := max(filter(None, errors), default=0):
        notes.append(
            f"Clocks put steps off by up to {format_latency(worst)}; round trips are exact."
        )
    if tables.has_rows("vcpu_states") or tables.has_rows("thread_states"):
        bounds = (
            to_numpy(batch["_error_ns"]).max() for batch in tables.batches("waits", ["_error_ns"])
        )
        if (worst := max(bounds, default=0)) > 0:
            notes.append(f"Waits are good to {format_latency(worst)}.")
    return notes


def _losses(tables: Tables) -> str:
    gaps: Counter[str] = Counter()
    for batch in tables.batches("losses", ["source"]):
        gaps[batch["source"][0].as_py()] += len(batch)
    if not gaps:
        return "No capture reports a gap."
    listed = ", ".join(f"{source} ({counted(count, 'gap')})" for source, count in gaps.items())
    return f"Records were lost in {listed}."
