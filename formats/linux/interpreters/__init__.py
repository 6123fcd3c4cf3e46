"""The interpreters of tracepoints. Each window of hits goes through them in this order."""

from tracekit.formats.linux.interpreters import (
    block,
    functions,
    kvm,
    migrations,
    net_events,
    slices,
    thread_states,
)
from tracekit.formats.linux.recording import Interpreter

INTERPRETERS: tuple[type[Interpreter], ...] = (
    net_events.NetEvents,
    thread_states.ThreadStates,
    migrations.Migrations,
    slices.Interrupts,
    slices.Softirqs,
    slices.SystemCalls,
    functions.FunctionCalls,
    block.BlockRequests,
    kvm.Guests,
)
