"""Interfaces, times and drop counts in constructed pcapng files."""

import struct

import pytest

from tests.pcap import tshark
from tests.pcap.reading import column, diagnostics
from tests.support import pcaps
from tests.support.pcaps import enhanced, interface, section, statistics
from tracekit.errors import InputError


def name(text):
    return 2, text


def resolution(code):
    return 9, bytes([code])


def offset(seconds):
    return 14, struct.pack("<q", seconds)


def count(code, value):
    return code, struct.pack("<Q", value)


def load(folder, *blocks):
    return pcaps.load(folder, section() + b"".join(blocks))


def test_resolutions_and_offsets_equal_tsharks(tmp_path):
    settings = [(offset(1000),), (resolution(3), offset(-5)), (resolution(0x8A),), (resolution(9),)]
    packets = [enhanced(1_700_000_123_456, number=number) for number in range(len(settings))]
    trace = load(tmp_path, *(interface(*options) for options in settings), *packets)
    expected = tshark.packets(tmp_path / "test.pcap")
    assert column(trace, "raw_ts") == [row["raw_ts"] for row in expected]


@pytest.mark.parametrize("code", [0, 6, 9, 12, 28, 127, 0x80, 0x9E, 0xA0, 0xA8, 0xC0, 0xFF])
@pytest.mark.parametrize("seconds", [0, -(10**10), 1 << 62])
def test_times_are_exact_or_null(code, seconds, tmp_path):
    ticks = [0, 12345678901, 9223372036854775, 9223372036854776, (1 << 63) - 1, 1 << 63, 2**64 - 1]
    trace = load(tmp_path, interface(resolution(code), offset(seconds)), *map(enhanced, ticks))
    per_second = 2 ** (code - 0x80) if code & 0x80 else 10**code
    exact = [tick * 10**9 // per_second + seconds * 10**9 for tick in ticks]
    expected = [time if -(1 << 63) <= time < 1 << 63 else None for time in exact]
    assert column(trace, "raw_ts") == expected
    assert diagnostics(trace).get("pcap_time_out_of_range", {}).get("count", 0) == expected.count(
        None
    )


def test_interfaces_stay_distinct(tmp_path):
    first = [interface(), interface(), interface(name(b"eth0")), interface(name(b"eth0"))]
    second = [interface(name(b"eth0\0")), interface(), interface(name(b"\xff"))]
    packets = [enhanced(1, number=number) for number in range(4)]
    trace = load(tmp_path, *first, *packets, section(), *second, *packets[:3])
    expected = ["test", "test#1", "eth0", "eth0#3", "eth0", "test#5", "\\xff"]
    assert column(trace, "interface") == expected


def test_direction_comes_from_the_flags(tmp_path):
    packets = [enhanced(1, (1, b"note!"), (2, struct.pack("<I", 0x80 | way))) for way in range(3)]
    trace = load(tmp_path, interface(), *packets, enhanced(1))
    assert column(trace, "direction") == [None, "in", "out", None]


def test_each_drop_counts_once(tmp_path):
    trace = load(
        tmp_path,
        interface(),
        interface(),
        enhanced(10),
        enhanced(15, number=1),
        enhanced(20, count(4, 3)),
        statistics(count(5, 3)),
        enhanced(30),
        statistics(count(5, 4), count(7, 6)),
        statistics(count(5, 2**64 - 1), number=1),
    )
    losses = trace.table("losses").select(["raw_ts", "dur", "count"]).to_pylist()
    assert [tuple(loss.values()) for loss in losses] == [(10_000, 10_000, 3), (20_000, 10_000, 7)]
    assert diagnostics(trace)["pcap_dropped"]["count"] == 10


def test_drops_without_a_time_still_count(tmp_path):
    blocks = interface(resolution(0)), enhanced(1 << 62, count(4, 3)), statistics(count(5, 8))
    assert column(load(tmp_path, *blocks), "count", "losses") == [3, 5]


def test_a_packet_may_use_only_the_interfaces_before_it(tmp_path):
    trace = load(tmp_path, enhanced(1), interface(), enhanced(2))
    assert column(trace, "raw_ts") == [None, 2000]
    assert diagnostics(trace)["pcap_unknown_interface"]["count"] == 1


def test_an_interface_after_damage_does_not_take_a_lost_ones_number(tmp_path):
    lost = interface(name(b"lost"))[:-4] + bytes(4)
    packets = enhanced(1), enhanced(2, number=1)
    trace = load(tmp_path, interface(name(b"a")), lost, interface(name(b"b")), *packets)
    assert column(trace, "interface") == ["a", None]


def test_blocks_too_short_for_their_content_are_skipped(tmp_path):
    overlong = pcaps.block(6, struct.pack("<5I", 0, 0, 0, 99, 99))
    trace = load(tmp_path, interface(), overlong, pcaps.block(6, b""), enhanced(1))
    assert column(trace, "raw_ts") == [1000]
    assert diagnostics(trace)["pcap_bad_block"]["count"] == 2


def test_options_are_read_up_to_their_limit(tmp_path):
    packets = [enhanced(1, *[(1, b"")] * notes, (2, b"\1\0\0\0")) for notes in (255, 256)]
    trace = load(tmp_path, interface(), *packets)
    assert column(trace, "direction") == ["in", None]
    assert diagnostics(trace)["pcap_too_many_options"]["count"] == 1


def test_sections_of_another_version_are_skipped(tmp_path):
    unknown = section(major=2) + interface() + enhanced(1)
    trace = load(tmp_path, unknown, section(), interface(), enhanced(2))
    assert column(trace, "raw_ts") == [2000]
    assert "version 2" in diagnostics(trace)["pcap_unknown_version"]["message"]
    with pytest.raises(InputError, match="version 1"):
        pcaps.load(tmp_path, unknown)


def test_interfaces_are_described_up_to_their_limit(tmp_path):
    packets = enhanced(1, number=65535), enhanced(2, number=65536)
    trace = load(tmp_path, interface() * 65537, *packets)
    assert column(trace, "interface") == ["test#65535", None]
    assert "limit of 65536" in diagnostics(trace)["pcap_unknown_interface"]["message"]
