"""What the recordings lack: odd segments, late starts, failures, and input without end."""

import struct

import pytest
from hpack import Encoder
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.spans.reading import problems, rows_of
from tests.support import internals
from tests.support import messages as m
from tests.support.environment import unpacked
from tests.support.messages import asking, command, frame, headers, mysql, postgres, tls_record
from tests.support.pcaps import MS, Flow, S, Tap, Wire, get, load, reply

READY = postgres(b"C", b"SELECT 1\0") + postgres(b"Z", b"I")
OK, EOF = b"\0\0\0\2\0\0\0", b"\xfe\0\0\2\0"
COLUMN = b"\3def" + bytes(20)


def read(tap, folder, *columns, snap_len=None):
    rows = rows_of(tap.load(folder, snap_len, no_correlate=True), "_requests")
    return [tuple(row[column] for column in columns) for row in rows]


def execution(portal, sql):
    parse = postgres(b"P", b"\0" + sql + b"\0\0\0")
    return parse + postgres(b"B", portal + bytes(8)) + postgres(b"E", portal + bytes(5))


def http2_dialogue():
    client, server = Encoder(), Encoder()
    first = headers(client, 1, asking("/a"), m.END_STREAM)
    block = client.encode(asking("/b?hush", "POST", cookie="hush" * 99))
    second = frame(m.HEADERS, 0, 3, block[:9]) + frame(m.CONTINUATION, m.END_HEADERS, 3, block[9:])
    return [
        (m.PREFACE + frame(m.SETTINGS, 0, 0), frame(m.SETTINGS, 0, 0), []),
        (frame(m.PING, 0, 0, bytes(8)), frame(m.PING, 1, 0, bytes(8)), []),
        (
            first,
            headers(server, 1, {":status": "103"})
            + headers(server, 1, {":status": "200"})
            + frame(m.DATA, m.END_STREAM, 1, bytes(3000)),
            [("GET /a", False, None)],
        ),
        (
            second,
            frame(m.RESET, 0, 3, (2).to_bytes(4)),
            [("POST /b", True, "INTERNAL_ERROR")],
        ),
        (
            headers(client, 5, asking("/a"), m.END_STREAM),
            frame(m.GOAWAY, 0, 0, (3).to_bytes(4) + bytes(4)),
            [("GET /a", True, "REFUSED_STREAM")],
        ),
    ]


# What the client sends, what the server answers, and the name, error and status of each request.
DIALOGUES = {
    "http2": http2_dialogue(),
    "redis": [
        (command(b"get", b"k"), b"$-1\r\n", [("GET", False, None)]),
        (command(b"SET", b"k", command(b"DEL") * 99), b"-OOM hush\r\n", [("SET", True, "OOM")]),
        (command(b"JSON.GET"), b"*2\r\n*1\r\n-ERR\r\n$2\r\n\r\n\r\n", [("JSON.GET", False, None)]),
        (b"PING\r\n", b"|1\r\n+a\r\n:1\r\n+PONG\r\n", [("PING", False, None)]),
        (b"hush\r\n", b">2\r\n+a\r\n+b\r\n!8\r\nERR hush\r\n", [("Redis", True, "ERR")]),
    ],
    "postgresql": [
        (postgres(b"Q", b"-- a\n(select 1)\0"), READY, [("SELECT", False, None)]),
        (postgres(b"Q", b"/* /* */ hush */ end\0"), READY, [("SELECT", False, None)]),
        (
            execution(b"a", b"insert 1") + execution(b"", b"delete 1") + postgres(b"S"),
            postgres(b"E", b"SERROR\0C23505\0Mhush\0\0") + postgres(b"Z", b"I"),
            [("INSERT", True, "23505"), ("DELETE", True, None)],
        ),
    ],
    "mysql": [
        (mysql(b"\3commit"), mysql(OK, first=1), [("COMMIT", False, None)]),
        (
            # MySQL 8 with a query attribute, and no EOF packets.
            mysql(b"\3\1\1\0\1\xfe\0\1a\5hush select 1"),
            mysql(b"\1", COLUMN, b"\0", b"\xfb", b"\xfe" + OK[1:], first=1),
            [("SELECT", False, None)],
        ),
        (
            mysql(b"\3\0\1/*!40101 call */ p"),
            mysql(b"\1", COLUMN, EOF, b"\1a", b"\xff\x25\5#hush", first=1),
            [("CALL", True, "1317")],
        ),
    ],
}


