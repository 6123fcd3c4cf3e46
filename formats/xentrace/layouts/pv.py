"""PV guests' entries into Xen, and shadow paging. In PV ids, 0x100 marks a 64-bit guest."""

from construct import BitsInteger, BitStruct, ByteSwapped, Struct

from tracekit.formats.xentrace.layouts.framing import EMPTY, U16, U32, U64, Form

# `present` has two bits for each argument: how many words it takes among those that follow.
HYPERCALL = Struct(
    "call" / ByteSwapped(BitStruct("present" / BitsInteger(12), "op" / BitsInteger(20)))
)
ARGUMENTS, BITS_PER_ARGUMENT = 6, 2

_TRAP = (
    "trap" / ByteSwapped(BitStruct("has_error" / BitsInteger(1), "vector" / BitsInteger(15))),
    "error" / U16,
)

_BY_WIDTH = tuple(
    form
    for flag, long in ((0, U32), (0x100, U64))
    for form in (
        Form("pv_trap", 0x201003 | flag, Struct("ip" / long, *_TRAP)),
        Form(
            "pv_page_fault", 0x201004 | flag, Struct("ip" / long, "address" / long, "error" / U32)
        ),
        Form("pv_forced_invalid_op", 0x201005 | flag, Struct("ip" / long)),
        Form("pv_privileged_op", 0x201006 | flag, Struct("ip" / long)),
        Form("pv_paging_fixup", 0x201009 | flag, Struct("ip" / long, "address" / long)),
        Form("pv_descriptor_fault", 0x20100A | flag, Struct("ip" / long, "offset" / long)),
    )
)

PV = (
    Form("pv_hypercall", 0x20100D, HYPERCALL, open_ended=True),
    Form("pv_subcall", 0x20200E, HYPERCALL, open_ended=True),
    *_BY_WIDTH,
    Form("pv_fpu_restore", 0x201008, EMPTY, until=21),
    Form("pv_page_table_write", 0x20110B, Struct("pte" / U64, "address" / U64, "ip" / U64)),
    Form("pv_page_table_write", 0x20100C, Struct("pte" / U64, "address" / U32, "ip" / U32)),
)

# Bits 8 and 9 of a shadow id hold the guest's paging levels, less two. They set the widths.
_LEVELS = ((0x000, U32, U32), (0x100, U64, U32), (0x200, U64, U64))

_EMULATION = "path" / ByteSwapped(
    BitStruct("emulations" / BitsInteger(3), "flags" / BitsInteger(29))
)

_BY_LEVELS = tuple(
    Form(name, 0x40F000 | levels | number, layout)
    for levels, entry, address in _LEVELS
    for layout, events in (
        (
            Struct("pte" / entry, "address" / address, "flags" / U32),
            {1: "shadow_not_shadow", 6: "shadow_fixup"},
        ),
        (
            Struct("address" / address),
            {
                2: "shadow_fast_propagate",
                3: "shadow_fast_mmio",
                4: "shadow_false_fast_path",
                5: "shadow_mmio",
                7: "shadow_domain_dying",
            },
        ),
        (
            Struct("pte" / entry, "value" / entry, "address" / address, _EMULATION),
            {8: "shadow_emulate"},
        ),
        (
            Struct("gfn" / entry, "address" / address),
            {
                9: "shadow_unshadow_user",
                10: "shadow_unshadow_event",
                11: "shadow_unshadow_unhandled",
            },
        ),
    )
    for number, name in events.items()
)

_BY_FRAME = tuple(
    Form(name, (event, event | 0x100, event | 0x200), Struct("gfn" / U64))
    for name, event in (
        ("shadow_write_map_search", 0x40F00C),
        ("shadow_prealloc_unpin", 0x40F00D),
        ("shadow_resync_full", 0x40F00E),
        ("shadow_resync_only", 0x40F00F),
    )
)

FORMS = (*PV, *_BY_LEVELS, *_BY_FRAME)
