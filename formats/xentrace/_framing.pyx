# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
"""Find a file's whole records, and merge the CPUs' streams of them by time."""

import numpy as np

cimport cython
from libc.stdint cimport int16_t, int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy

cdef enum:
    # More than any record and the header after it. Also the slack that `Merger` copies into.
    MARGIN = 64
    # More than any payload. Copying a constant size takes two moves instead of a call.
    COPY = 32

LOOKAHEAD, PAYLOAD_ROOM = MARGIN, COPY

cdef struct Framing:
    uint32_t window_mark, event_mask, class_bits, words_mask, timed_bit, lost, padding
    int64_t window_size, cpu_at, length_at, header_size, time_size, word_size, words_shift


cdef inline uint32_t word_at(const uint8_t *at) noexcept nogil:
    return at[0] | at[1] << 8 | at[2] << 16 | <uint32_t>at[3] << 24


cdef inline int64_t time_at(const uint8_t *at) noexcept nogil:
    return <int64_t>(word_at(at) | <uint64_t>word_at(at + sizeof(uint32_t)) << 32)


cdef inline int64_t payload_at(const Framing *f, uint32_t header) noexcept nogil:
    return f.header_size + (f.time_size if header & f.timed_bit else 0)


cdef inline int64_t payload_size(const Framing *f, uint32_t header) noexcept nogil:
    return f.word_size * (header >> f.words_shift & f.words_mask)


cdef inline bint has_one_class(const Framing *f, uint32_t header) noexcept nogil:
    cdef uint32_t classes = header & f.class_bits
    return classes != 0 and classes & (classes - 1) == 0


@cython.final
cdef class Numbering:
    cdef int32_t[::1] slots  # Open addressing; -1 is free. Never more than half full.
    cdef uint32_t[::1] stored
    cdef int32_t count

    def __init__(self, int limit):
        self.slots = np.full(2 << (<object>limit - 1).bit_length(), -1, np.int32)
        self.stored = np.empty(limit, np.uint32)

    def keys(self):
        return np.asarray(self.stored)[: self.count]

    def number(self, const uint32_t[::1] keys, const uint8_t[::1] wanted):
        if wanted.shape[0] != keys.shape[0]:
            raise ValueError("keys and wanted differ in length")
        result = np.empty(keys.shape[0], np.int32)
        cdef int32_t[::1] numbers = result
        cdef Py_ssize_t row
        with nogil:
            for row in range(keys.shape[0]):
                numbers[row] = self.find(keys[row]) if wanted[row] else -1
        return result

    cdef inline int32_t find(self, uint32_t key) noexcept nogil:
        cdef uint64_t mask = self.slots.shape[0] - 1
        cdef uint64_t slot = key * <uint64_t>0x9E3779B97F4A7C15 >> 40 & mask
        while self.slots[slot] >= 0 and self.stored[self.slots[slot]] != key:
            slot = (slot + 1) & mask
        if self.slots[slot] < 0 and self.count < self.stored.shape[0]:
            self.stored[self.count] = key
            self.slots[slot] = self.count
            self.count += 1
        return self.slots[slot]


cdef struct Window:
    int64_t cpu, start, stop, declared_stop, time_before, first_time

cdef struct Loss:
    int64_t cpu, payload_at, time_before, time

cdef struct Stray:
    int64_t at, time

cdef struct Cpu:
    int64_t windows, first, earlier, last, last_at, silence_from, silence_to

cdef struct Kind:
    uint32_t any_bits, largest_half


cdef object records_of(fields, Py_ssize_t count, kind=np.int64):
    return np.empty(count, [(name, kind) for name in fields])


