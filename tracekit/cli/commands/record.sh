#!/bin/sh
# Records this machine for tracekit, with the stock tools, into one archive. Run it as root.
set -eu

usage() {
    cat <<'END'
usage: sh record.sh [-t SECONDS] [-i INTERFACE]... [-f FILTER] [-p PID] [-w] [-g] [-n] [-o FILE]
  -t  how long to record (default 10); Ctrl-C ends it early
  -i  an interface to capture on (default: those that suit this machine)
  -f  a tcpdump filter, such as 'port 443'
  -p  record only this process, and capture in its network namespace
  -w  keep whole packets, so that requests can be named. They may hold secrets
  -g  also record the stack at which each thread sleeps
  -n  only say what would be run
  -o  the archive to write (default: HOST-DATE.tar.gz)
END
}
fail() { echo "record.sh: $*" >&2; exit 1; }
has() { command -v "$1" >/dev/null 2>&1; }

seconds=10 interfaces='' filter='' pid='' snap=100 stacks='' is_dry=''
host=$(uname -n | cut -d. -f1)
archive=$host-$(date +%Y%m%d-%H%M%S).tar.gz
while getopts t:i:f:p:wgno:h option; do
    case $option in
    t) seconds=$OPTARG ;;
    i) interfaces="$interfaces $OPTARG" ;;
    f) filter=$OPTARG ;;
    p) pid=$OPTARG ;;
    w) snap=262144 ;;
    g) stacks=/call-graph=fp/ ;;
    n) is_dry=1 ;;
    o) archive=$OPTARG ;;
    h) usage; exit 0 ;;
    *) usage >&2; exit 2 ;;
    esac
done
[ "$OPTIND" -gt $# ] || { usage >&2; exit 2; }
case $seconds in '' | 0* | *[!0-9]*) fail "-t takes whole seconds from 1, not '$seconds'" ;; esac
case $pid in *[!0-9]*) fail "-p takes a process id, not '$pid'" ;; esac
[ -z "$pid" ] || [ -d "/proc/$pid" ] || fail "there is no process $pid"
[ "$(id -u)" = 0 ] || fail "run this as root"
[ ! -e "$archive" ] || fail "$archive exists; choose another with -o"
[ -d "$(dirname "$archive")" ] || fail "there is no folder $(dirname "$archive")"

# What kind of machine this is.
if [ -n "$pid" ]; then kind="process $pid"
elif grep -qs control_d /proc/xen/capabilities; then kind="a Xen dom0"
elif grep -qs anon_inode:kvm-vcpu /proc/[0-9]*/maps; then kind="a KVM host"
elif grep -Eq '^ *(veth|cali|lxc)' /proc/net/dev; then kind="a container host"
elif [ -s /sys/hypervisor/type ] || grep -qsw hypervisor /proc/cpuinfo; then kind="a guest"
else kind="a Linux machine"
fi

# Where to capture. On a hypervisor each interface gets a file, as its name tells whose it is.
enter=''
if [ -n "$pid" ] && [ "$(readlink "/proc/$pid/ns/net")" != "$(readlink /proc/self/ns/net)" ]; then
    has nsenter || fail "process $pid is in another network namespace, which takes nsenter"
    enter="nsenter -t $pid -n"
