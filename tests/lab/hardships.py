"""What a host does to a container: a full disk, a pause, no pids or descriptors, flushes, and a second tailscaled."""

import os
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.lab.tailnet import AUTH_KEY
from tests.support.waiting import eventually

FLUSH_FIREWALL = "for t in filter nat mangle; do iptables -t $t -F; ip6tables -t $t -F; done; nft flush ruleset"
FLUSH_ROUTES = "ip route flush table 52; ip -6 route flush table 52"
# `ip rule flush` takes the kernel's own rule for the main table too, which whoever flushes puts back.
FLUSH_RULES = "for f in -4 -6; do ip $f rule flush; ip $f rule add priority 32766 lookup main; done"


class SmallDisk:
    """A volume of its own under a Pod's state directory."""

    def __init__(self, pod):
        self._world, self._path = pod.world, pod.state
        self._world.sh(f"mount -t tmpfs -o size=2m,mode=700 none {self._path}")

    @contextmanager
    def full(self):
        self._world.sh(f"cat /dev/zero >{self._path}/filler", check=False)
        try:
            yield
        finally:
            self._world.sh(f"rm {self._path}/filler")

    def close(self):
        self._world.sh(f"umount --lazy {self._path}")


def hide_procfs_of_flows(container):
    """As on Ubuntu's kernels. The rest of /proc/net goes with it."""
    own = f"/proc/{container.status()['pid']}/net"
    hidden = container.exec("mount", "-t", "tmpfs", "none", own)
    assert hidden.returncode == 0, hidden.stderr


def _signal(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@contextmanager
def paused(container):
    processes = container.processes()
    _signal(processes, signal.SIGSTOP)
    try:
        yield
    finally:
        _signal(processes, signal.SIGCONT)


@contextmanager
def without_pids(container):
    """In a cgroup that this makes below our own. It needs cgroup v1."""
    (own,) = (line for line in Path("/proc/self/cgroup").read_text().splitlines() if ":pids:" in line)
    parent = Path(f"/sys/fs/cgroup/pids{own.split(':', 2)[2]}")
    cgroup = parent / f"containerboot-lab-{os.getpid()}-{container.pod.world.number()}"
    cgroup.mkdir()

    def move(pids, to):
        for pid in pids:
            with suppress(ProcessLookupError):
                (to / "cgroup.procs").write_text(str(pid))

    try:
        move([process.pid for process in container.processes()], cgroup)
        (cgroup / "pids.max").write_text("1")
        yield
    finally:
        eventually(lambda: move((cgroup / "cgroup.procs").read_text().split(), parent) or cgroup.rmdir() is None)


@contextmanager
def without_descriptors(container):
    supervisor = container.supervisor
    # Without SYS_RESOURCE, only a process of the same group may change the limit.
    prlimit = ["setpriv", f"--regid={supervisor.gids().real}", "--clear-groups", "prlimit", f"--pid={supervisor.pid}"]
    subprocess.run([*prlimit, "--nofile=3:"], check=True)
    try:
        yield
    finally:
        subprocess.run([*prlimit, "--nofile=1024:"], check=False)


@contextmanager
def neighbour(pod, *, must_log_in=True):
    """A plain tailscaled in the same network, with a tunnel of its own."""
    env = {"TS_DEBUG_FIREWALL_MODE": pod.env.get("TS_DEBUG_FIREWALL_MODE"), "KUBERNETES_SERVICE_HOST": None}
    arguments = ["--state=mem:", "--statedir=/tmp", "--socket=/tmp/tailscaled.sock", "--tun=other0", "--port=41999"]
    real = pod.upstream.with_name("tailscaled")
    daemon = pod.run(real, *arguments, env=env, prepare="mkdir /dev/net; mknod /dev/net/tun c 10 200")
    pod.containers.insert(0, pod.containers.pop())  # The entrypoint's logs are the ones to show.
    try:
        eventually(lambda: daemon.prefs)
        login = [f"--login-server={pod.lab.control.url}", f"--auth-key={AUTH_KEY}", "--hostname=neighbour"]
        patience = f"--timeout={45 if must_log_in else 3}s"
        done = daemon.exec("tailscale", "--socket=/tmp/tailscaled.sock", "up", *login, "--accept-dns=false", patience)
        assert done.returncode == 0 or not must_log_in, done.stderr
        yield
    finally:
        daemon.stop()
