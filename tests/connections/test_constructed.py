"""TCP's odd corners, and what is left out, on packets made for the purpose."""

import pytest

from tests.support.command import run_tracekit
from tests.support.internals import patch
from tests.support.journeys import counted
from tests.support.messages import command
from tests.support.pcaps import ACK, EPOCH, FIN, PSH, RST, SYN, Flow, Tap, get, load, pcap, record

MS = 1000
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"


class Script:
    """One connection at its client, 20 ms from the server. Times are in µs."""

    def __init__(self, start=0, port=40000, server_port=9000, first=1000, client="192.0.2.1"):
        self.up = Flow(client, "192.0.2.2", port, server_port)
        self.down, self.first, self.start = self.up.reverse(), first, start
        self.packets = []

    def client(self, time, at, length=0, acked=0, flags=ACK):
        packet = self.up.tcp(self.first + 1 + at, 5001 + acked, length, flags)
        self.packets.append(record(packet, self.start + time))
        return self

    def server(self, time, at, length=0, acked=0, flags=ACK):
        packet = self.down.tcp(5001 + at, self.first + 1 + acked, length, flags)
        self.packets.append(record(packet, self.start + time))
        return self

    def open(self):
        self.client(0, -1, flags=SYN).server(20 * MS, -1, flags=SYN | ACK)
        return self.client(20 * MS + 50, 0)

    def ask(self, number, took=21 * MS):
        """Make the request of that number, which is 100 ms after the one before."""
        time, at = (number + 1) * 100 * MS, number * 100
        self.client(time, at, 100, at, PSH | ACK)
        return self.server(time + took, at, 100, at + 100, PSH | ACK) if took else self


def loaded(folder, *scripts):
    records = sorted((r for s in scripts for r in s.packets), key=lambda r: (r[3::-1], r[7:3:-1]))
    return load(folder, pcap(records))


def values(trace, columns, table="connections"):
    rows = trace.sql(f"select {columns} from {table} order by all").to_pylist()
    return [tuple(row.values()) for row in rows]


def test_sequence_numbers_wrap(tmp_path):
    script = Script(first=2**32 - 150).open().ask(0).ask(1).ask(2)
    trace = loaded(tmp_path, script)
    assert values(trace, "client_bytes, server_bytes, retransmissions") == [(300, 300, 0)]
    assert values(trace, "rtt_ns, connect_dur, outcome") == [(20_050_000, 20_050_000, "open")]


def test_the_same_ports_again_are_another_connection(tmp_path):
    first = Script().open().ask(0).client(200 * MS, 100, acked=100, flags=FIN | ACK)
    second = Script(start=300 * MS, first=77).open().ask(0).ask(1)
    trace = loaded(tmp_path, first, second)
    assert values(trace, "connection, client_bytes, retransmissions, outcome") == [
        (1, 100, 0, "closed"),
        (2, 200, 0, "open"),
    ]
    assert values(trace, "exchange, connection", "exchanges") == [(1, 1), (2, 2), (3, 2)]


def test_refusals_count_once_at_two_points_though_their_ports_were_used_before(tmp_path):
    scripts = [Script(port=40000 + n).open().ask(0) for n in range(3)]
    for n in range(3):
        refused = Script(start=5000 * MS, port=40000 + n, first=77).client(0, -1, flags=SYN)
        scripts.append(refused.server(20 * MS, -1, flags=RST | ACK))
    scripts.append(Script(server_port=9001).open().client(30 * MS, 0, 100, flags=PSH | ACK))
    scripts[-1].server(50 * MS, 0, acked=100).client(60 * MS, 100, flags=FIN | ACK)
    records = sorted((r for s in scripts for r in s.packets), key=lambda r: (r[3::-1], r[7:3:-1]))
    for name in ("eth0", "eth1"):
        (tmp_path / f"{name}.pcap").write_bytes(pcap(records))
    screen = " ".join(run_tracekit("latency", tmp_path).stdout.split())
    assert screen.startswith("3 of 6 connections to 192.0.2.2:9000 were refused")
    assert "Left out: 1 connection with data one way only" in screen


def test_a_start_in_mid_connection_has_no_round_trip_and_the_right_client(tmp_path):
    script = Script().server(0, 0, 100, flags=PSH | ACK).ask(1)
    assert values(loaded(tmp_path, script), "src_port, dst_port, rtt_ns, connect_dur") == [
        (40000, 9000, None, None)
    ]


