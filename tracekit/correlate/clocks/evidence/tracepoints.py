"""A captured packet and its tracepoint on the same device are nearly one moment: method `twins`.

The kernel stamps the packet first, except that one which arrives with no stamp, as on a bridge,
gets it from the capture, just after. The lag is usually microseconds but can be milliseconds, so
only the envelope of the lags says anything.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tracekit.columns.arrow import Array, codes_and_names, is_in, to_numpy
from tracekit.columns.groups import rows_by_key
from tracekit.correlate.clocks.links import ROUNDING_NS, Floats, Line, Link
from tracekit.correlate.clocks.search.candidates import Acceptance, confirm, search
from tracekit.correlate.clocks.search.gaps import ANY_KEY, Events, Gaps, complement, depths
from tracekit.correlate.clocks.search.grid import Fit, follow
from tracekit.correlate.clocks.state import Clock, Estimate, SyncState
from tracekit.correlate.identity import ETHERNET_BYTES

# In the tcp-http recording, 98% of dom0's lags are under 10 µs, and a quarter of web's over 30 µs.
# So a tracepoint is sought within the first window, and on a slow or busy machine the second.
_WINDOWS_NS = (8e3, 100e3)
# Chosen. The promptest of a run of packets lags by no more than this, plus their median lag.
_PROMPT_NS, _RUN = 10e3, 24
# Chosen. On a busy machine, a third or more of the tracepoints come too late to be found.
_LIMITS, _LEAST_MATCHED_SHARE = Acceptance(worst_ratio=0.45, lead=1.3), 0.35
# Budgets: runs and matches that become constraints, devices tried, and packets held.
_MOST_RUNS, _MOST_BOUNDS, _MOST_DEVICES, _MOST_ROWS = 64, 2048, 6, 1 << 21


@dataclass(frozen=True)
class _Interface:
    """Packets or tracepoints. The key of each is its length without the link header."""

    clock: Clock
    name: str
    events: Events


@dataclass(frozen=True)
class _Device(_Interface):
    is_sent: Array


@dataclass(frozen=True)
class _Match:
    """A link to one device. `imbalance` is how much more one direction lags than the other."""

    link: Link
    lag: float
    imbalance: float


def tie_tracepoints(state: SyncState) -> None:
    """Link each capture to its machine's tracepoints. A loose one joins the machine that fits."""
    tracers, captures = state.clocks_with("_net_events"), state.clocks_with("packets")
    if not (tracers and captures):
        return
    devices = [device for clock in tracers for device in _read_devices(state, clock)]
    expected = []
    for capture in captures:
        interface = _read_interface(state, capture)
        for tracer in tracers:
            is_own = state.machine_of(capture) == state.machine_of(tracer)
            if (is_own or _is_nameless(state, capture)) and not state.estimate(capture, tracer):
                _tie(state, interface, [device for device in devices if device.clock is tracer])
        own = (d for d in devices if state.machine_of(d.clock) == state.machine_of(capture))
        if _is_nameless(state, capture) and any(_likeness(interface, d) >= _RUN for d in own):
            expected.append(capture)
    for capture in expected:
        # The machine traced such packets but not these, so lying beside its files was no sign.
        if not (capture.name in state.tracers or any(state.estimate(capture, t) for t in tracers)):
            state.machines.split_off(_loose_on_clock(state, capture))


def _is_nameless(state: SyncState, capture: Clock) -> bool:
    return capture.source in state.machines.loose and not state.machines.hostnames[capture.source]


def _tie(state: SyncState, interface: _Interface, devices: list[_Device]) -> None:
    named = [device for device in devices if device.name == interface.name]
    alike = sorted(devices, key=lambda device: -_likeness(interface, device))[:_MOST_DEVICES]
    is_loose = interface.clock.source in state.machines.loose
    # Where packets have shown the capture's steps, tracepoints on one side of them are enough.
    seeks_steps = interface.clock.name not in state.uneven
    matches = [m for device in named or alike if (m := _match(interface, device, seeks_steps))]
    # The far end of a cable sees the same packets, but later one way and earlier the other.
    if matches := [m for m in matches if not is_loose or m.imbalance <= _PROMPT_NS + ROUNDING_NS]:
        state.links.append(link := min(matches, key=lambda match: match.lag + match.imbalance).link)
        state.tracers.setdefault(link.b, set()).add(link.a)
        if is_loose:
            machine = state.machine_of(state.clocks[link.a])
            state.machines.move(_loose_on_clock(state, interface.clock), machine)


