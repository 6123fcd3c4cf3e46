"""Old layouts, and classes that no capture has, in files packed by hand."""

import pytest

from tests.support.xentrace import (
    RUNNABLE,
    RUNNING,
    change,
    diagnostics,
    load,
    record,
    rows,
    window,
)

D3V1 = 3 << 16 | 1
REVERSED_D3V1 = 1 << 16 | 3
OURS = {"domain": 3, "vcpu": 1}
LONG = 2 << 32 | 1

# The version, the event, its id and words, and the fields that these mean.
CASES = [
    (6, "sched_domain_add", 0x28001, (3, 1), OURS),
    (7, "sched_switch_out", 0x2800E, (3, 50), {"domain": 3, "vcpu": None, "ran_ns": 50}),
    (7, "sched_switch_in", 0x2800F, (3, 5, 9), {"vcpu": None, "waited_ns": 5, "slice_ns": 9}),
    (22, "sched_shutdown", 0x28007, (3, 1, 3), OURS | {"reason_name": "crash"}),
    (22, "credit_stolen", 0x22004, (7, 3, 1), OURS | {"victim_cpu": 7}),
    (22, "credit_schedule", 0x22009, (0x01000102,), {"arg_cpu": 258, "tasklet": 0, "idle": 1}),
    (4, "credit2_burn", 0x22203, (REVERSED_D3V1, -5, 8), OURS | {"credit": -5, "delta_ns": 8}),
    (9, "credit2_burn", 0x22203, (D3V1, -5, 8), OURS | {"credit": -5, "delta_ns": 8}),
    (6, "credit2_tickle", 0x22206, (0xAAAABB05,), {"arg_cpu": 5}),
    (13, "credit2_reset", 0x22207, (D3V1, -1, 9, 2), {"credit_after": 9, "multiplier": 2}),
    (7, "credit2_queue_load", 0x2220C, (0x123, 0x456), {"load": 3, "avg_load": 0x12, "queue": 6}),
    (8, "credit2_candidate", 0x22214, (D3V1, -1, 4), {"tickled_cpu": -1, "skipped": 4}),
    (14, "credit2_candidate", 0x22214, (D3V1, -1, 4), {"credit": 4}),
    (22, "credit2_pick_cpu", 0x22213, (1, 2, D3V1, 0x50004), OURS | {"queue": 4, "arg_cpu": 5}),
    (6, "rtds_queue_pick", 0x22802, (REVERSED_D3V1, 1, 2, 7, 0), OURS | {"deadline_ns": LONG}),
    (22, "rtds_burn", 0x22803, (D3V1, 1, 2, 4, 5, 0xAA01), {"budget_ns": LONG, "extratime": 1}),
    (22, "rtds_replenish", 0x22804, (D3V1, 6, 1, 2, 7, 0), {"priority": 6, "budget_ns": 7}),
    (22, "rtds_schedule", 0x22806, (0x10000002,), {"arg_cpu": 2, "tickled": 0, "idle": 1}),
    (22, "null_migrate", 0x22A04, (D3V1, 0x50004), OURS | {"old_cpu": 4, "new_cpu": 5}),
    (22, "null_schedule", 0x22A05, (0x20000, -1), {"arg_cpu": 2, "domain": None, "vcpu": None}),
    (22, "vmexit", 0x81002, (0x80000021, 9), {"reason": 33, "flags": 1 << 31, "ip": 9}),
    (22, "vmexit", 0x81503, (1024, 1, 2), OURS | {"reason_name": "NPF", "ip": LONG}),
    (12, "hvm_cpuid", 0x8200E, (1, 2, 3, 4, 5), OURS | {"leaf": 1, "eax": 2, "edx": 5}),
    (11, "hvm_mmio_write", 0x82317, (1, 2, 7), {"address": LONG, "data": 7}),
    (22, "hvm_cr_write", 0x82109, (3, 1, 2), {"register": 3, "value": LONG}),
    (22, "hvm_hpet_start", 0x84001, (0, 8, 1, 2, 5, 0), {"irq": 8, "delta": LONG, "period": 5}),
    (22, "pv_trap", 0x201103, (1, 2, 0x6800D), {"vector": 13, "has_error": 1, "error": 6}),
    (22, "pv_page_fault", 0x201004, (1, 2, 3), OURS | {"ip": 1, "address": 2, "error": 3}),
    (22, "pv_hypercall", 0x20100D, (20 | 0x11 << 20, 5, 9), {"arg0": 5, "arg2": 9}),
    (22, "pv_hypercall", 0x20100D, (0x402 << 20, 1, 2, 7), {"arg0": LONG, "arg5": 7}),
    (22, "pv_hypercall", 0x20100D, (999 | 1 << 20,), {"op_name": "hypercall_999", "arg0": None}),
    (22, "shadow_fixup", 0x40F106, (1, 2, 7, 8), OURS | {"pte": LONG, "address": 7, "flags": 8}),
    (22, "shadow_resync_full", 0x40F00E, (1, 2), {"gfn": LONG}),
    (22, "cpu_idle_exit", 0x801003, (2, 9, 1, 2, 3, 4), {"domain": None, "vector3": 4}),
    (22, "irq_bind_vector", 0x802003, (0x210009, 6, 0, 0, 0, 0, 0), {"irq": 9, "vector": 33}),
    (22, "grant_map", 0x10F001, (7,), {"peer_domain": 7}),
    (17, "decrease_reservation", 0x10F005, (1, 2, 0x90003, 77), {"domain": 3, "page_order": 9}),
    (18, "decrease_reservation", 0x10F005, (1, 2, 3, 9), {"domain": 3, "page_order": 9}),
    (22, "domain_create", 0x41001, (8,), {"domain": 8, "vcpu": None}),
    (22, "guest", 0x800F123, (4, 5), OURS | {"words": 2, "word1": 5, "word2": None}),
    (22, "unknown", 0x28FFF, (4,), {"code": 0x28FFF, "domain": None, "word0": 4}),
    (22, "unknown", 0x2800A, (4, 5), {"code": 0x2800A, "words": 2, "word1": 5}),
    (22, "unknown", 0x82FFF, (), OURS | {"words": 0, "word0": None}),
    (22, "unknown", 0xABCDEF, (4,), {"code": 0xABCDEF, "word0": 4}),
]