@pytest.mark.parametrize(("late", "retransmissions"), [(300, 0), (25 * MS, 1)])
def test_a_hole_filled_within_a_round_trip_was_reordering(tmp_path, late, retransmissions):
    script = Script().open().ask(0, took=None)
    script.server(121 * MS, 0, 1000, 100).server(121 * MS + 10, 2000, 1000, 100, PSH | ACK)
    script.server(121 * MS + late, 1000, 1000, 100)
    trace = loaded(tmp_path, script)
    assert values(trace, "server_bytes, retransmissions") == [(3000, retransmissions)]
    lost = values(trace, "reason, dur // 1000000", "waits where kind = 'retransmission'")
    assert lost == [("lost_near_server", 24)] * retransmissions


def test_a_request_that_the_captures_end_cuts_off_is_not_unanswered(tmp_path):
    trace = loaded(tmp_path, Script().open().ask(0).ask(1).ask(2, took=None))
    assert values(trace, "cause, exchanges, unanswered", "verdicts") == [("healthy", 3, 0)]
    assert "1 request was cut off" in values(trace, "message", "verdicts")[0][0]


@pytest.mark.parametrize(("waited", "cause"), [(5 * MS, "healthy"), (3000 * MS, "no_reply")])
def test_a_client_that_leaves_at_once_has_cancelled(tmp_path, waited, cause):
    script = Script().open().ask(0).ask(1, took=None)
    script.client(200 * MS + waited, 200, acked=100, flags=FIN | ACK)
    assert values(loaded(tmp_path, script), "cause", "verdicts") == [(cause,)]


def test_what_a_server_pushes_long_after_its_reply_is_no_part_of_it(tmp_path):
    script = Script().open().ask(0).client(122 * MS, 100, acked=100)
    script.server(9000 * MS, 100, 50, 100, PSH | ACK)
    assert values(loaded(tmp_path, script), "dur", "exchanges") == [(21_000_000,)]


def test_a_one_way_stream_is_counted_and_not_called_unanswered(tmp_path):
    script = Script().open()
    for number in range(5):
        script.server((30 + number) * MS, 1000 * number, 1000, flags=PSH | ACK)
    assert loaded(tmp_path, script).table("verdicts").num_rows == 0
    screen = " ".join(run_tracekit("latency", tmp_path).stdout.split())
    assert "hold no request with a reply" in screen
    assert "1 connection with data one way only" in screen


def test_a_port_scan_is_said_to_be_one(tmp_path):
    scripts = [Script(start=port * 100, server_port=port) for port in range(1, 1200)]
    for script in scripts:
        script.client(0, -1, flags=SYN).server(50, 0, flags=RST | ACK)
    trace = loaded(tmp_path, *scripts)
    assert values(trace, "distinct outcome") == [("refused",)]
    assert values(trace, "cause, count(*)", "verdicts group by cause") == [("reset", 1000)]
    assert "1,199 ports of 192.0.2.2" in " ".join(run_tracekit("latency", tmp_path).stdout.split())


def test_closing_idle_connections_early_changes_nothing(tmp_path, monkeypatch):
    tap = Tap()
    tap.STEP_US = 20 * MS
    for number in range(200):
        connection = tap.connect()
        connection.ask(get(f"/{number}"))
        connection.answer(OK)
        connection.close()
    (tmp_path / "wire.pcap").write_bytes(tap.take(header=True))

    def tables():
        trace = load(tmp_path, (tmp_path / "wire.pcap").read_bytes(), "wire.pcap")
        return [trace.sql(f"from {name} order by all") for name in ("connections", "exchanges")]

    whole = tables()
    patch(monkeypatch, connections_kept=4, buffer_batch_rows=64, traffic_window_rows=128)
    assert tables() == whole
    assert whole[1].num_rows == 200


@pytest.mark.parametrize(("slow", "cause"), [(b"BRPOP", "healthy"), (b"KEYS", "server")])
def test_a_command_that_waits_by_design_is_not_slow(slow, cause, tmp_path):
    script, sent = Script().open(), 0
    for number in range(40):
        name, took = (b"GET", 21 * MS) if number % 8 else (slow, 900 * MS)
        time, request = (number + 1) * 1000 * MS, command(name, b"jobs")
        script.client(time, sent, request, 5 * number)
        sent += len(request)
        script.server(time + 20 * MS, 5 * number, 0, sent)
        script.server(time + took, 5 * number, b"$-1\r\n", sent)
    (verdict,) = loaded(tmp_path, script).table("verdicts").to_pylist()
    assert verdict["cause"] == cause
    assert ("5 requests were left out" in verdict["message"]) == (cause == "healthy")


