"""Visits that fail, through the real tailscaled and kernel, with nobody asking the proxy."""

import json
from contextlib import suppress

import pytest

from tests.lab.acme import CertificateAuthority
from tests.lab.cluster import Secret
from tests.lab.container import CONTROL
from tests.lab.group import cut_off
from tests.lab.odd_backends import OddBackend, answering, never_answering, speaking_tls
from tests.lab.tailnet import DOMAIN
from tests.lab.traffic import PORT, Backend, Database, Repeating, assert_reaches, request, tcp_name
from tests.support.configs import egress_entry, ingress_entry, site
from tests.support.hurry import hurried
from tests.support.waiting import eventually, throughout

QUICKLY = hurried("lab visits")
TWO_LOOKS_AND_MORE = 7
WIKI, SHOP = "100.100.9.9", "100.100.9.10"


def visiting(client, address, port=80, host=None, interval=0.1):
    return Repeating(lambda: request(client, address, port, headers=host and {"Host": host}, timeout=0.7), interval)


def await_failing(container, subject):
    """Return the notice, from the log, so that no question of ours has caused it."""
    start = f"notice: Visits to {subject} fail, "
    return eventually(lambda: [line.partition("notice: ")[2] for line in container.own_lines if start in line])[-1]


def await_end(container):
    container.await_log("No longer a notice: visits", times=container.log.count("notice: Visits to"))


def assert_stays_quiet(container):
    throughout(lambda: "notice: Visits" not in container.log, TWO_LOOKS_AND_MORE)


def two_sites(lab, version, wiki, shop, **env):
    """A replica with two Services, each by the backend that is given."""
    pod = lab.ingress_replica(version=version, TS_ENABLE_METRICS="true", **env)
    services = {f"svc:{name}": site("", f"{name}.{DOMAIN}") for name in ("wiki", "shop")}
    for name, backend in (("wiki", wiki), ("shop", shop)):
        services[f"svc:{name}"]["Web"][f"{name}.{DOMAIN}:80"]["Handlers"]["/"]["Proxy"] = backend
    pod.proxies.put("serve-config.json", {"Services": services})
    pod.configure(AdvertiseServices=list(services))
    container = pod.start(*QUICKLY)
    lab.control.approve_routes(pod.device, services={"svc:wiki": [WIKI], "svc:shop": [SHOP]})
    return container


def test_each_way_in_which_one_site_of_two_fails_is_told_and_ends_when_visits_pass(lab, version):
    host, well, client = lab.host(), lab.backend(), lab.node()
    container = two_sites(lab, version, f"http://{host.ipv4}:{PORT}", f"http://{well.ipv4}:{PORT}")
    eventually(lambda: tcp_name(client, SHOP, 80, f"shop.{DOMAIN}") == "backend")
    with visiting(client, WIKI, host=f"wiki.{DOMAIN}"), visiting(client, SHOP, host=f"shop.{DOMAIN}", interval=0.2):
        refused = await_failing(container, "svc:wiki")
        assert f"seen at http://{host.ipv4}:{PORT}: connection refused. Nothing listens there. Start the" in refused
        backend = lab.own(OddBackend(host, host.ipv4, None))
        for manner, words in (
            (answering(b"\x15\x03\x03\x00\x02\x02\x46\n"), "The backend speaks TLS, so name its Service's port https"),
            (answering(b"HTTP/1.1 200 OK\r\nContent-Length: x\r\n\r\n"), 'bad Content-Length "x".'),
            (never_answering, "the visitor gave up"),
        ):
            await_end(container)
            backend.manner = manner
            eventually(lambda words=words: words in await_failing(container, "svc:wiki"))
            backend.manner = None
        await_end(container)
    assert "Visits to svc:shop" not in container.log
    metrics = container.await_ready().metrics()
    assert metrics['failed_visits_total{service="svc:wiki"}'] > 12
    assert metrics['failed_visits_total{service="svc:shop"}'] < 4  # An error that names no backend is a guess.


