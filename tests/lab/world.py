"""Namespaces of our own: one bridge that routes nowhere, hosts on it, and processes that die with it."""

import ctypes
import itertools
import os
import shutil
import socket
import stat
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.lab.parts import SYSTEM_PATH

BRIDGE4, BRIDGE6 = "10.42.0.1", "fd00:42::1"
SPARING_CPU = {"GOGC": "300", "GOMAXPROCS": "1"}  # For the programs in Go around us. CPU is what limits the tests.
_DEVICES = {"null": 3, "zero": 5, "random": 8, "urandom": 9}  # By their minor numbers.
_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)

_SET_UP = f"""
set -e
mount -t tmpfs none /run
mount -t tmpfs none /var/lib
ip link set lo up
sysctl -qw net.ipv4.ip_forward=0 net.ipv6.conf.all.forwarding=0 net.ipv6.conf.default.accept_dad=0
# The bridge is a plain switch, whatever modules the machine has loaded.
sysctl -qew net.bridge.bridge-nf-call-iptables=0 net.bridge.bridge-nf-call-ip6tables=0
ip link add bridge address 02:00:00:00:00:01 mtu 1500 type bridge
ip addr add {BRIDGE4}/16 dev bridge
ip addr add {BRIDGE6}/64 dev bridge nodad
ip link set bridge up
echo ready
cat >/dev/null
"""


def _setns(descriptor):
    if _libc.setns(descriptor, _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")


class Network:
    """A network namespace in the world."""

    def __init__(self, world, namespace_path):
        self.world = world
        self.namespace_path = namespace_path

    def enter(self):
        """The start of a command line that runs here."""
        return ["nsenter", f"--target={self.world.pid}", "--mount", "--pid", f"--net={self.namespace_path}"]

    def sh(self, script, *, check=True):
        env = {"PATH": self.world.path}
        done = subprocess.run([*self.enter(), "sh", "-ec", script], capture_output=True, text=True, env=env, timeout=60)
        assert not (check and done.returncode), f"{script}: {done.stderr}"
        return done.stdout

    def spawn(self, argv, log, env=None):
        with open(log, "ab") as output:
            return subprocess.Popen(
                [*self.enter(), *map(str, argv)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={"PATH": self.world.path, "TS_NO_LOGS_NO_SUPPORT": "true", **(env or {})},
            )

    @contextmanager
    def inside(self):
        """Sockets made by this thread meanwhile belong here for good."""
        with open("/proc/thread-self/ns/net") as home, open(self.namespace_path) as here:
            _setns(here.fileno())
            try:
                yield
            finally:
                _setns(home.fileno())

    def open_socket(self, address, kind=socket.SOCK_STREAM):
        with self.inside():
            return socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, kind)

    def connect(self, address, port, *, kind=socket.SOCK_STREAM, timeout=3, source_port=0):
        connection = self.open_socket(address, kind)
        try:
            connection.settimeout(timeout)
            if source_port:
                connection.bind(("", source_port))
            connection.connect((address, port))
        except OSError:
            connection.close()
            raise
        return connection


def end(process):
    """Kill a process that we started, with all its descendants."""
    if process.poll() is None:
        try:
            for each in reversed(psutil.Process(process.pid).children(recursive=True)):
                each.kill()
        except psutil.NoSuchProcess:
            pass
        process.kill()
    process.wait()


def _make_skeleton(directory):
    """What each container gets a copy of: its /dev, and what lies over the machine's /etc."""
    for name in ("dev/shm", "etc/upper", "etc/work"):
        (directory / name).mkdir(parents=True)
    for name, minor in _DEVICES.items():
        os.mknod(directory / "dev" / name, stat.S_IFCHR, os.makedev(1, minor))
    (directory / "etc/upper/hosts").touch()
    (directory / "etc/upper/resolv.conf").write_text("nameserver 127.0.0.1\n")
    for path in (directory, *directory.rglob("*")):  # Whatever the umask.
        path.chmod(0o755 if path.is_dir() else 0o666 if path.is_char_device() else 0o644)
    (directory / "dev/shm").chmod(0o1777)
    return directory


class World(Network):
    def __init__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="containerboot-lab-", dir="/var/tmp"))
        self.directory.chmod(0o755)
        # As in the image, these two names are the legacy programs.
        links = self.directory / "bin"
        links.mkdir()
        for name in ("iptables", "ip6tables"):
            (links / name).symlink_to(shutil.which(f"{name}-legacy", path=SYSTEM_PATH))
        self.path = f"{links}:{SYSTEM_PATH}"
        self.skeleton = _make_skeleton(self.directory / "skeleton")
        # It ends when its input closes, so nothing outlives the tests even if they are killed.
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child", "sh", "-c", _SET_UP],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"PATH": self.path},
        )
        assert self._holder.stdout.readline() == b"ready\n", "the lab's namespaces cannot be made"
        self.pid = psutil.Process(self._holder.pid).children()[0].pid
        super().__init__(self, f"/proc/{self.pid}/ns/net")
        assert os.stat(self.namespace_path).st_ino != os.stat("/proc/self/ns/net").st_ino
        self._numbers = itertools.count(2)

    def number(self):
        return next(self._numbers)

    def close(self):
        self._holder.communicate(timeout=30)
        shutil.rmtree(self.directory, ignore_errors=True)

    @contextmanager
    def outage(self, port, *, source=None, verdict="reject with tcp reset"):
        """Cut a port on the bridge off, for one host or for all but the tests themselves."""
        table = f"outage{self.number()}"
        match = f"ip saddr {source.ipv4}" if source else 'iifname "bridge"'
        chain = f"type filter hook input priority 0; {match} tcp dport {port} {verdict};"
        self.sh(f"nft 'add table ip {table} {{ chain input {{ {chain} }}; }}'")
        try:
            yield
        finally:
            self.sh(f"nft delete table ip {table}")


