"""A proxy that stops resets both ends of what it forwards."""

import threading
from contextlib import ExitStack, suppress

import pytest

from tests.lab import parts
from tests.lab.hardships import hide_procfs_of_flows
from tests.lab.load import LoadedProxy, Visitors
from tests.lab.traffic import both_ends
from tests.support.configs import egress_entry, ingress_entry
from tests.support.waiting import eventually

SERVICE = {4: "100.100.9.9", 6: "fd7a:115c:a1e0::9:9"}
PORT = 5432


def assert_reset(end):
    """By now, and with nothing sent that could ask for it."""
    end.settimeout(1)
    with pytest.raises(ConnectionResetError):
        while end.recv(1 << 20):
            pass


def stream(end):
    def send():
        with suppress(OSError):
            while True:
                end.sendall(bytes(1000))
                threading.Event().wait(0.002)

    thread = threading.Thread(target=send, daemon=True)
    thread.start()
    return thread


def stop_and_judge(container, connections):
    """Of each three connections one is idle, one has an upload and one a download."""
    senders = [
        end
        for upload, download in zip(connections[1::3], connections[2::3], strict=True)
        for end in (upload[0], download[1])
    ]
    threads = [stream(end) for end in senders]
    assert container.stop() == 0
    for end in (end for ends in connections for end in ends if end not in senders):
        assert_reset(end)
    eventually(lambda: not any(thread.is_alive() for thread in threads), 2)
    assert f"Reset {len(connections)} forwarded connections" in container.log


def test_an_ingress_replica(lab, stack):
    backend, client = lab.host(), lab.node()
    pod = lab.ingress_replica("ingress-0", stack[0], TS_DEBUG_FIREWALL_MODE=stack[1], CONTAINERBOOT_DRAIN="0")
    pod.proxies.put(
        "ingress-config.json", {"svc:db": ingress_entry(*((SERVICE[n], backend.address(n)) for n in (4, 6)))}
    )
    container = pod.start()
    lab.control.approve_routes(pod.device, services={"svc:db": list(SERVICE.values())})
    with ExitStack() as ends:
        connections = [
            both_ends(ends, client, (SERVICE[n], PORT), backend, (backend.address(n), PORT)) for n in (4, 4, 4, 6, 6, 6)
        ]
        stop_and_judge(container, connections)


def test_an_egress_replica(lab, firewall):
    target, client = lab.node("db"), lab.host()
    pod = lab.egress_replica("egress-0", parts.NEW, TS_DEBUG_FIREWALL_MODE=firewall)
    pod.proxies.put("egress-services", {"db": egress_entry(10001, fqdn=target.device.fqdn, target_port=PORT)})
    container = pod.start()
    with ExitStack() as ends:
        connections = [
            both_ends(ends, client, (pod.address(n), 10001), target, (target.device.address(n), PORT))
            for n in (4, 4, 4, 6, 6, 6)
        ]
        stop_and_judge(container, connections)


@pytest.mark.parametrize("kind", ["one Service", "a subnet router", "one tailnet target"])
def test_a_proxy_in_no_group(lab, firewall, kind):
    host, node = lab.host(), lab.node()
    target = {
        "one Service": {"TS_DEST_IP": host.ipv4},
        "one tailnet target": {"TS_TAILNET_TARGET_IP": node.device.ipv4},
    }
    pod = lab.proxy(TS_DEBUG_FIREWALL_MODE=firewall, **target.get(kind, {}))
    if kind == "a subnet router":
        pod.configure(AdvertiseRoutes=[f"{host.ipv4}/32"])
    container = pod.start()
    lab.control.approve_routes(pod.device, [f"{host.ipv4}/32"] if kind == "a subnet router" else [])
    way = {
        "one Service": (node, (pod.device.ipv4, PORT), host, (host.ipv4, PORT)),
        "a subnet router": (node, (host.ipv4, PORT), host, (host.ipv4, PORT)),
        "one tailnet target": (host, (pod.ipv4, PORT), node, (node.device.ipv4, PORT)),
    }[kind]
    eventually(lambda: kind != "a subnet router" or host.ipv4 in node.sh("ip route show table 52"))
    with ExitStack() as ends:
        stop_and_judge(container, [both_ends(ends, *way) for _ in range(3)])


def test_a_client_that_is_gone_is_counted_apart_and_its_backend_is_reset(lab):
    backend, client = lab.host(), lab.node()
    pod = lab.proxy(TS_DEST_IP=backend.ipv4)
    container = pod.start()
    with ExitStack() as ends:
        _, far = both_ends(ends, client, (pod.device.ipv4, PORT), backend, (backend.ipv4, PORT))
        client.daemon.kill()
        assert container.stop() == 0
        assert_reset(far)
    assert "Reset 0 forwarded connections. The clients of 1 more did not answer" in container.log


def test_thousands_of_idle_connections_among_more_closed_ones_and_no_procfs_of_flows(lab):
    proxy = LoadedProxy(Visitors(lab), "forward")
    container = proxy.pod.start()
    proxy.await_traffic()
    hide_procfs_of_flows(container)
    with proxy.idle_connections(2000, closed=12_000) as count_reset:
        assert container.stop() == 0
        assert count_reset() == 2000
    assert "Reset 2000 forwarded connections\n" in container.log