def test_one_failed_visit_is_no_notice_and_nor_is_one_in_three(lab):
    host, client, pod = lab.host(), lab.node(), lab.sidecar()
    container = pod.start(*QUICKLY, env={"CONTAINERBOOT_SERVE": f"http:80={host.ipv4}:{PORT}"})
    address, name, turns = pod.device.ipv4, f"sidecar.{DOMAIN}", iter(range(10**6))
    eventually(lambda: request(client, address, 80, headers={"Host": name}).status == 502)
    assert_stays_quiet(container)

    def every_third(backend, connection, client):
        return connection.recv(9000) if next(turns) % 3 == 0 else Backend._page(backend, connection, client)

    lab.own(OddBackend(host, host.ipv4, every_third))
    with visiting(client, address, host=name, interval=0.05) as visits:
        assert_stays_quiet(container)
    assert {reply.status for reply in visits.results} == {200, 502}


def test_a_backend_with_a_certificate_of_its_own_is_told_by_its_visits_and_by_doctor(lab, version):
    host, client, pod = lab.host(), lab.node(), lab.sidecar(version=version)
    lab.own(OddBackend(host, host.ipv4, speaking_tls(lab.directory)))
    pod.name_host("app", host.ipv4)
    rules = f"http:80=https://app:{PORT} http:81=https+insecure://app:{PORT} tcp:82=app:1"
    container = pod.start(*QUICKLY, env={"CONTAINERBOOT_SERVE": rules, "CONTAINERBOOT_DAEMON_LOG": "quiet"})
    address, name = pod.device.ipv4, f"sidecar.{DOMAIN}"
    eventually(lambda: tcp_name(client, address, 81, name) == "odd")
    with visiting(client, address, host=name), visiting(client, address, 82):
        assert "x509: " in await_failing(container, f"{name}:80")
        assert await_failing(container, f"{name}:80").endswith("Write https+insecure:// for it.")
        assert "tcp://app:1: connection refused" in await_failing(container, "port 82")
        findings = json.loads(container.exec(CONTROL, "doctor", "--json").stdout)["findings"]
    (of_request,) = (each for each in findings if each["test"] == "requests")
    assert of_request["result"] == "fail" and of_request["detail"].endswith("Write https+insecure:// for it.")
    assert [each["result"] for each in findings if each["test"] == "visits"] == ["fail", "fail"]
    assert f"Visits to {name}:81" not in container.log


def test_a_certificate_that_is_refused_at_each_visit_is_told(lab):
    ca, backend, client = lab.own(CertificateAuthority(lab)), lab.backend(), lab.node()
    name = f"proxy.{DOMAIN}"
    lab.control.call("dns", {"CertDomains": [name]})
    ca.refused.add(name)
    pod = lab.plain_ingress(site(backend.ipv4, port=443), verbs=("get", "update", "patch", "watch"))
    container = pod.start(*QUICKLY, env=ca.env)
    with Repeating(lambda: ca.fetch(client, pod.device.ipv4, name), 0.3):
        assert "the test CA says no" in await_failing(container, f"{name}:443")


def test_a_first_replica_that_cannot_read_its_certificate_names_the_api_server(lab):
    ca, backend, client = lab.own(CertificateAuthority(lab)), lab.backend(), lab.node()
    name = f"wiki.{DOMAIN}"
    lab.control.call("dns", {"CertDomains": [name]})
    Secret(lab.namespace, name).create({"tls.crt": "", "tls.key": ""})
    pod = lab.ingress_replica("ingress-0", CONTAINERBOOT_DRAIN="0", **ca.env)
    pod.configure(AdvertiseServices=["svc:wiki"])
    pod.proxies.put("serve-config.json", {"Services": {"svc:wiki": site(backend.ipv4, name, 443)}})
    container = pod.start(*QUICKLY).await_log(f"certificate for {name} is current")
    lab.control.approve_routes(pod.device, services={"svc:wiki": [WIKI]})
    eventually(lambda: client.connect(WIKI, 443, timeout=0.5)).close()
    assert ca.fetch(client, WIKI, name) == "backend"
    with Repeating(lambda: ca.fetch(client, WIKI, name), 0.3):
        with pod.api_outage():
            assert await_failing(container, "svc:wiki").endswith("Check that server and its flow control.")
        await_end(container)


