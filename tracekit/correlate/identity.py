"""What makes two sightings one packet. Clocks and journeys match apart, but by these same rules."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, Int64s, is_valid, to_numpy
from tracekit.columns.groups import distinct_values
from tracekit.columns.strings import map_to_ids
from tracekit.model.tables import Tables

ETHERNET_BYTES = 14
# The usual names of devices that carry bare IP packets.
_LAYER_3 = re.compile(r"(tun|wg|ppp|tailscale|tunl|sit|ipip|vti|xfrm)\d")

_MULTICAST = re.compile(r"ff..:|2(2[4-9]|3\d|55)\.")
_LINK_LOCAL_MULTICAST = re.compile(r"ff.[12]:|224\.0\.0\.")


def is_group(address: str, has_sent: bool) -> bool:
    """Tell whether packets to an address go to many hosts.

    No capture states its netmask, so x.y.z.255 counts as a broadcast unless it sends packets.
    """
    return bool(_MULTICAST.match(address)) or (address.endswith(".255") and not has_sent)


def is_link_wide(address: str, has_sent: bool) -> bool:
    """Tell whether packets to an address go to all the hosts of one link, and no further."""
    is_local = bool(_LINK_LOCAL_MULTICAST.match(address)) or address.endswith(".255")
    return is_local and is_group(address, has_sent)


def innermost(
    packets: pa.RecordBatch, name: str, read: Callable[[pa.Array], Array] = to_numpy
) -> Array:
    """Read a column of `packets` from the header inside any tunnel, which every point sees."""
    if packets["inner_src"].null_count == len(packets):
        return read(packets[name])
    inner = read(packets[f"inner_{name}"])
    return np.where(is_valid(packets["inner_src"]), inner, read(packets[name]))


def endpoint(address: Array, port: Array) -> Int64s:
    """Join an address's number and a port, which may be `NONE`, into one number."""
    joined: Int64s = address.astype(np.int64) << 20 | port + 1
    return joined


class LinkHeaders:
    """The bytes of link header that a source's tracepoints count in a packet that is sent.

    A received packet's length has none. `net_dev_start_xmit` states the header. Where that was
    not recorded, the device's name has to tell.
    """

    def __init__(self, tables: Tables, source: str) -> None:
        self._stated: dict[str | None, Counter[int]] = defaultdict(Counter)
        for batch in tables.batches("_net_events", ["device", "link_len"], source):
            rows, values = distinct_values(batch.drop_null(), batch.schema.names)
            for (device, length), count in zip(values, np.bincount(rows).tolist(), strict=True):
                self._stated[device][length] += count

    def of(self, devices: pa.Array) -> Array:
        return map_to_ids(self._length, devices)

    def _length(self, device: str | None) -> int:
        if stated := self._stated.get(device):
            return stated.most_common(1)[0][0]
        return 0 if _LAYER_3.match(device or "") else ETHERNET_BYTES
