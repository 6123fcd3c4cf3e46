"""The tracepoints that a packet passes, under names that do not depend on the kernel."""

from collections.abc import Mapping

import numpy as np

from tracekit.columns.arrow import null_if_negative, nullable
from tracekit.formats.linux.hits import Hits
from tracekit.formats.linux.recording import Interpreter
from tracekit.model.reading import Values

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


class NetEvents(Interpreter):
    """Fills `_net_events`."""

    tracepoints = tuple(_KINDS)

    def add(self, window: Mapping[str, Hits]) -> None:
        for name, hits in window.items():
            if "skbaddr" in hits.fields:
                self._emit(_KINDS[name], hits)

    def _emit(self, kind: str, hits: Hits) -> None:
        buffers = hits.integers("skbaddr")
        columns: dict[str, Values] = {
            "raw_ts": null_if_negative(hits.rows["time"]),
            "kind": kind,
            "device": hits.text("name"),
            "len": null_if_negative(hits.integers("len")),
            "link_len": null_if_negative(hits.integers("network_offset")),
            "buffer": nullable(buffers.view(np.uint64), buffers != -1),
            "cpu": null_if_negative(hits.rows["cpu"]),
            "tid": null_if_negative(hits.rows["tid"]),
        }
        if kind == "free":
            columns["location"] = self.recording.functions(hits, "location")
            columns["reason"] = hits.symbolic("reason")
        self.recording.sink.emit("_net_events", columns)
