"""Rows of the format-neutral tables that each follow from a single record."""

from collections.abc import Iterator, Sequence

import numpy as np

from tracekit.columns.arrow import Array, labels, null_if_negative
from tracekit.columns.rows import join
from tracekit.formats.xentrace import names
from tracekit.formats.xentrace.decoding import Event
from tracekit.formats.xentrace.layouts.scheduler import NO_SLICE_LIMIT
from tracekit.model.reading import Columns

# Each event's kind in `_scheduler_marks`, its scheduler, and the field that holds its value.
_MARKS = {
    "sched_switch_in": ("slice", None, "slice_ns"),
    "sched_switch_continue": ("slice", None, "slice_ns"),
    "credit_boost_start": ("boost", "credit", None),
    "credit_boost_end": ("unboost", "credit", None),
    "credit_rate_limit": ("rate_limit", "credit", "ran_ns"),
    "credit2_rate_limit": ("rate_limit", "credit2", "ran_ns"),
}


def neutral_rows(events: Sequence[Event]) -> Iterator[tuple[str, Columns]]:
    """Yield tables and their rows. A record without a time gives none."""
    for event in events:
        if event.name == "irq_handled":
            yield "slices", _irq_slices(event)
        elif event.name == "cpu_frequency":
            yield "counters", _frequencies(event)
    marked = [event for event in events if event.name in _MARKS]
    for kind in dict.fromkeys(_MARKS[event.name][0] for event in marked):
        marks = [_marks(event) for event in marked if _MARKS[event.name][0] == kind]
        yield "_scheduler_marks", {"kind": kind, **_in_order(marks)}


def _irq_slices(event: Event) -> Columns:
    """The record is written just after the handler, whose times are cut to 32 bits."""
    timed = event.times >= 0
    irqs, start, end = (event.fields[name][timed] for name in ("irq", "start_tsc", "end_tsc"))
    times, cpus = event.times[timed], event.cpus[timed]
    ends = times - (times.astype(np.uint32) - end).view(np.int32)
    return {
        "raw_ts": ends - (end - start),
        "_raw_end": ends,
        "track": names.IRQ_TRACKS.of(cpus),
        "category": "irq",
        "name": names.IRQS.of(irqs),
        "cpu": cpus,
    }


def _frequencies(event: Event) -> Columns:
    timed = event.times >= 0
    return {
        "raw_ts": event.times[timed],
        "track": names.FREQUENCY_TRACKS.of(event.cpus[timed]),
        "value": event.fields["new_mhz"][timed].astype(np.float64),
    }


def _marks(event: Event) -> dict[str, Array]:
    _, scheduler_name, field = _MARKS[event.name]
    values = np.full(len(event), -1, np.int64)
    if field:
        values[:] = event.fields[field]
        values[values == NO_SLICE_LIMIT] = -1
    scheduler = names.SCHEDULERS.index(scheduler_name) if scheduler_name else -1
    return {
        "row": event.rows,
        "raw_ts": event.times,
        "value": values,
        "scheduler": np.full(len(event), scheduler, np.int8),
        "cpu": event.cpus,
        "domain": event.ids("domain"),
        "vcpu": event.ids("vcpu"),
    }


def _in_order(parts: Sequence[dict[str, Array]]) -> Columns:
    """Join the marks of several events, leaving out the idle domain's."""
    joined = join(parts)
    order = np.argsort(joined.pop("row"), kind="stable")
    order = order[((joined["domain"] != names.IDLE_DOMAIN) & (joined["raw_ts"] >= 0))[order]]
    schedulers = labels(joined.pop("scheduler")[order], names.SCHEDULERS)
    return {"scheduler": schedulers} | {
        name: null_if_negative(v[order]) for name, v in joined.items()
    }
