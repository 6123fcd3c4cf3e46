"""Time the rebuilding of requests beside tshark: `python -m tests.benchmarks.rebuilding`."""

import argparse
import json
import random
import tempfile
from functools import partial
from itertools import count
from pathlib import Path

from hpack import Encoder, NeverIndexedHeaderTuple

from tests.benchmarks.measuring import TRACEKIT, hardware, measure
from tests.support import messages as m
from tests.support.messages import command, frame, headers, mysql, postgres, tls_record
from tests.support.pcaps import Flow, Tap

QUERY = "select ts, dur, trace_id, service, name, status from spans where kind = 'client'"
REQUEST = (
    b"GET /item/%d?view=full HTTP/1.1\r\nHost: shop.example\r\nUser-Agent: benchmark/1.0\r\n"
    b"Accept: */*\r\nAccept-Encoding: gzip\r\ntraceparent: %b\r\n\r\n"
)
REPLY = b"HTTP/1.1 200 OK\r\nContent-Type: application/%b\r\nContent-Length: %d\r\n\r\n%b"
ITEMS = json.dumps([{"id": number, "name": "item", "price": 9.5} for number in range(25)]).encode()
SQL = b"select id, name, price from items where shop = %b limit 10"
OPEN_CONNECTIONS, REQUESTS_PER_CONNECTION = 50, 100


# Each of these yields what the client and the server of one connection say in turn.


def traceparent(chance):
    return b"00-%032x-%016x-01" % (chance.getrandbits(128), chance.getrandbits(64))


def http1(kind, bodies, chance):
    for _ in range(REQUESTS_PER_CONNECTION):
        body, request = (
            chance.choice(bodies),
            REQUEST % (chance.getrandbits(20), traceparent(chance)),
        )
        yield request, REPLY % (kind, len(body), body)


def http2(is_grpc, chance):
    client, server, body = Encoder(), Encoder(), b"\0" + m.sized(b"\x0a\xa4\2" + b"v" * 292, 4)
    kind = "application/grpc" if is_grpc else "application/octet-stream"
    yield m.PREFACE + frame(m.SETTINGS, 0, 0), frame(m.SETTINGS, 0, 0)
    for stream in range(1, 2 * REQUESTS_PER_CONNECTION, 2):
        path = f"/shop.Items/Get{stream % 9}" if is_grpc else f"/item/{chance.getrandbits(20)}"
        fields = [*m.asking(path, "POST", content_type=kind, user_agent="benchmark/1.0").items()]
        fields.append(NeverIndexedHeaderTuple(b"traceparent", traceparent(chance)))
        request = frame(m.DATA, m.END_STREAM, stream, b"\0" + m.sized(b"\x08\1", 4))
        answer = headers(server, stream, {":status": "200", "content-type": kind})
        answer += frame(m.DATA, not is_grpc, stream, body)
        if is_grpc:
            answer += headers(server, stream, {"grpc-status": "0"}, m.END_STREAM)
        yield headers(client, stream, fields) + request, answer


