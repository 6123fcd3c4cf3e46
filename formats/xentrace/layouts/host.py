"""The host's own records: losses, power, interrupts, memory and domains."""

from construct import Padding, Struct

from tracekit.formats.xentrace.layouts.framing import (
    EMPTY,
    LOST_RECORDS,
    REVERSED_ID,
    U16,
    U32,
    U64,
    Form,
)

# It names the vCPU that runs at the end of the gap.
LOST = Form("lost_records", LOST_RECORDS, Struct("count" / U32, *REVERSED_ID, "first_tsc" / U64))

# For payloads that only their writer understands.
GUEST = Form("guest", (), EMPTY, open_ended=True)
UNKNOWN = Form("unknown", (), EMPTY, open_ended=True)

_MOVE = Struct("irq" / U32, "vector" / U32, "cpu" / U32)
_VECTOR = Struct("irq" / U16, "vector" / U16, *(f"cpu_mask{word}" / U32 for word in range(6)))

HARDWARE = (
    Form("cpu_frequency", 0x801001, Struct("old_mhz" / U32, "new_mhz" / U32)),
    Form(
        "cpu_idle_entry",
        0x801002,
        Struct("c_state" / U32, "ticks" / U32, "expected_us" / U32, "predicted_us" / U32),
    ),
    Form(
        "cpu_idle_exit",
        0x801003,
        Struct("c_state" / U32, "ticks" / U32, *(f"vector{index}" / U32 for index in range(4))),
    ),
    Form("irq_cleanup_delayed", 0x802001, _MOVE),
    Form("irq_cleanup", 0x802002, _MOVE),
    Form("irq_bind_vector", 0x802003, _VECTOR),
    Form("irq_clear_vector", 0x802004, _VECTOR),
    Form("irq_move_finish", 0x802005, _MOVE),
    Form("irq_assign_vector", 0x802006, _VECTOR),
    Form("irq_unmapped_vector", 0x802007, Struct("vector" / U32)),
    # The two times are the low halves of the TSC.
    Form("irq_handled", 0x802008, Struct("irq" / U32, "start_tsc" / U32, "end_tsc" / U32)),
)

_PEER = Struct("peer_domain" / U32)
_FRAMES = ("gfn" / U64, "mfn" / U64)
_EXTENT = ("domain" / U32, "page_order" / U32)
_PACKED_EXTENT = ("domain" / U16, "page_order" / U16)

MEMORY = (
    Form("grant_map", 0x10F001, _PEER),
    Form("grant_unmap", 0x10F002, _PEER),
    Form("grant_transfer", 0x10F003, _PEER),
    Form("p2m_set_entry", 0x10F004, Struct(*_FRAMES, "p2m_type" / U32, *_PACKED_EXTENT)),
    Form("decrease_reservation", 0x10F005, Struct("gfn" / U64, *_EXTENT), since=18),
    Form(
        "decrease_reservation",
        0x10F005,
        Struct("gfn" / U64, *_PACKED_EXTENT, Padding(4)),
        until=17,
    ),
    Form("pod_populate", 0x10F010, Struct(*_FRAMES, *_EXTENT), since=18),
    Form("pod_populate", 0x10F010, Struct(*_FRAMES, *_PACKED_EXTENT, Padding(4)), until=17),
    Form("pod_zero_reclaim", 0x10F011, Struct(*_FRAMES, *_EXTENT), since=18),
    Form("pod_zero_reclaim", 0x10F011, Struct(*_FRAMES, *_PACKED_EXTENT, Padding(4)), until=17),
    Form("pod_superpage_split", 0x10F012, Struct("gfn" / U64, *_EXTENT), since=18),
    Form(
        "pod_superpage_split", 0x10F012, Struct("gfn" / U64, "domain" / U16, Padding(6)), until=17
    ),
)

DOMAINS = (
    Form("domain_create", 0x41001, Struct("domain" / U32), since=7),
    Form("domain_destroy", 0x41002, Struct("domain" / U32), since=7),
)

FORMS = (LOST, *HARDWARE, *MEMORY, *DOMAINS)
