"""Reading journeys back, and the promises that hold for those of any trace."""

from collections import Counter

import tracekit

_BROKEN_PROMISES = {
    "the hops of an exchange tile it": """
        from exchanges e full join (
            select exchange, min(ts) ts, sum(dur) dur, count(*) n, max(hop) last_hop
            from hops where exchange is not null group by 1) h using (exchange)
        where e.dur is distinct from h.dur or h.ts <> e.ts or last_hop <> n - 1""",
    "each hop starts where the last ended": """
        from hops where exchange is not null
        window w as (partition by exchange order by hop)
        qualify lag(ts + dur) over w <> ts or lag(to_point) over w <> from_point""",
    "no hop runs backwards": "from hops where dur < 0",
    "a journey takes each step once": """
        select journey from hops join journeys using (journey)
        group by journey, _points having count(*) <> _points - 1""",
    "journey ids ascend with time": """
        from journeys window w as (order by journey)
        qualify lag(ts) over w > ts or journey <> row_number() over w""",
    "exchange ids ascend with time": """
        from exchanges window w as (order by exchange)
        qualify lag(ts) over w > ts or lag(exchange) over w = exchange""",
    "each dated IP packet is one sighting": """
        select source, frame from (from packets where src is not null and ts is not null) p
        full join (from sightings where frame is not null) s using (source, frame)
        group by all having count(journey) <> 1 or count(src) <> 1""",
    "points are listed": "from sightings anti join points using (point)",
}


def rows(trace, query):
    return [tuple(row.values()) for row in trace.sql(query).to_pylist()]


def column(trace, query):
    return [value for (value,) in rows(trace, query)]


def followed(*inputs, **options):
    """Load a trace, and check every promise."""
    trace = tracekit.load(*inputs, **options)
    query = " union all ".join(
        f"(select '{promise}' from ({broken}) limit 1)"
        for promise, broken in _BROKEN_PROMISES.items()
    )
    broken = column(trace, query)
    assert not broken, broken
    return trace


def ways(trace, where="true"):
    """Count journeys by the points that they passed, such as `a b`, and their outcome."""
    outcomes = dict(rows(trace, f"select journey, outcome from journeys where {where}"))
    points = {journey: {} for journey in outcomes}
    for sighting in trace.table("sightings").to_pylist():
        points.get(sighting["journey"], {})[sighting["point"]] = None
    return Counter((" ".join(points[journey]), outcomes[journey]) for journey in outcomes)


def counted(trace, code):
    return sum(column(trace, f"select count from diagnostics where code = '{code}'"))
