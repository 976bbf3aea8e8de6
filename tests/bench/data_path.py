"""The scenarios for traffic itself: its speed, and how soon it leaves what is broken."""

import math
import time
from collections import defaultdict
from contextlib import ExitStack, suppress

from containerboot.kube.feed import DENIED_SECONDS
from tests.bench.scenarios import SETTLE_SECONDS
from tests.lab.group import SERVICES, ManySites, Steering, cut_off, failover_replica
from tests.lab.traffic import PORT, both_ends, request, tcp_name
from tests.support.configs import egress_entry
from tests.support.waiting import eventually

TURNS, TURN_SECONDS = 15, 1
PATIENCE_SECONDS = 20  # What takes longer counts as never.


def _megabytes_a_second(client, address):
    """Of one download after another, for one turn."""
    buffer, received, started = bytearray(1 << 20), 0, time.perf_counter()
    while time.perf_counter() - started < TURN_SECONDS:
        with client.connect(address, PORT) as connection, suppress(TimeoutError):
            connection.settimeout(TURN_SECONDS)
            connection.sendall(b"GET /blob HTTP/1.0\r\n\r\n")
            while time.perf_counter() - started < TURN_SECONDS and (count := connection.recv_into(buffer)):
                received += count
    return received / 1e6 / (time.perf_counter() - started)


def throughput(lab, setups):
    """{(who, MTU): samples}, through proxies that take turns with one client and one backend."""
    backend, client, addresses, samples = lab.backend(), lab.node(version=setups["ours"].version), {}, defaultdict(list)
    for who, setup in setups.items():
        for mtu in (1500, 1280):
            pod = lab.proxy(f"{who}-{mtu}", setup.version, TS_DEST_IP=backend.ipv4)
            pod.sh(f"ip link set eth0 mtu {mtu}")
            setup.start(pod).await_started()
            address = addresses[who, mtu] = pod.device.ipv4
            eventually(lambda address=address: client.daemon.tailscale("ping", address) and tcp_name(client, address))
    for turn in range(TURNS):
        for key in sorted(addresses, reverse=bool(turn % 2)):
            samples[key].append(_megabytes_a_second(client, addresses[key]))
    return samples


def failover(lab, setup):
    """The seconds from the first replica losing its backend until both Services answer through the second."""
    backend, client = lab.backend(), lab.node(version=setup.version)
    pods = [failover_replica(lab, f"ingress-{number}", backend, setup.version) for number in range(2)]
    for pod in pods:
        setup.start(pod).await_started()

    def are_served_by(pod):
        replies = (request(client, address, PORT, timeout=0.3) for address in SERVICES.values())
        return all(reply.headers["Seen-From"] == pod.ipv4 for reply in replies)

    with Steering(lab, {pod.device: pod.secret for pod in pods}, SERVICES):
        eventually(lambda: are_served_by(pods[0]), 45)
        time.sleep(8 * SETTLE_SECONDS)
        with cut_off(pods[0], backend), suppress(AssertionError):
            started = time.perf_counter()
            eventually(lambda: are_served_by(pods[1]), PATIENCE_SECONDS)
            return time.perf_counter() - started
    return math.inf


def withdrawal(lab, setup, *, services, replicas):
    """The seconds from the first replica losing every backend until it advertises nothing."""
    sites = ManySites(lab, services)
    first, *_ = sites.replicas(replicas, lambda pod: setup.start(pod).await_started(120))
    time.sleep(DENIED_SECONDS + 8 * SETTLE_SECONDS)  # Each replica finds those that were made after it.
    with cut_off(first, sites.backend), suppress(AssertionError):
        started = time.perf_counter()
        eventually(lambda: first.containers[0].advertised == [], 180, 0.25)
        return time.perf_counter() - started
    return math.inf


def reset(lab, setup):
    """The seconds from an egress replica's exit until a client's idle connection has failed."""
    target, client, pod = lab.node("db"), lab.host(), lab.egress_replica(version=setup.version)
    # By one address, since Tailscale's entrypoint sometimes exits at its rules for a name's IPv6 address.
    pod.proxies.put("egress-services", {"db": egress_entry(10001, ip=target.device.ipv4, target_port=5432)})
    container = setup.start(pod).await_started()
    with ExitStack() as ends:
        near, _ = both_ends(ends, client, (pod.ipv4, 10001), target, (target.device.ipv4, 5432))
        container.stop()
        started = time.perf_counter()
        near.settimeout(PATIENCE_SECONDS)
        try:
            near.recv(1)
        except TimeoutError:
            return math.inf
        except ConnectionResetError:
            pass
        return time.perf_counter() - started
