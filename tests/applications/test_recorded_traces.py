"""Real Chrome and Perfetto traces, against the saved answers of Perfetto's importer."""

import gzip
import json
import shutil

import pytest

import tracekit
from tests.support.command import run_tracekit
from tests.support.environment import unpacked
from tests.support.internals import patch
from tests.support.perfetto import open_trace

TRACES = [
    *("chromium.json", "cmake.json", "cmake_killed.json", "node.json", "viztracer.json"),
    *("merged/server.json", "chromium.pftrace", "builder.pftrace"),
]
TOTALS = ("slices", "total_dur_ns", "counters", "instants", "unfinished")
OURS = """select count(*) as slices, sum(dur)::bigint as total_dur_ns,
    (select count(*) from counters) as counters, count(*) filter (dur = 0) as instants,
    count(*) filter (dur is null) as unfinished, min(raw_ts) as first_ts_ns,
    (select count(*) from _flows) as flows from slices"""
IMPORTED = """select count(*), sum(max(dur, 0)), (select count(*) from counter), sum(dur = 0),
    sum(dur < 0) from slice"""
# These three flows start outside any slice. The importer takes the last one that ended.
UNBOUND_FLOWS = {"chromium.json": 3}


def recording(name):
    return unpacked("applications") / name


def expected(name):
    return json.loads(recording(f"{name}.expected.json").read_text())


def rows(trace, query):
    return [tuple(row.values()) for row in trace.sql(query).to_pylist()]


def content(path):
    trace = tracekit.load(path)
    slices = "select raw_ts, dur, track, category, name, pid, tid, arguments from slices"
    queries = (
        slices,
        "select raw_ts, track, value from counters",
        "select origin, target from _flows",
    )
    return [rows(trace, f"{query} order by all") for query in queries]


@pytest.mark.parametrize("name", TRACES)
def test_totals_and_names_equal_the_importers(name):
    trace, answer = tracekit.load(recording(name)), expected(name)
    answer["flows"] -= UNBOUND_FLOWS.get(name, 0)
    [totals] = trace.sql(OURS).to_pylist()
    assert totals == {key: answer[key] for key in totals}
    top = "select name, count(*) as n from slices group by 1 order by 2 desc, 1 limit 5"
    assert dict(rows(trace, top)) == answer["top_names"]
    assert rows(trace, "select count(*) from slices where not json_valid(arguments)") == [(0,)]


@pytest.mark.parametrize("suffix", ["pftrace", "json"])
@pytest.mark.parametrize("name", TRACES)
def test_our_outputs_hold_the_same(name, suffix, tmp_path):
    path = tmp_path / f"out.{suffix}"
    tracekit.load(recording(name)).write(path)
    [totals] = tracekit.load(path).sql(OURS).to_pylist()
    assert [totals[key] for key in TOTALS] == [expected(name)[key] for key in TOTALS]


@pytest.mark.parametrize("suffix", ["pftrace", "json"])
@pytest.mark.parametrize("name", ["chromium.json", "chromium.pftrace", "viztracer.json"])
def test_the_importer_reads_our_outputs_alike(name, suffix, tmp_path):
    path, trace = tmp_path / f"out.{suffix}", tracekit.load(recording(name))
    trace.write(path)
    with open_trace(path) as imported:
        assert imported.tuples(IMPORTED) == [tuple(expected(name)[key] for key in TOTALS)]
        drawn = rows(trace, "select count(*) from _flows where is_forward")
        assert imported.tuples("select count(*) from flow") == drawn
        assert imported.complaints() == {}


def test_counters_and_nesting_equal_the_importers(tmp_path):
    """Chromium's CPU times are incremental, in µs, and ride on other events."""
    depths = """select tid, s.name, dur, depth from slice s join thread_track t on t.id = track_id
        join thread using (utid) where t.name is null and dur > 0 order by 1, 2, 3, 4"""
    trace = tracekit.load(recording("chromium.pftrace"))
    with open_trace(recording("chromium.pftrace")) as imported:
        values = imported.tuples("select ts, value from counter order by 1, 2")
        nesting = imported.tuples(depths)
    assert rows(trace, "select raw_ts, value from counters order by all") == values
    trace.write(tmp_path / "out.pftrace")
    with open_trace(tmp_path / "out.pftrace") as imported:
        assert max(depth for *_, depth in nesting) > 2
        assert imported.tuples(depths) == nesting


def test_arguments_of_both_ends_are_kept():
    node = tracekit.load(recording("node.json"))
    opened = """select arguments ->> 'result' from slices
        where name = 'open' and (arguments ->> 'path') is not null order by ts limit 1"""
    assert rows(node, opened) == [("17",)]
    chromium = tracekit.load(recording("chromium.pftrace"))
    urls = "select arguments ->> '$.data.url' from slices where name = 'ResourceSendRequest'"
    assert ("http://192.0.2.80:8080/index.html",) in rows(chromium, urls)


@pytest.mark.parametrize("name", ["chromium.json", "cmake_killed.json", "chromium.pftrace"])
def test_the_size_of_chunks_changes_nothing(name, monkeypatch):
    whole = content(recording(name))
    patch(monkeypatch, json_read_bytes=3001, perfetto_chunk_bytes=9001)
    assert content(recording(name)) == whole


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(encoding, tmp_path):
    text = recording("cmake.json").read_text().replace("\n", "\r\n")
    (tmp_path / "cmake.json.gz").write_bytes(gzip.compress(text.encode(encoding)))
    assert content(tmp_path / "cmake.json.gz") == content(recording("cmake.json"))


