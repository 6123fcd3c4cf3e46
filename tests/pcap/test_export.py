"""`convert -o X.pcapng`, as tshark reads it."""

import gzip
import shutil
import tarfile

import pytest

import tracekit
from tests.support import pcaps
from tests.support.command import run_tracekit
from tests.support.environment import SAMPLES, content_of, run_peer, unpacked
from tests.support.internals import patch

WAY_IN = ["veth-client", "vif1.0", "web/eth0"]
CONTENT = ("frame.len", "frame.cap_len", "frame.md5_hash")


def tshark(path, *fields):
    options = ["-o", "frame.generate_md5_hash:TRUE", "-T", "fields"]
    printed = run_peer("tshark", "-nr", path, *options, *(f"-e{field}" for field in fields))
    return [tuple(line.split("\t")) for line in printed.splitlines()]


def frames(path):
    columns = "raw_ts, len, cap_len, tcp_seq, tcp_ack, _fingerprint"
    return tracekit.load(path).sql(f"select {columns} from packets order by frame").to_pylist()


@pytest.fixture(scope="module")
def sample():
    return tracekit.load(SAMPLES)


def test_an_exchange_shows_at_all_three_points_in_causal_order(sample, tmp_path):
    (worst,) = sample.sql("from exchanges order by dur desc limit 1").to_pylist()
    run_tracekit("convert", SAMPLES, "--exchange", worst["exchange"], "-o", tmp_path / "x.pcapng")
    fields = ("frame.interface_name", "ip.src", "frame.time_epoch", "udp.payload", "frame.comment")
    points, senders, times, payloads, comments = zip(
        *tshark(tmp_path / "x.pcapng", *fields), strict=True
    )
    assert list(points) == WAY_IN + WAY_IN[::-1]
    assert senders == ("192.0.2.2",) * 3 + ("192.0.2.10",) * 3
    ns = [int(time.replace(".", "")) for time in times]
    assert ns == sorted(ns)
    assert (ns[0], ns[-1]) == (worst["ts"], worst["ts"] + worst["dur"])
    assert len(set(payloads[:3])) == len(set(payloads[3:])) == 1
    assert "held by hog" in comments[0]
    assert "hog" in run_peer("capinfos", "-k", tmp_path / "x.pcapng")


def test_every_packet_of_every_capture_is_copied_exactly(sample, tmp_path, monkeypatch):
    patch(monkeypatch, pcap_chunk_bytes=4096)
    sample.write(tmp_path / "all.pcapng")
    written = tshark(tmp_path / "all.pcapng", "frame.interface_name", *CONTENT)
    for point in WAY_IN:
        (original,) = SAMPLES.glob(f"*/{point.split('/')[-1]}.pcap.zst")
        (tmp_path / "plain.pcap").write_bytes(content_of(original))
        own = [row[1:] for row in written if row[0] == point]
        assert own == tshark(tmp_path / "plain.pcap", *CONTENT)


def test_a_connection_is_kept_at_every_point_and_equal_times_follow_its_way(tmp_path):
    wire = pcaps.Wire(tmp_path)
    for port in (40000, 40001):
        ask = pcaps.Flow(src_port=port)
        answer = ask.reverse()
        for number in range(20):
            at, sent = number * 10**7 + port % 2 * 10**6, 1 + 10 * number
            # Only the last packets show which point is nearer the client.
            lag = 1000 * (number > 0)
            wire.see(ask.tcp(sent, sent, b"%10d" % number), z=at, a=at + lag)
            wire.see(answer.tcp(sent, sent + 10, b"%10d" % number), a=at + 9000, z=at + 9000 + lag)
    wire.write()
    trace = tracekit.load(tmp_path)
    found = trace.sql("select connection from connections where src_port = 40001")
    for connection in found["connection"].to_pylist():
        tracekit.load(tmp_path, connection=connection).write(tmp_path / "one.pcapng")
        rows = tshark(tmp_path / "one.pcapng", "frame.interface_name", "tcp.port")
        assert {ports for _, ports in rows} == {"40001,9000", "9000,40001"}
        assert "".join(point for point, _ in rows) == "zaaz" * 20
    assert len(found) == 2