fi
if [ -z "$interfaces" ] && [ -z "$pid" ] && [ "$kind" != "a container host" ]; then
    for device in /sys/class/net/*/; do
        [ $(($(cat "$device/flags") & 1)) = 1 ] || continue # It is down.
        [ -d "$device/bridge" ] || interfaces="$interfaces $(basename "$device")"
    done
    [ "$(echo "$interfaces" | wc -w)" -le 32 ] || fail "there are many interfaces; choose with -i"
fi
[ -n "$interfaces" ] || interfaces=any
if [ -z "$filter" ] && [ -n "${SSH_CONNECTION:-}" ]; then
    filter="not port $(echo "$SSH_CONNECTION" | cut -d' ' -f2)"
fi

# The tracepoints that tracekit interprets, as far as this kernel has them.
wanted="sched:sched_waking sched:sched_migrate_task net:net_dev_queue net:net_dev_start_xmit
    net:net_dev_xmit net:netif_rx net:netif_receive_skb skb:kfree_skb skb:skb_copy_datagram_iovec"
[ -n "$pid" ] || wanted="$wanted irq:irq_handler_entry irq:irq_handler_exit irq:softirq_entry
    irq:softirq_exit block:block_rq_issue block:block_rq_complete"
[ "$kind" != "a KVM host" ] || wanted="$wanted kvm:kvm_entry kvm:kvm_exit kvm:kvm_vcpu_wakeup
    kvm:kvm_inj_virq kvm:kvm_msi_set_irq kvm:kvm_apic_accept_irq kvm:kvm_halt_poll_ns
    kvm:kvm_userspace_exit"
tracer='' available=''
if has perf && perf version >/dev/null 2>&1; then
    tracer=perf available=$(perf list --raw-dump tracepoint 2>/dev/null | tr ' ' '\n')
elif has trace-cmd && [ -z "$pid" ]; then
    tracer=trace-cmd available=$(trace-cmd list -e 2>/dev/null || true)
fi
events=''
for name in sched:sched_switch $wanted; do
    echo "$available" | grep -qx "$name" || continue
    [ "$tracer $name" != "perf sched:sched_switch" ] || name=$name$stacks
    events="$events -e $name"
done

# Calls its arguments with a log's name and each recorder's command line.
each_recorder() {
    for name in $interfaces; do
        has tcpdump || break
        # A bridge shows the packets that it forwards only while it is promiscuous.
        if [ -d "/sys/class/net/$name/bridge" ]; then mode=''; else mode=-p; fi
        # shellcheck disable=SC2086
        "$@" "tcpdump-$name" $enter tcpdump -i "$name" $mode -s "$snap" -B 16384 -Z root \
            --time-stamp-precision=nano -w "$name.pcap" ${filter:+"$filter"}
    done
    if [ "$tracer" = perf ]; then
        if [ -n "$pid" ]; then scope="-p $pid --switch-events"; else scope=-a; fi
        # shellcheck disable=SC2086
        "$@" perf perf record $scope $cgroups -k CLOCK_MONOTONIC -m 1024 -N -o perf.data \
            -e cpu-clock/freq=499,call-graph=fp/ $events
    elif [ "$tracer" = trace-cmd ] && [ -n "$events" ]; then
        # shellcheck disable=SC2086
        "$@" trace-cmd trace-cmd record -o trace.dat -B tracekit -C mono -b 16384 $events
    fi
    if [ "$kind" = "a Xen dom0" ] && has xentrace; then
        "$@" xentrace xentrace -D -S 1024 -e 0x2f000 xentrace.bin
    fi
}
show() { shift; echo "    $*"; }
# A recorder gets a session of its own, so that Ctrl-C reaches only this script.
start() {
    log=$1
    shift
    setsid "$@" >"../$log" 2>&1 </dev/null &
    recorders="$recorders $!:$log"
}
is_running() { grep -qs '^State:.[^Z]' "/proc/${1%%:*}/status"; }
# Only SIGINT makes trace-cmd write its file, and it ignores the signal while it starts.
stop() {
    for each in $recorders; do
        if [ "${each#*:}" != trace-cmd ]; then kill "${each%%:*}" 2>/dev/null || true; continue; fi
        while is_running "$each" && [ ! -e trace.dat ]; do kill -INT "${each%%:*}"; sleep 1; done
    done
    for each in $recorders; do wait "${each%%:*}" 2>/dev/null || true; done
    recorders=''
}
# As `ps -eLo pid,tid,comm,args` prints them, which BusyBox's ps cannot.
list_guests_threads() {
    echo "PID TID COMMAND COMMAND"
    { grep -ls anon_inode:kvm-vcpu /proc/[0-9]*/maps || true; grep -ls '^vhost-' /proc/[0-9]*/comm; } |
        cut -d/ -f3 | while read -r process; do
            arguments=$(tr '\0\n' '  ' <"/proc/$process/cmdline") || continue
            for task in "/proc/$process/task"/*; do
                echo "$process ${task##*/} $(cat "$task/comm") $arguments"
            done
        done 2>/dev/null
}

umask 077
work=$(mktemp -d) recorders='' cgroups=''
trap 'stop; rm -rf "$work"' EXIT
trap 'exit 1' INT TERM HUP
if [ "$tracer" = perf ] && perf record -q -N --all-cgroups -e dummy -o "$work/probe" true 2>/dev/null; then
    cgroups=--all-cgroups
fi
plan=$(each_recorder show)
[ -n "$plan" ] || fail "none of tcpdump, perf and trace-cmd is installed"
echo "This is $kind. To record it for $seconds s, these will run:"
echo "$plan"
has tcpdump || echo "tcpdump is not installed, so no request will be seen."
[ -n "$tracer" ] || echo "perf is not installed, so no scheduling will be seen."
if [ "$snap" = 100 ]; then
    echo "$archive will hold the first 100 bytes of each packet: its headers, and little more."
else
    echo "$archive will hold whole packets, with any passwords or personal data in them."
fi
echo "It will also hold the names of processes and cgroups, their stacks, and the kernel's symbols."
[ "$kind" != "a KVM host" ] || echo "It will hold the guests' QEMU command lines."
[ -z "$is_dry" ] || exit 0

case $archive in /*) ;; *) archive=$PWD/$archive ;; esac
mkdir "$work/$host"
cd "$work/$host"
each_recorder start
for each in $recorders; do
    while [ "${each#*:}" = perf ] && is_running "$each" && [ ! -s perf.data ]; do sleep 1; done
done
trap 'seconds=0' INT TERM HUP
echo "Recording now. Ctrl-C ends it early."
while [ "$seconds" -gt 0 ]; do sleep 1 || true; seconds=$((seconds - 1)); done
trap '' INT TERM HUP
sleep 1 # The kernel holds packets back from tcpdump for up to a second.
for each in $recorders; do
    is_running "$each" || { echo "${each#*:} ended early:"; tail -n 5 "../${each#*:}"; } >&2
done
stop
(cd .. && grep -Hs '^[1-9].* dropped by kernel' tcpdump-* >&2) || true

[ -z "$tracer" ] || cat /proc/kallsyms >kallsyms
if [ "$kind" = "a Xen dom0" ] && has xl; then
    xl info >xl-info.txt && xl list -c >xl-list.txt || echo "xl failed, so domains have no names." >&2
elif [ "$kind" = "a KVM host" ]; then
    list_guests_threads >ps.txt
    for process in /proc/[0-9]*; do grep -Hs '^iff:' "$process"/fdinfo/* || true; done >tap-owners.txt
fi
find . -name '*.pcap' -o -name '*.dat*' -o -name '*.bin' | grep -q . || fail "nothing was recorded"
tar -C "$work" -czf "$archive" "$host"
echo "Wrote $archive. Read it with: tracekit latency $(basename "$archive")"
