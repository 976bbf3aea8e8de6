"""A repair, a start or a probe of ours breaks nothing that works."""

import shutil

import pytest

from tests.lab import parts
from tests.lab.container import CONTROL
from tests.lab.tailnet import DOMAIN
from tests.lab.traffic import assert_reaches, tcp_name
from tests.support.configs import ingress_entry, site
from tests.support.hurry import hurried
from tests.support.waiting import eventually, throughout

OFTEN = hurried("lab firewall audit", "lab watchdog")
WIKI, WIKI_ADDRESS, DB_ADDRESS = f"wiki.{DOMAIN}", "100.100.9.1", "100.100.9.9"
FLUSH_ALL = "iptables -F; iptables -t nat -F; nft flush ruleset"


@pytest.mark.parametrize("flush", [FLUSH_ALL, "ip route flush table 52"], ids=["firewall", "routes"])
def test_traffic_returns_after_a_second_flush_that_lands_in_the_restart_for_the_first(lab, flush):
    """Under Tailscale's entrypoint the first flush is never repaired."""
    backend, client = lab.backend(), lab.node()
    pod = lab.sidecar(version=parts.NEW, TS_USERSPACE="false", TS_DEST_IP=backend.ipv4)
    # Our look at the new tailscaled's rules waits at this gate, until the test has flushed them.
    gate = pod.directory / "gate"
    real = shutil.which("iptables-legacy-save", path=parts.SYSTEM_PATH)
    pod.shim("iptables-legacy-save", f'while [ -e {gate} ]; do sleep 0.1; done; exec {real} "$@"')
    pod.shim("tailscaled", f'[ ! -e {gate}.next ] || mv {gate}.next {gate}; exec {pod.upstream.parent}/tailscaled "$@"')
    container = pod.start(*OFTEN).await_ready()
    assert_reaches(client, pod.device.ipv4, backend)

    gate.with_suffix(".next").touch()
    pod.sh(flush)
    container.await_log("Node state: Running", times=2)
    eventually(
        lambda: "ts-postrouting" in pod.sh("iptables -t nat -S POSTROUTING") and pod.sh("ip route show table 52")
    )
    pod.sh(flush)
    gate.unlink()
    container.await_log("Starting it again.", times=2).await_log("Startup complete", times=3).await_ready()
    assert_reaches(client, pod.device.ipv4, backend)


def replica_with_a_site(lab, client, backend, forwards):
    pod = lab.ingress_replica(version=parts.NEW)
    pod.configure(AdvertiseServices=["svc:wiki", "svc:db"])
    pod.proxies.set(
        {"serve-config.json": {"Services": {"svc:wiki": site(backend.ipv4, WIKI)}}, "ingress-config.json": forwards}
    )
    container = pod.start(*OFTEN).await_ready()
    lab.control.approve_routes(pod.device, services={"svc:wiki": [WIKI_ADDRESS], "svc:db": [DB_ADDRESS]})
    eventually(lambda: tcp_name(client, WIKI_ADDRESS, 80, WIKI) == backend.name)
    return pod, container


def test_a_replica_with_only_sites_answers_through_a_flush_while_the_api_server_is_away(lab):
    """So it does under Tailscale's entrypoint."""
    backend, client = lab.backend(), lab.node()
    pod, container = replica_with_a_site(lab, client, backend, {})
    with pod.api_outage():
        pod.sh(FLUSH_ALL)
        throughout(lambda: tcp_name(client, WIKI_ADDRESS, 80, WIKI) == backend.name, 4)
    throughout(lambda: "Starting it again" not in container.log, 3)
    container.await_ready()


@pytest.mark.parametrize("server", ["API server", "control server"])
def test_a_repair_waits_for_the_server_that_a_restart_needs_and_the_sites_answer_meanwhile(lab, server):
    """Tailscale's entrypoint keeps the sites too, and never repairs the forward."""
    backend, client = lab.backend(), lab.node()
    forwards = {"svc:db": ingress_entry((DB_ADDRESS, backend.ipv4))}
    pod, container = replica_with_a_site(lab, client, backend, forwards)
    with pod.api_outage() if server == "API server" else lab.world.outage(lab.control.port, source=pod):
        if server == "control server":
            lab.control.call("restart")
            eventually(lambda: "control server is not talking" in container.get("/readyz").text)
        pod.sh(FLUSH_ALL)
        eventually(lambda: f"started again once the {server} answers" in container.get("/readyz").text)
        throughout(lambda: tcp_name(client, WIKI_ADDRESS, 80, WIKI) == backend.name, 2)
    container.await_log("Startup complete", 90, times=2).await_ready()
    assert_reaches(client, DB_ADDRESS, backend)


def test_with_iptables_nft_and_no_nft_a_proxy_is_ready_with_no_restart(lab):
    """So it is under Tailscale's entrypoint."""
    backend, client = lab.backend(), lab.node()
    pod = lab.sidecar(version=parts.NEW, TS_USERSPACE="false", TS_DEST_IP=backend.ipv4)
    for name in ("iptables", "ip6tables"):
        (pod.programs / name).symlink_to(shutil.which(f"{name}-nft", path=parts.SYSTEM_PATH))
    container = pod.start(*OFTEN, prepare=f"mount --bind /dev/null {shutil.which('nft', path=parts.SYSTEM_PATH)}")
    assert_reaches(client, pod.device.ipv4, backend)
    assert "ts-forward" in pod.sh("nft list ruleset")
    container.await_ready()
    throughout(lambda: container.get("/readyz").status == 200, 4)
    assert "Starting it again" not in container.log
    assert container.exec(CONTROL, "doctor").returncode == 0