def _loose_on_clock(state: SyncState, capture: Clock) -> list[str]:
    """List the loose captures that tick as one with `capture`, and so share its machine."""
    timebases = state.timebases()
    together = (name for name in timebases if timebases[name][0] == timebases[capture.name][0])
    return [name for name in together if name in state.machines.loose]


def _likeness(interface: _Interface, device: _Device) -> int:
    """Count the packets that could have a tracepoint on the device, going by their lengths."""
    lengths = (side.events.keys.clip(0, 1 << 16) for side in (interface, device))
    return int(np.minimum(*[np.bincount(some, minlength=(1 << 16) + 1) for some in lengths]).sum())


def _match(interface: _Interface, device: _Device, seeks_steps: bool) -> _Match | None:
    packets = interface.events[np.isin(interface.events.keys, device.events.keys)]
    captured, traced, stated = interface.clock.wall_start, device.clock.wall_start, None
    if captured is not None and traced is not None:
        stated = Estimate(Line(0.0, captured - traced), _WINDOWS_NS[-1])
    for window in _WINDOWS_NS:
        fits = _fits(packets, device.events, window, stated, seeks_steps)
        if found := [m for fit in fits if (m := _envelope(interface, device, fit, window))]:
            return replace(found[0], link=Link.joined([match.link for match in found]))
    return None


def _fits(
    packets: Events, traced: Events, window: float, stated: Estimate | None, seeks_steps: bool
) -> list[Fit]:
    """List the lines that put packets at most `window` before tracepoints of their lengths."""
    gaps, third = _gaps(traced, window), len(packets) // 3
    # If the wall clock was stepped, what the captures state holds at one end only.
    parts = packets, packets[:third], packets[len(packets) - third :]
    confirmed = (confirm(part, gaps, stated, _LIMITS) for part in parts if stated)
    if not (fit := next(filter(None, confirmed), None) or search(packets, gaps, _LIMITS).sole_fit):
        return []
    fits = sorted(follow(packets, gaps, fit, _LIMITS.worst_ratio), key=lambda f: f.events.times[0])
    if not seeks_steps:
        return fits
    # Packets and tracepoints that are left over at the same end may match beyond a step.
    start, end = _matched_range(fits[0], gaps)[0], _matched_range(fits[-1], gaps)[1]
    first, last = fits[0].line.at(start), fits[-1].line.at(end)
    beyond = []
    for unpaired, spare in (
        (packets.between(-np.inf, start - window), traced.between(-np.inf, first - window)),
        (packets.between(end + window, np.inf), traced.between(last + window, np.inf)),
    ):
        alike = unpaired[np.isin(unpaired.keys, spare.keys)]
        if min(len(alike), len(spare)) >= _RUN:
            beyond += _fits(alike, spare, window, None, seeks_steps)
    held = (replace(fit, events=fit.events.between(start, end)) for fit in fits)
    return [*(fit for fit in held if len(fit.events)), *beyond] if beyond else fits


def _matched_range(fit: Fit, gaps: Gaps) -> tuple[float, float]:
    """Find the run of packets in which matches are common. Outside it they are chance."""
    times = fit.events.times
    is_matched = depths(gaps.locate(fit.line(times), fit.events.keys)[1]) <= 0
    scores = np.r_[0, np.cumsum(is_matched - _LEAST_MATCHED_SHARE)]
    end = max(int((scores - np.minimum.accumulate(scores)).argmax()), 1)
    return float(times[scores[:end].argmin()]), float(times[end - 1])


def _gaps(traced: Events, window: float) -> Gaps:
    """Return all the time that is not just before a tracepoint, for each length."""
    first, last = float(traced.times[0] - window), float(traced.times[-1] + window)
    by_length = {key: traced.times[rows] for key, rows in rows_by_key(traced.keys)}
    by_length[ANY_KEY] = traced.times
    gaps = {key: complement(some - window, some, first, last) for key, some in by_length.items()}
    return Gaps(gaps, first, last)


