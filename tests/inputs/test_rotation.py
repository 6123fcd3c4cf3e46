"""The pieces of a rotated capture give what the whole file gives, and other files stay apart."""

import gzip
import shutil
import struct
import tarfile

import pytest

import tracekit
from tests.archives.support import index_of
from tests.support.command import run_tracekit
from tests.support.environment import ROOT, SAMPLES, exhaustive, shared
from tests.support.journeys import column, rows
from tests.support.pcaps import ethernet, ipv4, pcap, record, tcp, udp
from tests.support.samples import lay_out, sample_bytes

WEB, VIF, CLIENT = "web/eth0.pcap", "dom0/vif1.0.pcap", "dom0/veth-client.pcap"
STREAMS = "select count(*) from sources group by coalesce(stream, source) order by 1"
GAPS = "select raw_ts, _raw_end from losses where _cause = 'missing piece' order by 1"
REQUESTS = "select name, dur is null from spans order by all"


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rotated")
    with tarfile.open(ROOT / "tests/support/recordings/rotated.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def cut(data, count):
    """Cut a pcap into pieces with equal numbers of packets."""
    starts = [24]
    while starts[-1] < len(data):
        starts.append(starts[-1] + 16 + struct.unpack_from("<I", data, starts[-1] + 8)[0])
    edges = [starts[number * (len(starts) - 1) // count] for number in range(count + 1)]
    return [data[:24] + data[edges[number] : edges[number + 1]] for number in range(count)]


def counted(name, pieces):
    """Name pieces as `tcpdump -C` does."""
    return {f"{name}{number or ''}": piece for number, piece in enumerate(pieces)}


def warnings(trace):
    return column(trace, "select distinct code from diagnostics where severity <> 'info'")


def answers(trace):
    tables = {name: trace.table(name).to_pylist() for name in ("exchanges", "hops", "spans")}
    return tables | {"points": rows(trace, "select point, ts from sightings order by all")}


@pytest.mark.parametrize(
    ("name", "count"),
    [("sample", 4), ("tcp-http", 100), *exhaustive([("sample", 100), ("tcp-http", 4)])],
)
def test_pieces_give_the_answers_of_the_whole_files(tmp_path, name, count):
    whole = SAMPLES if name == "sample" else shared("captures/tcp-http/captures")
    pcaps = shutil.ignore_patterns("*.pcap*", "kallsyms*")
    for machine in ("dom0", "web", "hog"):
        (tmp_path / machine).mkdir()
        names = {path.name for path in (whole / machine).iterdir()}
        for kept in names - pcaps(None, names):
            (tmp_path / machine / kept).symlink_to(whole / machine / kept)
    for path in (WEB, VIF, CLIENT):
        data = sample_bytes(path) if name == "sample" else (whole / path).read_bytes()
        lay_out(tmp_path, counted(path, cut(data, count)))
    trace, expected = tracekit.load(tmp_path), answers(tracekit.load(whole))
    assert len(expected["exchanges"]) > 100
    assert answers(trace) == expected
    assert column(trace, STREAMS)[-4:] == [1, count, count, count]
    assert rows(trace, GAPS) == []


@pytest.mark.parametrize("name", ["size", "time", "both", "dumpcap"])
def test_each_recorder_s_pieces_hold_every_request(recorded, name):
    trace = tracekit.load(recorded / name)
    assert column(trace, STREAMS) == [len(list((recorded / name).iterdir()))]
    assert rows(trace, "select count(*), count(dur) from exchanges") == [(160, 160)]
    assert rows(trace, REQUESTS) == rows(tracekit.load(recorded / "whole"), REQUESTS)
    assert column(trace, "select distinct point from sightings") == ["lo"]
    assert warnings(trace) == []


@pytest.mark.parametrize(
    ("name", "first"), [("ring", "lo.pcap2"), ("dumpring", "lo_00005_20261225201628.pcapng")]
)
def test_a_ring_starts_at_its_oldest_piece(recorded, name, first):
    trace = tracekit.load(recorded / name)
    assert column(trace, "select distinct stream from sources") == [first]
    assert column(trace, "select count(*) - count(dur) from exchanges") == [0]
    assert rows(trace, GAPS) == []


def test_packets_keep_their_own_file_and_frame(recorded):
    packets = "select frame, raw_ts from {} where source = 'lo.pcap3' order by 1"
    alone = rows(tracekit.load(recorded / "size/lo.pcap3"), packets.format("packets"))
    trace = tracekit.load(recorded / "size")
    assert rows(trace, packets.format("packets")) == alone
    assert column(trace, "select records from sources where source = 'lo.pcap3'") == [len(alone)]
    seen = "select source, frame, ts from {} order by all"
    assert rows(trace, seen.format("sightings")) == rows(trace, seen.format("packets"))


@pytest.mark.parametrize("name", ["size", "time", "both", "dumpcap", "perf"])
def test_a_missing_piece_is_a_loss_that_covers_it(recorded, name):
    files = sorted((recorded / name).iterdir())
    extent = f"select min(raw_ts), max(raw_ts) from {'samples' if name == 'perf' else 'packets'}"
    # The first file of `time` has no packet.
    for missing in files[1 + (name == "time") : -1]:
        trace = tracekit.load([file for file in files if file != missing])
        ((first, last),) = rows(tracekit.load(missing), extent)
        ((start, end),) = rows(trace, GAPS)
        assert 0 <= first - start < 10**8
        assert 0 <= end - last < 10**8
        assert column(trace, STREAMS) == [len(files) - 1]
        assert "missing_piece" in warnings(trace)


def test_perf_s_pieces_hold_the_samples_that_perf_prints(recorded):
    lines = map(str.split, (recorded / "perf-script.txt").read_text().splitlines())
    expected = [(int(tid), int(time.strip(":").replace(".", ""))) for tid, time in lines]
    trace = tracekit.load(recorded / "perf")
    assert rows(trace, "select tid, raw_ts from samples order by 2") == expected
    assert column(trace, STREAMS) == [5]
    assert rows(trace, GAPS) == []


def test_perf_s_zstd_stream_runs_on_and_is_not_guessed_after_a_gap(recorded):
    first, _, third, *rest = sorted((recorded / "perfz").iterdir())
    samples = "select tid, raw_ts from samples order by 2"
    whole = rows(tracekit.load(recorded / "perfz"), samples)
    assert len({tid for tid, _ in whole}) == 1
    assert 4.0 < (whole[-1][1] - whole[0][1]) / 1e9 < 4.3
    trace = tracekit.load([first, third, *rest])
    assert rows(trace, samples) == rows(tracekit.load(first), samples)
    assert {"perf_stream_interrupted", "perf_bad_compression"} & set(warnings(trace))


@pytest.mark.parametrize(
    "names",
    [
        ["d.pcap", "c.pcap", "b", "a.cap"],
        ["x.pcap.gz", "x.pcap1.gz", "x.pcap2.gz", "x.pcap3"],
        ["x.pcap2", "x.pcap3", "x.pcap0", "x.pcap1"],
    ],
)
def test_pieces_are_ordered_by_content_whatever_their_names(tmp_path, names):
    pieces = zip(names, cut(sample_bytes(WEB), 4), strict=True)
    files = {name: gzip.compress(data) if name.endswith("gz") else data for name, data in pieces}
    trace = tracekit.load(lay_out(tmp_path, files))
    assert rows(trace, "select source, stream from sources") == [(n, names[0]) for n in names]
    assert warnings(trace) == []


def test_bytes_in_flight_at_a_cut_are_no_gap(tmp_path):
    def segment(ms, seq):
        return record(ethernet(0x800, ipv4(6, tcp(bytes(100), 80, 9, seq, 1))), ms * 1000)

    def ack(ms, seq):
        header = tcp(b"", 9, 80, 1, seq)
        return record(ethernet(0x800, ipv4(6, header, "10.0.0.2", "10.0.0.1")), ms * 1000)

    pieces = [segment(n, 100 * n) for n in range(4)], [ack(4, 100), ack(5, 200)]
    pieces += ([segment(6, 400), segment(7, 500)],)
    files = {f"x-12000{number}.pcap": pcap(piece) for number, piece in enumerate(pieces)}
    trace = tracekit.load(lay_out(tmp_path, files))
    assert (column(trace, STREAMS), rows(trace, GAPS)) == ([3], [])


def test_a_copy_of_a_piece_is_not_counted_twice(tmp_path):
    files = counted("x.pcap", cut(sample_bytes(WEB), 3))
    trace = tracekit.load(lay_out(tmp_path, files | {"backup": files["x.pcap1"]}))
    assert column(trace, "select count(*) from packets") == [411]
    assert rows(trace, "select source, code from diagnostics") == [("backup", "copied_piece")]


def test_two_recorders_in_one_folder_stay_apart(recorded):
    for one, other in ("size", "time"), ("perf", "perfz"):
        files = [sorted((recorded / name).iterdir()) for name in (one, other)]
        trace = tracekit.load([*files[0], *files[1]])
        assert column(trace, STREAMS) == sorted(map(len, files))


def test_interfaces_that_are_numbered_like_pieces_stay_apart(tmp_path):
    trace = tracekit.load(lay_out(tmp_path, {"eth0": VIF, "eth1": CLIENT}))
    assert column(trace, STREAMS) == [1, 1]


def test_two_series_stay_apart_though_one_carries_on_the_other(tmp_path):
    near, far = cut(sample_bytes(VIF), 4), cut(sample_bytes(CLIENT), 4)
    files = counted("vif.pcap", near[:2]) | counted("veth.pcap", far[2:])
    assert column(tracekit.load(lay_out(tmp_path, files)), STREAMS) == [2, 2]


@pytest.mark.parametrize(
    ("client", "macs", "ttl", "streams"),
    [
        ("10.0.0.1", b"a" * 12, 64, [2]),
        ("10.0.0.1", b"a" * 12, 63, [1, 1]),
        ("10.0.0.1", b"b" * 12, 64, [1, 1]),
        ("10.0.1.1", b"b" * 12, 64, [1, 1]),
    ],
)
def test_the_two_sides_of_a_router_stay_apart(tmp_path, client, macs, ttl, streams):
    def capture(numbers, client, macs, ttl):
        datagrams = [ipv4(17, udp(bytes([n])), src=client, ttl=ttl, ip_id=n) for n in numbers]
        frames = [macs + ethernet(0x800, datagram)[12:] for datagram in datagrams]
        return pcap([record(frame, 1000 * n) for n, frame in zip(numbers, frames, strict=True)])

    files = {"in.pcap": capture(range(50), "10.0.0.1", b"a" * 12, 64)}
    files["out.pcap"] = capture(range(50, 100), client, macs, ttl)
    assert column(tracekit.load(lay_out(tmp_path, files)), STREAMS) == streams


def test_pieces_that_flags_give_to_two_machines_stay_apart(recorded):
    trace = tracekit.load(recorded / "size", machine={"lo.pcap*": "a", "lo.pcap[34]": "b"})
    assert column(trace, STREAMS) == [2, 3]


def test_batch_names_pieces_and_joins_them_on_request(tmp_path):
    pieces = counted("x/lo.pcap", cut(sample_bytes(WEB), 3))
    archive = lay_out(tmp_path / "in", pieces | {"x/other.pcap": VIF, "y/lo.pcap": CLIENT})
    result = run_tracekit("batch", archive, "-o", tmp_path / "each")
    assert "x/lo.pcap and x/lo.pcap1 are pieces of a rotated capture" in result.stderr
    assert [row["status"] for row in index_of(tmp_path / "each").values()] == ["done"] * 5
    result = run_tracekit("batch", archive, "-o", tmp_path / "joined", "--join-pieces")
    assert "pieces" not in result.stderr.replace(str(tmp_path), "")
    inputs = {job: row["inputs"] for job, row in index_of(tmp_path / "joined").items()}
    assert inputs == {"x/lo.pcap": list(pieces)} | {n: [n] for n in ("x/other.pcap", "y/lo.pcap")}
    stored, times = tmp_path / "joined/x/lo.pcap.tracekit", "select ts, dur from exchanges"
    whole = tracekit.load(SAMPLES / f"{WEB}.zst")
    assert rows(tracekit.load(stored), times) == rows(whole, times)


def test_batch_says_nothing_of_files_that_are_only_named_like_pieces(tmp_path):
    archive = lay_out(tmp_path / "in", {"eth0": VIF, "eth1": CLIENT})
    result = run_tracekit("batch", archive, "-o", tmp_path / "out", "--dry-run")
    assert result.stderr.strip() == "2 to convert"
