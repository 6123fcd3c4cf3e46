"""Names for the numbers in records."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

from tracekit.columns.arrow import Array, labels
from tracekit.columns.strings import name_values

IDLE_DOMAIN = 0x7FFF
# Ids from here on are not domains: they mean self, I/O, Xen, idle and so on.
FIRST_RESERVED_DOMAIN = 0x7FF0

# Xen's four, in the order of their numbers, and ours.
STATES = ("running", "runnable", "blocked", "offline", "lost")
SCHEDULERS = ("credit", "credit2", "rtds", "null")

# Numbers below this are named by indexing, which is quicker than finding the distinct ones.
_TABLE_SIZE = 2048


@dataclass(frozen=True)
class Names:
    """`fallback` is a format for numbers that have no name."""

    known: Mapping[int, str]
    fallback: str

    def of(self, numbers: Array) -> pa.DictionaryArray:
        if numbers.max(initial=0) < len(self._table):
            return labels(numbers, self._table)
        return name_values(numbers, self._name)

    def prefixed(self, prefix: str) -> "Names":
        known = {number: prefix + name for number, name in self.known.items()}
        return Names(known, prefix + self.fallback)

    @cached_property
    def _table(self) -> pa.Array:
        numbers = range(max((n + 1 for n in self.known if n < _TABLE_SIZE), default=0))
        return pa.array([self._name(number) for number in numbers], pa.string())

    def _name(self, number: int) -> str:
        return self.known.get(number) or self.fallback.format(number)


def _from(first: int, names: str) -> dict[int, str]:
    """Number words from `first` on. A dash skips a number."""
    return {number: name for number, name in enumerate(names.split(), first) if name != "-"}


def _series(first: int, pattern: str, count: int) -> dict[int, str]:
    return {first + index: pattern.format(index) for index in range(count)}


HYPERCALLS = Names(
    _from(
        0,
        """set_trap_table mmu_update set_gdt stack_switch set_callbacks fpu_taskswitch
        sched_op_compat platform_op set_debugreg get_debugreg update_descriptor - memory_op
        multicall update_va_mapping set_timer_op event_channel_op_compat xen_version console_io
        physdev_op_compat grant_table_op vm_assist update_va_mapping_otherdomain iret vcpu_op
        set_segment_base mmuext_op xsm_op nmi_op sched_op callback_op xenoprof_op event_channel_op
        physdev_op hvm_op sysctl domctl kexec_op tmem_op argo_op xenpmu_op dm_op hypfs_op""",
    )
    | _series(48, "arch_{}", 8),
    "hypercall_{}",
)
SUBCALLS = HYPERCALLS.prefixed("multicall: ")

VMX_EXITS = Names(
    _from(
        0,
        """EXCEPTION_NMI EXTERNAL_INTERRUPT TRIPLE_FAULT INIT SIPI IO_SMI OTHER_SMI
        PENDING_INTERRUPT PENDING_VIRT_NMI TASK_SWITCH CPUID GETSEC HLT INVD INVLPG RDPMC RDTSC RSM
        VMCALL VMCLEAR VMLAUNCH VMPTRLD VMPTRST VMREAD VMRESUME VMWRITE VMXOFF VMXON CR_ACCESS
        DR_ACCESS IO_INSTRUCTION MSR_READ MSR_WRITE INVALID_GUEST_STATE MSR_LOADING -
        MWAIT_INSTRUCTION MONITOR_TRAP_FLAG - MONITOR_INSTRUCTION PAUSE_INSTRUCTION
        MCE_DURING_VMENTRY - TPR_BELOW_THRESHOLD APIC_ACCESS EOI_INDUCED ACCESS_GDTR_OR_IDTR
        ACCESS_LDTR_OR_TR EPT_VIOLATION EPT_MISCONFIG INVEPT RDTSCP VMX_PREEMPTION_TIMER_EXPIRED
        INVVPID WBINVD XSETBV APIC_WRITE RDRAND INVPCID VMFUNC ENCLS RDSEED PML_FULL XSAVES
        XRSTORS""",
    )
    | _from(74, "BUS_LOCK NOTIFY"),
    "VMX_{}",
)

_EXCEPTIONS = "DE DB NMI BP OF BR UD NM DF - TS NP SS GP PF - MF AC MC XF"

SVM_EXITS = Names(
    _series(0, "CR{}_READ", 16)
    | _series(16, "CR{}_WRITE", 16)
    | _series(32, "DR{}_READ", 16)
    | _series(48, "DR{}_WRITE", 16)
    | {number: f"EXCEPTION_{name}" for number, name in _from(64, _EXCEPTIONS).items()}
    | _from(
        96,
        """INTR NMI SMI INIT VINTR CR0_SEL_WRITE IDTR_READ GDTR_READ LDTR_READ TR_READ IDTR_WRITE
        GDTR_WRITE LDTR_WRITE TR_WRITE RDTSC RDPMC PUSHF POPF CPUID RSM IRET SWINT INVD PAUSE HLT
        INVLPG INVLPGA IOIO MSR TASK_SWITCH FERR_FREEZE SHUTDOWN VMRUN VMMCALL VMLOAD VMSAVE STGI
        CLGI SKINIT RDTSCP ICEBP WBINVD MONITOR MWAIT MWAIT_CONDITIONAL XSETBV RDPRU""",
    )
    | {1024: "NPF", 0xFFFF: "INVALID"},
    "SVM_{}",
)

SHUTDOWN_REASONS = Names(_from(0, "poweroff reboot suspend crash watchdog soft_reset"), "{}")
INTERRUPT_ORIGINS = Names(_from(0, "none pic lapic nmi mce vector"), "{}")
IRQS = Names({}, "IRQ {}")
IRQ_TRACKS = Names({}, "pCPU {} IRQ")
FREQUENCY_TRACKS = Names({}, "pCPU {} frequency (MHz)")
