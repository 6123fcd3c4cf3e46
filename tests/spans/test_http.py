"""Rebuilding requests from conversations that are written packet by packet."""

import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.spans.reading import last_packet, outcomes, problems, spans_of, warnings, written_bytes
from tests.support import pcaps
from tests.support.internals import patch
from tests.support.pcaps import ACK, RST, Tap, get, reply

TRACE, SPAN, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331", "00f067aa0ba902b7"
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip, Chunked\r\n\r\n"
# A body that would be taken for a message by anything that did not follow the lengths.
DECOY = b"HTTP/1.1 500 Decoy\r\nContent-Length: 0\r\n\r\n"
DIALOGUE = [
    (get("/plain"), reply(200, DECOY)),
    (get("/head", method="HEAD"), b"HTTP/1.1 201 X\r\ncontent-length: 5000\r\n\r\n"),
    (
        get("/chunks"),
        CHUNKED + b"%x;a=b\r\n%b\r\n1\r\n\n\r\n0\r\nA: b\r\n\r\n" % (len(DECOY), DECOY),
    ),
    (get("/cached"), b"HTTP/1.1 304 X\r\nContent-Length: 77\r\n\r\n"),
    (
        get("/up", "Content-Length: 17", method="POST") + b"GET /no HTTP/1.1\n\r\n",
        b"HTTP/1.1 100 Continue\r\n\r\n" + reply(404),
    ),
    (b"BREW /bare HTTP/1.0\n\n", b"HTTP/1.0 418 X\nContent-Length: 0\n\n"),
]
EXPECTED = [
    *[("GET /plain", 200), ("HEAD /head", 201), ("GET /chunks", 200), ("GET /cached", 304)],
    *[("POST /up", 404), ("BREW /bare", 418)],
]


@pytest.mark.parametrize("size", [1, 7, 1460])
def test_each_kind_of_body_ends_at_its_last_byte(tmp_path, size):
    tap = Tap()
    connection, ends = tap.connect(port=4711, seq=2**32 - 100), []
    for request, answer in DIALOGUE:
        connection.ask(request, size=size)
        ends.append(connection.answer(answer, size=size)[-1])
    trace = tap.load(tmp_path)
    assert outcomes(trace) == EXPECTED
    assert [last_packet(span) for span in spans_of(trace)] == ends
    assert not warnings(trace)


@settings(max_examples=20, deadline=None)
@given(st.integers(5, 300), st.randoms(use_true_random=False))
def test_pipelining_survives_reordering_and_overlapping_repeats(tmp_path_factory, size, random):
    tap = Tap()
    connection = tap.connect()
    for end, messages in zip(
        (connection.client, connection.server), zip(*DIALOGUE, strict=True), strict=True
    ):
        data, seq = b"".join(messages), end.seq
        first = end.send(data, size=size)[0]
        end.seq = seq
        end.send(data[: random.randrange(1, len(data))], size=size + 3)
        end.seq = seq + len(data)
        tap.packets[first:] = random.sample(tap.packets[first:], len(tap.packets) - first)
    trace = tap.load(tmp_path_factory.mktemp("shuffled"), no_correlate=True)
    assert sorted(outcomes(trace)) == sorted(EXPECTED)
    assert not warnings(trace)


def test_a_reply_ends_when_its_lost_segment_is_sent_again(tmp_path):
    tap = Tap()
    connection = tap.connect()
    connection.ask(get("/big"))
    late = connection.answer(reply(body=bytes(50_000)), size=1000)[20]
    tap.packets.append(tap.packets.pop(late))
    last = len(tap.packets) - 1
    (span,) = spans_of(tap.load(tmp_path))
    assert last_packet(span) == last


@pytest.mark.parametrize(
    ("lost", "expected"),
    [
        ("request", [("GET /0", 200), ("GET /2", 202)]),
        ("reply", [("GET /0", 200), ("GET /1", None), ("GET /2", 202)]),
        ("head", [("GET /0", 200), ("GET /1", None), ("GET /2", 202)]),
        ("body", [("GET /0", 200), ("GET /1", 201), ("GET /2", 202)]),
    ],
)
def test_what_the_capture_missed_shifts_no_pairing(tmp_path, lost, expected):
    tap, sent = Tap(), []
    connection = tap.connect()
    for number in range(3):
        request = connection.ask(get(f"/{number}"))
        answer = connection.answer(reply(200 + number, bytes(5000)), size=1000)
        sent.append({"request": request, "reply": answer, "head": answer[:1], "body": answer[2:4]})
    tap.packets = [packet for i, packet in enumerate(tap.packets) if i not in sent[1][lost]]
    trace = tap.load(tmp_path)
    assert outcomes(trace) == expected
    assert problems(trace)["requests_stream_gaps"] == 1


