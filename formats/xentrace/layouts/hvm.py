"""HVM guests: entries and exits, their handlers, and emulated devices. 0x100 marks 64 bits."""

from construct import Padding, Struct

from tracekit.formats.xentrace.layouts.framing import EMPTY, S32, U32, U64, Form

# Set in the id of an entry or exit on AMD while a nested guest runs.
NESTED = 0x400
# Until this release AMD's exits had Intel's ids.
SHARED_EXIT_UNTIL = 18
SVM_EXITS = (0x81003, 0x81403, 0x81103, 0x81503)

# Intel's reasons are a number in the low half and flags above it.
VMX_REASON_MASK = 0xFFFF

_EXIT = Struct("reason" / U32, "ip" / U32)
_LONG_EXIT = Struct("reason" / U32, "ip" / U64)

TRANSITIONS = (
    Form("vmentry", (0x81001, 0x81401), EMPTY),
    Form("vmexit", (0x81002, 0x81402), _EXIT),
    Form("vmexit", (0x81102, 0x81502), _LONG_EXIT),
    Form("vmexit", SVM_EXITS[:2], _EXIT, since=19),
    Form("vmexit", SVM_EXITS[2:], _LONG_EXIT, since=19),
)

_FAULT = Struct("error" / U32, "address" / U32)
_LONG_FAULT = Struct("error" / U32, "address" / U64)
_REGISTER = Struct("register" / U32, "value" / U64)
_MSR = Struct("msr" / U32, "value" / U64)
_VECTOR = Struct("vector" / U32)
_CPUID_RESULT = ("eax" / U32, "ebx" / U32, "ecx" / U32, "edx" / U32)

# Intel logs the vector of a host interrupt, and AMD does not.
VMX_INTERRUPT = Form("hvm_interrupt", 0x8200F, _VECTOR)
SVM_INTERRUPT = Form("hvm_interrupt", 0x8200F, EMPTY)

# The data is absent when it is in guest memory.
_ACCESSES = tuple(
    form
    for name, event in (
        ("hvm_port_read", 0x82016),
        ("hvm_port_write", 0x82216),
        ("hvm_mmio_read", 0x82017),
        ("hvm_mmio_write", 0x82217),
    )
    for form in (
        Form(name, event, Struct("address" / U32, "data" / U32)),
        Form(name, event, Struct("address" / U32)),
        Form(name, event | 0x100, Struct("address" / U64, "data" / U64), since=12),
        Form(name, event | 0x100, Struct("address" / U64, "data" / U32), until=11),
        Form(name, event | 0x100, Struct("address" / U64)),
    )
)

HANDLERS = (
    Form("hvm_page_fault", 0x82001, _FAULT),
    Form("hvm_page_fault", 0x82101, _LONG_FAULT),
    Form("hvm_inject_page_fault", 0x82002, _FAULT),
    Form("hvm_inject_page_fault", 0x82102, _LONG_FAULT),
    Form("hvm_inject_exception", 0x82003, Struct("vector" / U32, "error" / U32)),
    Form("hvm_inject_interrupt", 0x82004, Struct("vector" / U32, Padding(4))),
    Form("hvm_cr_read", 0x82108, _REGISTER),
    Form("hvm_cr_write", 0x82109, _REGISTER),
    Form("hvm_dr_write", 0x8200B, EMPTY),
    Form("hvm_msr_read", 0x8200C, _MSR),
    Form("hvm_msr_write", 0x8200D, _MSR),
    Form("hvm_cpuid", 0x8200E, Struct("leaf" / U32, "subleaf" / U32, *_CPUID_RESULT), since=13),
    Form("hvm_cpuid", 0x8200E, Struct("leaf" / U32, *_CPUID_RESULT), until=12),
    VMX_INTERRUPT,
    SVM_INTERRUPT,
    Form("hvm_nmi", 0x82010, EMPTY),
    Form("hvm_smi", 0x82011, EMPTY),
    Form("hvm_hypercall", 0x82012, Struct("op" / U32)),
    Form("hvm_hlt", 0x82013, Struct("runnable" / U32)),
    Form("hvm_invlpg", 0x82114, Struct("invlpga" / U32, "address" / U64)),
    Form("hvm_mce", 0x82015, EMPTY),
    *_ACCESSES,
    Form("hvm_clts", 0x82018, EMPTY),
    Form("hvm_lmsw", 0x82119, Struct("value" / U64)),
    Form("hvm_rdtsc", 0x8201A, Struct("guest_tsc" / U64)),
    Form(
        "hvm_interrupt_window",
        0x82020,
        Struct("vector" / U32, "origin" / U32, "injecting" / S32),
    ),
    Form(
        "hvm_nested_page_fault",
        0x82021,
        Struct("address" / U64, "mfn" / U64, "qualification" / U32, "p2m_type" / U32),
    ),
    Form("hvm_real_mode", 0x82022, EMPTY),
    Form("hvm_trap", 0x82023, _VECTOR),
    Form("hvm_debug_trap", 0x82024, Struct("qualification" / U32)),
    Form("hvm_vlapic", 0x82025, EMPTY),
    Form("hvm_xcr_read", 0x82126, _REGISTER, since=11),
    Form("hvm_xcr_write", 0x82127, _REGISTER, since=11),
)

_TIMER = Struct("delta" / U32, "period" / U32)
_LONG_TIMER = ("delta" / U64, "period" / U64)
_IRQ = Struct("irq" / U32)

DEVICES = (
    Form("hvm_hpet_start", 0x84001, Struct("timer" / U32, "irq" / U32, *_LONG_TIMER)),
    Form("hvm_pit_start", 0x84002, _TIMER),
    Form("hvm_rtc_start", 0x84003, _TIMER),
    Form("hvm_lapic_start", 0x84004, Struct(*_LONG_TIMER, "vector" / U32)),
    Form("hvm_hpet_stop", 0x84005, Struct("timer" / U32)),
    Form("hvm_pit_stop", 0x84006, EMPTY),
    Form("hvm_rtc_stop", 0x84007, EMPTY),
    Form("hvm_lapic_stop", 0x84008, EMPTY),
    Form("hvm_pit_fire", 0x84009, EMPTY),
    Form("hvm_lapic_fire", 0x8400A, EMPTY),
    Form("hvm_pic_output", 0x8400B, Struct("level" / U32, "is_master" / U32, "irq" / S32)),
    Form("hvm_pic_kick", 0x8400C, _IRQ),
    Form("hvm_pic_acknowledge", 0x8400D, Struct("is_master" / U32, "irq" / U32)),
    Form("hvm_pic_rising_edge", 0x8400E, _IRQ),
    Form("hvm_pic_falling_edge", 0x8400F, _IRQ),
    Form("hvm_pic_pending", 0x84010, Struct("accepted" / U32, "level" / U32)),
    Form("hvm_lapic_accepts_pic", 0x84011, Struct("is_target" / U32, "accepted" / U32)),
)

FORMS = (*TRANSITIONS, *HANDLERS, *DEVICES)
