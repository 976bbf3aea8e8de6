"""A ProxyGroup's replicas: their rules, and what they claim in the state Secret."""

from concurrent.futures import ThreadPoolExecutor

from tests.fakes import wire
from tests.fakes.entrypoint import soon
from tests.fakes.sandbox import POD_IPV4
from tests.fakes.serving import Answer
from tests.support.configs import egress_entry, ingress_entry

INGRESS, EGRESS = "ingress-config.json", "egress-services"


def test_ingress_services_are_claimed_only_once_their_rules_are_in(sandbox, firewall):
    db = ingress_entry(("100.100.9.1", "10.43.0.31"), ("fd7a:115c:a1e0::901", "fd00:43::31"))
    wiki = ingress_entry(("100.100.9.2", "10.43.0.32"))
    sandbox.ingress_replica(TS_DEBUG_FIREWALL_MODE=firewall).proxies.put(INGRESS, {"svc:db": db})
    entrypoint = sandbox.start().await_ready()
    assert sandbox.secret.json(INGRESS)["configs"] == {"svc:db": db}
    assert sandbox.firewall.backends("fd7a:115c:a1e0::901") == ["fd00:43::31"]

    sandbox.firewall.broken = {firewall}
    sandbox.proxies.put(INGRESS, {"svc:wiki": wiki})
    entrypoint.await_trouble("Firewall rules cannot be written")
    assert "svc:wiki" not in sandbox.secret[INGRESS]

    sandbox.firewall.broken = set()
    soon(lambda: sandbox.secret.json(INGRESS)["configs"] == {"svc:wiki": wiki})
    found = [sandbox.firewall.backends(address) for address in ("100.100.9.1", "fd7a:115c:a1e0::901", "100.100.9.2")]
    assert found == [[], [], ["10.43.0.32"]]

    sandbox.proxies.put(INGRESS, '{"svc:wiki": ')
    entrypoint.await_trouble("TS_INGRESS_PROXIES_CONFIG_PATH")
    assert sandbox.firewall.backends("100.100.9.2") == ["10.43.0.32"]
    assert entrypoint.get("/healthz").status == 200


def test_egress_services_reach_peers_and_tailscale_services_and_a_bad_entry_spoils_no_other(sandbox):
    peer = sandbox.tailnet.add_peer("db", ["100.100.9.9/32"])
    services = {
        "db": egress_entry(10001, fqdn="db.lab.ts.net"),
        "wiki": egress_entry(10002, fqdn="wiki.lab.ts.net", target_port=443, protocols=["TCP"]),
        "bad": egress_entry(10003),
    }
    sandbox.egress_replica(wire.STRICT).proxies.put(EGRESS, services)
    entrypoint = sandbox.start()
    entrypoint.await_trouble("'bad' is skipped")
    assert sandbox.firewall.backends(POD_IPV4, 10001, "udp", by="eth0") == [f"{peer.ipv4}:8080"]
    assert sandbox.secret.json(EGRESS)["services"]["db"]["tailnetTargetIPs"] == peer.addresses

    sandbox.tailnet.records["wiki.lab.ts.net."] = ["100.100.9.9"]
    soon(lambda: sandbox.firewall.backends(POD_IPV4, 10002, by="eth0") == ["100.100.9.9:443"])
    assert sandbox.firewall.backends(POD_IPV4, 10002, "udp", by="eth0") == []


def test_the_prestop_hook_answers_once_the_service_leads_to_another_replica(sandbox):
    answered_by, pings = [POD_IPV4], []

    def health(request):
        pings.append(answered_by[-1])
        return Answer(200, "ok", {"Pod-IPv4": pings[-1]})

    entry = egress_entry(10001, ip="100.64.9.9", health_url=f"http://{sandbox.web_server(health)}/healthz")
    sandbox.egress_replica().proxies.set({EGRESS: {"db": entry}, "hep-pings": "2"})
    entrypoint = sandbox.shorten("hook").start()
    with ThreadPoolExecutor() as pool:
        hook = pool.submit(entrypoint.get, "/internal-egress-services-preshutdown")
        soon(lambda: len(pings) >= 3)
        assert not hook.done()
        answered_by.append("10.42.0.8")
        assert hook.result().status == 200
    assert pings[-2:] == ["10.42.0.8"] * 2
