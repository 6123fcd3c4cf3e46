"""Which tables are derived, and from what. Each stage is imported only if it runs."""

from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING

from tracekit.model.catalog import journeys
from tracekit.model.catalog.network import CONNECTION_COLUMNS
from tracekit.model.options import Options
from tracekit.model.tables import Derivation, DerivedSink, Tables

if TYPE_CHECKING:
    from tracekit.correlate.scheduling import StateIndex


def derivations(options: Options) -> list[Derivation]:
    # Without requests from packets this does not run, and `spans` stays as the files gave it.
    outputs = "spans", "_reported_exchanges"
    spans = Derivation(outputs, ("_requests",), partial(_add_spans, options))
    if options.no_correlate:
        return [spans]
    index = cache(_state_index)
    return [
        Derivation(
            ("connections", "_tcp_stalls"), ("packets",), _track, {"packets": CONNECTION_COLUMNS}
        ),
        Derivation(
            tuple(table.name for table in journeys.TABLES), ("connections", "packets"), _follow
        ),
        Derivation(
            ("_calls", "_pool_waits"),
            ("exchanges",),
            partial(_tie_calls, index),
            {"exchanges": ("parent",)},
        ),
        Derivation(
            ("_throttles",), ("thread_states", "vcpu_states"), partial(_find_throttles, index)
        ),
        Derivation(("waits",), ("hops",), partial(_lay_states, index)),
        Derivation(("findings", "_finding_cases"), ("journeys",), partial(_find, index)),
        Derivation(("_containers",), ("_threads",), _tie_containers),
        spans,
    ]


def _track(tables: Tables, sink: DerivedSink) -> None:
    from tracekit.correlate.connections.derive import derive_connections

    derive_connections(tables, sink)


def _follow(tables: Tables, sink: DerivedSink) -> None:
    from tracekit.correlate.traffic.derive import derive

    derive(tables, sink)


def _tie_containers(tables: Tables, sink: DerivedSink) -> None:
    from tracekit.correlate.containers import derive_containers

    derive_containers(tables, sink)


def _state_index(tables: Tables) -> "StateIndex":
    from tracekit.correlate.scheduling import StateIndex

    return StateIndex(tables)


def _tie_calls(index: Callable[[Tables], "StateIndex"], tables: Tables, sink: DerivedSink) -> None:
    from tracekit.correlate.calls.derive import derive_calls

    derive_calls(index(tables), sink)


def _find_throttles(
    index: Callable[[Tables], "StateIndex"], tables: Tables, sink: DerivedSink
) -> None:
    from tracekit.correlate.caps import derive_caps
    from tracekit.correlate.throttling import derive_throttles

    derive_throttles(index(tables), sink)
    derive_caps(index(tables), sink)


def _lay_states(index: Callable[[Tables], "StateIndex"], tables: Tables, sink: DerivedSink) -> None:
    from tracekit.correlate.waits.derive import derive_waits

    derive_waits(index(tables), sink)


def _add_spans(options: Options, tables: Tables, sink: DerivedSink) -> None:
    from tracekit.correlate.spans.derive import derive_spans

    derive_spans(tables, sink, correlate=not options.no_correlate)


def _find(index: Callable[[Tables], "StateIndex"], tables: Tables, sink: DerivedSink) -> None:
    from tracekit.correlate.findings.derive import derive_findings

    derive_findings(index(tables), sink)
