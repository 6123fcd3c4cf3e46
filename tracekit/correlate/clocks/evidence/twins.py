"""A captured packet and its tracepoint on the same device are nearly one moment.

The kernel stamps the packet first, in both directions. The tracepoint usually follows within
microseconds but can be milliseconds late, so only the envelope of the lags says anything.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tracekit.columns.arrow import Array, codes_and_names, is_in, is_valid, to_numpy
from tracekit.correlate.clocks.case import Case, Clock, Hint
from tracekit.correlate.clocks.evidence.twin_search import across_steps, find_twins
from tracekit.correlate.clocks.fitting import Fit
from tracekit.correlate.clocks.gaps import Events
from tracekit.correlate.clocks.links import ROUNDING_NS, Floats, Line, Link

# A twin's lag is looked for within the first; on a slow or busy machine, within the second.
_WINDOWS_NS = (8e3, 100e3)
# The promptest of some twins lags by no more than this, plus their median lag.
_PROMPT_NS = 10e3
_TWINS_PER_ENVELOPE_POINT = 24
_MOST_ENVELOPE_POINTS = 64
_MOST_UPPER_BOUNDS = 2048
_MOST_DEVICES = 6
_MOST_ROWS = 1 << 21
_ETHERNET_HEADER = 14
_TRUST = 3.0


@dataclass(frozen=True)
class _Interface:
    """Packets or tracepoints. The lane of each is its length without the link header."""

    clock: Clock
    name: str
    events: Events


@dataclass(frozen=True)
class _Device(_Interface):
    is_sent: Array


@dataclass(frozen=True)
class _Match:
    link: Link
    lag: float
    # How much later the twins of one direction are than those of the other.
    imbalance: float


def tie_tracepoints(case: Case) -> None:
    tracers, captures = case.clocks_with("_net_events"), case.clocks_with("packets")
    if not (tracers and captures):
        return
    devices = [device for clock in tracers for device in _read_devices(case, clock)]
    expected = []
    for capture in captures:
        interface = _read_interface(case, capture)
        for tracer in tracers:
            if _may_be_one_machine(case, capture, tracer) and not case.hint(capture, tracer):
                _tie(case, interface, [device for device in devices if device.clock is tracer])
        if _is_stray(case, capture) and _is_expected(case, interface, devices):
            expected.append(capture)
    for capture in expected:
        # The machine traced such packets but not these, so lying beside its files was no sign.
        if not (case.has_link(capture, "twins") or any(case.hint(capture, t) for t in tracers)):
            case.machines.split_off(_loose_on_clock(case, capture))


def _may_be_one_machine(case: Case, capture: Clock, tracer: Clock) -> bool:
    return _is_stray(case, capture) or case.machine_of(capture) == case.machine_of(tracer)


def _is_stray(case: Case, capture: Clock) -> bool:
    return capture.source in case.machines.loose and not case.machines.hostnames[capture.source]


def _is_expected(case: Case, interface: _Interface, devices: list[_Device]) -> bool:
    """Tell whether the machine that a capture is taken to be from traced packets like its own."""
    machine = case.machine_of(interface.clock)
    own = (device for device in devices if case.machine_of(device.clock) == machine)
    return any(_likeness(interface, device) >= _TWINS_PER_ENVELOPE_POINT for device in own)


def _tie(case: Case, interface: _Interface, devices: list[_Device]) -> None:
    named = [device for device in devices if device.name == interface.name]
    alike = sorted(devices, key=lambda device: -_likeness(interface, device))[:_MOST_DEVICES]
    is_loose = interface.clock.source in case.machines.loose
    # Where packets have shown the capture's steps, twins on one side of them are enough.
    own = (link for link in case.links if interface.clock.name in (link.one, link.other))
    seeks_steps = all(link.is_straight for link in own if link.method == "causality")
    matches = [m for device in named or alike if (m := _match(interface, device, seeks_steps))]
    # The far end of a link sees the same packets, but later one way and earlier the other.
    matches = [m for m in matches if not is_loose or m.imbalance <= _PROMPT_NS + ROUNDING_NS]
    if matches:
        link = min(matches, key=lambda match: match.lag).link
        case.links.append(link)
        if is_loose:
            machine = case.machine_of(case.clocks[link.one])
            case.machines.move(_loose_on_clock(case, interface.clock), machine)


def _loose_on_clock(case: Case, capture: Clock) -> list[str]:
    """List the loose captures that tick as one with `capture`, and so share its machine."""
    timebases = case.timebases()
    home = timebases[capture.name][0]
    together = [name for name, (leader, _) in timebases.items() if leader == home]
    return [name for name in together if name in case.machines.loose]


def _likeness(interface: _Interface, device: _Device) -> int:
    """Count the packets that could have a twin on the device, going by their lengths."""
    lengths = (side.events.lanes.clip(0, 1 << 16) for side in (interface, device))
    counts = [np.bincount(some, minlength=(1 << 16) + 1) for some in lengths]
    return int(np.minimum(*counts).sum())


def _match(interface: _Interface, device: _Device, seeks_steps: bool) -> _Match | None:
    packets = interface.events[np.isin(interface.events.lanes, device.events.lanes)]
    captured, traced, stated = interface.clock.wall_start, device.clock.wall_start, None
    if captured is not None and traced is not None:
        stated = Hint(Line(0.0, captured - traced), _WINDOWS_NS[-1])
    for window in _WINDOWS_NS:
        fits = find_twins(packets, device.events, window, stated)
        if fits and seeks_steps:
            fits = across_steps(fits, packets, device.events, window)
        if found := [m for fit in fits if (m := _envelope(interface, device, fit, window))]:
            return replace(found[0], link=Link.joined([match.link for match in found]))
    return None


def _envelope(interface: _Interface, device: _Device, fit: Fit, window: float) -> _Match | None:
    """Bound the offset from above by the twins, and from below by the promptest of each run."""
    packets, twins = _pair(fit, device.events, window)
    if len(packets) < _TWINS_PER_ENVELOPE_POINT // 2:
        return None
    traced, is_sent = device.events.times[twins], device.is_sent[twins]
    lags = traced - fit.line(packets)
    points = int(np.clip(len(lags) // _TWINS_PER_ENVELOPE_POINT, 2, _MOST_ENVELOPE_POINTS))
    runs = np.array_split(np.arange(len(lags)), points)
    promptest = np.array([run[lags[run].argmin()] for run in runs])
    lag = float(np.median(lags) - np.median(lags[promptest]))
    earliest = traced[promptest] - _PROMPT_NS - lag - np.ptp(lags[promptest])
    prompt = lags <= np.quantile(lags, min(1.0, _MOST_UPPER_BOUNDS / len(lags)))
    prompt[promptest] = True
    x, y = np.r_[earliest, traced[prompt]], np.r_[packets[promptest], packets[prompt]]
    one_first = np.arange(len(x)) < points
    link = Link("twins", device.clock.name, interface.clock.name, x, y, one_first, trust=_TRUST)
    floors = [np.quantile(some, 0.1) for some in (lags[is_sent], lags[~is_sent]) if len(some)]
    return _Match(link, lag, float(np.ptp(floors)))


def _pair(fit: Fit, traced: Events, window: float) -> tuple[Floats, Array]:
    """Return the times of the packets that have just one possible twin, and its index."""
    times = fit.line(fit.events.times)
    skipped = traced.times.searchsorted(times[0] - window)
    traced = traced.between(times[0] - window, times[-1] + 2 * window)
    stride = 2 * (times[-1] + 4 * window)
    keys = traced.lanes * stride + traced.times
    order = np.argsort(keys, kind="stable")
    wanted = fit.events.lanes * stride + times
    first, end = (keys[order].searchsorted(wanted + reach) for reach in (-window, 2 * window))
    is_clear = end - first == 1
    # In a burst, a late tracepoint could pass for the next packet's.
    is_clear &= np.bincount(first[is_clear], minlength=len(keys) + 1)[first] == 1
    return fit.events.times[is_clear], skipped + order[first[is_clear]]


def _read_interface(case: Case, clock: Clock) -> _Interface:
    times, lengths, name = [], [], ""
    columns = ["raw_ts", "len", "_link_len", "interface"]
    for batch in case.tables.batches("packets", columns, clock.source):
        timed = is_valid(batch["raw_ts"])
        times.append(clock.elapsed(batch["raw_ts"])[timed])
        headers = to_numpy(batch["_link_len"], _ETHERNET_HEADER)
        lengths.append((to_numpy(batch["len"]) - headers)[timed].astype(np.int32))
        name = batch["interface"][0].as_py()
    events = Events.sorted(np.concatenate(times), np.concatenate(lengths))
    return _Interface(clock, name, events.at_most(_MOST_ROWS))


def _read_devices(case: Case, clock: Clock) -> Iterator[_Device]:
    found: dict[str, list[Floats]] = defaultdict(list)
    columns = ["raw_ts", "kind", "device", "len"]
    for batch in case.tables.batches("_net_events", columns, clock.source):
        kinds = [is_in(batch["kind"], kind) for kind in ("transmit", "backlog", "receive")]
        kind = np.select(kinds, [0, 1, 2], -1)
        rows = np.array([clock.elapsed(batch["raw_ts"]), to_numpy(batch["len"]), kind])
        codes, names = codes_and_names(batch["device"])
        for code in np.unique(codes[(kind >= 0) & (codes >= 0)]).tolist():
            found[names[code]].append(rows[:, (kind >= 0) & (codes == code)])
    for name, parts in sorted(found.items()):
        times, lengths, kind = np.concatenate(parts, axis=1)
        # Where a device queues what it receives, the stack sees it much later.
        rows = np.flatnonzero((kind == 0) | (kind == (1 if (kind == 1).any() else 2)))
        rows = rows[np.argsort(times[rows], kind="stable")]
        is_sent = kind[rows] == 0
        lanes = (lengths[rows] - _ETHERNET_HEADER * is_sent).clip(min=0).astype(np.int64)
        yield _Device(clock, name, Events(times[rows], lanes), is_sent)
