"""`--exchange` and `--connection`."""

import json

import pytest

import tracekit
from tests.support.command import run_tracekit
from tests.support.environment import SAMPLES
from tests.support.journeys import column


@pytest.mark.parametrize("is_stored", [False, True])
def test_an_exchange_keeps_its_traffic_and_all_else_of_its_time(store, is_stored):
    (whole,) = tracekit.load(store).sql("from exchanges order by dur desc limit 1").to_pylist()
    trace = tracekit.load(store if is_stored else SAMPLES, exchange=whole["exchange"])
    assert trace.table("exchanges").to_pylist() == [whole]
    assert column(trace, "select sum(dur) from waits") == [whole["dur"]]
    assert column(trace, "select count(*) from packets group by source") == [2, 2, 2]
    assert len(trace.table("journeys")) == 2
    (kept,) = column(trace, "select max(ts + dur) - min(ts) from vcpu_states")
    assert kept == whole["dur"] + 10_000_000


def test_a_connection_keeps_its_rows_in_every_capture(store):
    (connection,) = column(tracekit.load(store), "select distinct connection from exchanges")
    trace = tracekit.load(store, connection=connection)
    assert column(trace, "select count(*) from packets group by source") == [402] * 3
    assert len(trace.table("connections")) == 3
    assert len(trace.table("exchanges")) == 201
    assert len(tracekit.load(store, connection=connection, slowest=1).table("packets")) < 40


def test_latency_still_tells_an_exchange_s_story(store):
    assert "Exchange 7:" in run_tracekit("latency", store, "--exchange", 7).stdout
    printed = run_tracekit("query", "from exchanges", store, "--exchange", 7, "--format", "json")
    assert [row["exchange"] for row in json.loads(printed.stdout)] == [7]


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        (["--exchange", 999], "there is no exchange 999; they run from 1 to 201"),
        (["--connection", 999], "there is no connection 999"),
        (["--exchange", 1, "--connection", 1], "leave out --connection"),
        (["--exchange", 200, "--end", "1ms"], "leave nothing"),
    ],
)
def test_a_selection_of_nothing_is_refused(store, flags, why):
    assert why in run_tracekit("info", store, *flags, status=2).stderr