def _batch(*commands):
    """Shell that runs `ip` only once, since each start of a program counts."""
    return "\n".join(("exec ip -batch - <<END", *commands, "END"))


class Host(Network):
    """A machine or a Pod's network: a namespace on a veth, with forwarding off."""

    def __init__(self, world, name):
        number = world.number()
        self.name = name
        self.ipv4, self.ipv6 = f"10.42.{number // 250 + 1}.{number % 250 + 1}", f"fd00:42::{number:x}"
        self.link = f"host{number}"  # Its veth's end on the bridge, and its namespace.
        world.sh(
            _batch(
                f"netns add {self.link}",
                f"link add {self.link} type veth peer name eth0 netns {self.link}",
                f"link set {self.link} master bridge up",
            )
        )
        super().__init__(world, f"/proc/{world.pid}/root/run/netns/{self.link}")
        switches = "ipv4/ip_forward ipv6/conf/all/forwarding ipv6/conf/eth0/accept_dad"
        switches += " ipv4/conf/all/send_redirects ipv4/conf/eth0/send_redirects"
        self.sh(
            f"for each in {switches}; do echo 0 >/proc/sys/net/$each; done\n"
            + _batch(
                "link set lo up",
                f"addr add {self.ipv4}/16 dev eth0",
                f"addr add {self.ipv6}/64 dev eth0 nodad",
                "link set eth0 up",
                f"route add default via {BRIDGE4}",
                f"route add ::/0 via {BRIDGE6}",
            )
        )

    def add_flows(self, flows):
        """Put entries in the kernel's table of connections, each in the words of `conntrack -I`."""
        path = self.world.directory / f"flows-{self.world.number()}"
        path.write_text("".join(f"-I {flow}\n" for flow in flows))
        self.sh(f"conntrack --load-file {path}")

    def address(self, family):
        return self.ipv4 if family == 4 else self.ipv6

    def close(self):
        self.world.sh(_batch(f"link delete {self.link}", f"netns delete {self.link}"), check=False)
