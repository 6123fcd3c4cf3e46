"""Constructed traffic at two points, `a` and `b`: each trap, and its near miss."""

import struct

import pytest

from tests.support.internals import patch
from tests.support.journeys import column, counted, followed, rows, ways
from tests.support.pcaps import CLIENT6, MS, SERVER6, START_NS, SYN, US, Flow, S, Wire, numbered

THROUGH, LOST, UNKNOWN = ("a b", "delivered"), ("a", "dropped"), ("a", "unknown")


@pytest.fixture
def wire(tmp_path):
    return Wire(tmp_path / "host")


def send(wire, frames, spacing=MS, delay=100 * US, lost=(), start=0):
    for number, frame in enumerate(frames):
        time = start + number * spacing
        wire.see(frame, a=time, b=None if number in lost else time + delay)


def counting(flow, count):
    return [flow.udp(numbered(number)) for number in range(count)]


def alike(count):
    return [Flow(CLIENT6, SERVER6).udp(b"always the same")] * count


def delays(trace):
    return set(column(trace, "select dur from hops where from_point <> to_point"))


def test_each_direction_has_its_own_order_of_points(wire):
    there, back = Flow(), Flow().reverse()
    for time in range(0, 5 * MS, MS):
        wire.see(there.udp(b"?"), z=time, a=time + 10, m=time + 20)
        wire.see(back.udp(b"!"), a=time + 30, m=time + 40, z=time + 50)
    assert ways(followed(wire.write())) == {("z a m", "delivered"): 5, ("a m z", "delivered"): 5}


def test_one_packet_that_is_dated_out_of_order_follows_the_others(wire):
    for number, frame in enumerate(counting(Flow(), 5)):
        wire.see(frame, a=number * MS, b=number * MS + (-50 if number == 2 else 100))
    trace = followed(wire.write())
    assert (ways(trace), delays(trace)) == ({THROUGH: 5}, {0, 100})


@pytest.mark.parametrize("snap", [42, 50, 96])
def test_a_short_snap_length_at_one_point(wire, snap):
    send(wire, counting(Flow(), 10), spacing=30 * US)
    assert ways(followed(wire.write(b=snap))) == {THROUGH: 10}


def test_ids_that_wrap_are_told_apart_by_time(wire):
    flow = Flow()
    send(wire, [flow.udp(b"same", ip_id=1 + n % 4) for n in range(40)], delay=MS, lost=[21])
    trace = followed(wire.write())
    assert (ways(trace), delays(trace)) == ({THROUGH: 39, LOST: 1}, {MS})


def test_identical_packets_with_many_in_flight_are_matched_in_order(wire):
    send(wire, alike(5), start=-S)
    send(wire, alike(30), spacing=MS, delay=3 * MS + 400 * US)
    trace = followed(wire.write())
    assert (ways(trace), delays(trace)) == ({THROUGH: 35}, {100 * US, 3400 * US})


def test_the_loss_of_an_identical_packet_shifts_no_other(wire):
    send(wire, alike(20), lost=[7])
    trace = followed(wire.write())
    assert (ways(trace), delays(trace)) == ({THROUGH: 19, LOST: 1}, {100 * US})
    assert column(trace, "select ts from journeys where outcome = 'dropped'") == [START_NS + 7 * MS]


def test_a_loss_within_a_burst_of_identical_packets_is_left_unmatched(wire):
    send(wire, alike(5), start=-S)
    send(wire, alike(4), spacing=10 * US, lost=[2])
    send(wire, alike(5), start=S)
    trace = followed(wire.write())
    assert ways(trace) == {THROUGH: 10, UNKNOWN: 4, ("b", "delivered"): 3}
    assert counted(trace, "ambiguous_packets") == 7


@pytest.mark.parametrize(
    ("lost", "expected"),
    [([4], {LOST: 1}), ([0, 1], {UNKNOWN: 2}), ([8, 9], {UNKNOWN: 2})],
    ids=["while recording", "before the start", "after the end"],
)
def test_a_drop_needs_the_later_point_to_be_recording(wire, lost, expected):
    send(wire, counting(Flow(), 10), lost=lost)
    assert ways(followed(wire.write())) == {THROUGH: 10 - len(lost)} | expected