@pytest.mark.parametrize("family", [4, 6])
def test_a_forward_whose_backend_refuses_or_ignores_every_connection_is_told(lab, firewall, family):
    backend, client = lab.backend(), lab.node()
    pod = lab.proxy(TS_DEST_IP=backend.address(family), TS_DEBUG_FIREWALL_MODE=firewall)
    container = pod.start(*QUICKLY)
    with visiting(client, pod.device.address(family), PORT):
        assert_reaches(client, pod.device.address(family), backend)
        for verdict, words in (("reject with tcp reset", "connection refused. Nothing"), ("drop", "network policy")):
            with cut_off(pod, backend, verdict):
                eventually(lambda words=words: words in await_failing(container, "this node"))
                assert container.exec(CONTROL, "doctor").returncode == 1
            await_end(container)


def test_a_scan_of_ports_is_no_notice_and_nor_is_a_closed_port_beside_a_connection_that_stands(lab):
    backend, client = lab.backend(), lab.node()
    pod = lab.proxy(TS_DEST_IP=backend.ipv4, TS_ENABLE_METRICS="true")
    container, address = pod.start(*QUICKLY), pod.device.ipv4
    assert_reaches(client, address, backend)

    def knock(ports):
        for port in ports:
            with suppress(OSError):
                client.connect(address, port).close()

    eventually(lambda: knock([1]) or container.metrics()['failed_visits_total{service="TS_DEST_IP"}'])
    for _ in range(3):
        knock(range(1, 100))
    assert_stays_quiet(container)
    assert container.metrics()['failed_visits_total{service="TS_DEST_IP"}'] >= 99
    with client.connect(address, PORT):
        knock([22] * 30)
        assert_stays_quiet(container)


@pytest.mark.parametrize("kind", ["site", "forward", "plain node"])
def test_a_policy_that_drops_every_visitor_is_told(lab, version, kind):
    backend, client = lab.backend(), lab.node()
    if kind == "site":
        container = two_sites(lab, version, *[f"http://{backend.ipv4}:{PORT}"] * 2)
        subject, target = "svc:wiki", (WIKI, 80, f"wiki.{DOMAIN}")
    else:
        pod = lab.proxy(version=version, TS_DEST_IP=backend.ipv4) if kind == "forward" else lab.sidecar(version=version)
        lab.own(Backend(pod, "backend", ["127.0.0.1"]))
        container, subject, target = pod.start(*QUICKLY), "this node", (pod.device.ipv4, PORT)
    eventually(lambda: tcp_name(client, *target) == "backend")
    lab.control.allow_only(container.pod.device, 1)
    with visiting(client, *target):
        told = await_failing(container, subject)
        assert f"at {target[0]}:{target[1]}: tailscaled dropped it, from {client.device.ipv4}: no rules matched" in told
        assert told.endswith("in the tailnet's policy.")
        lab.control.allow_only(container.pod.device)
        await_end(container)


def test_an_egress_service_that_its_target_turns_away_is_told_and_its_bytes_are_counted(lab):
    target, in_cluster = lab.node("db"), lab.host()
    pod = lab.egress_replica(TS_ENABLE_METRICS="true")
    pod.proxies.put("egress-services", {"apps-db": egress_entry(10000, fqdn=f"db.{DOMAIN}")})
    container = pod.start(*QUICKLY)
    assert_reaches(in_cluster, pod.ipv4, target, 10000)
    counted = 'forwarded_bytes_total{service="apps-db",way="from_backend"}'
    eventually(lambda: counted in container.metrics())  # Traffic does not wait for the counting.
    request(in_cluster, pod.ipv4, 10000, "/blob", timeout=30)
    assert 10e6 < container.metrics()[counted] < 12e6
    lab.control.allow_only(target.device, 1)
    with visiting(in_cluster, pod.ipv4, 10000):
        eventually(lambda: "rejected due to acl. Allow" in await_failing(container, "apps-db"))


