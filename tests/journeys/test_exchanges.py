"""Constructed requests and replies in a single pcap, unless a test needs two."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.internals import patch
from tests.support.journeys import column, counted, followed, rows
from tests.support.pcaps import ACK, MS, PSH, START_NS, SYN, US, Flow, S, Wire, numbered
from tracekit.correlate.traffic import builder

# How each protocol asks and answers, and its port.
PROTOCOLS = {
    "ICMP": (lambda flow, n: flow.echo(n), lambda flow, n: flow.echo(n, reply=True), 0),
    "DNS": (lambda flow, n: flow.dns(n), lambda flow, n: flow.dns(n, reply=True), 53),
    "UDP echo": (
        lambda flow, n: flow.udp(numbered(n)),
        lambda flow, n: flow.udp(numbered(n)),
        9000,
    ),
    "UDP id": (
        lambda flow, n: flow.udp(numbered(n, b"get")),
        lambda flow, n: flow.udp(numbered(n, b"the value")),
        9000,
    ),
    "UDP plain": (lambda flow, n: flow.udp(b"time?"), lambda flow, n: flow.udp(b"%d" % n), 9000),
    "UDP same": (lambda flow, n: flow.udp(b"ping"), lambda flow, n: flow.udp(b"ping"), 9000),
}
WITH_IDS = list(PROTOCOLS)[:4]


@pytest.fixture
def wire(tmp_path):
    return Wire(tmp_path / "host")


def converse(wire, protocol, timings, client_port=40000):
    """`timings` has each request's time and duration. What comes before time 0 is not captured."""
    ask, answer, port = PROTOCOLS[protocol]
    there = Flow(src_port=client_port, dst_port=port)
    back = there.reverse()
    for number, (time, dur) in enumerate(timings):
        wire.see(ask(there, number), a=time if time >= 0 else None)
        wire.see(answer(back, number), a=None if dur is None else time + dur)


def timed(trace):
    return rows(trace, f"select ts - {START_NS}, dur from exchanges order by exchange")


@pytest.mark.parametrize("protocol", WITH_IDS)
@pytest.mark.parametrize("window_rows", [builder.WINDOW_ROWS, 128])
def test_many_in_flight_with_replies_out_of_order_and_lost(
    wire, protocol, window_rows, monkeypatch
):
    dice = random.Random(5)
    timings = [(n * MS, None if n % 7 == 3 else dice.randrange(20 * MS)) for n in range(-20, 300)]
    timings = [(time, dur) for time, dur in timings if time + (dur or 0) >= 0]
    converse(wire, protocol, timings)
    patch(monkeypatch, traffic_window_rows=window_rows)
    trace = followed(wire.write())
    assert timed(trace) == [timing for timing in timings if timing[0] >= 0]
    assert column(trace, "select distinct protocol from exchanges") == [protocol.split()[0]]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_capture_that_starts_with_a_reply_and_loses_another(wire, protocol):
    timings = [(n * MS - 100, None if n in (4, 9) else 200 * US + n) for n in range(10)]
    converse(wire, protocol, timings)
    assert timed(followed(wire.write())) == timings[1:]


@given(st.lists(st.tuples(st.integers(1, 8), st.booleans()), min_size=1, max_size=8))
def test_bursts_without_ids_are_paired_rightly_or_not_at_all(tmp_path_factory, bursts):
    wire, timings, whole = Wire(tmp_path_factory.mktemp("host")), [], []
    for index, (size, loses_one) in enumerate([(9, False), *bursts]):
        burst = [(index * S + n * US, MS + n) for n in range(size)]
        whole += [] if loses_one else burst
        timings += [(burst[0][0], None), *burst[1:]] if loses_one else burst
    converse(wire, "UDP plain", timings)
    trace = followed(wire.write())
    assert set(whole) <= set(timed(trace)) <= set(timings)
    assert counted(trace, "ambiguous_requests") == len(timings) - len(timed(trace))


