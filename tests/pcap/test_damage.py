"""Cut and corrupt files give their whole records or our own error, however they are chunked."""

import random
import struct

import dpkt
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.pcap.reading import column, diagnostics
from tests.support import pcaps
from tests.support.environment import exhaustive, shared
from tests.support.internals import patch
from tests.support.pcaps import FRAME
from tracekit.errors import TracekitError

CORPUS = (
    *("geneve.pcap", "gre.pcap", "ipv6-ext-headers.pcap", "nflog-http.pcap", "radiotap.pcap"),
    *("ppp-mpls-traceroute.pcap", "sll2.pcap", "ns-be.pcap", "modified-pcap.pcap"),
    *("ng-mixed-endian-be.pcapng", "ng-three-sections-le.pcapng", "ng-idb-options-be.pcapng"),
    *("ng-epb-options-le.pcapng", "ng-eleven-interfaces.pcapng"),
)
REAL_FILES = ["captures/sample/captures/web/eth0.pcap", *(f"corpus/pcap/{name}" for name in CORPUS)]
HEADS = {"pcap": pcaps.pcap([]), "pcapng": pcaps.section() + pcaps.interface()}
RECORDS = {
    "pcap": [pcaps.record(FRAME, time) for time in range(10)],
    "pcapng": [pcaps.enhanced(pcaps.EPOCH * 10**6 + time) for time in range(10)],
}


def microseconds(trace):
    return [time // 1000 - pcaps.EPOCH * 10**6 for time in column(trace, "raw_ts")]


def outcome(folder, content):
    try:
        trace = pcaps.load(folder, content)
    except TracekitError as error:
        return str(error)
    tables = [trace.table(name).to_pylist() for name in ("packets", "counters")]
    losses = sorted(map(str, trace.table("losses").to_pylist()))
    return tables, losses, {code: row["count"] for code, row in diagnostics(trace).items()}


@pytest.mark.parametrize("seed", [*range(3), *exhaustive(range(3, 12))])
@pytest.mark.parametrize("name", REAL_FILES)
def test_mutated_files_read_the_same_in_any_chunks(name, seed, tmp_path, monkeypatch):
    generator, content = (
        random.Random(f"{name} {seed}"),
        bytearray(shared(name).read_bytes()[:6000]),
    )
    for _ in range(generator.choice([0, 1, 3, 30])):
        at, size = generator.randrange(4, len(content)), generator.choice([1, 1, 2, 4])
        content[at : at + size] = generator.choice(
            [generator.randbytes(size), b"\xff" * size, bytes(size)]
        )
    whole = outcome(tmp_path, content)
    patch(monkeypatch, pcap_chunk_bytes=(16, 700, 2000)[seed % 3])
    assert outcome(tmp_path, content) == whole


@given(share=st.floats(0.01, 1))
def test_a_cut_file_gives_the_packets_that_dpkt_finds_before_the_cut(share, tmp_path):
    path = shared("corpus/pcap/gre.pcap")
    cut, end, expected = int(share * path.stat().st_size), 24, []
    with path.open("rb") as file:
        for _, packet in dpkt.pcap.Reader(file):
            if file.tell() <= cut:
                end = file.tell()
                expected.append(len(packet))
    trace = pcaps.load(tmp_path, path.read_bytes()[:cut])
    assert column(trace, "cap_len") == expected
    messages = [row["message"] for row in diagnostics(trace).values()]
    assert [f"offset {end}," in message for message in messages] == [True] * (end < cut)


@pytest.mark.parametrize("kind", HEADS)
@pytest.mark.parametrize("junk", [b"\xff" * 37, bytes(4096), b"not a record at all"], ids=len)
def test_reading_resumes_after_damage(kind, junk, tmp_path):
    before = HEADS[kind] + b"".join(RECORDS[kind][:4])
    trace = pcaps.load(tmp_path, before + junk + b"".join(RECORDS[kind][5:]))
    assert microseconds(trace) == [0, 1, 2, 3, 5, 6, 7, 8, 9]
    damage = diagnostics(trace)["pcap_damaged"]
    assert damage["count"] == len(junk)
    assert f"offset {len(before)}." in damage["message"]


@pytest.mark.parametrize("kind", HEADS)
def test_zeros_left_by_a_crash_are_not_packets(kind, tmp_path):
    trace = pcaps.load(tmp_path, HEADS[kind] + b"".join(RECORDS[kind]) + bytes(8192))
    assert microseconds(trace) == list(range(10))
    assert list(diagnostics(trace)) == ["pcap_cut_short"]


@pytest.mark.parametrize(("kind", "size_at"), [("pcap", 8), ("pcapng", 4)])
def test_a_record_past_the_limit_is_refused_by_name(kind, size_at, tmp_path):
    huge = bytearray(RECORDS[kind][0])
    struct.pack_into("<I", huge, size_at, 1 << 30)
    trace = pcaps.load(tmp_path, HEADS[kind] + huge + b"".join(RECORDS[kind][1:]))
    assert microseconds(trace) == list(range(1, 10))
    assert "limit of 16 MiB" in diagnostics(trace)["pcap_record_too_large"]["message"]


def test_a_record_larger_than_a_chunk_is_read(tmp_path):
    packets = FRAME, FRAME + bytes(9 << 20), FRAME
    trace = pcaps.load(tmp_path, pcaps.pcap(map(pcaps.record, packets)))
    assert column(trace, "cap_len") == [len(packet) for packet in packets]


def test_odd_but_whole_records_are_kept(tmp_path):
    """A clock may be set during a capture, and some writers leave the length on the wire 0."""
    no_length = struct.pack("<IIII", pcaps.EPOCH, 2, len(FRAME), 0) + FRAME
    records = [pcaps.record(FRAME, -(10**15)), pcaps.record(FRAME, 1), no_length, no_length]
    trace = pcaps.load(tmp_path, pcaps.pcap(records))
    assert microseconds(trace) == [-(10**15), 1, 2, 2]
    assert column(trace, "dst_port") == [40002] * 4
    assert not diagnostics(trace)


@pytest.mark.parametrize("kind", HEADS)
def test_a_cut_file_header_is_an_error(kind, tmp_path):
    with pytest.raises(TracekitError, match=r"test\.pcap, offset 0: .*header"):
        pcaps.load(tmp_path, HEADS[kind][:20])