def test_a_capture_may_start_and_end_inside_a_reply(tmp_path):
    tap = Tap()
    connection = tap.connect(handshake=False)
    connection.answer(b"the rest of a body" * 200, size=1000)
    for path in "/whole", "/unfinished":
        connection.ask(get(path))
        connection.answer(reply(body=bytes(5000)), size=1000)
    tap.packets.pop()
    trace = tap.load(tmp_path)
    assert outcomes(trace) == [("GET /whole", 200), ("GET /unfinished", 200)]
    assert [span["dur"] for span in spans_of(trace)] == [60_000, None]


@pytest.mark.parametrize(("snap_len", "cut_heads"), [(200, None), (80, 3)])
def test_a_snap_length_changes_no_times(tmp_path, snap_len, cut_heads):
    tap, ends = Tap(), []
    connection = tap.connect()
    for answer in (
        reply(body=bytes(5000)),
        CHUNKED + b"fff\r\n%b\r\n0\r\n\r\n" % bytes(0xFFF),
        reply(),
    ):
        connection.ask(get("/page"))
        ends.append(connection.answer(answer, size=1000)[-1])
    trace = tap.load(tmp_path, snap_len)
    assert outcomes(trace) == [("GET /page", 200)] * 3
    assert [last_packet(span) for span in spans_of(trace)] == ends
    assert problems(trace).get("requests_heads_cut") == cut_heads


def test_ports_are_reused_and_bodies_end_with_their_connection(tmp_path):
    tap, ends = Tap(), []
    for seq in 1000, 1000, 5:
        connection = tap.connect(seq=seq, client_port=40000)
        connection.ask(get("/old"))
        ends.append(connection.answer(b"HTTP/1.0 200 OK\r\n\r\n" + DECOY * 3, size=19)[-1])
        connection.ask(b"", RST | ACK) if seq == 5 else connection.close()
    trace = tap.load(tmp_path)
    assert [last_packet(span) for span in spans_of(trace)] == ends


def test_a_download_is_followed_across_chunks_of_the_file(tmp_path):
    tap = Tap()
    connection = tap.connect()
    connection.ask(get("/iso"))
    end = connection.answer(reply(body=DECOY * 250_000), size=len(DECOY) * 200)[-1]
    (span,) = spans_of(tap.load(tmp_path, no_correlate=True))
    assert last_packet(span) == end


@pytest.mark.parametrize(
    ("headers", "ids"),
    [
        ([f"TraceParent:  00-{TRACE}-{SPAN}-01", f"b3: {PARENT}-{PARENT}"], (TRACE, SPAN, None)),
        ([f"traceparent: 00-{PARENT:0>32}-{SPAN.upper()}-00"], (PARENT, SPAN, None)),
        ([f"b3: {TRACE}-{SPAN}-1-{PARENT}"], (TRACE, SPAN, PARENT)),
        ([f"X-B3-SpanId: {SPAN}", f"X-B3-TraceId: {PARENT}"], (PARENT, SPAN, None)),
        ([f"uber-trace-id: {TRACE[1:]}%3A{PARENT[2:]}%3A0%3A1"], (TRACE, PARENT, None)),
        ([f"traceparent: 00-{'0' * 32}-{SPAN}-01", f"b3: {TRACE}-{SPAN}"], (TRACE, SPAN, None)),
    ],
)
def test_ids_come_from_headers(tmp_path, headers, ids):
    tap = Tap()
    tap.connect().ask(get("/", *headers))
    trace = tap.load(tmp_path, no_correlate=True)
    (client,), (server,) = spans_of(trace), spans_of(trace, "server")
    assert (client["trace_id"], client["span_id"], client["parent_id"]) == ids
    assert (server["trace_id"], server["parent_id"], server["service"]) == (*ids[:2], "shop")


def test_a_request_without_ids_is_a_trace_of_its_own(tmp_path):
    tap = Tap()
    connection = tap.connect()
    for code in 200, 404, 503:
        connection.ask(get('/a"b\\', "traceparent: nonsense"))
        connection.answer(reply(code))
    trace = tap.load(tmp_path)
    clients, servers = spans_of(trace), spans_of(trace, "server")
    assert len({span["trace_id"] for span in clients}) == 3
    assert [span["status"] for span in clients] == ["ok", "error", "error"]
    assert [span["status"] for span in servers] == ["ok", "ok", "error"]
    assert clients[0]["attributes"]["url.path"] == '/a"b\\'


def tls_record(kind, body):
    return struct.pack(">BHH", kind, 0x0303, len(body)) + body