@pytest.mark.parametrize("size", [1, 7, 1460])
@pytest.mark.parametrize("name", DIALOGUES)
def test_a_request_runs_from_its_first_packet_to_its_replys_last(tmp_path, name, size):
    tap, expected, frames = Tap(), [], []
    connection = tap.connect(port=4711, seq=2**32 - 100)
    for number, (request, answer, outcomes) in enumerate(DIALOGUES[name]):
        # A protocol is recognised by one whole segment.
        asked = connection.ask(request, size=size if number else None)
        answered = connection.answer(answer, size=size)
        expected += outcomes
        if len(outcomes) == 1:
            frames.append((asked[0] + 1, asked[-1] + 1, answered[-1] + 1))
    rows = read(tap, tmp_path, "name", "error", "status", "frame", "sent_frame", "end_frame")
    assert [row[:3] for row in rows] == expected
    assert set(frames) <= {row[3:] for row in rows}


@pytest.mark.parametrize("name", DIALOGUES)
def test_a_proxy_header_is_stepped_over(tmp_path, name):
    tap = Tap()
    for header in b"PROXY UNKNOWN\r\n", b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c" + bytes(12):
        connection = tap.connect()
        for request, answer, _ in DIALOGUES[name]:
            connection.ask(header + request)
            connection.answer(answer)
            header = b""
    expected = [outcome for *_, outcomes in DIALOGUES[name] for outcome in outcomes]
    assert read(tap, tmp_path, "name", "error", "status") == expected * 2


def test_http2_names_only_what_it_saw_enter_the_table(tmp_path):
    tap, encoder = Tap(), Encoder()
    connection = tap.connect(handshake=False)
    for number, path in enumerate(["/old", "/old", "/new", "/old", "/new", "/lost", "/new"]):
        sent = connection.ask(headers(encoder, 2 * number + 1, asking(path), m.END_STREAM))
        connection.answer(headers(Encoder(), 2 * number + 1, {":status": "200"}, m.END_STREAM))
        if number == 0 or path == "/lost":
            del tap.packets[sent[0]]
    names = [name for (name,) in read(tap, tmp_path, "name")]
    assert names == ["HTTP/2", "GET /new", "HTTP/2", "GET /new", "HTTP/2"]


def test_a_reply_to_a_request_before_the_capture_shifts_no_pairing(tmp_path):
    tap = Tap()
    connection = tap.connect(port=6379, handshake=False)
    connection.answer(command(b"get", b"hush"))
    connection.ask(command(b"PING"))
    crossing = connection.server.flow.tcp(
        connection.server.seq, connection.client.seq - 14, b"-E\r\n"
    )
    tap.packets.append(crossing)
    connection.server.seq += 4
    connection.answer(b"+PONG\r\n")
    assert read(tap, tmp_path, "name", "error") == [("PING", False)]


def test_commands_behind_a_cut_take_no_others_reply(tmp_path):
    tap = Tap()
    connection = tap.connect()
    connection.ask(command(b"SET", b"k", bytes(200)) + command(b"INCR", b"k"))
    connection.ask(command(b"GET", b"k"))
    connection.answer(b"+OK\r\n-ERR\r\n$-1\r\n")
    connection.ask(command(b"DEL", b"k"))
    connection.answer(b":1\r\n")
    assert read(tap, tmp_path, "name", "error", "expects_reply", snap_len=128) == [
        ("SET", False, True),
        ("GET", None, False),
        ("DEL", False, True),
    ]


def test_track_is_lost_only_from_a_turn_that_is_answered_and_unreadable(tmp_path):
    tap = Tap()
    for last in postgres(b"Q", b"vacuum\0"), b"unreadable", b"":
        connection = tap.connect()
        connection.ask(execution(b"", b"select " + b"1" * 200) + postgres(b"S"))
        connection.answer(READY)
        connection.ask(last or b"farewell")
        connection.answer(READY if last else b"")
    trace = tap.load(tmp_path, 128, no_correlate=True)
    assert [row["lost_frame"] for row in rows_of(trace, "_conversations")] == [None, 11, None]
    names = [row["name"] for row in rows_of(trace, "_requests")]
    assert names == ["SELECT", "VACUUM", "SELECT", "SELECT"]


