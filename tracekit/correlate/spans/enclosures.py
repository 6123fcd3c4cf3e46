"""Spans and captured requests that lie inside one another, although their clocks differ."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tracekit.columns.arrow import Int64s, Mask, to_numpy
from tracekit.columns.spool import SpooledRows
from tracekit.model.queries import by_partition
from tracekit.model.tables import Tables

# Budget: more calls between two clocks than this are sampled.
_MOST_CALLS = 20_000
# Chosen. With fewer calls, a drift cannot be told from the spread of their delays.
_CALLS_FOR_DRIFT = 16
_US, _MS = 10**3, 10**6
# Chosen. A server often closes its span a little after its client has the reply.
_LINGERING_NS = _MS

_TIMED = """
select trace_id, span_id, parent_id, kind, status, _shared, source || '#' || _clock as clock,
       coalesce(service, '') as service, raw_ts as first, _raw_end as last,
       coalesce(service, '') in (
           select coalesce(service, '') from spans where kind = 'client' and raw_ts is not null
           group by all
       ) as has_calls
from spans where raw_ts is not null
"""
_TRACED = """
select trace_id, span_id, source, raw_ts, _raw_end from _requests where trace_id is not null
"""

_PAIRS = """
with parents as (
    -- Parts of a span are joined. An id that several clocks claim ties nothing.
    select trace_id, span_id, _shared as is_shared, min(clock) as clock, min(kind) as kind,
           bool_or(status = 'error') as failed, min(first) as first, max(last) as last,
           arg_min(has_calls, service) as has_calls,
           count(*) over (partition by trace_id, span_id) > 1 as has_two_sides
    from timed group by trace_id, span_id, _shared having min(clock) = max(clock)
), captured as (
    select trace_id, span_id, source as clock, min(raw_ts) as first, min(_raw_end) as last
    from traced group by all having count(*) = 1
), pairs as (
    select p.clock as outside, c.clock as inside, p.first, p.last, c.first as start, c.last as stop,
           -- Where calls have spans of their own, any other child may be a task that runs later.
           (not p.failed and p.kind is distinct from 'producer'
            and c.kind is distinct from 'consumer'
            and (p.kind = 'client' or not p.has_calls)) is true as is_awaited,
           p.kind is not distinct from 'client' as is_call
    from timed c join parents p
      on p.trace_id = c.trace_id and p.span_id = if(c._shared, c.span_id, c.parent_id)
    where p.clock != c.clock
      and if(c._shared, not p.is_shared, p.is_shared or not p.has_two_sides)
    union all
    select p.clock, r.clock, p.first, p.last, r.first, r.last, not p.failed, true
    from parents p join captured r using (trace_id, span_id) where not p.is_shared
    union all
    select r.clock, s.clock, r.first, r.last, s.first, s.last, true, true
    from timed s join captured r
      on r.trace_id = s.trace_id and r.span_id = if(s._shared, s.span_id, s.parent_id)
    where s.kind = 'server'
)
select outside, inside, first, last, start, is_call, is_awaited and last is not null as is_awaited,
       if(stop - start <= last - first, stop, start) as stop
from pairs
"""
_SAMPLED = f"""
from pairs
qualify row_number() over (partition by outside, inside order by hash(start)) <= {_MOST_CALLS}
order by outside, inside, start, first, last, stop
"""


@dataclass(frozen=True, eq=False)
class Enclosures:
    """Intervals on the clock `inside` that began after their parents on `outside`, in raw time.

    One that `is_awaited` should also stop before its parent's `last`, and if it `is_call`, it
    cannot have started any later. `stop` is its start if it is too long to fit.
    """

    outside: str
    inside: str
    first: Int64s
    last: Int64s
    start: Int64s
    stop: Int64s
    is_awaited: Mask
    is_call: Mask

    @cached_property
    def rounding(self) -> int:
        """Some libraries record whole milliseconds."""
        return _MS if not (self.first % _MS).any() or not (self.start % _MS).any() else _US

    @cached_property
    def fitting(self) -> tuple[float, float]:
        """The least and the most that `inside` can be moved later, for each to lie inside."""
        least, most = float((self.first - self.start).max()), self._room(self.stop, self.is_awaited)
        # Failing that, some were not waited for.
        fitting = most[most >= least]
        return least, float(fitting.min() if len(fitting) else most.max(initial=least))

    @cached_property
    def tolerated(self) -> tuple[float, float]:
        """The same, with the allowances that a healthy trace needs."""
        ends = self._room(self.stop, self.is_awaited)
        starts = self._room(self.start, self.is_awaited & self.is_call)
        most = np.median(ends) + _LINGERING_NS if len(ends) else np.inf
        least = self.fitting[0]
        return least - self.rounding, float(starts.min(initial=most)) + self.rounding

    @property
    def is_broken(self) -> bool:
        return not self.tolerated[0] <= 0 <= self.tolerated[1]

    @property
    def width(self) -> float:
        """How far `inside` can be moved among the places that fit."""
        return abs(self.fitting[1] - self.fitting[0]) if self.is_awaited.any() else np.inf

    @property
    def may_drift(self) -> bool:
        """Whether no one offset fits all the calls, and they are enough to show a drift."""
        ends = self._room(self.stop, self.is_awaited)
        return len(ends) >= _CALLS_FOR_DRIFT and bool(ends.min() < self.fitting[0])

    def _room(self, times: Int64s, rows: Mask) -> np.typing.NDArray[np.float64]:
        return (self.last - times)[rows].astype(np.float64)


def find_enclosures(tables: Tables) -> list[Enclosures]:
    """Return those of each two clocks. `tables` are the decoded ones."""
    timed, traced = map(tables.sql_batches, (_TIMED, _TRACED))
    paired = by_partition(tables, _PAIRS, "trace_id", timed=timed, traced=traced)
    found = tables.sql(_SAMPLED, pairs=SpooledRows(paired.schema, paired))
    found = found.append_column("row", [np.arange(len(found))])
    pairs = found.group_by(["outside", "inside"], use_threads=False).aggregate([("row", "min_max")])
    columns = [to_numpy(found[n], 0) for n in ("first", "last", "start", "stop")]
    columns += [to_numpy(found[n]) for n in ("is_awaited", "is_call")]
    return [
        Enclosures(outside, inside, *(column[rows["min"] : rows["max"] + 1] for column in columns))
        for outside, inside, rows in zip(*pairs.to_pydict().values(), strict=True)
    ]
