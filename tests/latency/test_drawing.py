"""Exchanges, hops, waits and findings in the real Perfetto importer."""

from collections import Counter
from itertools import pairwise

import pytest

import tracekit
from tests.support.environment import SAMPLES
from tests.support.perfetto import open_trace

ARROWS = """
    select extract_arg(a.arg_set_id, '{key}exchange'), a.name, b.name, b.ts - a.ts - a.dur
    from flow join slice a on a.id = slice_out join slice b on b.id = slice_in
    where a.category = 'hop' and extract_arg(a.arg_set_id, '{key}exchange') is not null"""


@pytest.fixture(scope="module")
def sample():
    return tracekit.load(SAMPLES)


def durations(processor, category):
    query = f"select dur from slice where category = '{category}'"
    return sorted(dur for (dur,) in processor.tuples(query))


def column(trace, query):
    return sorted(trace.sql(query)[0].to_pylist())


def step(hop):
    return "inside web" if hop["kind"] == "turn" else f"{hop['from_point']} → {hop['to_point']}"


@pytest.mark.parametrize(("suffix", "key"), [("pftrace", "debug."), ("json", "args.")])
def test_each_hop_is_a_slice_with_an_arrow_to_the_next(sample, tmp_path, suffix, key):
    sample.write(path := tmp_path / f"sample.{suffix}")
    expected = Counter(
        (hop["exchange"], step(hop), step(following), 0)
        for hop, following in pairwise(sample.table("hops").to_pylist())
        if hop["exchange"] and hop["exchange"] == following["exchange"]
    )
    long_waits = "from waits where dur >= 1e5 and kind not in ('running', 'unexplained', 'network')"
    with open_trace(path) as processor:
        assert processor.complaints() == {}
        assert Counter(processor.tuples(ARROWS.format(key=key))) == expected
        assert durations(processor, "exchange") == column(sample, "select dur from exchanges")
        assert durations(processor, "hop") == column(sample, "select dur from hops")
        assert durations(processor, "wait") == column(sample, f"select dur {long_waits}")
        assert durations(processor, "finding") == column(sample, "select dur from _finding_cases")


def test_slowest_keeps_an_exchange_with_its_explanation_beside_the_vcpu(sample, tmp_path):
    tracekit.load(SAMPLES, slowest=1).write(path := tmp_path / "slowest.pftrace")
    with open_trace(path) as processor:
        assert processor.complaints() == {}
        assert durations(processor, "exchange")[-1:] == column(
            sample, "select max(dur) from exchanges"
        )
        assert len(durations(processor, "exchange")) <= 3
        long = processor.tuples(
            "select t.name, s.name from slice s join track t on t.id = s.track_id join track g on "
            "g.id = t.parent_id where g.name = 'web (domain 1)' and s.dur > 29e6"
        )
    assert {
        ("vCPU 0", "runnable"),
        ("Journeys", "vif1.0 → web/eth0"),
        ("Packets waiting", "vCPU waits for pCPU 1, held by hog"),
    } < set(long)
    assert "waited out hog's 30 ms slice" in dict(long)["Finding: slice_wait"]


def test_a_guest_that_recorded_nothing_gets_its_waits_and_one_point_no_hops(tmp_path):
    only = ["dom0/vif*", "dom0/xentrace*"]
    tracekit.load(SAMPLES, only=only, skip=["findings"]).write(path := tmp_path / "dom0.pftrace")
    with open_trace(path) as processor:
        groups = processor.tuples(
            "select distinct s.category, g.name from slice s join track t on t.id = s.track_id "
            "join track g on g.id = t.parent_id where s.category in ('hop', 'wait', 'finding')"
        )
    assert groups == [("wait", "web (domain 1)")]
