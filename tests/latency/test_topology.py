"""Hosts, guests and their names."""

import numpy as np

from tests.latency.staging import XENTRACE, Stage
from tracekit.model.topology import Topology


def test_every_domain_is_a_machine_even_if_it_recorded_nothing():
    stage = Stage()
    stage.add("_domains", XENTRACE, 0, domain=7)
    topology = Topology(stage.derive())
    assert topology.hypervisor_of_host == {"dom0": "xen"}
    assert [guest.name for guest in topology.guests("dom0")] == ["dom0", "web", "hog", "d7"]
    assert topology.machine("far").host is None
    found = topology.guest_numbers(np.array([0, 0, 0, -1]), np.array([2, 9, -1, 2]))
    assert found.tolist() == [topology.names.index("hog"), -1, -1, -1]


def test_only_a_hosts_backend_leads_to_a_guest():
    topology = Topology(Stage().derive())
    asked = ("dom0", "vif2.0"), ("dom0", "eth0"), ("dom0", None), ("far", "vif2.0")
    found = [topology.guest_behind(*interface) for interface in asked]
    assert found == [topology.names.index("hog"), -1, -1, -1]


def test_a_host_whose_capture_has_threads_runs_kvm():
    stage = Stage()
    stage.add("_domains", "far/perf", 0, domain=900, name="hog")
    stage.thread("far", 901, "CPU 0/KVM", (0, "running", 0), 100)
    topology = Topology(stage.derive())
    assert topology.hypervisor_of_host == {"dom0": "xen", "far": "kvm"}
    assert topology.machine("far").host == "far"
    names = [topology.unique_name(*guest) for guest in (("far", 900), ("dom0", 2), ("dom0", 1))]
    assert names == ["far/d900", "dom0/d2", "web"]