@cython.final
cdef class Scanner:
    cdef Framing f
    cdef int64_t stray_cycles, window_count, loss_count, stray_count
    cdef bint inside
    cdef Window window
    cdef Window[::1] windows
    cdef Loss[::1] losses
    cdef Stray[::1] strays
    cdef Cpu[::1] cpu_view
    cdef Kind[::1] kind_view
    cdef readonly Numbering headers
    cdef readonly object cpus, kinds
    cdef readonly int64_t steps_back, windows_past_limit

    def __init__(self, Framing framing, int max_cpus, int max_kinds, int64_t stray_cycles):
        self.f = framing
        self.stray_cycles = stray_cycles
        self.headers = Numbering(max_kinds)
        self.kind_view = self.kinds = records_of(Kind(0, 0), max_kinds, np.uint32)
        self.cpu_view = self.cpus = records_of(Cpu(0, 0, 0, 0, 0, 0, 0), max_cpus)
        self.kinds[:] = 0
        self.cpus[:] = (0, -1, -1, -1, -1, -1, -1)

    def scan(self, const uint8_t[::1] data, int64_t base, bint is_last):
        cdef int64_t size = data.shape[0], at = 0
        cdef int64_t room = size // (self.f.header_size + self.f.time_size) + 2
        self.windows = windows = records_of(self.window, size // self.f.window_size + 2)
        self.losses = losses = records_of(Loss(0, 0, 0, 0), room)
        self.strays = strays = records_of(Stray(0, 0), room)
        self.window_count = self.loss_count = self.stray_count = 0
        with nogil:
            while at < (size if is_last else size - MARGIN):
                if not self.inside:
                    at += self.open_window(&data[at], size - at, base + at)
                    continue
                at += self.take_records(&data[at], size - at, 0 if is_last else MARGIN)
            if is_last and self.inside:
                self.close_window()
        found = windows[: self.window_count], losses[: self.loss_count], strays[: self.stray_count]
        return at, *[rows.copy() for rows in found]

    cdef int64_t open_window(self, const uint8_t *at, int64_t left, int64_t offset) noexcept nogil:
        """Enter the window that starts here, or else move on by one byte in search of one."""
        if left < self.f.window_size or word_at(at) != self.f.window_mark:
            return 1
        cdef int64_t cpu = word_at(at + self.f.cpu_at), start = offset + self.f.window_size
        cdef int64_t stop = start + word_at(at + self.f.length_at)
        if cpu >= self.cpu_view.shape[0]:
            self.windows_past_limit += 1
            return 1
        self.window = Window(cpu, start, start, stop, self.cpu_view[cpu].last, -1)
        self.inside = True
        return self.f.window_size

    cdef void close_window(self) noexcept nogil:
        self.windows[self.window_count] = self.window
        self.window_count += 1
        self.cpu_view[self.window.cpu].windows += 1
        self.inside = False

    cdef int64_t take_records(self, const uint8_t *data, int64_t size, int margin) noexcept nogil:
        """Note the window's records that start before the margin, and return their size."""
        # Copies, which the compiler can keep in registers.
        cdef Framing f = self.f
        cdef Window window = self.window
        cdef Cpu cpu = self.cpu_view[window.cpu]
        cdef int64_t step, at = 0
        cdef bint is_over = False
        while at < size - margin and not is_over:
            step = self.take_record(&f, &window, &cpu, data + at, size - at)
            at += step
            is_over = step == 0 or window.stop == window.declared_stop
        self.window, self.cpu_view[window.cpu] = window, cpu
        if is_over:
            self.close_window()
        return at

    cdef inline int64_t take_record(
        self, const Framing *f, Window *window, Cpu *cpu, const uint8_t *at, int64_t left
    ) noexcept nogil:
        """Note the record here and return its size, or return 0 if this is no whole record."""
        if left < f.header_size:
            return 0
        cdef uint32_t header = word_at(at)
        cdef int64_t payload = payload_at(f, header), size = payload + payload_size(f, header)
        cdef int64_t in_window = window.declared_stop - window.stop, time
        if size > left or size > in_window or header == f.window_mark or header == 0:
            return 0
        # An id outside Xen's scheme is believed only before a proper record or the window's end.
        if not has_one_class(f, header) and size != in_window:
            if size + f.header_size > left or not has_one_class(f, word_at(at + size)):
                return 0
        if header & f.timed_bit:
            time = time_at(at + f.header_size)
            if time < 0:
                return 0
            if header == f.lost:
                self.losses[self.loss_count] = Loss(window.cpu, window.stop + payload, cpu.last, time)
                self.loss_count += 1
            self.note_time(window, cpu, time)
        self.note_kind(header, word_at(at + payload) if size > payload else 0)
        window.stop += size
        return size

    cdef inline void note_kind(self, uint32_t header, uint32_t first_word) noexcept nogil:
        cdef int32_t number = self.headers.find(header)
        cdef Kind *kind
        if number >= 0:
            kind = &self.kind_view[number]
            kind.any_bits |= first_word
            kind.largest_half = max(kind.largest_half, first_word & 0xFFFF)

    cdef inline void note_time(self, Window *window, Cpu *cpu, int64_t time) noexcept nogil:
        if time < cpu.last or cpu.last < cpu.earlier:
            self.note_disorder(cpu, time)
        if cpu.earlier < 0:
            cpu.first = time if cpu.last < 0 else cpu.last
        if cpu.windows < 2 and cpu.last >= 0 and (cpu.windows == 0 or window.first_time < 0):
            if time - cpu.last > cpu.silence_to - cpu.silence_from:
                cpu.silence_from, cpu.silence_to = cpu.last, time
        if window.first_time < 0:
            window.first_time = time
        cpu.earlier, cpu.last = cpu.last, time
        cpu.last_at = window.stop + self.f.header_size

    cdef inline void note_disorder(self, Cpu *cpu, int64_t time) noexcept nogil:
        """Judge the previous time: it is stray if it lies far from two neighbours that agree."""
        cdef int64_t distance = max(cpu.last - time, cpu.earlier - cpu.last)
        if cpu.earlier <= time and distance > self.stray_cycles:
            if cpu.last < cpu.earlier:
                self.steps_back -= 1
            if cpu.silence_to == cpu.last:
                cpu.silence_from = cpu.silence_to = -1
            cpu.last = cpu.earlier if cpu.earlier >= 0 else time
            self.strays[self.stray_count] = Stray(cpu.last_at, cpu.last)
            self.stray_count += 1
        elif time < cpu.last:
            self.steps_back += 1


cdef struct Stream:
    int64_t at, stop, time, cpu, drained


@cython.final
cdef class Merger:
    cdef Framing f
    cdef Numbering headers
    cdef uint8_t[:, ::1] buffers
    cdef Stream[::1] streams
    cdef int32_t[::1] heap  # Streams, by the time last read from each and then by number.
    cdef int32_t live

    def __init__(self, Framing framing, Numbering headers not None, cpus, int64_t buffer_bytes):
        self.f = framing
        self.headers = headers
        self.live = len(cpus)
        self.buffers = np.zeros((self.live, buffer_bytes + 2 * MARGIN), np.uint8)
        self.heap = np.arange(self.live, dtype=np.int32)
        self.streams = records_of(Stream(0, 0, 0, 0, 0), self.live)
        self.streams.base[:] = [(0, 0, -1, cpu, False) for cpu in cpus]

    def refill(self, read_into):
        cdef int32_t index = self.heap[0]
        cdef Stream *stream = &self.streams[index]
        cdef int64_t kept = stream.stop - stream.at
        buffer = np.asarray(self.buffers[index])[: self.buffers.shape[1] - MARGIN]
        buffer[:kept] = buffer[stream.at : stream.stop]
        stream.at, stream.stop = 0, kept + len(buffer[kept:][: read_into(index, buffer[kept:])])
        stream.drained = stream.stop < len(buffer)

    @property
    def finished(self):
        return self.live == 0

    def merge(
        self, int64_t[::1] times, int16_t[::1] cpus, uint32_t[::1] headers, int32_t[::1] kinds,
        int64_t[::1] starts, uint8_t[::1] payloads, Py_ssize_t row,
    ):
        # A copy, which the compiler knows that no output overwrites.
        cdef Framing framing = self.f
        cdef const Framing *f = &framing
        cdef Py_ssize_t rows = min(
            times.shape[0], cpus.shape[0], headers.shape[0], kinds.shape[0], starts.shape[0] - 1
        )
        if not 0 <= row <= rows or not 0 <= starts[row] <= payloads.shape[0] - COPY * (rows - row):
            raise ValueError("the rows do not fit the output")
        cdef Stream *stream
        cdef const uint8_t *at
        cdef uint32_t header
        cdef int64_t payload, size, left
        cdef int32_t index
        with nogil:
            while self.live and row < rows:
                index = self.heap[0]
                stream = &self.streams[index]
                left = stream.stop - stream.at
                if left < MARGIN and not stream.drained:
                    break
                at = &self.buffers[index, stream.at]
                header = word_at(at)
                payload, size = payload_at(f, header), payload_size(f, header)
                if payload + size > left:
                    self.live -= 1
                    self.sink_top(self.heap[self.live])
                    continue
                if header & f.timed_bit:
                    stream.time = time_at(at + f.header_size)
                    if self.sink_top(index):
                        continue
                stream.at += payload + size
                if header & f.event_mask != f.padding:
                    times[row], cpus[row], headers[row] = stream.time, stream.cpu, header
                    kinds[row] = self.headers.find(header)
                    memcpy(&payloads[starts[row]], at + payload, COPY)
                    starts[row + 1] = starts[row] + size
                    row += 1
        return row

    cdef inline bint precedes(self, int32_t one, int32_t other) noexcept nogil:
        cdef int64_t time = self.streams[one].time, other_time = self.streams[other].time
        return time < other_time or (time == other_time and one < other)

    cdef inline bint sink_top(self, int32_t index) noexcept nogil:
        """Put a stream at the top of the heap, let it sink, and tell whether it did."""
        cdef int32_t place = 0, child = 1
        while child < self.live:
            if child + 1 < self.live and self.precedes(self.heap[child + 1], self.heap[child]):
                child += 1
            if not self.precedes(self.heap[child], index):
                break
            self.heap[place] = self.heap[child]
            place, child = child, 2 * child + 1
        self.heap[place] = index
        return place != 0