def _envelope(interface: _Interface, device: _Device, fit: Fit, window: float) -> _Match | None:
    """Bound the offset on one side by every match, and on the other by each run's promptest."""
    packets, matched = _pair(fit, device.events, window)
    traced, is_sent = device.events.times[matched], device.is_sent[matched]
    lags = traced - fit.line(packets)
    # Delays have a floor and a tail, which shows whether a received packet was stamped last.
    low, middle, high = np.quantile(lags[~is_sent] if not is_sent.all() else 0, [0.01, 0.5, 0.99])
    signs = np.where(is_sent | (middle - low <= 2 * (high - middle) + ROUNDING_NS), 1, -1)
    links, delay = [], 0.0
    for sign, rows in rows_by_key(signs):
        if len(rows) < _RUN // 2:
            continue
        delays = sign * lags[rows]
        runs = np.array_split(np.arange(len(rows)), np.clip(len(rows) // _RUN, 2, _MOST_RUNS))
        promptest = np.array([run[delays[run].argmin()] for run in runs])
        delay = float(np.median(delays) - np.median(delays[promptest]))
        farthest = traced[rows[promptest]] - sign * (_PROMPT_NS + delay + np.ptp(delays[promptest]))
        prompt = delays <= np.quantile(delays, min(1.0, _MOST_BOUNDS / len(rows)))
        prompt[promptest] = True
        a_ns, b_ns = (
            np.r_[farthest, traced[rows[prompt]]],
            packets[np.r_[rows[promptest], rows[prompt]]],
        )
        a_first = (np.arange(len(a_ns)) < len(runs)) == (sign > 0)
        links.append(Link("twins", device.clock.name, interface.clock.name, a_ns, b_ns, a_first))
    floors = [np.quantile(some, 0.1) for some in (lags[is_sent], lags[~is_sent]) if len(some)]
    return _Match(Link.joined(links), delay, float(np.ptp(floors))) if links else None


def _pair(fit: Fit, traced: Events, window: float) -> tuple[Floats, Array]:
    """Return the times of the packets that have just one possible tracepoint, and its index."""
    times = fit.line(fit.events.times)
    skipped = traced.times.searchsorted(times[0] - window)
    traced = traced.between(times[0] - window, times[-1] + 2 * window)
    stride = 2 * (times[-1] + 4 * window)
    keys = traced.keys * stride + traced.times
    order = np.argsort(keys, kind="stable")
    wanted = fit.events.keys * stride + times
    first, end = (keys[order].searchsorted(wanted + reach) for reach in (-window, 2 * window))
    is_clear = end - first == 1
    # In a burst, a late tracepoint could pass for the next packet's.
    is_clear &= np.bincount(first[is_clear], minlength=len(keys) + 1)[first] == 1
    return fit.events.times[is_clear], skipped + order[first[is_clear]]


def _read_interface(state: SyncState, clock: Clock) -> _Interface:
    times, lengths, name = [], [], ""
    for batch, elapsed in state.packets(clock, ["len", "_link_len", "interface"]):
        times.append(elapsed)
        headers = to_numpy(batch["_link_len"], ETHERNET_BYTES)
        lengths.append((to_numpy(batch["len"]) - headers).astype(np.int32))
        name = batch["interface"][0].as_py()
    events = Events.sorted(np.concatenate(times), np.concatenate(lengths))
    return _Interface(clock, name, events.at_most(_MOST_ROWS))


def _read_devices(state: SyncState, clock: Clock) -> Iterator[_Device]:
    found: dict[str, list[Floats]] = defaultdict(list)
    columns = ["raw_ts", "kind", "device", "len", "link_len"]
    for batch in state.tables.batches("_net_events", columns, clock.source):
        kinds = [is_in(batch["kind"], kind) for kind in ("transmit", "backlog", "receive")]
        kind = np.select(kinds, [0, 1, 2], -1)
        lengths = to_numpy(batch["len"]) - to_numpy(batch["link_len"], ETHERNET_BYTES) * (kind == 0)
        rows = np.array([clock.elapsed(batch["raw_ts"]), lengths.clip(min=0), kind])
        codes, names = codes_and_names(batch["device"])
        for code in np.unique(codes[(kind >= 0) & (codes >= 0)]).tolist():
            found[names[code]].append(rows[:, (kind >= 0) & (codes == code)])
    for name, parts in sorted(found.items()):
        times, lengths, kind = np.concatenate(parts, axis=1)
        # Where a device queues what it receives, the stack sees it much later.
        is_received = kind == (1 if (kind == 1).any() else 2)
        # The loopback receives all that it sends, and a capture keeps only the received copy.
        rows = np.flatnonzero(is_received | (kind == 0) & (name != "lo" or not is_received.any()))
        rows = rows[np.argsort(times[rows], kind="stable")]
        yield _Device(
            clock, name, Events(times[rows], lengths[rows].astype(np.int64)), kind[rows] == 0
        )
