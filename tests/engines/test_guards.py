"""What an engine and its containers can reach of the machine. Nothing here tries to write."""

import pytest

from tests.engines import registry
from tests.engines.docker import Docker
from tests.engines.machine import KUBELET_SYSCTLS

pytestmark = pytest.mark.engine


def test_an_engine_and_a_privileged_container_may_write_only_their_networks_settings(lab):
    docker = Docker(lab)
    machine, image = docker.machine, registry.OTHERS["curl"]
    for name, value in KUBELET_SYSCTLS.items():
        assert machine.run("sysctl", "-n", name).stdout == f"{value}\n"
    assert {line.split(":")[2] for line in machine.run("cat", "/proc/self/cgroup").stdout.splitlines()} == {"/"}
    for directory in ("/proc/sys/kernel", "/proc/sys/vm", "/proc/sys/fs", "/sys/module", "/sys/kernel"):
        assert machine.run("find", directory, "-maxdepth", "3", "-type", "f", "-writable").stdout == ""

    docker.pull(image)
    find = ["/proc/sys", "/sys", "-maxdepth", "4", "-type", "f", "-writable"]
    writable = docker("run", "--privileged", "--user=0", "--entrypoint=find", image, *find).stdout.split()
    assert "/proc/sys/net/ipv4/ip_forward" in writable
    assert [path for path in writable if not path.startswith(("/proc/sys/net/", "/sys/fs/cgroup/"))] == []
