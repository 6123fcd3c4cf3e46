"""Compressed files, archives and pipes give what the plain files give."""

import bz2
import gzip
import io
import lzma
import os
import random
import re
import stat
import tempfile
import zipfile
import zlib

import pyarrow as pa
import pytest

import tracekit
from tests.support import pcaps
from tests.support.command import run_tracekit
from tests.support.environment import SAMPLES
from tests.support.internals import patch
from tests.support.samples import lay_out, sample_bytes, tar_of, zip_of

PCAP = sample_bytes("web/eth0.pcap")
PACKETS = "select raw_ts, len, src, dst from packets order by frame"
COMPRESSORS = {
    "gzip": gzip.compress,
    "xz": lzma.compress,
    "bzip2": bz2.compress,
    "lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
    "zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
}


@pytest.fixture(scope="module")
def plain_packets():
    return tracekit.load(SAMPLES / "web/eth0.pcap.zst").sql(PACKETS)


def load_bytes(folder, content):
    return tracekit.load(lay_out(folder, {"input": content}) / "input")


def codes(trace):
    return trace.table("diagnostics")["code"].to_pylist()


@pytest.mark.parametrize("compress", COMPRESSORS.values(), ids=COMPRESSORS)
def test_compression_is_told_by_content(tmp_path, plain_packets, compress):
    assert load_bytes(tmp_path, compress(PCAP)).sql(PACKETS) == plain_packets
    assert load_bytes(tmp_path, compress(PCAP[:99]) + compress(PCAP[99:])).sql(PACKETS) == (
        plain_packets
    )
    assert load_bytes(tmp_path, gzip.compress(compress(PCAP))).sql(PACKETS) == plain_packets


def test_a_cut_gzip_gives_every_packet_that_zlib_recovers(tmp_path):
    cut = gzip.compress(PCAP)[:-900]
    recovered = load_bytes(tmp_path, zlib.decompressobj(31).decompress(cut)).sql(PACKETS)
    trace = load_bytes(tmp_path, cut)
    assert trace.sql(PACKETS) == recovered
    assert recovered.num_rows > 100
    assert "damaged_compression" in codes(trace)


