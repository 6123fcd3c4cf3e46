"""Cut and corrupt files, limits, and independence of how a file is divided."""

import struct
from collections import Counter

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

import tracekit
from tests.support.environment import SAMPLES, shared
from tests.support.internals import patch
from tests.support.perf_files import PerfFile
from tests.support.perf_tables import columns, problems_of, tuples
from tracekit.errors import InputError

VARIANTS = "captures/extras/perf-variants"
SMALL_FILES = (
    f"{VARIANTS}/pipe-zstd.data",
    f"{VARIANTS}/syscalls.data",
    f"{VARIANTS}/group-read.data",
    "corpus/perf/intel-pt-4.14.data",
    "corpus/perf/pipe-probe.data",
    "corpus/perf/zstd-threads.data",
    "corpus/perf/simpleperf-lost.data",
    "corpus/perf/simpleperf-own-records.data",
)


@pytest.fixture(scope="module")
def web():
    """Return the bytes of the sample's perf.data, and the offset, size and type of each record."""
    with zstandard.open(SAMPLES / "web/perf.data.zst") as file:
        data = file.read()
    at, size = struct.unpack_from("<QQ", data, 40)
    records, end = [], at + size
    while at < end:
        kind, _, size = struct.unpack_from("<IHH", data, at)
        records.append((at, size, kind))
        at += size
    return data, records


def load_bytes(data, folder):
    (folder / "perf.data").write_bytes(data)
    return tracekit.load(folder / "perf.data")


@pytest.mark.parametrize("into_record", [0, 3, 20])
def test_a_cut_file_gives_every_whole_record(web, into_record, tmp_path):
    data, records = web
    offset = records[2000][0]
    trace = load_bytes(data[: offset + into_record], tmp_path)
    assert trace.table("samples").num_rows == sum(kind == 9 for _, _, kind in records[:2000])
    assert f"offset {offset};" in problems_of(trace)["perf_cut_short"]["message"]
    assert "perf_no_format" in problems_of(trace)


def test_a_file_cut_in_its_features_keeps_all_samples(web, tmp_path):
    data, records = web
    trace = load_bytes(data[: sum(records[-1][:2]) + 700], tmp_path)
    assert trace.table("samples").num_rows == sum(kind == 9 for _, _, kind in records)
    assert "perf_bad_metadata" in problems_of(trace)


@pytest.mark.parametrize("filler", [b"\0", b"\xff"])
def test_reading_resumes_after_damage(web, filler, tmp_path):
    data, records = web
    start, end = records[2000][0], records[2010][0]
    trace = load_bytes(data[:start] + filler * (end - start) + data[end:], tmp_path)
    spared = records[:2000] + records[2010:]
    assert trace.table("samples").num_rows == sum(kind == 9 for _, _, kind in spared)
    damage = problems_of(trace)["perf_damaged"]
    assert damage["count"] == end - start
    assert f"offset {start} " in damage["message"]


def test_a_sample_of_no_event_is_counted_and_located(web, tmp_path):
    data, records = web
    offset = next(at for at, _, kind in records[2000:] if kind == 9)
    trace = load_bytes(data[: offset + 8] + b"nonsense" + data[offset + 16 :], tmp_path)
    assert "1 records that contradict" in problems_of(trace)["perf_bad_records"]["message"]
    assert f"offset {offset} " in problems_of(trace)["perf_bad_records"]["message"]


def test_unknown_records_are_skipped_by_size(tmp_path):
    file = PerfFile()
    file.record(50, bytes(24))
    file.sample(1)
    trace = tracekit.load(file.write(tmp_path / "perf.data"))
    assert trace.table("samples").num_rows == 1
    assert list(problems_of(trace)) == ["perf_unknown_records"]


def test_too_many_attributes_are_refused_by_name(web, tmp_path):
    data, _ = web
    with pytest.raises(InputError, match="attributes pass the limit of 16384"):
        load_bytes(data[:32] + struct.pack("<Q", 1 << 40) + data[40:], tmp_path)


def test_too_much_expansion_is_refused_by_name(tmp_path):
    file = PerfFile()
    file.record(81, zstandard.compress(bytes(64 << 20)))
    with pytest.raises(InputError, match="expansion limit"):
        tracekit.load(file.write(tmp_path / "perf.data"))


@pytest.mark.parametrize("samples", [1, 1500, 2500, 9000])
def test_the_end_of_an_open_zstd_stream_is_read(samples, tmp_path):
    plain, packed = PerfFile(), PerfFile()
    for time in range(1, samples + 1):
        plain.sample(time)
    stream = zstandard.ZstdCompressor().compressobj()
    for part in (plain.records[:700], plain.records[700:]):
        content = stream.compress(b"".join(part)) + stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
        packed.record(81, content)
    trace = tracekit.load(packed.write(tmp_path / "perf.data"))
    assert trace.table("samples").num_rows == samples
    assert not problems_of(trace)


def test_too_deep_a_stack_keeps_its_leaf(tmp_path):
    file = PerfFile()
    file.sample(1, chain=range(1, 5001))
    trace = tracekit.load(file.write(tmp_path / "perf.data"))
    assert columns(trace, "stacks", "offset") == [(address,) for address in range(1, 4097)]
    assert "perf_deep_stacks" in problems_of(trace)


def mutate(data, draw):
    """Change a few words, mostly near the ends of the file, where its structure is."""
    data, last = bytearray(data), len(data) - 8
    places = st.integers(8, 600) | st.integers(8, last) | st.integers(last - 12000, last)
    words = st.binary(min_size=1, max_size=8) | st.sampled_from(
        [bytes(8), b"\xff" * 8, b"\x7f" * 8]
    )
    for at, word in draw(st.lists(st.tuples(places, words), min_size=1, max_size=30)):
        data[at : at + len(word)] = word
    return data[: draw(st.none() | st.integers(8, last))]


@pytest.mark.parametrize("name", ["sample", *SMALL_FILES])
@settings(max_examples=20, deadline=None)
@given(chosen=st.data())
def test_a_mutated_file_gives_rows_or_our_error(name, web, tmp_path_factory, chosen):
    original = web[0] if name == "sample" else shared(name).read_bytes()
    try:
        trace = load_bytes(mutate(original, chosen.draw), tmp_path_factory.getbasetemp())
    except InputError:
        return
    times = [time for (time,) in columns(trace, "samples", "raw_ts") if time is not None]
    assert times == sorted(times)
    for table in ("samples", "stacks", "thread_states", "slices", "losses", "events"):
        trace.table(table).validate(full=True)


@pytest.mark.parametrize(
    "name",
    [
        "captures/tcp-http/captures/web/perf.data",
        "corpus/perf/intel-pt-4.14.data",
        *(
            f"{VARIANTS}/{name}.data"
            for name in ("lost", "threads", "pipe-zstd", "group-read", "syscalls")
        ),
    ],
)
def test_results_do_not_depend_on_chunk_size(name, monkeypatch):
    def everything():
        trace = tracekit.load(shared(name))
        ordered = [trace.table(table) for table in ("samples", "stacks", "events")]
        unordered = ("thread_states", "slices", "losses", "_threads", "_net_events")
        return ordered, [Counter(tuples(trace, f"select * from {table}")) for table in unordered]

    whole = everything()
    patch(
        monkeypatch,
        perf_chunk_bytes=70_001,
        perf_block_records=7,
        perf_window_bytes=2_000 + shared(name).stat().st_size // 25,
    )
    assert everything() == whole
