"""What the time of some exchanges was spent on, and how to say it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import to_numpy, with_columns
from tracekit.columns.groups import distinct_values
from tracekit.model.catalog.waits import KINDS
from tracekit.model.tables import Tables
from tracekit.text import and_others

WAIT_LABELS = ("kind", "machine", "_comm", "_holder", "reason", "cpu")
WAIT_COLUMNS = (*WAIT_LABELS, "dur")
_Identity = tuple[str, str | None, str | None, str | None]

# A holder with this share of a waiter's time is named alone: the others would be a rounding error.
_NEARLY_ALL = 0.9


@dataclass(frozen=True)
class WaitTotal:
    """Waits of one kind, sufferer and holder. `reason` is the one that most of `total` ns had."""

    kind: str
    machine: str | None
    thread: str | None
    holder: str | None
    reason: str | None
    cpus: tuple[int, ...]
    total: int
    # How many more holders there were.
    others: int = 0

    @property
    def cause(self) -> str:
        """Its `cause` in `verdicts`."""
        return KINDS[self.kind].cause_for(self.reason)

    @property
    def is_contention(self) -> bool:
        return self.cause == "cpu_contention" and self.holder is not None

    @property
    def culprit(self) -> str | None:
        return KINDS[self.kind].culprits.get(self.reason or "", self.holder)

    @property
    def who(self) -> str:
        if KINDS[self.kind].stops_vcpu(self.reason):
            return f"{self.machine}'s vCPU"
        return (self.thread or "a thread") + (f" in {self.machine}" if self.machine else "")

    @property
    def clause(self) -> str:
        """Such as "web's vCPU waited for pCPU 1, held by hog"."""
        kind, cpu = KINDS[self.kind], self.cpus[0] if len(self.cpus) == 1 else None
        is_own = kind.is_of_vcpu and self.holder == self.machine
        holders = self.holder and and_others(self.holder + " itself" * is_own, self.others)
        return kind.fill(kind.phrases.get(self.reason or "", kind.phrase), self.who, holders, cpu)

    @property
    def label(self) -> str:
        """Such as "web behind hog"."""
        kind = KINDS[self.kind]
        return kind.fill(kind.brief, self.thread or self.machine or "a thread", self.holder)


class WaitTotals:
    """Adds up waits, given their `WAIT_LABELS`."""

    def __init__(self) -> None:
        self._totals: Counter[tuple[Any, ...]] = Counter()

    def __add__(self, other: "WaitTotals") -> "WaitTotals":
        both = WaitTotals()
        both._totals = self._totals + other._totals
        return both

    def add(self, labels: Sequence[Any], total: int) -> None:
        self._totals[tuple(labels)] += total

    def by_reason(self) -> Counter[str | None]:
        totals: Counter[str | None] = Counter()
        for (*_, reason, _), total in self._totals.items():
            totals[reason] += total
        return totals

    def largest_first(self) -> list[WaitTotal]:
        reasons: dict[_Identity, Counter[str | None]] = defaultdict(Counter)
        cpus: dict[_Identity, set[int]] = defaultdict(set)
        for (*who, reason, cpu), total in self._totals.items():
            reasons[_identity(*who)][reason] += total
            cpus[_identity(*who)] |= {cpu} - {None}
        waits = [
            WaitTotal(*key, times.most_common(1)[0][0], tuple(sorted(cpus[key])), times.total())
            for key, times in reasons.items()
        ]
        return sorted(waits, key=lambda each: -each.total)


def without_lone_machine(waits: pa.RecordBatch, tables: Tables) -> pa.RecordBatch:
    """Clear `machine` where the trace has only one, so that no sentence needs to name it."""
    if len(tables.rows("machines")) > 1 or tables.has_rows("_domains"):
        return waits
    return with_columns(waits, machine=pa.nulls(len(waits), waits["machine"].type))


def described(wait: Mapping[str, Any]) -> WaitTotal:
    """Describe one row of `waits`."""
    kind, machine, thread, holder, reason, cpu = (wait[name] for name in WAIT_LABELS)
    cpus = () if cpu is None else (cpu,)
    return WaitTotal(*_identity(kind, machine, thread, holder), reason, cpus, wait["dur"])


def total_waits(waits: Iterable[pa.RecordBatch]) -> list[WaitTotal]:
    """Add up rows of `waits`, and put the largest total first."""
    found = WaitTotals()
    for batch in waits:
        groups, values = distinct_values(batch, WAIT_LABELS)
        totals = np.bincount(groups, to_numpy(batch["dur"])).tolist()
        for labels, total in zip(values, totals, strict=True):
            found.add(labels, int(total))
    return found.largest_first()


def with_holders_joined(waits: Sequence[WaitTotal]) -> list[WaitTotal]:
    """Make one total of a waiter's waits behind all others, named after the longest holder."""
    alike: dict[object, list[WaitTotal]] = defaultdict(list)
    for each in waits:
        waiter = each.kind, each.machine, each.thread
        alike[waiter if each.is_contention else each].append(each)
    return sorted(map(_joined, alike.values()), key=lambda each: -each.total)


def _joined(waits: Sequence[WaitTotal]) -> WaitTotal:
    """A holder with nearly all of the time stands alone, with only its own."""
    main, total = waits[0], sum(each.total for each in waits)
    if main.holder is None or main.total >= _NEARLY_ALL * total:
        return main
    cpus = tuple(sorted({cpu for each in waits for cpu in each.cpus}))
    return replace(main, others=len(waits) - 1, cpus=cpus, total=total)


def _identity(kind: str, machine: str | None, thread: str | None, holder: str | None) -> _Identity:
    """A vCPU's wait is the same whichever thread it stopped, and the unexplained is all one."""
    if kind == "unexplained":
        return kind, None, None, None
    return kind, machine, None if KINDS[kind].is_of_vcpu else thread, holder
