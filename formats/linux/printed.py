"""Tracepoint fields, read back from the text that the kernel, trace-cmd or perf printed.

Fields get the names and types that they have in a binary capture. One that is printed only by
name, as an enumeration or a function is, becomes the text field `FIELD_name`.
"""

import re
from collections.abc import Callable
from functools import cache

import pyarrow as pa
import pyarrow.compute as pc

from tracekit.columns.arrow import as_text
from tracekit.columns.rows import Fields
from tracekit.formats.linux.event_formats import Tracepoint
from tracekit.formats.linux.hits import MINOR_BITS, Hits
from tracekit.model.diagnostics import Problem
from tracekit.model.reading import Sink

UNPARSED = Problem(
    "tracepoint_text_unparsed",
    "warning",
    "{count} tracepoint hits, such as one of {event}, are not printed in a known form, so they "
    "have only `text` and set no state; give the binary recording instead",
)

_WAKEUP = (
    "comm={comm:text} pid={pid} prio={prio}(?: success=1)? target_cpu={target_cpu}$",
    r"{comm:text}:{pid} \[{prio}\](?: success=1|<CANT FIND FIELD success>)? CPU:{target_cpu}$",
)
_PACKET = "dev={name:word} skbaddr={skbaddr:hex} len={len}"
_REQUEST = r"\({cmd:text}\) {sector:unsigned} \+ {nr_sector}(?: \S+)?"
_SOFTIRQ = (r"vec={vec} \[action=\w+\]",)

# The forms in which each tracepoint is printed, as regular expressions for the start of the text.
# `{field}` is a decimal number, and `{field:kind}` one of `_KINDS`. A second form is usually that
# of a libtraceevent plug-in, which trace-cmd and perf load.
FORMS: dict[str, tuple[str, ...]] = {
    "sched:sched_switch": (
        "prev_comm={prev_comm:text} prev_pid={prev_pid} prev_prio={prev_prio} "
        "prev_state={prev_state:state} ==> "
        "next_comm={next_comm:text} next_pid={next_pid} next_prio={next_prio}$",
        r"{prev_comm:text}:{prev_pid} \[{prev_prio}\] {prev_state:plugin_state} ==> "
        r"{next_comm:text}:{next_pid} \[{next_prio}\]$",
    ),
    "sched:sched_waking": _WAKEUP,
    "sched:sched_wakeup": _WAKEUP,
    "sched:sched_wakeup_new": _WAKEUP,
    "sched:sched_migrate_task": (
        "comm={comm:text} pid={pid} prio={prio} orig_cpu={orig_cpu} dest_cpu={dest_cpu}$",
    ),
    "sched:sched_process_fork": (
        "comm={parent_comm:text} pid={parent_pid} child_comm={child_comm:text} "
        "child_pid={child_pid}$",
    ),
    "sched:sched_process_exec": ("filename={filename:text} pid={pid} old_pid={old_pid}$",),
    "sched:sched_process_exit": ("comm={comm:text} pid={pid} prio={prio}",),
    "sched:sched_stat_runtime": ("comm={comm:text} pid={pid} runtime={runtime:unsigned} ",),
    "irq:irq_handler_entry": ("irq={irq} name={name:text}$",),
    "irq:irq_handler_exit": ("irq={irq} ret={ret:truth}$",),
    "irq:softirq_entry": _SOFTIRQ,
    "irq:softirq_exit": _SOFTIRQ,
    "irq:softirq_raise": _SOFTIRQ,
    "raw_syscalls:sys_enter": (r"NR {id} \({args:hex_list}\)",),
    "raw_syscalls:sys_exit": ("NR {id} = {ret}$",),
    "net:net_dev_queue": (_PACKET,),
    "net:net_dev_xmit": (_PACKET + " rc={rc}",),
    "net:netif_rx": (_PACKET,),
    "net:netif_receive_skb": (_PACKET,),
    "net:net_dev_start_xmit": (
        "dev={name:word} queue_mapping={queue_mapping} skbaddr={skbaddr:hex} .* "
        "protocol={protocol:short_hex} ip_summed={ip_summed} len={len} data_len={data_len} "
        "network_offset={network_offset} .* gso_size={gso_size} gso_segs={gso_segs} ",
    ),
    "skb:skb_copy_datagram_iovec": ("skbaddr={skbaddr:hex} len={len}",),
    "skb:consume_skb": ("skbaddr={skbaddr:hex}(?: location={location_name:function})?",),
    "skb:kfree_skb": (
        r"skbaddr={skbaddr:hex}(?: rx_sk=\S+)? protocol={protocol} "
        "location={location_name:function}(?: reason: {reason_name:word})?",
    ),
    "block:block_rq_issue": (
        "{dev:device} {rwbs:word} {bytes} " + _REQUEST + r" \[{comm:text}\]$",
    ),
    "block:block_rq_complete": ("{dev:device} {rwbs:word} " + _REQUEST + r" \[{error}\]$",),
    "kvm:kvm_entry": ("vcpu {vcpu_id}(?:,? rip {rip:hex})?",),
    "kvm:kvm_exit": ("(?:vcpu {vcpu_id} )?reason {exit_reason_name:text} rip {guest_rip:hex}",),
    "kvm:kvm_inj_virq": ("(?:Soft/INTn|IRQ) {vector:hex}", "irq {vector}"),
    "kvm:kvm_apic_accept_irq": ("apicid {apicid:hex} vec {vec}",),
    "kvm:kvm_vcpu_wakeup": ("{waited:truth} time {ns:unsigned} ns(?:, polling {valid:truth})?",),
    "ftrace:function": ("{ip_name:function}(?: <-(?:- )?{parent_ip_name:function})?",),
    "ftrace:funcgraph_entry": (r"[^|]*\|{depth:indent}{func_name:function}\(",),
    "ftrace:funcgraph_exit": (r"[^|]*\|{depth:indent}(?:\}|\S+\()",),
    "ftrace:print": ("{ip_name:function}: {buf:text}$",),
}

