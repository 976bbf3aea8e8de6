"""Rules for one target, in both backends."""

import signal

import pytest

from tests.fakes import wire
from tests.fakes.entrypoint import soon
from tests.fakes.kernel import FORWARDING
from tests.support.waiting import throughout

BACKEND = "10.43.0.30"


@pytest.fixture
def proxy(sandbox):
    return sandbox.sidecar(TS_USERSPACE="false")


def crash(proxy, entrypoint):
    """End it in a way that leaves its forwards, as a stop does not."""
    entrypoint.signal(signal.SIGSTOP)
    proxy.tailscaled.exit(0)
    entrypoint.signal(signal.SIGKILL)
    entrypoint.wait()


def test_rules_are_written_once_replaced_after_a_restart_and_removed_with_the_mode(proxy, firewall):
    proxy.env["TS_DEBUG_FIREWALL_MODE"] = firewall
    first, own = proxy.start(TS_DEST_IP=BACKEND), proxy.tailnet.device.ipv4
    assert (proxy.firewall.backends(own), proxy.firewall.backends("100.64.9.9")) == ([BACKEND], [])
    assert BACKEND in proxy.firewall.text(firewall)
    assert (proxy.firewall.writes, proxy.tailscaled.call.env["TS_DEBUG_FIREWALL_MODE"]) == (1, firewall)
    assert (first.stop(), proxy.firewall.backends(own)) == (0, [])

    second = proxy.start(TS_DEST_IP="10.43.0.31")
    assert proxy.firewall.backends(own) == ["10.43.0.31"]
    assert BACKEND not in proxy.firewall.text(firewall)
    crash(proxy, second)

    proxy.start().await_log(f"Removed the {firewall} rules of an earlier run")
    assert proxy.firewall.backends(own) == []
    assert "ts-forward" in proxy.firewall.text(firewall)


def test_old_rules_that_cannot_be_removed_are_a_trouble_until_they_go(proxy, firewall):
    proxy.env["TS_DEBUG_FIREWALL_MODE"] = firewall
    crash(proxy, proxy.start(TS_DEST_IP=BACKEND))
    proxy.firewall.refuses_removal = True
    entrypoint = proxy.run()
    entrypoint.await_trouble(f"Cannot remove the {firewall} rules of an earlier run yet")
    assert proxy.firewall.backends(proxy.tailnet.device.ipv4) == [BACKEND]
    entrypoint.await_answer("/healthz", 200)

    proxy.firewall.refuses_removal = False
    entrypoint.await_ready()
    assert proxy.firewall.backends(proxy.tailnet.device.ipv4) == []


def test_rules_that_something_else_removed_are_put_back(proxy, firewall):
    entrypoint = proxy.shorten("firewall audit").start(TS_DEST_IP=BACKEND, TS_DEBUG_FIREWALL_MODE=firewall)
    if firewall == "iptables":
        proxy.firewall.legacy[4].tables["nat"]["PREROUTING"].clear()
    else:
        del proxy.firewall.nft.tables["inet containerboot"]
    entrypoint.await_log("Something else changed our firewall rules")
    soon(lambda: proxy.firewall.backends(proxy.tailnet.device.ipv4) == [BACKEND])
    soon(lambda: entrypoint.metric('repairs_total{applier="firewall"}') == 1)


def test_without_the_legacy_tables_both_programs_use_nftables(proxy):
    proxy.firewall.broken = {"iptables"}
    proxy.start(TS_DEST_IP=BACKEND)
    assert BACKEND in proxy.firewall.text("nftables")
    assert proxy.tailscaled.call.env["TS_DEBUG_FIREWALL_MODE"] == "nftables"


def test_a_backend_that_does_not_work_has_nothing_to_remove(proxy, firewall):
    proxy.firewall.broken = {"iptables", "nftables"} - {firewall}
    proxy.start(TS_DEST_IP=BACKEND).stop()
    entrypoint = proxy.start()
    entrypoint.await_log(f"Removed the {firewall} rules of an earlier run")
    throughout(lambda: "Cannot remove" not in entrypoint.log, 0.5)


def test_with_no_backend_a_proxy_does_not_start(proxy):
    proxy.firewall.broken = {"iptables", "nftables"}
    entrypoint = proxy.run(TS_DEST_IP=BACKEND)
    assert entrypoint.wait() == 1
    assert "No firewall backend works here" in entrypoint.last_line
    assert proxy.tailscaled.starts == 0


def test_writes_that_keep_failing_end_the_container(proxy):
    proxy.tailscaled.before_start = lambda: proxy.firewall.broken.add("nftables")
    entrypoint = proxy.shorten("firewall patience").run(TS_DEST_IP=BACKEND, TS_DEBUG_FIREWALL_MODE="nftables")
    assert entrypoint.wait() == 1
    assert "Firewall rules cannot be written" in entrypoint.last_line