@pytest.mark.parametrize("codec", ["xz", "zstd"])
def test_a_cut_stream_keeps_its_start(tmp_path, codec):
    data = sample_bytes("dom0/xentrace.bin")
    packed = COMPRESSORS[codec](data)
    trace = load_bytes(tmp_path, packed[: len(packed) * 3 // 4])
    assert 15_000 < trace.table("events").num_rows < 32_000
    assert "damaged_compression" in codes(trace)


@pytest.mark.parametrize("top", ["", "./", "incident/"])
@pytest.mark.parametrize("pack", [tar_of, zip_of, lambda members: gzip.compress(tar_of(members))])
def test_an_archive_reads_as_its_folder(tmp_path, pack, top):
    names = ["dom0/vif1.0.pcap.zst", "hog/perf.data.zst", "hog/kallsyms.zst"]
    members = {name: (SAMPLES / name).read_bytes() for name in names}
    folder = tracekit.load(lay_out(tmp_path / "folder", members))
    packed = load_bytes(tmp_path, pack({top + name: data for name, data in members.items()}))
    assert packed.sql("select count(symbol) as n from samples")["n"][0].as_py() > 0
    for table in ("sources", "packets", "samples"):
        assert packed.table(table) == folder.table(table)


def test_members_never_leave_the_temporary_folder(tmp_path, monkeypatch):
    scratch, outside = tmp_path / "scratch", tmp_path / "outside"
    scratch.mkdir()
    outside.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    members = {"ok.pcap": PCAP, "../../../../outside/a": b"a", "door/b": b"b", f"{outside}/c": b"c"}
    trace = load_bytes(tmp_path, tar_of(members, links=[("door", str(outside))]))
    assert "skipped_member" in codes(trace)
    assert not list(outside.iterdir())
    assert not list(scratch.iterdir())


def test_a_link_inside_an_archive_is_followed(tmp_path):
    members = {"a/perf.data": sample_bytes("hog/perf.data"), "k": sample_bytes("hog/kallsyms")}
    members["b/eth0.pcap"] = PCAP
    trace = load_bytes(tmp_path, tar_of(members, links=[("a/kallsyms", "../k")]))
    assert trace.sql("select count(symbol) as n from samples")["n"][0].as_py() > 0


def test_a_cut_tar_keeps_the_start_of_its_last_member(tmp_path):
    trace = load_bytes(tmp_path / "tar", tar_of({"eth0.pcap": PCAP})[: 512 + 30_000])
    assert trace.sql(PACKETS) == load_bytes(tmp_path, PCAP[:30_000]).sql(PACKETS)
    assert "damaged_archive" in codes(trace)


def test_concatenated_tars_are_all_read(tmp_path):
    first, second = tar_of({"a/eth0.pcap": PCAP}), tar_of({"b/eth0.pcap": PCAP})
    trace = load_bytes(tmp_path, gzip.compress(first) + gzip.compress(second))
    assert trace.table("sources")["source"].to_pylist() == ["a/eth0.pcap", "b/eth0.pcap"]
    assert "damaged_archive" not in codes(trace)
    assert "damaged_archive" in codes(load_bytes(tmp_path, first + second[:100]))


@pytest.mark.parametrize("pack", [tar_of, zip_of])
def test_of_two_members_with_one_name_the_last_is_read_with_a_warning(tmp_path, pack):
    trace = load_bytes(tmp_path, pack({"eth0.pcap": PCAP[:2000], "./eth0.pcap": PCAP}))
    assert codes(trace) == ["repeated_member"]


@pytest.mark.parametrize("top", ["", "incident/"])
def test_a_refused_symbol_file_is_named_by_its_path_in_the_archive(tmp_path, top):
    members = {f"{top}hog/perf.data": sample_bytes("hog/perf.data"), f"{top}hog/kallsyms": b"junk"}
    trace = load_bytes(tmp_path, zip_of(members))
    (row,) = trace.sql("select message from diagnostics where code = 'symbols_refused'").to_pylist()
    assert f"could not be used: {top}hog/kallsyms: " in row["message"]


@pytest.mark.parametrize(
    "given", [None, 3, PCAP, io.BytesIO(PCAP), io.StringIO("a"), [None]], ids=type
)
def test_what_is_no_path_is_refused_clearly(given):
    with pytest.raises(tracekit.TracekitError, match="an input is a path or a list of paths"):
        tracekit.load(given)


def test_a_cut_zip_keeps_the_members_before_the_cut(tmp_path, plain_packets):
    packed = zip_of({"eth0.pcap": PCAP, "rest": random.Random(1).randbytes(9000)})
    trace = load_bytes(tmp_path, packed[:-4000])
    assert trace.sql(PACKETS) == plain_packets
    assert "damaged_archive" in codes(trace)


@pytest.mark.parametrize("pack", [tar_of, zip_of, lambda members: gzip.compress(tar_of(members))])
def test_a_mutated_archive_gives_every_packet_or_says_why_not(tmp_path, pack):
    content = pcaps.pcap(pcaps.record(pcaps.FRAME, time) for time in range(20))
    packed, chance = pack({"a/x.pcap": content, "b/y.pcap": content}), random.Random(7)
    query = "select raw_ts, len, src, dst from packets order by all"
    whole, outcomes = load_bytes(tmp_path, packed).sql(query), set()
    # No checksum covers the members of a plain tar, so they are spared.
    spared = [range(*found.span()) for found in re.finditer(re.escape(content), packed)]
    places = [at for at in range(len(packed)) if not any(at in member for member in spared)]
    for _ in range(60):
        data = bytearray(packed)
        for at in chance.sample(places, chance.choice([0, 1, 3])):
            data[at] = chance.randrange(256)
        size = chance.choice([len(data), chance.randrange(len(data))])
        try:
            trace = load_bytes(tmp_path, bytes(data[:size]))
        except tracekit.TracekitError:
            outcomes.add("refused")
            continue
        if trace.sql(query) == whole:
            outcomes.add("whole")
        else:
            assert trace.sql("from diagnostics where severity <> 'info'").num_rows
            outcomes.add("warned")
    assert outcomes == {"refused", "whole", "warned"}


def test_archives_in_an_archive_without_captures_become_folders(tmp_path):
    machines = {"a.tgz": gzip.compress(tar_of({"x.pcap": PCAP})), "b.zip": zip_of({"y": PCAP})}
    trace = load_bytes(tmp_path, tar_of({"mail.zip": zip_of(machines), "mail": b"Dear all"}))
    found = trace.sql("select source, machine, records from sources").to_pylist()
    assert [tuple(row.values()) for row in found] == [("a/x.pcap", "a", 411), ("b/y", "b", 411)]


def test_limits_are_refused_by_name(tmp_path, monkeypatch):
    patch(monkeypatch, archive_members=3, free_expansion_bytes=1 << 20)
    nested = PCAP
    for _ in range(5):
        nested = gzip.compress(nested)
    cases = {
        "member limit": tar_of({str(number): PCAP for number in range(4)}),
        "expansion limit": lzma.compress(PCAP[:24] + bytes(20 << 20), preset=1),
        "nesting limit": nested,
        "3 deep, the nesting limit": zip_of({"a": zip_of({"b": zip_of({"c": zip_of({})})})}),
        "3 files, which is the member": zip_of(dict.fromkeys("ab", zip_of({"x": PCAP}))),
    }
    for limit, content in cases.items():
        with pytest.raises(tracekit.TracekitError, match=limit):
            load_bytes(tmp_path, content)


@pytest.mark.parametrize("path", ["-", "/dev/stdin"])
def test_a_pipe_is_read(plain_packets, path):
    query = "select count(*) as n from packets"
    result = run_tracekit("query", query, path, "--format", "csv", input=gzip.compress(PCAP))
    assert result.stdout == f"n\n{plain_packets.num_rows}\n"


def test_any_file_name_will_do(tmp_path):
    names = ["café au lait/a b.txt", os.fsdecode(b"x/\xff\x1b[31m")]
    trace = tracekit.load(lay_out(tmp_path, dict.fromkeys(names, PCAP)))
    assert trace.table("sources")["source"].to_pylist() == [names[0], "x/\\xff\x1b[31m"]


def test_a_zip_from_unix_keeps_its_names_and_links(tmp_path):
    link = zipfile.ZipInfo("wXXb/eth0.pcap")
    link.external_attr = stat.S_IFLNK << 16
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("wXXb/real", PCAP)
        archive.writestr(link, "real")
    trace = load_bytes(tmp_path, buffer.getvalue().replace(b"wXXb", "wéb".encode()))
    assert trace.table("sources")["source"].to_pylist() == ["wéb/real"]
    ignored = trace.sql("select message from diagnostics where source = 'wéb/eth0.pcap'")
    assert ignored["message"].to_pylist() == ["ignored: it is the same file as wéb/real"]


def test_an_archive_that_is_cut_before_any_capture_says_so(tmp_path):
    with pytest.raises(tracekit.TracekitError, match="cut or corrupt in or after notes"):
        load_bytes(tmp_path, tar_of({"notes": bytes(2000), "eth0.pcap": PCAP})[:1000])


def test_a_file_in_a_folder_that_is_cut_before_its_content_is_a_warning(tmp_path):
    files = {"whole": PCAP, "cut": COMPRESSORS["zstd"](PCAP)[:500], "log": gzip.compress(b"")}
    trace = tracekit.load(lay_out(tmp_path, files))
    warned = trace.sql("select source, code from diagnostics where severity = 'warning'")
    assert warned.to_pylist() == [{"source": "cut", "code": "damaged_compression"}]


def test_the_first_file_of_a_threaded_recording_is_not_taken_for_all_of_it(tmp_path):
    lay_out(tmp_path, {"data": "hog/perf.data"})
    assert "part_of_folder" not in codes(tracekit.load(tmp_path / "data"))
    lay_out(tmp_path, {"data.0": b""})
    assert "part_of_folder" in codes(tracekit.load(tmp_path / "data"))
