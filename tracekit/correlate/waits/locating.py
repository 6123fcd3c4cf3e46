"""Find the thread and the vCPU on which each moment of a segment depended, and their states."""

import re
from dataclasses import replace

import numpy as np

from tracekit.columns.arrow import Int64s, Mask
from tracekit.columns.intervals import key_of
from tracekit.columns.rows import NONE
from tracekit.correlate.scheduling import PROMPT_NS, Intervals, State
from tracekit.correlate.waits.parts import Context, Parts
from tracekit.correlate.waits.segments import Certainty

# Kernel threads that wake a program on behalf of a device or a timer, as an interrupt would.
_KERNEL_WORKERS = re.compile(r"kworker/|ksoftirqd/|irq/|napi/|ktimers/|rcu")
# How many threads in a row are followed, each of which woke the one before. A lock's queue makes
# such a chain. It bounds the work.
_LONGEST_CHAIN = 64


def locate(context: Context) -> Parts:
    """Cut the segments wherever a state changes. The thread tells which vCPU to look at."""
    segments = context.segments
    parts = Parts.of(segments.start, segments.end, segments.hop)
    for step in (_with_thread, _with_wakers, _with_vcpu, _with_other_vcpu):
        parts = step(parts, context)
    # A thread only seems to run on while its vCPU's records are lost.
    is_lost = context.scheduling.vcpus.state[parts.vcpu] == State.LOST
    return replace(parts, thread=np.where(is_lost, NONE, parts.thread), whole=np.arange(len(parts)))


def sleeps_on_something_else(parts: Parts, context: Context) -> Mask:
    """A thread that falls asleep with the packet in its machine is not waiting for that packet."""
    threads = context.scheduling.threads
    fell_asleep: Mask = threads.start[parts.thread] > context.segments.start[parts.segment]
    return fell_asleep & (threads.state[parts.thread] >= State.BLOCKED)


def _with_thread(parts: Parts, context: Context) -> Parts:
    segments, threads = context.segments, context.scheduling.threads
    parts, rows = parts.cut(context.scheduling.by_thread, key_of(segments.machine, segments.tid))
    certainty = segments.certainty[parts.segment]
    is_idle = (certainty != Certainty.SURE) & (threads.state[rows] >= State.BLOCKED)
    too_early = threads.end[rows] < segments.end[parts.segment] - PROMPT_NS
    rows[is_idle | ((certainty == Certainty.ARRIVING) & too_early)] = NONE
    return replace(parts, thread=_if_aligned(parts, context, threads, rows))


def _with_wakers(parts: Parts, context: Context) -> Parts:
    """A thread that sleeps until another wakes it depends on that other, and so on.

    That leads from a pool's worker to the thread that hands out requests, from a lock's waiter to
    its holder, and from thread to thread in a runtime such as Go's.
    """
    scheduling, threads = context.scheduling, context.scheduling.threads
    wakers = np.where(threads.state == State.SLEEPING, scheduling.wakers, NONE)
    is_worker = np.append(scheduling.names.matching(_KERNEL_WORKERS), False)[threads.comm]
    is_useless = is_worker | np.isin(threads.state, (NONE, State.LOST))
    done, parts = [], replace(parts, waiter=parts.thread)
    for _ in range(_LONGEST_CHAIN):
        if not (is_woken := wakers[parts.thread] != NONE).any():
            break
        done.append(parts[~is_woken])
        parts, rows = parts[is_woken].cut(scheduling.by_thread, wakers[parts.thread[is_woken]])
        done.append(parts[is_useless[rows]])
        parts = replace(parts, thread=rows)[~is_useless[rows]]
    return Parts.joined([*done, parts])


def _with_vcpu(parts: Parts, context: Context) -> Parts:
    """A sleeping thread depends on the vCPU that will wake it."""
    segments, scheduling = context.segments, context.scheduling
    threads, vcpus = scheduling.threads, scheduling.vcpus
    asleep = threads.state[parts.thread] >= State.BLOCKED
    sleepers = np.where(asleep, key_of(threads.machine, threads.tid)[parts.thread], NONE)
    wakes = scheduling.by_thread.at(sleepers, threads.end[parts.thread])
    cpus = np.where(asleep, threads.waker_cpu[wakes], threads.cpu[parts.thread])
    cpus = np.where(cpus == NONE, segments.cpu[parts.segment], cpus)
    parts, rows = parts.cut(scheduling.by_vcpu, key_of(segments.machine[parts.segment], cpus))

    # Where it is unknown when the packet, or what its thread sleeps on, became ready, only the
    # wait that ended just before it moved on can have held it.
    sleeps_on = sleeps_on_something_else(parts, context)
    moved_on = np.where(sleeps_on, threads.end[parts.thread], segments.end[parts.segment])
    is_unsure = sleeps_on | (segments.certainty[parts.segment] == Certainty.ARRIVING)
    rows[is_unsure & (vcpus.end[rows] < moved_on - PROMPT_NS) & vcpus.is_held_up(rows)] = NONE
    return replace(parts, vcpu=_if_aligned(parts, context, vcpus, rows))


def _with_other_vcpu(parts: Parts, context: Context) -> Parts:
    """The other machine is to blame only if it had to run again before the packet moved on."""
    segments, vcpus = context.segments, context.scheduling.vcpus
    keys = key_of(segments.other, segments.other_cpu)[parts.segment]
    is_sure = segments.certainty[parts.segment] == Certainty.SURE
    is_busy = is_sure & (vcpus.state[parts.vcpu] == State.RUNNING)
    keys[vcpus.is_held_up(parts.vcpu) | is_busy] = NONE
    parts, rows = parts.cut(context.scheduling.by_vcpu, keys)
    rows = _if_aligned(parts, context, vcpus, rows)
    moved_on = segments.end[parts.segment] + context.clock_error(parts, vcpus.source[rows])
    is_blamed = vcpus.is_held_up(rows) & (vcpus.end[rows] <= moved_on)
    return replace(parts, vcpu=np.where(is_blamed, rows, parts.vcpu))


def _if_aligned(parts: Parts, context: Context, states: Intervals, rows: Int64s) -> Int64s:
    return np.where(context.clock_error(parts, states.source[rows]) == NONE, NONE, rows)