def test_grpc_is_told_by_its_messages_where_the_content_type_is_older(tmp_path):
    tap, encoder = Tap(), Encoder()
    encoder.encode(asking("/a.B/Old", "POST", content_type="application/grpc"))
    request = headers(encoder, 9, asking("/a.B/New", "POST", content_type="application/grpc"))
    tap.connect(handshake=False).ask(request + frame(m.DATA, 1, 9, b"\0" + m.sized(b"hush", 4)))
    assert read(tap, tmp_path, "application", "name") == [("gRPC", "a.B/New")]


def test_redis_may_be_told_not_to_reply(tmp_path):
    tap = Tap()
    connection = tap.connect()
    connection.ask(command(b"CLIENT", b"REPLY", b"SKIP") + command(b"INCR") + command(b"GET"))
    connection.answer(b"-ERR\r\n")
    expected = [("CLIENT", False, None), ("INCR", False, None), ("GET", True, True)]
    assert read(tap, tmp_path, "name", "expects_reply", "error") == expected


def test_100_continue_is_part_of_the_request(tmp_path):
    tap = Tap()
    connection = tap.connect()
    connection.ask(get("/up", "Content-Length: 3000", "Expect: 100-continue", method="PUT"))
    connection.answer(b"HTTP/1.1 100 Continue\r\n\r\n")
    sent = connection.ask(bytes(3000), size=1000)[-1] + 1
    connection.answer(reply(body=bytes(1500)), size=1000)
    frames = read(tap, tmp_path, "frame", "sent_frame", "reply_frame", "end_frame")
    assert frames == [(3, sent, sent + 1, sent + 2)]


def test_a_reply_that_the_capture_missed_is_not_expected(tmp_path):
    tap = Tap()
    for is_missed in True, False:
        connection = tap.connect()
        connection.ask(get("/"))
        connection.server.seq += 100 * is_missed
        connection.close()
    assert read(tap, tmp_path, "dur", "expects_reply") == [(None, False), (None, True)]


def hello(name=b"Shop.example", **options):
    return tls_record(m.HANDSHAKE, m.client_hello(name, **options))


CHANGE = tls_record(m.CHANGE_CIPHER, b"\1")
FINISHED_12, FINISHED_13 = CHANGE + tls_record(m.HANDSHAKE, 40), CHANGE + tls_record(23, 53)
FLIGHT_12 = tls_record(m.HANDSHAKE, m.server_hello("1.2"))
FLIGHT_13 = tls_record(m.HANDSHAKE, m.server_hello()) + CHANGE + tls_record(23, 900)
REQUEST, KEY = tls_record(23, 200), tls_record(m.HANDSHAKE, b"\x10" + bytes(36))
# The flights that follow the first hello, from the server's on, and the one that ends a handshake.
HANDSHAKES = {
    "1.2": ([FLIGHT_12, KEY + FINISHED_12, FINISHED_12, REQUEST], 2),
    "False Start": ([FLIGHT_12, KEY + FINISHED_12 + REQUEST, FINISHED_12], 2),
    "resumed": ([FLIGHT_12 + FINISHED_12, FINISHED_12 + REQUEST], 1),
    "1.3": ([FLIGHT_13, FINISHED_13, tls_record(23, 250), REQUEST], 1),
    "tickets after the request": ([FLIGHT_13, FINISHED_13 + REQUEST, tls_record(23, 250) * 2], 1),
    "retry": ([FLIGHT_13[:55], CHANGE + hello(), FLIGHT_13, FINISHED_13 + REQUEST], 3),
    "certificate": ([FLIGHT_13, CHANGE + tls_record(23, 700) * 2 + FINISHED_13[6:] + REQUEST], 1),
}


