"""One verdict for each service: what its clients lost, and to what.

The loss is the slow requests' excess over the usual ones or, when all are slow alike, their whole
time. Lookups, handshakes and failures add to it. A cause is named only if it has most of the loss.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from tracekit.analysis.latency.evidence import Evidence, Group
from tracekit.analysis.latency.setbacks import FAILED_REQUESTS, FAILURES, NOTICEABLE_NS, Setback
from tracekit.analysis.latency.waits import WaitTotal
from tracekit.columns.intervals import MICROSECOND, MILLISECOND, SECOND
from tracekit.model.catalog.connections import STALL_WAITS
from tracekit.model.catalog.verdicts import WEIGHTY_SHARE

# Less than this is the jitter of any loaded machine or busy link.
_JITTER_NS = 10 * MILLISECOND
# Unless it is a pattern: it hits this many requests and this share, and is most of all the time.
_SHORTEST_PATTERN_NS, _FEWEST_IN_PATTERN = 2 * MILLISECOND, 10
_PATTERN_RATE, _PATTERN_SHARE = 0.1, 0.75
# A known holder of the CPU is worth naming for less, such as for Xen's rate limit of 1 ms, but
# only if it takes this much of all the time.
_SHORTEST_CONTENTION_NS, _HEAVY_CONTENTION = 500 * MICROSECOND, 0.25
# Failures are worth acting on, however quick, from the rate at which a 99% target is missed.
_FAILURE_RATE = 0.01
# A lookup, two handshakes and a reply of a few segments take up to this many.
_FEW_ROUND_TRIPS = 6
# What the path costs every request must not hide setbacks that cost this share of it.
_FAULT_SHARE = 0.2
# Even by satellite.
_LONGEST_ROUND_TRIP_NS = SECOND
# These take some of every request's time, so they must take long to be a problem.
_ORDINARY_CAUSES = ("server", "backend", "network", "dns", "disk", "unknown")


class Scope(Enum):
    """Which of a service's requests were slow."""

    NONE = auto()
    TAIL = auto()
    ALL = auto()
    # It has no requests, and its connections are one-way streams.
    STREAMS = auto()


@dataclass
class Verdict:
    """`lost` is the time by cause: that in `waits`, which are the requests', and in `setbacks`."""

    evidence: Evidence
    scope: Scope = Scope.NONE
    lost: Counter[str] = field(default_factory=Counter)
    waits: Sequence[WaitTotal] = ()
    setbacks: Sequence[Setback] = ()
    # These are filled in last: the worst case, and what `wording` says.
    exchange: int | None = None
    connection: int | None = None
    trace_id: str | None = None
    culprit: str | None = None
    headline: str = ""
    details: str = ""
    advice: str | None = None

    @property
    def delay_ns(self) -> int:
        return self.lost.total()

    @property
    def is_timed(self) -> bool:
        """A reply was seen, on a clock that ticks."""
        return self.evidence.service.times.max > 0

    @property
    def cause(self) -> str:
        if not self.lost:
            return "healthy" if self.is_timed else "unknown"
        cause, lost = self.lost.most_common(1)[0]
        return cause if 2 * lost > self.delay_ns else "unknown"

    @property
    def share(self) -> float | None:
        return (
            self.lost[self.cause] / self.delay_ns if self.lost and self.lost[self.cause] else None
        )

    @property
    def setback(self) -> Setback | None:
        """The setback that is most of the cause, if the requests' own waits are not."""
        own = [each for each in self.setbacks if each.cause == self.cause]
        if 2 * sum(max(each.total, 1) for each in own) <= self.lost[self.cause]:
            return None
        return max(own, key=lambda each: (each.total, each.count), default=None)

    @property
    def slow(self) -> int:
        counts = {Scope.TAIL: self.evidence.slow.count, Scope.ALL: self.evidence.service.answered}
        return counts.get(self.scope, 0)

    @property
    def unanswered(self) -> int:
        return sum(each.count for each in self.evidence.setbacks if each.kind in FAILED_REQUESTS)

    @property
    def groups(self) -> list[Group]:
        """The exchanges that it is about."""
        evidence = self.evidence
        return [evidence.slow] if self.scope == Scope.TAIL else [evidence.slow, evidence.usual]

    @property
    def worst(self) -> tuple[int | None, int | None]:
        """The worst case's exchange and connection."""
        if setback := self.setback:
            return setback.exchange, setback.connection
        group = self.evidence.slow if self.evidence.slow.count else self.evidence.usual
        return (group.worst[0], group.worst[2]) if group.count else (None, None)


def judge(evidence: Sequence[Evidence]) -> list[Verdict]:
    """Return the verdicts by rank. A service with no request is listed only for a problem."""
    fronts = [_judge(each, True) for each in evidence if not each.is_backend]
    # A backend's short waits for a CPU are jitter, unless such waits also hold up a front service.
    is_felt = not fronts or any(each.cause == "cpu_contention" for each in fronts)
    backends = [_judge(each, is_felt) for each in evidence if each.is_backend]
    verdicts = [each for each in (*fronts, *backends) if each.lost or each.evidence.service.count]
    return sorted(
        verdicts,
        key=lambda each: (
            not each.lost,
            not each.lost and not each.is_timed,
            each.evidence.is_backend,
            -each.delay_ns,
            -each.evidence.service.times.total,
        ),
    )


