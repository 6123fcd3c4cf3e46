"""One question for many stores."""

import json
import shutil

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import tracekit
from tests.archives.support import pcap_of, rows_of
from tests.support.command import run_tracekit
from tests.support.environment import ROOT, SAMPLES
from tests.support.samples import lay_out
from tracekit.analysis.ready_queries import READY_QUERIES, resolve_query
from tracekit.batch.querying import Archive
from tracekit.errors import TracekitError

PACKETS = {"a/one": 3, "a/it's [two]*": 5, "day=7/three": 8}
COUNTS = "select trace, count(*) as n from packets group by all order by all"
EXPECTED_COUNTS = [{"trace": trace, "n": PACKETS[trace]} for trace in sorted(PACKETS)]
SWITCHES = "perf.sched__sched_switch"


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    captures = lay_out(tmp_path_factory.mktemp("in"), {n: pcap_of(c) for n, c in PACKETS.items()})
    inputs = {name: captures / name for name in PACKETS}
    inputs |= {"xen": SAMPLES / "dom0/xentrace.bin.zst", "web": SAMPLES / "web/perf.data.zst"}
    folder = tmp_path_factory.mktemp("stores")
    for name, path in inputs.items():
        (folder / name).parent.mkdir(exist_ok=True)
        tracekit.load(path).write(folder / f"{name}.tracekit")
    return folder


@pytest.fixture
def copied(stores, tmp_path):
    return shutil.copytree(stores, tmp_path / "stores")


def ask(folder, query, **options):
    return Archive(folder, options).tables().sql(query).to_pylist()


def test_every_store_is_seen_once_under_its_path(copied):
    (copied / "0-latest").symlink_to(copied / "a")
    shutil.copytree(copied / "a/one.tracekit", copied / ".tracekit-00.partial")
    assert ask(copied, COUNTS) == EXPECTED_COUNTS
    assert ask(copied / "a/one.tracekit", COUNTS) == [{"trace": "one", "n": 3}]
    assert ask(copied, "from spans") == []


@pytest.mark.parametrize("table", ["events", "samples", "vcpu_states", SWITCHES, "xen.sched_wake"])
@pytest.mark.parametrize("options", [{}, {"start": "1s", "end": "1.2s"}])
def test_a_table_has_the_public_columns_and_rows_of_its_stores(stores, table, options):
    trace = "xen" if table.startswith(("xen", "vcpu")) else "web"
    alone = tracekit.load(stores / f"{trace}.tracekit", **options).sql(f"from {table} order by all")
    query = f"select * exclude (trace) from {table} where trace = '{trace}' order by all"
    assert alone.num_rows
    assert Archive(stores, options).tables().sql(query).equals(alone)


def test_a_glob_need_only_match_somewhere_in_the_archive(stores):
    assert ask(stores, COUNTS, skip=["xen.*", "one"]) == [
        row for row in EXPECTED_COUNTS if row["trace"] != "a/one"
    ]
    assert ask(stores, COUNTS, only=["packets", "one"]) == [{"trace": "a/one", "n": 3}]
    with pytest.raises(TracekitError, match="pakets matches no source or table"):
        ask(stores, COUNTS, skip=["pakets"])


def test_a_private_column_appears_when_named(stores):
    assert "_ttl" not in ask(stores, "from packets")[0]
    assert ask(stores, "select max(_ttl) as ttl from packets")[0]["ttl"] > 0


def test_columns_are_united_by_name(copied):
    other = shutil.copytree(copied / "web.tracekit", copied / "newer.tracekit")
    rows = pq.read_table(other / f"{SWITCHES}.parquet").slice(0, 1)
    rows = rows.drop_columns(["prev_comm", "prev_state"])
    rows = rows.append_column("prev_state", [["R+"]]).append_column("filename", [["x"]])
    pq.write_table(rows, other / f"{SWITCHES}.parquet")
    pq.write_table(pa.table({"novel": [1], "len": [9]}), copied / "a/one.tracekit/packets.parquet")
    columns = f"select prev_comm, prev_state, filename from {SWITCHES}"
    newer = {"prev_comm": None, "prev_state": "R+", "filename": "x"}
    assert ask(copied, f"{columns} where trace = 'newer'") == [newer]
    assert ask(copied, "select len, src from packets where trace = 'a/one'") == [
        {"len": 9, "src": None}
    ]
    each = rows_of("query", "from each", "--archive", copied, "--each", f"{columns} limit 1")
    assert [(row["trace"], row["filename"]) for row in each] == [("newer", "x"), ("web", None)]


