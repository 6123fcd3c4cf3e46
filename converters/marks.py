"""What is remarkable about a packet of a TCP connection, in a word or two."""

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import labels, to_numpy
from tracekit.model.catalog.network import Mark

COLUMNS = ("_marks", "tcp_window", "tcp_flags", "inner_tcp_flags")
# These cost time. The other marks only tell a packet from a retransmission.
TROUBLES = ("Retransmission", "Zero window", "Reset")

_FIN, _SYN, _RST = 1, 2, 4


def mark_names(packets: pa.RecordBatch) -> pa.DictionaryArray:
    """Name the first mark that fits each packet. Most have none."""
    marks, inner = to_numpy(packets["_marks"], 0), to_numpy(packets["inner_tcp_flags"])
    flags = np.where(inner < 0, to_numpy(packets["tcp_flags"], 0), inner)
    fits = {
        "Mirror port's copy": marks & int(Mark.MIRRORED) != 0,
        "Reset": flags & _RST != 0,
        "Zero window": (to_numpy(packets["tcp_window"]) == 0) & (flags & (_FIN | _SYN) == 0),
        "Keep-alive or window probe": marks & int(Mark.PROBE) != 0,
        "Retransmission": marks & int(Mark.RESENT) != 0,
        "Out of order": marks & int(Mark.REORDERED) != 0,
    }
    return labels(np.select(list(fits.values()), range(len(fits)), -1), list(fits))
