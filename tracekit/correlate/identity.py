"""What makes two sightings one packet. Clocks and journeys match apart, but by these same rules."""

import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, Int64s, is_valid, to_numpy

# A transmit tracepoint logs a length that includes the link's header; a receive one does not.
ETHERNET_BYTES = 14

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