def test_a_store_draws_what_its_trace_does(tmp_path):
    trace = tracekit.load(recording("chromium.json"))
    trace.write(tmp_path / "direct.pftrace")
    trace.write(tmp_path / "a.tracekit")
    tracekit.load(tmp_path / "a.tracekit").write(tmp_path / "stored.pftrace")
    assert (tmp_path / "stored.pftrace").read_bytes() == (tmp_path / "direct.pftrace").read_bytes()


@pytest.fixture
def merged(tmp_path):
    folder = tmp_path / "merged"
    return shutil.copytree(
        recording("merged"), folder, ignore=shutil.ignore_patterns("*.expected.*", "truth.*")
    )


def unstate(folder, shift_us=0):
    """Drop viztracer's word on its clock, as most programs give none."""
    events = json.loads((folder / "server.json").read_text())["traceEvents"]
    moved = [event | {"ts": event["ts"] + shift_us} if "ts" in event else event for event in events]
    (folder / "server.json").write_text(json.dumps(moved))


def placement(trace):
    """Return the status and method of the application's clock, and its worst error."""
    truth = json.loads(recording("merged/truth.json").read_text())["slices"]
    found = rows(trace, "select split_part(name, ' ', 1), ts from slices order by ts")
    errors = [
        [ts for name, ts in found if name == each["name"]][each["occurrence"]] - each["realtime_ns"]
        for each in truth
    ]
    [clock] = rows(trace, "select distinct status, method from clocks where source = 'server.json'")
    return *clock, max(map(abs, errors))


def test_a_stated_clock_is_placed_by_it(merged):
    status, method, error_ns = placement(tracekit.load(merged))
    assert (status, method) == ("aligned", "stated")
    assert error_ns < 100_000


def test_an_unstated_clock_is_checked_against_its_threads(merged):
    unstate(merged)
    status, method, error_ns = placement(tracekit.load(merged))
    assert status == "aligned"
    assert "threads" in method
    assert error_ns < 100_000


@pytest.mark.parametrize("shift_us", [3000, -3_654_852_343])
def test_another_clock_is_found_by_its_threads_schedule(merged, shift_us):
    unstate(merged, shift_us)
    status, _, error_ns = placement(tracekit.load(merged))
    assert status == "aligned"
    assert error_ns < 100_000


def test_a_stated_monotonic_clock_that_its_threads_contradict_is_a_warning(merged):
    unstate(merged, 3000)
    events = json.loads((merged / "server.json").read_text())
    document = {"traceEvents": events, "metadata": {"clock-domain": "LINUX_CLOCK_MONOTONIC"}}
    (merged / "server.json").write_text(json.dumps(document))
    warnings = "select code from diagnostics where severity = 'warning'"
    assert rows(tracekit.load(merged), warnings) == [("clock_contradicts_threads",)]


def test_traces_that_overlap_are_assumed_to_share_a_clock_unless_they_count_from_zero(tmp_path):
    def statuses(start_us):
        for pid in (1, 2):
            event = {"ph": "X", "name": "a", "pid": pid, "ts": start_us + pid, "dur": 50}
            (tmp_path / f"{pid}.json").write_text(json.dumps([event]))
        return rows(tracekit.load(tmp_path), "select status, method from clocks order by status")

    assert statuses(5_000_000)[0] == ("aligned", "assumed")
    assert statuses(0)[1][0] == "unaligned"


def test_slices_join_perfs_thread_on_any_machine(merged, tmp_path):
    (tmp_path / "both").mkdir()
    for machine in ("first", "second"):
        shutil.copytree(
            merged, tmp_path / "both" / machine, ignore=shutil.ignore_patterns("*.pcap")
        )
    tracekit.load(tmp_path / "both").write(tmp_path / "out.pftrace")
    joined = """select tid, count(*), (select count(*) from perf_sample p where p.utid = t.utid)
        from slice s join thread_track t on t.id = s.track_id join thread using (utid)
        group by utid"""
    with open_trace(tmp_path / "out.pftrace") as imported:
        assert imported.tuples(joined) == [(25008, 28, 73)] * 2


def test_chrome_output_puts_a_threads_samples_in_its_process(merged, tmp_path):
    tracekit.load(merged).write(tmp_path / "out.json")
    events = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    groups = {(e["cat"], e["pid"]) for e in events if e.get("cat") in ("FEE", "sample")}
    assert len(groups) == 2
    assert len({pid for _, pid in groups}) == 1


def test_a_chrome_trace_of_the_first_release_is_ours_too(merged):
    tracekit.load(merged / "server.pcap").write(merged / "out.json")
    text = (merged / "out.json").read_text()
    (merged / "out.json").write_text("{" + text[text.index('"traceEvents"') :])
    assert ("out.json",) not in rows(tracekit.load(merged), "select source from sources")


def test_a_rerun_skips_our_outputs_and_says_so(merged):
    names = ["out.pftrace", "out.json", "out.json.gz", "out.otlp", "out.otlp.json"]
    run_tracekit("convert", merged, "-o", merged / names[0])
    first = (merged / names[0]).read_bytes()
    for name in names[1:]:
        run_tracekit("convert", merged, "-o", merged / name)
    printed = run_tracekit("convert", merged, "-o", merged / names[0]).stderr
    assert (merged / names[0]).read_bytes() == first
    assert f"note: ignored {', '.join(sorted(names))};" in printed
