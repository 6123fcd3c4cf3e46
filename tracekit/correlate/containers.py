"""Tying containers to their addresses and veth devices, by the packets that their threads read.

A reader is certain, whereas a packet may be sent or received in any thread's context.
"""

from collections import Counter, defaultdict
from typing import Any

import pyarrow as pa

from tracekit.model.tables import DerivedSink, Tables
from tracekit.model.topology import Topology, container_name

# The host's end of a container's cable, as Docker, Podman, Calico, Cilium and the clouds name it.
_HOST_END = "(veth|cali|lxc|eni|azv|gke).*"
_BRIDGE = "(docker|cni|podman|br).*"
# The hop before a read crosses the veth, unless it leads into the host's own bridge.
_READS = f"""
with reads as (
    select journey, hop, _to_machine as machine, _to_tid as tid
    from hops join points on point = to_point where layer = 'socket'
), crossings as (
    select distinct journey, hop + 1 as hop, coalesce(near._device, near.interface) as device
    from hops join points near on near.point = from_point join points far on far.point = to_point
    where regexp_full_match(coalesce(near._device, near.interface), '{_HOST_END}')
        and not regexp_full_match(coalesce(far._device, far.interface), '{_HOST_END}|{_BRIDGE}')
)
select machine, cgroup, dst as address, device, count(*) as reads
from reads join journeys using (journey)
    join (select distinct machine, tid, cgroup from _threads) using (machine, tid)
    left join crossings using (journey, hop)
where cgroup is not null group by all
"""

Key = tuple[str, str]


def derive_containers(tables: Tables, sink: DerivedSink) -> None:
    if not (containers := Topology(tables).containers):
        return
    reads = tables.sql(_READS).to_pylist() if tables.has_rows("_net_events") else []
    keys = sorted(containers)
    columns = {"machine": [key[0] for key in keys]}
    columns["container"] = [containers[key].label for key in keys]
    sink.emit(
        "_containers",
        {name: pa.array(values, pa.string()) for name, values in columns.items()}
        | {
            name: pa.array(map(_ties(reads, column).get, keys), pa.string())
            for name, column in (("addresses", "address"), ("devices", "device"))
        },
    )


def _ties(reads: list[dict[str, Any]], column: str) -> dict[Key, str]:
    """List each container's values. A pod's containers share theirs; a stray match is no tie."""
    counts: dict[Key, Counter[str]] = defaultdict(Counter)
    totals: Counter[Key] = Counter()
    for row in reads:
        if row[column]:
            counts[row["machine"], container_name(row["cgroup"])][row[column]] += row["reads"]
            totals[row["machine"], row[column]] += row["reads"]
    return {
        key: " ".join(
            value
            for value, count in own.most_common()
            if 2 * count >= min(own.total(), totals[key[0], value])
        )
        for key, own in counts.items()
    }