def _judge(evidence: Evidence, minds_short_waits: bool) -> Verdict:
    verdict = Verdict(evidence)
    verdict.setbacks = [each for each in evidence.setbacks if _matters(each, evidence)]
    tail, alike = _tail(evidence, minds_short_waits), _all_alike(evidence, minds_short_waits)
    faults = sum(each.total for each in verdict.setbacks if each.cause != "network")
    if 2 * alike["network"] > alike.total() and faults >= _FAULT_SHARE * alike.total():
        alike = Counter()
    if alike.total() > 2 * tail.total():
        both = evidence.slow.waits + evidence.usual.waits
        verdict.scope, verdict.lost, verdict.waits = Scope.ALL, alike, both.largest_first()
    elif tail:
        verdict.scope, verdict.lost, verdict.waits = Scope.TAIL, tail, evidence.slow.totals
    elif waits := _stream_waits(evidence):
        verdict.scope, verdict.lost, verdict.waits = Scope.STREAMS, _by_cause(waits), waits
    for setback in verdict.setbacks:
        verdict.lost[setback.cause] += max(setback.total, 1)
    return verdict


def _by_cause(waits: Sequence[WaitTotal]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for each in waits:
        totals[each.cause] += each.total
    return totals


def _tail(evidence: Evidence, minds_short_waits: bool) -> Counter[str]:
    """Return the slow requests' excess by cause, if it is worth acting on."""
    slow, usual = evidence.slow, evidence.usual
    if not slow.count:
        return Counter()
    expected = {c: ns * slow.count // usual.count for c, ns in _by_cause(usual.totals).items()}
    excess = _by_cause(slow.totals) - Counter(expected)
    total = slow.total - usual.total * slow.count // usual.count
    excess = _scaled(excess or Counter(unknown=1), total)
    each, whole = total / slow.count, slow.total + usual.total
    cause = excess.most_common(1)[0][0]
    if minds_short_waits and _is_contended(slow, whole):
        return excess
    round_trips = _FEW_ROUND_TRIPS if cause == "network" else 2
    is_frequent = slow.count >= max(_FEWEST_IN_PATTERN, _PATTERN_RATE * (slow.count + usual.count))
    is_pattern = minds_short_waits and is_frequent and total >= _PATTERN_SHARE * whole
    least = _SHORTEST_PATTERN_NS if is_pattern else _JITTER_NS
    if cause in _ORDINARY_CAUSES and (slow.count == 1 or evidence.service.protocol == "DNS"):
        # One request alone shows no pattern, and a resolver has to look up what it has not cached.
        least = NOTICEABLE_NS
    is_long = each >= max(least, round_trips * slow.rtt / slow.count)
    return excess if is_long and (total >= WEIGHTY_SHARE * whole or each >= SECOND) else Counter()


def _all_alike(evidence: Evidence, minds_short_waits: bool) -> Counter[str]:
    """Return all the requests' time by cause, if even the usual ones are slow."""
    usual, slow, service = evidence.usual, evidence.slow, evidence.service
    if not usual.count:
        return Counter()
    own = _by_cause(usual.totals)
    undivided = sum(each.total for each in usual.totals if each.reason == "undivided")
    if (doubtful := min(undivided, usual.path_bound)) < _LONGEST_ROUND_TRIP_NS * usual.count:
        # Nothing tells that time from a long path.
        own.update(server=-doubtful, unknown=doubtful)
    # The client also waited for its handshakes, and for the path up to the capture point.
    own["network"] += evidence.setup.round_trips * usual.count // service.count
    own["network"] += usual.rtt_to_client
    cause, spent = own.most_common(1)[0]
    least = NOTICEABLE_NS if cause in _ORDINARY_CAUSES else _JITTER_NS
    if cause == "network" and spent <= _FEW_ROUND_TRIPS * usual.rtt:
        # A long path is no fault, but may hide one that is as long.
        del own["network"]
        cause, spent = (own.most_common(1) or [(cause, 0)])[0]
        least = max(least, usual.rtt // usual.count) if cause in _ORDINARY_CAUSES else _JITTER_NS
    # An echo takes one round trip, however long that is.
    is_slow = spent >= least * usual.count and service.protocol != "ICMP"
    if not is_slow and not (minds_short_waits and _is_contended(usual, usual.total)):
        return Counter()
    return own + _by_cause(slow.totals)


def _is_contended(group: Group, whole: int) -> bool:
    held = sum(each.total for each in group.totals if each.is_contention)
    is_most = 2 * held > group.total and held >= _HEAVY_CONTENTION * whole
    return is_most and held >= _SHORTEST_CONTENTION_NS * group.count


def _stream_waits(evidence: Evidence) -> list[WaitTotal]:
    """Return the stalls of one-way streams, if they stood still for a fault half of the time."""
    waits = [
        WaitTotal(kind, None, None, None, reasons[from_client], (), total)
        for (stall, from_client), total in evidence.stalls.most_common()
        for kind, *reasons in [STALL_WAITS[stall]]
    ]
    faults = sum(each.total for each in waits if each.cause not in _ORDINARY_CAUSES)
    return waits if faults >= max(NOTICEABLE_NS, evidence.streamed_ns // 2) else []


def _matters(setback: Setback, evidence: Evidence) -> bool:
    service, setup = evidence.service, evidence.setup
    attempts = max(service.count, service.connections)
    if setback.kind in FAILURES and setback.count >= _FAILURE_RATE * attempts:
        return True
    whole = service.times.total + setup.round_trips + setup.lookups + setback.total
    return setback.total >= WEIGHTY_SHARE * whole or setback.total >= SECOND * setback.count


def _scaled(parts: Counter[str], total: int) -> Counter[str]:
    whole = parts.total()
    return Counter({cause: part * total // whole for cause, part in parts.items()})
