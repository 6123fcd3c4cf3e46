"""Containers' names, addresses and devices, held to how the host was set up."""

import json

import pytest

import tracekit
from tests.support.command import run_tracekit
from tests.support.environment import unpacked
from tests.support.perf_tables import tuples
from tests.support.perfetto import open_trace
from tracekit.model.topology import container_name

ID, POD = "3d8d659f4d4d" + "a" * 52, "a8d5571f-e571-fe6e-aa6f-28d9ea3cde59"
POD_SLICE = f"/kubepods.slice/kubepods-pod{POD.replace('-', '_')}.slice"


@pytest.mark.parametrize(
    ("cgroup", "name"),
    [
        (f"/system.slice/docker-{ID}.scope", "docker:3d8d659f4d4d"),
        (f"/docker/{ID}/init.scope", "docker:3d8d659f4d4d"),
        (
            f"/user.slice/user@1000.service/user.slice/libpod-{ID}.scope/container",
            "podman:3d8d659f4d4d",
        ),
        (f"{POD_SLICE}/cri-containerd-{ID}.scope", "pod:a8d5571f/3d8d659f4d4d"),
        (f"{POD_SLICE}/crio-{ID}.scope", "pod:a8d5571f/3d8d659f4d4d"),
        (f"/kubepods/burstable/pod{POD}/{ID}", "pod:a8d5571f/3d8d659f4d4d"),
        (
            f"/system.slice/containerd.service{POD_SLICE[15:]}:cri-containerd:{ID}",
            "pod:a8d5571f/3d8d659f4d4d",
        ),
        (f"/docker/{'b' * 64}{POD_SLICE}/docker-{ID}.scope", "pod:a8d5571f/3d8d659f4d4d"),
        (POD_SLICE, "pod:a8d5571f"),
        (f"/ecs/task/{ID}", "container:3d8d659f4d4d"),
        ("/lxc.payload.web/system.slice/nginx.service", "lxc:web"),
        (
            "/system.slice/system-postgresql.slice/postgresql@17\\x2dmain.service",
            "postgresql@17-main.service",
        ),
        ("/batch/low", "/batch/low"),
    ],
)
def test_names(cgroup, name):
    assert container_name(cgroup) == name


def host(name):
    folder = unpacked("root-causes") / name
    truth = json.loads((folder / "truth/truth.json").read_text())
    return folder / "captures", truth["containers"]


@pytest.mark.parametrize("name", ["throttled", "pool"])
def test_cgroups_addresses_and_devices_are_true(name):
    captures, containers = host(name)
    trace = tracekit.load(captures)
    true = {int(pid): each["cgroup"] for each in containers.values() for pid in each["processes"]}
    for table in ("samples", "thread_states"):
        found = tuples(
            trace, f"select distinct pid, cgroup from {table} where pid in {tuple(true)}"
        )
        assert len(found) >= len(containers)
        assert all(true[pid] == cgroup for pid, cgroup in found)
    listed = tuples(trace, "select container, addresses, devices from _containers")
    for each in containers.values():
        [(label, *ties)] = (row for row in listed if container_name(each["cgroup"]) in row[0])
        assert ties == [each["address"], each["veth"]]
        assert label.endswith(".scope") or label.split()[0] in each["processes"].values()


def test_screens_and_perfetto_use_the_names(tmp_path):
    captures, containers = host("throttled")
    label = f"gunicorn ({container_name(containers['shop']['cgroup'])})"
    assert label in run_tracekit("profile", captures, "--by", "container").stdout
    assert label in run_tracekit("info", captures).stdout
    tracekit.load(captures).write(tmp_path / "a.pftrace")
    with open_trace(tmp_path / "a.pftrace") as perfetto:
        assert (f"host: {label}",) in perfetto.tuples("select name from process")
