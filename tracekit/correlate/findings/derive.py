"""Derive `findings`: losses first, then delays by their total."""

from collections.abc import Iterator

import numpy as np

from tracekit.columns.arrow import null_if_negative
from tracekit.columns.rows import NONE
from tracekit.correlate.findings import network
from tracekit.correlate.findings.cases import Finding
from tracekit.correlate.findings.contention import VcpuFindings, thread_findings
from tracekit.correlate.findings.delays import read_delays
from tracekit.correlate.findings.evidence import Evidence
from tracekit.correlate.waits.roster import Roster
from tracekit.correlate.waits.states import has_scheduling
from tracekit.model.tables import DerivedSink, Tables


def derive_findings(tables: Tables, sink: DerivedSink) -> None:
    drops = sorted(network.drops(tables), key=lambda finding: -len(finding.cases))
    delays = [*_contention(tables), *network.retransmissions(tables)]
    delays.sort(key=lambda finding: -_weight(finding))
    for number, finding in enumerate([*drops, *delays], start=1):
        _emit(number, finding, sink)


def _weight(finding: Finding) -> float:
    """An idle CPU is a remedy for the same waits that another finding explains, and follows it."""
    return float(finding.cases.dur.sum()) * (0.5 if finding.code == "idle_cpu" else 1)


def _contention(tables: Tables) -> Iterator[Finding]:
    if not has_scheduling(tables):
        return
    roster = Roster(tables)
    delays, comms = read_delays(tables, roster)
    if delays.of_vcpu.any():
        evidence = Evidence(delays[delays.of_vcpu], tables, roster)
        yield from VcpuFindings(evidence, roster.names, roster.domain)
    yield from thread_findings(delays[~delays.of_vcpu], roster.names, comms)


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