def test_a_request_that_is_seen_to_be_dropped_leaves_no_doubt_in_its_burst(wire):
    there, back = Flow(), Flow().reverse()
    for n in range(6):
        wire.see(
            there.udp(b"time?"),
            a=n * US + MS * (n > 0),
            b=None if n == 3 else n * US + MS * (n > 0) + 100,
        )
        if n != 3:
            wire.see(back.udp(b"now"), b=2 * MS + n * US, a=2 * MS + n * US + 100)
    durations = [dur for _, dur in timed(followed(wire.write()))]
    assert durations == [2 * MS + 100, MS + 100, MS + 100, None, MS + 100, MS + 100]


def test_a_repeated_query_is_answered_once_and_a_repeated_reply_counts_once(wire):
    there = Flow(dst_port=53)
    back = there.reverse()
    for time, number in ((0, 1), (5 * S, 1), (6 * S, 2)):
        wire.see(there.dns(number), a=time)
    for time, number in ((5 * S + MS, 1), (6 * S + MS, 2), (6 * S + MS + US, 2)):
        wire.see(back.dns(number, reply=True), a=time)
    assert timed(followed(wire.write())) == [(0, None), (5 * S, MS), (6 * S, MS)]


def test_a_reply_in_several_datagrams_lasts_to_the_last(wire):
    there, back = Flow(), Flow().reverse()
    for time in (0, 10 * MS):
        wire.see(there.udp(b"list"), a=time)
        for part in range(3):
            wire.see(back.udp(b"part %d" % part), a=time + MS + part)
    query = "select first_byte_dur, dur from exchanges"
    assert rows(followed(wire.write()), query) == [(MS, MS + 2)] * 2


def test_a_stream_with_a_rare_report_back_is_no_exchange(wire):
    converse(wire, "UDP plain", [(n * MS, 100 if n % 20 == 5 else None) for n in range(60)])
    assert timed(followed(wire.write())) == []


@pytest.mark.parametrize("others_answered", [True, False])
def test_a_lone_datagram_is_a_request_if_its_service_answers(wire, others_answered):
    converse(wire, "UDP echo", [(0, 100 if others_answered else None)])
    converse(wire, "UDP echo", [(MS, None)], client_port=40001)
    assert timed(followed(wire.write())) == [(0, 100), (MS, None)] * others_answered


class Connection:
    def __init__(self, wire, port=40000, server_port=9000, first=2**32 - 150):
        self._wire, there = wire, Flow(src_port=port, dst_port=server_port)
        self._flows, self._next = (there, there.reverse()), [first, 77]

    def open(self, time):
        self._wire.see(self._flows[0].tcp(self._next[0] - 1, 0, flags=SYN), a=time)
        reply = self._flows[1].tcp(self._next[1] - 1, self._next[0], flags=SYN | ACK)
        self._wire.see(reply, a=time + 1)

    def _send(self, side, unacknowledged, times):
        ack = self._next[1 - side] - unacknowledged
        self._wire.see(self._flows[side].tcp(self._next[side], ack, 100), **times)
        self._next[side] += 100

    def ask(self, unacknowledged=0, **times):
        self._send(0, unacknowledged, times)

    def answer(self, unacknowledged=0, **times):
        self._send(1, unacknowledged, times)

    def acknowledge(self, **times):
        self._wire.see(self._flows[0].tcp(*self._next), **times)

    def rewind_reply(self):
        self._next[1] -= 100


@pytest.mark.parametrize("window_rows", [builder.WINDOW_ROWS, 64])
def test_many_connections_with_long_requests_and_replies(wire, window_rows, monkeypatch):
    expected = []
    for client in range(8):
        connection = Connection(wire, 40000 + client)
        for turn in range(4):
            time = turn * S + client * MS
            for part in range(1 + turn % 2):
                connection.ask(a=time + part)
            for part in range(1 + 10 * turn):
                connection.answer(a=time + (10 + part) * MS)
            expected.append((time, (10 + 10 * turn) * MS))
    patch(monkeypatch, traffic_window_rows=window_rows)
    trace = followed(wire.write())
    assert timed(trace) == sorted(expected)
    assert column(trace, "select distinct first_byte_dur from exchanges") == [10 * MS]


def test_the_hops_of_a_long_exchange_follow_its_last_segments(wire):
    connection = Connection(wire)
    connection.ask(a=0, b=10)
    connection.ask(a=100, b=130)
    connection.answer(b=1000, a=1010)
    connection.answer(b=2000, a=2050)
    query = "select kind, from_point, to_point, dur, journey from hops where exchange = 1"
    assert rows(followed(wire.write()), query) == [
        ("request_rest", "a", "a", 100, None),
        ("request", "a", "b", 30, 2),
        ("turn", "b", "b", 870, None),
        ("reply_rest", "b", "b", 1000, None),
        ("reply", "b", "a", 50, 4),
    ]


