"""Real captures whose clocks are shifted, skewed, stepped or bent, or which are cut short."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from tests.support.environment import CAPTURE_SETS
from tests.support.scenes import SERVER, Solved, recordings, skew, transit_times
from tests.support.simulation import simulate, spinning_guest
from tests.support.truth import TRUTH_NS, Truth
from tracekit.columns.arrow import is_in, labels, to_numpy
from tracekit.model.clocks import place

XENTRACE, VIF, ETH0 = "dom0/xentrace.bin", "dom0/vif1.0.pcap", "web/eth0.pcap"
HOUR = 3600 * 10**9
shifts, drifts = st.integers(-10 * HOUR, 10 * HOUR), st.floats(-500, 500)


def examples(count):
    """Each example is a whole alignment, so shrinking a failure would take minutes."""
    return settings(max_examples=count, phases=[Phase.generate])


def moved_by(before, after, recording, warp=lambda raw: raw):
    """How far each record moved on the timeline, and the error that is claimed for it."""
    source, raw = recording.source, recording.times()
    moved = np.abs(after.place(source, warp(raw)) - before.place(source, raw))
    return moved, after.error_at(source, warp(raw))


def check_against_truth(name, result, recording, warp=lambda raw: raw):
    """Each record's true time lies within the claimed error. perf's default clock has no truth."""
    truth, source, raw = Truth(name), recording.source, recording.times()
    if truth.to_tsc(source, raw) is not None:
        errors = np.abs(truth.error_ns(source, raw, result.place(source, warp(raw))))
        assert (errors <= result.error_at(source, warp(raw)) + truth.allowance(source)).all()


@pytest.mark.parametrize("name", CAPTURE_SETS)
@examples(4)
@given(shifts, drifts, shifts, drifts)
def test_a_shift_and_skew_of_the_guests_is_undone(name, web_shift, web_ppm, hog_shift, hog_ppm):
    captures, changed, warps = recordings(name), [], {}
    for source, recording in captures.items():
        if not source.startswith("dom0"):
            shift, ppm = (web_shift, web_ppm) if source.startswith("web") else (hog_shift, hog_ppm)
            warps[source] = skew(recording.clock["raw_first"], shift, ppm)
            recording = recording.retimed(warps[source])
        changed.append(recording)
    before, after = Solved.whole(name), Solved(changed)
    assert not after.warnings()
    for source, warp in warps.items():
        inner = captures[source].part(0.02, 0.98)
        assert moved_by(before, after, inner, warp)[0].max() < 20_000
        check_against_truth(name, after, inner, warp)


@pytest.mark.parametrize("name", CAPTURE_SETS)
@examples(7)
@given(shifts, drifts)
def test_a_shift_and_skew_of_a_pcap_is_undone(name, shift, ppm):
    vif, eth0 = recordings(name)[VIF], recordings(name)[ETH0]
    warp = skew(eth0.clock["raw_first"], shift, ppm)
    after = Solved([vif, eth0.retimed(warp)])
    assert moved_by(Solved([vif, eth0]), after, eth0, warp)[0].max() < 1_000
    check_against_truth(name, after, eth0, warp)


@pytest.mark.parametrize("step", [2_000_000, -2_000_000, 10**9, HOUR, -HOUR])
@pytest.mark.parametrize("name", ["sample", "quiet", "contended-credit"])
def test_a_step_is_followed(name, step):
    vif, eth0 = recordings(name)[VIF], recordings(name)[ETH0]
    when = int(np.median(eth0.times()))

    def warp(raw):
        return raw + step * (raw > when)

    before, after = Solved([vif, eth0]), Solved([vif, eth0.retimed(warp)])
    moved, errors = moved_by(before, after, eth0, warp)
    is_clear = np.abs(eth0.times() - when) > 100e6
    assert (moved <= errors).all()
    assert moved[is_clear].max() < 100_000
    check_against_truth(name, after, eth0, warp)
    assert list(after.warnings()) == [(ETH0, "clock_stepped")]
    if step > -HOUR:
        assert (np.diff(after.place(ETH0, np.sort(warp(eth0.times())))) >= 0).all()
    if step > 0:
        assert transit_times(after, vif, eth0.retimed(warp)).min() >= 0


@pytest.mark.parametrize("name", ["sample", "quiet", "contended-credit"])
def test_times_that_a_clock_shows_twice_are_told_apart_by_their_order(name):
    vif, eth0 = recordings(name)[VIF], recordings(name)[ETH0]
    raw, frames = (to_numpy(eth0.tables["packets"][column]) for column in ("raw_ts", "frame"))
    stepped = eth0.retimed(lambda raw: raw - 300_000_000 * (raw > np.median(raw)))
    after = Solved([vif, stepped])
    placed = place(to_numpy(stepped.tables["packets"]["raw_ts"]), after.pieces(ETH0), frames)
    moved = np.abs(placed - Solved([vif, eth0]).place(ETH0, raw))
    assert moved[np.abs(raw - np.median(raw)) > 100e6].max() < 100_000
    assert moved.max() <= max(piece.error_ns for piece in after.pieces(ETH0))
    assert list(after.warnings()) == [(ETH0, "clock_stepped")]


def test_a_layer_3_device_sends_no_link_header():
    eth0, perf = (recordings("sample")[source] for source in (ETH0, "web/perf.data"))
    perf, events = perf.stating(wall_minus_raw_ns=None), perf.tables["_net_events"]
    # Only what is sent, which on a layer-3 device is 14 bytes shorter.
    events = events.filter(is_in(events["kind"], "transmit"))
    assert set(to_numpy(events["link_len"])) == {14}
    for name in ("len", "link_len"):
        events = events.set_column(
            events.column_names.index(name), name, [to_numpy(events[name]) - 14]
        )
    sent = eth0.where(lambda packets: is_in(packets["src"], SERVER))
    after = Solved([sent, replace(perf, tables={"_net_events": events})])
    assert after.status(perf.source) == "aligned"
    assert moved_by(Solved([eth0, perf]), after, perf)[0].max() < 20_000


def test_packets_that_are_stamped_after_their_tracepoints():
    eth0, perf = (recordings("sample")[source] for source in (ETH0, "web/perf.data"))
    received = eth0.where(lambda packets: is_in(packets["dst"], SERVER))
    # One in ten is up to 15 µs later still.
    late = received.retimed(
        lambda raw: raw + 2_000 + 1_500 * (np.arange(len(raw)) % 100 - 89).clip(0)
    )
    after, raw = Solved([late, perf]), perf.part(0.1, 0.9).times()
    reading = Truth("sample").rows("web/clocks.csv")[-1]
    true = raw + int(reading["realtime_ns"]) - int(reading["monotonic_ns"])
    errors = np.abs(after.place(perf.source, raw) - true)
    assert errors.max() - TRUTH_NS <= after.error_at(perf.source, raw).max() < 15_000


def test_the_loopback_traces_each_packet_twice_and_captures_it_once():
    eth0, perf = (recordings("sample")[source] for source in (ETH0, "web/perf.data"))
    events = perf.tables["_net_events"]
    events = events.filter(is_in(events["kind"], "receive"))
    count, columns = len(events), events.to_pydict()
    looped = {name: 2 * values for name, values in columns.items()} | {
        "kind": ["receive"] * count + ["transmit"] * count,
        "device": ["lo"] * 2 * count,
        "raw_ts": columns["raw_ts"] + [time - 2_000 for time in columns["raw_ts"]],
        "len": columns["len"] + [length + 14 for length in columns["len"]],
    }
    tracer = replace(perf, tables={"_net_events": pa.table(looped, events.schema)})
    received = eth0.where(lambda packets: is_in(packets["dst"], SERVER)).as_interface("lo")
    after = Solved([received, tracer])
    assert after.pieces(perf.source)[0].method == "twins"
    assert moved_by(Solved([eth0, perf]), after, perf)[0].max() < 10_000


def test_a_host_that_is_set_back_is_not_the_reference():
    vif, eth0 = recordings("sample")[VIF], recordings("sample")[ETH0]
    result = Solved([vif.retimed(lambda raw: raw - 10**9 * (raw > np.median(raw))), eth0])
    assert result.status(ETH0) == "reference"
    assert list(result.warnings()) == [(VIF, "clock_stepped")]


def test_perf_is_not_set_back_with_the_wall_clock_that_it_states():
    vif, eth0, perf = (recordings("sample")[source] for source in (VIF, ETH0, "web/perf.data"))
    stepped = eth0.retimed(lambda raw: raw - 10**9 * (raw > np.median(raw)))
    after = Solved([vif, stepped, perf.without("_net_events")])
    moved, errors = moved_by(Solved.whole("sample"), after, perf)
    assert (moved <= errors).all()
    assert moved.max() < 200_000


def test_a_near_rival_between_the_same_gaps_is_the_same_fit():
    host = spinning_guest()
    result, guest = Solved(host.recordings), host.recordings[1]
    assert result.status(guest.source) == "aligned"
    assert (
        np.abs(host.errors(result, guest)).max()
        <= result.error_at(guest.source, guest.times()).max()
        < 3e6
    )


@pytest.mark.parametrize("name", ["sample", "quiet", "contended-credit"])
def test_a_step_of_the_wall_clock_leaves_perf_alone(name):
    captures = recordings(name)
    when = int(np.median(captures[ETH0].times()))
    stepped = captures[ETH0].retimed(lambda raw: raw + 10**9 * (raw > when))
    after = Solved((captures | {ETH0: stepped}).values())
    moved, errors = moved_by(Solved.whole(name), after, captures["web/perf.data"])
    assert moved.max() < 50_000
    assert errors.max() < 250_000
    check_against_truth(name, after, captures["web/perf.data"])
    assert transit_times(after, captures[VIF], stepped).min() >= 0
    assert list(after.warnings()) == [(ETH0, "clock_stepped")]


@pytest.mark.parametrize("share", [0.5, 0.9])
def test_twins_follow_a_step_of_the_wall_clock(share):
    eth0, perf = (recordings("sample")[source] for source in (ETH0, "web/perf.data"))
    when = int(np.quantile(eth0.times(), share))

    def warp(raw):
        return raw + 10**9 * (raw > when)

    before, after = (
        Solved([pcap, perf], reference=perf.source) for pcap in (eth0, eth0.retimed(warp))
    )
    moved, errors = moved_by(before, after, eth0, warp)
    assert (moved <= errors).all()
    assert list(after.warnings()) == [(ETH0, "clock_stepped")]


@pytest.mark.parametrize(("name", "amplitude"), [("quiet", 50e3), ("tcp-http", 200e3)])
def test_a_guest_that_strays_more_than_recorded_is_still_placed(name, amplitude):
    def warp(raw):
        return raw + (amplitude * np.sin(raw / 4e8)).astype(np.int64)

    captures = recordings(name)
    guests = [captures[f"{guest}/perf.data"] for guest in ("web", "hog")]
    dom0 = [captures[XENTRACE], captures["dom0/perf.data"]]
    before, after = Solved(dom0 + guests), Solved(dom0 + [g.retimed(warp) for g in guests])
    assert not after.warnings()
    for guest in guests:
        assert np.median(moved_by(before, after, guest, warp)[0]) < amplitude / 2


@examples(10)
@example(2920763.5124024306, 4723755521.689784)
@given(st.floats(0.2e6, 3e6), st.floats(1.5e9, 6e9))
def test_wander_is_followed(amplitude, period):
    vif, eth0 = (recordings("quiet")[source].part(0.01, 1) for source in (VIF, ETH0))
    origin = eth0.clock["raw_first"]

    def warp(raw):
        return raw + (amplitude * np.sin(2 * np.pi * (raw - origin) / period)).astype(np.int64)

    after = Solved([vif, eth0.retimed(warp)])
    moved, errors = moved_by(Solved([vif, eth0]), after, eth0, warp)
    assert not after.warnings()
    assert (moved <= errors).all()
    assert np.median(errors) < 500_000
    assert transit_times(after, vif, eth0.retimed(warp)).min() >= 0


def test_a_wrong_pair_of_packets_is_ignored():
    vif, eth0 = recordings("quiet")[VIF], recordings("quiet")[ETH0]
    odd = eth0.times()[[300, 701]]
    after = Solved(
        [vif, eth0.retimed(lambda raw: raw - 10**8 * (raw == odd[0]) + 10**8 * (raw == odd[1]))]
    )
    assert not after.warnings()
    assert moved_by(Solved([vif, eth0]), after, eth0)[0].max() < 10_000
    check_against_truth("quiet", after, eth0)


@pytest.mark.parametrize("name", ["quiet", "contended-credit2", "tcp-http"])
@pytest.mark.parametrize("source", ["dom0/perf.data", "web/perf.data", "hog/perf.data"])
def test_captures_that_partly_overlap(name, source):
    trace, perf = recordings(name)[XENTRACE].part(0, 0.6), recordings(name)[source].part(0.3, 1)
    raw, start = perf.times()[:1], trace.times()[:1]
    whole, part = (
        result.place(source, raw) - result.place(XENTRACE, start)
        for result in (Solved.whole(name), Solved([trace, perf]))
    )
    assert abs(whole - part) < 100_000


@pytest.mark.parametrize("name", CAPTURE_SETS)
def test_pcaps_that_partly_overlap(name):
    vif, eth0 = recordings(name)[VIF].part(0, 0.55), recordings(name)[ETH0].part(0.45, 1)
    result = Solved([vif, eth0])
    moved, errors = moved_by(Solved.whole(name), result, eth0)
    assert (moved <= errors).all()
    check_against_truth(name, result, eth0)


@pytest.mark.parametrize("name", ["quiet", "contended-credit", "tcp-http"])
@pytest.mark.parametrize("end", ["src", "dst"])
def test_traffic_in_one_direction_gives_a_one_sided_bound(name, end):
    vif, eth0 = (
        recordings(name)[source].where(lambda packets: is_in(packets[end], SERVER))
        for source in (VIF, ETH0)
    )
    result = Solved([vif, eth0])
    (piece,) = result.pieces(ETH0)
    assert (piece.status, piece.error_ns) == ("one_sided", None)
    assert "both directions" in result.warnings()[ETH0, "clock_one_sided"]
    assert -2 <= transit_times(result, vif, eth0).min() < 1_000
    assert result.relative.tied(VIF, ETH0)
    assert result.relative.between(VIF, ETH0) is None


def test_packets_are_matched_across_nat_and_a_short_snap_length():
    vif, eth0 = recordings("quiet")[VIF], recordings("quiet")[ETH0]
    packets = eth0.tables["packets"]
    is_reply = is_in(packets["src"], SERVER)
    translated = eth0.with_packets(
        src=labels(is_reply.astype(int), ["10.0.0.1", SERVER]),
        dst=labels(is_reply.astype(int), [SERVER, "10.0.0.1"]).take(
            np.ma.masked_array(np.arange(len(packets)), packets["dst"].is_null())
        ),
        src_port=np.where(is_reply, to_numpy(packets["src_port"]), 1024),
    )
    cut = eth0.with_packets(_fingerprint=None)
    for changed in (translated, cut):
        assert moved_by(Solved([vif, eth0]), Solved([vif, changed]), eth0)[0].max() < 1_000


def test_lost_scheduler_records_do_not_count_against_a_fit():
    captures = recordings("quiet")
    start, end = np.quantile(captures[XENTRACE].times(), [0.3, 0.6])
    holed = captures[XENTRACE].where(
        lambda states: (to_numpy(states["raw_ts"]) < start) | (to_numpy(states["raw_ts"]) > end)
    )
    after = Solved((captures | {XENTRACE: holed}).values())
    assert moved_by(Solved.whole("quiet"), after, captures["hog/perf.data"])[0].max() < 10_000


@pytest.mark.parametrize("wander_ns", [0, 500_000])
def test_a_long_recording_is_followed_to_its_ends(wander_ns):
    host = simulate(120, wander_ns)
    result = Solved(host.recordings)
    assert not result.warnings()
    for recording in host.recordings:
        errors = np.abs(host.errors(result, recording))
        assert errors.max() <= max(piece.error_ns for piece in result.pieces(recording.source)) + 1
        assert errors.max() < 50_000


def test_a_step_of_the_reference_keeps_packets_in_order():
    vif, eth0 = recordings("quiet")[VIF], recordings("quiet")[ETH0]
    when = int(np.median(vif.times()))
    stepped = vif.retimed(lambda raw: raw + 10**9 * (raw > when))
    result = Solved([stepped, eth0])
    assert list(result.warnings()) == [(ETH0, "clock_stepped")]
    assert transit_times(result, stepped, eth0).min() >= 0


def test_clock_data_from_before_a_step_gives_way_to_measurements():
    captures = recordings("sample")
    perf = captures["web/perf.data"].without("_net_events")
    stale = perf.stating(wall_minus_raw_ns=perf.clock["wall_minus_raw_ns"] + 10**9)
    after = Solved((captures | {perf.source: stale}).values())
    assert list(after.warnings()) == [(perf.source, "clock_conflict")]
    assert moved_by(Solved.whole("sample"), after, perf)[0].max() < 50_000
    check_against_truth("sample", after, perf)


@pytest.mark.parametrize("source", [VIF, ETH0, "web/perf.data", XENTRACE])
@pytest.mark.parametrize("damage", ["frozen", "coarse", "one wild time"])
def test_damaged_times_still_give_forward_pieces(source, damage):
    captures = recordings("sample")
    odd = captures[source].times()[200]
    warp = {
        "frozen": lambda raw: 0 * raw + odd,
        "coarse": lambda raw: raw // 10**8 * 10**8,
        "one wild time": lambda raw: np.where(raw == odd, 2**62, raw),
    }[damage]
    result = Solved((captures | {source: captures[source].retimed(warp)}).values())
    assert {piece.source for piece in result.alignment.pieces} == set(captures)
    for piece in result.alignment.pieces:
        assert piece.raw_from <= piece.raw_to
        assert 0 < piece.ns_per_tick < np.inf
