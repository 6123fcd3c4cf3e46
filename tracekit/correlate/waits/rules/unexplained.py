"""All the time that is left, with the reason why the captures do not explain it."""

import numpy as np

from tracekit.columns.rows import NONE
from tracekit.correlate.scheduling import State
from tracekit.correlate.waits.parts import KIND, REASON, Claim, Context, Labels, Parts, first_true
from tracekit.correlate.waits.segments import Certainty

NEEDS = ("hops",)


def claim(parts: Parts, context: Context) -> Claim:
    if not len(context.segments):
        return Claim(parts, {"kind": KIND["unexplained"], "reason": REASON["not_recorded"]})
    scheduling, segment = context.scheduling, context.segments[parts.segment]
    vcpu, is_sure = scheduling.vcpus[parts.vcpu], segment.certainty == Certainty.SURE
    is_lost = (vcpu.state == State.LOST) | (scheduling.threads.state[parts.thread] == State.LOST)
    # That clears the hypervisor's scheduler, but does not say that the vCPU worked on this packet.
    had_cpu = is_sure & (vcpu.state == State.RUNNING)
    labels: Labels = {
        "kind": KIND["unexplained"],
        "reason": first_true(
            context.why_no_state[segment.machine],
            (is_lost, REASON["lost"]),
            (~is_sure, REASON["in_transit"]),
            (had_cpu, REASON["vcpu_running"]),
            (segment.machine == NONE, REASON["beyond_captures"]),
        ),
        "machine": np.where(is_sure, segment.machine, NONE),
        "vcpu": np.where(had_cpu, vcpu.vcpu, NONE),
    }
    return Claim(parts, labels)