@pytest.mark.parametrize(
    ("arrival", "is_acknowledged", "dur"),
    [
        (None, False, 200 * MS + 10),
        (2 * MS + 10, False, 200 * MS + 10),
        (2 * MS + 10, True, 2 * MS + 10),
    ],
    ids=["lost between the points", "lost past them", "needless"],
)
def test_a_resent_segment_ends_the_reply_only_if_the_client_lacked_it(
    wire, arrival, is_acknowledged, dur
):
    connection = Connection(wire)
    connection.ask(a=0, b=10)
    connection.answer(b=MS, a=MS + 10)
    connection.answer(b=2 * MS, a=arrival)
    if is_acknowledged:
        connection.acknowledge(a=3 * MS, b=3 * MS + 10)
    connection.rewind_reply()
    connection.answer(b=200 * MS, a=200 * MS + 10)
    assert timed(followed(wire.write())) == [(0, dur)]


def test_a_start_in_mid_reply_and_an_end_in_mid_request(wire):
    connection = Connection(wire)
    connection.answer(a=0)
    connection.ask(a=MS)
    connection.answer(a=2 * MS)
    connection.ask(a=3 * MS)
    assert timed(followed(wire.write())) == [(MS, MS), (3 * MS, None)]


def test_a_greeting_is_no_reply_and_the_handshake_outweighs_the_ports(wire):
    connection = Connection(wire, port=900, server_port=50000)
    connection.open(0)
    connection.answer(a=MS)
    connection.ask(a=2 * MS)
    connection.answer(a=5 * MS)
    assert timed(followed(wire.write())) == [(2 * MS, 3 * MS)]


def test_overlapping_requests_are_told_apart_by_what_replies_acknowledge(wire):
    connection = Connection(wire)
    connection.ask(a=0)
    connection.ask(a=MS)
    connection.answer(unacknowledged=100, a=2 * MS)
    connection.answer(a=5 * MS)
    assert timed(followed(wire.write())) == [(0, 2 * MS), (MS, 4 * MS)]


def test_a_reply_that_the_capture_missed_does_not_stretch_the_next_exchange(wire):
    connection = Connection(wire)
    connection.ask(a=0)
    connection.answer(a=None)
    connection.ask(a=10 * MS)
    connection.answer(a=11 * MS)
    trace = followed(wire.write())
    assert (timed(trace), counted(trace, "ambiguous_requests")) == ([(10 * MS, MS)], 1)


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([40, 41, 42], [(0, 2 * MS), (MS, 3 * MS), (3 * MS, 2 * MS)]),
        ([200, 20, 200], [(0, 2 * MS), (3 * MS, 2 * MS)]),
    ],
    ids=["alike", "a header and its body"],
)
def test_pipelined_requests_are_recognised_by_their_likeness(wire, sizes, expected):
    there, back = Flow(), Flow().reverse()
    sent = answered = 0
    for step, asks in enumerate([True, True, False, True, False, False]):
        if asks:
            wire.see(there.tcp(sent, answered, sizes[0], ACK | PSH), a=step * MS)
            sent += sizes.pop(0)
        else:
            wire.see(back.tcp(answered, sent, 500, ACK | PSH), a=step * MS)
            answered += 500
    assert timed(followed(wire.write())) == expected


def test_a_reply_that_leaves_as_the_clients_capture_ends_has_no_round_trip(wire):
    there, back = Flow(), Flow().reverse()
    for n, time in enumerate(range(0, 4 * MS, MS)):
        wire.see(there.udp(numbered(n)), a=time if n < 3 else None, b=time + 10)
        wire.see(back.udp(numbered(n)), b=time + 100, a=time + 110 if n < 2 else None)
    query = "select _point, dur, reply_journey is not null from exchanges order by exchange"
    assert rows(followed(wire.write()), query) == [
        ("a", 110, True),
        ("a", 110, True),
        ("a", None, True),
        ("b", 90, True),
    ]