# The bits of `prev_state` since Linux 4.14. `+` marks preemption.
_STATE_BITS = dict(zip("SDTtXZPI+", (1 << bit for bit in range(9)), strict=True))
_STATE_TABLE = "".join(f', {{ {bit}, "{letter}" }}' for letter, bit in _STATE_BITS.items())
_PRINT_FORMATS = {"sched:sched_switch": f'__print_flags(REC->prev_state, "|"{_STATE_TABLE})'}
# The plug-in of libtraceevent 1.7 and earlier prints today's bits with the letters of Linux 2.6.
_PLUGIN_LETTERS = str.maketrans("xW", "PI")


def printed_hits(name: str, rows: Fields, texts: pa.Array, sink: Sink) -> Hits:
    """Make the hits of `system:event` from what follows each one's name, without outer spaces.

    `rows` is as `Hits` describes it. A hit that fits none of the `FORMS` keeps its `text`.
    """
    found: dict[str, list[pa.Array]] = {}
    for form in FORMS.get(name, ()):
        pattern, kinds = _compiled(form)
        parts = pc.extract_regex(texts, pattern)
        if parts.null_count < len(parts):
            for field, kind in kinds.items():
                found.setdefault(field, []).append(_column(pc.struct_field(parts, field), kind))
            texts = pc.if_else(parts.is_valid(), None, texts)
        if texts.null_count == len(texts):
            break
    columns = {field: pc.coalesce(*parts) for field, parts in found.items()}
    if left := len(texts) - texts.null_count:
        columns["text"] = texts
        sink.report(UNPARSED, left * (name in FORMS), event=name)
    fields = {f: as_text(c) if pa.types.is_string(c.type) else c for f, c in columns.items()}
    return Hits(Tracepoint(name, print_format=_PRINT_FORMATS.get(name, "")), rows, fields)


