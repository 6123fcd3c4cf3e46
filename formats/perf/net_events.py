"""The tracepoints that a packet passes, under names that do not depend on the kernel."""

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import null_if_negative, nullable
from tracekit.columns.strings import name_values
from tracekit.formats.perf.print_format import value_names
from tracekit.formats.perf.stacks import Stacks
from tracekit.formats.perf.tracepoints import Hits
from tracekit.model.reading import Sink, Values

_KINDS = {
    "net:net_dev_queue": "queue",
    "net:net_dev_start_xmit": "transmit",
    "net:net_dev_xmit": "transmitted",
    "net:netif_rx": "backlog",
    "net:netif_receive_skb": "receive",
    "skb:skb_copy_datagram_iovec": "copy",
    "skb:consume_skb": "consume",
    "skb:kfree_skb": "free",
}


def emit_net_events(hits: Hits, stacks: Stacks, sink: Sink) -> None:
    """Emit the hits to `_net_events`, if they are of a tracepoint that belongs there."""
    kind = _KINDS.get(hits.tracepoint.name)
    if kind is None or "skbaddr" not in hits.fields:
        return
    buffers = hits.integers("skbaddr")
    columns: dict[str, Values] = {
        "raw_ts": null_if_negative(hits.rows["time"]),
        "kind": kind,
        "device": hits.text("name"),
        "len": null_if_negative(hits.integers("len")),
        "buffer": nullable(buffers.view(np.uint64), buffers != -1),
        "cpu": null_if_negative(hits.rows["cpu"]),
        "tid": null_if_negative(hits.rows["tid"]),
    }
    if kind == "free":
        locations = hits.integers("location").view(np.uint64)
        columns["location"] = stacks.kernel_symbols(locations, hits.rows["time"])
        columns["reason"] = _reasons(hits) if "reason" in hits.fields else None
    sink.emit("_net_events", columns)


def _reasons(hits: Hits) -> pa.DictionaryArray:
    names = value_names(hits.tracepoint.print_format, "reason")
    return name_values(hits.integers("reason"), lambda reason: names.get(reason, str(reason)))
