"""Which VLANs and tunnels are one network, so that they share a value of `_segment`."""

from dataclasses import replace

import numpy as np

from tracekit.columns.arrow import Array, Int64s
from tracekit.columns.groups import distinct_by_hash, find, hashed
from tracekit.formats.pcap import limits
from tracekit.formats.pcap.decoding import Decoded
from tracekit.formats.pcap.protocols.transport import ACK, SYN


class Networks:
    """Ids tell networks apart until a connection shows up under two of them.

    That happens where a mirror port tags one direction only, where a tunnel's id depends on the
    sender, and where a capture holds a packet both before and after it is routed or wrapped.
    """

    def __init__(self) -> None:
        # Each id that was joined to another, with the one that stands for them all.
        self._joined: dict[int, int] = {}

    def label(self, decoded: Decoded) -> Decoded:
        """Replace the ids in a chunk's `_segment` with their networks'."""
        ids = decoded.columns["_segment"]
        if not isinstance(ids, np.ndarray):
            return decoded
        networks = self._networks_of(ids)
        if (networks != networks[0]).any():
            for one, other in _links(decoded, networks):
                self._join(self._root(one), self._root(other))
            networks = self._networks_of(networks)
        return replace(decoded, columns={**decoded.columns, "_segment": networks})

    def _join(self, one: int, other: int) -> None:
        if one != other and len(self._joined) < limits.MAX_JOINED_NETWORKS:
            self._joined[max(one, other)] = min(one, other)

    def _root(self, network: int) -> int:
        root = network
        while root in self._joined:
            root = self._joined[root]
        while network != root:
            self._joined[network], network = root, self._joined[network]
        return root

    def _networks_of(self, ids: Int64s) -> Int64s:
        if not self._joined:
            return ids
        groups, firsts = distinct_by_hash(ids)
        return np.array([self._root(each) for each in ids[firsts].tolist()], np.int64)[groups]


def _links(decoded: Decoded, networks: Int64s) -> set[tuple[int, int]]:
    """Return the pairs of networks that hold a packet and its copy, or it and its answer."""
    src, dst = (
        hashed(decoded.innermost(end).copy(), decoded.innermost(f"{end}_port").copy())
        for end in ("src", "dst")
    )
    seq, ack, flags, length, ip_id = (
        decoded.innermost(name).astype(np.int64)
        for name in ("tcp_seq", "tcp_ack", "tcp_flags", "payload_len", "ip_id")
    )
    is_tcp, dns_id = flags >= 0, decoded.numbers("_dns_id")
    is_reply = decoded.numbers("_dns_reply") > 0
    length += flags & SYN != 0
    # A TCP segment is answered by the number after its last byte, and a DNS query by its id.
    asks = np.flatnonzero(np.where(is_tcp, length > 0, (dns_id >= 0) & ~is_reply))
    answers = np.flatnonzero(np.where(is_tcp, flags & ACK != 0, (dns_id >= 0) & is_reply))
    asked = hashed(src, dst, np.where(is_tcp, (seq + length) & 0xFFFFFFFF, dns_id))[asks]
    answered = hashed(dst, src, np.where(is_tcp, ack, dns_id))[answers]
    at_home = find(hashed(answered, networks[answers]), hashed(asked, networks[asks])) >= 0
    content = decoded.numbers("_fingerprint")[asks].view(np.int64)
    copies = hashed(asked, ack[asks], ip_id[asks], content)
    has_content = content != -1
    has_content &= ~is_tcp[asks] | (flags[asks] & SYN == 0)

    def pairs(rows: Int64s, keys: Array, among: Array) -> set[tuple[int, int]]:
        found = find(keys, among)
        ones, others = networks[rows[found >= 0]], networks[asks[found[found >= 0]]]
        differ = ones != others
        return set(zip(ones[differ].tolist(), others[differ].tolist(), strict=True))

    return pairs(answers[~at_home], answered[~at_home], asked) | pairs(
        asks[has_content], copies[has_content], copies
    )
