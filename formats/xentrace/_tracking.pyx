# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
"""Follow what each vCPU and physical CPU is doing, through records in time order."""

import numpy as np

cimport cython
from libc.stdint cimport int16_t, int32_t, int64_t, uint8_t, uint32_t

cpdef enum Action:
    NOTHING, CHANGE, CONTINUE, IDLE, SWITCH, EXIT, ENTRY, GAP_START, GAP_END, RESUME, CPU_END

cdef enum:
    UNSEEN = -1
    RUNNING, RUNNABLE, BLOCKED, OFFLINE, LOST

cdef struct Interruption:
    int64_t due, time, action, cpu, vcpu

cdef struct Interval:
    int64_t start, end
    int32_t vcpu, cpu, state, prev_state, counted

cdef struct Exit:
    int64_t start, end, vcpu, cpu, reason

cdef struct Vcpu:
    int64_t state, prev_state, since, cpu, counted
    # Skew can put a record ahead of its cause. `ahead` awaits the cause of a run that has begun.
    # A change that came early waits in `early_*` until the run ends.
    int64_t ahead, early_old, early_new, early_time

cdef struct Cpu:
    # `current` has the open running interval. `owner` is whose records these are, idle included.
    # `known_since` is the first time, until some record says what runs here.
    int64_t current, owner, known_since, resumed

INTERVAL = np.dtype(
    [("start", "i8"), ("end", "i8")]
    + [(name, "i4") for name in ("vcpu", "cpu", "state", "prev_state", "counted")],
    align=True,
)


cdef object unset(fields, Py_ssize_t count):
    return np.full(count * len(fields), -1, np.int64).view([(name, "i8") for name in fields])


