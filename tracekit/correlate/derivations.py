"""Which tables are derived, and from what. Each stage is imported only if it runs."""

from functools import partial

from tracekit.model.options import Options
from tracekit.model.tables import Derivation, DerivedSink, Tables


def derivations(options: Options) -> list[Derivation]:
    # Without requests from packets this does not run, and `spans` stays as the files gave it.
    outputs = "spans", "_reported_exchanges"
    spans = Derivation(outputs, ("_requests",), partial(_add_spans, options))
    if options.no_correlate:
        return [spans]
    return [
        Derivation(("points", "journeys", "sightings", "exchanges", "hops"), ("packets",), _follow),
        Derivation(("waits",), ("hops",), _lay_states),
        Derivation(("findings", "_finding_cases"), ("journeys",), _find),
        spans,
    ]


def _follow(tables: Tables, sink: DerivedSink) -> None:
    from tracekit.correlate.traffic.derive import derive

    derive(tables, sink)


def _lay_states(tables: Tables, sink: DerivedSink) -> None:
    from tracekit.correlate.waits.derive import derive_waits

    derive_waits(tables, sink)


def _add_spans(options: Options, tables: Tables, sink: DerivedSink) -> None:
    from tracekit.correlate.spans.derive import derive_spans

    derive_spans(tables, sink, correlate=not options.no_correlate)


def _find(tables: Tables, sink: DerivedSink) -> None:
    from tracekit.correlate.findings.derive import derive_findings

    derive_findings(tables, sink)