def redis(chance):
    for _ in range(REQUESTS_PER_CONNECTION // 2):
        key = b"session:%d" % chance.getrandbits(30)
        yield command(b"SET", key, b"v" * 300), b"+OK\r\n"
        yield command(b"GET", key), b"$300\r\n" + b"v" * 300 + b"\r\n"


def postgresql(chance):
    ready = postgres(b"Z", b"I")
    yield postgres(b"", b"\0\3\0\0user\0shop\0\0"), postgres(b"R", bytes(4)) + ready
    row = postgres(b"D", b"\0\3" + b"".join(m.sized(v, 4) for v in (b"17", b"item", b"9.5")))
    answer = postgres(b"1") + postgres(b"2") + postgres(b"T", b"\0\3" + (b"c\0" + bytes(18)) * 3)
    answer += row * 10 + postgres(b"C", b"SELECT 10\0") + ready
    for _ in range(REQUESTS_PER_CONNECTION):
        bind = b"\0\0\0\0\0\1" + m.sized(b"%d" % chance.getrandbits(20), 4) + b"\0\0"
        request = postgres(b"P", b"\0" + SQL % b"$1" + bytes(3)) + postgres(b"B", bind)
        yield request + postgres(b"D", b"P\0") + postgres(b"E", bytes(5)) + postgres(b"S"), answer


def mariadb(chance):
    column, eof = b"\3def\0\0\0\1c\0\x0c\x21\0\x40\0\0\0\xfd" + bytes(5), b"\xfe\0\0\2\0"
    answer = mysql(b"\3", *[column] * 3, eof, *[b"\x0217\4item\x039.5"] * 10, eof, first=1)
    for _ in range(REQUESTS_PER_CONNECTION):
        yield mysql(b"\3" + SQL % str(chance.getrandbits(20)).encode()), answer


def tls(chance):
    """Every hello differs, as its key share would make it."""
    name, change = b"host%d.example" % chance.getrandbits(20), tls_record(m.CHANGE_CIPHER, b"\1")
    flight = tls_record(m.HANDSHAKE, m.server_hello()) + change + tls_record(23, 2400)
    yield tls_record(m.HANDSHAKE, m.client_hello(name, padding=400)), flight
    yield change + tls_record(23, 53), tls_record(23, 250) * 2
    for _ in range(4):
        yield tls_record(23, 300), tls_record(23, 1000)


HTTP = "http.request.method http.request.uri http.response.code http.time"
HTTP2 = "http2.streamid http2.headers.method http2.headers.path http2.headers.status"
DNS = "dns.qry.type dns.qry.name dns.flags.rcode dns.time dns.a"
OPAQUE = partial(http1, b"octet-stream")
# The server's port, the dialogue, and the fields that tshark prints.
WORKLOADS = {
    "http": (8080, partial(OPAQUE, [bytes(300)]), HTTP),
    "http-json": (8080, partial(http1, b"json", [ITEMS]), HTTP),
    "http-mixed": (8080, partial(OPAQUE, [bytes(300)] * 7 + [bytes(100_000)]), HTTP),
    "http-downloads": (8080, partial(OPAQUE, [bytes(10**7)]), HTTP),
    "http2": (8081, partial(http2, False), HTTP2),
    "grpc": (8081, partial(http2, True), f"{HTTP2} http2.header.value"),
    "redis": (6379, redis, "resp.bulk_string.value resp.error"),
    "postgresql": (5432, postgresql, "pgsql.type pgsql.query pgsql.code"),
    "mysql": (3306, mariadb, "mysql.command mysql.query mysql.error_code"),
    "tls": (443, tls, "tls.handshake.extensions_server_name tls.record.length"),
    "dns": (53, None, DNS),
}


def add_traffic(tap, port, dialogue, chance):
    """Add packets to `tap` for ever, yielding after each request."""
    for number in count():
        client = f"10.1.{number // 250 % 250}.{number % 250 + 1}"
        if dialogue is None:
            flow, name = Flow(client, dst_port=port), b"host%d.example" % chance.getrandbits(10)
            tap.packets.append(flow.udp(m.dns(number % 65536, name)))
            tap.packets.append(flow.reverse().udp(m.dns(number % 65536, name, "192.0.2.1")))
            yield
            continue
        connections = [tap.connect(port, client) for _ in range(OPEN_CONNECTIONS)]
        for turns in zip(*(dialogue(chance) for _ in connections), strict=True):
            for connection, (request, answer) in zip(connections, turns, strict=True):
                connection.ask(request)
                connection.answer(answer, size=1448)
                connection.client.send(b"")
                yield
        for connection in connections:
            connection.close()


def write_capture(path, megabytes, port, dialogue):
    tap = Tap()
    with path.open("wb") as file:
        file.write(tap.take(header=True))
        for turns, _ in enumerate(add_traffic(tap, port, dialogue, random.Random(0)), 1):
            file.write(tap.take())
            if file.tell() >= megabytes * 10**6:
                return turns
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="runs of each command")
    parser.add_argument("--megabytes", type=int, default=200, help="the size of each capture")
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(WORKLOADS)}")
    arguments = parser.parse_args()
    print(f"Wall (CPU) seconds, the median of {arguments.runs} runs, on {hardware()}.\n")
    print("| Capture | Turns | tshark | Rebuilding | Faster | With exchanges | Faster | Peak |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory(prefix="tracekit-bench-") as folder:
        path = Path(folder, "requests.pcap")
        for name in arguments.names or WORKLOADS:
            port, dialogue, fields = WORKLOADS[name]
            turns = write_capture(path, arguments.megabytes, port, dialogue)
            ours = [TRACEKIT, "query", QUERY, path, "--format", "csv"]
            theirs = ["tshark", "-nr", path, "-dtcp.port==8081,http2", "-Y", fields.split(".")[0]]
            theirs += [
                "-Tfields",
                *(f"-e{field}" for field in ["frame.time_epoch", *fields.split()]),
            ]
            commands = [theirs, [*ours, "--no-correlate"], ours]
            peer, *own = costs = measure(commands, folder, arguments.runs)
            times = [f"{cost.wall_s:.1f} ({cost.cpu_s:.1f})" for cost in costs]
            gains = [f"{peer.wall_s / c.wall_s:.1f} ({peer.cpu_s / c.cpu_s:.1f})" for c in own]
            print(
                f"| {name} | {turns:,} | {times[0]} | {times[1]} | {gains[0]} | {times[2]} "
                f"| {gains[1]} | {max(cost.peak_mb for cost in own):.0f} MB |",
                flush=True,
            )


if __name__ == "__main__":
    main()
