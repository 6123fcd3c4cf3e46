"""A packet is seen upstream before it is seen downstream."""

from dataclasses import replace

import numpy as np

from tracekit.columns.arrow import Array
from tracekit.correlate.clocks.evidence.packet_pairs import Pairs, Sample, pairings, read_samples
from tracekit.correlate.clocks.evidence.routes import tie_neighbours
from tracekit.correlate.clocks.evidence.set_backs import undo_set_backs
from tracekit.correlate.clocks.links import Link
from tracekit.correlate.clocks.solver.breakpoints import fit_piecewise, hidden_wander
from tracekit.correlate.clocks.state import SyncState

# A request and its reply bound a clock from both sides. Chosen: more, if pairs may be chance.
_FEWEST_FIRM_PAIRS, _FEWEST_OTHER_PAIRS = 2, 16
# Chosen. Of the packets that either capture has in the same conversations at the same time.
_SMALLEST_SHARE_PAIRED = 0.1
# Chosen. On one machine, under this share of packets seem to arrive over this much early.
_DISORDERED_SHARE, _DISORDER_NS = 0.05, 10e3
# Chosen. No packet is this long on its way through one machine.
_LONGEST_LOCAL_HOP_NS = 100e6
# Chosen. A clock that needs more steps or knots for its pairs is fitted to another run's packets.
_PAIRS_PER_STEP, _PAIRS_PER_KNOT = 100, 10


def tie_packets(state: SyncState) -> None:
    """Link captures that hold the same packets, and part loose ones whose clocks differ."""
    clocks, loose = state.clocks_with("packets"), state.machines.loose
    if len(set(map(state.machine_of, clocks))) < 2 and sum(c.source in loose for c in clocks) < 2:
        return
    samples = read_samples(state, clocks)
    found: dict[tuple[int, int], Link | None] = {}

    def tie(first: int, second: int) -> bool:
        a, b = clocks[first], clocks[second]
        if state.machine_of(a) == state.machine_of(b) and {a.source, b.source} - loose:
            return True
        found[first, second] = _link(samples[first], samples[second])
        return bool(found[first, second])

    tie_neighbours(samples, tie)
    # Files joined in the wrong order also go back in time, but still fit a line.
    suspects = {clocks[n] for pair, k in found.items() if not (k and k.is_straight) for n in pair}
    if not any(clock.set_back for clock in clocks) and undo_set_backs(state, suspects):
        tie_packets(state)
        return
    links = [link for pair in sorted(found) if (link := found[pair])]
    state.links += links
    state.uneven |= {end for link in links if not link.is_straight for end in (link.a, link.b)}
    state.machines.regroup({(link.a, link.b): _is_one_clock(state, link) for link in links})


def _link(a: Sample, b: Sample) -> Link | None:
    one_sided = None
    for pairs in pairings(a, b):
        if len(pairs.a) < (_FEWEST_FIRM_PAIRS if pairs.is_firm else _FEWEST_OTHER_PAIRS):
            continue
        nearby = _senders_alongside(pairs.a, a), _senders_alongside(pairs.b, b)
        if len(pairs.a) / min(map(len, nearby)) < _SMALLEST_SHARE_PAIRED:
            continue
        ways = next((ways for ways in (_by_replies(pairs), _as_stated(pairs)) if ways.any()), None)
        is_guess, ways = ways is None, _by_delays(pairs) if ways is None else ways
        names, times = (a.clock.name, b.clock.name), (pairs.a["time"], pairs.b["time"])
        link = Link("causality", *names, *times, ways > 0, is_guess=is_guess)[ways != 0].in_order()
        if link.is_two_sided and (link.is_straight or (pairs.is_firm and _is_plausible(link))):
            return replace(link, noise=hidden_wander(link))
        # If both saw replies and none is the same, these are two runs that sent the same requests.
        replies = map(np.setdiff1d, nearby, (pairs.a["sender"], pairs.b["sender"]))
        if pairs.is_firm and not (link.is_two_sided or all(map(len, replies))):
            one_sided = link
    return one_sided


