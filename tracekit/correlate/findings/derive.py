"""Derive `findings`: losses first, then delays by their total."""

from collections.abc import Iterator

import numpy as np

from tracekit.columns.arrow import null_if_negative, to_numpy
from tracekit.columns.intervals import MILLISECOND
from tracekit.columns.rows import NO_ROWS, NONE, unique
from tracekit.columns.strings import Names
from tracekit.correlate.findings import network
from tracekit.correlate.findings.cases import Finding, read_delays, split_by
from tracekit.correlate.findings.contention import XenFindings, thread_finding
from tracekit.correlate.findings.evidence import Evidence
from tracekit.correlate.findings.guests import kvm_findings, limit_findings
from tracekit.correlate.scheduling import STALL_NS, STATE_TABLES, StateIndex
from tracekit.model.catalog.verdicts import WEIGHTY_SHARE
from tracekit.model.tables import DerivedSink

# Threads queue behind each other on any healthy machine. Waits shorter than Linux's base time
# slice are a finding only if they take `WEIGHTY_SHARE` of all exchanges' time.
# Behind the services themselves, which share the load, that holds for any wait short of a stall.
_SLICE_NS = 3 * MILLISECOND


def derive_findings(index: StateIndex, sink: DerivedSink) -> None:
    tables = index.tables
    contention = _contention(index) if any(map(tables.has_rows, STATE_TABLES)) else ()
    drops = sorted(network.drops(tables), key=lambda finding: -len(finding.cases))
    delays = [*contention, *network.retransmissions(tables), *network.repeated_handshakes(tables)]
    delays.sort(key=lambda finding: -_weight(finding))
    for number, finding in enumerate([*drops, *delays], start=1):
        _emit(number, finding, sink)


def _weight(finding: Finding) -> float:
    """An idle CPU is a remedy for the same waits that another finding explains, and follows it."""
    return float(finding.cases.dur.sum()) * (0.5 if finding.code == "idle_cpu" else 1)


def _contention(index: StateIndex) -> Iterator[Finding]:
    topology, names = index.topology, Names()
    delays = read_delays(index.tables, topology, names)
    if (of_xen := delays.of_vcpu & ~topology.is_on_kvm[delays.machine]).any():
        yield from XenFindings(Evidence(delays[of_xen], index), topology)
    yield from kvm_findings(delays[delays.guest != NONE], topology, names)
    yield from limit_findings(index.tables, topology)
    delays = delays[~delays.of_vcpu & (delays.guest == NONE)]
    whole = sum(int(to_numpy(b[0], 0).sum()) for b in index.tables.batches("exchanges", ["dur"]))
    serving = [unique(names.encode(batch[0])) for batch in index.tables.batches("waits", ["_comm"])]
    services = np.concatenate([NO_ROWS, *serving])
    for own in map(delays.take, split_by(delays.machine, delays.comm)):
        is_long = own.dur >= np.where(np.isin(own.holder_comm, services), STALL_NS, _SLICE_NS)
        if is_long.any() or own.dur.sum() >= WEIGHTY_SHARE * whole:
            yield thread_finding(own, topology.names, names.all)


def _emit(number: int, finding: Finding, sink: DerivedSink) -> None:
    cases = finding.cases
    worst = cases.worst()
    dur, exchange = int(cases.dur[worst]), int(cases.exchange[worst])
    sink.emit(
        "findings",
        {
            "code": finding.code,
            "machine": finding.machine,
            "ts": int(cases.ts[worst]),
            "dur": None if dur == NONE else dur,
            "count": sum(cases.victims()),
            "exchange": None if exchange == NONE else exchange,
            "message": f"{finding.cause} {finding.evidence}",
            "advice": finding.advice,
            "_finding": number,
            "_cause": finding.cause,
        },
    )
    cases = cases[np.argsort(cases.ts, kind="stable")]
    columns = {
        name: null_if_negative(getattr(cases, name)) for name in ("dur", "exchange", "journey")
    }
    common = {"code": finding.code, "machine": finding.machine, "cause": finding.cause}
    sink.emit("_finding_cases", {"finding": number, **common, "ts": cases.ts, **columns})
