"""Deriving journeys, exchanges and hops, in one pass over time."""

import numpy as np

from tracekit.columns.parallel import made_ahead
from tracekit.correlate.traffic.following import Follower
from tracekit.correlate.traffic.output import Writer
from tracekit.correlate.traffic.pairing import Pairer
from tracekit.model.diagnostics import Problem
from tracekit.model.tables import DerivedSink, Tables

AMBIGUOUS_PACKETS = Problem(
    "ambiguous_packets",
    "warning",
    "{count} packets look just like their neighbours, of which one is missing, so they were not "
    "followed from point to point; a longer snap length or a counter in the payload would help",
)
AMBIGUOUS_REQUESTS = Problem(
    "ambiguous_requests",
    "info",
    "{count} requests are left out of `exchanges`, as several were in flight and nothing says "
    "which reply is whose",
)


def derive(tables: Tables, sink: DerivedSink) -> None:
    follower, pairer = Follower(tables), Pairer()
    writer = Writer(follower, sink)
    for window in made_ahead(follower.windows()):
        paired = pairer.pair(window.followed, window.end, follower.is_group())
        writer.write_journeys(window, paired.pool)
        writer.write_exchanges(paired)
        journeys = window.followed.journeys
        doubtful = np.count_nonzero(journeys.doubtful_origin | journeys.doubtful_fate)
        sink.report(AMBIGUOUS_PACKETS, int(doubtful))
    if rest := pairer.finish(follower.is_group()):
        writer.write_exchanges(rest)
    sink.report(AMBIGUOUS_REQUESTS, pairer.doubtful_count)
    writer.write_points()