def _is_plausible(link: Link) -> bool:
    """Tell whether a clock explains the times. Two runs of a program can send the same packets."""
    fit = fit_piecewise(link)
    steps, knots = len(fit.knots.steps), len(fit.knots.times)
    return (
        len(fit.link) >= len(link) / 2
        and (steps <= 1 or steps * _PAIRS_PER_STEP <= len(link))
        and (not fit.wanders or knots * _PAIRS_PER_KNOT <= len(link))
    )


def _senders_alongside(paired: Array, sample: Sample) -> Array:
    """List the sender of each packet in the same conversations as `paired`, at the same time."""
    packets, times = sample.packets, paired["time"]
    meanwhile = (packets["time"] >= times.min()) & (packets["time"] <= times.max())
    return np.extract(meanwhile & np.isin(packets["hosts"], paired["hosts"]), packets["sender"])


def _by_replies(pairs: Pairs) -> Array:
    """Tell which capture saw each packet first: 1 for `a`, -1 for `b`, 0 if unknown."""
    _, conversation = np.unique(pairs.a["hosts"], return_inverse=True)
    # Between two ports of one address, the side is 0: those packets go either way.
    side = np.sign((pairs.a["hosts"] ^ pairs.a["sender"]).astype(np.int64) - pairs.a["sender"])
    times, offsets = pairs.b["time"], pairs.a["time"] - pairs.b["time"]
    # The difference of the clocks seems smaller for a packet that `a` saw first than for the
    # next one that goes the other way. The closer the two, the less drift can confuse that.
    order = np.lexsort((times, conversation))
    is_turn = (np.diff(conversation[order]) == 0) & (np.diff(side[order]) != 0)
    before, after = order[:-1][is_turn], order[1:][is_turn]
    # The small bias gives two copies of one capture, whose offsets never differ, some direction.
    votes = np.sign(offsets[after] - offsets[before]) * side[before] + 0.01
    # Drift is negligible within a millisecond, so closer turns count no more.
    weights = votes / (times[after] - times[before] + 1e6)
    ways = np.sign(np.bincount(conversation[before], weights, len(order)))
    return np.asarray(ways[conversation] * side)


def _as_stated(pairs: Pairs) -> Array:
    """Tell the same from the TTL, which routers lower, or from the direction that files state."""
    hops = pairs.a["ttl"] - pairs.b["ttl"]
    ways: Array = hops if hops.any() else pairs.a["outward"] - pairs.b["outward"]
    return ways


def _by_delays(pairs: Pairs) -> Array:
    """Guess it for the busiest conversation: delays have a floor, and a tail that points away."""
    _, conversation = np.unique(pairs.a["hosts"], return_inverse=True)
    is_main = conversation == np.bincount(conversation).argmax()
    times, delays = pairs.b["time"][is_main], (pairs.b["time"] - pairs.a["time"])[is_main]
    halves = np.array_split(np.argsort(times), min(len(times), 2))
    middles = np.array([(np.median(times[half]), np.median(delays[half])) for half in halves])
    run, rise = middles[-1] - middles[0]
    low, middle, high = np.quantile(delays - times * (rise / run if run else 0), [0, 0.5, 1])
    return np.where(is_main, 1 if high - middle >= middle - low else -1, 0)


def _is_one_clock(state: SyncState, link: Link) -> bool:
    """Tell whether the packets allow that both captures were stamped by the same clock."""
    delays = (state.clocks[link.b].raw_first - state.clocks[link.a].raw_first) - link.offsets
    if not link.is_two_sided:
        return bool(np.abs(delays).min() < _LONGEST_LOCAL_HOP_NS)
    is_early = np.where(link.a_first, delays, -delays) < -_DISORDER_NS
    return bool(is_early.mean() < _DISORDERED_SHARE)