def test_only_the_files_that_a_query_needs_are_opened(copied):
    (copied / "a/one.tracekit/packets.parquet").write_bytes(b"damaged")
    assert len(ask(copied, "from sources")) == 5
    for condition in ("trace = 'day=7/three'", "trace like 'day%'"):
        assert ask(copied, f"select count(*) as n from packets where {condition}") == [{"n": 8}]
    with pytest.raises(TracekitError, match=r"a/one\.tracekit/packets\.parquet"):
        ask(copied, COUNTS)
    failure = run_tracekit("query", "from each", "--archive", copied, "--each", COUNTS, status=1)
    assert failure.stderr.startswith("error: a/one: ")


def test_a_newer_major_version_is_refused_by_name(copied):
    manifest = copied / "web.tracekit/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": "2.0"}))
    with pytest.raises(TracekitError, match=r"web\.tracekit: this store has format version 2\.0"):
        ask(copied, COUNTS)


@pytest.mark.parametrize(
    ("query", "nearest"),
    [
        ("from pakets", "packets"),
        ("from xen.sched_wak", "xen.sched_wake"),
        ("select src_prot from packets", "src_port"),
        ("select tarce from samples", "trace"),
        ("talker", "talkers"),
    ],
)
def test_a_typo_gets_the_nearest_names(stores, query, nearest):
    with pytest.raises(TracekitError, match=nearest):
        ask(stores, resolve_query(query))


def test_each_runs_on_every_trace_and_the_main_query_combines(stores, tmp_path):
    (tmp_path / "count.sql").write_text("-- One row a trace.\nselect count(*) as n from packets;\n")
    (tmp_path / "main").write_text("from each where n > 0")
    arguments = ("query", "@main", "--archive", stores, "--each", "count.sql")
    assert rows_of(*arguments, cwd=tmp_path) == EXPECTED_COUNTS
    # Only the perf.data and the xentrace have events, and only the latter a table of this name.
    each = ("--each", "select count(*) as n from events", "--only", "xen.sched_wake")
    assert rows_of("query", "from each", "--archive", stores, *each) == [
        {"trace": "xen", "n": 1764}
    ]


def test_results_go_to_a_file_that_is_no_input(copied, tmp_path):
    readers = {
        "a.parquet": lambda path: pq.read_table(path).to_pylist(),
        "a.csv": lambda path: pyarrow.csv.read_csv(path).to_pylist(),
        "a.json": lambda path: json.loads(path.read_text()),
    }
    for name, read in readers.items():
        run_tracekit("query", COUNTS, "--archive", copied, "-o", tmp_path / name)
        assert read(tmp_path / name) == EXPECTED_COUNTS
    part = copied / "a/one.tracekit/packets.parquet"
    refusal = run_tracekit("query", COUNTS, "--archive", copied, "-o", part, status=1)
    assert "would replace an input" in refusal.stderr


def test_strict_fails_on_a_warning_in_any_store(copied, tmp_path):
    tracekit.load(lay_out(tmp_path / "in", {"a": pcap_of(3)[:-1]})).write(copied / "cut.tracekit")
    result = run_tracekit("query", COUNTS, "--archive", copied, "--strict", status=1)
    assert "warning: cut: a: " in result.stderr


def test_each_ready_query_is_documented_and_agrees_on_a_trace_and_an_archive(tmp_path):
    tracekit.load(SAMPLES).write(tmp_path / "sample.tracekit")
    trace, manual = tracekit.load(tmp_path / "sample.tracekit"), ROOT / "docs/archives.md"
    answered = set()
    for name, ready in READY_QUERIES.items():
        assert f"| `{name}` | {ready.answers} |" in manual.read_text()
        rows = ask(tmp_path, resolve_query(name))
        assert {row.pop("trace", "sample") for row in rows} <= {"sample"}
        assert rows == trace.sql(ready.sql).to_pylist()
        answered.update([name] if rows else [])
    assert answered >= {"sources", "events", "symbols", "talkers", "steal"}
