# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
"""One pass in time order that gives each call the request which it was made for."""

import numpy as np

from libc.stdint cimport int64_t, uint64_t

cdef enum:
    # Only so many of a server's open requests are tried, the latest ones. It bounds the work.
    MOST_CANDIDATES = 256


def choose_parents(
    const int64_t[::1] start,
    const int64_t[::1] end,
    const int64_t[::1] service,
    const int64_t[::1] server,
    const int64_t[::1] client,
    const int64_t[::1] read,
    const int64_t[::1] replier,
    const int64_t[::1] sender,
    const int64_t[::1] server_process,
    const int64_t[::1] client_process,
):
    cdef int64_t count = len(start), keys = max(np.max(server, initial=0), np.max(client, initial=0))
    parents, evidence = np.full(count, -1, np.int64), np.zeros(count, np.int64)
    cdef int64_t[::1] parent = parents, strength = evidence
    # Each server's open requests are a list, from the latest to the earliest.
    cdef int64_t[::1] latest = np.full(keys + 1, -1, np.int64), earlier = np.empty(count, np.int64)
    cdef int64_t[::1] ready = np.array(read)
    # A bit for each service that a request has called. Past 64 services, some share one.
    cdef uint64_t[::1] called = np.zeros(count, np.uint64)
    cdef int64_t call, row, tried, rank, best, rivals, tie
    cdef int64_t *link
    cdef uint64_t bit
    with nogil:
        for call in range(count):
            bit = (<uint64_t>1) << (service[call] & 63)
            best, rivals, tried = -1, 0, 0
            link = &latest[client[call]] if client[call] >= 0 else NULL
            while link != NULL and link[0] >= 0 and tried < MOST_CANDIDATES:
                row = link[0]
                if end[row] < start[call]:
                    link[0] = earlier[row]
                    continue
                link = &earlier[row]
                tried += 1
                if end[row] < end[call] or service[row] == service[call]:
                    continue
                if sender[call] >= 0 and sender[call] == replier[row]:
                    tie = 2
                elif client_process[call] < 0 or server_process[row] < 0:
                    tie = 1
                else:
                    tie = client_process[call] == server_process[row]
                rank = 4 * tie + 2 * (ready[row] <= start[call]) + (called[row] & bit == 0)
                if best < 0 or rank >> 1 > best >> 1:
                    rivals = 0
                elif rank >> 1 == best >> 1:
                    rivals += 1
                if rank >= best:
                    best, parent[call] = rank, row
            if best >= 0:
                row = parent[call]
                ready[row] = max(ready[row], end[call])
                called[row] |= bit
                strength[call] = 0 if rivals or tried == MOST_CANDIDATES else best >> 2
            if server[call] >= 0:
                earlier[call], latest[server[call]] = latest[server[call]], call
    return parents, evidence
