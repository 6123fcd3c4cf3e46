"""Which tables are derived, and from what. Each stage is imported only if it runs."""

from tracekit.model.options import Options
from tracekit.model.tables import Derivation, DerivedSink, Tables


def derivations(options: Options) -> list[Derivation]:
    if options.no_correlate:
        return []
    return [
        Derivation(("points", "journeys", "sightings", "exchanges", "hops"), ("packets",), _follow),
        Derivation(("waits",), ("hops",), _lay_states),
    ]


def _follow(tables: Tables, sink: DerivedSink) -> None:
    from tracekit.correlate.exchanges.derive import derive

    derive(tables, sink)


def _lay_states(tables: Tables, sink: DerivedSink) -> None:
    from tracekit.correlate.waits.derive import derive_waits

    derive_waits(tables, sink)