def test_the_bytes_of_each_forwarded_service_are_counted_through_changes_and_a_flush(lab, firewall):
    backend, client = lab.backend(), lab.node()
    pod = lab.ingress_replica(TS_ENABLE_METRICS="true", TS_DEBUG_FIREWALL_MODE=firewall, CONTAINERBOOT_DRAIN="0")
    services = {"svc:wiki": ingress_entry((WIKI, backend.ipv4), ("fd7a:115c:a1e0::9:1", backend.ipv6))}
    pod.proxies.put("ingress-config.json", services)
    container = pod.start()
    lab.control.approve_routes(pod.device, services={"svc:wiki": [WIKI, "fd7a:115c:a1e0::9:1"], "svc:shop": [SHOP]})

    def megabytes(service, way="from_backend"):
        return int(container.metrics()[f'forwarded_bytes_total{{service="{service}",way="{way}"}}'] / 1e6)

    for address in (WIKI, "fd7a:115c:a1e0::9:1"):
        assert_reaches(client, address, backend)
        request(client, address, PORT, "/blob", timeout=30)
    pod.proxies.put("ingress-config.json", services | {"svc:shop": ingress_entry((SHOP, backend.ipv4))})
    eventually(lambda: megabytes("svc:shop") == 0)
    assert 20 <= megabytes("svc:wiki") <= 23 and megabytes("svc:wiki", "to_backend") == 0
    pod.sh("nft delete table inet containerboot_bytes")
    eventually(lambda: megabytes("svc:wiki") == 0)
    assert container.stop() == 0
    assert "containerboot_bytes" not in pod.sh("nft list tables")


def test_a_dead_backend_that_nobody_visits_is_an_event_within_a_minute_and_no_probe_is_seen(lab):
    dead, well = lab.host(), lab.host()
    program = lab.own(Database(well))
    served = site(dead.ipv4)
    served["Web"]["${TS_CERT_DOMAIN}:80"]["Handlers"]["/well"] = {"Proxy": f"http://{well.ipv4}:3306"}
    pod = lab.proxy(cluster={"events": True}, TS_INTERNAL_APP="k8s-operator-ingress-resource", TS_USERSPACE="true")
    pod.start(env={"TS_SERVE_CONFIG": json.dumps(served)}, wrap=["setpriv", "--bounding-set=-net_admin"])
    (event,) = eventually(lambda: [each for each in lab.namespace.events() if each["reason"] == "BackendNotice"], 60)
    assert f"'http://{dead.ipv4}:8080/', takes no connection: Connection refused" in event["message"]
    assert eventually(lambda: pod.secret.json("containerboot_status")["notices"], 5) == [event["message"]]
    assert not program.was_seen()


def test_failing_visits_are_an_event_within_a_minute_with_the_usual_timers(lab):
    backend, client = lab.backend(), lab.node()
    pod = lab.proxy(cluster={"events": True}, TS_DEST_IP=backend.ipv4)
    pod.start()
    assert_reaches(client, pod.device.ipv4, backend)
    with cut_off(pod, backend), visiting(client, pod.device.ipv4, PORT, interval=2):
        (event,) = eventually(lambda: [each for each in lab.namespace.events() if each["reason"] == "VisitsNotice"], 60)
    assert f"seen at {backend.ipv4}:{PORT}: no answer" in event["message"]


@pytest.mark.parametrize("by", ["address", "name"])
def test_a_target_whose_key_has_expired_is_a_trouble(lab, version, by):
    target = lab.node("db")
    env = (
        {"TS_TAILNET_TARGET_IP": target.device.ipv4} if by == "address" else {"TS_TAILNET_TARGET_FQDN": f"db.{DOMAIN}"}
    )
    container = lab.proxy(version=version, **env).start(*QUICKLY).await_ready()
    target.daemon.daemon.suspend()  # Or it would log in again.
    lab.control.edit(target.device, Expired=True, ExpiredForPeers=True)
    eventually(lambda: f"the key of db.{DOMAIN} has expired" in container.get("/readyz").text)
    assert "has expired" in container.exec(CONTROL, "status").stdout.replace("\n" + " " * 15, " ")
    doctor = container.exec(CONTROL, "doctor").stdout
    assert "has expired" in doctor and "policy" not in doctor


def test_a_target_behind_a_route_is_a_trouble_until_routes_are_accepted(lab, version):
    router = lab.node("router", "--advertise-routes=10.99.0.0/24")
    pod = lab.proxy(version=version, TS_TAILNET_TARGET_IP="10.99.0.1")
    container = pod.start(*QUICKLY).await_log("notice: The target 10.99.0.1 has no route: no peer")
    lab.control.approve_routes(router.device, ["10.99.0.0/24"])
    eventually(lambda: f"behind the route 10.99.0.0/24 of router.{DOMAIN}" in container.get("/readyz").text)
    pod.configure(acceptRoutes=True)
    assert container.await_ready().report()["notices"] == []