@pytest.mark.parametrize("is_answered", [True, False])
@pytest.mark.parametrize("name", HANDSHAKES)
def test_a_handshake_ends_at_the_later_finished(tmp_path, name, is_answered):
    flights, last = HANDSHAKES[name]
    tap = Tap()
    connection = tap.connect()
    whole = m.client_hello(b"Shop.example", padding=3000)
    connection.ask(b"".join(tls_record(22, p) for p in (whole[:50], whole[50:])), size=1000)
    ends = connection.answer, connection.ask
    frames = [ends[number % 2](flight)[0] + 1 for number, flight in enumerate(flights)]
    answer = connection.answer(tls_record(23, 3000))[0] + 1 if is_answered else None
    trace = tap.load(tmp_path, no_correlate=True)
    (row,), (handshake, turn) = rows_of(trace, "_conversations"), rows_of(trace, "_requests")
    assert (row["server_name"], handshake["frame"]) == ("shop.example", 3)
    assert row["raw_secured"] - row["raw_hello"] == (frames[last] - 3) * Tap.STEP_US * 1000
    (asked,) = [f for f, flight in zip(frames, flights, strict=True) if flight.endswith(REQUEST)]
    assert (turn["frame"], turn["reply_frame"], turn["expects_reply"]) == (asked, answer, True)


@pytest.mark.parametrize(
    ("missing", "name"), [(0, "shop.example"), (9, "shop.example"), (19, None)]
)
def test_a_cut_hello_gives_its_whole_name_or_none(tmp_path, missing, name):
    tap = Tap()
    tap.connect().ask(hello())
    (row,) = rows_of(tap.load(tmp_path, 54 + len(hello()) - missing), "_conversations")
    assert row["server_name"] == name


def test_http2s_control_frames_in_tls_start_no_turn(tmp_path):
    tap = Tap()
    connection = tap.connect()
    connection.ask(hello(protocols=[b"h2", b"http/1.1"]))
    connection.answer(FLIGHT_13)
    connection.ask(FINISHED_13)
    for size in 9, 17:
        connection.ask(tls_record(23, 17 + size))
    asked, answered = connection.ask(REQUEST)[0], connection.answer(tls_record(23, 5000))[0]
    connection.ask(tls_record(23, 17 + 13))
    for end in connection.server, connection.client:
        end.send(tls_record(23, 17 + 17))
    assert read(tap, tmp_path, "frame", "end_frame", "multiplexed")[1:] == [
        (asked + 1, answered + 1, True)
    ]


def test_an_answer_keeps_the_whole_wait_and_names_the_server(tmp_path):
    wire, name = Wire(tmp_path), b"cache.example"
    first, second = Flow(dst="192.0.2.53", dst_port=53), Flow(dst="192.0.2.54", dst_port=53)
    wire.see(first.udp(m.dns(1, name)), eth0=0)
    wire.see(second.udp(m.dns(2, name)), eth0=5 * S)
    wire.see(second.reverse().udp(m.dns(2, name.upper(), "192.0.2.10")), eth0=5 * S + MS)
    wire.see(Flow().tcp(1, 1, command(b"PING")), eth0=6 * S)
    wire.see(Flow(dst="224.0.0.251", dst_port=5353).udp(m.dns(0, b"a.local")), eth0=7 * S)
    trace = load(tmp_path, (wire.write() / "eth0.pcap").read_bytes())
    (answer,) = rows_of(trace, "_dns_answers")
    assert [answer[c] for c in ("dst", "address", "dur")] == ["192.0.2.54", "192.0.2.10", 5001 * MS]
    assert [row["host"] for row in rows_of(trace, "_requests")] == [None, None, "cache.example"]


def test_dns_over_tcp_is_found_on_any_port(tmp_path):
    tap = Tap()
    connection = tap.connect(port=5353)
    connection.ask(m.sized(m.dns(1, b"a.example")) + m.sized(m.dns(2, b"b.example")))
    for number, name in (2, b"b.example"), (1, b"a.example"):
        connection.answer(m.sized(m.dns(number, name, "192.0.2.1")))
    assert read(tap, tmp_path, "name", "end_frame") == [
        ("DNS A a.example", 5),
        ("DNS A b.example", 4),
    ]


