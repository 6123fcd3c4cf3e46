"""Call chains that the kernel deferred, and recordings made inside a PID namespace."""

import struct
from collections import Counter

import tracekit
from tests.support.environment import unpacked
from tests.support.ftrace_files import SWITCH_FIELDS
from tests.support.perf_files import CONTEXT_KERNEL, KERNEL, PerfFile
from tests.support.perf_tables import columns, problems_of, stacks_of, tuples

USER_DEFERRED = 2**64 - 640


def test_deferred_chains_are_joined_to_their_samples():
    path = unpacked("deferred-chains") / "deferred.perf.data"
    data, at, samples, deferred = path.read_bytes(), 16, [], {}
    while at < len(data):
        kind, _, size = struct.unpack_from("<IHH", data, at)
        words = struct.unpack_from(f"<{size // 8 - 1}Q", data, at + 8)
        if kind == 9:
            samples.append(words[5:])
        elif kind == 22:
            deferred[words[0]] = words[2 : 2 + words[1]]
        at += size
    joined = [(*c[:-2], *deferred.get(c[-1], ())) if USER_DEFERRED in c else c for c in samples]
    trace = tracekit.load(path)
    frames = stacks_of(trace, "offset")
    assert len(deferred) > 100
    assert Counter(
        tuple(frames[stack]) for (stack,) in columns(trace, "samples", "stack")
    ) == Counter(tuple((entry,) for entry in chain if entry < 2**64 - 4095) for chain in joined)
    assert "perf_unknown_records" not in problems_of(trace)


def test_a_cookie_without_its_record_is_no_frame(tmp_path):
    file = PerfFile(">")
    for cookie in (1, 2):
        file.sample(cookie, chain=(CONTEXT_KERNEL, 0x10, USER_DEFERRED, cookie), mode=KERNEL)
    file.side_record(22, file.pack("4Q", 1, 2, 0x20, 0x30), 5)
    trace = tracekit.load(file.write(tmp_path / "perf.data"))
    assert list(stacks_of(trace, "offset").values()) == [[(0x10,), (0x20,), (0x30,)], [(0x10,)]]
    assert problems_of(trace)["perf_deferred_chains_missing"]["count"] == 1


def test_threads_have_the_ids_of_the_recorders_namespace(tmp_path):
    """The host's 4822 is 2 inside. Its 2 and 77 are outside, and so are logged as 0."""
    file, inside = PerfFile(), {4822: 2}
    switch = file.tracepoint("sched:sched_switch", SWITCH_FIELDS)
    waking = file.tracepoint("sched:sched_waking", [("pid_t pid", 8, 4, 1)])
    file.comm(0, 2, "app")
    file.sample(10, 0, event=waking, raw=file.pack("i", 4822), host_tid=77)
    for time, prev, following in ((20, 77, 4822), (30, 4822, 2), (40, 2, 0)):
        raw = file.pack("16siii16sii", b"", prev, 120, 1, b"", following, 120)
        file.sample(time, inside.get(prev, 0), event=switch, raw=raw, host_tid=prev)
    trace = tracekit.load(file.write(tmp_path / "perf.data"))
    assert tuples(
        trace,
        "select ts, pid, tid, state, waker_tid from thread_states "
        "where state like 'run%' order by ts",
    ) == [
        (10, 2, 2, "runnable", 77),
        (20, 2, 2, "running", None),
        (30, None, 2 + 2**22, "running", None),
    ]
    assert columns(trace, "perf.sched__sched_waking", "arg_pid") == [(4822,)]
    assert "perf_pid_namespace" in problems_of(trace)