@pytest.mark.parametrize(("minor", "name", "event", "words", "fields"), CASES)
def test_fields(tmp_path, minor, name, event, words, fields):
    capture = window(2, change(10, 3, 1, RUNNABLE, RUNNING), record(event, 20, *words))
    trace = load(tmp_path, capture, info=f"xen_version : 4.{minor}.0\ncpu_mhz : 1000.000\n")
    [row] = trace.table(f"xen.{name}").to_pylist()
    expected = {"name": name, "cpu": 2, "raw_ts": 20} | fields
    assert {field: row[field] for field in expected} == expected


def test_forms_of_one_event_share_a_table_in_order(tmp_path):
    reads = [(0x82017, 5), (0x82117, 1, 2, 7, 0), (0x82017, 6, 8)]
    trace = load(tmp_path, window(0, *(record(event, None, *words) for event, *words in reads)))
    assert rows(trace, "xen.hvm_mmio_read", "address", "data") == [(5, None), (LONG, 7), (6, 8)]


@pytest.mark.parametrize(("tickle_time", "subject"), [(None, (1, 3)), (11, (3, 1))])
def test_a_tickle_tells_which_half_is_the_domain(tmp_path, tickle_time, subject):
    trace = load(
        tmp_path, window(0, record(0x22203, 10, D3V1, 0, 0), record(0x22206, tickle_time, 0))
    )
    assert rows(trace, "xen.credit2_burn", "domain", "vcpu") == [subject]
    assert "version_guessed" not in diagnostics(trace)


def test_a_guessed_version_is_reported(tmp_path):
    trace = load(tmp_path, window(0, record(0x22203, 10, D3V1, 0, 0)))
    assert "xen.credit2_burn" in diagnostics(trace)["version_guessed"]["message"]


AMD_INFO = "xen_version : 4.17.7\nhw_caps : 1fcbf3fd:f2d8320b:ec500800:00000077\n"


@pytest.mark.parametrize(
    ("evidence", "info", "name", "guessed"),
    [
        (record(0x8200F, None, 33), None, "HLT", False),
        (record(0x8200F, None), None, "CR12_READ", False),
        (record(0x81002, 30, 1024, 0), None, "CR12_READ", False),
        (b"", AMD_INFO, "CR12_READ", False),
        (b"", "xen_version : 4.19.0\n", "HLT", False),
        (b"", None, "HLT", True),
    ],
)
def test_the_vendor_names_exits(tmp_path, evidence, info, name, guessed):
    trace = load(tmp_path, window(0, record(0x81002, 10, 12, 0), evidence), info=info)
    assert rows(trace, "xen.vmexit", "reason_name")[0] == (name,)
    assert ("vendor_guessed" in diagnostics(trace)) == guessed
