"""The time taken by each step of the way, in slow exchanges and in the others."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from tracekit.analysis.distribution import Distribution, Percentiles
from tracekit.analysis.latency.services import SERVER_LAYERS, Service
from tracekit.columns.arrow import Mask, is_valid, to_numpy
from tracekit.columns.groups import IdSet, rows_by_group
from tracekit.model.queries import rows_of
from tracekit.model.tables import Tables

STEP_KEY = ("kind", "from_point", "to_point")
_COLUMNS = (*STEP_KEY, "hop", "dur", "error_ns")
_KINDS_IN_ORDER = ("request_rest", "request", "turn", "reply_rest", "reply", None)


@dataclass(frozen=True)
class Step:
    """Times are in ns. `spread` is over the `count` hops that took this step.

    The means are over all slow exchanges and over all others, so each adds up to their mean round
    trip. `error_ns` is the largest clock error of a hop, or None if one has no bound.
    """

    name: str
    count: int
    spread: Percentiles
    total: int
    slow_mean: float
    usual_mean: float
    error_ns: int | None


@dataclass
class _Tally:
    times: Distribution = field(default_factory=Distribution)
    slow_total: int = 0
    hop_total: int = 0
    errors: list[int] = field(default_factory=list)


class StepNames:
    def __init__(self, tables: Tables) -> None:
        self._points = {row["point"]: row for row in tables.rows("points")}

    def name(self, kind: str | None, origin: str, target: str) -> str:
        if kind in ("request_rest", "reply_rest"):
            return f"rest of the {kind.removesuffix('_rest')}"
        if kind != "turn":
            return f"{origin} → {target}"
        point = self._points.get(origin)
        # With only one machine's view, even a guest's interface may lead to a remote server.
        is_seen_arriving = any(
            point and p["machine"] != point["machine"] for p in self._points.values()
        )
        if (
            point
            and point["layer"] in SERVER_LAYERS
            and (is_seen_arriving or not point["interface"])
        ):
            return f"inside {point['machine']}"
        return "server's turn" + f" at {origin}" * (len(self._points) > 1)


def exchange_steps(tables: Tables, service: Service, answered: IdSet, slow: IdSet) -> list[Step]:
    hops = (
        (rows, slow.contains(to_numpy(rows["exchange"])))
        for rows in rows_of(answered, tables, "hops", _COLUMNS)
    )
    return _steps(hops, StepNames(tables), service.slow, service.answered - service.slow)


def one_way_steps(tables: Tables) -> list[Step]:
    """The steps of the packets that belong to no answered exchange. Their means are 0."""

    def hops() -> Iterator[tuple[pa.RecordBatch, Mask]]:
        for batch in tables.batches("hops", ["exchange", *_COLUMNS]):
            rows = batch.filter(~is_valid(batch["exchange"]))
            yield rows, np.zeros(len(rows), np.bool_)

    return _steps(hops(), StepNames(tables), 0, 0)


def _steps(
    hops: Iterable[tuple[pa.RecordBatch, Mask]], names: StepNames, slow: int, usual: int
) -> list[Step]:
    """List the steps in the order in which they are taken."""
    tallies: dict[tuple[str | None, str, str], _Tally] = defaultdict(_Tally)
    for batch, is_slow in hops:
        times, errors, places = (to_numpy(batch[name]) for name in ("dur", "error_ns", "hop"))
        for key, rows in rows_by_group(batch, STEP_KEY):
            tally, own = tallies[key], times[rows]
            tally.times.add(own)
            tally.slow_total += int(own[is_slow[rows]].sum())
            tally.hop_total += int(places[rows].sum())
            tally.errors += [int(errors[rows].min()), int(errors[rows].max())]
    placed = []
    for key, tally in tallies.items():
        count, total = tally.times.count, tally.times.total
        step = Step(
            names.name(*key),
            count,
            tally.times.percentiles(),
            total,
            tally.slow_total / slow if slow else 0,
            (total - tally.slow_total) / usual if usual else 0,
            None if min(tally.errors) < 0 else max(tally.errors),
        )
        placed.append((_KINDS_IN_ORDER.index(key[0]), tally.hop_total / count, step))
    return [step for *_, step in sorted(placed, key=lambda entry: entry[:2])]