OPENED = m.PREFACE + headers(Encoder(), 1, asking("/a"))
# An opening, and what the client or the server then sends without end.
ENDLESS = {
    "nesting": (command(b"GET"), b"", b"*1\r\n" * 100_000),
    "count": (command(b"GET"), b"", b"*" + b"9" * 300_000),
    "string": (command(b"GET"), b"", b"$9999999999999999999\r\n" + bytes(100_000)),
    "block": (
        OPENED + frame(m.HEADERS, 0, 3),
        frame(m.CONTINUATION, 0, 3, b"\x82" * 999) * 999,
        b"",
    ),
    "table": (OPENED, frame(1, 4, 1, b"\x3f\xff\xff\xff\xff\x0f" + b"\x44\1/" * 5000) * 9, b""),
    "integer": (OPENED, frame(m.HEADERS, 4, 1, b"\xff" * 16000), b""),
    "comments": (postgres(b"Q", b"select 1\0"), postgres(b"Q", b"/*" * 200_000), b""),
    "length": (postgres(b"Q", b"select 1\0"), b"", b"D\xff\xff\xff\xff" * 9999),
    "attributes": (mysql(b"\3select 1"), mysql(b"\3\xff\1" + b"\xfe" * 9999), b""),
    "hello": (tls_record(22, b"\1\xff\xff\xff"), tls_record(22, 16000) * 20, b""),
    "name": (
        m.sized(m.dns(1, b"a")),
        m.sized(struct.pack(">6H", 2, 0, 1, 0, 0, 0) + b"\xc0\0" * 99),
        b"",
    ),
}


@pytest.mark.parametrize("name", ENDLESS)
def test_endless_input_leaves_the_rows_before_it(tmp_path, name):
    opening, asked, answered = ENDLESS[name]
    tap = Tap()
    connection = tap.connect()
    connection.ask(opening)
    connection.ask(asked, size=1400)
    connection.answer(answered, size=1400)
    rows = read(tap, tmp_path, "frame")
    assert rows[0] == (3,)
    assert len(rows) <= 2


@pytest.mark.parametrize("name", ["redis", "http2", "dns"])
def test_open_requests_meet_a_limit(tmp_path, monkeypatch, name):
    internals.patch(monkeypatch, pipelined_requests=10, dns_queries=10)
    tap = Tap()
    connection = tap.connect()
    for number in range(11):
        stream = headers(Encoder(), 2 * number + 1, asking("/"))
        query = m.sized(m.dns(number, b"a"))
        connection.ask({"redis": command(b"GET"), "http2": stream, "dns": query}[name])
    trace = tap.load(tmp_path, no_correlate=True)
    assert len(rows_of(trace, "_requests")) == 11
    assert problems(trace)["requests_forgotten"] == (11 if name == "redis" else 5)


def test_preparing_is_a_request_only_when_it_stalls(tmp_path):
    tap = Tap()
    tap.STEP_US = 1000
    connection, other = tap.connect(), tap.connect(9)
    for pause in 0, 5, 20:
        connection.ask(postgres(b"P", b"\0select 1\0\0\0") + postgres(b"S"))
        for _ in range(pause):
            other.ask(b"")
        connection.answer(postgres(b"1") + postgres(b"Z", b"I"))
        connection.ask(postgres(b"B", bytes(8)) + postgres(b"E", bytes(5)) + postgres(b"S"))
        connection.answer(READY)
    assert read(tap, tmp_path, "name") == [("SELECT",), ("SELECT",), ("PREPARE",), ("SELECT",)]


def test_statements_past_the_limit_lose_only_their_names(tmp_path, monkeypatch):
    internals.patch(monkeypatch, prepared_statements=2)
    tap = Tap()
    connection = tap.connect()
    connection.ask(
        b"".join(postgres(b"P", name + b"\0select 1\0\0\0") for name in (b"a", b"b", b"c"))
    )
    for name in b"a", b"c":
        connection.ask(postgres(b"B", b"\0" + name + bytes(7)) + postgres(b"E", bytes(5)))
    assert read(tap, tmp_path, "name") == [("PostgreSQL",), ("SELECT",)]


@pytest.mark.parametrize("name", ["grpc", "mysql", "postgresql", "redis", "clients/pg-tls"])
@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.randoms(use_true_random=True))
def test_mutated_payloads_are_read_without_a_fault(tmp_path_factory, name, random):
    data, at, records = bytearray((unpacked("protocols") / f"{name}.pcap").read_bytes()), 24, 0
    while at < len(data):
        size = int.from_bytes(data[at + 8 : at + 12], "little")
        if size > 80 and random.random() < 0.3:
            data[at + 16 + random.randrange(66, min(size, 160))] = random.randrange(256)
        at, records = at + 16 + size, records + 1
    trace = load(tmp_path_factory.mktemp("mutated"), data, no_correlate=True)
    assert len(rows_of(trace, "packets")) == records
    assert all(row["name"] and (row["dur"] or 0) >= 0 for row in rows_of(trace, "_requests"))
