"""Rows of the format-neutral tables that each follow from a single record."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tracekit.columns.arrow import Array, labels, null_if_negative
from tracekit.formats.xentrace import names
from tracekit.formats.xentrace.decoding import Event
from tracekit.formats.xentrace.layouts.scheduler import NO_SLICE_LIMIT
from tracekit.model.reading import Columns


@dataclass(frozen=True)
class _Mark:
    """What an event means in `_scheduler_marks`. `value` is the field that holds the value."""

    kind: str
    scheduler: str | None = None
    value: str | None = None


_MARKS = {
    "sched_switch_in": _Mark("slice", value="slice_ns"),
    "sched_switch_continue": _Mark("slice", value="slice_ns"),
    "credit_boost_start": _Mark("boost", "credit"),
    "credit_boost_end": _Mark("unboost", "credit"),
    "credit_rate_limit": _Mark("rate_limit", "credit", "ran_ns"),
    "credit2_rate_limit": _Mark("rate_limit", "credit2", "ran_ns"),
}


def neutral_rows(events: Sequence[Event]) -> Iterator[tuple[str, Columns]]:
    """Yield tables and their rows. A record without a time gives none."""
    for event in events:
        if event.name == "irq_handled":
            yield "slices", _irq_slices(event)
        elif event.name == "cpu_frequency":
            yield "counters", _frequencies(event)
    marked = [event for event in events if event.name in _MARKS]
    for kind in dict.fromkeys(_MARKS[event.name].kind for event in marked):
        marks = [_marks(event) for event in marked if _MARKS[event.name].kind == kind]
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
    mark = _MARKS[event.name]
    values = np.full(len(event), -1, np.int64)
    if mark.value:
        values[:] = event.fields[mark.value]
        values[values == NO_SLICE_LIMIT] = -1
    scheduler = names.SCHEDULERS.index(mark.scheduler) if mark.scheduler else -1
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
    joined = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    order = np.argsort(joined.pop("row"), kind="stable")
    order = order[((joined["domain"] != names.IDLE_DOMAIN) & (joined["raw_ts"] >= 0))[order]]
    schedulers = labels(joined.pop("scheduler")[order], names.SCHEDULERS)
    return {"scheduler": schedulers} | {
        name: null_if_negative(v[order]) for name, v in joined.items()
    }