def test_a_packet_that_only_a_middle_point_missed_is_delivered(wire):
    for n, frame in enumerate(counting(Flow(), 5)):
        wire.see(frame, a=n * MS, b=None if n == 2 else n * MS + 10, c=n * MS + 20)
    assert ways(followed(wire.write())) == {("a b c", "delivered"): 4, ("a c", "delivered"): 1}


@pytest.mark.parametrize(("missed", "expected"), [(0, LOST), (1, UNKNOWN)])
def test_a_capture_that_admits_to_losses_proves_no_drop(wire, missed, expected):
    def block(kind, body):
        body += bytes(-len(body) % 4)
        return struct.pack("<II", kind, len(body) + 12) + body + struct.pack("<I", len(body) + 12)

    blocks = [block(0x0A0D0D0A, struct.pack("<IHHq", 0x1A2B3C4D, 1, 0, -1))]
    blocks.append(block(1, struct.pack("<HHI", 1, 0, 0)))
    for number, frame in enumerate(counting(Flow(), 10)):
        wire.see(frame, a=number * MS)
        time = divmod((START_NS + number * MS) // US + 100, 2**32)
        drop_count = struct.pack("<HHQI", 4, 8, missed * (number == 5), 0)
        head = struct.pack("<5I", 0, *time, len(frame), len(frame))
        blocks += [block(6, head + frame + bytes(-len(frame) % 4) + drop_count)] * (number != 4)
    folder = wire.write()
    (folder / "b.pcapng").write_bytes(b"".join(blocks))
    assert ways(followed(folder)) == {THROUGH: 9, expected: 1}


def test_a_filter_for_one_port_or_for_handshakes_proves_no_drop(wire):
    send(wire, counting(Flow(), 10))
    send(wire, counting(Flow(dst_port=9001), 5), lost=range(5), start=2 * MS + US)
    stream = Flow()
    segments = [stream.tcp(0, 0, flags=SYN), stream.tcp(1, 1), stream.tcp(1, 1, 10)]
    send(wire, segments, lost=[1, 2], start=2 * MS + 2 * US)
    assert ways(followed(wire.write())) == {THROUGH: 11, UNKNOWN: 7}


@pytest.mark.parametrize(("lost", "expected"), [([9], LOST), (range(1, 20, 2), UNKNOWN)])
def test_flows_that_take_another_path_are_not_dropped(wire, lost, expected):
    send(wire, [Flow(src_port=40000 + n, first_id=n + 1).dns(n) for n in range(20)], lost=lost)
    assert ways(followed(wire.write()))[expected] == len(lost)


def test_a_request_that_was_answered_was_not_dropped(wire):
    there, back = Flow(), Flow().reverse()
    send(wire, counting(there, 9), lost=[4])
    for number, frame in enumerate(counting(back, 9)):
        wire.see(frame, b=number * MS + 200 * US, a=number * MS + 300 * US)
    trace = followed(wire.write())
    assert ways(trace, "dst_port = 9000") == {THROUGH: 8, UNKNOWN: 1}
    assert column(trace, "select dur from exchanges") == [300 * US] * 9


def test_a_packet_that_arrives_rewritten_was_not_dropped(wire):
    flow = Flow()
    send(wire, counting(flow, 9), lost=[4])
    wire.see(flow.udp(b"something else"), b=4 * MS + 100 * US)
    assert LOST not in ways(followed(wire.write()))


def test_two_flows_with_the_same_payloads_are_not_taken_for_nat(wire):
    for number in range(10):
        payload, time = numbered(number), number * MS
        wire.see(Flow(CLIENT6, SERVER6).udp(payload), a=time)
        wire.see(Flow("2001:db8::3", SERVER6).udp(payload), b=time + US)
        wire.see(Flow(first_id=number + 1).udp(payload), a=time)
        wire.see(Flow("192.0.2.3", first_id=number + 500).udp(payload), b=time + US)
    assert ways(followed(wire.write())) == {UNKNOWN: 20, ("b", "unknown"): 20}


@pytest.mark.parametrize("ends", [(), (CLIENT6, SERVER6)], ids=["IPv4", "IPv6"])
@pytest.mark.parametrize("first", [1000, 2**32 - 2500], ids=["low", "wrapping"])
def test_a_split_segment_loses_a_piece_that_is_sent_again(wire, ends, first):
    flow = Flow(*ends)
    wire.see(flow.tcp(first, 1, 3000, ip_id=10), a=0)
    wire.see(flow.tcp(first + 3000, 1, 3000, ip_id=13), a=MS)
    for piece in (0, 1, 2, 3, 5):
        time = piece // 3 * MS + 100 * US + piece
        wire.see(flow.tcp(first + piece * 1000, 1, 1000, ip_id=10 + piece), b=time)
    wire.see(flow.tcp(first + 4000, 1, 1000, ip_id=16), a=5 * MS, b=5 * MS + 100 * US)
    assert rows(followed(wire.write()), "select dur, outcome, retransmission from journeys") == [
        (100 * US + 2, "delivered", False),
        (100 * US + 5, "dropped", False),
        (100 * US, "delivered", True),
    ]


def test_segments_that_are_merged_are_one_journey(wire):
    flow = Flow()
    for piece in range(3):
        wire.see(flow.tcp(piece * 1000, 1, 1000, ip_id=10 + piece), a=piece)
    wire.see(flow.tcp(0, 1, 3000, ip_id=10), b=100 * US)
    trace = followed(wire.write())
    assert (ways(trace), trace.table("sightings").num_rows) == ({THROUGH: 1}, 4)


@pytest.mark.parametrize(
    ("segments", "resent"),
    [
        ([(0, 10), (10, 10), (10, 10), (20, 10)], [2]),
        ([(0, 10), (10, 10), (5, 25)], [2]),
        ([(0, 10), (20, 10), (10, 10), (30, 10)], []),
        ([(0, 10), (20, 10), (10, 10), (10, 10)], [3]),
        ([(0, 10), (9, 1), (9, 1), (10, 0), (10, 0)], []),
    ],
    ids=["again", "recut", "reordered", "late and again", "keepalives and acks"],
)
def test_reordering_and_keepalives_are_no_retransmissions(wire, segments, resent):
    flow = Flow()
    send(wire, [flow.tcp(seq, 1, length) for seq, length in segments])
    query = "select journey - 1 from journeys where retransmission"
    assert column(followed(wire.write()), query) == resent


def test_a_new_connection_on_the_same_ports_repeats_nothing(wire):
    flow = Flow()
    first, second = ([flow.tcp(n, 0, flags=SYN), flow.tcp(n + 1, 1, 10)] for n in (5000, 100))
    send(wire, [*first, flow.tcp(100, 0, flags=SYN), *second])
    assert column(followed(wire.write()), "select journey from journeys where retransmission") == [
        4
    ]


def test_data_that_was_acknowledged_without_being_resent_was_not_dropped(wire):
    flow = Flow()
    send(wire, [flow.tcp(10 * n, 1, 10) for n in range(5)], lost=[2])
    wire.see(flow.reverse().tcp(1, 50), b=6 * MS, a=7 * MS)
    assert ways(followed(wire.write()), "dst_port = 9000") == {THROUGH: 4, UNKNOWN: 1}


def test_journeys_drops_and_retransmissions_survive_the_seams_of_windows(wire, monkeypatch):
    flow = Flow()
    send(wire, counting(Flow(), 600), delay=5 * MS, lost=range(10, 590, 10))
    send(wire, [flow.tcp(0, 1, 10) for _ in range(3)], spacing=250 * MS)
    patch(monkeypatch, traffic_window_rows=128)
    trace = followed(wire.write())
    assert ways(trace) == {THROUGH: 545, LOST: 58}
    assert column(trace, "select count(*) from journeys where retransmission") == [2]


def test_hops_between_clocks_with_a_one_sided_bound_have_no_error_bound(tmp_path):
    wire = Wire(tmp_path)
    for n, frame in enumerate(counting(Flow(), 50)):
        wire.see(frame, **{"near/eth0": n * MS, "far/eth0": n * MS + 7 * S + n % 5 * US})
    trace = followed(wire.write())
    assert "one_sided" in column(trace, "select status from clocks")
    assert rows(trace, "select count(*), count(error_ns) from hops") == [(50, 0)]
