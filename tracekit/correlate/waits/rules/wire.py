"""What packets alone say of the time that no recorded kernel explains: path, server or client."""

import numpy as np

from tracekit.columns.arrow import Mask, is_in, is_valid, to_numpy
from tracekit.columns.intervals import Timeline
from tracekit.columns.rows import NONE
from tracekit.columns.strings import map_to_ids
from tracekit.correlate.scheduling import State
from tracekit.correlate.waits.parts import KIND, REASON, Claim, Context, Parts, first_true
from tracekit.correlate.waits.segments import Certainty

NEEDS = ("exchanges",)

# Between these two ends of a guest's interface, a packet waits for a vCPU and not for a network.
_VIRTUAL_LAYERS = ("backend", "frontend")


def claim(parts: Parts, context: Context) -> Claim:
    hops = context.hops
    is_sent, is_on_path = (
        is_in(hops["kind"], "turn", "reply_rest", "request_rest"),
        _crosses(context),
    )
    # A kernel answers an echo at once, so a slow one is no server's work.
    is_sent &= ~is_in(hops["_protocol"], "ICMP")
    is_ours = (is_sent | is_on_path)[parts.hop] & _is_unrecorded(parts, context)
    parts = parts[is_ours]
    # A turn opens with the way to the server and back, which the handshake has measured.
    starts, path = to_numpy(hops["ts"]), to_numpy(hops["_path_ns"])
    parts, rows = parts.cut(Timeline(np.arange(len(hops)), starts, starts + path), parts.hop)
    is_network = (rows != NONE) | is_on_path[parts.hop]
    asks = is_in(hops["kind"], "request_rest")[parts.hop]
    is_undivided = (is_in(hops["kind"], "turn") & (path == NONE))[parts.hop]
    is_repeated = asks & is_in(hops["_protocol"], "DNS")[parts.hop]
    kind = first_true(
        KIND["server"],
        (is_network, KIND["network"]),
        (is_repeated, KIND["retransmission"]),
        (asks, KIND["client"]),
    )
    reason = first_true(
        NONE, (is_repeated, REASON["query_repeated"]), (is_undivided, REASON["undivided"])
    )
    return Claim(parts, {"kind": kind, "reason": reason})


def _crosses(context: Context) -> Mask:
    """Tell which hops of exchanges lead from one machine to another, on clocks that are tied."""
    hops, points = context.hops, context.index.tables.rows("points")
    crosses = is_in(hops["kind"], "request", "reply") & is_valid(hops["error_ns"])
    if crosses.any():
        number = context.index.topology.number
        crosses &= map_to_ids(number, hops["_from_machine"]) != map_to_ids(
            number, hops["_to_machine"]
        )
        virtual = [row["point"] for row in points if row["layer"] in _VIRTUAL_LAYERS]
        crosses &= ~(is_in(hops["from_point"], *virtual) & is_in(hops["to_point"], *virtual))
    return crosses


def _is_unrecorded(parts: Parts, context: Context) -> Mask:
    """Where a machine's scheduling was recorded, what it leaves open stays unexplained."""
    if not len(context.segments):
        return np.ones(len(parts), np.bool_)
    machine = context.segments.machine[parts.segment]
    unrecorded: Mask = (context.why_no_state[machine] == REASON["not_recorded"]) | (machine == NONE)
    # A KVM host sees its guest's whole turn. What it did not hold up itself is the server's.
    topology, tables = context.index.topology, context.index.tables
    seen = [n for n, name in enumerate(topology.sources) if tables.has_rows("thread_states", name)]
    is_opaque = ~np.isin(machine, topology.machine_of_source[seen])
    is_opaque |= context.segments.certainty[parts.segment] == Certainty.ARRIVING
    is_opaque &= context.scheduling.vcpus.state[parts.vcpu] != State.LOST
    unrecorded |= is_opaque & topology.is_on_kvm[machine] & context.segments.is_turn[parts.segment]
    return unrecorded
