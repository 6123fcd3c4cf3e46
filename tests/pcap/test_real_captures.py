"""Real captures give what tshark finds in them."""

import csv
from pathlib import Path

import pytest

import tracekit
from tests.pcap import tshark
from tests.pcap.reading import column, diagnostics
from tests.support.environment import SAMPLES, run_peer, shared, shared_files

CORPUS = [name for name in shared_files("corpus/pcap/*") if not name.endswith(".tsv")]
RECORDED = shared_files("captures/**/captures/*/*.pcap")
TUNNELLED = (
    "vxlan-http",
    "geneve",
    "gre",
    "pppoe-http-dns",
    "ipip",
    "ipv6-ext-headers",
    "ipv6-fragments-dns",
)
# tshark 4.0 stops at this packet's IPv6 header. These are from tcpdump's own test suite.
BIG_TCP = {"src_port": 43267, "dst_port": 41219, "tcp_seq": 2265425561, "payload_len": 79968}


@pytest.mark.parametrize("name", ["dom0/veth-client", "dom0/vif1.0", "web/eth0"])
def test_the_sample_equals_tsharks_saved_answer(name):
    saved = shared(f"captures/sample/reference/tshark-{Path(name).name}.json")
    expected = tshark.rows_in(saved.read_text())
    packets = tracekit.load(SAMPLES / f"{name}.pcap.zst").table("packets")
    assert len(expected) > 400
    assert packets.select(tshark.COLUMNS).to_pylist() == expected


@pytest.mark.parametrize(
    "names",
    [RECORDED, [f"corpus/pcap/{name}.pcap" for name in TUNNELLED]],
    ids=["recorded", "tunnels and extensions"],
)
def test_every_column_equals_tsharks(names, tmp_path):
    """tshark is slow to start, so it reads the files joined end to end."""
    paths = [shared(name) for name in names]
    run_peer("mergecap", "-a", "-w", tmp_path / "joined.pcapng", *paths)
    expected = tshark.packets(tmp_path / "joined.pcapng")
    joined = tracekit.load(tmp_path / "joined.pcapng")
    assert joined.table("packets").select(tshark.COLUMNS).to_pylist() == expected
    theirs = iter(expected)
    for path in paths:
        trace = tracekit.load(path)
        rows = trace.table("packets").select(tshark.COLUMNS).to_pylist()
        assert rows == [next(theirs) | {"frame": number + 1} for number in range(len(rows))]
        assert not diagnostics(trace)
    assert next(theirs, None) is None


@pytest.mark.parametrize("name", CORPUS)
def test_corpus_equals_its_expected_answer(name):
    with Path(f"{shared(name)}.expected.tsv").open() as file:
        # tshark lists custom blocks, which are not packets.
        frames = [f for f in csv.DictReader(file, delimiter="\t") if f["frame.protocols"] != "data"]
    trace = tracekit.load(shared(name))
    rows = trace.table("packets").to_pylist()
    assert [row["frame"] for row in rows] == list(range(1, len(frames) + 1))
    assert column(trace, "records", "sources") == [len(frames)]
    for row, frame in zip(rows, frames, strict=True):
        expected = _expected(frame) | (BIG_TCP if name.endswith("bigtcp-ipv6.pcap") else {})
        assert {column: row[column] for column in expected} == expected


def _expected(frame):
    """tshark gives each field's first occurrence, so its layer must be told from the stack."""
    numbers = {name: int(text) if text.isdigit() else None for name, text in frame.items()}
    expected = {
        "raw_ts": tshark.nanoseconds(frame["frame.time_epoch"]),
        "len": numbers["frame.len"],
        "cap_len": numbers["frame.cap_len"],
        **dict.fromkeys(("src", "dst", "src_port", "dst_port", "tcp_seq")),
    }
    stack = frame["frame.protocols"].split(":icmp")[0].split(":")
    ip_layers = [index for index, layer in enumerate(stack) if layer in ("ip", "ipv6")]
    if not ip_layers:
        return expected
    outer = stack[ip_layers[0]]
    expected |= {"src": frame[f"{outer}.src"], "dst": frame[f"{outer}.dst"]}
    if outer == "ip":
        expected["ip_proto"] = numbers["ip.proto"]
    for transport in {"tcp", "udp"} & set(stack):
        prefix = (
            "inner_" if ip_layers[-1] in range(ip_layers[0] + 1, stack.index(transport)) else ""
        )
        expected[f"{prefix}src_port"] = numbers[f"{transport}.srcport"]
        expected[f"{prefix}dst_port"] = numbers[f"{transport}.dstport"]
        if transport == "tcp":
            expected[f"{prefix}tcp_seq"] = numbers["tcp.seq_raw"]
            expected[f"{prefix}payload_len"] = numbers["tcp.len"]
    return expected


@pytest.mark.parametrize("name", ["sll.pcap", "sll2.pcap", "ng-epb-options-le.pcapng"])
def test_direction_equals_tsharks(name):
    path = shared(f"corpus/pcap/{name}")
    fields = ["-esll.pkttype", "-eframe.packet_flags_direction"]
    lines = run_peer("tshark", "-n", "-r", path, "-Tfields", *fields).splitlines()
    cooked = dict.fromkeys("0123", "in") | {"4": "out"}
    flags = {"0x00000001": "in", "0x00000002": "out"}
    pairs = [line.split("\t") for line in lines]
    expected = [cooked.get(kind) or flags.get(flag) for kind, flag in pairs]
    assert column(tracekit.load(path), "direction") == expected


def test_a_capture_on_any_is_divided_by_interface_index():
    trace = tracekit.load(shared("corpus/pcap/sll2.pcap"))
    assert column(trace, "interface") == ["sll2@if1"] * 4 + ["sll2@if26"] * 2
