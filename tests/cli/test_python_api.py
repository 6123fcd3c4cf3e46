"""`Trace` gives what the commands print, and the commands explain their tables."""

import json
import shutil
from html import unescape

import pyarrow.parquet as pq
import pytest

import tracekit
from tests.support.command import run_tracekit
from tests.support.environment import unpacked


@pytest.fixture(scope="module")
def trace(store):
    return tracekit.load(store)


def printed(*arguments):
    return json.loads(run_tracekit(*arguments, "--format", "json").stdout)


def test_it_lists_the_tables_that_have_rows(trace, store):
    stored = {path.stem for path in store.glob("[!_]*.parquet")}
    assert set(trace.tables()) == stored | {"events"}


def test_latency_and_profile_are_the_commands_rows(trace, store):
    slow = trace.latency("dur > 5e6")
    assert len(slow) == 33
    assert slow.to_pylist() == printed("latency", store, "--where", "dur > 5e6")
    assert trace.profile().to_pylist() == printed("profile", store)
    by_layer = printed("profile", store, "--by", "machine,layer", "--total")
    assert trace.profile("machine,layer", total=True).to_pylist() == by_layer


def test_the_notebook_the_index_and_the_triage_give_the_first_verdict(trace, tmp_path):
    (verdict,) = trace.table("verdicts").to_pylist()
    assert verdict["message"] in unescape(trace._repr_html_())
    (tmp_path / "in").mkdir()
    for name, cause in {"a": "nagle", "b": "nagle", "c": "none"}.items():
        shutil.copy(unpacked("causes") / f"causes/{cause}.pcap", tmp_path / f"in/{name}.pcap")
    run_tracekit("batch", tmp_path / "in", "-o", tmp_path / "out", "--jobs", 1)
    index = pq.read_table(tmp_path / "out/index.parquet")
    assert index["cause"].to_pylist() == ["nagle", "nagle", "healthy"]
    assert "Nagle" in index["verdict"][0].as_py()
    triage = printed("query", "causes", "--archive", tmp_path / "out")
    assert [(row["cause"], row["traces"]) for row in triage] == [("nagle", 2), ("healthy", 1)]
    assert triage[1]["trace"].startswith("c")


def test_parameters_are_values_and_never_sql(trace):
    count = "select count(*) from packets where interface = "
    assert trace.sql(f"{count}?", ["vif1.0"])[0].to_pylist() == [408]
    assert trace.sql(f"{count}$name", {"name": "' or '' = '"})[0].to_pylist() == [0]
    with pytest.raises(tracekit.TracekitError, match="name"):
        trace.sql(f"{count}$name", {"other": 1})


def test_info_says_what_rows_and_columns_mean(trace, store):
    assert "a request and its reply" in run_tracekit("info", store).stdout
    screen = run_tracekit("info", store, "--columns", "--only", "exchanges").stdout
    assert "To the reply's first byte, in ns" in screen
    assert "tcp_seq" not in screen
    described = [row for row in printed("info", store, "--columns") if row["table"] == "waits"]
    assert [row["column"] for row in described] == trace.table("waits").column_names


def test_ready_queries_have_units_only_on_screen(store):
    header, row = run_tracekit("query", "latency", store).stdout.splitlines()
    assert header.split()[-3:] == ["p50", "p99", "longest"]
    assert row.endswith("30.3 ms")
    assert round(printed("query", "latency", store)[0]["longest_ns"] / 1e6, 1) == 30.3
    assert " kB" in run_tracekit("query", "talkers", store).stdout
    assert run_tracekit("query", "select 1000 as a_ns", store).stdout.split() == ["a_ns", "1000"]
