"""A replica that stops resets both ends of what it forwards."""

import threading
from contextlib import ExitStack, suppress

import pytest

from tests.lab import parts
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


def stop_and_judge(pod, container, connections):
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
    assert "reset" not in pod.sh("iptables-legacy-save; ip6tables-legacy-save; nft list ruleset").lower()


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
        stop_and_judge(pod, container, connections)


@pytest.mark.parametrize("has_procfs", [True, False])
def test_an_egress_replica(lab, firewall, has_procfs):
    target, client = lab.node("db"), lab.host()
    pod = lab.egress_replica("egress-0", parts.NEW, TS_DEBUG_FIREWALL_MODE=firewall)
    pod.proxies.put("egress-services", {"db": egress_entry(10001, fqdn=target.device.fqdn, target_port=PORT)})
    without_procfs = "import containerboot.forward.flows as f; f._read_procfs = lambda _: None"
    command = ["python", "-c", f"{without_procfs}; from containerboot.__main__ import main; main()"]
    container = pod.start(*([] if has_procfs else command))
    with ExitStack() as ends:
        connections = [
            both_ends(ends, client, (pod.address(n), 10001), target, (target.device.address(n), PORT))
            for n in (4, 4, 4, 6, 6, 6)
        ]
        stop_and_judge(pod, container, connections)
