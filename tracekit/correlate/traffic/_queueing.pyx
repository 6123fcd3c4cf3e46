# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
"""Pairing things that nothing but their order tells apart."""

import numpy as np

from libc.stdint cimport int64_t, uint8_t

cdef enum:
    ALONE = -1
    DOUBTFUL = -2
    BRACKETED = -3
    # A row left alone could be a block's member if it is within this many of the block's delays.
    REACH = 2


cdef struct Queue:
    const int64_t *times
    const uint8_t *leaves
    int64_t *partners
    int64_t start, end


cdef struct Block:
    int64_t end, last_entry, shortest, longest


cdef void bracket(Queue *queue, int64_t horizon, int64_t *stack) noexcept nogil:
    """Mark the rows that balance as brackets do. What is left alone can then shift no others."""
    cdef int64_t row, depth = 0
    for row in range(queue.start, queue.end):
        if not queue.leaves[row]:
            stack[depth] = row
            depth += 1
        elif depth and queue.times[row] - queue.times[stack[depth - 1]] <= horizon:
            depth -= 1
            queue.partners[row] = queue.partners[stack[depth]] = BRACKETED
        else:
            depth = 0


cdef Block pair_block(Queue *queue, int64_t start) noexcept nogil:
    """Pair the balanced rows from `start` on, first in, first out, until none is waiting."""
    cdef Block block = Block(start, start, -1, 0)
    cdef int64_t delay, oldest = start, waiting = 0
    while waiting or block.end == start:
        if queue.leaves[block.end]:
            while queue.leaves[oldest]:
                oldest += 1
            queue.partners[block.end], queue.partners[oldest] = oldest, block.end
            delay = queue.times[block.end] - queue.times[oldest]
            block.longest = max(block.longest, delay)
            block.shortest = delay if block.shortest < 0 else min(block.shortest, delay)
            block.last_entry = oldest
            oldest += 1
            waiting -= 1
        else:
            waiting += 1
        block.end += 1
    return block


cdef int64_t last_delay(Queue *queue) noexcept nogil:
    """Return the shortest delay in the last block."""
    cdef int64_t row = queue.start
    cdef Block block = Block(0, 0, 0, 0)
    while row < queue.end:
        if queue.partners[row] == ALONE:
            row += 1
        else:
            block = pair_block(queue, row)
            row = block.end
    return block.shortest


cdef bint doubt_rivals(Queue *queue, int64_t edge, int step, int64_t reach) noexcept nogil:
    """Mark the lone rows beside a block's edge that could take its place. Tell if any could."""
    cdef int64_t row = edge + step
    while (
        queue.start <= row < queue.end
        and queue.partners[row] == ALONE
        and queue.leaves[row] == queue.leaves[edge]
        and (queue.times[row] - queue.times[edge]) * step <= reach
    ):
        queue.partners[row] = DOUBTFUL
        row += step
    return row != edge + step


cdef void pair_queue(Queue *queue) noexcept nogil:
    cdef int64_t member, row = queue.start, doubted_entry = -1, usual = last_delay(queue)
    cdef Block block
    cdef bint doubtful
    while row < queue.end:
        if queue.partners[row] < 0:
            row += 1
            continue
        block = pair_block(queue, row)
        doubtful = doubt_rivals(queue, row, -1, max(REACH * block.longest, usual))
        doubtful |= doubt_rivals(queue, block.end - 1, 1, REACH * block.longest)
        # Doubt lasts until the queue has had its usual time to empty.
        doubtful |= doubted_entry >= 0 and queue.times[row] - queue.times[doubted_entry] <= usual
        if doubtful:
            for member in range(row, block.end):
                queue.partners[member] = DOUBTFUL
        else:
            usual = block.shortest
        doubted_entry = block.last_entry if doubtful else -1
        row = block.end


def pair_sorted(
    const int64_t[::1] groups, const int64_t[::1] times, const uint8_t[::1] leaves, int64_t horizon
):
    cdef Py_ssize_t rows = groups.shape[0]
    if not rows == times.shape[0] == leaves.shape[0]:
        raise ValueError("the columns differ in length")
    result = np.full(rows, ALONE, np.int64)
    cdef int64_t[::1] partners = result, stack = np.empty(rows, np.int64)
    cdef Queue queue = Queue(&times[0], &leaves[0], &partners[0], 0, 0)
    with nogil:
        while queue.end < rows:
            queue.start = queue.end
            while queue.end < rows and groups[queue.end] == groups[queue.start]:
                queue.end += 1
            bracket(&queue, horizon, &stack[0])
            pair_queue(&queue)
    return result
