# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
"""Follow threads from one scheduler event to the next."""

import numpy as np

from libc.stdint cimport int8_t, int32_t

cpdef enum Step:
    RUN
    QUEUE
    WAIT
    WAKE
    GAP

cpdef enum End:
    OPEN = -1
    IGNORED = -2


def follow(const int8_t[::1] steps, const int32_t[::1] threads, const int32_t[::1] cpus):
    cdef Py_ssize_t row, other, count = steps.shape[0]
    if threads.shape[0] != count or cpus.shape[0] != count or np.min(threads, initial=0) < 0:
        raise ValueError("every step needs a thread and a CPU")
    results = np.full(count, OPEN, np.int32), np.full(count, OPEN, np.int32)
    cdef int32_t[::1] ended_by = results[0], followed_by = results[1]
    cdef int32_t[::1] of_thread = np.full(np.max(threads, initial=0) + 1, -1, np.int32)
    cdef int32_t[::1] of_cpu = np.full(np.max(cpus, initial=0) + 1, -1, np.int32)
    cdef int32_t before, cpu
    with nogil:
        for row in range(count):
            cpu = cpus[row]
            if steps[row] == GAP:
                ended_by[row] = IGNORED
                for other in range(of_thread.shape[0]):
                    before = of_thread[other]
                    if before >= 0 and ended_by[before] == OPEN:
                        if steps[before] != RUN or cpus[before] == cpu or cpu < 0:
                            ended_by[before] = row
                continue
            before = of_thread[threads[row]]
            if before >= 0:
                if ended_by[before] == OPEN:
                    if steps[row] == WAKE and steps[before] != WAIT:
                        ended_by[row] = IGNORED
                        continue
                    ended_by[before] = row
                followed_by[before] = row
            of_thread[threads[row]] = row
            if steps[row] == RUN and cpu >= 0:
                if of_cpu[cpu] >= 0 and ended_by[of_cpu[cpu]] == OPEN:
                    ended_by[of_cpu[cpu]] = row
                of_cpu[cpu] = row
    return results
