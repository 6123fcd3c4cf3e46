"""Encoding the packets of a trace."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TracePacket

from tracekit.converters.protobuf.columns import Fields, Repeated, Value, encode

# Encodes part of the trace. It shares nothing that changes, so any thread may run it.
Job = Callable[[], list[memoryview]]

STATE_CLEARED: int = TracePacket.SEQ_INCREMENTAL_STATE_CLEARED


def packets(packet: Value, rows: int = 1) -> memoryview:
    """Encode a packet, or a list of packets, for each row."""
    return encode(Trace, {"packet": packet}, rows)


def interned(count: int, fields: Fields) -> Repeated:
    """Make a table for `InternedData`. Row `i` gets the id `i + 1`, because 0 means none."""
    return Repeated.in_one_row(count, {"iid": np.arange(1, count + 1), **fields})


def interned_text(field: str, strings: pa.Array) -> Repeated:
    return interned(len(strings), {field: strings})