@pytest.mark.parametrize(("release", "firewall"), [(wire.OLD, "iptables"), (wire.STRICT, "nftables")])
def test_an_egress_proxy_waits_for_its_target_and_then_follows_it(proxy, release, firewall):
    proxy.tailscaled.version = release
    entrypoint = proxy.run(TS_TAILNET_TARGET_FQDN="db.lab.ts.net", TS_DEBUG_FIREWALL_MODE=firewall)
    entrypoint.await_trouble("db.lab.ts.net is not found")
    assert entrypoint.get("/healthz").status == 503

    peer = proxy.tailnet.add_peer("db")
    entrypoint.await_ready()
    assert proxy.firewall.backends("10.42.0.7", by="eth0") == [peer.ipv4]
    assert proxy.firewall.backends("fd00:42::7", by="eth0") == [peer.addresses[1]]
    assert proxy.firewall.backends(proxy.tailnet.device.ipv4) == []

    peer.addresses = ["100.64.9.9"]
    soon(lambda: proxy.firewall.backends("10.42.0.7", by="eth0") == ["100.64.9.9"])
    soon(lambda: proxy.firewall.backends("fd00:42::7", by="eth0") == [])


def test_a_dns_name_is_spread_over_its_addresses_and_the_last_answer_outlives_an_outage_but_not_the_name(proxy):
    proxy.kernel.set_hosts({"db.example": ["10.43.0.31", BACKEND]})
    entrypoint = proxy.shorten("dns").start(TS_EXPERIMENTAL_DEST_DNS_NAME="db.example")
    own = proxy.tailnet.device.ipv4
    assert proxy.firewall.backends(own) == [BACKEND, "10.43.0.31"]
    assert proxy.kernel.sysctl(FORWARDING[4]) == "1"

    proxy.kernel.set_flows(("100.64.7.1", own, BACKEND), ("100.64.7.2", own, "10.43.0.31"))
    proxy.kernel.set_hosts({"db.example": ["10.43.0.31"]})
    entrypoint.await_log("Moved 1 UDP flows")
    assert proxy.kernel.flow_clients == ["100.64.7.2"]

    proxy.kernel.set_hosts({"db.example": None})
    entrypoint.await_trouble("db.example does not resolve")
    throughout(lambda: proxy.firewall.backends(own) == ["10.43.0.31"], 1)

    proxy.kernel.set_hosts({})
    soon(lambda: proxy.firewall.backends(own) == [])
    entrypoint.await_trouble("db.example does not resolve")
    proxy.kernel.set_hosts({"db.example": [BACKEND]})
    entrypoint.await_ready()
    soon(lambda: proxy.firewall.backends(own) == [BACKEND])


def test_a_flush_of_everyones_rules_restarts_the_daemon_and_brings_all_back(proxy, firewall):
    entrypoint = proxy.shorten("firewall audit", "repair").start(TS_DEST_IP=BACKEND, TS_DEBUG_FIREWALL_MODE=firewall)
    proxy.firewall.flush()
    entrypoint.await_log("has lost part of what it put in the kernel").await_log("Startup complete", times=2)
    assert "ts-forward" in proxy.firewall.text(firewall)
    assert proxy.firewall.backends(proxy.tailnet.device.ipv4) == [BACKEND]


@pytest.mark.parametrize("bare_starts", [1, 3])
def test_a_daemon_that_never_sets_its_tunnel_up_is_started_again_until_it_does(proxy, bare_starts):
    proxy.tailscaled.bare_starts = bare_starts
    entrypoint = proxy.shorten("firewall audit", "repair", "crash limit").run()
    entrypoint.await_log("tailscaled has not set up its tunnel. Starting it again.", times=bare_starts).await_ready()
    assert (proxy.tailscaled.starts, entrypoint.status()["daemon_restarts"]) == (bare_starts + 1, bare_starts)


def test_a_bare_tunnel_is_unhealthy_and_costs_no_identity_that_is_only_in_memory(proxy):
    proxy.tailscaled.bare_starts = 1
    entrypoint = proxy.shorten("firewall audit", "repair").start(TS_STATE_DIR=None)
    assert entrypoint.get("/healthz").status == 503
    entrypoint.await_trouble("lacks tailscaled's tunnel address. Starting it again would make a new device")
    assert proxy.tailscaled.starts == 1


def test_forwarding_that_was_turned_off_is_turned_on_again_or_named(proxy):
    entrypoint = proxy.shorten("firewall audit").start(TS_DEST_IP=BACKEND, TS_DEBUG_FIREWALL_MODE="nftables")
    proxy.kernel.set_sysctl(FORWARDING[4], 0)
    entrypoint.await_log("Turned IPv4 forwarding on")
    assert proxy.kernel.sysctl(FORWARDING[4]) == "1"
    proxy.kernel.set_sysctl(FORWARDING[4], 0, read_only=True)
    entrypoint.await_trouble("IPv4 forwarding is off")
