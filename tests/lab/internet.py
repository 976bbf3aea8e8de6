"""Somewhere outside every Pod's subnets, and a watch on what a Pod sends there by its own interface."""

import socket
import threading
import time
from collections import Counter
from contextlib import suppress

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from tests.lab import parts
from tests.lab.tailnet import map_only_peer
from tests.lab.traffic import PORT, Backend, Repeating
from tests.lab.world import BRIDGE4, end
from tests.support.waiting import eventually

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


def exit_node(lab, name="gate", **options):
    gate = lab.node(name, "--advertise-exit-node", **options)
    gate.sh("sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1")
    lab.control.approve_routes(gate.device, ["0.0.0.0/0", "::/0"])
    return gate


def behind_exit_node(lab, version, firewall, arguments="--exit-node=gate", **env):
    """A sidecar in kernel mode, whose control server is in no subnet of its own."""
    env = {"TS_USERSPACE": "false", "TS_DEBUG_FIREWALL_MODE": firewall, **env}
    pod = lab.sidecar(version=version, extra_args=arguments, **env)
    isolate(pod)
    return pod


class WireGuardOnlyExit:
    """A plain WireGuard server that the map offers as an exit node, as Mullvad's are. It has no tailscaled."""

    ADDRESS, PORT = "100.99.0.1", 51820

    def __init__(self, lab, client, resolver):
        """The client's tailscaled must have the same port, since this WireGuard learns no peer's address."""
        self.host, key = lab.host("wireguard"), X25519PrivateKey.generate()
        address = client.device.ipv4
        config = f"private_key={key.private_bytes_raw().hex()}\nlisten_port={self.PORT}\npublic_key={client.device.key}"
        argv = [
            parts.control(),
            f"--wireguard={config}\nendpoint=[{client.ipv6}]:{self.PORT}\nallowed_ip={address}/32\n",
        ]
        self._process = self.host.spawn(argv, lab.directory / "wireguard.log")
        eventually(lambda: self.host.sh("ip link set wg0 up") == "")
        self.host.sh(f"ip route add {address} dev wg0; ip addr add {resolver}/32 dev lo")
        wireguard = {
            "Key": f"nodekey:{key.public_key().public_bytes_raw().hex()}",
            "Endpoint": f"[{self.host.ipv6}]:{self.PORT}",
            "Resolver": resolver,
        }
        peer = map_only_peer(1, "mullvad", [self.ADDRESS], ["0.0.0.0/0", "::/0"])
        lab.control.call("peers", [peer | {"WireGuardOnly": wireguard}])

    def close(self):
        end(self._process)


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


def start_with_sender(lab, pod, internet):
    """The app sends from the moment that tailscaled exists, and tailscaled waits until it does."""
    exists, go = pod.directory / "exists", pod.directory / "go"
    real = parts.tailscale(pod.version) / "tailscaled"
    pod.shim("tailscaled", f'touch {exists}; until [ -e {go} ]; do sleep 0.02; done; exec {real} "$@"')
    container = pod.run()
    eventually(exists.exists)
    sender = lab.own(Sender(pod, internet))
    eventually(lambda: len(sender.sending.results) > 5)
    go.touch()
    return container, sender
