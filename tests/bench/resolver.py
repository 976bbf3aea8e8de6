"""The scenarios for our resolver: what it adds to a lookup, how many it carries, and what it costs in memory."""

import select
import socket
import threading
import time
from contextlib import suppress
from statistics import median

import dns.message

from tests.bench.scenarios import SETTLE_SECONDS
from tests.bench.usage import entrypoints_peak
from tests.lab.cgroup import Cgroup
from tests.lab.internet import exit_node
from tests.lab.names import ask
from tests.support.waiting import eventually

TURNS, LOOKUPS_A_TURN = 10, 100
RATE, LOAD_SECONDS = 1000, 10
TAILSCALED = "100.100.100.100"
ANSWER = "198.51.100.7"


class QuickServer:
    """Gives every name one address, at little cost: it shares two cores with what is measured."""

    def __init__(self, network, address):
        self._socket = network.open_socket(address, socket.SOCK_DGRAM)
        self._socket.bind((address, 53))
        self._socket.settimeout(0.1)
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def _serve(self):
        record = b"\xc0\x0c\0\1\0\1\0\0\0\0\0\4" + socket.inet_aton(ANSWER)
        while not self._is_over.is_set():
            with suppress(TimeoutError):
                query, client = self._socket.recvfrom(512)
                question = query[12 : query.index(b"\0", 12) + 5]
                self._socket.sendto(query[:2] + b"\x81\x80\0\1\0\1\0\0\0\0" + question + record, client)

    def close(self):
        self._is_over.set()
        self._thread.join()
        self._socket.close()


def _near_server(lab):
    host = lab.host("dns")
    lab.own(QuickServer(host, host.ipv4))
    return host.ipv4


def _start(setup, pod, near, *wrap):
    pod.mounts["/etc/resolv.conf"] = pod.directory / "resolv.conf"
    pod.mounts["/etc/resolv.conf"].write_text(f"nameserver {near}\n")
    return setup.start(pod, *wrap).await_started()


def _behind_exit_node(lab, name, gate, **env):
    arguments = f"--exit-node={gate.device.ipv4} --exit-node-allow-lan-access"
    return lab.sidecar(name, extra_args=arguments, TS_USERSPACE="false", **env)


def _milliseconds(pod, server, name):
    """Each lookup has a socket of its own, as an app's has."""
    query = dns.message.make_query(name, "A").to_wire()
    with pod.connect(server, 53, kind=socket.SOCK_DGRAM) as connection:
        started = time.perf_counter()
        connection.send(query)
        answer = connection.recv(512)
        elapsed = time.perf_counter() - started
    assert answer.endswith(socket.inet_aton(ANSWER))
    return elapsed * 1000


def lost_under_load(pod, server, name):
    """How many lookups get no good answer. They are sent on time, whether or not the earlier ones are answered."""
    query, count, answered = dns.message.make_query(name, "A").to_wire(), RATE * LOAD_SECONDS, set()
    with pod.connect(server, 53, kind=socket.SOCK_DGRAM) as connection:
        started, sent = time.perf_counter(), 0
        while len(answered) < count and (elapsed := time.perf_counter() - started) < LOAD_SECONDS + 5:
            while sent < min(count, elapsed * RATE):
                connection.send(sent.to_bytes(2) + query[2:])
                sent += 1
            while select.select([connection], [], [], 1 / RATE)[0]:
                if (answer := connection.recv(512)).endswith(socket.inet_aton(ANSWER)):
                    answered.add(answer[:2])
    return count - len(answered)


def lookups(lab, setups):
    """Under Tailscale's entrypoint an app asks the container's server itself, or with TS_ACCEPT_DNS tailscaled."""
    gate, near = exit_node(lab), _near_server(lab)
    lab.own(QuickServer(gate, "127.0.0.1"))
    ours = _behind_exit_node(lab, "ours", gate)
    go = _behind_exit_node(lab, "go", gate, TS_ACCEPT_DNS="true")
    _start(setups["ours"], ours, near).await_ready()
    _start(setups["go"], go, near)
    asks = {
        ("near", "ours"): (ours, near, "db"),
        ("near", "go"): (go, near, "db"),
        ("afar", "ours"): (ours, near, "example.com"),
        ("afar", "go"): (go, TAILSCALED, "example.com"),
    }
    for each in asks.values():
        eventually(lambda each=each: ask(*each, timeout=1) == ANSWER)
    time.sleep(SETTLE_SECONDS)
    rows = {"near": {"ours": [], "go": []}, "afar": {"ours": [], "go": []}}
    for turn in range(TURNS):
        for (row, who), each in sorted(asks.items(), key=lambda item: item[0], reverse=bool(turn % 2)):
            rows[row][who].append(median(_milliseconds(*each) for _ in range(LOOKUPS_A_TURN)))
    for row in ("near", "afar"):
        rows[f"{row}_lost"] = {who: [lost_under_load(*asks[row, who])] for who in ("ours", "go")}
    return rows


def peak(lab, setup, *, reason, has_resolver):
    """The entrypoint's peak over a first start and 1,000 lookups. `reason` is what would start the resolver."""
    near = _near_server(lab)
    if reason == "exit node":
        gate = exit_node(lab)
        lab.own(QuickServer(gate, "127.0.0.1"))
        pod = _behind_exit_node(lab, "sidecar", gate, CONTAINERBOOT_KILL_SWITCH=None if has_resolver else "false")
    else:
        lab.control.call("dns", {"Proxied": True, "Resolvers": [{"Addr": near}]})
        pod = lab.sidecar(TS_USERSPACE="false", TS_ACCEPT_DNS=str(has_resolver))
    server = TAILSCALED if has_resolver and reason != "exit node" else near
    cgroup = lab.own(Cgroup(lab))
    with entrypoints_peak(cgroup) as peaks:
        _start(setup, pod, near, *cgroup.enter).await_ready()
        eventually(lambda: ask(pod, server, "example.com", timeout=1) == ANSWER)
        for _ in range(1000):
            _milliseconds(pod, server, "example.com")
        time.sleep(SETTLE_SECONDS)
    return peaks[0]
