"""Devices that have no link header, whose tracepoints therefore log shorter packets."""

import tracekit
from tests.support.environment import unpacked
from tests.support.perf_tables import tuples


def test_packets_sent_on_a_tun_device_meet_their_tracepoints():
    trace = tracekit.load(unpacked("layer-3") / "tun")
    [(process,)] = tuples(trace, "select distinct tid from samples")
    turns = tuples(trace, "select _from_tid, _to_tid from hops where kind = 'turn'")
    assert turns == [(process, process)] * 100