@cache
def _compiled(form: str) -> tuple[str, dict[str, str]]:
    """Return a form's regular expression, and the kind of each of its fields."""
    slot = re.compile(r"\{(\w+)(?::(\w+))?\}")
    kinds = {field: kind or "decimal" for field, kind in slot.findall(form)}
    return "^" + slot.sub(
        lambda m: _KINDS[kinds[m[1]]][0].replace("(?F", f"(?P<{m[1]}>"), form
    ), kinds


def _column(printed: pa.Array, kind: str) -> pa.Array:
    """Convert a field's text. An optional part that is absent is empty, and becomes null."""
    if kind != "text":
        printed = pc.if_else(pc.equal(printed, ""), None, printed)
    return _KINDS[kind][1](printed)


def _each(convert: Callable[[str], int]) -> Callable[[pa.Array], pa.Array]:
    """Convert a column that has few distinct values, a value at a time."""

    def column(printed: pa.Array) -> pa.Array:
        coded = printed.dictionary_encode()
        return pa.array(map(convert, coded.dictionary.to_pylist()), pa.int64()).take(coded.indices)

    return column


def _hex(digits: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise("0x", digits, "").cast(pa.uint64())


def _hex_list(printed: pa.Array) -> pa.Array:
    lists = pc.split_pattern(printed, ", ")
    return pa.ListArray.from_arrays(lists.offsets, _hex(lists.values), mask=lists.is_null())


def _state(letters: str) -> int:
    """Before Linux 4.14, `D|N` is an idle kernel thread and `x` a dying one."""
    letters = "I" if "N" in letters else letters.replace("x", "X")
    return sum(bit for letter, bit in _STATE_BITS.items() if letter in letters)


def _device(printed: str) -> int:
    major, minor = map(int, printed.split(","))
    return major << MINOR_BITS | minor


_HEX = "[0-9a-f]{1,16}"
# Each kind's regular expression, in which `(?F` opens the field, and its conversion. The numbers
# of digits are those that cannot overflow.
_KINDS: dict[str, tuple[str, Callable[[pa.Array], pa.Array]]] = {
    "decimal": (r"(?F-?\d{1,18})\b", lambda printed: printed.cast(pa.int64())),
    "unsigned": (r"(?F18446744073709551615|\d{1,19})\b", lambda text: text.cast(pa.uint64())),
    # A pointer may also be `(nil)`, or `(____ptrval____)` early in a boot.
    "hex": (rf"(?:(?:0x)?(?F{_HEX})\b|\(\w+\))", _hex),
    "short_hex": (r"0x(?F[0-9a-f]{1,8})\b", lambda digits: _hex(digits).cast(pa.int64())),
    "hex_list": (rf"(?F{_HEX}(?:, {_HEX})*)", _hex_list),
    "text": ("(?F.*)", lambda printed: printed),
    "word": (r"(?F\S+)", lambda printed: printed),
    # An address with no symbol is left out, as are a symbol's offset and module.
    "function": (
        r"(?:(?:0x[0-9a-f]+|[0-9a-f]{16})\b|(?F[A-Za-z_][\w.$]*)(?:\+[\w/]+)?(?: \[\w+\])?)",
        lambda printed: printed,
    ),
    "truth": (r"(?F[a-z]+)", _each(lambda word: int(word in ("handled", "wait", "valid")))),
    "state": (r"(?F[A-Za-z|]+\+?)", _each(_state)),
    "plugin_state": (r"(?F[A-Za-z|]+\+?)", _each(lambda s: _state(s.translate(_PLUGIN_LETTERS)))),
    "device": (r"(?F\d{1,4},\d{1,7})", _each(_device)),
    # Two spaces, and two more for each level.
    "indent": ("(?F +)", _each(lambda spaces: len(spaces) // 2 - 1)),
}
