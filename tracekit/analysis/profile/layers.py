"""The table of rules that puts each function in a layer."""

from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

IDLE, APPLICATION, HYPERCALLS = "idle", "application", "hypercalls"
# The program that runs a KVM guest.
MONITOR = "QEMU"

# The layers of samples that no rule matches, by mode.
BY_MODE = {
    "kernel": "other kernel",
    "user": APPLICATION,
    "hypervisor": "other hypervisor",
    "guest_kernel": "other guest kernel",
    "guest_user": APPLICATION,
}


@dataclass(frozen=True)
class LayerRule:
    """A layer's code. Patterns match a symbol's start after underscores, or a module's name."""

    layer: str
    symbols: str
    modules: str = ""
    # It runs on behalf of interrupts, so it is work even when it borrows the idle task.
    interrupts_idle: bool = False
    # Its work is done by hypercalls, which therefore count as its own.
    owns_hypercalls: bool = False


# The first rule that matches wins. They apply to a kernel's and Xen's functions alike.
RULES = (
    LayerRule(
        IDLE,
        "do_idle$ default_idle cpuidle_ intel_idle acpi_idle acpi_processor_idle mwait_idle "
        "poll_idle (native|xen|pv_native|acpi)_safe_halt (arch_)?cpu_(do_)?idle idle_loop$",
    ),
    LayerRule(
        "netback and netfront",
        "xenvif_ xennet_ netback_ netfront_",
        "xen_netback xen_netfront",
        interrupts_idle=True,
    ),
    LayerRule(
        "grant tables",
        "gnttab_ gntdev_ (do|compat)_grant_table_op (un)?map_grant_ (acquire|release)_grant_ "
        "(set|clear)_foreign_p2m_mapping",
        "xen_gntdev xen_gntalloc",
        interrupts_idle=True,
        owns_hypercalls=True,
    ),
    LayerRule(
        "event channels",
        "evtchn_ xen_(pv_|hvm_)?evtchn_ notify_remote_via_ (un)?mask_evtchn do_event_channel_op "
        "xen_send_IPI xen_irq_lateeoi handle_irq_for_port consume_one_event",
        "xen_evtchn",
        interrupts_idle=True,
        owns_hypercalls=True,
    ),
    LayerRule(
        HYPERCALLS,
        "(xen|pv|hvm|kvm_emulate)_hypercall hypercall_page HYPERVISOR_ xen_mc_flush privcmd_ "
        "xen_force_evtchn_callback do_multicall do_(mmu_update|mmuext_op|memory_op|vcpu_op)$",
        "xen_privcmd",
    ),
    LayerRule("bridge", "br_ ovs_", "bridge br_netfilter openvswitch", interrupts_idle=True),
    LayerRule(
        "network stack",
        "(tcp|udp|inet|icmp|ip)v?[46]?_ ipt_ nft?_ net_ netif_ netdev_ napi_ gro_ skb_ "
        "(alloc|kfree|consume|pskb|build)_skb sk_ sock_ neigh_ arp_ ndisc_ fib6?_ eth_ veth_ "
        "dev_(queue_xmit|hard_start_xmit|forward_skb|gro_) process_backlog enqueue_to_backlog "
        "qdisc_ sch_ validate_xmit_ loopback_ tun_ virtnet_ vxlan_ csum_ "
        "(x64_)?sys_(send|recv|accept|connect)",
        r"ipv6 veth tun tap vhost_net virtio_net vxlan bonding 8021q x_tables (nf|nft|xt|sch)_\w+",
        interrupts_idle=True,
    ),
    LayerRule(
        "block I/O",
        "blk_ bio_ submit_bio xen_blk blkif_ blkfront_ nvme_ scsi_",
        "xen_blkback xen_blkfront virtio_blk nvme",
        interrupts_idle=True,
    ),
    LayerRule("KVM", "kvm_(arch_)?vcpu_ vcpu_enter_guest", "kvm kvm_intel kvm_amd"),
    LayerRule(
        "scheduler",
        "(preempt_|io_|do_)?schedule sched_ csched2?_ pick_next_ put_prev_ (en|de)queue_task "
        "try_to_wake_up ttwu_ wake_up (finish_task|context)_switch switch_to update_curr "
        "update_load_avg (load|newidle)_balance run_rebalance_domains select_task_rq "
        "vcpu_(wake|block|unblock|sleep)",
    ),
    LayerRule("tracing", "perf_ trace_ tracing_ tpacket_ packet_rcv dev_queue_xmit_nit"),
    LayerRule(
        "interrupts",
        "handle_softirqs do_softirq softirqentry_text_start do_IRQ handle_irq irq_exit "
        "(asm_)?(sysvec_|common_interrupt) hrtimer_interrupt run_timer_softirq",
        interrupts_idle=True,
    ),
)

# perf names a kernel's module by its file, or in brackets as it does the kernel and Xen.
_MODULE_FILE = r"^.*/([^/]+)\.ko(\.\w+)?$"
_BRACKETED = r"^\[([^\]]+)\]"
_BRACKETED_IN_PROGRAMS = r"^\[(vdso|vsyscall|vectors|sigpage|heap|stack|anon|uprobes)"


def with_layers(functions: pa.Table) -> pa.Table:
    """Add `layer`, `interrupts_idle` and `owns_hypercalls` to rows of `module` and `symbol`."""
    modules, symbols = (functions[name].fill_null("") for name in ("module", "symbol"))
    in_kernel = pc.and_not(
        pc.match_substring_regex(modules, f"{_MODULE_FILE}|{_BRACKETED}|^bpf_|^$"),
        pc.match_substring_regex(modules, _BRACKETED_IN_PROGRAMS),
    )
    names = pc.replace_substring_regex(modules, _MODULE_FILE, r"\1")
    names = pc.replace_substring(pc.utf8_trim(names, "[]"), "-", "_")
    rules = [LayerRule(APPLICATION, ""), *RULES]
    matches = [pc.invert(in_kernel), *(_matches(rule, names, symbols) for rule in RULES)]
    chosen = pc.case_when(pc.make_struct(*matches), *range(len(rules)))
    for column in ("layer", "interrupts_idle", "owns_hypercalls"):
        values = pa.array([getattr(rule, column) for rule in rules])
        functions = functions.append_column(column, values.take(chosen))
    return functions


def _matches(
    rule: LayerRule, modules: pa.ChunkedArray, symbols: pa.ChunkedArray
) -> pa.ChunkedArray:
    found = pc.match_substring_regex(symbols, f"^_*({'|'.join(rule.symbols.split())})")
    if not rule.modules:
        return found
    return pc.or_(found, pc.match_substring_regex(modules, f"^({'|'.join(rule.modules.split())})$"))
