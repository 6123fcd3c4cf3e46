"""The TCP connections that matter: the verdicts' worst, the troubled, and then the largest."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tracekit.analysis.latency.verdicts import Verdict
from tracekit.model.tables import Tables

_MOST_LISTED = 8
# Each capture has a row for a connection, so more are read than listed.
_MOST_READ = 200

_CONNECTIONS = f"""
select connection, src, src_port, dst, dst_port, server_name, outcome, dur, rtt_ns, dns_dur,
       connect_dur, tls_dur, retransmissions, zero_windows, client_bytes + server_bytes as bytes,
       turn is not null as is_worst
from connections left join worst using (connection) where protocol = 'TCP'
order by turn, coalesce(outcome in ('refused', 'unanswered', 'reset'), false)::int
         + retransmissions + zero_windows desc, bytes desc, connection
limit {_MOST_READ}
"""


def connections_that_matter(tables: Tables, verdicts: Sequence[Verdict]) -> list[dict[str, Any]]:
    if not tables.has_rows("connections"):
        return []
    worst = [each.connection for each in verdicts if each.lost and each.connection]
    ids = np.array(worst[: _MOST_LISTED // 2], np.int64)
    wanted = pa.table({"connection": ids, "turn": np.arange(len(ids))})
    found: dict[tuple[object, ...], dict[str, Any]] = {}
    for row in tables.sql(_CONNECTIONS, worst=wanted).to_pylist():
        found.setdefault((row["src"], row["src_port"], row["dst"], row["dst_port"]), row)
    return list(found.values())[:_MOST_LISTED]