def test_a_tcp_exchange_has_its_acks_and_repeats_which_are_marked(tmp_path):
    tap = pcaps.Tap()
    talk = tap.connect()
    for path in ("/a", "/b", "/c"):
        talk.ask(pcaps.get(path))
        talk.server.send(b"")
        first, _ = talk.answer(pcaps.reply(body=bytes(100)), size=100)
        if path == "/b":
            again = bytearray(tap.packets[first])
            again[18:20] = b"\x77\x77"  # A repeat has a new IP id.
            tap.packets.insert(-1, bytes(again))
    tap.load(tmp_path, exchange=2).write(tmp_path / "b.pcapng")
    rows = tshark(tmp_path / "b.pcapng", "tcp.len", "http.request.uri", "frame.comment")
    assert [length for length, *_ in rows] == ["31", "0", "100", "100", "39"]
    assert rows[0][1] == "/b"
    assert ["Retransmission" in row[2] for row in rows] == [False, False, False, True, False]


def test_link_types_directions_and_cut_packets_survive(tmp_path):
    raw_ip = pcaps.ipv4(17, pcaps.udp(b"x"))
    blocks = [
        pcaps.section(),
        pcaps.interface((2, b"eth0")),
        pcaps.interface((2, b"tun0"), link_type=101),
        pcaps.enhanced(5, (2, b"\2\0\0\0"), number=1, packet=raw_ip),
        pcaps.enhanced(6, (2, b"\1\0\0\0")),
        pcaps.enhanced(7, packet=b""),
        pcaps.block(3, len(pcaps.FRAME).to_bytes(4, "little") + pcaps.FRAME),
    ]
    (tmp_path / "in.pcapng").write_bytes(b"".join(blocks))
    result = run_tracekit("convert", "in.pcapng", "-o", "out.pcapng", cwd=tmp_path)
    assert "1 packets were left out" in result.stderr
    fields = ("frame.interface_name", "frame.encap_type", "frame.packet_flags_direction", *CONTENT)
    assert tshark(tmp_path / "out.pcapng", *fields) == tshark(tmp_path / "in.pcapng", *fields)[:3]


@pytest.mark.parametrize("form", ["gzip", "archive", "pipe", "piped archive"])
def test_payloads_are_found_again_in_any_container(tmp_path, form):
    plain = tmp_path / "eth0.pcap"
    plain.write_bytes(content_of(SAMPLES / "web/eth0.pcap"))
    packed = tmp_path / "packed"
    if "archive" in form:
        with tarfile.open(packed, "w:gz") as archive:
            archive.add(plain, "web/eth0.pcap")
    else:
        packed.write_bytes(gzip.compress(plain.read_bytes()))
    given, options = ("-", {"input": packed.read_bytes()}) if "pipe" in form else (packed, {})
    run_tracekit("convert", given, "-o", tmp_path / "out.pcapng", **options)
    assert frames(tmp_path / "out.pcapng") == frames(plain)


def test_a_rotated_capture_is_one_interface(tmp_path):
    folder = unpacked("rotated") / "size"
    trace = tracekit.load(folder, connection=2)
    trace.write(tmp_path / "out.pcapng")
    (connection,) = trace.table("connections").to_pylist()
    rows = tshark(tmp_path / "out.pcapng", "frame.interface_id", "tcp.stream")
    assert rows == [("0", "0")] * connection["packets"]
    assert len(trace.sql("select distinct source from packets")) > 1


def test_our_file_is_skipped_in_a_folder_and_read_by_name(tmp_path):
    shutil.copy(SAMPLES / "web/eth0.pcap.zst", tmp_path)
    for _ in range(2):
        run_tracekit("convert", tmp_path, "-o", tmp_path / "out.pcapng")
    assert len(tracekit.load(tmp_path).table("sources")) == 1
    assert frames(tmp_path / "out.pcapng") == frames(tmp_path / "eth0.pcap.zst")


def test_what_has_no_payloads_says_why(store, tmp_path):
    for given, status, why in ((store, 2, "no payloads"), (SAMPLES / "hog", 1, "no packets")):
        result = run_tracekit("convert", given, "-o", tmp_path / "x.pcapng", status=status)
        assert why in result.stderr
    assert not list(tmp_path.iterdir())


def test_a_capture_that_changed_is_refused(tmp_path):
    trace = pcaps.load(tmp_path, pcaps.pcap([pcaps.record(pcaps.FRAME, 1)]))
    (tmp_path / "test.pcap").write_bytes(pcaps.pcap([pcaps.record(pcaps.FRAME, 2)]))
    with pytest.raises(tracekit.TracekitError, match="changed since it was read"):
        trace.write(tmp_path / "x.pcapng")
