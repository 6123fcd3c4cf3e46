"""The columns of a decoded chunk that describe each packet's innermost IP layer."""

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, Int64s, contiguous, to_numpy
from tracekit.formats.pcap.decoding import Decoded
from tracekit.formats.pcap.requests.rows import Route


def innermost(decoded: Decoded, name: str) -> Array:
    """Return a numeric column, or the codes of a column of addresses. Unknown is -1."""
    outer = _numbers(decoded, name)
    if "inner_src" not in decoded.columns:
        return outer
    return np.where(_numbers(decoded, "inner_src") >= 0, _numbers(decoded, f"inner_{name}"), outer)


def routes(decoded: Decoded, rows: Int64s) -> list[Route]:
    # All address columns of a chunk share one dictionary.
    names = contiguous(decoded.columns["src"]).dictionary
    src, dst, src_port, dst_port = (innermost(decoded, name)[rows] for name in Route._fields)
    addresses = (names.take(codes).to_pylist() for codes in (src, dst))
    return list(map(Route, *addresses, src_port.tolist(), dst_port.tolist()))


def _numbers(decoded: Decoded, name: str) -> Array:
    column = decoded.columns.get(name)
    if column is None:
        return np.full(len(decoded.frames), -1)
    return to_numpy(column.indices if isinstance(column, pa.DictionaryArray) else column)