def test_tls_in_a_tunnel_gives_timing_only(tmp_path):
    tap = Tap()
    connection = tap.connect()
    connection.ask(b"CONNECT bank.example:443 HTTP/1.1\r\n\r\n")
    ends = [connection.answer(b"HTTP/1.1 200 Connected\r\n\r\n")[-1]]
    for request in tls_record(22, b"\x01" + bytes(99)), tls_record(23, bytes(200)):
        connection.ask(request)
        ends.append(connection.answer(tls_record(23, bytes(9000)), size=1400)[-1])
    for end in connection.server, connection.client:
        end.send(tls_record(23, bytes(19)))
    trace = tap.load(tmp_path)
    spans = spans_of(trace)
    assert [span["name"] for span in spans] == ["CONNECT", "TLS handshake", "TLS"]
    assert [last_packet(span) for span in spans] == ends
    assert spans[2]["attributes"]["tracekit.timing_only"] is True
    assert problems(trace)["requests_timing_only"] == 2


def test_other_protocols_give_no_spans(tmp_path):
    tap = Tap()
    for line in b"GET key\r\n", b"OPTIONS sip:a@b SIP/2.0\r\n\r\n", b"P", b"\x17\x03\x03\xff\xff..":
        connection = tap.connect()
        connection.ask(line)
        connection.answer(b"+OK\r\n")
    trace = tap.load(tmp_path)
    assert not spans_of(trace)
    assert not warnings(trace)


def test_only_open_connections_are_remembered(tmp_path, monkeypatch):
    patch(monkeypatch, tcp_connections=3)
    tap = Tap()
    for number in range(25):
        connection = tap.connect()
        connection.ask(get("/"))
        if number % 5:
            connection.answer(reply())
            connection.close()
    trace = tap.load(tmp_path)
    assert len(spans_of(trace)) == 25
    assert problems(trace)["requests_forgotten"] == 5 - 3


@settings(max_examples=40, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 255)), min_size=1, max_size=30))
def test_corrupt_streams_are_read_without_a_fault(tmp_path_factory, changes):
    tap = Tap()
    connection = tap.connect()
    for request, answer in DIALOGUE:
        connection.ask(request, size=40)
        connection.answer(answer, size=40)
    connection = tap.connect()
    connection.ask(get("/intact"))
    connection.answer(reply())
    for place, value in changes:
        index, at = divmod(place, 1000)
        packet = bytearray(tap.packets[index := index % (len(tap.packets) - 4)])
        packet[38 + at % (len(packet) - 38)] = value
        tap.packets[index] = bytes(packet)
    trace = tap.load(tmp_path_factory.mktemp("corrupt"), no_correlate=True)
    assert ("GET /intact", 200) in outcomes(trace)


@pytest.mark.parametrize("snap_len", [None, 76, 82])
def test_no_secret_reaches_any_output(tmp_path, snap_len):
    tap = Tap()
    secrets = [
        "Cookie: id=hush",
        "Authorization: Basic hush",
        "Referer: /hush",
        "Content-Length: 4",
    ]
    answer = (
        b"HTTP/1.1 302 hush\r\nSet-Cookie: hush\r\nLocation: /hush\r\nContent-Length: 4\r\n\r\n"
    )
    for target in (
        *("/visible?hush=hush", "/visible#hush", "/visible;jsessionid=hush", "http://a?hush"),
        *("http://hush:hush@shop/visible?hush", "http://hush:1/hush@shop/", "hush:hush@shop:443"),
    ):
        connection = tap.connect()
        connection.ask(get(target, *secrets, "Host: hush:hush@shop", method="POST") + b"hush")
        connection.answer(answer + b"hush")
    trace = tap.load(tmp_path, snap_len)
    for output in written_bytes(trace, tmp_path):
        assert b"/visible" in output
        assert b"hush" not in output


def test_dns_keeps_the_question_and_the_code(tmp_path):
    def message(number, flags, port):
        question = b"\x03www\x07example\x00\x00\x1c\x00\x01"
        ends = ("10.0.0.1", "10.0.0.2"), (port, 53)
        addresses, ports = (pair[:: -1 if flags else 1] for pair in ends)
        datagram = pcaps.udp(struct.pack(">HHH6x", number, flags, 1) + question, *ports)
        return pcaps.ethernet(0x0800, pcaps.ipv4(17, datagram, *addresses))

    tap = Tap()
    tap.packets = [message(7, 0, 5001), message(7, 0, 5002)]
    tap.packets += [message(7, 0x8183, 5002), message(7, 0x8180, 5001), message(8, 0x8180, 5001)]
    trace = tap.load(tmp_path)
    assert [(s["name"], s["status"], last_packet(s)) for s in spans_of(trace)] == [
        ("DNS AAAA www.example", "ok", 3),
        ("DNS AAAA www.example", "error", 2),
    ]
    assert problems(trace)["requests_not_captured"] == 1
