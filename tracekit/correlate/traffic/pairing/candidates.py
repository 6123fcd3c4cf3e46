"""What the pairing of each protocol produces, and what it remembers about clients and services."""

from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from tracekit.columns.arrow import Array, Int64s, Mask
from tracekit.columns.groups import distinct_by_hash, find, hashed
from tracekit.columns.intervals import SECOND
from tracekit.columns.rows import NO_ROWS, NONE, Rows
from tracekit.correlate.traffic.packets import Content

# A request that has waited this long is taken to be unanswered. Proxies commonly give up then.
LONGEST_WAIT = 60 * SECOND

# IANA's system ports, and the start of Linux's range for clients.
_WELL_KNOWN_PORTS, _FIRST_EPHEMERAL_PORT = 1024, 32768
# 2 MB of keys.
_MOST_REMEMBERED = 1 << 18


class PairedBy(IntEnum):
    """The values of `exchanges.protocol`."""

    ICMP = 0
    DNS = 1
    UDP = 2
    TCP = 3


@dataclass(frozen=True)
class Candidates(Rows):
    """Requests, with their replies or `NONE`, as rows of the journeys."""

    first_request: Int64s
    last_request: Int64s
    first_reply: Int64s
    last_reply: Int64s
    protocol: Array
    # It is known to be a request, rather than one of a stream of messages that expect no reply.
    is_request: Mask
    # Later packets could still change it.
    is_open: Mask
    # The id that it was given in an earlier window, or `NONE`.
    id: Int64s
    # Of a parsed request: the number of its endpoint, and 1 if it failed. Otherwise `NONE`.
    endpoint: Array
    error: Array

    @classmethod
    def unparsed(cls, *columns: Array) -> "Candidates":
        """Take all the fields up to `id`."""
        unknown = np.full(len(columns[0]), NONE, np.int16)
        return cls(*columns, unknown, unknown)  # type: ignore[call-arg]


@dataclass(frozen=True)
class Pairing:
    """The journey `members[i]` carries a part of the candidate `owners[i]`."""

    candidates: Candidates
    members: Int64s
    owners: Int64s
    # How many requests were left out because their replies cannot be told apart.
    doubtful_count: int
    # Journeys that open candidates refer to, beside their four ends.
    pinned: Int64s = field(default_factory=NO_ROWS.copy)


class _Recent:
    """The latest keys of a bounded set."""

    def __init__(self) -> None:
        self._keys: Array = np.empty(0, np.uint64)

    def add(self, keys: Array) -> None:
        newest_first = np.concatenate([keys[::-1], self._keys])
        self._keys = newest_first[distinct_by_hash(newest_first)[1][:_MOST_REMEMBERED]]

    def holds(self, keys: Array) -> Mask:
        return find(keys, self._keys) >= 0


class Roles:
    """Who asks and who answers, remembered from window to window."""

    def __init__(self) -> None:
        self._clients, self._services = _Recent(), _Recent()

    def client_flows(self, openers: Content, evidence: Array) -> Array:
        """Choose the flow that asks, in each of some conversations.

        `openers` are their first packets. `evidence` is positive if the opener's sender is known to
        be the client, and negative if it is known not to be. A capture can start with a reply.
        """
        flows, src, dst = openers.flow, openers.src_port, openers.dst_port
        clues = [
            evidence,
            self._clients.holds(flows).astype(np.int8) - self._clients.holds(flows ^ 1),
            (dst < _WELL_KNOWN_PORTS).astype(np.int8) - (src < _WELL_KNOWN_PORTS),
            (src >= _FIRST_EPHEMERAL_PORT).astype(np.int8) - (dst >= _FIRST_EPHEMERAL_PORT),
        ]
        opener_answers = np.select([clue != 0 for clue in clues], clues, 1) < 0
        clients: Array = flows ^ opener_answers
        self._clients.add(clients)
        return clients

    def answering(self, services: Array, has_answered: Mask) -> Mask:
        """Tell which of some services are known to answer, given which of them just did."""
        self._services.add(services[has_answered])
        return self._services.holds(services)


def service_keys(content: Content, from_client: Mask) -> Array:
    """Name the server's address and port, whichever side sent each packet."""
    address = np.where(from_client, content.dst, content.src)
    return hashed(address, np.where(from_client, content.dst_port, content.src_port))
