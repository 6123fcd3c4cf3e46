"""A packet is seen upstream before it is seen downstream."""

from dataclasses import replace

import numpy as np

from tracekit.columns.arrow import Array
from tracekit.correlate.clocks.bends import find_bends, unevenness
from tracekit.correlate.clocks.case import Case
from tracekit.correlate.clocks.evidence.neighbours import tie_neighbours
from tracekit.correlate.clocks.evidence.packet_keys import Pairs, Sample, pairings, read_samples
from tracekit.correlate.clocks.links import Link

_FEWEST_FIRM_PAIRS = 2
_FEWEST_OTHER_PAIRS = 16
# Of the packets that either capture has in the same conversations at the same time.
_SMALLEST_SHARE_PAIRED = 0.1
# Within one machine, times can be a little out of order, and no packet is this long on its way.
_DISORDER_NS = 10e3
_LONGEST_LOCAL_HOP_NS = 100e6
_PAIRS_PER_STEP = 100
_PAIRS_PER_KNOT = 10
_TRUST = 100.0


def tie_packets(case: Case) -> None:
    clocks, loose = case.clocks_with("packets"), case.machines.loose
    if len(set(map(case.machine_of, clocks))) < 2 and sum(c.source in loose for c in clocks) < 2:
        return
    samples = read_samples(case, clocks)
    found: dict[tuple[int, int], Link] = {}

    def tie(first: int, second: int) -> bool:
        one, other = clocks[first], clocks[second]
        if case.machine_of(one) == case.machine_of(other) and {one.source, other.source} - loose:
            return True
        if link := _link(samples[first], samples[second]):
            found[first, second] = link
        return bool(link)

    tie_neighbours(samples, tie)
    links = [found[pair] for pair in sorted(found)]
    case.links += links
    case.machines.regroup({(link.one, link.other): _is_one_clock(case, link) for link in links})


def _link(one: Sample, other: Sample) -> Link | None:
    one_sided = None
    for pairs in pairings(one, other):
        if len(pairs.one) < (_FEWEST_FIRM_PAIRS if pairs.is_firm else _FEWEST_OTHER_PAIRS):
            continue
        if max(_share(pairs.one, one), _share(pairs.other, other)) < _SMALLEST_SHARE_PAIRED:
            continue
        ways = next((ways for ways in (_by_replies(pairs), _as_stated(pairs)) if ways.any()), None)
        is_guess, ways = ways is None, _by_delays(pairs) if ways is None else ways
        names, times = (one.clock.name, other.clock.name), (pairs.one["time"], pairs.other["time"])
        link = Link("causality", *names, *times, ways > 0, trust=_TRUST, is_guess=is_guess)
        link = link[ways != 0].in_order()
        if link.is_two_sided and (link.is_straight or (pairs.is_firm and _is_plausible(link))):
            return replace(link, noise=unevenness(link))
        # If both saw replies and none is the same, these are two runs that sent the same requests.
        is_echo = _has_replies(pairs.one, one) and _has_replies(pairs.other, other)
        if pairs.is_firm and not (link.is_two_sided or is_echo):
            one_sided = link
    return one_sided


def _is_plausible(link: Link) -> bool:
    """Two runs of a program can send the same packets, but at times that no clock explains."""
    bends = find_bends(link)
    steps, knots = len(bends.shape.steps), len(bends.shape.knots)
    return (
        len(bends.link) >= len(link) / 2
        and (steps <= 1 or steps * _PAIRS_PER_STEP <= len(link))
        and (not bends.wanders or knots * _PAIRS_PER_KNOT <= len(link))
    )


def _share(paired: Array, sample: Sample) -> float:
    return len(paired) / len(_alongside(paired, sample))


def _has_replies(paired: Array, sample: Sample) -> bool:
    return not np.isin(_alongside(paired, sample)["sender"], paired["sender"]).all()


def _alongside(paired: Array, sample: Sample) -> Array:
    """List a capture's packets in the same conversations as `paired`, at the same time."""
    packets, times = sample.packets, paired["time"]
    meanwhile = (packets["time"] >= times.min()) & (packets["time"] <= times.max())
    alongside: Array = packets[meanwhile & np.isin(_conversations(packets), _conversations(paired))]
    return alongside


def _conversations(packets: Array) -> Array:
    conversations: Array = packets["sender"] ^ packets["receiver"]
    return conversations


def _by_replies(pairs: Pairs) -> Array:
    """Tell which capture saw each packet first: 1 for `one`, -1 for `other`, 0 if unknown."""
    _, conversation = np.unique(_conversations(pairs.one), return_inverse=True)
    side = np.where(pairs.one["sender"] < pairs.one["receiver"], 1, -1)
    # Some packets between two ports of one address go one way, and some the other.
    side[pairs.one["sender"] == pairs.one["receiver"]] = 0
    times, offsets = pairs.other["time"], pairs.one["time"] - pairs.other["time"]
    # The difference of the clocks seems smaller for a packet that `one` saw first than for the
    # next one that goes the other way. The closer the two, the less drift can confuse that.
    order = np.lexsort((times, conversation))
    is_turn = (np.diff(conversation[order]) == 0) & (np.diff(side[order]) != 0)
    before, after = order[:-1][is_turn], order[1:][is_turn]
    # The small bias gives two copies of one capture, whose offsets never differ, some direction.
    votes = np.sign(offsets[after] - offsets[before]) * side[before] + 0.01
    weights = votes / (times[after] - times[before] + 1e6)
    ways = np.sign(np.bincount(conversation[before], weights, len(order)))
    by_packet: Array = ways[conversation] * side
    return by_packet


def _as_stated(pairs: Pairs) -> Array:
    """Routers lower the TTL, and some files say which way a packet went."""
    hops = pairs.one["ttl"] - pairs.other["ttl"]
    ways: Array = hops if hops.any() else pairs.one["outward"] - pairs.other["outward"]
    return ways


def _by_delays(pairs: Pairs) -> Array:
    """Guess for the busiest conversation: delays have a floor, and a tail that points away."""
    _, conversation = np.unique(_conversations(pairs.one), return_inverse=True)
    is_main = conversation == np.bincount(conversation).argmax()
    times, delays = pairs.other["time"][is_main], (pairs.other["time"] - pairs.one["time"])[is_main]
    halves = np.array_split(np.argsort(times), min(len(times), 2))
    middles = np.array([(np.median(times[half]), np.median(delays[half])) for half in halves])
    run, rise = middles[-1] - middles[0]
    low, middle, high = np.quantile(delays - times * (rise / run if run else 0), [0, 0.5, 1])
    guessed: Array = is_main * (1 if high - middle >= middle - low else -1)
    return guessed


def _is_one_clock(case: Case, link: Link) -> bool:
    """Tell whether the packets allow that both captures were stamped by the same clock."""
    one, other = case.clocks[link.one], case.clocks[link.other]
    delays = (other.raw_first - one.raw_first) - link.offsets
    if not link.is_two_sided:
        return bool(np.abs(delays).min() < _LONGEST_LOCAL_HOP_NS)
    return bool(np.mean(np.where(link.one_first, delays, -delays) < -_DISORDER_NS) < 0.05)
