"""Somewhere outside every Pod's subnets, and a watch on what a Pod sends there by its own interface."""

import socket
import threading
import time
from collections import Counter
from contextlib import suppress

from tests.lab.traffic import PORT, Backend, Repeating
from tests.lab.world import BRIDGE4

_ALL_PROTOCOLS = 3
MARKER = b"the app's own words"


class Internet:
    """Two addresses on the bridge, from the ranges that are reserved for tests."""

    def __init__(self, lab):
        self._world, number = lab.world, lab.world.number()
        self.addresses = self.ipv4, self.ipv6 = f"198.18.{number // 250}.{number % 250 + 1}", f"2001:db8::{number:x}"
        lab.world.sh(f"ip addr add {self.ipv4}/32 dev bridge; ip addr add {self.ipv6}/128 dev bridge nodad")
        self._backend = Backend(lab.world, "internet", self.addresses)

    def close(self):
        self._backend.close()
        self._world.sh(f"ip addr del {self.ipv4}/32 dev bridge; ip addr del {self.ipv6}/128 dev bridge")


class DnsServer:
    """Notes who asked for which name. It says that none exists, or else gives each the IPv4 address `answer`."""

    def __init__(self, network, address, answer=None):
        self._address = answer and socket.inet_aton(answer)
        self._asked, self._socket = [], network.open_socket(address, socket.SOCK_DGRAM)
        self._socket.bind((address, 53))
        self._socket.settimeout(0.1)
        self._serving = Repeating(self._answer, 0, most=10_000).__enter__()

    def _answer(self):
        query, client = self._socket.recvfrom(512)
        self._asked.append((query, client[0]))
        if not self._address:
            self._socket.sendto(query[:2] + b"\x81\x83" + query[4:], client)
            return
        question = query[12 : query.index(b"\0", 12) + 5]
        records = [b"\xc0\x0c\0\1\0\1\0\0\0\0\0\4" + self._address] if question.endswith(b"\0\1\0\1") else []
        head = query[:2] + b"\x81\x80\0\1" + len(records).to_bytes(2) + bytes(4)
        self._socket.sendto(b"".join([head, question, *records]), client)

    def askers(self, label):
        return {client for query, client in self._asked if label.encode() in query}

    def close(self):
        self._serving.__exit__()
        self._socket.close()


def look_up(network, server, label):
    """Whether an answer came."""
    question = bytes([len(label)]) + label.encode() + b"\x04test\0\0\1\0\1"
    with suppress(OSError), network.connect(server, 53, kind=socket.SOCK_DGRAM, timeout=1) as connection:
        connection.send(b"id\1\0\0\1\0\0\0\0\0\0" + question)
        return bool(connection.recv(512))
    return False


def exit_node(lab, name="gate", **options):
    gate = lab.node(name, "--advertise-exit-node", **options)
    gate.sh("sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1")
    lab.control.approve_routes(gate.device, ["0.0.0.0/0", "::/0"])
    return gate


def isolate(pod):
    """Take the bridge, and so the control server, out of its IPv4 subnet, as it is in real life."""
    pod.sh(f"ip -4 addr flush dev eth0; ip addr add {pod.ipv4}/32 dev eth0")
    pod.sh(f"ip route add default via {BRIDGE4} dev eth0 onlink")


class Wire:
    """The frames on a host's own interface that `is_leak`, each as its time and its Ethernet type."""

    def __init__(self, host, is_leak):
        self.leaks, self._is_leak = [], is_leak
        with host.world.inside():
            self._socket = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_ALL_PROTOCOLS))
            self._socket.bind((host.link, 0))
        self._socket.settimeout(0.1)
        self._is_over = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def _watch(self):
        while not self._is_over.is_set():
            with suppress(TimeoutError):
                frame = self._socket.recv(2000)
                if self._is_leak(frame):
                    self.leaks.append((time.monotonic(), frame[12:14].hex()))

    def close(self):
        self._is_over.set()
        self._watcher.join()
        self._socket.close()


class Sender:
    """An app in the Pod that sends a datagram every 20 ms in each family."""

    def __init__(self, pod, internet):
        self._wire = Wire(pod, lambda frame: MARKER in frame)
        self.answers, self.leaks = Counter(), self._wire.leaks  # The answers are by address.
        self._sockets = {address: pod.open_socket(address, socket.SOCK_DGRAM) for address in internet.addresses}
        self.sending = Repeating(self._send, 0.02, most=45_000).__enter__()

    def _send(self):
        for address, sender in self._sockets.items():
            with suppress(OSError):
                sender.sendto(MARKER, (address, PORT))
            with suppress(OSError):
                while sender.recv(100, socket.MSG_DONTWAIT):
                    self.answers[address] += 1

    def close(self):
        self.sending.__exit__()
        for each in (self._wire, *self._sockets.values()):
            each.close()
