"""Real traffic inside real limits, and the notice for each thing that can run out."""

import socket
import subprocess
from contextlib import suppress

import pytest

from tests.lab.cgroup import Cgroup
from tests.lab.container import OURS
from tests.lab.load import FEW_PORTS, LOADS, LoadedProxy, Visitors
from tests.run.test_preflight import READ_ONLY_SYSCTLS
from tests.support.configs import ingress_entry, site
from tests.support.hurry import hurried
from tests.support.notices import await_no_notice, await_notice
from tests.support.waiting import eventually

pytestmark = pytest.mark.memory_matters

REQUESTS = LOADS["requests"] | {"Requests": 4000}


def runtime_of(container):
    return {name: value for name, value in container.daemon.environ().items() if name.startswith("GO")}


@pytest.mark.parametrize("kind", ["replica", "ingress", "sidecar"])
def test_every_load_is_carried_within_192_mib(lab, kind):
    proxy, cgroup = LoadedProxy(Visitors(lab), kind), lab.own(Cgroup(lab, mib=192))
    container = proxy.pod.start(*cgroup.enter, OURS)
    proxy.await_traffic()
    assert [proxy.carries(LOADS[name], cgroup) for name in ("downloads", "uploads", "connections")] == [True] * 3
    assert "With limits of 192 MiB, tailscaled gets GOMEMLIMIT=168MiB" in container.log
    assert container.status()["daemon_runtime"] == "GOMEMLIMIT=168MiB"


def test_the_runtime_follows_the_mode_and_the_users_own_values(lab):
    cgroup = lab.own(Cgroup(lab, mib=1024, cores=0.9))
    pod = lab.ingress_replica(CONTAINERBOOT_DRAIN="0", GOMAXPROCS="3")
    pod.proxies.put("ingress-config.json", {"svc:db": ingress_entry(("100.100.9.9", "10.43.0.9"))})
    container = pod.start(*cgroup.enter, OURS)
    assert runtime_of(container) == {"GOMAXPROCS": "3"}  # The kernel forwards all its traffic.
    container.stop()
    pod.proxies.put("serve-config.json", {"Services": {"svc:web": site("10.43.0.9", "web.lab.ts.net")}})
    container = pod.start(*cgroup.enter, OURS, env={"GOMAXPROCS": None})
    assert runtime_of(container) == {"GOMEMLIMIT": "939MiB", "GOGC": "40", "GOMAXPROCS": "1"}


def test_a_kill_for_memory_is_a_notice_with_the_limit_and_another_kill_is_not(lab):
    proxy = LoadedProxy(Visitors(lab), "sidecar", GOMEMLIMIT="4GiB", TS_ENABLE_METRICS="true")
    cgroup = lab.own(Cgroup(lab, mib=96))
    container = proxy.pod.start(*cgroup.enter, OURS)
    container.daemon.kill()
    container.await_log("Startup complete", times=2)
    assert container.status()["notices"] == []
    proxy.await_traffic()
    assert not proxy.carries(LOADS["downloads"], cgroup)
    await_notice(container, "limit", "memory ran out at the container's limit of 96 MiB")


def test_a_proxy_that_only_forwards_is_fitted_to_its_limit_once_it_was_killed_for_memory(lab):
    proxy, cgroup = LoadedProxy(Visitors(lab), "forward"), lab.own(Cgroup(lab, mib=56))
    container = proxy.pod.start(*cgroup.enter, OURS)
    assert runtime_of(container) == {}
    proxy.await_traffic()
    eventually(lambda: not proxy.carries(LOADS["connections"], cgroup) and cgroup.kills, 60)
    container.await_log("Startup complete", times=2)
    assert runtime_of(container) == {"GOMEMLIMIT": "64MiB"}


def test_4000_requests_are_answered_with_1000_local_ports(lab):
    proxy = LoadedProxy(Visitors(lab), "replica")
    proxy.pod.sh(FEW_PORTS)
    proxy.pod.start()
    proxy.await_traffic()
    assert proxy.answered(REQUESTS) == 4000


def test_a_hosts_sysctl_is_left_alone(lab):
    pod = lab.sidecar(CONTAINERBOOT_SERVE="tcp:80=8080")
    pod.sh("ip link add docker0 type bridge")
    pod.start()
    assert pod.sh("sysctl -n net.ipv4.tcp_tw_reuse") != "1\n"


def test_a_pod_that_may_set_no_sysctl_names_its_ports_and_does_not_blame_the_backend(lab):
    proxy = LoadedProxy(Visitors(lab), "replica", TS_ENABLE_METRICS="true")
    proxy.pod.sh("sysctl -qw net.ipv4.ip_local_port_range='40000 40199'")
    container = proxy.pod.start(*hurried("limits"), prepare=READ_ONLY_SYSCTLS)
    proxy.await_traffic()
    assert proxy.answered(REQUESTS | {"Requests": 1500}) < 1500
    await_notice(container, "limit", "lack of local ports: connections to one backend hold nearly all 200")
    assert "takes no connection" not in container.log


def test_tailscaled_near_its_limit_on_open_files_is_a_notice(lab):
    container = lab.sidecar(TS_ENABLE_METRICS="true").start(*hurried("limits"))
    daemon = container.daemon
    idle = [lab.own(socket.socket(socket.AF_UNIX)) for _ in range(200)]
    for connection in idle:
        connection.connect(str(container.path("/tmp/tailscaled.sock")))
    eventually(lambda: daemon.num_fds() > 200)
    subprocess.run(["prlimit", f"--pid={daemon.pid}", f"--nofile={(limit := daemon.num_fds() + 15)}"], check=True)
    await_notice(container, "limit", f"nearly all of the {limit} files")
    for connection in idle:
        connection.close()
    await_no_notice(container, "limit")


def test_address_translation_with_no_port_left_is_a_notice(lab):
    """One port stands in for 64,000."""
    backend = lab.host()
    pod = lab.proxy(TS_DEST_IP=backend.ipv4, TS_ENABLE_METRICS="true")
    container = pod.start(*hurried("limits"))
    pod.add_flows(f"-p udp -s 10.9.0.1 -d 10.9.0.2 --sport {port} --dport 9 -t 120" for port in range(1, 10_001))
    pod.sh(f"iptables-legacy -t nat -I POSTROUTING -p udp --dport 9 -j SNAT --to {pod.ipv4}:5000")

    def overrun():
        for _ in range(50):
            with pod.open_socket(backend.ipv4, socket.SOCK_DGRAM) as client, suppress(OSError):
                client.sendto(b"", (backend.ipv4, 9))
        return "no port left to translate" in container.log

    eventually(overrun, interval=0.2)
