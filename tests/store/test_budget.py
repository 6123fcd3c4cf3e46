"""The memory budget changes where rows are kept, and never an answer."""

import numpy as np
import pytest

import tracekit
from tests.support.command import run_tracekit
from tests.support.environment import SAMPLES
from tests.support.internals import original, patch
from tests.support.pcaps import Tap, get, reply
from tracekit.analysis.latency.exchanges import exchange_rows
from tracekit.analysis.latency.story import tell_exchange
from tracekit.analysis.requests.endpoints import endpoints
from tracekit.columns import budget, parallel
from tracekit.columns.budget import GB, MB, Limits
from tracekit.columns.groups import IdSet
from tracekit.model.queries import exchanges_by_id
from tracekit.pipeline.load import load_trace
from tracekit.store.sql import database


@pytest.fixture(autouse=True)
def _default_budget():
    yield
    budget.set_budget(None)


def on_machine(monkeypatch, memory, cores):
    patch(monkeypatch, machine_limits=lambda: Limits(memory, cores), affinity=lambda: 64)


@pytest.mark.parametrize(
    ("text", "size"),
    [("2GB", 2 * GB), ("512MiB", 512 << 20), ("1.5 g", 1500 * MB), (3 * GB, 3 * GB)],
)
def test_a_size_is_read_with_its_unit(text, size):
    tracekit.load(SAMPLES / "web/eth0.pcap.zst", memory=text)
    assert budget.budget() == size


@pytest.mark.parametrize("text", ["lots", "512", "-1GB", "1e9GB", ""])
def test_a_bad_size_is_refused(text):
    with pytest.raises(tracekit.TracekitError, match=r"--memory .*such as 2GB"):
        tracekit.load(SAMPLES, memory=text)


def test_a_budget_too_small_to_keep_is_a_warning():
    result = run_tracekit("info", SAMPLES / "web/eth0.pcap.zst", "--memory", "100MB")
    assert "may still take up to 400 MB" in result.stderr


@pytest.mark.parametrize(
    ("memory", "cores", "expected", "workers", "threads"),
    [
        (24 * GB, 32, GB, 30, 3),
        (256 * GB, 2, 8 * GB, 2, 2),
        (GB, 8, 500 * MB, 1, 1),
        (256 * MB, 1, 400 * MB, 1, 1),
    ],
)
def test_the_defaults_follow_the_limits(monkeypatch, memory, cores, expected, workers, threads):
    on_machine(monkeypatch, memory, cores)
    assert (budget.budget(), budget.default_workers()) == (expected, workers)
    assert parallel.chunk_threads() == threads
    with database.connect() as connection:
        assert connection.sql("select current_setting('threads')").fetchall() == [(threads,)]


def test_workers_share_a_chosen_budget(monkeypatch):
    on_machine(monkeypatch, 24 * GB, 32)
    budget.set_budget(2 * GB)
    assert budget.default_workers() == 5
    budget.set_budget(2 * GB, processes=4)
    assert (budget.budget(), budget.own_limits()) == (500 * MB, (6 * GB, 8))


def test_a_users_sql_gets_the_machine_and_ours_the_budget(monkeypatch):
    on_machine(monkeypatch, 10 * GB, 2)
    query = "select current_setting('memory_limit')"
    trace = tracekit.load(SAMPLES / "web/eth0.pcap.zst")
    users, ours = trace.sql(query), trace._tables.sql(query)
    assert budget.parse_size(users[0][0]) == pytest.approx(7 * GB, rel=0.02)
    assert budget.parse_size(ours[0][0]) == pytest.approx(400 * MB, rel=0.02)


def test_our_query_that_cannot_spill_still_answers(monkeypatch):
    patch(monkeypatch, query_bytes=lambda: 10 * MB)
    query = "select len(list(range)) as count, current_setting('memory_limit') from range(3000000)"
    tables = load_trace([SAMPLES / "web/eth0.pcap.zst"], {}).tables
    [(count, limit)] = map(dict.values, tables.sql(query).to_pylist())
    assert count == 3_000_000
    assert budget.parse_size(limit) > 100 * MB


def overlapping_requests(path):
    """Write 240 requests, of which the first on each connection is answered last."""
    tap = Tap()
    slow = [tap.connect(port=8080 + number) for number in range(40)]
    for number, connection in enumerate(slow):
        connection.ask(get(f"/slow/{number}", f"b3: {number % 7 + 1:032x}-{number + 1:016x}"))
        for _ in range(5):
            quick = tap.connect()
            quick.ask(get("/quick"))
            quick.answer(reply())
            quick.close()
    for connection in slow:
        connection.answer(reply())
    path.write_bytes(tap.take(header=True))
    return path


def answers(folder, out):
    tables = load_trace([folder], {}).tables
    trace = tracekit.load(folder)
    written = []
    for name in "trace.pftrace", "spans.otlp":
        trace.write(out / name)
        written.append((out / name).read_bytes())
    rows = exchange_rows(tables, tables, None).read_all()
    return trace.table("spans"), trace.table("clocks"), endpoints(tables), rows, written


def test_partitions_and_spilling_change_nothing(tmp_path, monkeypatch):
    (folder := tmp_path / "in").mkdir()
    for machine in "ab":
        (folder / machine).mkdir()
        overlapping_requests(folder / machine / "eth0.pcap")
    tracekit.load(folder / "a", end="2ms").write(folder / "reported.otlp")
    whole = answers(folder, tmp_path)
    counts, partitions = [], original("partition_spans")
    patch(
        monkeypatch,
        span_partition_bytes=lambda: 100_000,
        spool_has_room=lambda size: False,
        partition_spans=lambda *given: counts.append(given[-1]) or partitions(*given),
    )
    assert answers(folder, tmp_path) == whole
    assert len(whole[0]) == 480
    assert max(counts) > 3


def test_exchanges_that_end_out_of_order_are_found_by_id(tmp_path, monkeypatch):
    patch(monkeypatch, traffic_window_rows=128)
    tables = load_trace([overlapping_requests(tmp_path / "a.pcap")], {}).tables
    ports = dict(map(dict.values, tables.table("exchanges", ["exchange", "dst_port"]).to_pylist()))
    assert list(ports) != sorted(ports)
    wanted = np.array([7, 1, 240, 7, -1, 9999])
    found = exchanges_by_id(tables, wanted, ["dst_port"])["dst_port"].to_pylist()
    assert found == [ports.get(exchange) for exchange in wanted]
    assert tell_exchange(tables, 1).rows["exchange"].unique().to_pylist() == [1]


def test_an_id_set_holds_what_was_added():
    members = IdSet([np.array([0, 7, -1]), np.array([8, 1000])])
    asked = np.arange(-9, 2000)
    assert asked[members.contains(asked)].tolist() == [0, 7, 8, 1000]
