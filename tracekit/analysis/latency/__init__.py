"""Why requests were slow: a verdict for each service, and the story of one exchange.

`summary.explain` runs the steps: `evidence` gathers, `verdicts` judges and `wording` tells.
With only span files, `traced` gathers and `traced_wording` tells.
"""

from tracekit.model.tables import Derivation, DerivedSink, Tables


def _derive(tables: Tables, sink: DerivedSink) -> None:
    from tracekit.analysis.latency.summary import derive_verdicts

    derive_verdicts(tables, sink)


VERDICTS = Derivation(("verdicts",), ("exchanges", "connections", "spans"), _derive)
