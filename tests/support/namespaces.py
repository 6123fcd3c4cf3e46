"""A client, a router and a server, each in a network namespace made for one test.

    client c0 ── r0 router r1 ── s0 server

The namespaces have no link to anything else.
"""

import json
import secrets
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.environment import peer, privileged

CLIENT, ROUTER, SERVER = "192.0.2.2", "198.51.100.1", "198.51.100.2"
CLIENT6, ROUTER6, SERVER6 = "2001:db8:1::2", "2001:db8:2::1", "2001:db8:2::2"
_TRAFFIC = Path(__file__).with_name("traffic.py")
_LONGEST_RUN_S = 60
_TCPDUMP_OPTIONS = "-n --immediate-mode -Z root -B 16384 -s 200 --time-stamp-precision=nano"


class Lab:
    def __init__(self, folder, cleanup):
        self.folder, self._cleanup = folder, cleanup
        self._prefix = f"tracekit-{secrets.token_hex(4)}-"
        for host in ("client", "router", "server"):
            privileged("ip", "netns", "add", self._prefix + host)
            cleanup.callback(privileged, "ip", "netns", "delete", self._prefix + host)
        self._link("client", "c0", "r0", (CLIENT, CLIENT6), ("192.0.2.1", "2001:db8:1::1"))
        self._link("server", "s0", "r1", (SERVER, SERVER6), (ROUTER, ROUTER6))
        for setting in ("ipv4/ip_forward", "ipv6/conf/all/forwarding"):
            privileged(*self._inside("router"), "sh", "-c", f"echo 1 > /proc/sys/net/{setting}")

    def _link(self, host, device, router_device, addresses, gateways):
        router = self._prefix + "router"
        self.run(
            host, f"ip link add name {device} type veth peer name {router_device} netns {router}"
        )
        for where, name, ours in ((host, device, addresses), ("router", router_device, gateways)):
            self.run(where, f"ip link set dev {name} addrgenmode none up")
            self.run(where, f"ip address add {ours[0]}/24 dev {name}")
            self.run(where, f"ip address add {ours[1]}/64 dev {name} nodad")
        self.run("router", f"ip address add fe80::1/64 dev {router_device} nodad")
        for gateway in gateways:
            self.run(host, f"ip route add default via {gateway}")

    def _inside(self, host):
        return "ip", "netns", "exec", self._prefix + host

    def run(self, host, command):
        program, *arguments = command.split()
        return privileged(*self._inside(host), peer(program), *arguments)

    def nft(self, hook, *rules):
        """Add rules to the router, at `forward` or at NAT's `prerouting` or `postrouting`."""
        kind = "filter" if hook == "forward" else "nat"
        self.run("router", "nft add table inet lab")
        self.run(
            "router", f"nft add chain inet lab {hook} {{ type {kind} hook {hook} priority 0 ; }}"
        )
        for rule in rules:
            self.run("router", f"nft add rule inet lab {hook} {rule}")

    def dropped(self):
        """Sum the counters of the router's rules."""
        rules = json.loads(self.run("router", "nft --json list ruleset"))["nftables"]
        steps = (step for item in rules for step in item.get("rule", {}).get("expr", []))
        return sum(step["counter"]["packets"] for step in steps if "counter" in step)

    def _start(self, host, *command):
        """Start a program, and wait for its first line of output."""
        process = subprocess.Popen(
            [*self._inside(host), *map(str, command)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)
        while "listening" not in (line := process.stdout.readline()):
            assert line, f"{command} ended before it was ready"
        return process

    def serve(self):
        return self._start("server", sys.executable, "-I", _TRAFFIC, "serve")

    @contextmanager
    def capturing(self, *taps):
        """Each tap is a host, an interface, and any further arguments for tcpdump."""
        self.serve()
        dumps = []
        for host, name, *more in taps:
            options = "-i", name, "-w", self.folder / f"{name}.pcap", *_TCPDUMP_OPTIONS.split()
            dumps.append(self._start(host, peer("tcpdump"), *options, *more))
        yield
        time.sleep(0.3)
        for dump in dumps:
            dump.send_signal(signal.SIGINT)
            assert "\n0 packets dropped by kernel" in dump.communicate(timeout=_LONGEST_RUN_S)[0]

    def client(self, *arguments, under=()):
        """Run a client of `traffic.py`, and return for each request whether it was answered."""
        command = [*under, *self._inside("client"), sys.executable, "-I", _TRAFFIC, *arguments]
        output = subprocess.check_output(list(map(str, command)), timeout=_LONGEST_RUN_S)
        return json.loads(output)


@contextmanager
def lab_in(folder):
    folder.mkdir()
    with ExitStack() as cleanup:
        yield Lab(folder, cleanup)