def test_a_capture_may_start_at_time_0(tmp_path):
    refused = Script(start=-EPOCH * 10**6, port=40001)
    refused.client(0, -1, flags=SYN).server(20 * MS, 0, flags=RST | ACK)
    trace = loaded(tmp_path, refused, Script(start=-EPOCH * 10**6).open().ask(0))
    assert values(trace, "ts, outcome, rtt_ns, connect_dur") == [
        (0, "open", 20_050_000, 20_050_000),
        (0, "refused", None, None),
    ]


@pytest.mark.parametrize("is_repeated", [True, False])
def test_a_late_handshake_is_repeated_only_if_a_syn_is(is_repeated, tmp_path):
    script = Script().client(0, -1, flags=SYN)
    if is_repeated:
        script.client(1000 * MS, -1, flags=SYN)
    script.server(1020 * MS, -1, flags=SYN | ACK).client(1020 * MS + 50, 0)
    # Another retransmission has nothing to do with it.
    script.ask(11).ask(12).client(1330 * MS, 1200, 100, 1300, PSH | ACK)
    trace = loaded(tmp_path, script)
    [(cause, message)] = values(trace, "cause, message", "verdicts")
    assert cause == "connect"
    assert ("had to be repeated" if is_repeated else "was answered late") in message
    assert (("handshake_repeated",) in values(trace, "code", "findings")) == is_repeated


@pytest.mark.parametrize(("acked_after", "cause"), [(21 * MS, "server"), (499 * MS, "unknown")])
def test_a_server_is_blamed_only_if_its_kernel_acknowledged_in_time(acked_after, cause, tmp_path):
    script = Script().open()
    for number in range(10):
        time, at, is_slow = (number + 1) * 1000 * MS, 100 * number, number % 4 == 3
        script.client(time, at, 100, at, PSH | ACK)
        script.server(time + (acked_after if is_slow else 21 * MS), at, 0, at + 100)
        script.server(time + (500 if is_slow else 22) * MS, at, 100, at + 100, PSH | ACK)
    assert values(loaded(tmp_path, script), "cause, slow", "verdicts") == [(cause, 2)]


def test_a_nearby_proxy_that_acknowledges_for_the_server_does_not_shorten_the_path(tmp_path):
    script = Script().open().ask(0, took=None).server(100 * MS + 100, 0, 0, 100)
    script.server(121 * MS, 0, 100, 100, PSH | ACK)
    spent = values(loaded(tmp_path, script), "kind, dur // 1000000", "waits")
    assert spent == [("network", 20), ("server", 1)]


@pytest.mark.parametrize(("took", "cause"), [(90 * MS, "healthy"), (900 * MS, "server")])
def test_one_slow_request_must_be_noticeable(took, cause, tmp_path):
    script = Script().open().ask(0).ask(1).ask(2).ask(3).ask(4, took)
    assert values(loaded(tmp_path, script), "cause", "verdicts") == [(cause,)]


def test_requests_that_are_not_http_are_paired_by_turns_although_the_replies_are(tmp_path):
    script = Script().open()
    for number in range(3):
        time = (number + 1) * 100 * MS
        script.client(time, 10 * number, b"\1brew tea\n", len(OK) * number, PSH | ACK)
        script.server(time + 25 * MS, len(OK) * number, OK, 10 * number + 10, PSH | ACK)
    assert values(loaded(tmp_path, script), "dur", "exchanges") == [(25_000_000,)] * 3


@pytest.mark.parametrize("lost", [{150}, set(range(7, 300, 40))])
def test_datagrams_that_cannot_be_paired_are_counted_and_not_called_unanswered(lost, tmp_path):
    up = Flow("192.0.2.1", "192.0.2.2")
    down, packets = up.reverse(), []
    for number in range(300):
        packets.append((number * MS, up.udp(b"Q%08d" % number)))
        if number not in lost:
            packets.append((number * MS + 5050, down.udp(b"R%08d" % number)))
    (tmp_path / "udp.pcap").write_bytes(pcap(record(p, time) for time, p in sorted(packets)))
    screen = " ".join(run_tracekit("latency", tmp_path).stdout.split())
    assert screen.startswith("No reply could be tied to its request")
    assert "300 requests whose replies cannot be told apart" in screen


@pytest.mark.parametrize(
    ("blocks", "copies"),
    [([(200, 300), (200, 400), (200, 500)], 0), ([(200, 300), (200, 300), (200, 400)], 1)],
)
def test_duplicate_acks_without_an_ip_id_are_told_apart_by_sack(blocks, copies, tmp_path):
    flow = Flow("2001:db8::2", "2001:db8::10")
    acks = (record(flow.tcp(1, 100, sack=block), 5 * at) for at, block in enumerate(blocks))
    assert counted(load(tmp_path, pcap(acks)), "mirrored_packets") == copies
