"""Which frames of a call stack say something to a reader, and how to write them on one line."""

import posixpath
import re
from collections.abc import Sequence
from typing import NamedTuple

# SQL for the stack with which each thread left its CPU. The event must have sampled every switch.
SWITCH_STACKS = """
select source, machine, tid, ts, stack from samples semi join (
    select source, event from samples
    where regexp_matches(event, '^(sched:sched_switch|context-switches|cs)\\b')
    group by all having max(period) = 1
) using (source, event)
"""
# Every thread leaves its CPU through these, so `/proc/PID/wchan` skips them too.
SCHEDULER = (
    r"^_*((io_|preempt_|rt_mutex_)?schedule(_\w+)?|cond_resched\w*|context_switch|"
    r"finish_task_switch|\w*(trace|traceiter)_sched_switch)(\.|$)"
)
_SYSTEM_CALL = re.compile(r"(?:__(?:(?:x64|ia32|arm64|riscv|s390x|do|se)_)?|k)sys_(\w+)")
_KERNEL = re.compile(r"\[(?!vdso|vsyscall)")
# The C and C++ runtimes do the work that a program asks of them.
_RUNTIME = re.compile(r"(^|/)(lib(c|m|pthread|stdc\+\+|gcc_s)|ld)([-.][^/]*)?\.so|^\[vdso")
_START = re.compile(
    r"__libc_start_|std::(thread::|_*invoke)|(_start|start_thread|_*clone3?|runtime\.goexit\S*)$"
)
_TEMPLATE = re.compile(r"<(?!…>)(?:[^<>]|<…>)+>")
# With the figures before it, a name this long fits a terminal of 120 columns.
_LONGEST_NAME = 64


class Frame(NamedTuple):
    module: str | None
    symbol: str | None

    @property
    def in_kernel(self) -> bool:
        return bool(_KERNEL.match(self.module or ""))

    @property
    def is_start(self) -> bool:
        """Tell whether it only starts a thread, and so lies under all that the thread does."""
        return bool(_START.match(self.symbol or ""))

    @property
    def in_program(self) -> bool:
        """Tell whether it is a program's own code, or that of a library other than the runtime."""
        if self.module is None:
            return bool(self.symbol) and not (self.is_start or self.name.startswith("__"))
        return not (self.in_kernel or self.is_start or _RUNTIME.search(self.module))

    @property
    def name(self) -> str:
        """Unresolved code is named after its module."""
        return self.symbol or f"[{posixpath.basename(self.module or 'unknown').strip('[]')}]"


def fitted(symbol: str) -> str:
    """Shorten a long name: first by its templates' arguments, then by its outer scopes."""
    while len(symbol) > _LONGEST_NAME and _TEMPLATE.search(symbol):
        symbol = _TEMPLATE.sub("<…>", symbol)
    return symbol if len(symbol) <= _LONGEST_NAME else "…" + symbol[1 - _LONGEST_NAME :]


def outline(frames: Sequence[Frame]) -> str:
    """Write a stack from its leaf, as in `futex_wait < futex() < take_lock < handle`.

    It keeps where the thread was, its system call, and the two innermost functions of the program.
    """
    frames = [frame for frame in frames if not re.search(SCHEDULER, frame.symbol or "")]
    # Beyond `main`, a chain of frame pointers leads anywhere.
    frames = frames[: next((at + 1 for at, f in enumerate(frames) if f.symbol == "main"), None)]
    calls = [_SYSTEM_CALL.fullmatch(frame.symbol or "") for frame in frames]
    names = [frame.name for frame, call in zip(frames[:1], calls, strict=False) if not call]
    names += [call.expand(r"\1()") for call in calls if call][-1:]
    names += [frame.name for frame in frames[1:] if frame.in_program and frame.symbol][:2]
    return " < ".join(map(fitted, dict.fromkeys(names)))
