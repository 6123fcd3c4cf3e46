"""Describing each machine of each trace: mixes of what it did, and how long things took."""

from collections import defaultdict
from typing import NamedTuple

from tracekit.model.tables import Tables

# Rarer names are lumped together, so that a description stays small.
MOST_NAMES = 40
OTHER_NAMES = "(others)"

# Durations are counted in buckets 9% wide, which is exact enough and needs no sort.
_BUCKETS_PER_DOUBLING = 8

# A percentile of fewer values than this beyond it says more about chance than about the machine.
_FEWEST_IN_TAIL = 4

# Each gives trace, machine, aspect, name and count.
_MIXES = (
    """select trace, machine, format || ' events', name, count
    from (select trace, source, name, count(*) as count from events group by all)
    join sources using (trace, source)""",
    """select trace, machine, 'syscalls', name, count(*)
    from slices where category = 'syscall' group by all""",
    """select trace, machine, if(kind = 'clock', 'CPU', event) || ' samples', name, count
    from (
        select trace, machine, source, event, coalesce(symbol, module) as name, count(*) as count
        from samples group by all
    )
    join _sampled_events using (trace, machine, source, event) where kind <> 'tracepoint'""",
    "select trace, machine, 'packets', protocol, count(*) from packets group by all",
)

# Each gives trace, machine, aspect and dur.
_WAITS = (
    """select trace, machine, protocol || ' round trip', dur
    from (select trace, _point as point, protocol, dur from exchanges)
    join points using (trace, point)""",
    "select trace, _to_machine, 'hop from ' || from_point || ' to ' || to_point, dur from hops",
    """select s.trace, coalesce(m.machine, s.machine),
        if(m.machine is null, 'guests'' ', '') || 'wait for a physical CPU', dur
    from vcpu_states s
    left join machines m on (m.trace, m.host, m.domain) = (s.trace, s.machine, s.domain)
    where state = 'runnable'""",
    """select trace, machine, 'threads'' wait for a CPU', dur
    from thread_states where state = 'runnable'""",
)
_HANDLERS = "select trace, machine, concat_ws(' ', category, name), dur from slices"

# There are hundreds of handlers and calls, and in any trace chance gives one of them a long tail.
_PERCENTILES = {query: [50, 90, 99] for query in _WAITS} | {_HANDLERS: [50]}


class Subject(NamedTuple):
    trace: str
    machine: str


# By aspect, such as `syscalls`: how often each subject saw each name.
Mixes = dict[str, dict[Subject, dict[str, int]]]
# By aspect, such as `UDP round trip, p90`: each subject's value in ns.
Latencies = dict[str, dict[Subject, float]]


def list_subjects(archive: Tables) -> list[Subject]:
    rows = archive.sql("select distinct trace, machine from sources order by all").to_pylist()
    return [Subject(**row) for row in rows]


def count_mixes(archive: Tables) -> Mixes:
    mixes: Mixes = defaultdict(lambda: defaultdict(dict))
    for query in _MIXES:
        rows = archive.sql(f"""
            with counted as (
                select trace, machine, aspect, coalesce(name, '(unknown)') as name, sum(n) as n
                from ({query}) _(trace, machine, aspect, name, n) group by all
            ), ranked as (
                select *, row_number() over (
                    partition by trace, machine, aspect order by n desc, name
                ) as rank from counted
            )
            select trace, machine, aspect, if(rank <= {MOST_NAMES}, name, '{OTHER_NAMES}'),
                sum(n)::bigint
            from ranked group by all order by all""")
        for trace, machine, aspect, name, count in zip(*rows.to_pydict().values(), strict=True):
            mixes[aspect][Subject(trace, machine)][name] = count
    return mixes


def measure_latencies(archive: Tables) -> Latencies:
    latencies: Latencies = defaultdict(dict)
    for query, percentiles in _PERCENTILES.items():
        rows = archive.sql(f"""
            with counted as (
                select trace, machine, aspect, count(*) as n,
                    round(log2(greatest(dur, 1)) * {_BUCKETS_PER_DOUBLING}) as bucket
                from ({query}) _(trace, machine, aspect, dur)
                where dur is not null and machine is not null and aspect is not null group by all
            ), summed as (
                select *, sum(n) over own as total, sum(n) over (own order by bucket) as so_far
                from counted window own as (partition by trace, machine, aspect)
            )
            select trace, machine, aspect || ', p' || percent,
                2 ** (min(bucket) / {_BUCKETS_PER_DOUBLING})
            from summed, unnest({percentiles}) _(percent)
            where so_far * 100 >= total * percent
                and total * (100 - percent) >= {_FEWEST_IN_TAIL} * 100
            group by all order by all""")
        for trace, machine, aspect, ns in zip(*rows.to_pydict().values(), strict=True):
            latencies[aspect][Subject(trace, machine)] = ns
    return latencies
