"""Real captures, beside xenalyze and the recorded truth."""

import gzip
import re
from collections import Counter, defaultdict
from functools import cache
from itertools import pairwise
from unittest.mock import Mock

import numpy as np
import pytest

import tracekit
from tests.support.environment import shared, shared_files
from tests.support.xentrace import IDLE, diagnostics, rows, truth_of, xenalyze
from tracekit.formats.binary.chunks import ByteFile
from tracekit.formats.xentrace.first_pass import scan
from tracekit.formats.xentrace.merging import merged_chunks

CORPUS = "corpus/xentrace/credit2-hvm.bin"
HVM = "captures/extras/xentrace-hvm/xentrace.bin"
LOST = "captures/extras/xentrace-lost/xentrace.bin"
LARGE = "captures/extras/xentrace-large/xentrace.bin.zst"
CREDIT = "captures/contended-credit/captures/dom0/xentrace.bin"
SAMPLE = "captures/sample/captures/dom0/xentrace.bin"
RECORDED = shared_files("captures/**/xentrace.bin")

PADDING = 0x1F002


@cache
def trace_of(name):
    return tracekit.load(shared(name))


def merged_records(name):
    """List each record's event, time, words and timed bit, as they leave the merge."""
    records = []
    with ByteFile(shared(name)) as file:
        for chunk in merged_chunks(file, scan(file, Mock())):
            words, bounds = chunk.payloads.view("<u4").tolist(), (chunk.starts // 4).tolist()
            payloads = [tuple(words[a:b]) for a, b in pairwise(bounds)]
            events = (chunk.headers & 0xFFFFFFF).tolist()
            timed = (chunk.headers >> 31).tolist()
            records += zip(events, chunk.times.tolist(), payloads, timed, strict=True)
    return records


def parsed(printed):
    return [
        (
            int(event, 16),
            int(time) if time.isdigit() else None,
            tuple(map(hexadecimal, words.split())),
        )
        for event, time, words in printed
    ]


def assert_same_records(name, expected):
    """xenalyze gives untimed records no time, and breaks ties between CPUs in another way."""
    ours = merged_records(name)
    assert Counter((e, t if timed else None, w) for e, t, w, timed in ours) == Counter(expected)
    events = rows(trace_of(name), "events", "code", "raw_ts")
    assert events == [(event, time) for event, time, _, _ in ours]
    assert [time for _, time in events] == sorted(time for _, time in events)
    assert rows(trace_of(name), "sources", "records") == [(len(expected),)]


@pytest.mark.parametrize("name", [HVM, LOST, CREDIT])
def test_records_equal_xenalyze(name):
    pattern = r"^\* +([0-9a-f]+) \d +(\d+|-) \[([ 0-9a-f]*)\]"
    printed = parsed(re.findall(pattern, xenalyze(name, "--dump-raw-process"), re.M))
    # xenalyze handles a lost-record event twice, the second time under an id of its own.
    expected = [record for record in printed if not PADDING <= record[0] <= 0x1FFFF]
    assert_same_records(name, expected)


def test_records_equal_the_corpus_answer():
    with gzip.open(shared(f"{CORPUS}.records.tsv.gz"), "rt") as file:
        lines = [line.rstrip("\n").split("\t") for line in file][1:]
    assert_same_records(CORPUS, [record for record in parsed(lines) if record[0] != PADDING])


def state_totals(summary):
    """Map each vCPU and state to a count and a mean, which xenalyze rounds down."""
    totals, domain, vcpu = {}, None, None
    for line in summary.splitlines():
        if found := re.match(r"\|-- Domain (\d+)", line):
            domain, vcpu = int(found[1]), None
        elif found := re.match(r"-- v(\d+)", line):
            vcpu = int(found[1])
        elif vcpu is not None and domain != IDLE:
            pattern = r" +(running|runnable|blocked|offline|lost): +(\d+) +\S+s +(\d+)"
            if found := re.match(pattern, line):
                totals[domain, vcpu, found[1]] = int(found[2]), int(found[3])
    return totals


@pytest.mark.parametrize("name", [*RECORDED, CORPUS, LARGE])
def test_state_totals_equal_xenalyze(name):
    trace = tracekit.load(shared(name)) if name == LARGE else trace_of(name)
    expected = state_totals(xenalyze(name, "--summary"))
    query = """select domain, vcpu, state, count(*), sum(_raw_end - raw_ts)::bigint
               from vcpu_states group by all"""
    ours = {(d, v, s): rest for d, v, s, *rest in map(dict.values, trace.sql(query).to_pylist())}
    assert ours.keys() == expected.keys()
    for key, (count, mean) in expected.items():
        assert ours[key][1] // count == mean, key
        # xenalyze splits these two at each decision to continue and at each further loss.
        assert key[2] in ("running", "lost") or ours[key][0] == count, key
    assert not diagnostics(trace).keys() - {"rate_estimated", "lost_records"}


@pytest.mark.parametrize("name", [LOST, CORPUS])
def test_runs_on_one_cpu_are_in_order_and_disjoint(name):
    query = "select cpu, raw_ts, _raw_end from vcpu_states where state = 'running'"
    ends = {}
    for cpu, start, end in map(dict.values, trace_of(name).sql(query).to_pylist()):
        assert ends.get(cpu, 0) <= start < end
        ends[cpu] = end
    assert len(ends) > 1


def hexadecimal(text):
    return int(text, 16)


def microseconds(text):
    """xenalyze prints the ns after the point without leading zeros."""
    whole, ns = text.split(".")
    return int(whole) * 1000 + int(ns)


SLOTS = {"d": (r"-?\d+", int), "x": ("[0-9a-f]+", hexadecimal), "s": (r"\w+", str)}
SLOTS["u"] = (r"\d+\.\d+", microseconds)
V = "d<domain:d>v<vcpu:d>"

# What xenalyze prints, with our fields in angle brackets. A vCPU before the event's name is the
# one that xenalyze takes to be running.
PRINTED = {
    CORPUS: {
        "runstate_change": f"runstate_change {V} <old_state:s>-><new_state:s>",
        "runstate_continue": f"runstate_continue {V}",
        "sched_switch": "prev d<prev_domain:d>v<prev_vcpu:d> next d<next_domain:d>v<next_vcpu:d>",
        "sched_switch_out": f"sched_switch prev {V}, run for <ran_ns:u>us",
        "sched_switch_in": f"sched_switch next {V}, was runnable for <waited_ns:u>us",
        "sched_switch_continue": f"sched_switch continue {V}, run for <ran_ns:u>us",
        "sched_wake": f"vcpu_wake {V}",
        "sched_sleep": f"vcpu_sleep {V}",
        "sched_block": f"vcpu_block {V}",
        "credit2_burn": f"burn_credits {V}, credit = <credit:d>, delta = <delta_ns:d>",
        "credit2_reset": f"{V}, credit_start = <credit_before:d>, credit_end = <credit_after:d>",
        "credit2_queue_position": f"runq_insert {V}, position <position:d>",
        "credit2_tickle": "runq_tickle cpu <arg_cpu:d>",
        "credit2_tickle_new": f"tickle_new {V}, processor = <arg_cpu:d>, credit = <credit:d>",
        "credit2_tickle_check": f"tickle_check {V}, credit = <credit:d>, score = <score:d>",
        "credit2_candidate": f"runq_candidate {V}, credit = <credit:d>",
        "credit2_candidate_check": f"runq_cand_check {V}",
        "credit2_schedule": "csched2:schedule cpu <arg_cpu:d>, rq# <queue:d>",
        "credit2_vcpu_load": rf"update_vcpu_load {V}, vcpu_load = \S+ \(<avg_load:d>",
        "credit2_queue_load": r"rq# <queue:d>, load = <load:d>, avgload = \S+ \(<avg_load:d>\), "
        r"b_avgload = \S+ \(<balance_avg_load:d>",
        "credit2_rate_limit": f"ratelimit, {V} run only <ran_ns:u>us",
        "vmexit": "vmexit exit_reason <reason_name:s> eip <ip:x>",
        "hvm_nested_page_fault": "npf gpa <address:x> q <qualification:x> mfn <mfn:x>",
        # xenalyze prints the next record's header as the data of a write that has none.
        "hvm_port_write": "io write port <address:x> ",
        "hvm_interrupt_window": r"intr_window vec <vector:d> src <origin:d>\(<origin_name:s>",
    },
    SAMPLE: {
        "runstate_change": f"runstate_change {V} <old_state:s>-><new_state:s>",
        "sched_switch": "prev d<prev_domain:d>v<prev_vcpu:d> next d<next_domain:d>v<next_vcpu:d>",
        "sched_switch_out": f"sched_switch prev {V}, run for <ran_ns:u>us",
        "sched_wake": f"vcpu_wake {V}",
        "sched_block": f"vcpu_block {V}",
        "credit_boost_start": f"csched: {V} boosted",
        "credit_schedule": "csched:schedule cpu <arg_cpu:d>",
    },
    HVM: {
        "vmexit": f"{V} vmexit exit_reason VMEXIT_<reason_name:s> eip <ip:x>",
        "hvm_msr_write": f"{V} msr_write addr <msr:x> val <value:x>",
        "hvm_hypercall": f"{V} vmcall <op:x> ",
        "hvm_inject_interrupt": "inj_virq vec <vector:d>",
        "hvm_hlt": r"hlt \[ <runnable:x>",
        "hvm_cpuid": r"cpuid \[ <leaf:x> <subleaf:x> <eax:x> <ebx:x> <ecx:x> <edx:x>",
    },
    CREDIT: {
        "credit_boost_start": f"csched: {V} boosted",
        "credit_account_start": f"acct_start {V}, active_vcpus <active_vcpus:d>",
        "credit_account_stop": f"acct_stop {V}, active_vcpus <active_vcpus:d>",
        "credit_pick_cpu": f"pick_cpu <arg_cpu:d> for {V}",
        "credit_tickle": "runq_tickle, cpu <arg_cpu:d>",
        "credit_schedule": "csched:schedule cpu <arg_cpu:d>",
        "credit_rate_limit": f"ratelimit, {V} run only <ran_ns:u>us",
    },
    LOST: {
        "lost_records": rf"lost_records count <count:d> {V} .* first_tsc <first_tsc:d>",
        "irq_handled": "irq_handled irq <irq:x> ",
        "pv_page_table_write": "ptwr l1e <pte:x> eip <ip:x> addr <address:x>",
        "pv_hypercall": r"v\d+ hypercall +<op:x> ",
        "pv_subcall": r"v\d+  hypercall +<op:x> \(<op_name:s>",
    },
}


@pytest.mark.parametrize("name", PRINTED)
def test_fields_equal_xenalyze(name):
    dump = xenalyze(name, "--dump-all")
    for event, template in PRINTED[name].items():
        slots = re.findall(r"<(\w+):(\w)>", template)
        pattern = re.sub(r"<\w+:(\w)>", lambda slot: f"({SLOTS[slot[1]][0]})", template)
        expected = Counter(
            tuple(SLOTS[kind][1](text) for (_, kind), text in zip(slots, m.groups(), strict=True))
            for m in re.finditer(pattern, dump)
        )
        ours = Counter(rows(trace_of(name), f"xen.{event}", *(field for field, _ in slots)))
        assert expected, event
        assert ours == expected, event


def test_hypercall_arguments_equal_xenalyze():
    dump = xenalyze(LOST, "--dump-all")
    calls = rows(trace_of(LOST), "xen.pv_hypercall", "op_name", "arg0", "arg1")
    counts = Counter(map(int, re.findall(r"\d hypercall +\w+ \(multicall\) (\d+) calls", dump)))
    assert Counter(count for op, _, count in calls if op == "multicall") == counts
    blocks = len(re.findall(r"\(sched_op\) block", dump))
    assert calls.count(("sched_op", 1, None)) == blocks > 0


@pytest.mark.parametrize("name", [HVM, CORPUS])
def test_vm_exit_slices_equal_xenalyze(name):
    pattern = r"(d\d+v\d+) vmexit exit_reason (?:VMEXIT_)?(\w+)"
    # Domain 32768 is xenalyze's name for a vCPU that it does not know yet.
    printed = re.findall(pattern, xenalyze(name, "--dump-all"))
    expected = Counter(("pCPU" if "d32768" in vcpu else vcpu, reason) for vcpu, reason in printed)
    slices = rows(trace_of(name), "slices", "category", "track", "name")
    exits = [(track.split()[0], reason) for kind, track, reason in slices if kind == "vmexit"]
    assert Counter(exits) == expected


def test_vm_exit_durations_equal_xenalyze_when_the_vcpu_keeps_its_cpu():
    count, mean = re.search(
        r"VMEXIT_CPUID +(\d+) .* (\d+) cyc", xenalyze(HVM, "--summary")
    ).groups()
    query = "select _raw_end - raw_ts as cycles from slices where name = 'CPUID'"
    cycles = trace_of(HVM).sql(query)["cycles"].to_numpy()
    assert (len(cycles), cycles.sum() // len(cycles)) == (int(count), int(mean))


def test_irq_slices_equal_xenalyze():
    printed = re.findall(r"irq_handled irq (\w+) (\d+)", xenalyze(LOST, "--dump-all"))
    query = "select name, _raw_end - raw_ts from slices where category = 'irq'"
    ours = [tuple(row.values()) for row in trace_of(LOST).sql(query).to_pylist()]
    assert Counter(ours) == Counter((f"IRQ {int(irq, 16)}", int(n)) for irq, n in printed)


@pytest.mark.parametrize("name", RECORDED)
def test_the_true_rate_is_within_the_error_of_the_estimate(name):
    [(ns_per_tick, error_ppm)] = rows(
        trace_of(name), "_stated_clocks", "ns_per_tick", "rate_error_ppm"
    )
    assert abs(ns_per_tick * truth_of(name)["tsc_hz"] / 1e9 - 1) * 1e6 <= error_ppm
    assert error_ppm < (200 if "wandering" in name else 25)


@pytest.mark.parametrize("name", RECORDED)
def test_side_files_give_the_rate_and_the_names(name):
    path = shared(name)
    trace = tracekit.load(path, *path.parent.glob("xl-*.txt"))
    [(ns_per_tick, error_ppm)] = rows(trace, "_stated_clocks", "ns_per_tick", "rate_error_ppm")
    assert abs(ns_per_tick * truth_of(name)["tsc_hz"] / 1e9 - 1) * 1e6 <= error_ppm < 1
    assert (0, "Domain-0") in rows(trace, "_domains", "domain", "name")
    assert not diagnostics(trace).keys() - {"lost_records"}


def test_losses_equal_the_truth():
    truth = truth_of(LOST)["xentrace"]
    counts = trace_of(LOST).table("losses")["count"].to_numpy()
    assert (len(counts), np.sum(counts)) == (truth["lost_records_events"], truth["records_lost"])


def test_marks_are_in_time_order_within_each_kind():
    times = defaultdict(list)
    for kind, time in rows(trace_of(CREDIT), "_scheduler_marks", "kind", "raw_ts"):
        times[kind].append(time)
    assert {"slice", "boost"} <= times.keys()
    assert len(times["rate_limit"]) == 4
    assert all(own == sorted(own) for own in times.values())