@cython.final
cdef class Tracker:
    cdef Vcpu[::1] vcpus
    cdef Cpu[::1] cpus
    cdef Exit[::1] open_exits  # One for each vCPU, then one for each CPU's unknown guest.
    cdef const Interruption[::1] interruptions
    cdef Interval[::1] intervals
    cdef Exit[::1] exits
    cdef int64_t interval_count, exit_count, next_interruption, vcpu_count
    cdef int64_t now, start, open_gaps, last_gap
    cdef readonly int64_t conflicts, skew

    def __init__(self, int max_vcpus, first_times, interruptions):
        self.vcpus = unset(Vcpu(0, 0, 0, 0, 0, 0, 0, 0, 0), max_vcpus)
        self.cpus = cpus = unset(Cpu(0, 0, 0, 0), len(first_times))
        self.open_exits = unset(Exit(0, 0, 0, 0, 0), max_vcpus + len(first_times))
        cpus["known_since"] = first_times
        self.interruptions = interruptions
        self.start = self.now = self.last_gap = -1

    def follow(
        self, const int64_t[::1] times, const int16_t[::1] cpus, const uint8_t[::1] actions,
        const int32_t[::1] vcpus, const uint32_t[::1] values,
    ):
        cdef Py_ssize_t row, rows = times.shape[0]
        if not rows == cpus.shape[0] == actions.shape[0] == vcpus.shape[0] == values.shape[0]:
            raise ValueError("the columns differ in length")
        result = np.empty(rows, np.int32)
        cdef int32_t[::1] owners = result
        self.make_room(np.count_nonzero(actions))
        with nogil:
            for row in range(rows):
                self.interrupt(times[row])
                if self.start < 0:
                    self.start = times[row]
                if actions[row]:
                    self.apply(actions[row], times[row], cpus[row], vcpus[row], values[row])
                owners[row] = self.cpus[cpus[row]].owner if self.is_cpu(cpus[row]) else -1
        return result, *self.closed()

    def finish(self, int64_t last_time):
        cdef int64_t number
        cdef Vcpu *vcpu
        self.make_room(0)
        self.interrupt(np.iinfo(np.int64).max)
        for number in range(self.open_exits.shape[0]):
            self.close_exit(number, -1)
        for number in range(self.vcpu_count):
            vcpu = &self.vcpus[number]
            if vcpu.state == LOST:
                self.close(number, self.last_gap, -1)
            elif vcpu.state != UNSEEN:
                vcpu.counted = False
                self.close(number, last_time, vcpu.cpu if vcpu.state == RUNNING else -1)
        return self.closed()

    cdef make_room(self, int64_t actions):
        """Each interval or exit that closes is open now, or is opened by one of these steps."""
        cdef int64_t steps = actions + self.interruptions.shape[0] - self.next_interruption
        self.intervals = np.empty(4 * steps + 2 * self.vcpu_count + 1, INTERVAL)
        self.exits = np.empty(steps + self.open_exits.shape[0], self.open_exits.base.dtype)
        self.interval_count = self.exit_count = 0

    cdef closed(self):
        return self.intervals.base[: self.interval_count], self.exits.base[: self.exit_count]

    cdef inline bint is_cpu(self, int64_t cpu) noexcept nogil:
        return 0 <= cpu < self.cpus.shape[0]

    cdef inline void interrupt(self, int64_t time) noexcept nogil:
        cdef const Interruption *step
        while self.next_interruption < self.interruptions.shape[0]:
            step = &self.interruptions[self.next_interruption]
            if step.due > time:
                break
            self.apply(step.action, step.time, step.cpu, step.vcpu, 0)
            self.next_interruption += 1

    cdef void apply(
        self, int64_t action, int64_t time, int64_t cpu, int64_t number, uint32_t value
    ) noexcept nogil:
        if not self.is_cpu(cpu) or number >= self.vcpus.shape[0]:
            return
        self.now = max(self.now, time)
        self.vcpu_count = max(self.vcpu_count, number + 1)
        if action == EXIT or action == ENTRY:
            self.cross(cpu, action == EXIT, value)
        elif action == GAP_START:
            self.start_gap(cpu)
        elif action == GAP_END:
            self.open_gaps -= 1
        elif action == CPU_END:
            self.vacate(cpu, -1)
        elif action == SWITCH:
            self.set_owner(cpu, number)
        elif action == IDLE:
            self.displace(cpu, number)
        elif number < 0:
            return
        elif action == CHANGE:
            self.change(number, cpu, value >> 2 & 3, value & 3)
        elif action == CONTINUE:
            self.carry_on(number, cpu)
        elif action == RESUME:
            self.run(number, cpu)
            self.cpus[cpu].resumed = True

    cdef void change(self, int64_t number, int64_t cpu, int old, int new) noexcept nogil:
        cdef Vcpu *vcpu = &self.vcpus[number]
        if vcpu.state == UNSEEN:
            self.meet(vcpu, cpu, old)
        elif vcpu.state == LOST:
            if new != RUNNING:
                return
        elif vcpu.state != old or (old == RUNNING and vcpu.cpu != cpu):
            if not self.accepts_conflict(vcpu, old, new):
                return
        if new == RUNNING:
            self.run(number, cpu)
            return
        # While another CPU is losing records, a vCPU that leaves this one could be running there.
        if vcpu.state == RUNNING and vcpu.counted and self.open_gaps:
            self.lose(number)
            return
        self.enter(number, new, -1)
        if vcpu.early_old == new:
            self.skew = max(self.skew, self.now - vcpu.early_time)
            self.enter(number, vcpu.early_new, -1)
        vcpu.ahead, vcpu.early_old = False, UNSEEN

    cdef bint accepts_conflict(self, Vcpu *vcpu, int old, int new) noexcept nogil:
        """Tell whether to apply a change from a state that the vCPU is not in."""
        self.conflicts += vcpu.counted
        if new == RUNNING:
            vcpu.ahead = True
            return True
        if vcpu.state != RUNNING:
            return vcpu.state != new
        if vcpu.ahead:
            vcpu.ahead = False
            self.skew = max(self.skew, self.now - vcpu.since)
        elif old != RUNNING:
            vcpu.early_old, vcpu.early_new, vcpu.early_time = old, new, self.now
        return False

    cdef void meet(self, Vcpu *vcpu, int64_t cpu, int state) noexcept nogil:
        """A vCPU's first record tells the state that it has been in since the capture began."""
        vcpu.state, vcpu.cpu, vcpu.since = state, cpu, self.now
        vcpu.counted = vcpu.ahead = False
        if state != RUNNING:
            if self.last_gap < 0:
                vcpu.since = self.start
        elif self.cpus[cpu].known_since >= 0:
            vcpu.since = min(self.now, self.cpus[cpu].known_since)
            self.cpus[cpu].known_since = -1

    cdef void carry_on(self, int64_t number, int64_t cpu) noexcept nogil:
        cdef Vcpu *vcpu = &self.vcpus[number]
        if vcpu.state == UNSEEN:
            self.meet(vcpu, cpu, RUNNING)
            self.displace(cpu, number)
            self.cpus[cpu].current, vcpu.counted = number, True
        elif self.cpus[cpu].current != number:
            self.conflicts += vcpu.counted if vcpu.state != LOST else 0
            self.run(number, cpu)

    cdef void run(self, int64_t number, int64_t cpu) noexcept nogil:
        cdef Vcpu *vcpu = &self.vcpus[number]
        if vcpu.state == UNSEEN:
            vcpu.ahead = False
        self.enter(number, RUNNING, cpu)
        self.displace(cpu, number)
        self.cpus[cpu].current, vcpu.cpu, vcpu.counted = number, cpu, True

    cdef void displace(self, int64_t cpu, int64_t owner) noexcept nogil:
        """Hand a CPU over. Only a vCPU named by a lost-record event may leave without a record."""
        self.conflicts += self.cpus[cpu].current >= 0 and self.cpus[cpu].resumed != True
        self.vacate(cpu, owner)

    cdef void vacate(self, int64_t cpu, int64_t owner) noexcept nogil:
        if self.cpus[cpu].current >= 0:
            self.lose(self.cpus[cpu].current)
        self.cpus[cpu].known_since, self.cpus[cpu].resumed = -1, False
        self.set_owner(cpu, owner)

    cdef void set_owner(self, int64_t cpu, int64_t owner) noexcept nogil:
        self.close_exit(self.vcpus.shape[0] + cpu, -1)
        self.cpus[cpu].owner = owner

    cdef void start_gap(self, int64_t cpu) noexcept nogil:
        """Any vCPU that is not running elsewhere could run on this CPU unseen."""
        cdef int64_t number
        self.vacate(cpu, -1)
        for number in range(self.vcpu_count):
            if self.vcpus[number].state == UNSEEN:
                self.close_exit(number, -1)
            elif self.vcpus[number].state != RUNNING and self.vcpus[number].state != LOST:
                self.lose(number)
        self.open_gaps += 1
        self.last_gap = self.now

    cdef void lose(self, int64_t number) noexcept nogil:
        cdef Vcpu *vcpu = &self.vcpus[number]
        self.enter(number, LOST, -1)
        self.close_exit(number, -1)
        vcpu.counted, vcpu.ahead, vcpu.early_old = True, False, UNSEEN

    cdef void enter(self, int64_t number, int64_t state, int64_t next_cpu) noexcept nogil:
        cdef Vcpu *vcpu = &self.vcpus[number]
        if vcpu.state == RUNNING:
            self.close(number, self.now, vcpu.cpu)
            if self.cpus[vcpu.cpu].current == number:
                self.cpus[vcpu.cpu].current = -1
            if self.cpus[vcpu.cpu].owner == number:
                self.cpus[vcpu.cpu].owner = -1
        elif vcpu.state != UNSEEN:
            self.close(number, self.now, next_cpu if vcpu.state == RUNNABLE else -1)
        vcpu.prev_state, vcpu.state, vcpu.since = vcpu.state, state, self.now

    cdef void close(self, int64_t number, int64_t end, int64_t cpu) noexcept nogil:
        cdef Vcpu *vcpu = &self.vcpus[number]
        if 0 <= vcpu.since < end and self.interval_count < self.intervals.shape[0]:
            self.intervals[self.interval_count] = Interval(
                vcpu.since, end, number, cpu, vcpu.state, vcpu.prev_state, vcpu.counted
            )
            self.interval_count += 1

    cdef void cross(self, int64_t cpu, bint is_exit, uint32_t reason) noexcept nogil:
        cdef int64_t owner = self.cpus[cpu].owner
        cdef int64_t place = owner if owner >= 0 else self.vcpus.shape[0] + cpu
        self.close_exit(place, -1 if is_exit else self.now)
        if is_exit:
            self.open_exits[place] = Exit(self.now, -1, owner, cpu, reason)

    cdef inline void close_exit(self, int64_t place, int64_t end) noexcept nogil:
        if self.open_exits[place].start >= 0 and self.exit_count < self.exits.shape[0]:
            self.open_exits[place].end = end
            self.exits[self.exit_count] = self.open_exits[place]
            self.exit_count += 1
            self.open_exits[place].start = -1
