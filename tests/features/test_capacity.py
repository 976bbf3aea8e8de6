"""Real traffic inside real limits, and the notice for each thing that can run out."""

import re
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from containerboot.base.limits import MIB
from tests.lab.cgroup import Cgroup
from tests.lab.container import CONTROL, OURS
from tests.lab.load import FEW_PORTS, LOADS, LoadedProxy, Visitors
from tests.run.test_preflight import READ_ONLY_SYSCTLS
from tests.support.configs import ingress_entry, site
from tests.support.hurry import hurried
from tests.support.notices import await_no_notice, await_notice
from tests.support.old_kernel import without_calls
from tests.support.waiting import eventually, throughout

pytestmark = pytest.mark.memory_matters

REQUESTS = LOADS["requests"] | {"Requests": 4000}
SO_RCVBUFFORCE = 33


def runtime_of(container):
    return {name: value for name, value in container.daemon.environ().items() if name.startswith("GO")}


def receive_buffers(pod):
    """{inode: bytes asked for} of the UDP sockets on every address."""
    found = re.findall(r"ino:(\d+).*?,rb(\d+)", pod.sh("ss -uanme src 0.0.0.0; ss -uanme src [::]"), re.DOTALL)
    return {inode: int(doubled) // 2 for inode, doubled in found}


@pytest.mark.parametrize("kind", ["replica", "ingress", "sidecar"])
def test_every_load_is_carried_within_192_mib(lab, kind):
    proxy, cgroup = LoadedProxy(Visitors(lab), kind), lab.own(Cgroup(lab, mib=192))
    container = proxy.pod.start(*cgroup.enter, OURS)
    proxy.await_traffic()
    assert [proxy.carries(LOADS[name], cgroup) for name in ("downloads", "uploads", "connections")] == [True] * 3
    assert "With limits of 192 MiB, tailscaled gets GOMEMLIMIT=168MiB" in container.log
    assert container.status()["daemon_runtime"] == "GOMEMLIMIT=168MiB"
    assert "GOMEMLIMIT=168MiB" in container.exec(CONTROL, "status").stdout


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


def test_receive_buffers_stay_small_through_a_rebind_and_a_restart_of_tailscaled(lab):
    proxy, cgroup = LoadedProxy(Visitors(lab), "replica"), lab.own(Cgroup(lab, mib=256))
    container = proxy.pod.start(*cgroup.enter, *hurried("limits"))

    def await_small_sockets(but=()):
        def are_new_and_small():
            buffers = receive_buffers(proxy.pod)
            return buffers.keys().isdisjoint(but) and [*buffers.values()].count(768 * 1024) == 2 and buffers

        return eventually(are_new_and_small)

    first = await_small_sockets()
    container.await_log("UDP sockets now buffer 768 KiB")
    assert re.search(r"UDP buffer +768 KiB", container.exec(CONTROL, "status").stdout)
    container.tailscale("debug", "rebind")
    second = await_small_sockets(but=first)
    proxy.await_traffic()
    assert proxy.carries(LOADS["uploads"], cgroup)
    container.daemon.kill()
    status = eventually(lambda: (status := container.report())["daemon_restarts"] and status)
    assert status["receive_buffer_bytes"] is None or 768 * 1024 in receive_buffers(proxy.pod).values()
    await_small_sockets(but=second)


@pytest.mark.parametrize(
    ("kind", "cores", "wrap"),
    [("replica", 1.5, ()), ("forward", None, ()), ("replica", None, without_calls("clone3"))],
    ids=["a CPU limit", "only a forward", "a seccomp filter"],
)
def test_receive_buffers_are_left_alone_where_shrinking_could_harm(lab, kind, cores, wrap):
    proxy, cgroup = LoadedProxy(Visitors(lab), kind), lab.own(Cgroup(lab, mib=256, cores=cores))
    container = proxy.pod.start(*cgroup.enter, OURS, wrap=wrap)
    proxy.await_traffic()
    throughout(lambda: [*receive_buffers(proxy.pod).values()].count(7 * MIB) == 2, 1)
    assert container.status()["receive_buffer_bytes"] is None


SHRINK_OWN_SOCKETS = """
import os, socket, sys
from containerboot.features.capacity.receive_buffers import shrink
option, most, *sizes = map(int, sys.argv[1:])
own = [socket.socket(type=socket.SOCK_DGRAM) for _ in sizes]
for each, size in zip(own, sizes):
    each.setsockopt(socket.SOL_SOCKET, option, size)
    each.bind(("127.0.0.1", 0))
    each.setblocking(False)
descriptors = os.listdir("/proc/self/fd")
assert len(shrink(os.getpid(), most)) == 1 and os.listdir("/proc/self/fd") == descriptors
assert not any(os.get_blocking(each.fileno()) for each in own)
print(*(each.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF) // 2 for each in own))
"""


@pytest.mark.parametrize("has_net_admin", [True, False])
def test_a_buffer_is_neither_raised_nor_cut_to_the_hosts_ceiling(lab, has_net_admin):
    ceiling = int(Path("/proc/sys/net/core/rmem_max").read_text())
    option, most = (SO_RCVBUFFORCE, 2 * ceiling) if has_net_admin else (socket.SO_RCVBUF, ceiling // 2)
    drop = [] if has_net_admin else ["setpriv", "--bounding-set=-net_admin"]
    argv = [*lab.host().enter(), *drop, sys.executable, "-c", SHRINK_OWN_SOCKETS, option, most, 2 * most, most // 2]
    assert subprocess.check_output([*map(str, argv)], text=True).split() == [str(most), str(most // 2)]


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
